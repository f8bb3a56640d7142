"""The training loop: a step, the steps of a run, and all that surrounds them."""

import logging
import math
import random
import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from functools import partial

import torch
from torch import Tensor
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from raft_fast.batch.example import Example
from raft_fast.batch.loader import Loader, StepInputs
from raft_fast.batch.sampling import repeated_images
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.config import ObjectiveConfig, OptimizerConfig, TrainConfig
from raft_fast.engine.engine import Engine
from raft_fast.engine.launcher import deferred_signals
from raft_fast.engine.memory.plan import explaining_out_of_memory
from raft_fast.engine.ranks import Ranks
from raft_fast.engine.resident import ResidentModel
from raft_fast.engine.start import start
from raft_fast.errors import Stopped, UserError
from raft_fast.evaluation.predictions import Predictor
from raft_fast.inputs import Inputs
from raft_fast.objectives import OBJECTIVES, Scores, batch_loss
from raft_fast.recipes import answers_with_reasoning, portable_settings
from raft_fast.training import reasoning_share
from raft_fast.training.checkpoint import Checkpointer, where_to_resume
from raft_fast.training.monitoring import Validation, dashboards, profiling
from raft_fast.training.reasoning_share import ShareMeter
from raft_fast.training.reference import Reference
from raft_fast.training.result import TrainResult
from raft_fast.training.run_folder import RunFolder, run_identity
from raft_kernels.sequences_torch import sequence_sums

logger = logging.getLogger(__name__)

Metrics = dict[str, float | None]


def learning_rate(step: int, steps: int, config: OptimizerConfig) -> float:
    """Linear warm-up, then cosine decay. Steps count from 1, and none has a rate of 0."""
    warmup = math.ceil(config.warmup_ratio * steps)
    if step <= warmup:
        return config.lr * step / warmup
    return config.lr * (1 + math.cos(math.pi * (step - 1 - warmup) / (steps - warmup))) / 2


def _passes(
    engine: Engine, inputs: StepInputs, config: ObjectiveConfig, meter: ShareMeter | None
) -> tuple[list[float], list[Tensor]]:
    """Runs the micro-batches forward and backward. Nothing waits for the device until their sums are added up.

    Returns `batch_loss`'s sums and the tokens, over all ranks; and this rank's log-probabilities.
    """
    ranks, logprobs = engine.ranks, []
    torch.manual_seed(random.Random(f"{config.seed} {inputs.step} {ranks.rank}").getrandbits(63))  # for dropout
    sums = torch.zeros(6, device=ranks.device)
    sums[5] += sum(len(batch.packed.tokens) for batch in inputs.micro_batches if batch.sources)
    for batch in inputs.micro_batches:
        packed, reference = batch.packed.to(ranks.device), batch.reference_sums.to(ranks.device, non_blocking=True)
        values = engine.forward(packed, is_last=batch is inputs.micro_batches[-1])
        scores = Scores(values, packed.cu_seqlens, reference, engine.model.kernels.loss)
        loss, batch_sums = batch_loss(scores, config, inputs.n_imitated_tokens)
        if meter:
            meter.add_in_backward(scores)
        engine.backward(loss)
        sums[:5] += batch_sums
        logprobs.append(values.detach())
    return ranks.sum(sums).tolist(), logprobs


def take_step(engine: Engine, inputs: StepInputs, config: ObjectiveConfig, lr: float) -> tuple[Metrics, float]:
    """Returns the step's metrics, and its tokens on all ranks. In float16 it is repeated until nothing overflows."""
    scale, grad_norm = engine.loss_scale, None
    while grad_norm is None:
        with reasoning_share.measuring(engine, config, inputs.step, inputs.n_imitated_tokens) as meter:
            totals, logprobs = _passes(engine, inputs, config, meter)
        if not all(map(math.isfinite, totals)) or ((grad_norm := engine.step(lr)) is None and not scale.halve()):
            raise _not_finite(engine, inputs, logprobs)
    total, sft, reasoning, preferred, pairs, n_tokens = totals
    metrics: Metrics = {"step": inputs.step, "loss": total, "sft_loss": sft, "reasoning_loss": reasoning}
    metrics |= {"rda": preferred / pairs if pairs else None, "lr": lr, "grad_norm": grad_norm}
    if meter and (share := meter.share()) is not None:
        metrics["reasoning_share"] = share
    if scale.is_on:
        metrics["loss_scale"] = scale.value
    scale.after_step(inputs.step)
    return metrics, n_tokens


def _not_finite(engine: Engine, inputs: StepInputs, logprobs: Sequence[Tensor]) -> UserError:
    """Names the rows with such a log-probability; if there is none, the fault is the whole step's."""
    verdicts: list[tuple[str, bool]] = []
    for batch, values in zip(inputs.micro_batches, logprobs, strict=True):
        if batch.sources:
            sums = sequence_sums(values.cpu(), batch.packed.cu_seqlens).view(len(batch.sources), -1)
            verdicts += zip(batch.sources, sums.isfinite().all(1).tolist(), strict=True)
    verdicts = [verdict for share in engine.ranks.gather(verdicts) for verdict in share]
    sources = {source for source, is_finite in verdicts if not is_finite} or {source for source, _ in verdicts}
    wider = ", or --precision float32, since some models overflow in float16" if engine.loss_scale.is_on else ""
    return UserError(
        f"step {inputs.step}: the loss or its gradient is not finite, and was not applied; try a lower --lr{wider}. "
        f"Rows: {', '.join(sorted(sources))}"
    )


def train_steps(
    engine: Engine,
    encoder: SequenceEncoder,
    examples: Sequence[Example],
    config: TrainConfig,
    reference: Reference | None = None,
    first_step: int = 1,
    show_progress: bool = False,
) -> Generator[Metrics, None, None]:
    """Encodes the images at once, and returns the steps: each yields its metrics. Close them to end their workers."""
    ranks, plan, steps = engine.ranks, engine.plan, range(first_step, config.steps + 1)
    images = repeated_images(examples, config) if steps and engine.model.images else ()
    with explaining_out_of_memory(engine.plan.advice):
        cached = engine.cache_images(images, ranks.workers(config.workers), show_progress)
    placement = plan.micro_batch_tokens, ranks.rank, ranks.count, plan.ranks_in_lockstep
    sums = reference.sums if reference else None
    loader = Loader(encoder, examples, config, engine.sharing, *placement, cached, sums)
    return _steps(engine, loader, steps, config)


def _steps(engine: Engine, loader: Loader, steps: range, config: TrainConfig) -> Generator[Metrics, None, None]:
    if not steps:
        return
    ranks = engine.ranks
    trace = config.output / "profile" / f"rank-{ranks.rank}.json.gz" if config.profile else None
    with explaining_out_of_memory(engine.plan.advice):
        stream = loader.stream(steps, ranks.gather, ranks.workers(config.workers), ranks.device)
        with closing(stream), profiling(trace, len(steps)) as profile_step:
            started = time.perf_counter()
            for inputs in stream:
                if not engine.model.training:  # which walks every module
                    engine.model.train()
                metrics, n_tokens = take_step(engine, inputs, config, learning_rate(inputs.step, config.steps, config))
                seconds = time.perf_counter() - started
                profile_step()
                rates = {"examples_per_second": config.batch_size / seconds, "tokens_per_second": n_tokens / seconds}
                yield metrics | rates
                started = time.perf_counter()


def train(
    config: TrainConfig,
    inputs: Inputs,
    ranks: Ranks,
    show_progress: bool = False,
    resident: ResidentModel | None = None,
) -> TrainResult:
    """One run from start to finish: claim the folder, load, resume, train, validate, save."""
    if config.dry_run:
        raise UserError("--dry-run is for `raft-fast train` alone")
    config = config.in_steps(len(inputs.training))
    folder, encoder = RunFolder(config.output), inputs.encoder
    with ExitStack() as stack:
        ranks.on_first(lambda: stack.enter_context(folder.locked()))
        ranks.on_first(lambda: folder.check_free(config))  # again, now that no other run can finish meanwhile
        identity = ranks.on_first(lambda: run_identity(config, inputs.training, inputs.held_out))
        done, kernels = ranks.on_first(lambda: where_to_resume(folder, identity, config.overwrite))

        engine = start(config, encoder, [*inputs.training, *inputs.held_out], ranks, kernels, resident)
        checkpointer = Checkpointer(engine, config, done)
        checkpointer.prepare_folder(identity)
        reference_scores = checkpointer.restore()

        def stop_if(signal: int) -> None:
            if signal:
                raise Stopped(f"stopped, and saved {checkpointer.newest}; the same command resumes", signal)

        names = config.log_to if ranks.rank == 0 else ()
        log = stack.enter_context(dashboards(names, config.output, portable_settings(config), done + 1))
        validation = reference = None
        if inputs.held_out:
            reasoning = answers_with_reasoning(config)
            predict = Predictor(engine, encoder, inputs.held_out, config, inputs.matcher, reasoning)
            validation = Validation(predict, config, config.steps, checkpointer, log)
            if validation.is_due(done):  # a checkpoint comes before its own step's validation
                validation.run(done)
        if OBJECTIVES[config.objective].needs_reference:
            reference = Reference(engine, encoder, inputs.training, config, reference_scores)

        steps = train_steps(engine, encoder, inputs.training, config, reference, done + 1, show_progress)
        stack.enter_context(closing(steps))
        if show_progress:
            stack.enter_context(logging_redirect_tqdm([logging.getLogger("raft_fast")]))
        progress = tqdm(desc="training", total=config.steps, initial=done, unit="step", disable=not show_progress)
        with progress, deferred_signals() as own_signal:
            try:
                for step, metrics in enumerate(steps, done + 1):
                    ranks.on_first(partial(folder.append_metrics, metrics))
                    # A validation can outlast the time that a signal leaves, so nothing waits unsaved behind one.
                    is_due = checkpointer.is_due(step) or (validation is not None and validation.is_due(step))
                    signal, is_due = ranks.max([own_signal(), int(is_due)]).tolist()
                    if signal or is_due:
                        checkpointer.save_checkpoint(step, reference.scores if reference else None)
                    # Only after saving: the same signal may have ended a dashboard's process, or a `tee`.
                    log("train", metrics)
                    stop_if(signal)
                    progress.set_postfix({name: metrics[name] for name in ("loss", "rda")}, refresh=False)
                    progress.update()
                    if validation and validation.is_due(step):
                        validation.run(step, lambda _: stop_if(int(ranks.max([own_signal()]))))
                result = checkpointer.finish()
            except UserError as error:
                newest = checkpointer.newest
                kept = f"The checkpoint {newest} is intact." if newest else "There is no checkpoint yet."
                raise UserError(f"{error}\n{kept}") from None
        history, validations = ranks.on_first(lambda: (folder.history(), folder.validation_history()))

    engine.close()
    logger.info("saved the %s in %s", result.name, result)
    if validation:
        validation.log_summary()
    if verdict := reasoning_share.verdict(history, config.objective_beta, config.max_grad_norm):
        logger.log(logging.WARNING if verdict.startswith("warning") else logging.INFO, "%s", verdict)
    return TrainResult(folder.path, result, tuple(history), tuple(validations))
