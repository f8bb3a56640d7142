"""A simulation: the time that one rank of 1, 8 or 64 spends preparing a step, with its images cached."""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.measuring import machine
from benchmarks.step_workloads import SHAPES, save_family, workload
from raft_fast.batch.loader import Loader
from raft_fast.batch.task import Task
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.batch.tree import Packer
from raft_fast.engine.memory.plan import MOST_TOKENS
from raft_fast.families import load_family
from raft_fast.families.base import VisionFamily

_CASES = (1, 32), (8, 32), (8, 256), (64, 256), (64, 2048)  # ranks, and examples in a step


def milliseconds(loader: Loader, step: int) -> float:
    """Returns the first rank's own work for that step. The others' measurements are made beforehand."""
    n_ranks = loader.n_ranks
    measured = [replace(loader, rank=rank).measure(step) for rank in range(n_ranks)] if n_ranks > 1 else []
    started = time.process_time()
    if measured:
        loader.measure(step)
    loader.load(step, measured)
    return 1e3 * (time.process_time() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a vision-language model, for its processor; by default one of whole words")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    print(machine()["hardware"])
    print(
        "| Ranks | Examples a step | A rank's share | Its ms, median | Against one rank with 32 |\n"
        + "| --- " * 5
        + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        family = save_family("tiny", Path(folder))
        work = workload(family, None, SHAPES["cub"], max(size for _, size in _CASES), Path(folder))
        encoder = SequenceEncoder(load_family(options.model, 1280) if options.model else family, Task.of(work.config))
        cached, times = {image for example in work.examples for image in example.images}, []
        for n_ranks, size in _CASES:
            config = work.config.model_copy(update={"batch_size": size})
            packer = Packer("all", encoder.family if isinstance(encoder.family, VisionFamily) else None)
            loader = Loader(encoder, work.examples, config, packer, MOST_TOKENS["cuda"], 0, n_ranks, False, cached)
            times.append(statistics.median(milliseconds(loader, step + 1) for step in range(options.steps)))
            print(
                f"| {n_ranks} | {size} | {size // n_ranks} | {times[-1]:.0f} | {times[-1] / times[0]:.2f} |", flush=True
            )


if __name__ == "__main__":
    main()
