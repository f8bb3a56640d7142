"""Which examples and which traces a step trains on. A function of the seed and the step alone."""

import functools
import random
from collections.abc import Sequence
from dataclasses import dataclass

from raft_fast.data.example import Example


@dataclass(frozen=True)
class Draw:
    """An example with one right and one wrong trace (Eq. 5), or with neither."""

    example: Example
    positive: str | None = None
    negative: str | None = None


def draw_pair(example: Example, seed: int, epoch: int) -> Draw:
    if not example.has_pair:
        return Draw(example)
    rng = random.Random(f"{seed} {epoch} {example.id}")
    return Draw(example, rng.choice(example.positives), rng.choice(example.negatives))


@functools.lru_cache(maxsize=2)
def _epoch_order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} {epoch}").sample(range(count), count)


def global_batch(examples: Sequence[Example], step: int, size: int, seed: int, resample: bool) -> list[Draw]:
    """The batch of `step`, counted from 1. Shuffled epochs follow one another, so every batch is full."""
    draws = []
    for position in range((step - 1) * size, step * size):
        epoch, index = divmod(position, len(examples))
        example = examples[_epoch_order(len(examples), seed, epoch)[index]]
        draws.append(draw_pair(example, seed, epoch if resample else 0))
    return draws
