"""Assemble array variables from columns with indexed names, such as `beta.2.1` or `theta[Bush]`."""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from truepost.core.draws import Chains
from truepost.core.labels import Labels, is_index_sequence
from truepost.core.types import Array
from truepost.errors import InputError
from truepost.files import limits

CHAIN_COLUMN = re.compile(r"\.?chain(?:_{1,2}|[_ ]?id)?", re.IGNORECASE)

# Column name to ArviZ name. Any other column whose name ends in __ is dropped.
_STATISTICS = {
    "lp__": "lp",
    "accept_stat__": "acceptance_rate",
    "stepsize__": "step_size",
    "treedepth__": "tree_depth",
    "n_leapfrog__": "n_steps",
    "divergent__": "diverging",
    "n_divergent__": "diverging",
    "energy__": "energy",
    "diverging": "diverging",
    "numerical_error": "diverging",
}
# These are valid variable names too, so they apply only beside Turing's `numerical_error`.
_TURING_STATISTICS = {"hamiltonian_energy": "energy"} | {
    name: name
    for name in (
        *("lp", "logprior", "loglikelihood", "logjoint", "log_density", "n_steps", "tree_depth"),
        *("is_accept", "is_adapt", "acceptance_rate", "step_size", "nom_step_size"),
        *("hamiltonian_energy_error", "max_hamiltonian_energy_error"),
    )
}
_BRACKETED_NAME = re.compile(r"(.+?)\[(.+)\]")
# Stan writes A[1, 2] as A.1.2. R's `make.names` gives A.1..2., and theta.Bush. for theta[Bush].
_DOTTED_NAME = re.compile(r"(.+?)\.(\d+(?:\.{1,2}\d+)*)\.?|(.+?)\.([^.]+(?:\.\.[^.]+)*)\.")


def assemble_chains(
    names: Sequence[str], columns: Array, path: Path, *, is_one_based: bool = False
) -> Chains:
    """Split `columns`, shaped (chain, draw, column), into variables and sampler statistics.

    Indices 1, ..., n may be positions if the file was written by Stan, R or Turing, which
    `is_one_based` or the names indicate. They get ArviZ's default dimension name, which tells
    `verdict.draws` so. Other indices are coordinate labels.
    """
    limits.require_within(len(names), limits.MAX_QUANTITIES, "quantities", path)
    is_turing = "numerical_error" in names
    statistic_names = _STATISTICS | (_TURING_STATISTICS if is_turing else {})
    is_one_based |= is_turing or any(name.endswith("__") for name in names)
    statistics = {}
    elements: dict[str, dict[tuple[str, ...], int]] = defaultdict(dict)
    for column, name in enumerate(names):
        if statistic := statistic_names.get(name.lower()):
            values = columns[..., column]
            statistics[statistic] = values > 0 if statistic == "diverging" else values
        elif not name.endswith("__"):
            variable, index = _parse_name(name)
            if elements[variable].setdefault(index, column) != column:
                raise InputError(f"{path} has two columns for {name}.")

    variables, dims, coords = {}, defaultdict(list), {}
    for variable, column_by_index in elements.items():
        axes = [_build_axis(labels) for labels in zip(*column_by_index, strict=False)]
        shape = tuple(map(len, axes))
        if len(set(map(len, column_by_index))) > 1 or math.prod(shape) != len(column_by_index):
            raise InputError(
                f"The {len(column_by_index)} columns of {variable} in {path} do not fill an array."
            )
        source_columns = np.empty(shape, int)
        for index, column in column_by_index.items():
            source_columns[tuple(map(dict.__getitem__, axes, index, strict=True))] = column
        variables[variable] = columns[..., source_columns]
        is_dotted = not names[source_columns.flat[0]].endswith("]")
        for axis_index, axis in enumerate(axes):
            labels: list[Any] = list(axis)
            is_positional = (is_one_based or is_dotted) and labels[0] == "1"
            kind = "label" if is_index_sequence(labels) and not is_positional else "dim"
            dims[variable].append(dim := f"{variable}_{kind}_{axis_index}")
            is_integer = all(label.isdecimal() and str(int(label)) == label for label in labels)
            coords[dim] = list(map(int, labels)) if is_integer else labels
    return Chains(variables, statistics, Labels(dict(dims), coords))


def _parse_name(name: str) -> tuple[str, tuple[str, ...]]:
    """Split a column name into the variable name and one label for each axis."""
    if match := _BRACKETED_NAME.fullmatch(name):
        labels = next(csv.reader([match[2]], skipinitialspace=True))
        return match[1], tuple(label.strip() for label in labels)
    if match := _DOTTED_NAME.fullmatch(name):
        return match[1] or match[3], tuple(re.split(r"\.+", match[2] or match[4]))
    return name, ()


def _build_axis(labels: Sequence[str]) -> dict[str, int]:
    """Map labels to positions: indices in ascending order, and other labels in file order."""
    distinct = list(dict.fromkeys(labels))
    ascending = sorted(distinct, key=lambda label: (len(label), label))
    ordered = ascending if is_index_sequence(ascending) else distinct
    return {label: position for position, label in enumerate(ordered)}
