"""A published row, before it is chosen for a split, and the helpers that its readers share."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raft_fast.data.text import read_text
from raft_fast.errors import UserError


@dataclass(frozen=True)
class Row:
    id: str
    question: str
    answer: str
    source: str  # for messages
    is_test: bool = False  # by the publisher's split
    choices: tuple[str, ...] = ()
    image: Path | Callable[[], bytes] | None = None  # a Hub set's images are fetched when they are needed


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Turns a surprise in a file's layout into a message that says where it is."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"{source}: {error} is missing") from None
    except (ValueError, TypeError, IndexError, AttributeError, csv.Error) as error:
        raise UserError(f"{source}: not in the published layout: {error}") from None


def find(root: Path, pattern: str) -> list[Path]:
    """Archives unpack into folders of their own, so the files may lie a little below `root`."""
    for depth in range(3):
        if paths := sorted(root.glob("*/" * depth + pattern)):
            return paths
    raise UserError(f"{root}: found no {pattern} in or just below this folder")


def lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that says something, after its "file:line"."""
    for number, line in enumerate(re.split(r"\r\n|\r|\n", read_text(path)), 1):
        if line.strip():
            yield f"{path}:{number}", line.strip()


def json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    for source, line in lines(path):
        with reading(source):
            record = json.loads(line)
        yield source, record


def csv_records(path: Path, needed: Sequence[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Column names are in lower case. The header is the first line with the needed ones, whatever separates them."""
    text = re.split(r"(?<=\n)|(?<=\r)(?!\n)", read_text(path))
    headers = (
        (start, delimiter, [name.strip().lower() for name in next(csv.reader([line], delimiter=delimiter), [])])
        for start, line in enumerate(text[:20])
        for delimiter in ",;\t"
    )
    with reading(path):
        if not (header := next((header for header in headers if set(needed) <= set(header[2])), None)):
            raise UserError(f"{path}: found no header with the columns {', '.join(needed)}")
    start, delimiter, names = header
    records = csv.reader(text[start + 1 :], delimiter=delimiter, strict=True)
    while True:
        source = f"{path}:{start + 2 + records.line_num}"
        with reading(source):
            cells = next(records, None)
        if cells is None:
            return
        if any(cell.strip() for cell in cells[len(names) :]):
            raise UserError(f"{source}: {len(cells)} cells under {len(names)} columns")
        if any(cell.strip() for cell in cells):
            padded = [*cells, *[""] * len(names)]
            yield source, {name: cell.strip().replace("\r\n", "\n") for name, cell in zip(names, padded, strict=False)}
