"""MCMC output as NumPy arrays, which keeps xarray off the hot paths."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from truepost.core.labels import Labels
from truepost.core.types import Values

if TYPE_CHECKING:
    from xarray import Dataset, DataTree

# 4 GB of draws.
MAX_STORED_VALUES = 500_000_000


@dataclass(frozen=True)
class Chains:
    """Draws shaped (chain, draw, ...), and the sampler's statistics under ArviZ's names."""

    values: Values
    stats: Values = field(default_factory=dict)
    labels: Labels = field(default_factory=Labels)
    observed: Values = field(default_factory=dict)
    # The model's `pm.Data`, from which PyMC's posterior predictive sampler detects changed data.
    constant_data: Values = field(default_factory=dict)
    # The software that produced the draws, such as "nutpie 0.16.11". Empty if unknown.
    sampler: str = ""

    @property
    def draw_count(self) -> int:
        """The number of draws in all chains."""
        return next((x.shape[0] * x.shape[1] for x in self.values.values()), 0)

    def to_datatree(self) -> DataTree:
        """Convert to a DataTree with ArviZ's groups."""
        from xarray import DataTree

        groups = {
            "posterior": self._build_dataset(self.values, ("chain", "draw")),
            "sample_stats": self._build_dataset(self.stats, ("chain", "draw")),
            # These arrays may alias the model's data, which an edit to the tree must not change.
            "observed_data": self._build_dataset(self.observed, ()).copy(deep=True),
            "constant_data": self._build_dataset(self.constant_data, ()).copy(deep=True),
        }
        if self.sampler:
            groups["posterior"].attrs["inference_library"] = self.sampler
        return DataTree.from_dict({name: group for name, group in groups.items() if group})

    def _build_dataset(self, arrays: Values, leading_dims: tuple[str, ...]) -> Dataset:
        from xarray import Dataset

        variables = {}
        coords: dict[str, Any] = {}
        for name, array in arrays.items():
            axes = self.labels.get_axis_labels(name, array.shape[len(leading_dims) :])
            variables[name] = ((*leading_dims, *axes), array)
            coords |= dict(zip(leading_dims, map(range, array.shape), strict=False))
            for dim, labels in axes.items():
                coords[dim] = _to_coordinate(labels)
        return Dataset(variables, coords)


def _to_coordinate(labels: Sequence[Any]) -> Any:
    """Labels as a 1-D coordinate. xarray would read the tuples of a MultiIndex as a second axis."""
    if any(isinstance(label, tuple) for label in labels):
        return np.fromiter(labels, dtype=object)
    return labels if isinstance(labels, range) else list(labels)
