"""A simulation: how long ranks would idle on a file's real lengths, if time followed Qwen2.5-VL-7B's FLOPs."""

import argparse
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np

from benchmarks.step_workloads import SIZES
from raft_fast.batch.balance import assign_to_ranks, size_of
from raft_fast.batch.sampling import global_batch
from raft_fast.batch.task import Task
from raft_fast.batch.tokenize import SequenceEncoder, TokenSequence
from raft_fast.batch.tree import pack
from raft_fast.config import TrainConfig
from raft_fast.data.reading import read_examples
from raft_fast.engine.memory.plan import MOST_TOKENS
from raft_fast.families import load_family

_CASES = (8, 32), (8, 256), (64, 256), (64, 512)  # ranks, and examples in a step


def flops(sequences: Sequence[TokenSequence]) -> float:
    """Forward and backward: the linear layers, attention and the head."""
    if not sequences:
        return 0
    vocabulary, hidden, mlp, layers, heads, kv_heads, *_ = SIZES["7b"]
    batch = pack(sequences, "all")
    pairs = sum(
        queries * (keys - queries / 2) for queries, keys in zip(batch.query_lengths, batch.key_lengths, strict=True)
    )
    layer = 4 * hidden * (2 * hidden * (1 + kv_heads / heads) + 3 * mlp)
    return layers * (layer * len(batch.tokens) + 14 * hidden * pairs) + 4 * vocabulary * hidden * len(batch.targets)


def _busy_and_spent(
    groups: list[list[TokenSequence]], assigned: Sequence[list[list[int]]], in_lockstep: bool
) -> np.ndarray:
    costs = [[flops([each for member in part for each in groups[member]]) for part in parts] for parts in assigned]
    slowest = sum(map(max, zip_longest(*costs, fillvalue=0))) if in_lockstep else max(map(sum, costs))
    return np.array([sum(map(sum, costs)), slowest * len(assigned)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="rows with traces")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    defaults = TrainConfig()
    encoder = SequenceEncoder(load_family(options.model, defaults.max_image_tokens), Task.of(defaults))
    examples = [example for example in read_examples(options.data) if example.has_pair]

    print("| Ranks | Examples a step | Idle, round robin | Idle, whole weights | Idle, sharded weights | Bound |")
    print("| --- " * 6 + "|")
    for n_ranks, batch_size in _CASES:
        totals = np.zeros((4, 2))
        for step in range(1, options.steps + 1):
            groups = list(map(encoder.drawn, global_batch(examples, step, TrainConfig(batch_size=batch_size))))
            sizes = [size_of(group, "all") for group in groups]
            totals[0] += _busy_and_spent(
                groups, [[list(range(rank, batch_size, n_ranks))] for rank in range(n_ranks)], False
            )
            for row, in_lockstep in ((1, False), (2, True)):
                totals[row] += _busy_and_spent(
                    groups, assign_to_ranks(sizes, n_ranks, MOST_TOKENS["cuda"], in_lockstep), in_lockstep
                )
            busy = flops([sequence for group in groups for sequence in group])
            totals[3] += (
                busy,
                max(busy, n_ranks * max(map(flops, groups))),
            )  # a step lasts as long as its longest example
        print(f"| {n_ranks} | {batch_size} | " + " | ".join(f"{1 - busy / spent:.1%}" for busy, spent in totals) + " |")


if __name__ == "__main__":
    main()
