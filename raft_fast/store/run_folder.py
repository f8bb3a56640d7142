"""A run's folder: its files, and whether a command starts anew there, resumes, or is refused. Imports no torch."""

import json
import logging
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from raft_fast.batch.example import Example
from raft_fast.config import RECIPE_NAME, Affects, TrainConfig
from raft_fast.errors import UserError
from raft_fast.store import files, fingerprints, recipes, trained
from raft_fast.store.fingerprints import Fingerprint
from raft_fast.store.migration import upgraded
from raft_fast.store.outputs import Outputs, files_under, refuse_inputs

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of a checkpoint, and of unfinished.json
OUTPUTS = Outputs("train")

_EVALUATIONS = Outputs("eval")
_CHECKSUMS = "checkpoint.json"
_METRICS = "metrics.jsonl"
_VALIDATION_METRICS = "validation_metrics.jsonl"
_LOGS = _METRICS, _VALIDATION_METRICS
_RESULTS = "checkpoints", "predictions", "tensorboard", "profile", *_LOGS, "best", "adapter", "model"


def run_identity(config: TrainConfig, training: Sequence[Example], held_out: Sequence[Example]) -> Fingerprint:
    """Returns the fingerprint that a resumed run must match."""
    identity = fingerprints.fingerprint(config, config.affecting(~(Affects.NOTHING | Affects.ROWS)))
    identity["data"] = fingerprints.of_rows(training)
    identity["eval_data"] = fingerprints.of_rows(held_out) if config.eval_data else None
    return identity


def _check_version(path: Path, version: object) -> None:
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format {version!r}, and this release reads {FORMAT_VERSION}")


def _copy_files(paths: Sequence[Path], source: Path, target: Path) -> None:
    for path in paths:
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

    def _results(self) -> list[Path]:
        return [self.path / name for name in _RESULTS if (self.path / name).exists()]

    # Before a run. These change nothing.

    def check_free(self, config: TrainConfig) -> None:
        """Raises a UserError unless the run can start or resume here with no loss of anything of the user's."""
        files.check_writable("--output", self.path)
        inputs = [config.adapter, Path(config.model), config.chat_template, config.eval_data, *(config.data or ())]
        refuse_inputs(self._results(), filter(None, inputs))
        OUTPUTS.refuse(self._foreign_files(config))
        if self._results() and not self.is_unfinished and not config.overwrite:
            raise UserError(f"{self.path} already holds a run; choose another --output, or pass --overwrite")

    def _foreign_files(self, config: TrainConfig) -> list[Path]:
        foreign = OUTPUTS.foreign_files(self.unfinished, *(self.path / name for name in _RESULTS))
        if not self._is_edited_recipe_of(config):
            foreign += OUTPUTS.foreign_files(self.recipe)
        foreign = [path for path in foreign if not self._is_damage(path)]
        if not foreign:
            return []
        return sorted(set(foreign) - set(self._evaluations()))

    def _is_damage(self, changed: Path) -> bool:
        """Whether a changed checkpoint file is damage, not the user's edit: in an unfinished run, or in damaged-*/."""
        if self.checkpoints not in changed.parents or not OUTPUTS.knows(changed):
            return False
        return self.is_unfinished or changed.relative_to(self.checkpoints).parts[0].startswith("damaged-")

    def _is_edited_recipe_of(self, config: TrainConfig) -> bool:
        """Whether config.yaml is ours, was edited by the user, and holds exactly these settings. It is then kept."""
        if OUTPUTS.wrote(self.recipe) or not OUTPUTS.knows(self.recipe):
            return False
        try:
            edited = recipes.read_recipe(self.recipe)
        except UserError:
            return False
        if edited.precision == "auto":
            edited = edited.model_copy(update={"precision": config.precision})
        return recipes.portable_settings(edited) == recipes.portable_settings(config)

    def _evaluations(self) -> list[Path]:
        """Returns the files of the evaluations in this folder that measured this run's weights."""
        found: list[Path] = []
        for path in filter(_EVALUATIONS.wrote, self.path.rglob(trained.METRICS_NAME)):
            if self._is_of_this_run(path):
                found += filter(_EVALUATIONS.wrote, path.parent.iterdir())
        return found

    def _is_of_this_run(self, evaluation: Path) -> bool:
        metrics = json.loads(evaluation.read_bytes())
        if not metrics["training"]:  # of the base model, or of a server
            return False
        if self.best in evaluation.parents:  # of weights that were the best at the time
            return True
        if "fingerprint" not in metrics:  # an earlier release's, which has only its copy of the run's recipe
            return self.recipe.is_file() and TrainConfig(**metrics["training"]) == recipes.read_recipe(self.recipe)
        saved = [self.adapter, self.model, self.best, *map(self.checkpoint, self._checkpoint_steps())]
        return any(trained.measures(metrics, folder) for folder in saved if folder.is_dir())

    def _stored_identity(self) -> Fingerprint:
        """Returns the identity of the unfinished run, as it was stored."""
        try:
            record = json.loads(self.unfinished.read_bytes())
            _check_version(self.unfinished, record["format_version"])
            return dict(record["settings"])
        except (OSError, ValueError, KeyError, TypeError):
            raise UserError(f"{self.unfinished} cannot be read") from None

    def _check_is_same_run(self, config: TrainConfig, identity: Fingerprint) -> None:
        stored = upgraded(self._stored_identity(), config.model, config.adapter)
        if stored.get("data") == identity["data"]:
            stored["unpaired"] = identity["unpaired"]  # it only chooses the rows
        stored.setdefault("decode", "free" if config.eval_every else config.decode)  # earlier releases stored none
        changes = fingerprints.changes(stored, identity)
        if not changes:
            return
        message = "\n  ".join([f"{self.path} holds an unfinished run with other settings or data:", *changes])
        newest = self.checkpoint(self._checkpoint_steps()[0])
        if (newest / "adapter_config.json").is_file():
            command = ["raft-fast", "train", str(self.recipe), "--adapter", str(newest), "--output"]
            command.append(f"{self.path.resolve()}-continued")
            message += f"\nTo train on from its weights in a new run: {shlex.join(command)}"
        raise UserError(message)

    def resumed(self, config: TrainConfig, training: Sequence[Example], held_out: Sequence[Example]) -> Fingerprint:
        """Returns the stored identity if the folder holds this run, unfinished and with a checkpoint; or else {}."""
        if not self.is_unfinished or not self._checkpoint_steps():
            return {}
        identity = run_identity(config.in_steps(len(training)), training, held_out)
        for name in ("precision", "lr", "decode"):
            if identity[name] in ("auto", None):  # which may keep the run's own
                del identity[name]
        try:
            self._check_is_same_run(config, identity)
        except UserError:
            return {}
        return self._stored_identity()

    def step_to_resume(self, config: TrainConfig, identity: Fingerprint) -> int:
        """Returns the step of this run's newest intact checkpoint, or 0 for a new start."""
        if not self.is_unfinished:
            return 0
        if not self._checkpoint_steps():
            logger.info("the unfinished run in %s left no checkpoint; starting from the first step", self.path)
            return 0
        try:
            self._check_is_same_run(config, identity)
            step = self._newest_intact_step()
        except UserError as error:
            if not config.overwrite:
                raise UserError(f"{error}\nTo start anew, choose another --output, or pass --overwrite.") from None
            logger.info("%s\n--overwrite replaces it", error)
            return 0
        logger.info("resuming from %s, after step %d of %d", self.checkpoint(step), step, identity["steps"])
        return step

    # The start and the end of a run.

    def begin(self, config: TrainConfig, identity: Fingerprint, step: int = 0) -> None:
        """Leaves the folder as it was at that step's checkpoint or, at step 0, empty of any earlier run."""
        with files.writing(self.path):
            OUTPUTS.refuse(self._foreign_files(config))  # again, since loading the model may have taken minutes
            files.remove_leftovers(self.path, self.checkpoints, self.predictions)
            if step:
                self._rewind(step)
            else:
                _EVALUATIONS.remove(*self._evaluations())  # a report would take them for the new run's
                for result in self._results():
                    files.remove_whole(result)
        contents = {self.unfinished: files.json_file({"format_version": FORMAT_VERSION, "settings": identity})}
        if not self._is_edited_recipe_of(config):
            contents[self.recipe] = recipes.as_yaml(config)
        OUTPUTS.commit(contents)

    def _rewind(self, step: int) -> None:
        """Undoes all that was written after that step's checkpoint. If this is killed, it can be done again."""
        for later in self._checkpoint_steps():
            if later > step:  # it is damaged, but the user may still want parts of it
                damaged = self.checkpoints / f"damaged-step-{later}"
                files.remove(damaged)
                self.checkpoint(later).rename(damaged)

        # A checkpoint is saved after its step's metrics, and before its step's validation.
        self._truncate_log(_METRICS, last_step=step)
        self._truncate_log(_VALIDATION_METRICS, last_step=step - 1)
        for path in list(self.predictions.glob("step-*.jsonl")):
            if int(path.stem.removeprefix("step-")) >= step:
                OUTPUTS.remove(path)

        _EVALUATIONS.remove(*(path for path in self._evaluations() if self.best in path.parents))
        OUTPUTS.remove(self.best)
        best_then = self.checkpoint(step) / "best"
        if best_then.exists():
            with OUTPUTS.filling(self.best) as staging:
                _copy_files(files_under(best_then), best_then, staging)

    def _truncate_log(self, name: str, last_step: int) -> None:
        path = self.path / name
        size = 0
        with suppress(FileNotFoundError, ValueError):  # a kill may have cut the last line short
            for line in path.read_bytes().splitlines(keepends=True):
                if json.loads(line)["step"] <= last_step:
                    size += len(line)
        if size:
            os.truncate(path, size)
        else:
            OUTPUTS.remove(path)

    def point_to_model(self, model: str) -> None:
        """Names the base model's new place in the saved recipes. The caller has checked that it is the same model."""
        for folder in (self.adapter, self.best):
            path = folder / RECIPE_NAME
            if OUTPUTS.wrote(path):
                recipe = recipes.read_recipe(path)
                moved = recipes.as_yaml(recipe.model_copy(update={"model": model}))
                if moved != recipes.as_yaml(recipe):
                    OUTPUTS.commit({path: moved})

    # Checkpoints.

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def _checkpoint_steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, the newest first."""
        steps = []
        for folder in self.checkpoints.glob("step-*"):
            if re.fullmatch(r"step-[1-9]\d*", folder.name):
                steps.append(int(folder.name.removeprefix("step-")))
        return sorted(steps, reverse=True)

    @contextmanager
    def adding_checkpoint(self, step: int, keep: int) -> Iterator[Path]:
        """Yields a folder to fill, and adds best/ and the checksums. Older ones go only once it is on the disk."""
        self.sync_logs()
        with OUTPUTS.filling(self.checkpoint(step)) as staging:
            yield staging
            _copy_files(list(filter(OUTPUTS.wrote, files_under(self.best))), self.best, staging / "best")
            checksums = {str(path.relative_to(staging)): files.cached_checksum(path) for path in files_under(staging)}
            record = {"format_version": FORMAT_VERSION, "step": step, "sha256": checksums}
            (staging / _CHECKSUMS).write_bytes(files.json_file(record))
        for old in map(self.checkpoint, self._checkpoint_steps()[keep:]):
            if not OUTPUTS.foreign_files(old):
                OUTPUTS.remove(old)

    def _damage(self, step: int) -> str | None:
        """Returns what is wrong with that checkpoint, or None."""
        folder = self.checkpoint(step)
        try:
            record = json.loads((folder / _CHECKSUMS).read_bytes())
            _check_version(folder, record["format_version"])
            if record["step"] != step:
                return f"it holds step {record['step']}"
            changed = [name for name, digest in record["sha256"].items() if files.checksum(folder / name) != digest]
        except OSError as error:
            return f"{Path(error.filename or folder).name}: {error.strerror}"
        except (ValueError, KeyError, TypeError, AttributeError):
            return f"{_CHECKSUMS} cannot be read"
        if changed:
            return f"wrong checksum of {', '.join(changed)}"
        return None

    def _newest_intact_step(self) -> int:
        for step in self._checkpoint_steps():
            damage = self._damage(step)
            if damage is None:
                return step
            logger.warning("warning: the checkpoint %s is damaged: %s", self.checkpoint(step), damage)
        raise UserError(f"every checkpoint in {self.checkpoints} is damaged")

    # Metrics.

    def sync_logs(self) -> None:
        """Waits until the metrics are on the disk."""
        with files.writing(self.path):
            files.sync(*(self.path / name for name in _LOGS if (self.path / name).exists()))

    def append_metrics(self, metrics: Mapping[str, Any]) -> None:
        OUTPUTS.append(self.path / _METRICS, files.json_lines([metrics]))

    def add_validation(self, metrics: Mapping[str, Any], predictions: Sequence[Mapping[str, Any]]) -> None:
        OUTPUTS.commit({self.predictions / f"step-{metrics['step']}.jsonl": files.json_lines(predictions)})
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
