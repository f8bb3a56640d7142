"""The `Record`s of tables: CSV, TSV and the sheets of a workbook. Every cell stays text."""

import csv
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from string import ascii_uppercase
from typing import NamedTuple

from raft_fast.data import records
from raft_fast.data.formats import FileOptions, lines_of, open_text
from raft_fast.data.records import Cell, Record, field_name, fields_of
from raft_fast.data.workbooks import Sheet, read_sheets
from raft_fast.errors import UserError

logger = logging.getLogger(__name__)

_HEADER_WITHIN = 30  # lines
_TOP_LINES = 200  # room for a few rows of many lines each
_WIDEST_HEADER = 100_000  # characters
_DELIMITERS = ",;\t|"


class Header(NamedTuple):
    line: int  # the last one above the rows
    names: list[str]
    is_implied: bool = False


def _trimmed(cells: Sequence[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _named_header(rows: Sequence[list[str]], is_known: Callable[[str], bool]) -> Header | None:
    """The first row that has two known columns, or else the first line if it is one known name."""
    for number, names in enumerate(rows[:_HEADER_WITHIN], 1):
        if len(set(filter(is_known, map(field_name, names)))) >= 2:
            return Header(number, [name or f"column {index}" for index, name in enumerate(names, 1)])
    if rows and len(rows[0]) == 1 and is_known(field_name(rows[0][0])):
        return Header(1, rows[0])
    return None


def _implied_header(rows: Sequence[list[str]], is_known: Callable[[str], bool]) -> Header | None:
    """MMLU has no header: each row is a question, its choices and the right one's letter."""
    n_titles = next((index for index, row in enumerate(rows[:_HEADER_WITHIN]) if len(row) >= 4), None)
    if n_titles is None or _named_header(rows[:n_titles], is_known) or is_known(field_name(rows[n_titles][0])):
        return None
    rows = [row for row in rows[n_titles:] if row]
    letters = list(ascii_uppercase[: len(rows[0]) - 2])
    fits = [len(row) == len(letters) + 2 and row[-1] in letters for row in rows]
    if fits[0] and sum(fits) >= len(fits) / 2:
        return Header(n_titles, ["question", *(f"choice {letter}" for letter in letters), "answer_key"], True)
    return None


def _no_header(name: object, first_rows: Sequence[list[str]]) -> UserError:
    if not (widest := max(first_rows, key=len, default=[])):
        return UserError(f"{name}: there are no rows")
    return UserError(
        f"{name}: found no header that names a question and an answer, only {str(widest)[:300]}; "
        "say which is which with --columns question=COLUMN answer=COLUMN"
    )


def _announce(name: object, header: Header) -> None:
    if header.is_implied:
        layout = "a question, its choices and the right one's letter"
        logger.info("%s has no header, and is read from line %d as %s", name, header.line + 1, layout)
    elif header.line > 1:
        logger.info("%s: the header is on line %d, and what is above it is not read", name, header.line)


def _record(source: str, path: Path, names: list[str], row: Sequence[str], advice: str) -> Iterator[Record]:
    """Yields the row's record, unless the row is empty. `advice` is for a row with too many cells."""
    cells = [Cell(cell.strip()) for cell in row]
    if any(cells[len(names) :]):
        yield Record(source, path.parent, {}, f"{len(cells)} cells under {len(names)} columns; {advice}")
    elif cells[: len(names)] == names:
        yield Record(source, path.parent, {}, "the header stands here again")
    elif any(cells):
        yield Record(source, path.parent, fields_of(zip(names, chain(cells, [""] * len(names)), strict=False)))


def _csv_header(path: Path, top: list[str], is_known: Callable[[str], bool]) -> tuple[Header, str]:
    """Returns the header and the delimiter."""
    lines = [line[:_WIDEST_HEADER] for line in top]
    named, first_rows = [], []
    for delimiter in _DELIMITERS:

        def rows_of(lines: list[str], delimiter: str = delimiter) -> list[list[str]]:
            return [_trimmed(row) for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]

        rows = [rows_of([line])[0] for line in lines[:_HEADER_WITHIN]]  # one by one, since a title may hold a quote
        first_rows += [row for row in rows if len(row) > 1][:1] or [row for row in rows if row][:1]
        if header := _named_header(rows, is_known):
            named.append((header, delimiter))
        if header := _implied_header(rows_of(lines), is_known):
            return header, delimiter
    if not named:
        raise _no_header(path, first_rows)
    return min(named, key=lambda found: (len(found[0].names) == 1, found[0].line))


def table_records(path: Path, options: FileOptions) -> Iterator[Record]:
    """Reads CSV or TSV."""
    csv.field_size_limit(records.MAX_ROW_CHARACTERS)
    with open_text(path, options.encoding) as file:
        lines = lines_of(file)
        top = list(islice(lines, _TOP_LINES))
        header, delimiter = _csv_header(path, top, options.is_known)
        _announce(path, header)
        rows = csv.reader(chain(top[header.line :], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
        while True:
            start = header.line + rows.line_num + 1
            try:
                row = next(rows)
            except StopIteration:
                return
            except csv.Error as error:
                problem = f"not valid CSV ({error}); a cell that holds a quote must be quoted, with that quote doubled"
                if (end := header.line + rows.line_num) > start:  # a skip would lose the rows that may lie between
                    raise UserError(f"{path}:{start}: up to line {end}, {problem}") from None
                yield Record(f"{path}:{start}", path.parent, {}, problem)
            else:
                yield from _record(f"{path}:{start}", path, header.names, row, f"quote a cell that holds {delimiter!r}")


@dataclass
class _SheetRow:
    cells: dict[int, str]  # by column
    faults: dict[int, str]  # what a cell holds in place of a value


def _rows_below(sheet: Sheet, header: Header) -> dict[int, _SheetRow]:
    """Returns {index: row} of the rows below the header that hold anything. A merged cell fills each of its rows."""
    rows: dict[int, _SheetRow] = {}
    for index, texts in enumerate(sheet.rows[header.line :], header.line):
        if any(texts):
            rows[index] = _SheetRow(dict(enumerate(texts)), {})
    for (index, column), fault in sheet.faults.items():
        if index >= header.line:
            rows.setdefault(index, _SheetRow({}, {})).faults[column] = fault
    last_row = max(rows, default=0)
    for (first, column), (last, _) in sheet.merged:
        if first not in rows:
            continue
        top = rows[first]
        for index in range(first + 1, min(last, last_row) + 1):
            if index in rows:  # an empty row only makes the cell taller
                rows[index].cells[column] = top.cells.get(column, "")
                if column in top.faults:
                    rows[index].faults[column] = top.faults[column]
    return rows


def _sheet_records(name: str, path: Path, sheet: Sheet, header: Header) -> Iterator[Record]:
    _announce(name, header)
    for index, row in sorted(_rows_below(sheet, header).items()):
        source = f"{name}, row {index + 1}"
        texts = [row.cells.get(column, "") for column in range(max(row.cells, default=0) + 1)]
        faults = {}
        for column, fault in row.faults.items():
            if column < len(header.names):
                faults[field_name(header.names[column])] = fault
        found = list(_record(source, path, header.names, texts, "give every column a name"))
        if faults and not found:
            found = [Record(source, path.parent, fields_of((name, Cell()) for name in header.names))]
        for record in found:
            yield replace(record, faults=faults)


def sheet_records(path: Path, options: FileOptions) -> dict[str, Iterator[Record]]:
    """Returns {sheet: records} of the workbook's sheets that hold rows."""
    sheets, unread = {}, {}
    for name, sheet in read_sheets(path).items():
        sheet.rows = [_trimmed(row) for row in sheet.rows]
        header = _implied_header(sheet.rows, options.is_known) or _named_header(sheet.rows, options.is_known)
        if header:
            sheets[name] = _sheet_records(f"{path}:{name}", path, sheet, header)
        elif any(sheet.rows):
            unread[name] = max(sheet.rows[:_HEADER_WITHIN], key=len)
    if not sheets:
        raise _no_header(path, list(unread.values()))
    if unread:
        logger.warning("warning: %s: these sheets have no known header, and are not read: %s", path, ", ".join(unread))
    return sheets
