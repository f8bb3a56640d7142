"""The `Record`s of tables: CSV, TSV and the sheets of a workbook. Every cell stays text."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice, tee, zip_longest
from pathlib import Path
from string import ascii_uppercase
from typing import NamedTuple

from raft_fast.data import records
from raft_fast.data.formats import FileOptions, lines_of, open_text
from raft_fast.data.records import Cell, Fault, Record, field_name, fields_of, numbered
from raft_fast.data.workbooks import Sheet, error_cell, read_sheets
from raft_fast.errors import UserError

logger = logging.getLogger(__name__)

_HEADER_WITHIN = 30  # lines
_TOP_LINES = 200  # room for a few rows of many lines each
_WIDEST_HEADER = 100_000  # characters
_DELIMITERS = "\t;|,"  # those that are rare in text first
_NO_DELIMITER = "\x1f"  # for one column, whose commas are text
_FEWEST_ALIKE = 0.75  # of the rows of a table without a header, which a delimiter must give one width
_COLUMN_NAME = re.compile(r"[^\W\d].{0,40}")
_ERRORS = {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"}

Rows = Sequence[list[str]]


class Header(NamedTuple):
    line: int  # the last one above the rows
    names: list[str]
    remark: str = ""  # on how the table is read, unless that is plain


def _cell(text: str) -> Cell:
    return text if isinstance(text, Fault) else Cell(text.strip())


def _trimmed(texts: Sequence[str]) -> list[str]:
    cells: list[str] = [_cell(text) for text in texts]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def could_be_header(rows: Rows) -> bool:
    """Returns whether the first row looks like names that no other row repeats, or like pandas' 0, 1, 2."""
    names = list(filter(None, rows[0]))
    if names == [str(number) for number in range(len(names))]:
        return True
    below = {place for row in rows if row != rows[0] for place in enumerate(row) if place[1]}
    return all(map(_COLUMN_NAME.fullmatch, names)) and below.isdisjoint(enumerate(rows[0]))


def _n_known(row: list[str], options: FileOptions) -> int:
    return len(set(filter(options.is_known, map(field_name, row))))


def _header_at(line: int, row: list[str]) -> Header:
    names = [name or f"column {position}" for position, name in enumerate(row, 1)]
    return Header(line, names, f"the header is on line {line}, and what is above it is not read" if line > 1 else "")


def _named_header(rows: Rows, options: FileOptions) -> Header | None:
    """The first row that has two known columns."""
    for line, row in enumerate(rows[:_HEADER_WITHIN], 1):
        if _n_known(row, options) >= 2:
            return _header_at(line, row)
    return None


def _implied_header(rows: Rows, options: FileOptions) -> Header | None:
    """MMLU has no header: each row is a question, its choices and the right one's letter."""
    n_titles = next((index for index, row in enumerate(rows[:_HEADER_WITHIN]) if len(row) >= 4), None)
    if n_titles is None or _named_header(rows[:n_titles], options) or _n_known(rows[n_titles][:1], options):
        return None
    rows = [row for row in rows[n_titles:] if row]
    letters = list(ascii_uppercase[: len(rows[0]) - 2])
    fits = [len(row) == len(letters) + 2 and row[-1] in letters for row in rows]
    if not fits[0] or sum(fits) < len(fits) / 2:
        return None
    names = ["question", *(f"choice {letter}" for letter in letters), "answer_key"]
    remark = f"there is no header; from line {n_titles + 1}, a row is a question, its choices and a letter"
    return Header(n_titles, names, remark)


def _other_header(rows: Rows, width: int, options: FileOptions) -> Header:
    """The first row below any title, if it has one known column; or a known name alone. Else columns are numbered."""
    start = next((index for index, row in enumerate(rows) if len(row) >= min(width, 2)), None)
    if start is not None and _n_known(rows[start], options) and could_be_header(rows[start:]):
        return _header_at(start + 1, rows[start])._replace(remark=f"line {start + 1} is read as the header")
    for line, row in enumerate(rows[:_HEADER_WITHIN], 1):
        if len(row) == 1 and _n_known(row, options) and not options.has_positions:
            return _header_at(line, row)
    return Header(0, list(numbered(range(width))))


def _record(source: str, path: Path, names: list[str], row: Sequence[str], advice: str) -> Iterator[Record]:
    """Yields the row's record, unless the row is empty. `advice` is for a row with too many cells."""
    cells = _trimmed(row)
    if len(cells) > len(names):
        yield Record(source, path.parent, {}, f"{len(cells)} cells under {len(names)} columns; {advice}")
    elif cells == names:
        yield Record(source, path.parent, {}, "the header stands here again")
    elif cells:
        yield Record(source, path.parent, fields_of(zip_longest(names, cells, fillvalue=Cell())))


def _split(lines: list[str], delimiter: str) -> list[list[str]]:
    return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))


def _delimiter_and_width(lines: list[str]) -> tuple[str, int]:
    """Returns the first delimiter that gives most rows one number of columns, and that number."""
    for delimiter in _DELIMITERS:
        widths = Counter(len(row) for row in _split(lines, delimiter) if _trimmed(row))
        width = max(widths, key=widths.__getitem__, default=1)
        if width > 1 and widths[width] >= _FEWEST_ALIKE * widths.total():
            return delimiter, width
    return _NO_DELIMITER, 1


def _csv_header(top: list[str], options: FileOptions) -> tuple[Header, str]:
    """Returns the header and the delimiter."""
    lines = [line[:_WIDEST_HEADER] for line in top]
    named = []
    for delimiter in () if options.has_positions else _DELIMITERS:
        if header := _implied_header([_trimmed(row) for row in _split(lines, delimiter)], options):
            return header, delimiter
        # Line by line, since a title may hold a quote.
        rows = [_trimmed(_split([line], delimiter)[0]) for line in lines[:_HEADER_WITHIN]]
        if header := _named_header(rows, options):
            named.append((header, delimiter))
    if named:
        return min(named, key=lambda found: found[0].line)
    delimiter, width = _delimiter_and_width(lines)
    header = _other_header([_trimmed(row) for row in _split(lines, delimiter)], width, options)
    if header.line and delimiter not in lines[header.line - 1]:
        return header, _NO_DELIMITER
    return header, delimiter


def _csv_rows(
    path: Path, lines: Iterator[str], header: Header, delimiter: str
) -> Iterator[tuple[int, list[str] | str]]:
    """Yields the number of each row's first line, and its cells or what is wrong with it."""
    lines, unparsed = tee(lines)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        n_before = rows.line_num
        start = header.line + n_before + 1
        problem = ""
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            problem = f"not valid CSV ({error}); a cell that holds a quote must be quoted, with that quote doubled"
        at_tabs = [line.split("\t") for line in islice(unparsed, rows.line_num - n_before)]
        if not problem:
            yield start, row
        elif delimiter in ("\t", _NO_DELIMITER) and all(len(cells) == len(header.names) for cells in at_tabs):
            yield from enumerate(at_tabs, start)  # in most such files a quote is plain text
        elif len(at_tabs) == 1:
            yield start, problem
        else:  # a skip would lose the rows that may lie between
            raise UserError(f"{path}:{start}: up to line {header.line + rows.line_num}, {problem}")


def table_records(path: Path, options: FileOptions) -> Iterator[Record]:
    """Reads CSV or TSV."""
    csv.field_size_limit(records.MAX_ROW_CHARACTERS)
    with open_text(path, options.encoding) as file:
        lines = lines_of(file)
        top = list(islice(lines, _TOP_LINES))
        header, delimiter = _csv_header(top, options)
        if header.remark:
            logger.info("%s: %s", path, header.remark)
        for line, row in _csv_rows(path, chain(top[header.line :], lines), header, delimiter):
            if isinstance(row, str):
                yield Record(f"{path}:{line}", path.parent, {}, row)
                continue
            row = [error_cell(text) if text.strip() in _ERRORS else text for text in row]
            yield from _record(f"{path}:{line}", path, header.names, row, f"quote a cell that holds {delimiter!r}")


def _sheet_records(name: str, path: Path, sheet: Sheet, header: Header) -> Iterator[Record]:
    """Yields the rows below the header. A merged cell fills each of its rows."""
    if header.remark:
        logger.info("%s: %s", name, header.remark)
    for (first, column), (last, _) in sheet.merged:
        if header.line <= first < len(sheet.rows) and column < len(sheet.rows[first]):
            for index in range(first + 1, min(last + 1, len(sheet.rows))):
                if sheet.rows[index]:  # an empty row only makes the cell taller
                    sheet.put(index, column, sheet.rows[first][column])
    for number, row in enumerate(sheet.rows[header.line :], header.line + 1):
        yield from _record(f"{name}, row {number}", path, header.names, row, "give every column a name")


def sheet_records(path: Path, options: FileOptions) -> dict[str, Iterator[Record]]:
    """Returns {sheet: records} of the sheets with a known header, or else of all that hold anything."""
    sheets = {}
    headers = {}
    for name, sheet in read_sheets(path).items():
        sheet.rows = [_trimmed(row) for row in sheet.rows]
        if any(sheet.rows):
            sheets[name] = sheet
        if header := _implied_header(sheet.rows, options) or _named_header(sheet.rows, options):
            headers[name] = header
    if not sheets:
        raise UserError(f"{path}: there are no rows")
    if options.has_positions or not headers:
        for name, sheet in sheets.items():
            headers[name] = _other_header(sheet.rows, max(map(len, sheet.rows)), options)
    if unread := ", ".join(name for name in sheets if name not in headers):
        logger.warning("warning: %s: these sheets have no known header, and are not read: %s", path, unread)
    return {name: _sheet_records(f"{path}:{name}", path, sheets[name], header) for name, header in headers.items()}
