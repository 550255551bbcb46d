"""Text for a terminal."""

import textwrap
from collections.abc import Container, Iterable, Sequence

LINE_WIDTH = 100


def align_columns(rows: Sequence[Sequence[str]], left_aligned: Container[int]) -> str:
    """Format a table. Columns whose index is not in `left_aligned` are right-aligned."""
    columns = [list(map(escape_controls, column)) for column in zip(*rows, strict=True)]
    for index, cells in enumerate(columns):
        pad, width = str.ljust if index in left_aligned else str.rjust, max(map(len, cells))
        columns[index] = [pad(cell, width) for cell in cells]
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def wrap_paragraphs(paragraphs: Iterable[str]) -> str:
    """Escape and wrap each paragraph that is not empty."""
    return "\n".join(
        textwrap.fill(escape_controls(paragraph), LINE_WIDTH, break_on_hyphens=False)
        for paragraph in paragraphs
        if paragraph
    )


def escape_controls(text: str) -> str:
    """Escape control characters, so that a user's text cannot send commands to a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
