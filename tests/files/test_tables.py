import re
import zipfile

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from truepost.errors import InputError
from truepost.files import limits, read_table

CLEAN = {"x": [4.339, -0.5, 1232.25], "y": [3.0, 7.5, 2.125]}
BODY = "4.339,3\n-0.5,7.5\n1232.25,2.125\n"
TEXT = f"x,y\n{BODY}"
EUROPEAN = TEXT.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, file_encoding="utf-8", **options):
        path = tmp_path / "data.csv"
        path.write_bytes(content.encode(file_encoding))
        return read_table(path, **options)

    return read


@pytest.fixture
def workbook(tmp_path):
    def workbook(**sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "data.xlsx")
        return tmp_path / "data.xlsx"

    return workbook


VARIANTS = {
    "clean": TEXT,
    "byte-order mark": f"\ufeff{TEXT}",
    "windows": TEXT.replace("\n", "\r\n"),
    "old mac": TEXT.replace("\n", "\r"),
    "mixed line ends": TEXT.replace("\n", "\r\n", 2),
    "tabs": TEXT.replace(",", "\t"),
    "semicolons": TEXT.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "decimal commas and tabs": EUROPEAN.replace(";", "\t"),
    "quoted decimal commas": 'x,y\n"4,339",3\n"-0,5","7,5"\n"1232,25","2,125"\n',
    "thousands points": EUROPEAN.replace("1232", "1.232"),
    "thousands commas": TEXT.replace("1232.25", '"1,232.25"'),
    "thousands spaces": EUROPEAN.replace("1232", "1\u00a0232"),
    "minus sign": TEXT.replace("-", "−"),
    "title": f"My measurements\n{TEXT}",
    "padded title": f"Wings, in spring;\n;\n{EUROPEAN}",
    "title that is a year": f"2024\n\n{TEXT}",
    "title with a comma": f"Wings, in spring\n\n{TEXT}",
    "comments": f"# Exported: today, by hand\n# Source: a; b\n{TEXT}",
    "footnote": f"{TEXT},\nSource: my notebook,\n",
    "code fence": f"```csv\n{TEXT}```\n",
    "separator line": f"sep=;\n{EUROPEAN}",
    "empty rows": f"\n\nx,y\n\n{BODY},\n  \n\n",
    "spaces": TEXT.replace(",", " , "),
    "trailing separator": TEXT.replace("\n", ",\n"),
    "no last line end": TEXT.strip(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_gives_the_clean_table(read, variant):
    assert read(VARIANTS[variant]).to_dict("list") == CLEAN


@pytest.mark.parametrize("text", [BODY, EUROPEAN.partition("\n")[2], f"My wings\n\n{BODY}"])
def test_file_with_no_header_keeps_its_first_row(read, text):
    assert read(text).to_dict("list") == {0: CLEAN["x"], 1: CLEAN["y"]}


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *[(name, "cp1252") for name in ("länge", "España", "temp °C", "Crème brûlée", "µm")],
        *[(name, "utf-8") for name in ("é", "Größe", "µm", "°", "长", "длина крыла")],
        ("θ 👩\u200d🎨", "utf-8"),
        ("θ", "utf-16"),
    ],
)
def test_encodings(read, name, encoding):
    assert read(f"{name};n\n1,5;2\n", encoding).to_dict("list") == {name: [1.5], "n": [2]}


def test_detected_encoding_is_noted_and_can_be_overridden(read):
    assert "`encoding`" in read("Łódź\n1\n", "cp1250").attrs["notes"][0]
    assert list(read("Łódź\n1\n", "cp1250", encoding="cp1250")) == ["Łódź"]
    with pytest.raises(InputError, match=r"klingon.*`encoding`"):
        read(TEXT, encoding="klingon")


def test_rows_are_numbered_as_in_the_file(read):
    assert list(read("Title\n\nx,y\n1,2\n\n3,4\n").index) == [4, 6]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("y\n1,64\n1,7\n2\n", [1.64, 1.7, 2]),
        ("y\n1,64\n1,72\n", [1.64, 1.72]),
        ("1,05\n1,72\n", [1.05, 1.72]),
        ("Midge wings\nlength\n1,64\n1,72\n", [1.64, 1.72]),
        ("y\n1.234\n2.345\n", [1.234, 2.345]),
        ("y\n1,234.5\n17\n", [1234.5, 17]),
        ("y\n\n1.5\nNA\n\n2\n\n", [np.nan, 1.5, np.nan, np.nan, 2]),
    ],
)
def test_one_column(read, text, values):
    np.testing.assert_array_equal(read(text).to_numpy(), np.array(values)[:, None])


def test_three_decimals_between_semicolons_are_decimals(read):
    for text in ("x;y\n4,339;3,397\n4,427;2,715\n", "x;y\n4.339;3.397\n4.427;2.715\n"):
        assert read(text).to_dict("list") == {"x": [4.339, 4.427], "y": [3.397, 2.715]}


@pytest.mark.parametrize(
    ("text", "option", "options", "values"),
    [
        ("1,64\n1,72\n", "decimal=','", {"decimal": ","}, [[1.64], [1.72]]),
        ("1,64\n1,72\n", "delimiter=','", {"delimiter": ","}, [[1, 64], [1, 72]]),
        ("Wings, in spring\n\n3,69\n", "one number or two", {"delimiter": ","}, [[3, 69]]),
        ("year, month\n\n1234,05\n", "one number or two", {"delimiter": ","}, [[1234, 5]]),
        ("# Wings, dry\n3,69\n4,1\n", "one number or two", {"decimal": ","}, [[3.69], [4.1]]),
        ("y\n1,234\n2,345\n", "decimal=','", {"decimal": ","}, [[1.234], [2.345]]),
        ("y\n1,234\n2,345\n", "decimal='.'", {"decimal": "."}, [[1234], [2345]]),
        ("n;m\n1.727;1\n583;2\n", "decimal=','", {"decimal": ","}, [[1727, 1], [583, 2]]),
        ("n;m\n12.500;1\n3.000;2\n", "decimal='.'", {"decimal": "."}, [[12.5, 1], [3, 2]]),
        ('n,m\n"1,727",1\n', "decimal='.'", {"decimal": "."}, [[1727, 1]]),
        ("a,b\nx,y\n1,2\n", "header_row=2", {"header_row": 2}, [[1, 2]]),
        ("2024\n1.5\n2.5\n", "header of years", {"header_row": 1}, [[1.5], [2.5]]),
        ("2023;2024\n1,5;2,5\n", "header of years", {"header_row": 1}, [[1.5, 2.5]]),
        ("2024\n3\n5\n4\n", "header of years", {"header_row": 0}, [[2024], [3], [5], [4]]),
        ("Year,2024\nx,y\n1,2\n", "header_row", {"header_row": 2}, [[1, 2]]),
        (
            "0\n1.5\n2.5\n3.5\n4.5\n",
            "header_row",
            {"header_row": 1},
            [[1.5], [2.5], [3.5], [4.5]],
        ),
    ],
)
def test_ambiguous_file_names_the_option_that_resolves_it(read, text, option, options, values):
    with pytest.raises(InputError, match=re.escape(option)):
        read(text)
    assert read(text, **options).to_numpy().tolist() == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y\noops\n1\n2\n", "Row 2, column 'y': 'oops'"),
        ("wing length\nabout 3\n1\n2\n", "Row 2, column 'wing length'"),
        ("1.6x\n1.7\n1.8\n", "Row 1, column 1: '1.6x'"),
        ("x,y\n4,339,3,397\n", "Row 2 has 4 cells"),
        ('x,y\n1,"2\n3,4\n', "stray quote"),
        ("x,y\n", "no row of data"),
        ("", "empty"),
        (" \n,,\n", "empty"),
    ],
)
def test_no_row_is_silently_lost(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_invalid_cell_is_kept_as_text(read):
    assert read("x;y\n#DIV/0!;1\n2,5;2\n")["x"].to_dict() == {2: "#DIV/0!", 3: "2.5"}
    assert read("y\n1,5\n2,5x\n3,5\n")["y"].tolist() == ["1.5", "2,5x", "3.5"]
    assert read("oops,1\n2.5,2\n")[0].to_dict() == {1: "oops", 2: "2.5"}
    assert read("x;y\n1.5;1\n2.5;2\n3,5;3\n")["x"].tolist() == ["1.5", "2.5", "3,5"]


def test_labels_and_outcomes(read):
    assert read("colour\nred\nblue\nred\n").to_dict("list") == {"colour": ["red", "blue", "red"]}
    assert read("red\nblue\nred\n").to_dict("list") == {0: ["red", "blue", "red"]}
    assert read("Our poll\n\ncolour\nred\nred\n").to_dict("list") == {"colour": ["red", "red"]}
    assert read("yes\nno\nno\n").to_dict("list") == {0: ["yes", "no", "no"]}
    assert read("yes,no\n30,9\n").to_dict("list") == {"yes": [30], "no": [9]}
    assert read("Bush,727\nother,137\n").to_dict("list") == {0: ["Bush", "other"], 1: [727, 137]}


def test_semicolon_in_a_text_cell_is_not_a_delimiter(read):
    assert read("x,note\n1,a;b\n2,c\n").to_dict("list") == {"x": [1, 2], "note": ["a;b", "c"]}


def test_total_row_is_dropped_and_noted(read):
    table = read("choice,count\na,3\nb,4\nTotal,7\n")
    assert table["count"].tolist() == [3, 4]
    assert table.attrs["notes"] == ("Row 4 was left out, as a row of totals.",)


def test_columns_are_chosen_by_name_or_position(read):
    assert read(TEXT, columns=["Y", "1"]).to_dict("list") == {"y": CLEAN["y"], "x": CLEAN["x"]}
    with pytest.raises(InputError, match=r"no column 'z'.*'x', 'y'"):
        read(TEXT, columns=["z"])


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(*[st.floats(allow_nan=False, allow_infinity=False)] * 2), min_size=1),
    st.sampled_from([(",", "."), (";", ","), ("\t", ".")]),
)
def test_floats_round_trip(tmp_path_factory, rows, separators):
    delimiter, decimal = separators
    lines = [delimiter.join(repr(x).replace(".", decimal) for x in row) for row in rows]
    path = tmp_path_factory.mktemp("digits") / "data.csv"
    path.write_text("\n".join([f"x{delimiter}y", *lines]))
    assert read_table(path).to_numpy().tolist() == [list(row) for row in rows]


def test_workbook_with_a_title_notes_and_numbers_as_text(workbook):
    rows = [["My wings"], [], [None, "x", "y"], [None, 4.339, 3], [None, -0.5, "7,5"]]
    table = read_table(workbook(About=[["Read me"]], Data=[*rows, [None, 1232.25, 2.125]]))
    assert table.to_dict("list") == CLEAN
    assert list(table.index) == [4, 5, 6]


def test_two_data_sheets_require_sheet_option(workbook):
    path = workbook(First=[["k"], [1], [2]], Second=[["k"], [True], [False]], Third=[[3], [4]])
    with pytest.raises(InputError, match="`sheet`"):
        read_table(path)
    assert read_table(path, sheet="second")["k"].tolist() == ["TRUE", "FALSE"]
    with pytest.raises(InputError, match="no sheet 'Fourth'"):
        read_table(path, sheet="Fourth")


def test_unreadable_files_raise(tmp_path):
    (tmp_path / "broken.xlsx").write_text("x,y")
    for name, message in [
        ("absent.csv", "No such"),
        ("broken.xlsx", "workbook"),
        ("", "directory"),
    ]:
        with pytest.raises(InputError, match=message):
            read_table(tmp_path / name)


def test_limits(read, tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(limits.MAX_TEXT_BYTES + 1)
    with pytest.raises(InputError, match="limit is 500,000,000"):
        read_table(tmp_path / "huge.csv")
    with pytest.raises(InputError, match="limit is 5,000,000"):
        read("1\n" * (limits.MAX_ROWS + 2))
    # One long row would make every other row as long.
    with pytest.raises(InputError, match="limit is 25,000,000"):
        read("," * 10_000 + "\n1" * 10_000)
    monkeypatch.setattr(limits, "MAX_WORKBOOK_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "dense.xlsx", "w", zipfile.ZIP_DEFLATED) as dense:
        dense.writestr("sheet.xml", " " * 2000)
    with pytest.raises(InputError, match="unzipped"):
        read_table(tmp_path / "dense.xlsx")


@pytest.mark.parametrize(
    "title",
    ["Readings, March", "Readings; March", "March 3, 2024", "Site A, B\nin mm, dry", "2024"],
)
@pytest.mark.parametrize(
    ("body", "expected"), [("1.5\n2.25\n", [1.5, 2.25]), ("1,5\n2,25\n", [1.5, 2.25])]
)
def test_title_above_one_column(read, title, body, expected):
    assert read(f"{title}\n\nx\n{body}").to_dict("list") == {"x": expected}


@pytest.mark.parametrize("header", ["x,y\n", "x, y"])
def test_two_names_above_pairs_of_integers_are_a_header(read, header):
    assert read(f"{header}\n3,69\n4,15\n").to_dict("list") == {"x": [3, 4], "y": [69, 15]}


def test_title_above_one_column_of_labels(read):
    assert read("Poll, March\n\nvote\na\nb\na\n").to_dict("list") == {"vote": list("aba")}


@pytest.mark.parametrize("text", ["2001\n2002\n2003\n2004\n", "2001,1.5\n2002,2.5\n"])
def test_column_of_years_is_data(read, text):
    assert read(text).iloc[0, 0] == 2001


def test_formula_with_no_cached_value_raises(workbook):
    path = workbook(About=[["Read me"]], Data=[["x", "y"], [1.5, 3], [2.5, "=A3*2"], ["=A2", 4]])
    with pytest.raises(InputError, match=r"Row 4, column 'x'.*formula with no cached value"):
        read_table(path)
    path = workbook(Data=[["x", "y"], [1.5, "=A2*2"], [2.5, "=A3*2"]])
    with pytest.raises(InputError, match=r"Row 2.*formula"):
        read_table(path)
    assert read_table(path, columns=["x"])["x"].tolist() == [1.5, 2.5]


def test_cached_formula_values_are_read_unless_they_are_placeholders(workbook, tmp_path):
    source, path = workbook(Data=[["x"], [1.5], ["=A2*2"]]), tmp_path / "cached.xlsx"

    def write_cached_value(value):
        with zipfile.ZipFile(source) as original, zipfile.ZipFile(path, "w") as copy:
            for name in original.namelist():
                copy.writestr(name, re.sub(rb"<v ?/>|<v></v>", value, original.read(name)))

    write_cached_value(b"<v>3</v>")
    assert read_table(path)["x"].tolist() == [1.5, 3]
    write_cached_value(b"<v>0</v>")
    with pytest.raises(InputError, match="formula"):
        read_table(path)


@pytest.mark.parametrize(
    "text",
    [
        "Site; A\n\nx,note\n1.25,a;b\n2.5,c;d\n",
        "x,note\n1.25,1;2\n2.5,3;4\n",
        "Site A, B\nin mm, dry\n\nx;note\n1,25;a, b\n2,5;c, d\n",
        "```csv\nx\n1.25\n2.5\n```\n",
        "Wings, in spring\n\nx\twidth, mm\n1,25\t3\n2,5\t7\n",
    ],
)
def test_text_cells_do_not_determine_the_delimiter(read, text):
    assert read(text)["x"].tolist() == [1.25, 2.5]


def test_header_above_an_empty_row_and_a_missing_value_is_not_a_title(read):
    assert read("name,score\n\nAnn,NA\nBob,3\n")["name"].tolist() == ["Ann", "Bob"]
