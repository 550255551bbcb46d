"""Detect the delimiter of a text table.

`csv.Sniffer` and CleverCSV are not used: both can split at decimal commas, as in `8,34<tab>3`.
"""

import re
from itertools import islice

import numpy as np

from truepost.errors import InputError
from truepost.files.cells import split_lines
from truepost.files.decimal_detection import NUMBER_PATTERNS

_DELIMITERS = "\t;|,"
# Enough lines for the data to outnumber any title, and enough of each to hold a delimiter.
_SAMPLE_LINE_COUNT, _SAMPLE_LINE_LENGTH = 200, 1000
# Characters examined for decimal commas: about a thousand rows of a single column.
_SAMPLE_LENGTH = 20_000
# Quoted fields, padding after a delimiter, and decimal commas beside another delimiter.
_INTEGER_PART = r" *[-+−]?\d+(?:\.\d{3})*,"
_NOT_DELIMITERS = re.compile(
    rf'"[^"]*"?|(?<=[,;|])\s+|(?<=[;\t|]){_INTEGER_PART}(?=\d)|^{_INTEGER_PART}(?=\d[^,]*[;\t|])'
)
# A line in which a delimiter isolates a number outweighs titles that merely contain another one.
_NUMERIC_LINE_WEIGHT = 3
_NUMBER = re.compile("|".join(NUMBER_PATTERNS.values()), re.IGNORECASE)


class AmbiguousCommaError(InputError):
    """Every row is like `3,25`: one number with a decimal comma, or two integers."""


def detect_delimiter(text: str, decimal: str | None) -> str:
    """Return the delimiter that splits the most lines. A tie goes to the rarer character."""
    lines = (line.strip() for line in split_lines(text) if line.strip() and line[:2] != "# ")
    votes = ""
    for line in islice(lines, _SAMPLE_LINE_COUNT):
        line = _NOT_DELIMITERS.sub("", line[:_SAMPLE_LINE_LENGTH])
        for delimiter in filter(line.__contains__, _DELIMITERS):
            has_number = any(re.fullmatch(r"[-+−\d. ]+", field) for field in line.split(delimiter))
            votes += delimiter * (_NUMERIC_LINE_WEIGHT if has_number else 1)
    delimiter = max(_DELIMITERS, key=votes.count) if votes else ","
    # A tab leaves the rows of a single column unsplit.
    return "\t" if delimiter == "," and _is_single_column(text, decimal) else delimiter


def _is_single_column(text: str, decimal: str | None) -> bool:
    """Whether the commas in the rows belong to numbers, and so are not delimiters."""
    lines = [line.strip() for line in (text[:_SAMPLE_LENGTH] + "\n").split("\n")]
    del lines[-2 if len(text) > _SAMPLE_LENGTH else -1 :]
    if lines[1:2] == [""] and lines[0].isdecimal():
        lines[0] = ""  # A title, such as a year.
    start = next((i for i, line in enumerate(lines) if _NUMBER.fullmatch(line)), len(lines))
    header = next(filter(None, reversed(lines[:start])), "")
    rows = [line for line in lines[start:] if re.match(r"[-+−]?\d", line) and "," in line]
    is_adjacent = bool(header and lines[start - 1])
    may_be_title = ", " in header and (not is_adjacent or header.startswith("# "))
    # A name with a unit, such as `Length, mm`, is indistinguishable from two names.
    if not rows or ("," in header and not may_be_title):
        return False
    has_one_name = is_adjacent and not may_be_title and len(header.split()) < 3
    # Under a name, a few mistyped values must not split the column.
    if np.mean([bool(_NUMBER.fullmatch(row)) for row in rows]) < (0.5 if has_one_name else 1):
        return False
    has_leading_zero = any(re.search(r",0\d$", row) for row in rows)
    if decimal == "," or has_one_name or (has_leading_zero and not may_be_title):
        return True
    raise AmbiguousCommaError(
        f"Row {lines.index(rows[0]) + 1}: {rows[0]} could be one number or two. Set "
        "`decimal=','` if it is one, or `delimiter=','` if it is two."
    )
