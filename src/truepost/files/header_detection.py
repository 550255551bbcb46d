"""Locate the header and the data in a grid of cells. Masks are shaped (row, column)."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from truepost.core.number_parsing import BOOLEAN_TOKENS, MISSING_TOKENS
from truepost.core.types import Array
from truepost.errors import InputError
from truepost.files.cells import Cells

MISSING_PATTERN = "|".join(MISSING_TOKENS)
_TOTAL_PATTERN = r"^(?i:(?:grand )?totals?:?|sum|summe|gesamt|totale|totaal|итого|合計)$"
_YEAR_PATTERN = r"(?:1[89]|20)\d\d"
# The header is searched for in this many non-empty rows, which exceeds any usual preamble.
_MAX_LEADING_ROWS = 50
_SET_HEADER_ROW = "Set `header_row` to the header's row number, or to 0 if there is no header."


@dataclass(frozen=True)
class Layout:
    """0-based indices of the header (None if there is none), the data rows and the columns."""

    header: int | None
    rows: Array
    columns: Array
    notes: list[str]


def find_layout(cells: Cells, is_number: Array, header_row: int | None) -> Layout:
    """Exclude titles, empty rows, a final total and footnotes. `header_row` is 1-based."""
    is_filled = ~cells.match("", where=~is_number)
    rows = np.flatnonzero(is_filled.any(axis=1))
    if not len(rows):
        raise InputError("The file is empty.")
    notes = []
    if header_row is None:
        leading_rows = _LeadingRows(cells, is_filled, is_number, rows)
        header, start = leading_rows.find_header()
        leading_rows.reject_numeric_header(start, has_header=header is not None)
        if start > rows[0] + (header is not None):
            notes.append(f"The table starts at row {(start if header is None else header) + 1}.")
        elif header is not None and not is_number.any():
            notes.append(f"Row {header + 1} was read as the header. If not, set `header_row=0`.")
    elif header_row == 0 or header_row - 1 in rows:
        header, start = header_row - 1 if header_row else None, header_row
    else:
        raise InputError(f"`header_row` is {header_row}, but that row is empty.")

    if not len(rows := rows[rows >= start]):
        raise InputError("The file has a header, but no row of data below it.")
    if (end := _find_footnote(cells, is_filled, is_number, rows)) < len(rows):
        notes.append(f"The text from row {rows[end] + 1} down was left out, as a footnote.")
        rows = rows[:end]
    if len(rows) > 1 and _has_total_row(cells, is_number, rows):
        notes.append(f"Row {rows[-1] + 1} was left out, as a row of totals.")
        rows = rows[:-1]
    is_column = is_filled[rows].any(axis=0)
    if header is not None:
        # A number beyond the header may have been split at an unquoted comma.
        for row in rows[is_number[rows, cells.widths[header] :].any(axis=1)][:1]:
            raise InputError(
                f"Row {row + 1} has {cells.widths[row]} cells, but the header in row {header + 1} "
                f"has {cells.widths[header]}. Name every column and quote any number that "
                "contains the delimiter, or set `delimiter` or `header_row`."
            )
        is_column |= is_filled[header]
    if is_column.sum() == 1:
        # In a single column, an empty row is a missing value.
        rows = np.arange(rows[0] if header is None else header + 1, rows[-1] + 1)
    return Layout(header, rows, np.flatnonzero(is_column), notes)


class _LeadingRows:
    """The first non-empty rows after any comments and title block, indexed from 0."""

    def __init__(self, cells: Cells, is_filled: Array, is_number: Array, rows: Array) -> None:
        self._all_cells, self._all_rows = cells, rows
        rows = rows[:_MAX_LEADING_ROWS]
        is_comment = pc.match_substring_regex(cells.take(rows, 0), "^(?:#[ #]|sep=.?$|```)")
        rows = rows[np.argmin(is_comment.to_pylist()) :]
        self.rows = rows = rows[self._count_title_rows(rows, is_filled[rows], is_number[rows]) :]
        width = cells.shape[1]
        self.cells = Cells(cells.take(rows[:, None], np.arange(width)), np.full(len(rows), width))
        self.is_filled, self.is_number = is_filled[rows], is_number[rows]
        self.filled_counts = self.is_filled.sum(axis=1)

    def _count_title_rows(self, rows: Array, is_filled: Array, is_number: Array) -> int:
        """Count the rows of a title block, of any width, above an empty row and a header."""
        counts, has_number = is_filled.sum(axis=1), is_number.any(axis=1)
        for i in np.flatnonzero(np.diff(rows[:-1]) > 1)[::-1] + 1:
            is_title = i == 1 or (has_number.any() and not has_number[:i].any())
            is_header = not has_number[i] and counts[i] >= counts[i + 1]
            tokens = {cell.casefold() for cell in self._get_row(rows[i]) if cell}
            has_value = not tokens.isdisjoint({*MISSING_TOKENS, *BOOLEAN_TOKENS})
            if is_title and is_header and not has_value and not self._has_recurring_cell(rows[i]):
                return int(i)
        return 0

    def _get_row(self, row: int) -> list[str]:
        return self._all_cells.take(row, np.arange(self._all_cells.shape[1])).to_pylist()

    def _has_recurring_cell(self, row: int) -> bool:
        """Whether a cell of a row of the file occurs again in its column, as a label does."""
        below = self._all_rows[self._all_rows > row]
        return any(
            pc.any(pc.equal(self._all_cells.take(below, column), cell)).as_py()
            for column, cell in enumerate(self._get_row(row))
            if cell
        )

    def find_header(self) -> tuple[int | None, int]:
        """Return the file's header row, and its first row that may hold data."""
        cells, rows, counts = self.cells, self.rows, self.filled_counts
        # Above a column of counts, `yes` is a name.
        is_count_column = self.is_number.any(axis=0) & (cells.shape[1] > 1)
        is_value = self.is_number | (cells.match("|".join(BOOLEAN_TOKENS)) & ~is_count_column)
        is_text = ~is_value & ~cells.match(MISSING_PATTERN)
        # From its first value down, a value column has no more text cells than values.
        text_counts = (is_text & np.logical_or.accumulate(is_value, axis=0)).sum(axis=0)
        is_value_column = is_value.any(axis=0) & (is_value.sum(axis=0) >= text_counts)
        if not is_value_column.any():
            first = int(np.argmax(counts == counts.max()))
            if len(rows) > first + 2 and self._is_title(first, first + 1, min_words=3):
                first += not self._has_recurring_cell(rows[first + 1])
            row = int(rows[first])
            return (None, row) if self._has_recurring_cell(row) else (row, row + 1)

        is_text_row = is_text[:, is_value_column].any(axis=1) & ~self.is_number.any(axis=1)
        is_text_row &= is_text.sum(axis=1) >= is_value.sum(axis=1)
        is_single_cell = (counts == 1) & (counts[is_value.any(axis=1)].max() > 1)
        has_no_values = ~self.is_filled[:, is_value_column].any(axis=1)
        is_preamble = np.logical_and.accumulate(is_text_row | is_single_cell | has_no_values)
        is_wide = (counts > 1) | (is_value_column.sum() == 1)
        candidates = np.flatnonzero(is_preamble & is_text_row & is_wide)
        if not len(candidates):
            if (is_name_row := is_text_row & (counts == counts.max())).any() and cells.shape[1] > 1:
                raise InputError(
                    f"Row {rows[np.argmax(is_name_row)] + 1} holds only text, but rows above it "
                    f"hold numbers. {_SET_HEADER_ROW}"
                )
            return None, int(rows[np.argmin(np.logical_and.accumulate(is_text_row))])
        # Cells above empty columns do not count: a comma may have split a title.
        widths = self.is_filled[candidates][:, self.is_filled[~is_preamble].any(axis=0)].sum(axis=1)
        header, *others = candidates[widths == widths.max()]
        while others and self._is_title(header, others[0]):
            header, *others = others
        if others:
            column, row = np.argmax(is_text[others[0]] & is_value_column), rows[others[0]] + 1
            raise InputError(
                f"Row {row}, column {cells[header, column]!r}: {cells[others[0], column]!r} is not "
                f"a number. Correct or delete it, or if that row is the header, set "
                f"`header_row={row}`."
            )
        columns, row = np.flatnonzero(self.is_filled[header]), int(rows[header]) + 1
        if cells.match(r"[-+]?\d[\d.,]*\S{0,3}|#.*[!?]")[header, columns].all():
            raise InputError(
                f"Row {row}, column {columns[0] + 1}: {cells[header, columns[0]]!r} is not a "
                f"number, and does not look like a name. If it is one, set `header_row={row}`."
            )
        return row - 1, row

    def _is_title(self, upper: int, lower: int, min_words: int = 0) -> bool:
        """Whether the upper of two text rows is a title, so that the lower is not a bad value."""
        if self.rows[lower] - self.rows[upper] > lower - upper:
            return True
        title, name = (self.cells[i, np.argmax(self.is_filled[i])] for i in (upper, lower))
        is_name = name[0].isalpha() and not re.search(r"\s\d", name)
        is_longer = len(title.split()) >= max(min_words, len(name.split()) + 1)
        return self.filled_counts[upper] == 1 and is_longer and is_name

    def reject_numeric_header(self, start: int, has_header: bool) -> None:
        """Raise InputError if the first data row may be names: years, or 0, 1, ... from pandas."""
        first = np.searchsorted(self.rows, start)
        if first + 2 > len(self.rows) or not self.is_number[first].any():
            return
        columns = np.flatnonzero(self.is_number[first])
        names = [self.cells[first, column] for column in columns]
        is_index = names == list(map(str, range(len(names)))) and not has_header
        if not is_index and not all(re.fullmatch(_YEAR_PATTERN, name) for name in names):
            return
        below = np.s_[first + 1 :, columns]
        is_fraction = (self.is_number & ~self.cells.match(r"[-+−]?\d+"))[below]
        if is_index:
            # With fewer than four rows, a first value of 0 is as likely as a header.
            is_ambiguous = len(is_fraction) > 3 and bool(is_fraction.all(axis=0).any())
        else:
            has_fractions = 2 * is_fraction.sum() > self.is_number[below].sum()
            has_thousands = self.cells.match(r"\d{4}(?:[.,]\d*)?|\d\D\d{3}\D\d+")[below].any()
            indicators = [has_fractions, len(is_fraction) > 2 and not has_thousands]
            is_ambiguous = all(indicators) if has_header else any(indicators)
        if is_ambiguous:
            raise InputError(
                f"Row {self.rows[first] + 1} ({', '.join(names[:5])}) could be data, or a header "
                f"of {'column numbers' if is_index else 'years'}. {_SET_HEADER_ROW}"
            )


def _find_footnote(cells: Cells, is_filled: Array, is_number: Array, rows: Array) -> int:
    """Return the index in `rows` of the trailing single text cells, or `len(rows)` if none."""
    numeric_rows = np.flatnonzero(is_number.any(axis=1)[rows])
    end = int(numeric_rows[-1]) + 1 if len(numeric_rows) else len(rows)
    last, below = rows[end - 1], rows[end:]
    if not len(below) or is_filled[last].sum() == 1 or is_filled[below].sum() > len(below):
        return len(rows)
    return end if below[0] > last + 1 or cells.widths[below].max() == 1 else len(rows)


def _has_total_row(cells: Cells, is_number: Array, rows: Array) -> bool:
    """Whether the last row has numbers, and is the only one with a leading label like Total."""
    label_columns = np.flatnonzero(~is_number[rows[-1], :3] & is_number[rows[-1]].any())
    matches = (pc.match_substring_regex(cells.take(rows, i), _TOTAL_PATTERN) for i in label_columns)
    return any(is_total[-1].as_py() and pc.sum(is_total).as_py() == 1 for is_total in matches)
