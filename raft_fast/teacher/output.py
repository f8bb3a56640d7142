"""The files of `raft-fast sample`: the rows, their summary and the journal."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raft_fast.batch.example import Example
from raft_fast.data.canonical import write_examples
from raft_fast.errors import UserError
from raft_fast.store.files import check_writable, checksum, writing
from raft_fast.store.outputs import Outputs

_OUTPUTS = Outputs("sample")
_OTHER_FORMATS = {
    *(".csv", ".tsv", ".tab", ".parquet", ".arrow", ".feather", ".xlsx", ".xls", ".ods", ".yaml", ".yml", ".xml"),
    *(".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".pkl"),
}


@dataclass(frozen=True)
class SampleOutput:
    rows: Path

    @property
    def journal(self) -> Path:
        """It is only ever appended to, and is refused on opening if it is no journal."""
        return self.rows.with_name(f"{self.rows.name}.completions")

    @property
    def summary(self) -> Path:
        return self.rows.with_name(f"{self.rows.name}.summary.json")

    def check_free(self, inputs: Sequence[Path]) -> None:
        """Raises unless the files can be written, with no loss of `inputs` or of anything else of the user's."""
        with writing(self.rows):
            if self.rows.is_dir() or self.rows.name in ("", ".."):
                raise UserError(f"--output {self.rows} is a folder; name a file, such as {self.rows / 'traces.jsonl'}")
            if self.rows.suffix.lower() in _OTHER_FORMATS:
                raise UserError(f"--output {self.rows}: the rows are written as JSON Lines; end the name in .jsonl")
            check_writable("--output", self.rows.parent)
            _OUTPUTS.check_replaceable(self.rows, self.summary, inputs=inputs)
            if self.rows.exists() and not self.journal.exists():
                raise UserError(
                    f"{self.journal} is missing, so the traces in {self.rows} would be lost; "
                    "move that away, or choose another --output"
                )

    def write(self, examples: Sequence[Example], summary: dict[str, Any]) -> None:
        with _OUTPUTS.replacing(self.rows) as partial:
            write_examples(partial, examples)
            record = summary | {"output_checksums": [checksum(partial)]}
        _OUTPUTS.write(self.summary, f"{json.dumps(record, indent=2)}\n".encode())
