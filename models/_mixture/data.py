"""The points of a mixture, and their component labels if those are observed."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from truepost.core.labels import Labels, format_names
from truepost.core.types import Array
from truepost.errors import InputError
from truepost.textbook import table

LABEL_COLUMN = "label"
MAX_COMPONENTS = 20
# Unlabelled pairs cannot be binned, so every likelihood evaluation visits each one.
MAX_PAIRS = 50_000
_LABEL_NAMES = f"{LABEL_COLUMN}|labels|component|cluster|class|group"


@dataclass(frozen=True)
class MixtureData:
    """Points shaped (n, axis). `labels`, shaped (n,), are indices into `groups`."""

    points: Array
    names: tuple[str, ...]
    notes: list[str]
    labels: Array | None = None
    groups: tuple[Any, ...] = ()

    def make_labels(self, components: int) -> Labels:
        coords = {"component": self.groups or range(components)}
        dims = dict.fromkeys(("weights", "mu", "sigma"), ("component",))
        if len(self.names) == 1:
            return Labels(dims, coords)
        shapes = {"mu": ("component", "axis"), "cov": ("component", "axis", "other_axis")}
        return Labels(
            {"weights": ("component",), **shapes},
            {**coords, "axis": self.names, "other_axis": self.names},
        )


def parse_mixture_data(data: Any, components: int | None, dimensions: int | None) -> MixtureData:
    """Parse the data, and validate them against `components` and `dimensions` unless None."""
    frame = table.to_frame(data)
    index = table.find_column(frame, _LABEL_NAMES) if frame.shape[1] > 1 else None
    others = frame.iloc[:, [i for i in range(frame.shape[1]) if i != index]]
    parsed = table.select_numeric(others, dimensions or 1, dimensions or 2)
    if not len(parsed):
        raise InputError("mixture requires at least 1 row, got 0.")
    if index is None:
        if len(parsed.names) == 2 and len(parsed) > MAX_PAIRS:
            raise InputError(
                f"The limit without labels is {MAX_PAIRS:,} pairs, got {len(parsed):,}."
            )
        return MixtureData(parsed.values, parsed.names, parsed.notes)

    column = frame.iloc[:, index]
    categories = column.astype("category").cat
    groups = tuple(categories.categories.tolist())
    if not (len(groups) == components if components else 2 <= len(groups) <= MAX_COMPONENTS):
        raise InputError(
            f"Column {column.name!r} has {len(groups)} labels ({format_names(groups)}), but the "
            f"mixture has {components or f'2 to {MAX_COMPONENTS}'} components."
        )
    # With numeric labels, a row is dropped if either its point or its label is missing.
    coded = frame.copy(deep=False)
    coded.isetitem(index, np.where(column.isna(), np.nan, categories.codes))
    parsed = table.parse_columns(coded, [*map(list(frame.columns).index, parsed.names), index])
    labels = parsed.values[:, -1].astype(int)
    return MixtureData(parsed.values[:, :-1], parsed.names[:-1], parsed.notes, labels, groups)
