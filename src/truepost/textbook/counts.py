"""Parse binary outcomes, category labels and counts from their common table layouts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from truepost.core.labels import format_names
from truepost.core.number_parsing import is_text
from truepost.core.types import Array
from truepost.errors import InputError
from truepost.textbook import table
from truepost.textbook.types import DataFrame, Series

_OUTCOME = "outcome|outcomes|k|success|result|y|x"
_SUCCESSES = "successes|success|k|y|heads|hits|wins"
_TRIALS = "trials|n|total|attempts"
_FAILURES = "failures|failure|tails|misses|losses"
_LABEL = "category|label|labels|class|choice"
_COUNT = "count|counts|frequency|freq|n"
# With fewer rows, repeated integers such as 10, 10, 20, 20 are as likely to be counts as labels.
_MIN_LABEL_ROWS = 20


@dataclass(frozen=True)
class BinomialCounts:
    """Successes and trials, each shaped (row,). A single outcome is a row with one trial."""

    successes: Array
    trials: Array
    name: str
    notes: list[str]


@dataclass(frozen=True)
class CategoryCounts:
    """Counts shaped (rows, categories). If `ordered`, one row summarizes a sequence of labels."""

    counts: Array
    categories: tuple[str, ...]
    ordered: bool
    notes: list[str]


def parse_binomial(data: Any) -> BinomialCounts:
    """Parse 0/1 outcomes, or successes with trials or failures."""
    is_pair = isinstance(data, tuple) and len(data) == 2
    if is_pair and np.ndim(data[1]) == 0 and data[1] not in (0, 1):
        data = {"successes": np.atleast_1d(data[0]), "trials": np.full(np.size(data[0]), data[1])}
    frame = table.to_frame(data)
    failures = table.find_column(frame, _FAILURES)
    if frame.shape[1] == 1 or (failures is None and not _has_trials(frame)):
        parsed = table.columns(data, _OUTCOME, outcomes=True)
        outcomes = parsed.values[:, 0]
        parsed.require(0, (outcomes == 0) | (outcomes == 1), "an outcome: 0 or 1, yes or no")
        return BinomialCounts(outcomes, np.ones(len(parsed)), parsed.names[0], parsed.notes)
    by_failures = failures is not None and table.find_column(frame, _TRIALS) is None
    parsed = table.columns(data, _SUCCESSES, _FAILURES if by_failures else _TRIALS)
    successes, other = parsed.counts(0), parsed.counts(1)
    trials = successes + other if by_failures else other
    parsed.require(0, successes <= trials, f"a count of successes out of {parsed.names[1]!r}")
    first, second = parsed.names
    role = "failures" if by_failures else "trials"
    interpretation = f"Read {first!r} as successes and {second!r} as {role}."
    notes = parsed.notes if first.casefold() == "successes" else [interpretation, *parsed.notes]
    return BinomialCounts(successes, trials, first, notes)


def parse_categorical(
    data: Any, categories: Sequence[str] | None = None, size: int | None = None
) -> CategoryCounts:
    """Parse labels, counts by label, or a column for each category (one-hot or counts).

    `categories` gives their names and order. Without it, `size` may give their number.
    """
    import pandas as pd

    frame = table.to_frame(data)
    all_columns = range(frame.shape[1])
    label, count = table.find_column(frame, _LABEL), table.find_column(frame, _COUNT)
    numeric = [i for i in table.find_numeric_columns(frame, all_columns) if i != label]
    text = [i for i in all_columns if i not in numeric and not table.is_row_identifier(frame, i)]
    boolean = table.find_numeric_columns(frame, text, outcomes=True)
    if label is None and len(numeric + boolean) > 1 and (count is None or len(numeric) > 2):
        return _parse_category_columns(data, frame, categories)

    keys: Any = None
    if label is None:
        others = text or [i for i in numeric if i != count and count is not None]
        label = others[0] if len(others) == 1 else None
    if count is None and len(numeric) == 1 and len(text) <= 1:
        column = frame.iloc[:, numeric[0]]
        if label is not None:
            count = numeric[0] if frame.iloc[:, label].dropna().is_unique else None
            has_label_name = table.find_column(frame, _LABEL) is not None
            if count is None and not (has_label_name or table.is_row_counter(column)):
                label = None
        elif frame.index.dtype.kind not in "iuM" or _is_count_column(column, size):
            count = numeric[0]
        else:
            label = numeric[0]
    if label is None and (count is None or len(numeric + text) > 1):
        raise InputError(
            f"Cannot determine which of {format_names(frame.columns)} are labels and which are "
            f"counts. Name them 'category' and 'count'. {table.SELECT_COLUMNS}"
        )
    if label is not None:
        keys = frame.iloc[:, label]
    elif frame.index.dtype.kind not in "iu" or (
        isinstance(data, pd.Series) and data.name == "count"
    ):
        keys = frame.index.to_series()
    else:
        keys = pd.Series(categories if len(categories or ()) == len(frame) else range(len(frame)))
    return _parse_labels(frame, keys, label, count, categories, size)


def _has_trials(frame: DataFrame) -> bool:
    numeric = table.find_numeric_columns(frame, range(frame.shape[1]), outcomes=True)
    trials = table.find_column(frame, _TRIALS)
    binary = [i for i in numeric if i != trials and _is_binary(frame, i)]
    if trials is not None:
        return not (binary and table.is_row_counter(frame.iloc[:, trials]))
    unnamed = list(frame.columns) == ["x0", "x1"] and 1 not in binary
    return len(numeric) == 2 and (unnamed or not binary)


def _is_binary(frame: DataFrame, i: int) -> bool:
    column = frame.iloc[:, i]
    return is_text(column) or bool(column.dropna().isin([0, 1, "0", "1"]).all())


def _is_count_column(column: Series, size: int | None) -> bool:
    """Whether a single integer column holds counts rather than labels."""
    values = table.parse_columns(column.to_frame(), [0]).values[:, 0]
    n, distinct = len(values), len(np.unique(values))
    if size is not None and n != size:
        return False
    has_many_repeats = 2 * distinct <= n
    if size is None and (n < 2 or values.max() < n or (has_many_repeats and n >= _MIN_LABEL_ROWS)):
        return False
    has_small_repeats = distinct < n and values.max() <= 2 * n
    if values.max() < n or (size is None and (has_many_repeats or has_small_repeats)):
        raise InputError(
            f"The integers {', '.join(f'{x:g}' for x in values[:6])}{', ...' * (n > 6)} could be "
            "labels or counts. Name their column 'category' or 'count'."
        )
    return True


def _parse_category_columns(
    data: Any, frame: DataFrame, categories: Sequence[str] | None
) -> CategoryCounts:
    parsed = table.select_numeric(data, min_columns=2, outcomes=True)
    for i, name in enumerate(parsed.names):
        parsed.counts(i)
        if table.is_row_counter(frame[name]):
            raise InputError(
                f"Column {name!r} could be labels or counts. Name labels 'category' and their "
                f"counts 'count'. {table.SELECT_COLUMNS}"
            )
    names = parsed.names
    if names == tuple(f"x{i}" for i in range(len(names))):
        has_all_names = categories is not None and len(categories) == len(names)
        names = tuple(categories if categories and has_all_names else map(str, range(len(names))))
    order = tuple(categories or names)
    if unknown := [name for name in names if name not in order]:
        raise InputError(f"Column {unknown[0]!r} is not one of {format_names(order)}.")
    counts = np.zeros((len(parsed), len(order)))
    counts[:, [order.index(name) for name in names]] = parsed.values
    return CategoryCounts(counts, order, False, parsed.notes)


def _parse_labels(
    frame: DataFrame,
    keys: Series,
    label: int | None,
    count: int | None,
    categories: Sequence[str] | None,
    size: int | None,
) -> CategoryCounts:
    import pandas as pd

    codes, distinct = pd.factorize(keys)
    if len(distinct) > table.MAX_COLUMNS:
        raise InputError(
            f"The data have {len(distinct):,} categories. The limit is {table.MAX_COLUMNS:,}."
        )
    observed = [format_category(value) for value in distinct]
    has_counts = count is not None
    order = tuple(categories or _order_categories(keys, observed, size, by_appearance=has_counts))
    # Each label becomes its category's position: nan if it is blank, and -1 if it is unknown.
    position = {name: float(i) for i, name in enumerate(order)} | {"": np.nan}
    indices = np.array([position.get(name, -1.0) for name in observed] + [np.nan])[codes]
    fractions = [i for i, x in enumerate(distinct) if isinstance(x, float) and not x.is_integer()]
    for is_invalid, expected in [
        (np.isin(codes, fractions), "a label"),
        (indices < 0, f"one of {format_names(order)}"),
    ]:
        if is_invalid.any():
            row = int(np.argmax(is_invalid))
            raise table.make_cell_error(
                frame.index[row], keys.name or "category", keys.iloc[row], expected
            )

    frame = frame.copy(deep=False)
    if label is None:
        frame.insert(label := frame.shape[1], "category", indices, allow_duplicates=True)
    else:
        frame.isetitem(label, indices)
    parsed = table.parse_columns(frame, [label] if count is None else [label, count])
    weights = None if count is None else parsed.counts(1)
    counts = np.bincount(parsed.values[:, 0].astype(int), weights, len(order))
    notes = parsed.notes
    if keys.dtype.kind in "iuf" and frame.columns[label if count is None else count] == "x0":
        notes = [f"Read the numbers as {'labels' if count is None else 'counts'}.", *notes]
    return CategoryCounts(counts[None] * 1.0, order, count is None, notes)


def _order_categories(
    keys: Series, observed: list[str], size: int | None, by_appearance: bool
) -> list[str]:
    if keys.dtype == "category":
        return [format_category(value) for value in keys.cat.categories]
    names = [name for name in dict.fromkeys(observed) if name]
    if size is not None and len(names) < size:
        for first in (0, 1):
            if set(names) <= set(codes := [str(first + i) for i in range(size)]):
                return codes
    if by_appearance:
        return names
    return sorted(names, key=lambda name: (int(name) if name.isdecimal() else np.inf, name))


def format_category(value: Any) -> str:
    """Convert a label to a string. A spreadsheet's 2.0 is the label 2."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
