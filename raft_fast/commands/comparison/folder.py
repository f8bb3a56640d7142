"""A comparison's folder: its rows, and comparison.json, which has a fingerprint of each finished job."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from raft_fast.batch.task import TemplateOptions
from raft_fast.commands.comparison.jobs import Job
from raft_fast.commands.comparison.rows import Rows, StoredSplit
from raft_fast.commands.comparison.settings import CompareConfig, trained_weights
from raft_fast.commands.settings import with_actual_precision
from raft_fast.config import Affects
from raft_fast.data.canonical import portable_rows
from raft_fast.errors import UserError
from raft_fast.evaluation.settings import fingerprint_of_verdicts
from raft_fast.reporting.results import read_lines
from raft_fast.store import fingerprints
from raft_fast.store.files import cached_checksum, check_writable, json_file, json_lines
from raft_fast.store.migration import upgraded
from raft_fast.store.outputs import Outputs
from raft_fast.store.recipes import FORMAT_VERSION

logger = logging.getLogger(__name__)

OUTPUTS = Outputs("compare")
_SPLITS = "train", "validation", "test"


class Record(BaseModel):
    """The content of comparison.json."""

    format_version: int = FORMAT_VERSION
    settings: dict[str, Any]  # the fingerprint of all that the runs share
    # {a job's folder: the fingerprint of what made its result, and of the result}. An earlier release kept only the
    # checksum of the job's rows, and no `template`.
    finished: dict[str, dict[str, Any] | str]
    template: TemplateOptions = TemplateOptions(framing="prompt")
    # Those stored no such field. They held out other rows, and did not rank.
    is_from_earlier_release: bool = True
    results: dict[str, Any] | None = None


def _record_path(config: CompareConfig) -> Path:
    return config.output / "comparison.json"


def read_record(config: CompareConfig) -> Record | None:
    """Returns the stored record, if any. Raises a UserError if the comparison would replace a file of the user's."""
    check_writable("--output", config.output)
    runs = config.output / "runs"
    given = [*(config.data or ()), *(config.test_data or ()), config.eval_data, config.adapter, Path(config.model)]
    inputs = [path for path in given if path and path.exists()]
    for path in inputs:
        if path.resolve().is_relative_to(runs.resolve()):
            raise UserError(f"{config.output} holds {path}, an input of this command; choose another --output")
    path = _record_path(config)
    report = [config.output / name for name in ("report.md", "results.csv", "loss.png")]
    OUTPUTS.check_replaceable(path, *report, *map(config.rows_file, _SPLITS), inputs=inputs)
    if not path.exists():
        if runs.exists():
            raise UserError(f"`raft-fast compare` did not write {runs}; move that away, or choose another --output")
        return None
    try:
        record = Record.model_validate_json(path.read_bytes())
    except ValidationError:
        record = None
    if record is None or record.format_version != FORMAT_VERSION:
        raise UserError(f"{path} is not in format {FORMAT_VERSION}, which this release reads")
    return record


def stored_split(config: CompareConfig) -> StoredSplit:
    return {split: {row["id"] for row in read_lines(config.rows_file(split))} for split in _SPLITS}


def _checksums(paths: Sequence[Path]) -> dict[str, str]:
    return {path.name: cached_checksum(path)[:16] for path in paths if path.is_file()}


class ComparisonFolder:
    """Only the first rank changes it, under the folder's lock."""

    def __init__(self, config: CompareConfig, rows: Rows) -> None:
        """Takes the fingerprint of the rows, the model and the matcher as they are now. Writes nothing."""
        config = with_actual_precision(config)
        self._config = config
        self._rows = rows
        self._checksums = {split: fingerprints.of_rows(of_split) for split, of_split in rows.splits.items()}
        verdicts = fingerprint_of_verdicts(config)
        self._judging = {name: verdicts.get(name) for name in ("matcher_checksum", "judge_checksum")}
        self._judging |= {"max_new_tokens": config.max_new_tokens, "decode": config.decode}

        shared = Affects.MODEL | Affects.TRAINING | Affects.VALIDATION
        if config.eval_every:  # these then pick each run's best adapter. Otherwise they only need new evaluations.
            shared |= Affects.REPLIES | Affects.VERDICTS
        names = [name for name in config.affecting(shared) if name not in ("seed", "beta")]  # each run has its own
        settings = fingerprints.fingerprint(config.in_steps(len(rows.splits["train"])), names)
        settings["data"] = self._checksums["train"]
        if config.eval_every:
            settings["eval_data"] = self._checksums["validation"]
        self._record = Record(
            settings=settings, finished={}, template=rows.encoder.task.template, is_from_earlier_release=False
        )

    def continues(self, stored: Record | None) -> bool:
        """Takes over the stored results if they had these settings, and returns whether it did.

        Raises a UserError if they had others, unless they may be overwritten.
        """
        self._record.finished = {}
        if stored is None:
            return False
        then = {"decode": "free"} | upgraded(stored.settings, self._config.model, self._config.adapter)
        changes = fingerprints.changes(then, self._record.settings)
        if not changes:
            self._record.finished = dict(stored.finished)
            self._record.is_from_earlier_release = stored.is_from_earlier_release
            return True
        if self._config.overwrite or not stored.finished:
            return False
        lines = "".join(f"  {change}\n" for change in changes)
        if bool(stored_split(self._config)["validation"]) != bool(self._rows.splits["validation"]):
            lines += "Only one of the two has validation rows. Without --eval-data, they are taken out of --data.\n"
        raise UserError(
            f"{self._config.output} holds a comparison with other settings or data:\n{lines}"
            "To start anew, choose another --output, or pass --overwrite."
        )

    def claim(self) -> None:
        """Writes the record and the rows, and deletes a stale report."""
        folder = self._config.output
        is_continued = self.continues(read_record(self._config))
        contents: dict[Path, bytes | None] = {_record_path(self._config): self._record_file()}
        for split, rows in self._rows.splits.items():
            path = self._config.rows_file(split)
            contents[path] = json_lines(portable_rows(rows, path.parent))
        if not is_continued:
            report = [folder / "report.md", folder / "results.csv", *folder.glob("*.png")]
            contents |= dict.fromkeys(filter(OUTPUTS.wrote, report))
        OUTPUTS.commit(contents)

    def _record_file(self) -> bytes:
        return json_file(self._record.model_dump(mode="json", exclude_none=True))

    def _save(self) -> None:
        OUTPUTS.commit({_record_path(self._config): self._record_file()})

    def name_of(self, job: Job) -> str:
        return job.output.relative_to(self._config.output).as_posix()

    def _fingerprint(self, job: Job) -> dict[str, Any]:
        """Returns what the job depends on beyond the shared settings, and the checksums of its output files."""
        found: dict[str, Any] = {"rows": self._checksums[job.split]}
        if job.run:
            found["weights"] = _checksums(sorted(trained_weights(job.run).glob("*.safetensors")))
        if job.run and job.trains:
            found["beta"] = job.run.objective_beta
            found["files"] = _checksums([job.output / "metrics.jsonl"])
            return found
        found |= self._judging
        found["likelihoods"] = self._config.scores_likelihoods(job.split)
        found["files"] = _checksums([job.output / "metrics.json", job.output / "predictions.jsonl"])
        return found

    def _is_finished(self, job: Job) -> bool:
        name = self.name_of(job)
        stored = self._record.finished.get(name)
        if stored is None:
            return False
        now = self._fingerprint(job)
        # From an earlier release. Its runs are kept; its evaluations had another judge, so they are done again.
        if job.trains and stored == now["rows"] and now["weights"]:
            self._record.finished[name] = now
            return True
        if stored != now:
            logger.info("%s is done again: its inputs or its output files have changed", name)
        return stored == now

    def unfinished(self, jobs: Sequence[Job]) -> list[Job]:
        """Returns the jobs whose result is missing or stale, with the evaluations of the runs among them."""
        found = []
        retrained = set()
        for job in jobs:
            if job.output.parent in retrained or not self._is_finished(job):
                found.append(job)
                retrained.add(job.output)
        return found

    def mark_finished(self, job: Job) -> None:
        self._record.finished[self.name_of(job)] = self._fingerprint(job)
        self._save()

    def save_results(self, results: Mapping[str, Any]) -> None:
        self._record.results = dict(results)
        self._save()
