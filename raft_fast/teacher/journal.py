"""Every reply of a teacher, on disk as it arrives: one JSON line each, only ever appended."""

import fcntl
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

from raft_fast.errors import UserError
from raft_fast.teacher.completions import Completion, Reply, Request

FORMAT_VERSION = 1


class Journal:
    def __init__(self, file: BinaryIO, max_tokens: int) -> None:
        self._file, self._max_tokens = file, max_tokens
        self.completions: dict[str, list[Completion]] = defaultdict(list)  # by key
        self.replies: dict[str, list[Reply]] = defaultdict(list)
        file.seek(0)
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):  # the writer was killed in mid-line
                file.truncate(file.tell() - len(line))
                break
            try:
                self._read(line)
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(f"{file.name}:{number}: cannot be read ({error}); delete that line to go on") from None

    def _read(self, line: bytes) -> None:
        record = json.loads(line)
        if record["format_version"] != FORMAT_VERSION:
            raise UserError(
                f"{self._file.name} has format {record['format_version']}; this release reads {FORMAT_VERSION}"
            )
        completions = [Completion(**fields) for fields in record["completions"]]
        self.replies[record["key"]].append(Reply(completions, record["prompt_tokens"], record["completion_tokens"]))
        had_less_room = record["max_tokens"] < self._max_tokens
        self.completions[record["key"]] += [c for c in completions if not (had_less_room and c.ending == "cut_off")]

    def add(self, request: Request, reply: Reply) -> None:
        record = {"format_version": FORMAT_VERSION, "key": request.key, "id": request.prompt.id} | asdict(reply)
        del record["failure"]
        line = json.dumps(record | {"max_tokens": self._max_tokens}).encode() + b"\n"
        self._file.write(line)
        self._file.flush()
        os.fsync(self._file.fileno())
        self._read(line)


@contextmanager
def open_journal(path: Path, max_tokens: int) -> Iterator[Journal]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"{path} is being written by another `raft-fast sample`") from None
        yield Journal(file, max_tokens)
