"""Detect each column's decimal separator, and rewrite its numbers in Python's syntax."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from truepost.core.number_parsing import UNSIGNED_PATTERNS
from truepost.core.types import Array
from truepost.errors import InputError
from truepost.files.cells import Cells

# No-break spaces and apostrophes separate thousands under either decimal separator.
_GROUP_SEPARATORS = "\u00a0\u202f\u2009'’"
_OPPOSITE = {".": ",", ",": "."}
# A regular expression for a number, by decimal separator.
NUMBER_PATTERNS = {
    decimal: rf"[-+−]?(?:[1-9]\d{{0,2}}(?:[{thousands}{_GROUP_SEPARATORS}]\d{{3}})+"
    rf"(?:[{decimal}]\d+)?|{UNSIGNED_PATTERNS[decimal]})"
    for decimal, thousands in _OPPOSITE.items()
}


class NumberParser:
    """Finds the numeric cells, and each column's decimal separator. Masks are (row, column)."""

    def __init__(self, cells: Cells, decimal: str | None) -> None:
        self._cells, self._decimal = cells, decimal
        self._is_valid = is_valid = {
            separator: cells.match(pattern) & ~cells.is_typed_number
            for separator, pattern in NUMBER_PATTERNS.items()
        }
        self.is_number = is_valid["."] | is_valid[","] | cells.is_typed_number
        # For each separator and column, the number of cells that are valid only under it.
        self._votes = {s: (is_valid[s] & ~is_valid[_OPPOSITE[s]]).sum(axis=0) for s in is_valid}
        # Cells such as 1.234 and 1,234 have a different value under each separator.
        self._is_ambiguous = cells.match(".*[.,].*", where=is_valid["."] & is_valid[","])
        utf8 = np.frombuffer(cells.text.buffers()[2] or b"", np.uint8)
        self._needs_rewrite = np.any((utf8 == ord(",")) | (utf8 == ord("'")) | (utf8 > 127))

    def normalize_column(self, rows: Array, column: int, name: object) -> tuple[pa.Array, Array]:
        """Return a column with its numbers in Python's syntax, and a mask of those numbers."""
        decimal = self._decimal or self._infer_decimal(rows, column, name)
        text, is_valid = self._cells.take(rows, column), self._is_valid[decimal][rows, column]
        if decimal == "," or self._needs_rewrite:
            thousands = f"[{_OPPOSITE[decimal]}{_GROUP_SEPARATORS}]"
            numbers = pc.replace_substring_regex(text, thousands, "")
            numbers = pc.replace_substring(pc.replace_substring(numbers, decimal, "."), "−", "-")
            text = pc.if_else(is_valid, numbers, text)
        is_typed = np.broadcast_to(self._cells.is_typed_number, self._cells.shape)
        return text, is_valid | is_typed[rows, column]

    def _infer_decimal(self, rows: Array, column: int, name: object) -> str:
        point_votes, comma_votes = self._votes["."], self._votes[","]
        if point_votes[column] or comma_votes[column]:
            return "." if point_votes[column] >= comma_votes[column] else ","
        ambiguous_rows = rows[self._is_ambiguous[rows, column]]
        if not len(ambiguous_rows):
            return "."
        if point_votes.any() != comma_votes.any():
            return "." if point_votes.any() else ","
        example = self._cells[ambiguous_rows[0], column]
        separator = "." if "." in example else ","
        if self._is_decimal(separator, rows, ambiguous_rows, column):
            return separator
        raise InputError(
            f"Row {ambiguous_rows[0] + 1}, column {name!r}: {example} could be "
            f"{example.replace(separator, '')} or {example.replace(separator, '.')}. Set "
            f"`decimal={_OPPOSITE[separator]!r}` for the first, or `decimal={separator!r}` for "
            "the second."
        )

    def _is_decimal(self, separator: str, rows: Array, ambiguous_rows: Array, column: int) -> bool:
        """Whether a separator before three digits is decimal, when no cell determines that."""
        delimiter = self._cells.delimiter
        if separator == "." and delimiter == "," and self._cells.shape[1] > 1:
            return True
        # Only a semicolon delimiter implies a decimal comma.
        if separator == "," and delimiter != ";":
            return False
        values, ambiguous = self._cells.take(rows, column), self._cells.take(ambiguous_rows, column)
        has_hundreds = pc.any(pc.match_substring_regex(values, r"^[-+−]?\d{3}$")).as_py()
        has_large = pc.any(pc.match_substring_regex(ambiguous, r"\d{3}[.,]")).as_py()
        is_rounded = pc.all(pc.ends_with(ambiguous, "0")).as_py()
        # 1.727 beside 583 may be a count, and so may 12.500 and 31.000 between semicolons.
        may_be_counts = is_rounded and (separator, delimiter) == (".", ";")
        return not (may_be_counts or (has_hundreds and not has_large))
