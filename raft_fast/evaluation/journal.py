"""Keeps each reply of `eval` and `predict` as it arrives, so that the same command resumes after a kill."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import get_args

from raft_fast.batch.example import Example
from raft_fast.commands.settings import with_actual_precision
from raft_fast.config import Precision
from raft_fast.evaluation.replies import RowReply
from raft_fast.evaluation.settings import EvalConfig
from raft_fast.evaluation.trained_on import digest
from raft_fast.store import fingerprints
from raft_fast.store.files import json_lines
from raft_fast.store.outputs import Outputs

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1


def journal_path(predictions: Path) -> Path:
    return predictions.with_name(f"{predictions.name}.unfinished")


class Journal:
    """A JSON line for each reply, under a key of its row and of the `fingerprint` of all else that made it.

    So a reply that another model or other settings gave is never used.
    """

    def __init__(self, outputs: Outputs, predictions: Path, fingerprint: fingerprints.Fingerprint) -> None:
        self._outputs = outputs
        self._path = journal_path(predictions)
        self._fingerprint = fingerprint
        self._source = digest([_FORMAT_VERSION, fingerprint])
        self._replies: dict[str, RowReply] = {}
        content = self._path.read_bytes() if self._path.is_file() else b""
        self._ends_mid_line = bool(content) and not content.endswith(b"\n")
        for line in content.splitlines():
            with suppress(ValueError, KeyError, TypeError):  # cut short by a kill or a full disk; it is asked again
                record = json.loads(line)
                self._replies[record["key"]] = RowReply(**record["reply"])

    def _key(self, row: Example) -> str:
        return digest([self._source, fingerprints.of_rows([row])])

    def settle_precision(self, config: EvalConfig, rows: Sequence[Example]) -> EvalConfig:
        """Returns the settings with the precision to run in: for "auto", that of the replies so far."""
        started_in = None
        for precision in get_args(Precision):
            self._source = digest([_FORMAT_VERSION, self._fingerprint | {"precision": precision}])
            is_wanted = config.precision in ("auto", precision)
            if is_wanted and any(self._key(row) in self._replies for row in rows):
                started_in = precision
                break
        config = with_actual_precision(config, started_in)
        self._source = digest([_FORMAT_VERSION, self._fingerprint | {"precision": started_in or config.precision}])
        return config

    def missing(self, rows: Sequence[Example]) -> list[int]:
        """Returns the indices of the rows that have no reply yet."""
        missing = [index for index, row in enumerate(rows) if self._key(row) not in self._replies]
        if len(missing) < len(rows):
            logger.info(
                "resuming: %s holds the replies to %d of %d rows", self._path, len(rows) - len(missing), len(rows)
            )
        elif self._replies:
            logger.info("the replies in %s are for other rows, weights or settings; starting anew", self._path)
        return missing

    def add(self, rows: Sequence[Example], replies: Sequence[RowReply]) -> None:
        new = {self._key(row): reply for row, reply in zip(rows, replies, strict=True)}
        lines = json_lines({"key": key, "reply": asdict(reply)} for key, reply in new.items())
        self._outputs.append(self._path, b"\n" + lines if self._ends_mid_line else lines)
        self._ends_mid_line = False
        self._replies |= new

    def replies(self, rows: Sequence[Example]) -> list[RowReply]:
        return [self._replies[self._key(row)] for row in rows]

    def remove(self) -> None:
        self._outputs.remove(self._path)
