"""Convert lists, arrays, Series or DataFrames to validated numeric columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from truepost.core.labels import format_names
from truepost.core.number_parsing import is_text, parse_floats
from truepost.core.types import Array
from truepost.errors import InputError
from truepost.textbook.types import DataFrame, Series

MAX_ROWS = 10_000_000
MAX_COLUMNS = 1_000
MAX_CELLS = 50_000_000
# Sums of squares of larger numbers overflow.
MAX_MAGNITUDE = 1e100

SELECT_COLUMNS = "Pass only the columns to use, or select them with `columns` when reading a file."


@dataclass(frozen=True)
class Table:
    """The complete rows of the selected columns. `x, y = table.values.T` unpacks them.

    Attributes:
        values: Finite floats, shaped (rows, columns).
        names: Each column's name, for labels and figures.
        rows: A pandas Index with each row's label in the data as passed.
        notes: Report notes on missing cells and ignored columns.
    """

    values: Array
    names: tuple[str, ...]
    rows: Any
    notes: list[str]

    def __len__(self) -> int:
        return len(self.values)

    def require(self, column: int, is_valid: Array, expected: str) -> None:
        """Raise InputError for the first cell that is not valid, as `expected` describes it."""
        if not is_valid.all():
            row = int(np.argmin(is_valid))
            raise make_cell_error(
                self.rows[row], self.names[column], self.values[row, column], expected
            )

    def counts(self, column: int) -> Array:
        """Return a column, validated as non-negative integers."""
        values = self.values[:, column]
        is_valid = (values >= 0) & (values == np.floor(values)) & (values < 2**53)
        self.require(column, is_valid, "a count (a non-negative integer)")
        return values


def columns(data: Any, *roles: str, outcomes: bool = False) -> Table:
    """Select one column for each role, such as `columns(data, "x", "y|response")`.

    A role lists its aliases in lower case. A role that matches no name takes the next numeric
    column, if that is unambiguous. With `outcomes`, yes/no and TRUE/FALSE count as 1/0.
    """
    frame = to_frame(_wrap_point(data, len(roles)), [role.split("|")[0] for role in roles])
    selected = [find_column(frame, role) for role in roles]
    if unmatched_count := selected.count(None):
        remaining = [i for i in range(frame.shape[1]) if i not in selected]
        if len(remaining) > unmatched_count:
            remaining = find_numeric_columns(frame, remaining, outcomes) or remaining
        if len(remaining) > unmatched_count == len(roles) == 1:
            remaining = [i for i in remaining if not is_row_counter(frame.iloc[:, i])]
        if len(remaining) != unmatched_count:
            role_names = ", ".join(role.split("|")[0] for role in roles)
            advice = SELECT_COLUMNS if frame.shape[1] > len(roles) else ""
            raise InputError(
                f"The model takes {_format_count(len(roles), 'column')} ({role_names}), but the "
                f"data have {frame.shape[1]} ({format_names(frame.columns)}). {advice}".strip()
            )
        selected = [remaining.pop(0) if i is None else i for i in selected]
    return parse_columns(frame, [i for i in selected if i is not None], outcomes=outcomes)


def select_numeric(
    data: Any, min_columns: int = 1, max_columns: int = MAX_COLUMNS, *, outcomes: bool = False
) -> Table:
    """Select every numeric column, ignoring text and row identifiers."""
    frame = to_frame(_wrap_point(data, min_columns))
    if not len(frame) and frame.shape[1] < min_columns:
        frame = to_frame(np.empty((0, min_columns)))
    all_columns = range(frame.shape[1])
    selected = find_numeric_columns(frame, all_columns, outcomes)
    if len(selected) < min_columns:
        # The error then names the cell that is not a number.
        selected = [i for i in all_columns if not is_row_identifier(frame, i)]
    if not min_columns <= len(selected) <= max_columns:
        is_over = len(selected) > max_columns
        bound = f"at most {max_columns}" if is_over else f"at least {min_columns}"
        bound = str(min_columns) if min_columns == max_columns else bound
        raise InputError(
            f"The model takes {bound} numeric columns, but the data have {len(selected)} "
            f"({format_names(frame.columns[selected])}). {SELECT_COLUMNS * is_over}".strip()
        )
    return parse_columns(frame, selected, outcomes=outcomes)


def make_frame(data: Any, names: Iterable[str] | None = None) -> DataFrame:
    """Construct a DataFrame. The import is deferred, so that listing the models is fast."""
    import pandas as pd

    return pd.DataFrame(data, columns=names)


def to_frame(data: Any, names: Sequence[str] = ()) -> DataFrame:
    """Convert to a DataFrame. A tuple of arrays holds columns; any other sequence holds rows.

    Unnamed columns take `names` if the lengths match, and otherwise x0, x1, ...
    """
    import pandas as pd

    if isinstance(data, tuple) and data and isinstance(data[0], np.ndarray | pd.Series | list):
        data = {getattr(part, "name", None) or i: part for i, part in enumerate(data)}
    try:
        if isinstance(data, Mapping):
            data = {name: [x] if np.ndim(x) == 0 else x for name, x in data.items()}
        elif isinstance(data, int | float | np.number | np.bool_):
            data = [data]
        frame = pd.DataFrame(data, copy=False)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"The data must be a list, array, Series or DataFrame with rows of one length, but "
            f"this {type(data).__name__} is not ({error})."
        ) from error
    row_count, width = frame.shape
    if row_count > MAX_ROWS or width > MAX_COLUMNS or frame.size > MAX_CELLS:
        raise InputError(
            f"The data have {row_count:,} rows and {width:,} columns. The limits are {MAX_ROWS:,} "
            f"rows, {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells."
        )
    if not width and not row_count:
        return pd.DataFrame({name: [] for name in names or ["x"]})
    if all(isinstance(name, int | np.integer) for name in frame.columns):
        labels = list(names) if len(names) == width else [f"x{i}" for i in frame.columns]
    else:
        labels = [str(name).strip() for name in frame.columns]
    frame = frame.copy(deep=False)
    frame.columns = labels
    return frame


def find_column(frame: DataFrame, role: str) -> int | None:
    """Return the index of the column named by one of a role's aliases, in any letter case."""
    for name in role.split("|"):
        matches = [i for i, column in enumerate(frame.columns) if column.casefold() == name]
        if len(matches) > 1:
            raise InputError(f"{len(matches)} columns are called {name!r}. {SELECT_COLUMNS}")
        if matches:
            return matches[0]
    return None


def parse_columns(frame: DataFrame, selected: Sequence[int], *, outcomes: bool = False) -> Table:
    """Parse the columns at these indices, and drop the rows with a missing cell."""
    names = tuple(frame.columns[i] for i in selected)
    values = np.empty((len(frame), len(selected)), order="F")
    for position, i in enumerate(selected):
        values[:, position] = numbers = parse_floats(frame.iloc[:, i], outcomes)
        if (is_invalid := np.abs(numbers) > MAX_MAGNITUDE).any():
            row = int(np.argmax(is_invalid))
            is_finite = np.isfinite(numbers[row])
            expected = f"a number below {MAX_MAGNITUDE:g}" if is_finite else "a finite number"
            expected += ", yes/no or TRUE/FALSE" if outcomes else ""
            raise make_cell_error(frame.index[row], names[position], frame.iloc[row, i], expected)

    rows, notes = frame.index, []
    if (missing := np.isnan(values)).any():
        complete = ~missing.any(axis=1)
        if not complete.any():
            raise InputError(f"Every row has a missing cell in {format_names(names)}.")
        values, rows = values[complete], rows[complete]
        notes.append(
            f"{_format_count(int(missing.sum()), 'missing cell')}: left out "
            f"{len(frame) - len(rows):,} of {_format_count(len(frame), 'row')}."
        )
    if ignored := [name for i, name in enumerate(frame.columns) if i not in selected]:
        notes.append(f"Columns used: {format_names(names)}. Ignored: {format_names(ignored)}.")
    if len(set(names)) < len(names):
        raise InputError(f"Two columns have the same name ({format_names(names)}). Rename one.")
    return Table(values, names, rows, notes)


def _wrap_point(data: Any, width: int) -> Any:
    """Wrap a single point, such as (2, 19), as one row. Other data are unchanged."""
    is_point = isinstance(data, list | tuple | np.ndarray) and width > 1 and np.iterable(data)
    return [list(data)] if is_point and len(data) == width and np.isscalar(data[0]) else data


def find_numeric_columns(
    frame: DataFrame, candidates: Iterable[int], outcomes: bool = False
) -> list[int]:
    """Return the indices in `candidates` of columns that are neither text nor row identifiers."""
    measured = [i for i in candidates if not is_row_identifier(frame, i)]
    return [i for i in measured if not is_text(frame.iloc[:, i], outcomes)]


def is_row_identifier(frame: DataFrame, i: int) -> bool:
    """Whether a column identifies rows, as one called `id` does."""
    name = frame.columns[i].casefold()
    if name in ("no", "no.", "obs", "index", "row", "") or name.startswith("unnamed: "):
        return is_text(frame.iloc[:, i]) or bool((_compute_increments(frame.iloc[:, i]) >= 1).all())
    return name in ("#", "id", "rownames") or name.endswith(("_id", " id"))


def is_row_counter(column: Series) -> bool:
    """Whether a column increases by 1, as a row number or a year does."""
    increments = _compute_increments(column)
    return len(increments) > 1 and bool((increments == 1).all())


def _compute_increments(column: Series) -> Array:
    numbers = parse_floats(column, outcomes=False).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
    return np.diff(numbers[~np.isnan(numbers)])


def make_cell_error(row: Any, column: str, cell: Any, expected: str) -> InputError:
    formatted = f"{cell:.15g}" if isinstance(cell, float) else repr(str(cell)[:40])
    return InputError(f"Row {row}, column {column!r}: {formatted} is not {expected}.")


def _format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
