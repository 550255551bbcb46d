"""Read draws that other samplers saved."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from truepost.core.draws import Chains
from truepost.core.labels import format_names
from truepost.core.number_parsing import is_text, parse_floats
from truepost.core.types import Array
from truepost.errors import InputError
from truepost.files import limits
from truepost.files.indexed_names import CHAIN_COLUMN, assemble_chains
from truepost.files.netcdf import SLASH, replace_in_names
from truepost.files.stan import StanHeader, read_stan_csv, read_stan_header
from truepost.files.tables import read_table
from truepost.verdict import as_chains

_GROUPS = ("posterior", "sample_stats")
_DRAW_COLUMN = re.compile(r"\.?(?:draw|iter|iteration)_{0,2}", re.IGNORECASE)
# Common variable names too, so these count draws only if their values are evenly spaced.
_POSSIBLE_DRAW_COLUMN = re.compile(r"\.?(?:sample|step)_{0,2}", re.IGNORECASE)
# With save_single_paths, Pathfinder writes each path's draws beside the resampled ones.
_SINGLE_PATH_FILE = re.compile(r".*_path_\d+")
_EXPECTED_LAYOUT = "The table needs one row per draw and one column per variable."


def read_draws(*paths: str | PathLike[str], **table_options: Any) -> Chains:
    """Read draws from netCDF, Zarr, CmdStan CSV, or a table with a chain column.

    Several files hold further chains of the same variables. A directory that is not a Zarr store
    is searched for CmdStan output files. `table_options` are those of `read_table`.
    """
    parts: list[Chains] = []
    try:
        files = [file for path in paths for file in _list_files(Path(path))]
        if not files:
            raise InputError("read_draws needs at least one path.")
        if len({file.resolve() for file in files}) < len(files):
            raise InputError("A file of draws is given twice, which would duplicate its chains.")
        headers = [read_stan_header(file) if file.is_file() else None for file in files]
        if len(methods := {header.method for header in headers if header}) > 1:
            raise InputError(
                f"The files come from different Stan methods ({format_names(sorted(methods))}). "
                "Pass the files of one run."
            )
        for file, header in zip(files, headers, strict=True):
            parts.append(as_chains(_read_file(file, header, len(files) == 1, table_options)))
            value_count = sum(array.size for part in parts for array in part.values.values())
            limits.require_within(value_count, limits.MAX_DRAW_VALUES, "values", file)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror or error}.") from error
    return parts[0] if len(parts) == 1 else _concatenate_chains(parts, files)


def _list_files(path: Path) -> list[Path]:
    if not path.is_dir() or any((path / name).exists() for name in ("zarr.json", ".zgroup")):
        return [path]
    files = [
        file
        for file in sorted(path.glob("*.csv"))
        if (header := read_stan_header(file))
        and header.has_draws
        and not (header.method == "pathfinder" and _SINGLE_PATH_FILE.fullmatch(file.stem))
    ]
    if not files:
        raise InputError(f"{path} is not a Zarr store, and holds no CmdStan CSV file of draws.")
    return files


def _read_file(
    path: Path, header: StanHeader | None, requires_chain: bool, table_options: dict[str, Any]
) -> Chains:
    if header:
        return read_stan_csv(path, header)
    if path.is_dir():
        return _read_datatree(path, "zarr", consolidated=False)
    with path.open("rb") as file:
        signature = file.read(4)
    if signature == b"\x89HDF" or path.suffix.lower() == ".nc":
        return _read_datatree(path, "h5netcdf")
    return _read_draws_table(path, requires_chain, table_options)


def _read_datatree(path: Path, engine: str, **options: Any) -> Chains:
    import xarray as xr

    try:
        with (
            warnings.catch_warnings(action="ignore"),
            # Without indexes, nothing is loaded before the size checks.
            xr.open_datatree(path, engine=engine, create_default_indexes=False, **options) as tree,
        ):
            if tree.children and "posterior" not in tree.children:
                raise InputError(
                    f"{path} has no posterior group, only {format_names(tree.children)}."
                )
            nodes = {name: tree[name] for name in _GROUPS if name in tree.children}
            groups = {name: node.dataset for name, node in (nodes or {"posterior": tree}).items()}
            value_count = sum(v.size for group in groups.values() for v in group.variables.values())
            limits.require_within(value_count, limits.MAX_DRAW_VALUES, "values", path)
            posterior = groups["posterior"]
            draw_count = max(posterior.sizes.get("chain", 1) * posterior.sizes.get("draw", 1), 1)
            quantity_count = sum(array.size for array in posterior.data_vars.values()) // draw_count
            limits.require_within(quantity_count, limits.MAX_QUANTITIES, "quantities", path)
            indexed = {name: _create_indexes(group) for name, group in groups.items()}
            chains = as_chains(xr.DataTree.from_dict(indexed))
            is_escaped = "truepost" in map(
                tree.attrs.get, ("creation_library", "inference_library")
            )
            return replace_in_names(chains, SLASH, "/") if is_escaped else chains
    except InputError:
        raise
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        file_format = "Zarr" if engine == "zarr" else "netCDF"
        raise InputError(f"{path} cannot be read as {file_format}: {error}") from error


def _create_indexes(group: Any) -> Any:
    labelled_dims = [dim for dim in group.dims if dim in group.coords]
    return group.assign_coords({dim: group[dim].values for dim in labelled_dims})


def _read_draws_table(path: Path, requires_chain: bool, table_options: dict[str, Any]) -> Chains:
    """Read one row per draw and one column per element, sorted by chain and draw counter."""
    table = read_table(path, **table_options)
    names = [str(name) for name in table.columns]
    chain_column = next((i for i, name in enumerate(names) if CHAIN_COLUMN.fullmatch(name)), None)
    if chain_column is None and requires_chain:
        raise InputError(
            f"{path} needs a column called chain, but has {format_names(names)}. For a single "
            "chain, add one that is always 1."
        )
    chain_ids = np.zeros(len(table), int)
    if chain_column is not None:
        chain_ids = table.iloc[:, chain_column].factorize(sort=True)[0]
        if chain_ids.min() < 0:
            raise InputError(f"{path}: row {table.index[chain_ids.argmin()]} names no chain.")
    columns = {
        i: _parse_column(table.iloc[:, i], path)
        for i, name in enumerate(names)
        if i != chain_column
        and not name.startswith("Unnamed: ")
        and not _is_annotation(table.iloc[:, i])
    }
    lengths = np.bincount(chain_ids)
    _require_equal_lengths(lengths.tolist(), str(path))

    def sort_rows(*keys: Array) -> Array:
        return np.lexsort([*keys, chain_ids]).reshape(len(lengths), -1)

    counters, repeated_rows = [], []
    for i, values in list(columns.items()):
        is_draw_name = _DRAW_COLUMN.fullmatch(names[i])
        if (is_draw_name or _POSSIBLE_DRAW_COLUMN.fullmatch(names[i])) and all(values % 1 == 0):
            order = sort_rows(values)
            increments = np.diff(values[order])
            if increments.all() and (is_draw_name or len(np.unique(increments)) == 1):
                counters.append(columns.pop(i))
            elif is_draw_name:
                repeated_rows.append(table.index[order[:, 1:][increments == 0][0]])
    if repeated_rows and not counters:
        raise InputError(
            f"{path}: row {repeated_rows[0]} repeats a draw of its chain. {_EXPECTED_LAYOUT}"
        )
    if not columns:
        raise InputError(f"{path} has no column of draws beside {format_names(names)}.")
    draws = np.column_stack(list(columns.values()))[sort_rows(*counters[:1])]
    # R's posterior package writes .chain, CmdStanPy chain__, and Turing iteration.
    is_one_based = not {".chain", "chain__", "iteration"}.isdisjoint(names)
    return assemble_chains([names[i] for i in columns], draws, path, is_one_based=is_one_based)


def _is_annotation(column: Any) -> bool:
    """Whether a column is one repeated string, such as the name of the sampler."""
    return column.dtype.kind != "f" and column.nunique() == 1 and is_text(column, outcomes=True)


def _parse_column(column: Any, path: Path) -> Array:
    numbers = parse_floats(column, outcomes=True)
    if column.dtype.kind != "f" and len(invalid := column[np.isinf(numbers)]):
        raise InputError(
            f"{path}: row {invalid.index[0]}, column {column.name!r}: {invalid.iloc[0]!r} is not "
            f"a finite number. {_EXPECTED_LAYOUT}"
        )
    return numbers


def _concatenate_chains(parts: Sequence[Chains], files: Sequence[Path]) -> Chains:
    def list_elements(part: Chains) -> dict[str, list[str]]:
        return {
            name: part.labels.format_element_names(name, x.shape[2:])
            for name, x in part.values.items()
        }

    first, expected = parts[0], list_elements(parts[0])
    for part, file in zip(parts, files, strict=True):
        if list_elements(part) != expected:
            raise InputError(f"{file} and {files[0]} differ in their variables, shapes or labels.")
    lengths = [next(iter(part.values.values())).shape[1] for part in parts]
    _require_equal_lengths(lengths, "these files")
    common_stats = [name for name in first.stats if all(name in part.stats for part in parts)]
    return replace(
        first,
        values={name: np.concatenate([p.values[name] for p in parts]) for name in first.values},
        stats={name: np.concatenate([p.stats[name] for p in parts]) for name in common_stats},
    )


def _require_equal_lengths(lengths: list[int], source: str) -> None:
    if min(lengths) < max(lengths):
        raise InputError(
            f"The chains in {source} differ in length, from {min(lengths):,} to "
            f"{max(lengths):,} draws. A run may have been interrupted."
        )
