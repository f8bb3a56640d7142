"""The files that a run leaves, and the record by which an unfinished run is known again."""

import hashlib
import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from raft_fast import files
from raft_fast.batch.example import Example
from raft_fast.config import DataConfig, FolderConfig, TrainConfig, TrainingExecution
from raft_fast.errors import UserError
from raft_fast.images import ImageFile
from raft_fast.recipes import portable_settings, write_recipe
from raft_fast.training.ownership import evaluation_settings, users_files

FORMAT_VERSION = 1  # of a checkpoint, and of unfinished.json

# How the rows are read may change too, since the rows themselves are compared.
_MAY_CHANGE = {*FolderConfig.model_fields, *TrainingExecution.model_fields, *DataConfig.model_fields}
_MAY_CHANGE |= {"generation_batch_size"}
_METRICS, _VALIDATION_METRICS = "metrics.jsonl", "validation_metrics.jsonl"
_HISTORY = _METRICS, _VALIDATION_METRICS, "best"  # each checkpoint has its own copy of these
_RESULTS = "checkpoints", "predictions", "tensorboard", "profile", *_HISTORY, "adapter", "model"


def check_version(path: Path, version: object) -> None:
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format {version!r}, and this release reads {FORMAT_VERSION}")


def _content(value: Any) -> Any:
    """Leaves out empty fields, so that a release can add one and still resume what an earlier one began."""
    if isinstance(value, ImageFile):
        return value.digest
    return {name: content for name, content in vars(value).items() if content and name not in ("source", "task_question")}


def fingerprint(examples: Sequence[Example]) -> str:
    """Returns a text that is the same for the same rows, wherever their files are."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(json.dumps(example, default=_content).encode())
    return f"{len(examples)} rows with checksum {digest.hexdigest()[:16]}"


def run_identity(config: TrainConfig, training: Sequence[Example], held_out: Sequence[Example]) -> dict[str, Any]:
    """Returns all that decides the run's results. Files count by their content, so they may move."""
    settings = {name: value for name, value in portable_settings(config).items() if name not in _MAY_CHANGE}
    settings["data"] = fingerprint(training)
    if config.eval_data:
        settings["eval_data"] = fingerprint(held_out)
    if config.adapter:
        digest = files.checksum(config.adapter / "adapter_model.safetensors")
        settings["adapter"] = f"weights with checksum {digest[:16]}"
    return settings


def _copy_history(source: Path, target: Path) -> None:
    for name in _HISTORY:
        if (source / name).is_dir():
            shutil.copytree(source / name, target / name, copy_function=shutil.copyfile)
        elif (source / name).exists():
            shutil.copyfile(source / name, target / name)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints, self.best = path, path / "checkpoints", path / "best"
        self.adapter, self.model = path / "adapter", path / "model"  # the result is one of these
        self.unfinished = path / "unfinished.json"  # from before the first step until after the result

    @property
    def is_unfinished(self) -> bool:
        return self.unfinished.exists() and not (self.adapter.exists() or self.model.exists())

    def _results(self) -> list[Path]:
        return [self.path / name for name in _RESULTS if (self.path / name).exists()]

    def _evaluations(self) -> list[Path]:
        """Returns the files of this run's evaluations that stand in its folder."""
        found = []
        for metrics in self.path.rglob("metrics.json") if self._results() else ():
            settings = evaluation_settings(metrics)
            if settings and Path(settings["adapter"] or str(settings["model"])).is_relative_to(self.path.resolve()):
                found += [metrics, metrics.with_name("predictions.jsonl")]
        return found

    def check_free(self, config: TrainConfig) -> None:
        """Raises a UserError unless the run can start or resume here with no loss of anything of the user's."""
        files.check_writable("--output", self.path)
        results = self._results()
        sources = [("adapter", config.adapter), ("model", config.model), ("chat template", config.chat_template)]
        for name, source in [*sources, *(("data", path) for path in (*(config.data or ()), config.eval_data))]:
            if source and any(Path(source).resolve().is_relative_to(path.resolve()) for path in results):
                raise UserError(f"{self.path} holds the {name} that this run starts from; choose another --output")
        foreign = users_files(self.path, ["config.yaml", "unfinished.json", *_RESULTS])
        if foreign := sorted(set(foreign) - set(self._evaluations() if foreign else ())):
            more = f" and {len(foreign) - 1} more" if foreign[1:] else ""
            raise UserError(f"raft_fast did not write {foreign[0]}{more}; move that away, or choose another --output")
        if results and not self.is_unfinished and not config.overwrite:
            raise UserError(f"{self.path} already holds a run; choose another --output, or pass --overwrite")

    def locked(self) -> AbstractContextManager[None]:
        in_use = f"{self.path} is in use by another run; stop it, or choose another --output"
        return files.exclusive_lock(self.path / ".lock", in_use)

    def read_unfinished(self, identity: Mapping[str, Any]) -> dict[str, str]:
        """Returns the kernels that the unfinished run chose. Raises a UserError unless it has that identity."""
        try:
            stored = json.loads(self.unfinished.read_bytes())
            check_version(self.unfinished, stored["format_version"])
            defaults = TrainConfig().model_dump(mode="json", include=set(identity))  # for settings that are newer
            then, kernels = defaults | dict(stored["settings"]), dict(stored.get("kernels", {}))
        except (OSError, ValueError, KeyError, TypeError):
            raise UserError(f"{self.unfinished} cannot be read") from None
        changes = [
            f"\n  --{name.replace('_', '-')} was {then.get(name)!r}, and is now {identity.get(name)!r}"
            for name in {**identity, **then}
            if then.get(name) != identity.get(name) and name not in _MAY_CHANGE
        ]
        if changes:
            raise UserError(f"{self.path} holds an unfinished run with other settings or data:{''.join(changes)}")
        return kernels

    def write_unfinished(self, identity: Mapping[str, Any], kernels: Mapping[str, str]) -> None:
        record = {"format_version": FORMAT_VERSION, "settings": identity, "kernels": kernels}
        files.write_whole(self.unfinished, json.dumps(record, indent=2).encode())
        files.sync(self.unfinished, self.path)

    def start(self, config: TrainConfig) -> None:
        """Replaces an earlier run, with its evaluations here, which a report would take for the new one's."""
        files.remove(*self._evaluations(), *files.leftovers(self.path))
        for result in self._results():
            files.remove_whole(result)
        self.path.mkdir(parents=True, exist_ok=True)
        write_recipe(config, self.path / "config.yaml")

    def copy_history(self, checkpoint: Path) -> None:
        _copy_history(self.path, checkpoint)

    def rewind(self, config: TrainConfig, step: int, checkpoint: Path) -> None:
        """Undoes all that was written after that step's checkpoint. If this is killed, it can be done again."""
        predictions = self.path / "predictions"
        later = [path for path in predictions.glob("step-*.jsonl") if int(path.stem.removeprefix("step-")) >= step]
        files.remove(*later, *files.leftovers(predictions), *files.leftovers(self.path))
        files.remove(*(self.path / name for name in _HISTORY))
        _copy_history(checkpoint, self.path)
        write_recipe(config, self.path / "config.yaml")

    def sync(self) -> None:
        history = [path for path in self.path.iterdir() if path.name in (*_HISTORY, "config.yaml")]
        files.sync(*history, *self.best.glob("*"))

    def _append(self, name: str, metrics: Mapping[str, Any]) -> None:
        with files.writing(self.path / name), (self.path / name).open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics) + "\n")

    def append_metrics(self, metrics: Mapping[str, Any]) -> None:
        self._append(_METRICS, metrics)

    def add_validation(self, metrics: Mapping[str, Any], predictions: Sequence[Mapping[str, Any]]) -> None:
        path = self.path / "predictions" / f"step-{metrics['step']}.jsonl"
        files.write_json_lines(path, predictions)
        with files.writing(path):
            files.sync(path, path.parent)
        self._append(_VALIDATION_METRICS, metrics)

    def _read(self, name: str) -> list[dict[str, Any]]:
        path = self.path / name
        return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []

    def history(self) -> list[dict[str, Any]]:
        return self._read(_METRICS)

    def validation_history(self) -> list[dict[str, Any]]:
        return self._read(_VALIDATION_METRICS)
