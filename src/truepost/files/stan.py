"""Read the CSV files that CmdStan writes, one for each chain or approximation."""

import csv
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from truepost.core.draws import Chains
from truepost.core.types import Array
from truepost.errors import InputError
from truepost.files import limits
from truepost.files.indexed_names import CHAIN_COLUMN, assemble_chains

_SETTING = re.compile(r"#\s*(\w+)\s*=\s*(\S+)")
_METHODS_WITH_DRAWS = ("sample", "variational", "pathfinder", "laplace", "generate_quantities")
# Allows 100 characters for each column name, and bounds the read of a file with no line breaks.
_MAX_HEADER_LENGTH = 100 * limits.MAX_QUANTITIES


@dataclass(frozen=True)
class StanHeader:
    """The configuration comments and the column names of a Stan CSV file."""

    settings: dict[str, str]
    names: list[str]

    @property
    def method(self) -> str:
        return self.settings.get("method", "sample")

    @property
    def is_diagnostic(self) -> bool:
        """Whether the columns are unconstrained parameters, their momenta and their gradients."""
        names = [name for name in self.names if not name.endswith("__")]
        parameters = names[: len(names) // 3]
        expected = [prefix + name for prefix in ("", "p_", "g_") for name in parameters]
        return bool(names) and names == expected

    @property
    def has_draws(self) -> bool:
        return self.method in _METHODS_WITH_DRAWS and not self.is_diagnostic


def read_stan_header(path: Path) -> StanHeader | None:
    """Return None unless the file is Stan CSV. One with a chain column is a generic table."""
    settings: dict[str, str] = {}
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        while (line := file.readline(_MAX_HEADER_LENGTH)).startswith("#") or line.isspace():
            if setting := _SETTING.match(line):
                settings.setdefault(setting[1], setting[2])
    if not re.match(r"\w+__,", line) and settings.get("method") != "generate_quantities":
        return None
    names = [name.strip() for name in next(csv.reader([line]))]
    return None if any(map(CHAIN_COLUMN.fullmatch, names)) else StanHeader(settings, names)


def read_stan_csv(path: Path, header: StanHeader) -> Chains:
    """Read the draws after warm-up as one chain, with the sampler statistics."""
    if header.is_diagnostic:
        raise InputError(
            f"{path} is Stan's diagnostic_file, with unconstrained parameters, momenta and "
            "gradients. Pass the output files, or their directory."
        )
    if not header.has_draws:
        raise InputError(f"{path} comes from Stan's {header.method} method, which has no draws.")
    limits.require_within(path.stat().st_size, limits.MAX_TEXT_BYTES, "bytes", path)
    column_count = len(header.names)
    rows: list[Array] = []
    first_draw, is_past_header = _count_leading_rows(header), False
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for line_number, line in enumerate(lines, 1):
            if line.startswith("# Adaptation terminated"):
                first_draw = len(rows)
            elif line.startswith("#") or line.isspace():
                continue
            elif is_past_header:
                rows.append(_parse_row(line, column_count, f"{path}, line {line_number}"))
                limits.require_within(len(rows), limits.MAX_ROWS, "rows", path)
                value_count = len(rows) * column_count
                limits.require_within(value_count, limits.MAX_DRAW_VALUES, "values", path)
            else:
                is_past_header = True
    if len(rows) <= first_draw:
        raise InputError(f"{path} has no draw after its warm-up.")
    chains = assemble_chains(header.names, np.array(rows[first_draw:])[None], path)
    chains = replace(chains, sampler=f"CmdStan ({header.method})")
    max_depth = header.settings.get("max_depth", "")
    if "tree_depth" in chains.stats and max_depth.isdecimal():
        reached = chains.stats["tree_depth"] >= int(max_depth)
        return replace(chains, stats={**chains.stats, "reached_max_treedepth": reached})
    return chains


def _parse_row(line: str, column_count: int, location: str) -> Array:
    fields = line.split(",")
    if len(fields) != column_count:
        raise InputError(
            f"{location} has {len(fields)} of {column_count} values. The file may be truncated."
        )
    try:
        return np.array(fields, dtype=float)
    except ValueError as error:
        raise InputError(f"{location}: {error}.") from error


def _count_leading_rows(header: StanHeader) -> int:
    """Count the rows before the first draw: saved warm-up, or the mean that ADVI writes first."""
    if header.method != "sample":
        return int(header.method == "variational")
    settings = header.settings
    # fixed_param ignores num_warmup. CmdStan also selects it, without recording that in the
    # configuration, for a model with no parameters.
    statistics = {name for name in header.names if name.endswith("__")}
    is_fixed_param = settings.get("algorithm", "").lower() == "fixed_param"
    is_fixed_param |= statistics == {"lp__", "accept_stat__"}
    if is_fixed_param or settings.get("save_warmup") not in ("1", "true"):
        return 0
    warmup_count = int(settings.get("num_warmup") or settings.get("warmup") or 0)  # RStan: warmup
    return -(-warmup_count // int(settings.get("thin", 1)))
