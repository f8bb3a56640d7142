"""The files of `raft-fast sample`. It replaces none that it did not write, or that has changed since."""

import json
import os
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raft_fast.batch.example import Example
from raft_fast.data.canonical import write_examples
from raft_fast.errors import UserError
from raft_fast.files import check_writable, checksum, write_whole, writing

_OTHER_FORMATS = {
    *(".csv", ".tsv", ".tab", ".parquet", ".arrow", ".feather", ".xlsx", ".xls", ".ods", ".yaml", ".yml", ".xml"),
    *(".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".pkl"),
}


@dataclass(frozen=True)
class SampleOutput:
    rows: Path

    @property
    def journal(self) -> Path:
        return self.rows.with_name(f"{self.rows.name}.completions")

    @property
    def summary(self) -> Path:
        return self.rows.with_name(f"{self.rows.name}.summary.json")

    def check_free(self, inputs: Iterable[Path]) -> None:
        """Raises unless all three files can be written, with no loss of `inputs` or of anything else of the user's."""
        with writing(self.rows):
            if self.rows.is_dir() or self.rows.name in ("", ".."):
                raise UserError(f"--output {self.rows} is a folder; name a file, such as {self.rows / 'traces.jsonl'}")
            if self.rows.suffix.lower() in _OTHER_FORMATS:
                raise UserError(f"--output {self.rows}: the rows are written as JSON Lines; end the name in .jsonl")
            check_writable("--output", self.rows.parent)
            for source in filter(os.path.exists, inputs):
                for path in (self.rows, self.journal, self.summary):
                    if path.exists() and path.samefile(source):
                        raise UserError(f"{path} is an input of this command; choose another --output")
            self._check_ours()

    def _earlier_summary(self) -> dict[str, Any]:
        if not self.summary.exists():
            return {}
        try:
            summary = json.loads(self.summary.read_bytes())
        except ValueError:
            summary = None
        if not (isinstance(summary, dict) and {"format_version", "teacher", "rows", "completions"} <= summary.keys()):
            raise UserError(f"{self.summary} was not written by `raft-fast sample`; choose another --output")
        return summary

    def _check_ours(self) -> None:
        summary = self._earlier_summary()
        if not self.rows.exists():
            return
        if not (summary and self.journal.exists()):
            raise UserError(f"{self.rows} exists, and is no earlier output; move it, or choose another --output")
        if "output_checksums" in summary:
            is_unchanged = checksum(self.rows) in summary["output_checksums"]
        else:  # release 0.1.0 recorded only the count
            with self.rows.open("rb") as file:
                is_unchanged = [line.startswith(b'{"id": ') for line in file] == [True] * summary["rows"]["total"]
        if not is_unchanged:
            raise UserError(f"{self.rows} has changed since it was written; move it away, and it is written anew")

    def write(self, examples: Sequence[Example], summary: dict[str, Any]) -> None:
        """The summary goes first, with the checksums of the old rows and the new: a kill may leave either."""
        new = self.rows.with_name(f".{uuid.uuid4().hex}.partial")
        with writing(self.rows):
            self._check_ours()  # again, since sampling may have taken hours
            try:
                write_examples(new, examples)
                checksums = sorted({checksum(path) for path in (new, self.rows) if path.exists()})
                text = json.dumps(summary | {"output_checksums": checksums}, indent=2)
                write_whole(self.summary, f"{text}\n".encode())
                new.replace(self.rows)
            finally:
                new.unlink(missing_ok=True)
