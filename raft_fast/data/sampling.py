"""Which examples and which traces a step trains on. A function of the settings and the step alone."""

import functools
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from raft_fast.config import TrainConfig
from raft_fast.data.example import Example


@dataclass(frozen=True)
class Draw:
    """An example with one right trace and some wrong ones (Eq. 5), as far as it has them."""

    example: Example
    positive: str | None
    negatives: tuple[str, ...]


def draw_traces(example: Example, seed: int, epoch: int = 0, n_negatives: int = 1) -> Draw:
    rng = random.Random(f"{seed} {epoch} {example.id}")
    positive = rng.choice(example.positives) if example.positives else None
    return Draw(example, positive, tuple(rng.sample(example.negatives, min(n_negatives, len(example.negatives)))))


def with_swapped_pairs(examples: Sequence[Example], share: float, seed: int) -> list[Example]:
    """Exchanges the right and the wrong traces in a share of the rows (A.5)."""
    swapped = set(random.Random(f"{seed} swap").sample(range(len(examples)), round(share * len(examples))))
    return [
        replace(row, positives=row.negatives, negatives=row.positives) if index in swapped else row
        for index, row in enumerate(examples)
    ]


@functools.lru_cache(maxsize=2)
def _epoch_order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} {epoch}").sample(range(count), count)


def global_batch(examples: Sequence[Example], step: int, config: TrainConfig) -> list[Draw]:
    """The batch of `step`, counted from 1. Shuffled epochs follow one another, so every batch is full."""
    draws = []
    for position in range((step - 1) * config.batch_size, step * config.batch_size):
        epoch, index = divmod(position, len(examples))
        example = examples[_epoch_order(len(examples), config.seed, epoch)[index]]
        draws.append(draw_traces(example, config.seed, epoch if config.pairs == "resample" else 0, config.negatives))
    return draws
