"""Read a CSV, TSV or spreadsheet file as a DataFrame.

Messages name a keyword argument in backticks, which the command line converts to its flag.
"""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from truepost.core.labels import format_names
from truepost.core.number_parsing import convert_strings
from truepost.core.types import Array
from truepost.errors import InputError
from truepost.files.cells import read_text, split_text
from truepost.files.decimal_detection import NumberParser
from truepost.files.delimiter_detection import AmbiguousCommaError as AmbiguousCommaError
from truepost.files.delimiter_detection import detect_delimiter
from truepost.files.header_detection import MISSING_PATTERN, find_layout
from truepost.files.workbooks import UNCALCULATED, WORKBOOK_SUFFIXES, read_sheet


def read_table(
    path: str | PathLike[str],
    *,
    columns: Sequence[str] | None = None,
    sheet: str | None = None,
    header_row: int | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> pd.DataFrame:
    """Read a table, indexed by each row's number in the file.

    A column holds floats if all its cells are numbers or missing, and text otherwise. Columns
    with no header are called 0, 1, ... `attrs["notes"]` lists what was left out or inferred.

    Args:
        path: A text table, or a workbook (xlsx, xls or ods).
        columns: The columns to keep, in order: names in any letter case, or positions from 1.
        sheet: The sheet of a workbook; by default the only one with data.
        header_row: The header's row, counted from 1, or 0 if there is no header.
        delimiter: The character between cells.
        decimal: The decimal separator, "." or ",".
        encoding: The encoding of a text file.
    """
    path = Path(path)
    if decimal not in (None, ".", ","):
        raise InputError(f"`decimal` must be '.' or ',', got {decimal!r}.")
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise InputError(f"`delimiter` must be one character and not a quote, got {delimiter!r}.")
    try:
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            cells, notes = read_sheet(path, sheet)
        elif sheet is not None:
            raise InputError(f"{path} is not a workbook, so `sheet` does not apply.")
        else:
            text, notes = read_text(path, encoding)
            cells = split_text(text, delimiter or detect_delimiter(text, decimal), path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error

    parser = NumberParser(cells, decimal)
    layout = find_layout(cells, parser.is_number, header_row)
    names: list[Any] = list(range(len(layout.columns)))
    if layout.header is not None:
        header = cells.take(layout.header, layout.columns).to_pylist()
        names = [name or f"Unnamed: {position}" for position, name in enumerate(header)]
    selected = range(len(names)) if columns is None else [_find_column(c, names) for c in columns]
    is_missing = cells.match(MISSING_PATTERN, where=~parser.is_number)
    arrays = [
        _parse_column(parser, is_missing, layout.rows, layout.columns[i], names[i])
        for i in selected
    ]
    table = pd.DataFrame(dict(enumerate(arrays)), copy=False)
    table.index, table.columns = pd.Index(layout.rows + 1), pd.Index([names[i] for i in selected])
    table.attrs["notes"] = (*notes, *layout.notes)
    return table


def _find_column(key: str, names: list[Any]) -> int:
    """Return the index of a column given by exact name, case-insensitive name or position."""
    key = key.strip()
    for normalize in (str, str.casefold):
        matches = [
            index
            for index, name in enumerate(names)
            if isinstance(name, str) and normalize(name) == normalize(key)
        ]
        if len(matches) > 1:
            raise InputError(f"{len(matches)} columns are called {key!r}. Select by position.")
        if matches:
            return matches[0]
    if key.isdecimal() and 1 <= int(key) <= len(names):
        return int(key) - 1
    available = format_names(names) if isinstance(names[0], str) else "no names"
    raise InputError(
        f"There is no column {key!r}. The columns have {available}, and the positions 1 to "
        f"{len(names)}."
    )


def _parse_column(
    parser: NumberParser, is_missing: Array, rows: Array, column: int, name: Any
) -> Any:
    text, is_number = parser.normalize_column(rows, column, name)
    if (index := pc.index(text, UNCALCULATED).as_py()) >= 0:
        raise InputError(
            f"Row {rows[index] + 1}, column {name!r} holds a formula with no cached value. "
            "Recalculate and save the workbook in a spreadsheet program, or select other `columns`."
        )
    if np.all(is_number | is_missing[rows, column]):
        return convert_strings(text, is_number)
    return pc.if_else(is_missing[rows, column], None, text).to_pandas()
