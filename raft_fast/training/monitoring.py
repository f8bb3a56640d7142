"""What watches a run: validation, the dashboards, and the profiler."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from raft_fast.config import ValidationConfig
from raft_fast.engine.engine import Engine
from raft_fast.errors import UserError
from raft_fast.store.run_folder import OUTPUTS, RunFolder
from raft_fast.store.weights import WeightSaver
from raft_fast.training.result import best_step

logger = logging.getLogger(__name__)

Log = Callable[[str, Mapping[str, Any]], None]  # takes a section's name and one step's metrics
OnProgress = Callable[[int], object]  # takes the number of rows that were just done
# Takes the engine and the step. Returns the metrics of the held-out rows, and a prediction for each.
Evaluate = Callable[[Engine, int, OnProgress | None], tuple[dict[str, Any], list[dict[str, Any]]]]


class Validation:
    """Records evaluations during training, and keeps the best weights. Without `evaluate`, none is ever due."""

    def __init__(
        self,
        evaluate: Evaluate | None,
        config: ValidationConfig,
        last_step: int,
        folder: RunFolder,
        saver: WeightSaver,
        log: Log,
    ) -> None:
        self._evaluate = evaluate
        self._config = config
        self._last_step = last_step
        self._folder = folder
        self._saver = saver
        self._log = log
        self._history = saver.engine.ranks.on_first(folder.validation_history)

    @property
    def latest(self) -> dict[str, Any] | None:
        return self._history[-1] if self._history else None

    def is_due(self, step: int) -> bool:
        if self._evaluate is None:
            return False
        every = self._config.eval_every
        return step in (0, self._last_step) or (every > 0 and step % every == 0)

    def run(self, step: int, on_progress: OnProgress | None = None) -> None:
        assert self._evaluate
        engine = self._saver.engine
        metrics, predictions = self._evaluate(engine, step, on_progress)
        metrics = {"step": step} | metrics
        self._history.append(metrics)
        self._log("validation", metrics)
        engine.ranks.on_first(lambda: self._folder.add_validation(metrics, predictions))
        if self._config.eval_every and best_step(self._history, self._config.best_by) == step:
            self._saver.save(self._folder.best, metrics)


@contextmanager
def dashboards(names: Sequence[str], folder: Path, settings: dict[str, Any], first_step: int) -> Iterator[Log]:
    """Yields a function that sends one step's metrics, under a section's name, to TensorBoard or Weights & Biases."""
    board = None
    run = None
    with ExitStack() as stack:
        if "tensorboard" in names:
            from torch.utils.tensorboard import SummaryWriter

            # TensorBoard then hides the steps that an interrupted run took after its checkpoint.
            purge_step = first_step if first_step > 1 else None
            OUTPUTS.reserve(folder / "tensorboard", "events.out.tfevents.*")
            board = stack.enter_context(SummaryWriter(str(folder / "tensorboard"), purge_step=purge_step))
        if "wandb" in names:
            import wandb

            project = os.environ.get("WANDB_PROJECT", "raft-fast")
            try:
                run = stack.enter_context(wandb.init(project=project, name=str(folder), dir=folder, config=settings))
            except wandb.Error as error:
                raise UserError(f"--log-to wandb: {error}") from None

        def log(section: str, metrics: Mapping[str, Any]) -> None:
            values = {f"{section}/{name}": value for name, value in metrics.items() if isinstance(value, float)}
            if board:
                for name, value in values.items():
                    board.add_scalar(name, value, metrics["step"])
            if run:
                run.log(values, step=metrics["step"])

        yield log


@contextmanager
def profiling(path: Path | None, n_steps: int) -> Iterator[Callable[[], None]]:
    """Traces two steps to `path`, after those that compile and tune. Yields the function to call after each step."""
    if not path:
        yield lambda: None
        return

    def write(profiler: torch.profiler.profile) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            exported = Path(scratch, path.name)  # torch compresses by the name's suffix
            profiler.export_chrome_trace(str(exported))
            OUTPUTS.write(path, exported.read_bytes())
        logger.info("saved a trace for Perfetto in %s", path)

    schedule = torch.profiler.schedule(wait=0, warmup=min(2, n_steps - 1), active=2, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write) as profiler:
        yield profiler.step
