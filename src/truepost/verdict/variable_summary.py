"""The draws of one variable with their diagnostics, which need no reference."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from truepost.core.draws import Chains
from truepost.core.types import Array
from truepost.verdict.diagnostics import compute_diagnostics
from truepost.verdict.duplicates import has_duplicates
from truepost.verdict.findings import DrawFinding, FindingKind


@dataclass(frozen=True)
class Variable:
    """One variable. An array is shaped (element,) unless stated otherwise.

    Attributes:
        elements: The label of each element.
        offset: The index of the first element among all tested elements.
        draws: Shaped (chain, draw, element).
        summary: The columns of `diagnostics.summarize`.
    """

    name: str
    elements: list[str]
    offset: int
    draws: Array
    summary: dict[str, Array]

    @property
    def indices(self) -> Array:
        """The index of each element among all tested elements."""
        return self.offset + np.arange(len(self.elements))

    @property
    def draw_count(self) -> int:
        return self.draws.shape[0] * self.draws.shape[1]

    @cached_property
    def is_stuck(self) -> Array:
        """Which elements keep their first value in every chain."""
        return (self.draws == self.draws[:, :1]).all(axis=(0, 1))

    @cached_property
    def is_frozen(self) -> Array:
        """Which elements have one value in all draws of all chains."""
        return self.is_stuck & (self.draws[:, 0] == self.draws[0, 0]).all(axis=0)

    @cached_property
    def is_constant(self) -> Array:
        """Which elements are constant in the posterior, as on a correlation matrix's diagonal."""
        return np.zeros(len(self.elements), dtype=bool)

    @cached_property
    def is_duplicated(self) -> bool:
        """Whether chains repeat each other, which invalidates every ESS."""
        return not self.is_constant.all() and has_duplicates(self.draws)

    @cached_property
    def exact_moments(self) -> tuple[Array, Array, Array]:
        """The exact mean and sd, and whether either is nan because it could not be computed."""
        unknown = np.full(len(self.elements), np.nan)
        return unknown, unknown, np.zeros(len(self.elements), dtype=bool)

    def get_ess(self, kind: str) -> Array:
        """An ESS to test with: at most the draw count, since antithetic gains are fragile."""
        return np.fmin(self.summary[f"ess_{kind}"], self.draw_count)

    def create_finding(self, kind: FindingKind, index: int, **fields: Any) -> DrawFinding:
        return kind.create_finding(self.elements[index], self.offset + index, **fields)

    def flag_elements(
        self, kind: FindingKind, mask: Array | bool, **fields: Any
    ) -> list[DrawFinding]:
        """A finding for each element in `mask`. A field that is an array is indexed by element."""
        return [
            self.create_finding(
                kind,
                index,
                **{key: x[index] if isinstance(x, np.ndarray) else x for key, x in fields.items()},
            )
            for index in np.flatnonzero(np.broadcast_to(mask, len(self.elements))).tolist()
        ]


def summarize_variables(draws: dict[str, tuple[Array, list[str]]]) -> list[Variable]:
    """From each variable's draws shaped (chain, draw, element), and its element labels."""
    variables, offset = [], 0
    summaries = compute_diagnostics([array for array, _ in draws.values()])
    for (name, (array, elements)), summary in zip(draws.items(), summaries, strict=True):
        variables.append(Variable(name, elements, offset, array, summary))
        offset += len(elements)
    return variables


def flatten_elements(chains: Chains, name: str) -> tuple[Array, list[str]]:
    """The draws of `name` shaped (chain, draw, element), and the element labels."""
    array = chains.values[name]
    elements = chains.labels.format_element_names(name, array.shape[2:])
    return array.reshape(*array.shape[:2], len(elements)), elements


def create_generator(variables: Sequence[Variable]) -> np.random.Generator:
    """A generator seeded from the draws, so that equal draws give equal reports."""
    prefixes = [variable.draws[0, :256, :8].astype(float).tobytes() for variable in variables]
    return np.random.default_rng(zlib.crc32(b"".join(prefixes)))
