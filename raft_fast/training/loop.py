"""The training loop: examples in, trained weights out. It is handed its checkpointer, its log and its validation."""

import logging
import tempfile
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import torch
from tqdm.contrib.logging import logging_redirect_tqdm

from raft_fast.batch.example import Example
from raft_fast.batch.loader import Loader, StepInputs
from raft_fast.batch.sampling import repeated_images
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.config import TrainConfig
from raft_fast.engine.engine import Engine
from raft_fast.engine.launcher import deferred_signals
from raft_fast.engine.memory.plan import explaining_out_of_memory, out_of_memory, smaller_plan, with_advice
from raft_fast.errors import Stopped, UserError
from raft_fast.model.generate import is_out_of_memory
from raft_fast.objectives import OBJECTIVES
from raft_fast.progress import ProgressBar
from raft_fast.training.reference import Reference
from raft_fast.training.step import Metrics, learning_rate, take_step

logger = logging.getLogger(__name__)


class Checkpointer(Protocol):
    step: int  # of the newest checkpoint, or 0 if there is none

    @property
    def newest(self) -> object:
        """The newest checkpoint's name, for messages."""

    def restore(self) -> list[list[float]] | None:
        """Loads the newest checkpoint into the engine. Returns the `Reference.scores` that were saved with it."""

    def is_due(self, step: int) -> bool:
        """It may go by this rank's clock, so the ranks may disagree."""

    def save(self, step: int, reference_scores: list[list[float]] | None) -> None: ...

    def save_result(self) -> None: ...


class Log(Protocol):
    def record(self, metrics: Metrics) -> None:
        """Stores a step's metrics."""

    def show(self, metrics: Metrics) -> None:
        """Sends them to whatever watches the run."""

    def save_profile(self, trace: bytes) -> None: ...


class Validation(Protocol):
    def is_due(self, step: int) -> bool: ...

    def run(self, step: int, on_progress: Callable[[], object] | None = None) -> None:
        """Evaluates the present weights. It calls `on_progress` now and then, which may raise to stop it."""


def train(
    engine: Engine,
    encoder: SequenceEncoder,
    examples: Sequence[Example],
    config: TrainConfig,
    checkpointer: Checkpointer,
    log: Log,
    validation: Validation,
    show_progress: bool = False,
) -> None:
    """Trains from the newest checkpoint, or from the start, to the last step. All ranks call it."""
    ranks = engine.ranks
    done = checkpointer.step
    reference_scores = checkpointer.restore() if done else None
    if validation.is_due(done):  # a checkpoint is saved before its own step's validation
        validation.run(done)

    reference = None
    if OBJECTIVES[config.objective].needs_reference:
        reference = Reference(engine, encoder, examples, config, reference_scores)
        reference_scores = reference.scores

    save_profile = log.save_profile if config.profile else None
    steps = train_steps(engine, encoder, examples, config, reference, done + 1, show_progress, save_profile)
    with (
        closing(steps),
        logging_redirect_tqdm([logging.getLogger("raft_fast")] if show_progress else []),
        ProgressBar(desc="training", total=config.steps, initial=done, unit="step", disable=not show_progress) as bar,
        deferred_signals() as own_signal,
        _naming_newest_checkpoint(checkpointer),
    ):
        for step, metrics in enumerate(steps, done + 1):
            log.record(metrics)

            # Save before a validation too, since it may outlast the time that a signal leaves.
            is_due = checkpointer.is_due(step) or validation.is_due(step)
            signal, is_due_on_any_rank = ranks.max([own_signal(), int(is_due)]).tolist()
            if signal or is_due_on_any_rank:
                checkpointer.save(step, reference_scores)

            # Show it only after saving: the same signal may have ended a dashboard's process, or a `tee`.
            log.show(metrics)
            _stop_on(signal, checkpointer)
            bar.set_postfix({"loss": metrics["loss"], "rda": metrics["rda"]}, refresh=False)
            bar.update()
            if validation.is_due(step):
                validation.run(step, on_progress=lambda: _stop_on(int(ranks.max([own_signal()])), checkpointer))

        checkpointer.save_result()


def train_steps(
    engine: Engine,
    encoder: SequenceEncoder,
    examples: Sequence[Example],
    config: TrainConfig,
    reference: Reference | None = None,
    first_step: int = 1,
    show_progress: bool = False,
    save_profile: Callable[[bytes], object] | None = None,
) -> Generator[Metrics, None, None]:
    """Encodes the images now, and returns a generator that takes one step at a time and yields its metrics.

    Close the generator to end its workers.
    """
    ranks = engine.ranks
    steps = range(first_step, config.steps + 1)
    images = []
    if steps and engine.model.images:
        images = repeated_images(examples, config)
    with explaining_out_of_memory(engine.plan.advice):
        cached_images = engine.cache_images(images, ranks.workers(config.workers), show_progress)
    loader = Loader(
        encoder,
        examples,
        config,
        engine.model.packer,
        engine.plan.micro_batch_tokens,
        ranks.rank,
        ranks.count,
        engine.plan.ranks_in_lockstep,
        cached_images,
        reference.sums if reference else None,
    )
    return _steps(engine, loader, steps, config, save_profile)


def _steps(
    engine: Engine, loader: Loader, steps: range, config: TrainConfig, save_profile: Callable[[bytes], object] | None
) -> Generator[Metrics, None, None]:
    """Yields each step's metrics. A step that runs out of memory is taken again, with a smaller plan."""
    ranks = engine.ranks
    with _profiling(save_profile, len(steps)) as profile_step:
        while steps:
            stream = loader.stream(steps, ranks.gather, ranks.workers(config.workers), ranks.device)
            with closing(stream):
                started = time.perf_counter()
                for inputs in stream:
                    if not engine.model.training:  # train() walks every module, so call it only after a validation
                        engine.model.train()
                    lr = learning_rate(inputs.step, config.steps, config)
                    try:
                        metrics, n_tokens = take_step(engine, inputs, config, lr)
                    except RuntimeError as error:
                        if not is_out_of_memory(error):
                            raise
                        break  # the error holds the step's tensors, so shrink the plan only once it is gone
                    seconds = time.perf_counter() - started
                    profile_step()
                    metrics["examples_per_second"] = config.batch_size / seconds
                    metrics["tokens_per_second"] = n_tokens / seconds
                    yield metrics
                    steps = steps[1:]
                    started = time.perf_counter()
            if steps:  # the first of them ran out of memory
                _shrink_plan(engine, inputs, config)
                loader = replace(loader, micro_batch_tokens=engine.plan.micro_batch_tokens)


def _shrink_plan(engine: Engine, failed: StepInputs, config: TrainConfig) -> None:
    """Raises if no plan is smaller, or if there are other ranks: those may be waiting in the middle of the step."""
    largest = max(failed.micro_batches, key=lambda batch: len(batch.packed.tokens))
    smaller = smaller_plan(engine.plan, config, len(largest.packed.tokens), len(largest.sources))
    if smaller is None or engine.ranks.count > 1:
        raise out_of_memory(engine.plan.advice)
    plan, change = smaller
    logger.warning("warning: step %d ran out of memory, and is taken again with %s", failed.step, change)
    with explaining_out_of_memory(plan.advice):
        engine.restart_step(with_advice(plan, config, engine.ranks))


def _stop_on(signal: int, checkpointer: Checkpointer) -> None:
    if signal:
        raise Stopped(f"stopped, and saved {checkpointer.newest}; the same command resumes", signal)


@contextmanager
def _naming_newest_checkpoint(checkpointer: Checkpointer) -> Iterator[None]:
    """Adds to a UserError what the run can resume from."""
    try:
        yield
    except UserError as error:
        if checkpointer.step:
            raise UserError(f"{error}\nThe checkpoint {checkpointer.newest} is intact.") from None
        raise UserError(f"{error}\nThere is no checkpoint yet.") from None


@contextmanager
def _profiling(save: Callable[[bytes], object] | None, n_steps: int) -> Iterator[Callable[[], None]]:
    """Traces two steps for `save`, after those that compile and tune. Yields the function to call after each step."""
    if not (save and n_steps):
        yield lambda: None
        return

    def export(profiler: torch.profiler.profile) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            trace = Path(scratch, "trace.json.gz")  # torch compresses by the name's suffix
            profiler.export_chrome_trace(str(trace))
            save(trace.read_bytes())

    schedule = torch.profiler.schedule(wait=0, warmup=min(2, n_steps - 1), active=2, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=export) as profiler:
        yield profiler.step
