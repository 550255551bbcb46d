"""Sign flips and label swaps under which a posterior may have a second mode."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, islice

import numpy as np

from truepost.core.types import Array, Values

# Axes up to this length may index mixture components, hidden states or factors.
MAX_LABEL_COUNT = 10
# With more variables than this, only the smallest and the largest subsets are tried.
MAX_EXHAUSTIVE_COUNT = 5
MAX_CANDIDATES_PER_KIND = 400


@dataclass(frozen=True)
class SignFlip:
    """Negates the variables in `names`, or only `label` along their axes of length `length`."""

    names: tuple[str, ...]
    length: int = 0
    label: int = 0

    def apply(self, values: Values) -> Values:
        result = dict(values)
        for name in self.names:
            array = result[name] = values[name].copy()
            axes = _find_axes(array, self.length)
            array[(slice(None),) * axes[-1] + (self.label,) if axes else ...] *= -1
        return result


@dataclass(frozen=True)
class LabelSwap:
    """Exchanges two of `length` labels, along the axes of `names` and as values of `indices`."""

    names: tuple[str, ...]
    indices: tuple[str, ...]
    length: int
    labels: tuple[int, int]

    def apply(self, values: Values) -> Values:
        order = np.arange(self.length)
        order[list(self.labels)] = self.labels[::-1]
        result = dict(values)
        for name in self.names:
            for axis in _find_axes(values[name], self.length):
                result[name] = result[name].take(order, axis=axis)
        for name in self.indices:
            result[name] = order[result[name].astype(int)]
        return result


def list_symmetries(values: Values, discrete_names: set[str]) -> list[SignFlip | LabelSwap]:
    """Candidates for `values` shaped (draw, ...). Each is its own inverse and preserves volume."""
    continuous = [name for name in values if name not in discrete_names]
    kinds: list[Iterator[SignFlip | LabelSwap]] = [map(SignFlip, _list_subsets(continuous))]
    lengths = {size for name in continuous for size in values[name].shape[1:]}
    for length in sorted(lengths & set(range(2, MAX_LABEL_COUNT + 1))):
        names = [name for name in continuous if length in values[name].shape[1:]]
        indices = tuple(
            name
            for name in values
            if name in discrete_names
            and values[name].min() >= 0
            and values[name].max() == length - 1
        )
        subsets, labels = _list_subsets(names), range(length)
        flips = [SignFlip(subset, length, label) for subset in subsets for label in labels]
        swaps = [
            LabelSwap(subset, indices, length, pair)
            for subset in reversed(subsets)
            for pair in combinations(labels, 2)
        ]
        kinds += [iter(flips), iter(swaps)]
    return [candidate for kind in kinds for candidate in islice(kind, MAX_CANDIDATES_PER_KIND)]


def _find_axes(array: Array, length: int) -> list[int]:
    return [axis for axis in range(1, array.ndim) if array.shape[axis] == length]


def _list_subsets(names: list[str]) -> list[tuple[str, ...]]:
    sizes = set(range(1, len(names) + 1))
    if len(names) > MAX_EXHAUSTIVE_COUNT:
        sizes = {1, 2, len(names) - 1, len(names)}
    subsets = (islice(combinations(names, size), MAX_CANDIDATES_PER_KIND) for size in sorted(sizes))
    return [subset for group in subsets for subset in group]
