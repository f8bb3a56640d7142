"""A whole optimizer step, ours and its rivals', on the reference shapes: `python -m benchmarks.step`."""

import argparse
import gc
import json
import logging
import math
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import step_rivals as rivals
from benchmarks.measuring import DEVICE, machine, peak_bytes, seconds
from benchmarks.step_ours import OurStep
from benchmarks.step_results import OURS, Entry, write_results
from benchmarks.step_rivals import Step
from benchmarks.step_workloads import SHAPES, SIZES, Workload, save_family, workload
from raft_fast.engine.ranks import Ranks, join_ranks
from raft_fast.model.load import random_model, resolve_precision

ON_GPU = DEVICE.type == "cuda"
DTYPE = resolve_precision("auto", DEVICE)
_ANSWERS, _TRACES, _ALL = slice(1), slice(1, 3), slice(3)
SHARED_ROWS = f"{OURS} without a family file"
_GPU_EXAMPLES = {"cub": 32, "large": 8, "text": 32}


class Contender(NamedTuple):
    name: str
    ways: list[tuple[str, Callable[[], Step]]]  # a note and a step each
    trains_on: slice = _ALL


def contenders(work: Workload, shape: str, ranks: Ranks, with_compile: bool) -> list[Contender]:
    def ours(name: str, **settings: Any) -> Contender:
        return Contender(name, [("", partial(OurStep, work, ranks, **settings))])

    def rival(name: str, batching: Any, trains_on: slice = _ALL, **options: Any) -> Contender:
        ways: list[tuple[str, Callable[[], Step]]] = []
        for fit in rivals.fits(work):
            if fit.attention == "eager" and batching in (rivals.flat, rivals.raft_trainer):  # they bring their own
                continue
            # Its backward pass would run outside the trainer here, where a recomputed layer is not on the fast path.
            if fit.checkpointing and batching is rivals.raft_trainer:
                continue
            make = partial(rivals.rival_step, partial(batching, **options), work, fit)
            ways.append((fit.describe(work.stock.dtype), make))
        return Contender(name, ways, trains_on)

    uncached: dict[str, Any] = {"image_cache_mb": 0}
    plain: dict[str, Any] = {"layer_kernels": "stock", "attention": "auto" if ON_GPU else "sdpa"}
    unfused = plain | {"with_pefts_lora": True, "micro_batch_tokens": 4096}  # they keep more than the plan expects
    chosen = [ours(OURS)]
    if shape != "text":
        chosen.append(ours(f"{OURS}, first epoch", **uncached))
    if shape == "cub" and (not ON_GPU or torch.cuda.get_device_capability() >= (8, 9)):
        chosen.append(ours(f"{OURS} --quantize fp8", quantize="fp8"))
    chosen += [
        rival("Padded RAFT", rivals.padded),
        rival("Padded RAFT with Liger", rivals.padded_with_liger),
        rival("Flat varlen RAFT", rivals.flat),
        rival("TRL's DPO", rivals.trl_dpo, _TRACES),
        rival("SFT", rivals.padded, _ANSWERS, kinds=_ANSWERS),
        rival("SFT with logits_to_keep", rivals.padded, _ANSWERS, kinds=_ANSWERS, trim_logits=True),
    ]
    if shape != "cub":
        return chosen
    chosen += [
        Contender(SHARED_ROWS, [("", partial(OurStep, work.without_family_file(), ranks))]),
        rival("RAFTTrainer", rivals.raft_trainer),
        rival("TRL's DPO, if its reference were free", rivals.trl_dpo, _TRACES, reference_is_free=True),
        ours("1. Flat, with the fused loss and each image once", sharing="none", **uncached, **unfused),
        ours("2. And the prefix tree", **uncached, **unfused),
        ours("3. And the image cache", **unfused),
    ]
    chosen.append(ours("4. And our LoRA layers", **plain))
    if ON_GPU:
        chosen.append(ours(f"{OURS} --layer-kernels liger", layer_kernels="liger"))
    if with_compile:
        chosen.append(ours(f"{OURS} --compile", compile=True))
    if find_spec("bitsandbytes"):
        chosen.append(ours(f"{OURS} --quantize nf4", quantize="nf4"))
    if not ON_GPU:  # it needs weights of its own, for which the others leave no room on a GPU
        chosen.append(ours(f"{OURS} --shard-weights always", shard_weights="always"))
    return chosen


def _cause(error: Exception) -> str:
    """Returns one line for the table. The traceback goes to the log."""
    if "out of memory" in str(error):
        return "out of memory"
    traceback.print_exc()
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}".replace("|", "/")


def _free_memory() -> None:
    """After a fault that has spoiled the CUDA context, this raises. A new process can then go on, with --resume."""
    gc.collect()
    if ON_GPU:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def _warm_up(make: Callable[[], Step]) -> tuple[Step, Entry]:
    """It also gives the peak memory, and the loss and gradient norm to compare."""
    step, results = make(), []
    peak = peak_bytes(lambda: results.append(step()))
    return step, {"peak_bytes": peak, "first_step": results[0], "seconds": [], "ratios": []}


def first_step(contender: Contender) -> tuple[Step | None, Entry]:
    """Sets the contender up, and takes its first step. See `step_rivals.fits` for the way that is chosen."""
    started = []
    for note, make in contender.ways:
        try:
            step, entry = _warm_up(make)
        except Exception as error:
            cause = _cause(error)
        else:
            if isinstance(step, OurStep) and step.is_quantized:
                note = f"its weights take {step.weight_bytes() / 1e9:.3g} GB beside that peak"
            if ON_GPU or len(contender.ways) == 1:
                return step, entry | {"note": note}
            started.append((seconds(step), step, entry | {"note": note}))
            continue
        _free_memory()
        if cause != "out of memory":
            break
    if not started:
        return None, {"note": f"failed: {cause}"}
    (fastest, step, entry), *slower = sorted(started, key=lambda timed: timed[0])
    for taken, _, other in slower:
        entry["note"] += f"; {taken / fastest:.2f}\u00d7 as long with {other['note']}"
    return step, entry


def _disagrees(entry: Entry, ours: Entry) -> bool:
    pairs = zip(entry["first_step"], ours.get("first_step", ()), strict=False)
    return not all(math.isclose(*pair, rel_tol=1e-4 if torch.float32 == DTYPE else 5e-2) for pair in pairs)


def measure(work: Workload, chosen: list[Contender], rounds: int) -> Iterator[dict[str, Entry]]:
    """Yields all that is known, whenever that grows. Ours comes first, and each contender fails alone."""
    steps, entries = dict[str, Step](), dict[str, Entry]()

    def take_turn(name: str) -> None:
        try:
            entries[name]["seconds"].append(taken := seconds(steps[name]))
        except Exception as error:
            entries[name]["note"] += f"; then failed: {_cause(error)}"
            del steps[name]
            return
        entries[name]["ratios"] += [taken / entries[OURS]["seconds"][-1]] if OURS in steps else []
        print(f"{name}: {taken:.3g} s", flush=True)

    for contender in chosen:
        name, _, trains_on = contender
        entries[name] = {"note": "failed: the process ended, or its time ran out"}
        yield entries
        step, entry = first_step(contender)
        print(f"{name}: {entry}", flush=True)
        entries[name] = entry | {"useful_flops": work.useful_flops(trains_on)}
        if step:
            steps[name] = step
            # These must all train the same model. Quantised weights are another.
            if trains_on == _ALL and "--quantize" not in name and _disagrees(entry, entries[OURS]):
                entries[name]["note"] += "; failed: its first loss or gradient norm is not ours"
            take_turn(name)
        yield entries
    for _ in range(rounds - 1):  # a machine's speed drifts, so they take turns
        for name in list(steps):
            take_turn(name)
            yield entries
    if isinstance(ours := steps.get(OURS), OurStep):
        kernels = ", ".join(f"{part} {name}" for part, name in ours.kernels.items())
        entries[OURS]["note"] = f"{kernels}; {ours.overhead():.1%} over its forward and backward passes"
    for step in steps.values():
        if isinstance(step, OurStep):
            step.close()
    yield entries


def write_profile(work: Workload, ranks: Ranks, path: Path) -> None:
    step = OurStep(work, ranks)
    for _ in range(2):
        step()
    setting = "{hardware}, {dtype}".format(**machine(DTYPE))
    path.write_text(
        f"# Our step by kernel\n\n{setting}, {len(work.examples)} example(s), {step.kernels}.\n{step.profile()}"
    )
    step.close()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="7b" if ON_GPU else "small")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--compile", action="store_true", help="also measure compiled layers, which take a while to build"
    )
    parser.add_argument("--results", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the rivals to measure beside ours")
    parser.add_argument("--resume", action="store_true", help="keep the results that are there, and measure the rest")
    parser.add_argument("--profile", action="store_true", help="only write profile.md, for the first shape")
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    logging.basicConfig(format="%(message)s", stream=sys.stdout)
    logging.getLogger("raft_fast").setLevel(logging.INFO)

    results = machine(DTYPE)
    results.update(size=options.size, rounds=options.rounds, shapes={}, examples={})
    if options.resume and (options.results / "step.json").exists():
        results = json.loads((options.results / "step.json").read_bytes())
    with tempfile.TemporaryDirectory() as folder, join_ranks() as ranks:
        torch.backends.cuda.enable_cudnn_sdp(True)  # the rivals keep torch's default, and our step sets its own
        family = save_family(options.size, Path(folder))
        torch.manual_seed(0)
        stock = random_model(family, family.config, DTYPE, DEVICE)
        for shape in options.shapes:
            count = _GPU_EXAMPLES[shape] if ON_GPU else 1
            work = workload(family, stock, SHAPES[shape], count, Path(folder))
            if options.profile:
                write_profile(work, ranks, options.results / "profile.md")
                return 0
            done = results["shapes"].get(shape, {})
            ours, *others = contenders(work, shape, ranks, options.compile)
            others = [each for each in others if each.name not in done and each.name in (options.only or [each.name])]
            for entries in measure(work, [ours, *others], options.rounds) if others else ():
                results["shapes"][shape], results["examples"][shape] = done | entries | done, count
                write_results(results, options.results)
    print(write_results(results, options.results, with_plot=True))
    return any("failed" in entry["note"] for entries in results["shapes"].values() for entry in entries.values())


if __name__ == "__main__":
    sys.exit(main())
