import numpy as np
import pandas as pd
import pytest

from truepost.errors import InputError
from truepost.textbook import table

X, Y = [0.5, 2.0, -1.0], [3.0, 1.5, 8.0]


@pytest.mark.parametrize(
    "data",
    [
        list(zip(X, Y, strict=True)),
        np.column_stack([X, Y]),
        (np.array(X), np.array(Y)),
        {" Y ": Y, "X": X},
        {"dose": X, "response": Y},
        {"y": Y, "dose": X},
        {"ID": [7, 3, 9], "dose": X, "site": ["a", "b", None], "response": Y},
        {"Unnamed: 0": [0, 1, 2], "dose": X, "response": Y, "empty": [None] * 3},
        {"z": Y, "x": list(map(str, X)), "y": pd.array(Y, dtype="Float64")},
    ],
)
def test_every_layout_gives_the_same_columns(data):
    np.testing.assert_array_equal(table.columns(data, "x", "y").values.T, [X, Y])


def test_names_are_kept_and_ignored_columns_are_noted():
    parsed = table.columns(pd.DataFrame({"Year": [2001, 2002, 2003], "Cost $": X}), "x")
    assert parsed.names == ("Cost $",)
    assert parsed.notes == ["Columns used: 'Cost $'. Ignored: 'Year'."]


def test_ambiguous_column_selection_raises():
    with pytest.raises(InputError, match=r"'eruptions', 'waiting'.*`columns`"):
        table.columns({"eruptions": X, "waiting": Y}, "x")
    with pytest.raises(InputError, match="takes 2 columns"):
        table.columns(X, "x", "y")


def test_missing_cells_are_counted():
    parsed = table.columns({"x": [1, None, 3, np.nan], "y": ["4", " ", "6", "7"]}, "x", "y")
    assert parsed.values.tolist() == [[1, 4], [3, 6]]
    assert parsed.notes == ["3 missing cells: left out 2 of 4 rows."]
    assert len(table.columns(np.ma.masked_greater([1, 99, 2], 50), "x")) == 2
    with pytest.raises(InputError, match="Every row"):
        table.columns([np.nan], "x")


@pytest.mark.parametrize("cell", ["many", np.inf, "-inf", 1e200, True, 1j, pd.Timestamp(0)])
def test_invalid_cell_error_names_row_and_column(cell):
    data = pd.DataFrame({"a": X, "b": pd.Series([2.5, cell, 3], dtype=object)}).set_axis([2, 5, 6])
    for read in (lambda: table.columns(data, "x", "y"), lambda: table.select_numeric(data)):
        with pytest.raises(InputError, match="Row 5, column 'b'"):
            read()


def test_row_labels_survive_dropped_rows():
    with pytest.raises(InputError, match=r"Row 2, column 'k': 1\.7 is not a count"):
        table.columns({"k": [None, 3, 1.7]}, "k").counts(0)


def test_select_numeric_keeps_every_numeric_column():
    parsed = table.select_numeric(
        {"id": [1, 2, 3], "a": X, "kind": list("pqr"), "b": Y}, min_columns=2
    )
    assert parsed.names == ("a", "b")
    with pytest.raises(InputError, match="at least 2"):
        table.select_numeric(X, min_columns=2)


@pytest.mark.parametrize("data", ["data.csv", np.zeros((2, 2, 2)), {"x": X, "y": [1, 2]}])
def test_non_tabular_data_raise(data):
    with pytest.raises(InputError, match="must be a list, array"):
        table.columns(data, "x", "y")


def test_row_limit():
    with pytest.raises(InputError, match="10,000,000 rows"):
        table.columns(np.broadcast_to(1.0, table.MAX_ROWS + 1), "x")


def test_single_point_is_one_row():
    assert table.columns((2, 19), "x", "y").values.tolist() == [[2, 19]]
    assert table.select_numeric(np.array([3, -1]), min_columns=2).values.tolist() == [[3, -1]]


@pytest.mark.parametrize(
    "cell", ["2", " +2.50 ", "-.5", "5.", "1E3", "-1.5e-03", "007", "0.1234567890123456789"]
)
@pytest.mark.parametrize("dtype", [object, "str", "string", "category"])
def test_numeric_strings_parse_as_python_floats(cell, dtype):
    parsed = table.columns(pd.Series([cell, "NA", None], dtype=dtype), "x")
    assert parsed.values.tolist() == [[float(cell)]]


@pytest.mark.parametrize("cell", ["1,234", "1,5", "1_000", "1e", "0x10", "1e999", "."])
def test_ambiguous_or_invalid_numeric_strings_raise(cell):
    with pytest.raises(InputError, match="Row 1, column 'x'"):
        table.columns(["2", cell], "x")
