"""The training loop."""

import math
import time
from collections.abc import Iterator, Sequence

import torch

from raft_fast.config import TrainConfig
from raft_fast.data.example import Example
from raft_fast.data.sampling import global_batch
from raft_fast.errors import UserError
from raft_fast.objectives import RaftObjective, raft_sequences
from raft_fast.packing.sequences import SequenceEncoder
from raft_fast.packing.tree import micro_batches
from raft_fast.training.engine import Engine


def learning_rate(step: int, config: TrainConfig) -> float:
    """Linear warm-up, then cosine decay. Steps count from 1, and none has a rate of 0."""
    warmup = math.ceil(config.warmup_ratio * config.steps)
    if step <= warmup:
        return config.lr * step / warmup
    return config.lr * (1 + math.cos(math.pi * (step - 1 - warmup) / (config.steps - warmup))) / 2


def train_steps(
    engine: Engine, encoder: SequenceEncoder, examples: Sequence[Example], config: TrainConfig
) -> Iterator[dict[str, float | None]]:
    """Takes one optimizer step at a time, and yields its metrics."""
    ranks = engine.ranks
    torch.manual_seed(config.seed + 1 + ranks.rank)  # for dropout
    for step in range(1, config.steps + 1):
        started = time.perf_counter()
        draws = global_batch(examples, step, config.batch_size, config.seed, config.pairs == "resample")
        groups = [raft_sequences(encoder, draw) for draw in ranks.share(draws)]
        batches = micro_batches(groups, config.micro_batch_tokens, config.sharing)
        n_answer_tokens, n_tokens = ranks.sum(
            [sum(len(answer.reply) for answer, *_ in groups), sum(len(batch.tokens) for batch in batches)]
        ).tolist()
        objective = RaftObjective(config, n_answer_tokens)

        engine.model.train()
        figures = []
        for batch, logprobs in engine.forward_each(batches):
            loss, batch_figures = objective(logprobs, batch.cu_seqlens)
            engine.backward(loss)
            figures.append(batch_figures)
        totals = ranks.sum(torch.stack(figures).sum(0))

        lr = learning_rate(step, config)
        grad_norm = engine.step(lr) if totals.isfinite().all() else None
        if grad_norm is None:
            sources = ", ".join(sorted({draw.example.source for draw in draws}))
            raise UserError(f"step {step}: the loss or its gradient is not finite; try a lower --lr. Rows: {sources}")

        seconds = time.perf_counter() - started
        yield {
            "step": step,
            **objective.metrics(totals),
            "lr": lr,
            "grad_norm": grad_norm,
            "examples_per_second": config.batch_size / seconds,
            "tokens_per_second": n_tokens / seconds,
        }
