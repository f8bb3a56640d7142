"""The files that a run leaves, and the record by which an unfinished run is known again."""

import json
import logging
import shutil
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from raft_fast.batch.example import Example
from raft_fast.config import DataConfig, FolderConfig, TrainConfig, TrainingExecution
from raft_fast.errors import UserError
from raft_fast.objectives import OBJECTIVES
from raft_fast.store import files, fingerprints, recipes
from raft_fast.store.fingerprints import Fingerprint
from raft_fast.store.outputs import MANIFEST_NAME, Outputs

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of a checkpoint, and of unfinished.json
OUTPUTS = Outputs("train")
_EVALUATIONS = Outputs("eval")

# These may change when a run resumes. How the rows are read is among them, since the rows themselves are compared.
_MAY_CHANGE = {
    *FolderConfig.model_fields,
    *TrainingExecution.model_fields,
    *DataConfig.model_fields,
    "generation_batch_size",
}
_METRICS = "metrics.jsonl"
_VALIDATION_METRICS = "validation_metrics.jsonl"
_LOGS = _METRICS, _VALIDATION_METRICS
_RESULTS = "checkpoints", "predictions", "tensorboard", "profile", *_LOGS, "best", "adapter", "model"


def check_version(path: Path, version: object) -> None:
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format {version!r}, and this release reads {FORMAT_VERSION}")


def run_identity(config: TrainConfig, training: Sequence[Example], held_out: Sequence[Example]) -> Fingerprint:
    """Returns the fingerprint of all that decides the run's results."""
    rows = {"data": training}
    if config.eval_data:
        rows["eval_data"] = held_out
    return fingerprints.fingerprint(config, rows, leave_out=_MAY_CHANGE)


def _copy_own_files(source: Path, target: Path) -> None:
    """Copies a folder of saved weights, without what the user or an evaluation has put there."""
    for path in source.rglob("*"):
        if OUTPUTS.wrote(path):
            copy = target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


class RunFolder:
    """Only the first rank changes it, under its lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "config.yaml"
        self.checkpoints = path / "checkpoints"
        self.predictions = path / "predictions"
        self.best = path / "best"
        self.adapter = path / "adapter"  # the result
        self.model = path / "model"  # the result of full fine-tuning
        self.unfinished = path / "unfinished.json"  # from before the first step until after the result

    @property
    def is_unfinished(self) -> bool:
        return self.unfinished.exists() and not (self.adapter.exists() or self.model.exists())

    def locked(self) -> AbstractContextManager[None]:
        in_use = f"{self.path} is in use by another run; stop it, or choose another --output"
        return files.exclusive_lock(self.path / ".lock", in_use)

    def check_free(self, config: TrainConfig) -> None:
        """Raises a UserError unless the run can start or resume here with no loss of anything of the user's."""
        files.check_writable("--output", self.path)
        self._check_holds_no_input(config)
        OUTPUTS.refuse(self._foreign_files(config))
        if self._results() and not self.is_unfinished and not config.overwrite:
            raise UserError(f"{self.path} already holds a run; choose another --output, or pass --overwrite")

    def _results(self) -> list[Path]:
        return [self.path / name for name in _RESULTS if (self.path / name).exists()]

    def _check_holds_no_input(self, config: TrainConfig) -> None:
        sources = [("adapter", config.adapter), ("model", config.model), ("chat template", config.chat_template)]
        for path in (*(config.data or ()), config.eval_data):
            sources.append(("data", path))
        for result in self._results():
            for name, source in sources:
                if source and Path(source).resolve().is_relative_to(result.resolve()):
                    raise UserError(f"{self.path} holds the {name} that this run starts from; choose another --output")

    def _foreign_files(self, config: TrainConfig) -> list[Path]:
        foreign = OUTPUTS.foreign_files(self.unfinished)
        if not self._is_edited_recipe_of(config):
            foreign += OUTPUTS.foreign_files(self.recipe)
        for name in _RESULTS:
            for path in OUTPUTS.foreign_files(self.path / name):
                if not self._is_damage(path):
                    foreign.append(path)
        if not foreign:
            return []
        return sorted(set(foreign) - set(self._evaluations()))

    def _is_damage(self, changed: Path) -> bool:
        """A changed file in a checkpoint counts as damage while the run is unfinished, or once it is set aside."""
        if self.checkpoints not in changed.parents or OUTPUTS.foreign_files(changed, by_name=True):
            return False
        return self.is_unfinished or changed.relative_to(self.checkpoints).parts[0].startswith("damaged-")

    def _is_edited_recipe_of(self, config: TrainConfig) -> bool:
        """The user may edit our config.yaml and run that. It then already holds the run's settings, and stays."""
        if not OUTPUTS.foreign_files(self.recipe) or OUTPUTS.foreign_files(self.recipe, by_name=True):
            return False
        try:
            edited = recipes.read_recipe(self.recipe)
        except UserError:
            return False
        if edited.precision == "auto":
            edited = edited.model_copy(update={"precision": config.precision})
        return recipes.portable_settings(edited) == recipes.portable_settings(config)

    def _evaluations(self) -> list[Path]:
        """Returns the files that `eval` wrote within this folder about this run's weights."""
        if not self._results():
            return []
        found: list[Path] = []
        for metrics in filter(_EVALUATIONS.wrote, self.path.rglob("metrics.json")):
            settings = json.loads(metrics.read_bytes())["settings"]
            if Path(settings["adapter"] or settings["model"]).is_relative_to(self.path.resolve()):
                found += filter(_EVALUATIONS.wrote, metrics.parent.iterdir())
        return found

    def check_unfinished(self, config: TrainConfig, identity: Fingerprint, rows: Sequence[Example]) -> None:
        """Raises a UserError unless the unfinished run has that identity."""
        try:
            record = json.loads(self.unfinished.read_bytes())
            check_version(self.unfinished, record["format_version"])
            stored = dict(record["settings"])
        except (OSError, ValueError, KeyError, TypeError):
            raise UserError(f"{self.unfinished} cannot be read") from None
        if stored.get("data") == identity["data"]:
            stored["unpaired"] = identity["unpaired"]  # it only chooses the rows
        # Earlier releases, which stored no checksum of the model, judged some traces in a file differently.
        row_checksums = {name: identity[name] for name in ("data", "eval_data")}
        rows_differ = any(stored.get(name) != value for name, value in row_checksums.items())
        if rows_differ and "model_checksum" not in stored and self._began_on_these_files(config, rows):
            logger.warning("warning: the run's files have not changed, but this release reads some rows differently")
            stored |= row_checksums
        changes = fingerprints.changes(stored, identity)
        if changes:
            heading = f"{self.path} holds an unfinished run with other settings or data:"
            raise UserError("\n  ".join([heading, *changes]))

    def _began_on_these_files(self, config: TrainConfig, rows: Sequence[Example]) -> bool:
        """Returns whether the run reads the same files in the same way, and none has changed since it began."""
        if OBJECTIVES[config.objective].needs_reference:
            return False  # its stored scores belong to the rows as they were read then
        then = recipes.portable_settings(recipes.read_recipe(self.recipe))
        now = recipes.portable_settings(config)
        if any(then[name] != now[name] for name in ("data", "eval_data", *DataConfig.model_fields)):
            return False
        paths = list(config.data or ())
        if config.eval_data:
            paths.append(config.eval_data)
        for row in rows:
            paths += [image.path for image in row.images]
        began = self.unfinished.stat().st_mtime
        return all(path.is_file() and path.stat().st_ctime < began for path in paths)

    def resumes(self, config: TrainConfig, training: Sequence[Example], held_out: Sequence[Example]) -> bool:
        """Returns whether the folder holds this run, unfinished and with a checkpoint."""
        if not self.is_unfinished or not any(self.checkpoints.glob("step-*")):
            return False
        identity = run_identity(config.in_steps(len(training)), training, held_out)
        if config.precision == "auto":  # which keeps the run's own
            del identity["precision"]
        try:
            self.check_unfinished(config, identity, [*training, *held_out])
        except UserError:
            return False
        return True

    def write_unfinished(self, identity: Fingerprint) -> None:
        record = {"format_version": FORMAT_VERSION, "settings": identity}
        OUTPUTS.write(self.unfinished, json.dumps(record, indent=2).encode())
        files.sync(self.path)

    def _write_recipe(self, config: TrainConfig) -> None:
        if not self._is_edited_recipe_of(config):
            OUTPUTS.write(self.recipe, recipes.as_yaml(config))

    def start(self, config: TrainConfig) -> None:
        """Replaces an earlier run. Its evaluations go too, since a report would take them for the new run's."""
        OUTPUTS.refuse(self._foreign_files(config))  # again, since loading the model may have taken minutes
        _EVALUATIONS.remove(*self._evaluations())
        files.remove(*files.leftovers(self.path))
        for result in self._results():
            files.remove_whole(result)
        self._write_recipe(config)

    def copy_history(self, checkpoint: Path) -> None:
        """Copies the metrics and best/ into a checkpoint, for `rewind`."""
        for name in _LOGS:
            if (self.path / name).exists():
                shutil.copyfile(self.path / name, checkpoint / name)
        _copy_own_files(self.best, checkpoint / "best")

    def rewind(self, config: TrainConfig, step: int, checkpoint: Path) -> None:
        """Undoes all that was written after that step's checkpoint. If this is killed, it can be done again."""
        files.remove(*files.leftovers(self.path), *files.leftovers(self.predictions))
        for path in list(self.predictions.glob("step-*.jsonl")):
            if int(path.stem.removeprefix("step-")) >= step:
                OUTPUTS.remove(path)
        for name in _LOGS:
            OUTPUTS.remove(self.path / name)
            if (checkpoint / name).exists():
                OUTPUTS.append(self.path / name, (checkpoint / name).read_bytes())
        _EVALUATIONS.remove(*(path for path in self._evaluations() if path.is_relative_to(self.best)))
        OUTPUTS.remove(self.best)
        if (checkpoint / "best").exists():
            with OUTPUTS.replacing_folder(self.best) as partial:
                without_manifest = shutil.ignore_patterns(MANIFEST_NAME)
                shutil.copytree(checkpoint / "best", partial, ignore=without_manifest, dirs_exist_ok=True)
        self._write_recipe(config)

    def sync(self) -> None:
        """Waits until the metrics are on the disk."""
        files.sync(*(self.path / name for name in _LOGS if (self.path / name).exists()))

    def append_metrics(self, metrics: Mapping[str, Any]) -> None:
        OUTPUTS.append(self.path / _METRICS, files.json_lines([metrics]))

    def add_validation(self, metrics: Mapping[str, Any], predictions: Sequence[Mapping[str, Any]]) -> None:
        OUTPUTS.write_json_lines(self.predictions / f"step-{metrics['step']}.jsonl", predictions)
        with files.writing(self.predictions):
            files.sync(self.predictions)
        OUTPUTS.append(self.path / _VALIDATION_METRICS, files.json_lines([metrics]))

    def history(self) -> list[dict[str, Any]]:
        return self._read_log(_METRICS)

    def validation_history(self) -> list[dict[str, Any]]:
        return self._read_log(_VALIDATION_METRICS)

    def _read_log(self, name: str) -> list[dict[str, Any]]:
        path = self.path / name
        if not path.exists():
            return []
        return [json.loads(line) for line in path.read_bytes().splitlines()]
