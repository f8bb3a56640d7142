"""Times ranking against the same adapter's free replies: `python -m benchmarks.ranking ADAPTER FILE`."""

import random
import re
import statistics
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import tyro

from benchmarks.measuring import machine
from raft_fast.commands.predict import PredictConfig, read_questions
from raft_fast.commands.settings import resolve
from raft_fast.engine.ranks import join_ranks
from raft_fast.engine.start import start
from raft_fast.evaluation.predictions import Predictor


def _with_made_up_names(classes: tuple[str, ...], count: int) -> tuple[str, ...]:
    """Adds names that begin as one class does and end as another, so that they crowd the real ones in the trie."""
    generator = random.Random(0)
    words = [re.split("[_ ]", name) for name in classes]
    names = dict.fromkeys(classes)
    for _ in range(100 * count):
        first, second = generator.sample(words, 2)
        parts = first[: generator.randint(1, len(first))] + second[generator.randrange(len(second)) :]
        if len(names) < count:
            names["_".join(parts)] = None
    return tuple(names)


def main(adapter: Path, data: Path, /, rows: int = 128, many: int = 5000, rounds: int = 3) -> None:
    """Prints each way's time against the free replies'. They take turns, and each round has other rows.

    Args:
        adapter: One that was trained on classes.
        data: Rows for `raft-fast predict`.
        rows: In each round.
        many: The classes of the second ranking: the adapter's, and made-up ones.
        rounds: The median and the range are over these.
    """
    config = resolve(PredictConfig, {"adapter": adapter, "data": data, "output": Path("runs/benchmarks/none.jsonl")})
    inputs = read_questions(config)
    drawn = random.Random(0).sample(inputs.held_out, rows * rounds)
    classes = inputs.encoder.task.classes
    more = _with_made_up_names(classes, many)
    ways = {
        "free": (None, drawn),
        f"{len(classes):,} classes": ("names", drawn),
        f"{len(more):,} classes": ("names", [replace(row, classes=more) for row in drawn]),
    }
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    with join_ranks() as ranks, closing(start(config, inputs.encoder, drawn, ranks)) as engine:
        predictors = {}
        for name, (form, own_rows) in ways.items():
            predictors[name] = Predictor(engine, inputs.encoder, own_rows, config, False, form, likelihoods=False)
            list(predictors[name].ask(own_rows[:2]))  # builds the trie, and warms the kernels up
        for first in range(0, len(drawn), rows):
            for name, (_, own_rows) in ways.items():
                started = time.perf_counter()
                list(predictors[name].ask(own_rows[first : first + rows]))
                seconds[name].append(time.perf_counter() - started)

    print(machine()["hardware"])
    for name, own in seconds.items():
        ratios = [mine / free for mine, free in zip(own, seconds["free"], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name}: {statistics.median(ratios):.2f} times ({spread}); {len(drawn) / sum(own):.1f} rows a second")


if __name__ == "__main__":
    tyro.cli(main, prog="python -m benchmarks.ranking")
