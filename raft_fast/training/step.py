"""One optimizer step: each micro-batch forward and backward, and then the update."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from raft_fast.batch.loader import StepInputs
from raft_fast.config import ObjectiveConfig, OptimizerConfig
from raft_fast.engine.engine import Engine
from raft_fast.errors import UserError
from raft_fast.objectives import Scores, batch_loss
from raft_fast.training import reasoning_share
from raft_fast.training.reasoning_share import ShareMeter
from raft_kernels.sequences_torch import sequence_sums

Metrics = dict[str, float | None]


class _Totals(NamedTuple):
    """Sums over all micro-batches and ranks: the five of `batch_loss`, and the packed tokens."""

    loss: float
    sft_loss: float
    reasoning_loss: float
    pairs_ranked_rightly: float
    pairs: float
    tokens: float


def learning_rate(step: int, steps: int, config: OptimizerConfig) -> float:
    """Linear warm-up, then cosine decay. Steps count from 1, and none has a rate of 0."""
    warmup = math.ceil(config.warmup_ratio * steps)
    if step <= warmup:
        return config.peak_lr * step / warmup
    return config.peak_lr * (1 + math.cos(math.pi * (step - 1 - warmup) / (steps - warmup))) / 2


def take_step(engine: Engine, inputs: StepInputs, config: ObjectiveConfig, lr: float) -> tuple[Metrics, float]:
    """Returns the step's metrics, and its tokens on all ranks. In float16 it is repeated until nothing overflows."""
    loss_scale = engine.loss_scale
    while True:
        # The meter is a diagnostic for every few steps. It changes no gradient.
        with reasoning_share.measuring(engine, config, inputs.step, inputs.n_imitated_tokens) as meter:
            totals, logprobs = _forward_and_backward(engine, inputs, config, meter)
        if not all(map(math.isfinite, totals)):
            raise _not_finite_error(engine, inputs, logprobs)
        grad_norm = engine.step(lr)
        if grad_norm is not None:
            break
        # The gradient overflowed, and was not applied. Only a lower loss scale can help.
        if not loss_scale.halve():
            raise _not_finite_error(engine, inputs, logprobs)

    # RDA, reasoning discrimination accuracy, is the share of pairs whose z+ has the higher mean log-probability.
    metrics: Metrics = {
        "step": inputs.step,
        "loss": totals.loss,
        "sft_loss": totals.sft_loss,
        "reasoning_loss": totals.reasoning_loss,
        "rda": totals.pairs_ranked_rightly / totals.pairs if totals.pairs else None,
        "lr": lr,
        "grad_norm": grad_norm,
    }
    if meter:
        share = meter.share()
        if share is not None:
            metrics["reasoning_share"] = share
    if loss_scale.is_on:
        metrics["loss_scale"] = loss_scale.value
    loss_scale.after_step(inputs.step)
    return metrics, totals.tokens


def _forward_and_backward(
    engine: Engine, inputs: StepInputs, config: ObjectiveConfig, meter: ShareMeter | None
) -> tuple[_Totals, list[Tensor]]:
    """Accumulates the gradient. Returns the totals, and the token log-probabilities of this rank's micro-batches.

    Unless images must be encoded, nothing waits for the GPU until the totals are read, at the end.
    """
    ranks = engine.ranks
    # Dropout depends on the step alone, so a resumed run draws the same masks.
    torch.manual_seed(random.Random(f"{config.seed} {inputs.step} {ranks.rank}").getrandbits(63))
    loss_sums = torch.zeros(len(_Totals._fields) - 1, device=ranks.device)
    n_tokens = 0
    all_logprobs = []
    for batch in inputs.micro_batches:
        packed = batch.packed.to(ranks.device)
        reference_sums = batch.reference_sums.to(ranks.device, non_blocking=True)
        logprobs = engine.forward(packed, is_last=batch is inputs.micro_batches[-1])
        scores = Scores(logprobs, packed.cu_seqlens, reference_sums, engine.model.kernels.loss)
        loss, sums = batch_loss(scores, config, inputs.n_imitated_tokens)
        if meter:
            meter.add_in_backward(scores)
        engine.backward(loss)
        loss_sums += sums
        if batch.sources:  # an idle micro-batch has no examples
            n_tokens += len(packed.tokens)
        all_logprobs.append(logprobs.detach())
    totals = torch.cat([loss_sums, loss_sums.new_full((1,), n_tokens)])
    return _Totals(*ranks.sum(totals).tolist()), all_logprobs


def _not_finite_error(engine: Engine, inputs: StepInputs, all_logprobs: Sequence[Tensor]) -> UserError:
    """Names the rows whose log-probability is not finite, or else all the rows of the step."""
    own_rows: list[tuple[str, bool]] = []
    for batch, logprobs in zip(inputs.micro_batches, all_logprobs, strict=True):
        if batch.sources:
            sums = sequence_sums(logprobs.cpu(), batch.packed.cu_seqlens).view(len(batch.sources), -1)
            own_rows += zip(batch.sources, sums.isfinite().all(1).tolist(), strict=True)
    every_source = set()
    not_finite = set()
    for rows in engine.ranks.gather(own_rows):
        for source, is_finite in rows:
            every_source.add(source)
            if not is_finite:
                not_finite.add(source)
    advice = "try a lower --lr"
    if engine.loss_scale.is_on:
        advice += ", or --precision float32, since some models overflow in float16"
    return UserError(
        f"step {inputs.step}: the loss or its gradient is not finite, and was not applied; {advice}. "
        f"Rows: {', '.join(sorted(not_finite or every_source))}"
    )
