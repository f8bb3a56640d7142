"""Which examples and which traces a step trains on. A function of the settings and the step alone."""

import functools
import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from raft_fast.batch.example import Example
from raft_fast.batch.images import ImageFile
from raft_fast.config import ObjectiveConfig
from raft_fast.objectives import OBJECTIVES


@dataclass(frozen=True)
class Draw:
    """An example with one right trace and some wrong ones (Eq. 5), as far as it has them."""

    example: Example
    positive: str | None
    negatives: tuple[str, ...]


def draw_traces(example: Example, seed: int, epoch: int = 0, n_negatives: int = 1) -> Draw:
    """Draws the example's traces for one epoch, uniformly and without replacement."""
    rng = random.Random(f"{seed} {epoch} {example.id}")
    positive = rng.choice(example.positives) if example.positives else None
    negatives = rng.sample(example.negatives, min(n_negatives, len(example.negatives)))
    return Draw(example, positive, tuple(negatives))


def with_swapped_pairs(examples: Sequence[Example], share: float, seed: int) -> list[Example]:
    """Exchanges the right and the wrong traces in a share of the rows (A.5)."""
    rng = random.Random(f"{seed} swap")
    rows = list(examples)
    for index in rng.sample(range(len(rows)), round(share * len(rows))):
        row = rows[index]
        rows[index] = replace(row, positives=row.negatives, negatives=row.positives)
    return rows


@functools.lru_cache(maxsize=2)
def _epoch_order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} {epoch}").sample(range(count), count)


def global_batch(examples: Sequence[Example], step: int, config: ObjectiveConfig) -> list[Draw]:
    """Returns the batch of `step`, counted from 1. Shuffled epochs follow one another, so every batch is full."""
    draws = []
    for position in range((step - 1) * config.batch_size, step * config.batch_size):
        epoch, index = divmod(position, len(examples))
        order = _epoch_order(len(examples), config.seed, epoch)
        pair_epoch = epoch if config.pairs == "resample" else 0
        draws.append(draw_traces(examples[order[index]], config.seed, pair_epoch, config.negatives))
    return draws


def replies_of(draw: Draw, config: ObjectiveConfig) -> list[str | None]:
    """Returns y, z+ and each z-, with None for those that the objective leaves out or the example lacks."""
    objective = OBJECTIVES[config.objective]
    replies: list[str | None] = [None] * (2 + config.negatives)
    if objective.imitates == "answer":
        replies[0] = draw.example.answer
    if objective.imitates == "positive":
        replies[1] = draw.positive
    if objective.prefers and draw.example.has_pair:
        if config.without != "positive":
            replies[1] = draw.positive
        if config.without != "negative":
            replies[2 : 2 + len(draw.negatives)] = draw.negatives
    return replies


def repeated_images(examples: Sequence[Example], config: ObjectiveConfig) -> list[ImageFile]:
    """Returns the images that the first two epochs show more than once, the most used first."""
    n_steps = min(config.steps, math.ceil(2 * len(examples) / config.batch_size))
    uses: Counter[ImageFile] = Counter()
    for step in range(1, n_steps + 1):
        for draw in global_batch(examples, step, config):
            uses.update(draw.example.images)
    return [image for image, count in uses.most_common() if count > 1]
