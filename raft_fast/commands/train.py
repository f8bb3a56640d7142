"""`raft-fast train`, and `deepspeed launch/train.py`."""

import logging
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raft_fast.commands import demo
from raft_fast.commands.inputs import Inputs, read_inputs
from raft_fast.commands.settings import resolve, with_actual_precision
from raft_fast.config import TrainConfig
from raft_fast.engine.launcher import ending_with_other_ranks, is_first_rank
from raft_fast.evaluation.metrics import describe, summarise
from raft_fast.store.recipes import answers_with_reasoning
from raft_fast.store.run_folder import RunFolder
from raft_fast.training.result import SMALL_SHARE, TrainResult, best_step, median_share

if TYPE_CHECKING:
    from raft_fast.engine.engine import Engine
    from raft_fast.engine.ranks import Ranks
    from raft_fast.engine.resident import ResidentModel
    from raft_fast.training.monitoring import OnProgress

logger = logging.getLogger(__name__)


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


def _evaluate(
    config: TrainConfig, inputs: Inputs, engine: "Engine", step: int, on_progress: "OnProgress | None"
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Returns the metrics of the held-out rows, and their predictions."""
    from raft_fast.evaluation.predictions import Predictor

    predict = Predictor(engine, inputs.encoder, inputs.held_out, config, inputs.matcher, answers_with_reasoning(config))
    predictions, seconds = predict(on_progress)
    metrics = summarise(predictions, seconds)
    logger.info("held out, step %d: %s", step, describe(metrics))
    return metrics, predictions


def _write_card(config: TrainConfig, inputs: Inputs, folder: Path, validation: dict[str, Any] | None) -> None:
    from raft_fast.evaluation.trained_on import record_training
    from raft_fast.serving.card import write_card

    record_training(folder, inputs.training, validation, earlier=config.adapter)
    write_card(folder)


def _log_result(config: TrainConfig, result: TrainResult) -> None:
    assert result.saved
    logger.info("saved the %s in %s", result.saved.name, result.saved)
    if result.validation_metrics:
        logger.info("held out, before training: %s", describe(result.validation_metrics[0]))
        logger.info("held out, after training: %s", describe(result.validation_metrics[-1]))
    if config.eval_every:
        step = best_step(result.validation_metrics, config.best_by)
        logger.info("the best by %s, from step %s, is in %s", config.best_by, step, RunFolder(result.folder).best)

    share = median_share(result.metrics)
    if share is None or not config.objective_beta:
        return
    finding = f"the reasoning term made {100 * share:.3g}% of the gradient (the median reasoning_share)"
    if share >= SMALL_SHARE:
        logger.info("%s", finding)
    else:
        advice = "A larger --beta raises it; `raft-fast compare` shows whether that helps"
        logger.warning("warning: %s, which is under %.0f%%. %s", finding, 100 * SMALL_SHARE, advice)


def train(
    config: TrainConfig,
    inputs: Inputs,
    ranks: "Ranks",
    show_progress: bool = False,
    resident: "ResidentModel | None" = None,
    on_step: Callable[[dict[str, Any]], object] | None = None,
) -> TrainResult:
    """Trains on rows that are already read, on ranks that have already joined.

    On every rank, `on_step` gets each step's line of metrics.jsonl. Its time is batch_size / examples_per_second.
    """
    from raft_fast.training import loop

    config = ranks.on_first(lambda: with_actual_precision(config))
    callbacks = loop.Callbacks(
        evaluate=partial(_evaluate, config, inputs) if inputs.held_out else None,
        write_card=partial(_write_card, config, inputs),
        on_step=on_step,
    )
    result = loop.train(
        config, inputs.encoder, inputs.training, inputs.held_out, ranks, callbacks, show_progress, resident
    )
    _log_result(config, result)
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
