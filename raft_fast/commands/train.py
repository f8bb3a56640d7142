"""`raft-fast train`, and `deepspeed launch/train.py`."""

import logging
import math
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raft_fast.commands import demo
from raft_fast.commands.inputs import Inputs, read_inputs
from raft_fast.commands.settings import resolve, with_actual_precision, with_run_defaults
from raft_fast.config import TrainConfig
from raft_fast.engine.launcher import ending_with_other_ranks, is_first_rank
from raft_fast.evaluation.calibration import fitted_temperature
from raft_fast.evaluation.metrics import describe, summarise
from raft_fast.evaluation.replies import RowReply, check_rankable, generation_seconds, judged_predictions, ranked_form
from raft_fast.evaluation.trained_on import record_of
from raft_fast.objectives import OBJECTIVES
from raft_fast.serving.card import CARD_NAME, card_text
from raft_fast.store import files
from raft_fast.store.run_folder import RunFolder, run_identity
from raft_fast.store.trained import answers_with_reasoning, task_to_save, trained_task

if TYPE_CHECKING:
    from raft_fast.engine.engine import Engine
    from raft_fast.engine.memory.planner import Estimate
    from raft_fast.engine.ranks import Ranks
    from raft_fast.engine.resident import ResidentModel
    from raft_fast.store.checkpoints import RunCheckpointer
    from raft_fast.store.run_log import OnStep, RunLog

logger = logging.getLogger(__name__)

_SMALL_SHARE = 0.01  # of the gradient. A reasoning term that stays under it gets a warning.
_HARDLY_FALLEN = 0.8  # of the first step's SFT term
_FITTED = 0.1  # an SFT term that has no room to fall


@dataclass(frozen=True)
class TrainResult:
    folder: Path  # the run's. A dry run leaves it as it is
    saved: Path | None = None  # the adapter's folder, or the tuned model's
    metrics: tuple[dict[str, Any], ...] = ()  # the lines of metrics.jsonl, those before a resume included
    validation_metrics: tuple[dict[str, Any], ...] = ()  # the lines of validation_metrics.jsonl
    plan: "Estimate | None" = None  # of a dry run, which has none of the three above


def example_settings(given: Mapping[str, Any]) -> TrainConfig:
    """Returns the settings of the bundled example, under those that were given."""
    defaults = demo.RECIPE.model_dump(exclude_unset=True)
    # The example may replace its own earlier run, but no other.
    defaults["overwrite"] = given.get("output", demo.RECIPE.output) == demo.RECIPE.output
    return resolve(TrainConfig, given, defaults=defaults)


def _dry_run(config: TrainConfig) -> TrainResult:
    with tempfile.TemporaryDirectory() as folder:  # for the example's pictures
        if config.data is None:
            inputs = read_inputs(demo.with_demo_data(config.model_copy(update={"output": Path(folder)})))
        else:
            inputs = read_inputs(config)
        from raft_fast.engine.memory.planner import dry_run

        return TrainResult(config.output, plan=dry_run(config, inputs.encoder, [*inputs.training, *inputs.held_out]))


def _best_step(validations: Sequence[Mapping[str, Any]], best_by: str) -> int | None:
    """Returns the validated step, after step 0, that is best by that metric. The SFT term breaks a tie."""
    trained = [metrics for metrics in validations if metrics["step"] > 0]
    if not trained:
        return None
    return max(trained, key=lambda metrics: (metrics[best_by], -metrics["sft_loss"]))["step"]


@dataclass(frozen=True)
class _Validation:
    """Evaluates the held-out rows during training, records the results, and keeps the best weights."""

    engine: "Engine"
    config: TrainConfig
    inputs: Inputs
    checkpointer: "RunCheckpointer"
    log: "RunLog"
    validates_first: bool

    def is_due(self, step: int) -> bool:
        if not self.inputs.held_out:
            return False
        if step == 0:
            return self.validates_first
        every = self.config.eval_every
        return step == self.config.steps or (every > 0 and step % every == 0)

    def run(self, step: int, on_progress: Callable[[], object] | None = None) -> None:
        from raft_fast.evaluation.predictions import Predictor

        config = self.config
        rows = self.inputs.held_out
        reasoning = answers_with_reasoning(config)
        task = task_to_save(self.inputs.encoder.task, config) if step else trained_task(config)
        form = ranked_form(config, task, reasoning)
        predictor = Predictor(self.engine, self.inputs.encoder, rows, config, reasoning, form)
        replies: list[RowReply] = []
        for _, of_chunk in predictor.ask(rows):
            replies += of_chunk
            if on_progress:
                on_progress()
        temperature = None
        if not self.inputs.validates_on_training_rows:
            temperature = fitted_temperature(rows, replies, self.inputs.matcher)
        replies = [reply.calibrated(temperature) for reply in replies]
        predictions = judged_predictions(rows, replies, self.inputs.matcher)
        metrics = {"step": step, "temperature": temperature} | summarise(predictions, generation_seconds(replies))
        logger.info("held out, step %d: %s", step, describe(metrics))
        self.log.show(metrics, section="validation")

        folder = RunFolder(config.output)
        self.engine.ranks.on_first(lambda: folder.add_validation(metrics, predictions))
        history = self.engine.ranks.on_first(folder.validation_history)
        if config.eval_every and _best_step(history, config.best_by) == step:
            self.checkpointer.save_best()


def _write_card(config: TrainConfig, inputs: Inputs, folder: Path, validation: dict[str, Any] | None) -> None:
    trained_on = record_of(inputs.training, validation, earlier=config.adapter)
    trained_on.save(folder)
    (folder / CARD_NAME).write_bytes(card_text(folder, config, trained_on).encode())


def _warn_if_little_was_learnt(config: TrainConfig, metrics: Sequence[Mapping[str, Any]], n_classes: int) -> None:
    """Warns if the SFT term ends near its start, or above what a guess among the classes would give."""
    imitates = OBJECTIVES[config.objective].imitates
    if imitates is None:
        return
    first = metrics[0]["sft_loss"]
    last = statistics.fmean(line["sft_loss"] for line in metrics[-max(1, len(metrics) // 10) :])
    is_guessing = imitates == "answer" and n_classes > 1 and last > math.log(n_classes)
    if is_guessing or last > max(_HARDLY_FALLEN * first, _FITTED):
        finding = f"the SFT term went from {first:.3g} to {last:.3g}, so the model has learnt little"
        length = f"{len(metrics):,} steps"
        logger.warning("warning: %s. Raise --epochs (it had %s), or change --lr (%g)", finding, length, config.lr)


def _log_result(config: TrainConfig, result: TrainResult) -> None:
    assert result.saved
    logger.info("saved the %s in %s", result.saved.name, result.saved)
    if result.validation_metrics and result.validation_metrics[0]["step"] == 0:
        logger.info("held out, before training: %s", describe(result.validation_metrics[0]))
        logger.info("held out, after training: %s", describe(result.validation_metrics[-1]))
    if config.eval_every:
        step = _best_step(result.validation_metrics, config.best_by)
        logger.info("the best by %s, from step %s, is in %s", config.best_by, step, RunFolder(result.folder).best)

    shares = [line["reasoning_share"] for line in result.metrics if "reasoning_share" in line]
    if not shares or not config.objective_beta:
        return
    share = statistics.median(shares)
    finding = f"the reasoning term made {100 * share:.3g}% of the gradient (the median reasoning_share)"
    if share >= _SMALL_SHARE:
        logger.info("%s", finding)
    else:
        advice = "A larger --beta raises it; `raft-fast compare` shows whether that helps"
        logger.warning("warning: %s, which is under %.0f%%. %s", finding, 100 * _SMALL_SHARE, advice)


def train(
    config: TrainConfig,
    inputs: Inputs,
    ranks: "Ranks",
    show_progress: bool = False,
    resident: "ResidentModel | None" = None,
    on_step: "OnStep | None" = None,
    validates_first: bool = True,
    logs_result: bool = True,
) -> TrainResult:
    """Trains on rows that are already read, on ranks that have already joined.

    On every rank, `on_step` gets each step's line of metrics.jsonl. Its time is batch_size / examples_per_second.
    Without `validates_first`, the held-out rows are not evaluated before the first step.
    """
    from raft_fast.engine.start import start
    from raft_fast.store.checkpoints import RunCheckpointer
    from raft_fast.store.run_log import RunLog
    from raft_fast.training import loop

    check_rankable(config, inputs.held_out)
    config = config.in_steps(len(inputs.training))
    folder = RunFolder(config.output)
    with ExitStack() as stack:
        # Claim the folder, and see whether it holds this run unfinished.
        ranks.on_first(lambda: stack.enter_context(files.locked(folder.path)))
        ranks.on_first(lambda: folder.check_free(config))
        config = ranks.on_first(lambda: with_actual_precision(config))
        resumed = ranks.on_first(lambda: folder.resumed(config, inputs.training, inputs.held_out))
        config = with_run_defaults(config, inputs.encoder.family.size("hidden_size", 4096), resumed)
        logger.info("learning rate: %g", config.lr)
        identity = ranks.on_first(lambda: run_identity(config, inputs.training, inputs.held_out))
        step = ranks.on_first(lambda: folder.step_to_resume(config, identity))

        # Load the model. The folder changes only once that has worked.
        engine = start(config, inputs.encoder, [*inputs.training, *inputs.held_out], ranks, resident)
        ranks.on_first(lambda: folder.begin(config, identity, step))

        checkpointer = RunCheckpointer(engine, inputs.encoder, config, step, partial(_write_card, config, inputs))
        log = RunLog(config, ranks, on_step)
        log.open_dashboards(stack, step)
        validation = _Validation(engine, config, inputs, checkpointer, log, validates_first)
        loop.train(engine, inputs.encoder, inputs.training, config, checkpointer, log, validation, show_progress)
        history = ranks.on_first(folder.history)
        validations = ranks.on_first(folder.validation_history)

    engine.close()
    result = TrainResult(folder.path, checkpointer.result, tuple(history), tuple(validations))
    if logs_result:
        _log_result(config, result)
    _warn_if_little_was_learnt(config, history, len(inputs.encoder.task.classes))
    return result


def run(config: TrainConfig, show_progress: bool = True) -> TrainResult:
    """Trains, or with `dry_run` only plans. A process may call this several times, from any one thread at a time."""
    if config.dry_run:
        return _dry_run(config)
    if config.data is None:
        config = demo.with_demo_data(config)
    inputs = read_inputs(config)  # before torch is imported, so that an error in the data does not wait for it
    from raft_fast.engine.ranks import join_ranks, release_memory

    with join_ranks() as ranks, ending_with_other_ranks():
        result = train(config, inputs, ranks, show_progress and is_first_rank())
        ranks.on_first(lambda: None)  # wait for the first rank, which may still be closing its dashboards
    release_memory()
    return result
