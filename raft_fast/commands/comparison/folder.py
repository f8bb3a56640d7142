"""A comparison's folder: the rows that its runs read, and the record of what is finished."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from raft_fast.batch.example import Example
from raft_fast.commands.comparison.settings import CompareConfig
from raft_fast.config import TrainConfig
from raft_fast.data.canonical import write_examples
from raft_fast.errors import UserError
from raft_fast.files import check_writable, checksum, write_whole
from raft_fast.recipes import FORMAT_VERSION
from raft_fast.training.run_folder import fingerprint, run_identity

logger = logging.getLogger(__name__)

_RECORD = "comparison.json"
_OUR_NAMES = "rows", "runs", "report.md", "results.csv"
# These say which runs there are, and leave each run as it is.
_MAY_CHANGE = {
    "seed",
    "seeds",
    "beta",
    "betas",
    "objectives",
    "validation_share",
    "test_data",
    "eval_data",
    "likelihoods",
}


class ComparisonFolder:
    """Only the first rank changes it, under the folder's lock."""

    def __init__(self, config: CompareConfig) -> None:
        self._config, self.path = config, config.output
        self._record: dict[str, Any] = {}

    def rows(self, split: str) -> Path:
        return self.path / "rows" / f"{split}.jsonl"

    def _stored(self) -> dict[str, Any] | None:
        if not (path := self.path / _RECORD).exists():
            return None
        try:
            record = json.loads(path.read_bytes())
            is_ours = {"format_version", "settings", "finished", "files"} <= record.keys()
        except (ValueError, AttributeError):
            is_ours = False
        if not is_ours:
            raise UserError(f"{path} was not written by `raft-fast compare`; choose another --output")
        if record["format_version"] != FORMAT_VERSION:
            raise UserError(f"{path} has format {record['format_version']!r}, and this release reads {FORMAT_VERSION}")
        return record

    def check_free(self) -> None:
        """Raises a UserError if the comparison would replace anything of the user's."""
        config, stored = self._config, self._stored()
        check_writable("--output", self.path)
        for source in filter(None, [*(config.data or ()), *(config.test_data or ()), config.eval_data, config.adapter]):
            if any(source.resolve().is_relative_to((self.path / name).resolve()) for name in _OUR_NAMES):
                raise UserError(f"{self.path} holds {source}, an input of this command; choose another --output")
        if stored:
            foreign = [path for path in self._row_files() if checksum(path) not in stored["files"]]
        else:
            foreign = [path for path in (self.path / name for name in _OUR_NAMES) if path.exists()]
        if foreign:
            raise UserError(f"`raft-fast compare` did not write {foreign[0]}; move that, or choose another --output")

    def _row_files(self) -> list[Path]:
        return [path for path in map(self.rows, ("train", "validation", "test")) if path.exists()]

    def _still_finished(self, stored: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, str]:
        then = TrainConfig().model_dump(mode="json") | stored["settings"]  # for settings that are newer
        changes = [
            f"\n  --{name.replace('_', '-')} was {then.get(name)!r}, and is now {value!r}"
            for name, value in settings.items()
            if then.get(name) != value
        ]
        if changes and stored["finished"] and not self._config.overwrite:
            raise UserError(
                f"{self.path} holds a comparison with other settings or data:{''.join(changes)}\n"
                "To start anew, choose another --output, or pass --overwrite."
            )
        return {} if changes else stored["finished"]

    def claim(self, splits: Mapping[str, Sequence[Example]]) -> None:
        """Writes the rows, and keeps as finished what an earlier command did with the same settings."""
        self.check_free()
        config, stored = self._config, self._stored()
        identity = run_identity(config.in_steps(len(splits["train"])), splits["train"], splits["validation"])
        settings = {name: value for name, value in identity.items() if name not in _MAY_CHANGE}
        if config.eval_every:  # these rows then pick each run's best adapter
            settings["eval_data"] = fingerprint(splits["validation"])
        finished = self._still_finished(stored, settings) if stored else {}
        self._record = {"format_version": FORMAT_VERSION, "settings": settings, "finished": finished}
        self._record["files"] = [checksum(path) for path in self._row_files()]
        self._save()
        for split, rows in splits.items():
            write_examples(new := self.rows(f".{split}"), rows)
            self._record["files"].append(checksum(new))
            self._save()  # first, since a kill may leave the old file or the new
            new.replace(self.rows(split))

    def _save(self) -> None:
        write_whole(self.path / _RECORD, f"{json.dumps(self._record, indent=2)}\n".encode())

    def is_finished(self, name: str, rows: str) -> bool:
        """Whether that run or evaluation was finished on the rows with that checksum, and is still there."""
        is_there = any((self.path / name / result).exists() for result in ("adapter", "model", "metrics.json"))
        return is_there and self._record["finished"].get(name) == rows

    def mark(self, name: str, rows: str | None) -> None:
        """Records a run or an evaluation as finished on the rows with that checksum, or with None as unfinished."""
        marks = self._record["finished"]
        if rows:
            marks[name] = rows
        else:  # and so are the evaluations within it
            self._record["finished"] = {
                key: value for key, value in marks.items() if not Path(key).is_relative_to(name)
            }
        self._save()

    def save_results(self, results: Mapping[str, Any]) -> None:
        self._record["results"] = results
        self._save()
