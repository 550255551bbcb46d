"""Draws as a netCDF file that ArviZ opens."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from truepost import __version__
from truepost.core.draws import Chains
from truepost.core.labels import Labels

# In netCDF a slash separates groups, so names use this homoglyph.
SLASH = "\N{DIVISION SLASH}"


def write_netcdf(path: Path, chains: Chains) -> None:
    tree = replace_in_names(chains, "/", SLASH).to_datatree()
    for node in tree.subtree:
        node.attrs |= {"creation_library": "truepost", "creation_library_version": __version__}
    # Built in memory, since HDF5 can crash the process when a disk fills under it.
    path.write_bytes(tree.to_netcdf(engine="h5netcdf"))


def replace_in_names(chains: Chains, old: str, new: str) -> Chains:
    """Replace `old` with `new` in every name, and convert the labels to netCDF types."""

    def rename_keys(mapping: Any) -> dict[str, Any]:
        return {name.replace(old, new): value for name, value in mapping.items()}

    dims = {
        name: [dim and dim.replace(old, new) for dim in axes]
        for name, axes in rename_keys(chains.labels.dims).items()
    }
    coords = {
        dim: _convert_labels(labels) for dim, labels in rename_keys(chains.labels.coords).items()
    }
    return Chains(
        rename_keys(chains.values),
        rename_keys(chains.stats),
        Labels(dims, coords),
        rename_keys(chains.observed),
        rename_keys(chains.constant_data),
        sampler=chains.sampler,
    )


def _convert_labels(labels: Sequence[Any]) -> list[Any]:
    if all(isinstance(label, int | float | np.number | np.datetime64) for label in labels):
        return list(labels)
    if all(isinstance(label, date) and not getattr(label, "tzinfo", None) for label in labels):
        return [np.datetime64(label, "us") for label in labels]
    return [str(label).replace("\0", "") for label in labels]
