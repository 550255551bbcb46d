"""Read one worksheet of a spreadsheet workbook as a grid of strings."""

import re
import unicodedata
import zipfile
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from truepost.errors import InputError
from truepost.files import limits
from truepost.files.cells import Cells

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
# The text of a cell whose formula was never calculated. XML cannot contain this character.
UNCALCULATED = "\0"


def read_sheet(path: Path, sheet: str | None) -> tuple[Cells, list[str]]:
    """Read the named sheet, or the only one with data. The notes mention a choice of sheet."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        formulas = _find_uncalculated_formulas(path) if zipfile.is_zipfile(path) else {}
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            names = [x for x in book.sheet_names if not sheet or x.casefold() == sheet.casefold()]
            if not names:
                available = ", ".join(book.sheet_names)
                raise InputError(f"{path} has no sheet {sheet!r}. It has {available}.")
            sheets = {name: _read_cells(book, name, formulas.get(name, []), path) for name in names}
    except (CalamineError, zipfile.BadZipFile, ElementTree.ParseError, KeyError) as error:
        raise InputError(f"{path} cannot be read as a workbook: {error}") from error
    nonempty = [name for name in names if sheets[name].widths.any()]
    numeric = [name for name in nonempty if sheets[name].match(r"-?[\d.,]+|\x00").sum() > 1]
    name, *others = numeric or nonempty or names[:1]
    if others:
        raise InputError(f"{path} has data in {name}, {', '.join(others)}. Set `sheet`.")
    return sheets[name], [f"The data are from sheet {name!r}."] * (len(nonempty) > 1)


def _read_cells(book: Any, name: str, formulas: list[tuple[int, int]], path: Path) -> Cells:
    sheet = book.get_sheet_by_name(name, load_merged_cells=False)
    height, width = (np.max([sheet.end or (-1, -1), *formulas], axis=0) + 1).tolist()
    limits.require_within(height * width, limits.MAX_CELLS, "cells", path)
    rows = sheet.to_python(skip_empty_area=False)
    rows = [row + [""] * (width - len(row)) for row in rows + [[]] * (height - len(rows))]
    for row, column in formulas:
        rows[row][column] = None
    is_number = np.array([[x is None or type(x) is float for x in row] for row in rows], bool)
    strings = (list(map(_format_cell, row)) for row in rows)
    return Cells.from_rows(strings, path, is_typed_number=is_number)


def _format_cell(cell: Any) -> str:
    if cell is None:
        return UNCALCULATED
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    return str(cell).upper() if isinstance(cell, bool) else unicodedata.normalize("NFC", str(cell))


def _find_uncalculated_formulas(path: Path) -> dict[str, list[tuple[int, int]]]:
    """Return the (row, column) of each xlsx formula with no cached value, by sheet name.

    Calamine reads these as empty cells. XlsxWriter instead caches 0 for every formula, and
    requests a recalculation on load.
    """
    formulas = {}
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        limits.require_within(size, limits.MAX_WORKBOOK_BYTES, "bytes unzipped", path)
        if "xl/workbook.xml" not in archive.namelist():
            return {}
        workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        relations = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        targets = {relation.get("Id"): relation.attrib["Target"] for relation in relations}
        needs_calculation = workbook.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
        for sheet in workbook.iterfind("{*}sheets/{*}sheet"):
            target = "".join(targets[v] for key, v in sheet.attrib.items() if key.endswith("}id"))
            xml = archive.read(target[1:] if target.startswith("/") else f"xl/{target}")
            # An empty string result is cached as type "str" with an empty value.
            values = (
                {
                    cell.attrib["r"]: cell.findtext("{*}v") or cell.get("t") == "str"
                    for cell in ElementTree.fromstring(xml).iterfind(".//{*}c[@r]/{*}f/..")
                }
                if re.search(rb"[<:]f[ >/]", xml)
                else {}
            )
            is_placeholder = needs_calculation and set(values.values()) == {"0"}
            addresses = [key for key, value in values.items() if is_placeholder or not value]
            formulas[sheet.attrib["name"]] = list(map(_parse_address, addresses))
    return formulas


def _parse_address(address: str) -> tuple[int, int]:
    """Convert an address such as B7 to a 0-based (row, column)."""
    letters = address.rstrip("0123456789")
    column = sum((int(letter, 36) - 9) * 26**power for power, letter in enumerate(letters[::-1]))
    return int(address[len(letters) :]) - 1, column - 1
