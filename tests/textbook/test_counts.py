import numpy as np
import pandas as pd
import pytest

from truepost.errors import InputError
from truepost.textbook.counts import parse_binomial, parse_categorical

FLIPS = [1, 0, 1, 1, 0]
LABELS = ["b", "a", "c", "a", "a", "c"]


@pytest.mark.parametrize(
    "data",
    [
        FLIPS,
        tuple(FLIPS),
        np.array(FLIPS, dtype=bool),
        ["Yes", "no", " YES", None, "TRUE", "false"],
        (3, 5),
        [[3, 5]],
        {"Successes": 3, "Trials": 5},
        {"N": [2, 3], "female": [1, 2]},
        {"heads": 3, "tails": 2},
        {"made": [3, 0], "shots": [4, 1], "player": ["p", "q"]},
        {"n": [1, 2, 3, 4, 5], "heads": FLIPS},
        {"flip": [1, 2, 3, 4, 5], "up": FLIPS},
        {"outcome": FLIPS, "age": [30, 41, 25, 60, 33]},
        {"outcome": FLIPS, "weight": [0.5, 4.1, 2.5, 6.0, 3.3], "day": list("abcde")},
    ],
)
def test_three_successes_in_five_trials(data):
    parsed = parse_binomial(data)
    assert (parsed.successes.sum(), parsed.trials.sum()) == (3, 5)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"flip": [1, 0, 2]}, "Row 2, column 'flip': 2 is not an outcome"),
        (["yes", "maybe"], "Row 1.*'maybe'"),
        ({"k": [3, 9], "n": [5, 8]}, "Row 1, column 'k'"),
        ({"k": [3], "n": [5.5]}, "Row 0, column 'n'"),
        ({"smoker": FLIPS, "ill": FLIPS}, "`columns`"),
        ({"ill": FLIPS, "age": [30, 41, 25, 60, 33]}, "`columns`"),
    ],
)
def test_invalid_outcomes(data, message):
    with pytest.raises(InputError, match=message):
        parse_binomial(data)


@pytest.mark.parametrize(
    "data",
    [
        LABELS,
        [*LABELS, None, " "],
        pd.Series(LABELS).value_counts(),
        pd.get_dummies(LABELS),
        {"a": 3, "b": 1, "c": 2},
        {"a": [1, 2], "b": [1, 0], "c": [0, 2]},
        {"Count": [2, 1, 2, 1], "Party": ["a", "b", "c", "a"]},
        {"party": ["a", "b", "c"], "votes": [3, 1, 2]},
        {"id": [4, 9, 2, 7, 1, 5], "colour": LABELS},
        {"day": range(6), "colour": LABELS},
        {"Category": LABELS, "age": [30, 41, 25, 60, 33, 30]},
    ],
)
def test_every_layout_gives_the_same_counts(data):
    parsed = parse_categorical(data)
    assert dict(zip(parsed.categories, parsed.counts.sum(0), strict=True)) == {
        "a": 3,
        "b": 1,
        "c": 2,
    }


@pytest.mark.parametrize(
    ("data", "size", "counts"),
    [
        ([727, 583, 138], None, [727, 583, 138]),
        ([5, 0, 3], None, [5, 0, 3]),
        ([5, 5, 0], 3, [5, 5, 0]),
        ({"count": [1, 1, 0]}, None, [1, 1, 0]),
        ([0, 2, 2, 1, 2], None, [1, 1, 3]),
        ([101, 205, 205] * 10, None, [10, 20]),
        ({"category": [10, 10, 20, 20]}, None, [2, 2]),
        ([10, 10, 20, 20], 4, [10, 10, 20, 20]),
        ([0, 2, 2], 4, [1, 0, 2, 0]),
        ([6, 1, 6], 6, [1, 0, 0, 0, 0, 2]),
        (np.eye(3)[[0, 2, 2]], None, [1, 0, 2]),
        ({"face": [1, 2, 3], "count": [9, 4, 6]}, None, [9, 4, 6]),
        (pd.Series(pd.Categorical(["y"], ["z", "y"])), None, [0, 1]),
    ],
)
def test_numbers_as_labels_or_counts(data, size, counts):
    assert parse_categorical(data, size=size).counts.sum(axis=0).tolist() == counts


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"party": ["a", "b"], "count": [3, 1.7]}, "Row 1, column 'count': 1.7"),
        ({"face": [1, 1, 1.7, 1]}, "Row 2, column 'face': 1.7"),
        ({"face": [1, 1, np.inf, 1]}, "Row 2, column 'face': inf"),
        ({"a": [1, 0], "b": [0, -1]}, "Row 1, column 'b'"),
        ([10, 10, 20, 20], "10, 10, 20, 20 could be labels or counts"),
        ([50, 50, 50], "labels or counts"),
        ([1, 2, 6, 3, 3], "labels or counts"),
        ({"face": [1, 2, 3], "rolls": [9, 4, 6]}, "labels or counts"),
        ({"colour": LABELS, "age": [30, 41, 25, 60, 33, 30]}, "`columns`"),
        ({"colour": LABELS, "shape": LABELS}, "`columns`"),
    ],
)
def test_invalid_labels(data, message):
    with pytest.raises(InputError, match=message):
        parse_categorical(data)


def test_named_categories_set_order_and_reject_others():
    assert parse_categorical(LABELS, list("dcba")).counts.tolist() == [[0, 2, 1, 3]]
    with pytest.raises(InputError, match=r"Row 2.*'c' is not one of 'a', 'b'"):
        parse_categorical(LABELS, ["a", "b"])


def test_as_many_small_numbers_as_categories_are_ambiguous():
    with pytest.raises(InputError, match="labels or counts"):
        parse_categorical([1, 0, 0], size=3)
