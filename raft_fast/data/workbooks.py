"""Reads a workbook's sheets with calamine, and finds the cells that hold an error or a formula without a value.

calamine reads such cells as empty, so they are looked up in the XML, or for `.xls` with xlrd. openpyxl reports them,
but reads neither OpenDocument nor Strict Open XML, and refuses some valid workbooks for their styles.
"""

import io
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from zipfile import BadZipFile, ZipFile, is_zipfile

from raft_fast.data.records import Cell, Fault
from raft_fast.errors import UserError

Place = tuple[int, int]  # a row and a column, from 0

_NO_VALUE = Fault("holds a formula with no saved value; open the workbook in a spreadsheet program, and save it")
_MOST_REPEATS = 10_000  # of an OpenDocument row or cell that are looked at


@dataclass
class Sheet:
    rows: list[list[str]]
    merged: list[tuple[Place, Place]]  # the first and the last cell of each range

    def put(self, row: int, column: int, value: str) -> None:
        """Sets a cell, which may lie beyond the last row or column."""
        self.rows += [[] for _ in range(len(self.rows), row + 1)]
        self.rows[row] += [Cell()] * (column + 1 - len(self.rows[row]))
        self.rows[row][column] = value


def error_cell(text: str) -> Fault:
    return Fault(f"holds the error {text}".strip())


def _cell_text(value: Any) -> str:
    """A workbook stores 12 as 12.0, and shows 15 digits at most."""
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _attributes(element: Element) -> dict[str, str]:
    """Returns them without their namespaces. Of two with one name, the later counts."""
    return {name.rpartition("}")[2]: value for name, value in element.attrib.items()}


def _elements(file: IO[bytes], name: str) -> Iterator[Element]:
    """Yields the elements of that name, one in memory at a time."""
    for _, element in ElementTree.iterparse(file):
        if element.tag.rpartition("}")[2] == name:
            yield element
            element.clear()


def _column_number(reference: str) -> int:
    """Returns 0 for A7, and 26 for AA7."""
    number = 0
    for letter in reference.rstrip("0123456789"):
        number = number * 26 + ord(letter) - ord("A") + 1
    return number - 1


def _excel_fault(cell: Element, zero_is_no_value: bool) -> Fault | None:
    value = cell.findtext("{*}v")
    kind = cell.get("t", "n")
    if kind == "e":
        return error_cell(value or "")
    if cell.find("{*}f") is None or kind == "inlineStr":
        return None
    is_missing = value is None or (value == "" and kind != "str")
    return _NO_VALUE if is_missing or (zero_is_no_value and kind == "n" and value == "0") else None


def _add_excel_faults(archive: ZipFile, sheets: dict[str, Sheet]) -> None:
    book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {link.get("Id"): link.get("Target", "") for link in links}
    # XlsxWriter, which pandas uses, saves 0 for every formula and asks for them all to be calculated on opening.
    zero_is_no_value = book.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
    for entry in book.iterfind("{*}sheets/{*}sheet"):
        about = _attributes(entry)
        member = posixpath.normpath(posixpath.join("/xl", targets[about["id"]])).lstrip("/")
        if about["name"] not in sheets or not re.search(rb"""t=["']e["']|[<:]f[ >/]""", archive.read(member)):
            continue  # most sheets have neither errors nor formulas, and parsing is slow
        with archive.open(member) as file:
            number = 0
            for row in _elements(file, "row"):
                number = int(row.get("r", number + 1))
                column = -1
                for cell in row.iterfind("{*}c"):
                    column = _column_number(cell.attrib["r"]) if "r" in cell.attrib else column + 1
                    fault = _excel_fault(cell, zero_is_no_value)
                    if fault:
                        sheets[about["name"]].put(number - 1, column, fault)


def _open_document_fault(cell: Element, about: dict[str, str]) -> Fault | None:
    if about.get("value-type") == "error":
        return error_cell("".join(cell.itertext()))
    is_missing = "formula" in about and "value-type" not in about and len(cell) == 0
    return _NO_VALUE if is_missing else None


def _add_open_document_row(sheet: Sheet, row: Element, numbers: range) -> None:
    column = 0
    for cell in row:
        about = _attributes(cell)
        n_columns = int(about.get("number-columns-repeated", 1))
        n_rows_spanned = int(about.get("number-rows-spanned", 1))
        if n_rows_spanned > 1:
            sheet.merged.append(((numbers[0], column), (numbers[0] + n_rows_spanned - 1, column)))
        fault = _open_document_fault(cell, about)
        if fault:
            for number in numbers[:_MOST_REPEATS]:
                for index in range(column, column + min(n_columns, _MOST_REPEATS // len(numbers) + 1)):
                    sheet.put(number, index, fault)
        column += n_columns


def _add_open_document_details(archive: ZipFile, sheets: dict[str, Sheet]) -> None:
    """Adds the merged cells too, which calamine reports for Excel's formats alone."""
    with archive.open("content.xml") as file:
        for table in _elements(file, "table"):
            sheet = sheets.get(_attributes(table).get("name", ""))
            if sheet is None:
                continue
            number = 0
            for row in table.iterfind(".//{*}table-row"):
                n_rows = max(1, int(_attributes(row).get("number-rows-repeated", 1)))
                _add_open_document_row(sheet, row, range(number, number + n_rows))
                number += n_rows


def _add_old_excel_faults(path: Path, sheets: dict[str, Sheet]) -> None:
    import xlrd

    try:
        book = xlrd.open_workbook(path, logfile=io.StringIO(), ignore_workbook_corruption=True)
    except (xlrd.XLRDError, xlrd.compdoc.CompDocError) as error:
        raise ValueError(error) from None
    for stored in book.sheets():
        for number, row in enumerate(stored.get_rows()):
            for column, cell in enumerate(row):
                if cell.ctype == xlrd.XL_CELL_ERROR:
                    sheets[stored.name].put(number, column, error_cell(xlrd.error_text_from_code[cell.value]))


def read_sheets(path: Path) -> dict[str, Sheet]:
    """Returns {name: sheet}. A formula gives the value that was saved with it."""
    from python_calamine import CalamineError, CalamineWorkbook

    sheets = {}
    try:
        with CalamineWorkbook.from_path(path) as book:
            for name in book.sheet_names:
                stored = book.get_sheet_by_name(name)
                rows = [[_cell_text(value) for value in row] for row in stored.to_python(skip_empty_area=False)]
                sheets[name] = Sheet(rows, list(stored.merged_cell_ranges or ()))
        if is_zipfile(path):
            with ZipFile(path) as archive:
                if "xl/workbook.xml" in archive.namelist():
                    _add_excel_faults(archive, sheets)
                elif "content.xml" in archive.namelist():
                    _add_open_document_details(archive, sheets)
        else:
            _add_old_excel_faults(path, sheets)
    except (OSError, CalamineError, BadZipFile, ElementTree.ParseError, KeyError, ValueError) as error:
        raise UserError(f"{path}: cannot be read as a workbook: {error}") from None
    return sheets
