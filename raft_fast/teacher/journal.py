"""The journal holds every reply of a teacher as it arrives: one JSON line each, only ever appended."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from raft_fast.errors import UserError
from raft_fast.store.files import exclusive_lock, writing
from raft_fast.teacher.prompts import Completion, Reply, Request

FORMAT_VERSION = 1
_LINE_START = b'{"format_version"'


class Journal:
    def __init__(self, path: Path, max_tokens: int) -> None:
        self._path = path
        self._max_tokens = max_tokens
        self.completions: dict[str, list[Completion]] = defaultdict(list)  # by key
        self.replies: dict[str, list[Reply]] = defaultdict(list)
        self._size = 0  # of the whole lines. After them may stand part of one, from a kill or a full disk.
        with writing(path), path.open("a+b") as file:
            file.seek(0)
            start = file.read(len(_LINE_START)).rstrip(b"\0")  # a loss of power may leave zeros
            if not _LINE_START.startswith(start):
                raise UserError(f"{path} is no journal of `raft-fast sample`; choose another --output")
            file.seek(0)
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    break
                try:
                    self._read(line)
                except (ValueError, KeyError, TypeError) as error:
                    raise UserError(f"{path}:{number}: cannot be read ({error}); delete that line to go on") from None

    def _read(self, line: bytes) -> None:
        record = json.loads(line)
        if record["format_version"] != FORMAT_VERSION:
            raise UserError(f"{self._path} has format {record['format_version']}; this release reads {FORMAT_VERSION}")
        key = record["key"]
        completions = [Completion(**fields) for fields in record["completions"]]
        self.replies[key].append(Reply(completions, record["prompt_tokens"], record["completion_tokens"]))
        if record["max_tokens"] < self._max_tokens:
            completions = [completion for completion in completions if completion.ending != "cut_off"]
        self.completions[key] += completions
        self._size += len(line)

    def add(self, request: Request, reply: Reply) -> None:
        """Returns once the reply is on the disk."""
        record = {"format_version": FORMAT_VERSION, "key": request.key, "id": request.prompt.id} | asdict(reply)
        del record["failure"]
        record["max_tokens"] = self._max_tokens
        line = json.dumps(record).encode() + b"\n"
        with writing(self._path), self._path.open("ab") as file:
            if file.tell() > self._size:
                file.truncate(self._size)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self._read(line)


@contextmanager
def open_journal(path: Path, max_tokens: int) -> Iterator[Journal]:
    """Yields the journal, locked. Completions that were cut off at fewer than `max_tokens` do not count."""
    in_use = f"{path} is being written by another `raft-fast sample`"
    with exclusive_lock(path.with_name(f".{path.name}.lock"), in_use):
        yield Journal(path, max_tokens)
