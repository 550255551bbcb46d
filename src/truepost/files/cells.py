"""A grid of strings, and the tokenizer that builds one from delimited text."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from truepost.core.number_parsing import match_strings
from truepost.core.types import Array
from truepost.errors import InputError
from truepost.files import limits

# Unrestricted, a table with a few accented characters fits dozens of encodings.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
# Bounds the number of Python strings that are alive at once.
_BATCH_ROWS = 500


@dataclass(frozen=True)
class Cells:
    """A rectangular grid of trimmed strings.

    Attributes:
        text: The cells in row-major order.
        widths: The number of cells in each row before padding, shaped (row,).
        delimiter: The delimiter of a text file, or "" for a worksheet.
        is_typed_number: Which cells a worksheet stored as numbers, shaped (row, column).
    """

    text: pa.Array
    widths: Array
    delimiter: str = ""
    is_typed_number: Array | np.bool_ = np.False_

    @classmethod
    def from_rows(cls, rows: Iterable[list[str]], path: Path, **attributes: Any) -> Cells:
        row_widths: list[int] = []
        chunks = [pa.array([], pa.large_string())]
        for batch in batched(rows, _BATCH_ROWS, strict=False):
            row_widths += map(len, batch)
            chunks.append(pa.array(list(chain.from_iterable(batch)), pa.large_string()))
        widths = np.array(row_widths, dtype=int)
        width = int(widths.max(initial=0))
        limits.require_within(width, limits.MAX_QUANTITIES, "columns", path)
        limits.require_within(len(widths) * width, limits.MAX_CELLS, "cells", path)
        text = pc.utf8_trim_whitespace(pa.concat_arrays(chunks))
        if len(text) < len(widths) * width:
            is_present = (np.arange(width) < widths[:, None]).ravel()
            text = text.take(pa.array(np.cumsum(is_present) - 1, mask=~is_present)).fill_null("")
        return cls(text, widths, **attributes)

    @cached_property
    def shape(self) -> tuple[int, int]:
        return len(self.widths), int(self.widths.max(initial=0))

    def match(self, pattern: str, where: Array | None = None) -> Array:
        """Return a (row, column) mask of full, case-insensitive matches among `where`."""
        text = self.text if where is None else self.text.filter(where.ravel())
        mask = np.zeros(self.shape, bool)
        mask.ravel()[... if where is None else where.ravel()] = match_strings(text, pattern)
        return mask

    def take(self, rows: Any, column: Any) -> pa.Array:
        return self.text.take(np.ravel(np.asarray(rows, dtype=int) * self.shape[1] + column))

    def __getitem__(self, index: tuple[Any, Any]) -> str:
        return self.take(*index)[0].as_py()


def read_text(path: Path, encoding: str | None) -> tuple[str, list[str]]:
    """Decode a file with universal newlines. The notes mention a detected code page."""
    import chardet

    limits.require_within(path.stat().st_size, limits.MAX_TEXT_BYTES, "bytes", path)
    with path.open("rb") as file:
        # A pipe has no size until it is read.
        raw = file.read(path.stat().st_size or limits.MAX_TEXT_BYTES + 1)
    limits.require_within(len(raw), limits.MAX_TEXT_BYTES, "bytes", path)
    codec = (
        encoding
        or chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS)["encoding"]
    )
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), codec or "utf-8").read()
    except (LookupError, UnicodeError) as error:
        raise InputError(f"{path} cannot be decoded ({error}). Set `encoding`.") from error
    is_code_page = not (encoding or str(codec).lower().startswith("utf") or raw.isascii())
    notes = [f"The file was read as {codec}. If a name looks wrong, set `encoding`."] * is_code_page
    # A table pasted from Markdown keeps its closing code fence.
    text = text.removeprefix("\ufeff").removesuffix("\n```\n").removesuffix("\n```")
    return unicodedata.normalize("NFC", text), notes


def split_text(text: str, delimiter: str, path: Path) -> Cells:
    limits.require_within(text.count("\n") - 1, limits.MAX_ROWS, "rows", path)
    limits.require_within(text.count(delimiter), limits.MAX_CELLS, "cells", path)
    lines = map(str.strip, split_lines(text)) if delimiter == " " else split_lines(text)
    # Strict, because an unclosed quote would otherwise absorb the remaining rows.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return Cells.from_rows(reader, path, delimiter=delimiter)
    except csv.Error as error:
        raise InputError(
            f"{path} is not a table, or has a stray quote, at or above line {reader.line_num} "
            f"({error})."
        ) from error


def split_lines(text: str) -> Iterator[str]:
    # In blocks, because StringIO uses four bytes per character.
    blocks = re.finditer(r"(?s:.{1,100000}).*\n?", text)
    return chain.from_iterable(io.StringIO(block[0]) for block in blocks)
