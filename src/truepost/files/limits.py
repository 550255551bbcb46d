"""Size limits of the readers, checked before memory is allocated."""

from pathlib import Path

from truepost.errors import InputError

MAX_TEXT_BYTES = 500_000_000
# The size of a workbook once unzipped.
MAX_WORKBOOK_BYTES = 500_000_000
MAX_CELLS = 25_000_000
MAX_ROWS = 5_000_000
# Scalar elements of all variables, and values in all their draws.
MAX_QUANTITIES = 100_000
MAX_DRAW_VALUES = 100_000_000
# Exceeds the largest sample that the sampler stores, so that every saved report loads.
MAX_REPORT_BYTES = 8_000_000_000


def require_within(count: int, limit: int, unit: str, source: Path) -> None:
    if count > limit:
        raise InputError(f"{source} has at least {count:,} {unit}. The limit is {limit:,}.")
