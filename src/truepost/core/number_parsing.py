"""Convert text to numbers, for the file readers and for DataFrames of strings.

pandas and PyArrow are imported on first use, so that listing the textbook models is fast.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from truepost.core.types import Array
from truepost.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

# Tokens and patterns match in any letter case.
MISSING_TOKENS = ("", "na", "n/a", "#n/a", "nan", "null")
BOOLEAN_TOKENS = {"yes": 1, "no": 0, "true": 1, "false": 0}
# These are common column names too, so header detection does not use them.
_OUTCOME_TOKENS = {"y": 1, "n": 0, "success": 1, "failure": 0, "heads": 1, "tails": 0}
# A regular expression for an unsigned number without thousands separators, by decimal separator.
UNSIGNED_PATTERNS = {
    decimal: rf"(?:\d+[{decimal}]?\d*|[{decimal}]\d+)(?:e[-+]?\d+)?|inf|infinity"
    for decimal in ".,"
}


def match_strings(text: pa.Array, pattern: str) -> Array:
    """Return a mask of the strings that match `pattern` in full."""
    import pyarrow.compute as pc

    return np.asarray(pc.match_substring_regex(text, f"^(?i:{pattern})$"))


def convert_strings(text: pa.Array, is_number: Array) -> Array:
    """Convert the strings at `is_number`, which are in Python's syntax. The others are nan."""
    import pyarrow.compute as pc

    numbers = pc.if_else(is_number, text, None).cast("float64")
    return numbers.to_numpy(zero_copy_only=False, writable=True)


def parse_floats(column: pd.Series, outcomes: bool) -> Array:
    """Return a column as floats: nan for a missing cell, and inf for a non-numeric one.

    With `outcomes`, booleans and tokens such as yes and no are 1 and 0.
    """
    import pandas as pd
    import pyarrow as pa

    if column.dtype.kind in ("iufb" if outcomes else "iuf"):
        return column.to_numpy(dtype=float, na_value=np.nan)
    try:
        codes, distinct = pd.factorize(column)
    except TypeError as error:
        raise InputError(f"Column {column.name!r} holds more than one value in a cell.") from error
    tokens = pd.Series(distinct, dtype=object).astype(str).str.strip().str.casefold()
    text = pa.array(tokens, pa.large_string())
    is_number = match_strings(text, f"[-+]?(?:{UNSIGNED_PATTERNS['.']})")
    numbers = pd.Series(convert_strings(text, is_number))
    if outcomes:
        numbers = numbers.fillna(tokens.map(BOOLEAN_TOKENS | _OUTCOME_TOKENS))
    numbers = numbers.fillna(np.inf).mask(tokens.isin(MISSING_TOKENS))
    return np.append(numbers.to_numpy(), np.nan)[codes]


def is_text(column: pd.Series, outcomes: bool = False) -> bool:
    """Whether a column has cells, and none of them holds a number."""
    if column.dtype.kind in "iu" or column.empty:
        return False
    return not np.isfinite(parse_floats(column, outcomes)).any()
