"""The one journal. It keeps each reply as it arrives, so that a command never asks, or pays, for it twice.

A line is a JSON object with a `key`: the digest of the request that it answers. Nothing else identifies a reply, so
rows may be added, removed or reordered between two runs.
"""

import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raft_fast.errors import UserError
from raft_fast.store import files

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
Record = dict[str, Any]

_LINE_START = b'{"format_version"'
_LINE_START_OF_E53AE9D = re.compile(rb'\{"key": "[0-9a-f]{16}", "reply": ')  # in the journals of `eval` and `predict`


class Journal:
    """Get one from `open_journal`, which locks it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: dict[str, list[Record]] = defaultdict(list)  # by key, the oldest first
        self._size = 0  # of the whole lines. A kill or a full disk may leave part of one after them.
        if not os.path.lexists(path):
            return
        with files.writing(path), path.open("rb") as file:
            self._check_is_journal(file.read(100))
            file.seek(0)
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n"):
                    self._read(line, number)

    def _check_is_journal(self, start: bytes) -> None:
        written = start[: len(_LINE_START)].rstrip(b"\0")  # a loss of power may leave zeros
        if not (_LINE_START.startswith(written) or _LINE_START_OF_E53AE9D.match(start)):
            raise UserError(f"{self.path} is not a raft-fast journal; move it away, or choose another --output")

    def _read(self, line: bytes, number: int) -> None:
        self._size += len(line)
        try:
            record = json.loads(line)
            version = record.get("format_version", FORMAT_VERSION)
            if version != FORMAT_VERSION:
                raise UserError(f"{self.path} has format {version}; this release reads {FORMAT_VERSION}")
            self.records[record["key"]].append(record)
        except (ValueError, KeyError, TypeError, AttributeError):
            logger.warning("warning: %s:%d is damaged, so that reply is asked for again", self.path, number)

    def add(self, records: Iterable[Record]) -> None:
        """Returns once the records are on the disk. Each has a "key"."""
        added: list[Record] = [{"format_version": FORMAT_VERSION, **record} for record in records]
        lines = "".join(json.dumps(record) + "\n" for record in added).encode()
        with files.writing(self.path), self.path.open("ab") as file:
            if file.tell() > self._size:
                file.truncate(self._size)
            file.write(lines)
            file.flush()
            os.fsync(file.fileno())
        self._size += len(lines)
        for record in added:
            self.records[record["key"]].append(record)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """Yields the journal, locked. Write the command's results inside this block, so that the lock covers them too."""
    with files.locked(path.parent, path.name):
        yield Journal(path)
