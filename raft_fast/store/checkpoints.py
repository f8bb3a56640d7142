"""Saves a run's state, and restores it.

A checkpoint is a folder that appears whole and lists its files' checksums. Older ones are removed as new ones come.
"""

import json
import logging
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file, save_file

from raft_fast.batch.example import Example
from raft_fast.config import FolderConfig, TrainConfig
from raft_fast.engine.engine import Engine
from raft_fast.errors import UserError
from raft_fast.store import files
from raft_fast.store.fingerprints import Fingerprint
from raft_fast.store.run_folder import FORMAT_VERSION, OUTPUTS, RunFolder, check_version
from raft_fast.store.weights import WeightSaver

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_CHECKPOINTS = 300.0
_SHARE_SPENT_SAVING = 0.05  # at most, so large checkpoints come less often

_CHECKSUMS = "checkpoint.json"
_WEIGHTS = "weights.safetensors"
_MOMENTS = "optimizer.safetensors"
_REFERENCE = "reference.json"
_LOSS_SCALE = "loss_scale.json"


@dataclass(frozen=True)
class Checkpoints:
    """A run's checkpoints/ folder."""

    path: Path

    def folder(self, step: int) -> Path:
        return self.path / f"step-{step}"

    def steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, the newest first."""
        steps = []
        for folder in self.path.glob("step-*"):
            if re.fullmatch(r"step-[1-9]\d*", folder.name):
                steps.append(int(folder.name.removeprefix("step-")))
        return sorted(steps, reverse=True)

    @contextmanager
    def adding(self, step: int, keep: int) -> Iterator[Path]:
        """Yields a folder to fill. Older checkpoints are removed only once it is on the disk."""
        with OUTPUTS.replacing_folder(self.folder(step)) as partial:
            yield partial
            checksums = {}
            for path in sorted(partial.rglob("*")):
                if path.is_file():
                    checksums[str(path.relative_to(partial))] = files.cached_checksum(path)
            record = {"format_version": FORMAT_VERSION, "step": step, "sha256": checksums}
            (partial / _CHECKSUMS).write_text(json.dumps(record, indent=2))
        for old_step in self.steps()[keep:]:
            if not OUTPUTS.foreign_files(self.folder(old_step)):
                OUTPUTS.remove(self.folder(old_step))

    def damage(self, step: int) -> str | None:
        """Returns what is wrong with that checkpoint, or None."""
        folder = self.folder(step)
        try:
            record = json.loads((folder / _CHECKSUMS).read_bytes())
            check_version(folder, record["format_version"])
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

    def newest_intact_step(self) -> int:
        for step in self.steps():
            damage = self.damage(step)
            if damage is None:
                return step
            logger.warning("warning: the checkpoint %s is damaged: %s", self.folder(step), damage)
        raise UserError(f"every checkpoint in {self.path} is damaged")

    def set_aside_after(self, step: int) -> None:
        """Renames the later checkpoints, which are damaged. The user may still want parts of them."""
        files.remove(*files.leftovers(self.path))
        for later in self.steps():
            if later > step:
                damaged = self.path / f"damaged-step-{later}"
                files.remove(damaged)
                self.folder(later).rename(damaged)


def where_to_resume(config: TrainConfig, identity: Fingerprint, rows: Sequence[Example]) -> int:
    """Returns the step of this run's newest intact checkpoint, or 0 for a new start. Changes nothing."""
    folder = RunFolder(config.output)
    checkpoints = Checkpoints(folder.checkpoints)
    if not folder.is_unfinished:
        return 0
    if not checkpoints.steps():
        logger.info("the unfinished run in %s left no checkpoint; starting from the first step", folder.path)
        return 0
    try:
        folder.check_unfinished(config, identity, rows)
        step = checkpoints.newest_intact_step()
    except UserError as error:
        if not config.overwrite:
            raise UserError(f"{error}\nTo start anew, choose another --output, or pass --overwrite.") from None
        logger.info("%s\n--overwrite replaces it", error)
        return 0
    logger.info("resuming from %s, after step %d of %d", checkpoints.folder(step), step, identity["steps"])
    return step


class Checkpointer:
    """Moves state between the engine and the checkpoints. All ranks call every method; the first one writes."""

    def __init__(self, engine: Engine, config: FolderConfig, saved_step: int, saver: WeightSaver) -> None:
        self._engine = engine
        self._config = config
        self._saved_step = saved_step
        self._saver = saver
        self._folder = RunFolder(config.output)
        self._checkpoints = Checkpoints(self._folder.checkpoints)
        self._due_at = time.monotonic() + SECONDS_BETWEEN_CHECKPOINTS

    @property
    def newest(self) -> Path | None:
        if not self._saved_step:
            return None
        return self._checkpoints.folder(self._saved_step)

    def restore(self) -> list[list[float]] | None:
        """Loads the newest checkpoint, if there is one. Returns its `Reference.scores`, if it has any."""
        engine = self._engine
        checkpoint = self.newest
        if checkpoint is None:
            return None
        if engine.ranks.max([int(not checkpoint.is_dir())]):
            raise UserError(f"not every node can see {checkpoint}; share or copy that folder")
        engine.restore(load_file(checkpoint / _WEIGHTS), load_file(checkpoint / _MOMENTS), self._saved_step)
        if engine.loss_scale.is_on and (checkpoint / _LOSS_SCALE).exists():
            engine.loss_scale.value = json.loads((checkpoint / _LOSS_SCALE).read_bytes())
        return json.loads((checkpoint / _REFERENCE).read_bytes())

    def is_due(self, step: int) -> bool:
        """Goes by this rank's clock, so the ranks may disagree."""
        if self._config.save_every:
            return step % self._config.save_every == 0
        return time.monotonic() >= self._due_at

    def save(self, step: int, reference_scores: list[list[float]] | None) -> None:
        engine = self._engine
        started = time.monotonic()
        weights = engine.weights()
        moments = engine.moments()

        def write() -> None:
            with self._checkpoints.adding(step, self._config.keep_checkpoints) as partial:
                save_file(weights, partial / _WEIGHTS)
                save_file(moments, partial / _MOMENTS)
                (partial / _REFERENCE).write_text(json.dumps(reference_scores))
                if engine.loss_scale.is_on:
                    (partial / _LOSS_SCALE).write_text(json.dumps(engine.loss_scale.value))
                self._folder.copy_history(partial)
                self._saver.add_to_checkpoint(weights, partial)

        engine.ranks.on_first(write)
        self._saved_step = step
        now = time.monotonic()
        self._due_at = now + max(SECONDS_BETWEEN_CHECKPOINTS, (now - started) / _SHARE_SPENT_SAVING)
