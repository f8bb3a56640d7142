"""Which examples and which traces a step trains on. A function of the settings and the step alone."""

import functools
import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from raft_fast.batch.example import Example
from raft_fast.config import ObjectiveConfig
from raft_fast.images import ImageFile
from raft_fast.objectives import OBJECTIVES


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


def global_batch(examples: Sequence[Example], step: int, config: ObjectiveConfig) -> list[Draw]:
    """The batch of `step`, counted from 1. Shuffled epochs follow one another, so every batch is full."""
    draws = []
    for position in range((step - 1) * config.batch_size, step * config.batch_size):
        epoch, index = divmod(position, len(examples))
        example = examples[_epoch_order(len(examples), config.seed, epoch)[index]]
        draws.append(draw_traces(example, config.seed, epoch if config.pairs == "resample" else 0, config.negatives))
    return draws


def replies_of(draw: Draw, config: ObjectiveConfig) -> list[str | None]:
    """Returns y, z+ and each z-, with None for those that the objective leaves out or the example lacks."""
    objective = OBJECTIVES[config.objective]
    compares = objective.prefers is not None and draw.example.has_pair
    with_positive = objective.imitates == "positive" or (compares and config.without != "positive")
    negatives = draw.negatives if compares and config.without != "negative" else ()
    return [
        draw.example.answer if objective.imitates == "answer" else None,
        draw.positive if with_positive else None,
        *negatives,
        *[None] * (config.negatives - len(negatives)),
    ]


def repeated_images(examples: Sequence[Example], config: ObjectiveConfig) -> list[ImageFile]:
    """Returns the images that the first two epochs show more than once, the most used first."""
    steps = range(1, min(config.steps, math.ceil(2 * len(examples) / config.batch_size)) + 1)
    draws = (draw for step in steps for draw in global_batch(examples, step, config))
    uses = Counter(image for draw in draws for image in draw.example.images)
    return [image for image, count in uses.most_common() if count > 1]
