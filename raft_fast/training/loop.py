"""The training loop: examples in, trained weights out."""

import logging
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from raft_fast.batch.example import Example
from raft_fast.batch.loader import Loader, StepInputs
from raft_fast.batch.sampling import repeated_images
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.config import TrainConfig
from raft_fast.engine.engine import Engine
from raft_fast.engine.launcher import deferred_signals
from raft_fast.engine.memory.plan import explaining_out_of_memory, out_of_memory, smaller_plan, with_advice
from raft_fast.engine.ranks import Ranks
from raft_fast.engine.resident import ResidentModel
from raft_fast.engine.start import start
from raft_fast.errors import Stopped, UserError
from raft_fast.model.generate import is_out_of_memory
from raft_fast.objectives import OBJECTIVES
from raft_fast.store import files
from raft_fast.store.checkpoints import Checkpointer, Checkpoints, where_to_resume
from raft_fast.store.fingerprints import Fingerprint
from raft_fast.store.recipes import portable_settings
from raft_fast.store.run_folder import RunFolder, run_identity
from raft_fast.store.weights import WeightSaver, WriteCard
from raft_fast.training.monitoring import Evaluate, Validation, dashboards, profiling
from raft_fast.training.reference import Reference
from raft_fast.training.result import TrainResult
from raft_fast.training.step import Metrics, learning_rate, take_step

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Callbacks:
    """What the caller adds to a run."""

    evaluate: Evaluate | None = None  # on every rank, when a validation is due
    write_card: WriteCard | None = None  # on the first rank, whenever weights are saved
    on_step: Callable[[Metrics], object] | None = None  # on every rank, after each step


def train(
    config: TrainConfig,
    encoder: SequenceEncoder,
    examples: Sequence[Example],
    held_out: Sequence[Example],
    ranks: Ranks,
    callbacks: Callbacks,
    show_progress: bool = False,
    resident: ResidentModel | None = None,
) -> TrainResult:
    """Runs or resumes one training on all ranks, and saves its result in `config.output`."""
    config = config.in_steps(len(examples))
    folder = RunFolder(config.output)
    rows = [*examples, *held_out]
    with ExitStack() as stack:
        # Claim the folder, and see whether it holds this run unfinished.
        ranks.on_first(lambda: stack.enter_context(folder.locked()))
        ranks.on_first(lambda: folder.check_free(config))
        identity = ranks.on_first(lambda: run_identity(config, examples, held_out))
        resumed_step = ranks.on_first(lambda: where_to_resume(config, identity, rows))
        first_step = resumed_step + 1

        # Load the model. The folder changes only once that has worked.
        engine = start(config, encoder, rows, ranks, resident)
        ranks.on_first(lambda: _prepare_folder(folder, config, resumed_step, identity))
        saver = WeightSaver(engine, encoder, config, callbacks.write_card)
        checkpointer = Checkpointer(engine, config, resumed_step, saver)
        reference_scores = checkpointer.restore()

        log_to = config.log_to if ranks.rank == 0 else ()
        log = stack.enter_context(dashboards(log_to, config.output, portable_settings(config), first_step))
        validation = Validation(callbacks.evaluate, config, config.steps, folder, saver, log)
        if validation.is_due(resumed_step):  # a checkpoint is saved before its own step's validation
            validation.run(resumed_step)

        reference = None
        if OBJECTIVES[config.objective].needs_reference:
            reference = Reference(engine, encoder, examples, config, reference_scores)
            reference_scores = reference.scores

        steps = train_steps(engine, encoder, examples, config, reference, first_step, show_progress)
        stack.enter_context(closing(steps))
        progress = stack.enter_context(_progress_bar(resumed_step, config.steps, show_progress))
        with deferred_signals() as own_signal, _naming_newest_checkpoint(checkpointer):

            def stop_if_signalled(_: int) -> None:
                _stop_on(int(ranks.max([own_signal()])), checkpointer)

            for step, metrics in enumerate(steps, first_step):
                ranks.on_first(partial(folder.append_metrics, metrics))

                # Save before a validation too, since it may outlast the time that a signal leaves.
                is_due = checkpointer.is_due(step) or validation.is_due(step)
                signal, is_due_on_any_rank = ranks.max([own_signal(), int(is_due)]).tolist()
                if signal or is_due_on_any_rank:
                    checkpointer.save(step, reference_scores)

                # Log only after saving: the same signal may have ended a dashboard's process, or a `tee`.
                log("train", metrics)
                _stop_on(signal, checkpointer)
                progress.set_postfix({"loss": metrics["loss"], "rda": metrics["rda"]}, refresh=False)
                progress.update()
                if callbacks.on_step:
                    callbacks.on_step(metrics)
                if validation.is_due(step):
                    validation.run(step, on_progress=stop_if_signalled)

            saved = folder.model if config.full_fine_tuning else folder.adapter
            ranks.on_first(folder.sync)  # no result without the metrics that led to it
            saver.save(saved, validation.latest)
            ranks.on_first(folder.unfinished.unlink)
        history = ranks.on_first(folder.history)
        validation_history = ranks.on_first(folder.validation_history)

    engine.close()
    return TrainResult(folder.path, saved, tuple(history), tuple(validation_history))


def train_steps(
    engine: Engine,
    encoder: SequenceEncoder,
    examples: Sequence[Example],
    config: TrainConfig,
    reference: Reference | None = None,
    first_step: int = 1,
    show_progress: bool = False,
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
        engine.sharing,
        engine.plan.micro_batch_tokens,
        ranks.rank,
        ranks.count,
        engine.plan.ranks_in_lockstep,
        cached_images,
        reference.sums if reference else None,
        places_features=engine.spec.places_features,
    )
    return _steps(engine, loader, steps, config)


def _steps(engine: Engine, loader: Loader, steps: range, config: TrainConfig) -> Generator[Metrics, None, None]:
    """Yields each step's metrics. A step that runs out of memory is taken again, with a smaller plan."""
    trace = None
    if config.profile and steps:
        trace = config.output / "profile" / f"rank-{engine.ranks.rank}.json.gz"
    with profiling(trace, len(steps)) as profile_step:
        while steps:
            failed = yield from _steps_until_out_of_memory(engine, loader, steps, config, profile_step)
            if failed is None:
                return
            _shrink_plan(engine, failed, config)
            loader = replace(loader, micro_batch_tokens=engine.plan.micro_batch_tokens)
            steps = range(failed.step, steps.stop)


def _steps_until_out_of_memory(
    engine: Engine, loader: Loader, steps: range, config: TrainConfig, profile_step: Callable[[], object]
) -> Generator[Metrics, None, StepInputs | None]:
    """Yields each step's metrics. Returns the inputs of a step that ran out of memory, or None after the last."""
    ranks = engine.ranks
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
                return inputs
            seconds = time.perf_counter() - started
            profile_step()
            metrics["examples_per_second"] = config.batch_size / seconds
            metrics["tokens_per_second"] = n_tokens / seconds
            yield metrics
            started = time.perf_counter()
    return None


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


def _prepare_folder(folder: RunFolder, config: TrainConfig, step: int, identity: Fingerprint) -> None:
    """Leaves the folder as it was at that step's checkpoint or, at step 0, empty of any earlier run."""
    checkpoints = Checkpoints(folder.checkpoints)
    with files.writing(folder.path):
        if step:
            checkpoints.set_aside_after(step)
            folder.rewind(config, step, checkpoints.folder(step))
        else:
            folder.start(config)
        folder.write_unfinished(identity)


def _stop_on(signal: int, checkpointer: Checkpointer) -> None:
    if signal:
        raise Stopped(f"stopped, and saved {checkpointer.newest}; the same command resumes", signal)


@contextmanager
def _naming_newest_checkpoint(checkpointer: Checkpointer) -> Iterator[None]:
    """Adds to a UserError what the run can resume from."""
    try:
        yield
    except UserError as error:
        if checkpointer.newest:
            raise UserError(f"{error}\nThe checkpoint {checkpointer.newest} is intact.") from None
        raise UserError(f"{error}\nThere is no checkpoint yet.") from None


@contextmanager
def _progress_bar(done: int, total: int, is_shown: bool) -> Iterator[tqdm]:
    with ExitStack() as stack:
        if is_shown:
            stack.enter_context(logging_redirect_tqdm([logging.getLogger("raft_fast")]))
        yield stack.enter_context(tqdm(desc="training", total=total, initial=done, unit="step", disable=not is_shown))
