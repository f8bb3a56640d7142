"""Times each part's candidates in `FAST_PATHS`, and says where the table's first is not the fastest.

A time is of the whole model's forward and backward pass on one micro-batch of the CUB shape, without the vision
encoder. The other parts run their first candidates.
"""

import argparse
import statistics
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.measuring import DEVICE, machine, seconds
from benchmarks.step_workloads import SHAPES, SIZES, Workload, save_family, workload
from raft_fast.batch.tree import PackedBatch, pack
from raft_fast.errors import error_line
from raft_fast.model.fast_path import FAST_PATHS, Kernels
from raft_fast.model.load import adapt, cudnn_switches, random_model, resolve_precision
from raft_fast.model.packed import PackedModel
from raft_fast.store.files import write_whole

_NOISE = 0.01  # a candidate must beat the first by more than this


def _available(part: str, work: Workload) -> list[str]:
    paths = FAST_PATHS[part]
    return [name for name in paths if not paths[name].why_unavailable(work.family, work.stock.dtype, DEVICE, False)]


def _time_pass(adapted: Any, work: Workload, kernels: Kernels, batch: PackedBatch) -> float:
    model = PackedModel(adapted, work.family, kernels).train()
    model.image_features = None  # a placeholder then costs what an image's token does
    with model.patches:
        model(batch).sum().backward()  # compiles, tunes and fills the allocator's cache
        return seconds(lambda: model(batch).sum().backward())


def table_rows(part: str, times: dict[str, list[float]], failures: dict[str, str]) -> list[str]:
    """Returns a row for each candidate. `times` are in the table's order."""
    medians = {name: statistics.median(each) for name, each in times.items() if name not in failures}
    first = next(iter(medians.values()), 0.0)
    rows = []
    for name, median in medians.items():
        note = "**faster than the table's first**" if median < (1 - _NOISE) * first else ""
        rows.append(f"| {part} | {name} | {1e3 * median:.1f} | {median / first:.3f} | {note} |")
    for name, failure in failures.items():
        rows.append(f"| {part} | {name} | | | {failure} |")
    return rows


def time_part(part: str, adapted: Any, work: Workload, rounds: int) -> list[str]:
    """The candidates take turns, since a machine's speed drifts."""
    firsts = Kernels(**{each: _available(each, work)[0] for each in FAST_PATHS})
    batch = pack([sequence for group in work.groups for sequence in group], "all").to(DEVICE)
    times = defaultdict(list)
    failures: dict[str, str] = {}
    for name in rounds * _available(part, work):
        if name in failures:
            continue
        try:
            times[name].append(_time_pass(adapted, work, replace(firsts, **{part: name}), batch))
        except Exception as error:  # a kernel can fail to compile or to launch in any way
            failures[name] = error_line(error)
    return table_rows(part, times, failures)


def main() -> None:
    on_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="7b" if on_gpu else "small")
    parser.add_argument("--examples", type=int, default=4 if on_gpu else 1, help="in the micro-batch")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--parts", nargs="+", choices=FAST_PATHS, default=list(FAST_PATHS))
    parser.add_argument("--results", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    lines = [f"{machine()}, size {options.size}, {options.examples} examples", ""]
    lines += ["| Part | Candidate | Median ms | Against the first | Note |", "| --- " * 5 + "|"]
    with tempfile.TemporaryDirectory() as folder, cudnn_switches():
        family = save_family(options.size, Path(folder))
        torch.manual_seed(0)
        stock = random_model(family, family.config, resolve_precision("auto", DEVICE), DEVICE)
        work = workload(family, stock, SHAPES["cub"], options.examples, Path(folder))
        adapted = adapt(work.model(), None, work.config)
        for part in options.parts:
            lines += time_part(part, adapted, work, options.rounds)
            write_whole(options.results / "candidates.md", "\n".join([*lines, ""]).encode())
    print("\n".join(lines))


if __name__ == "__main__":
    main()
