"""Time and memory, on a CPU or a GPU."""

import importlib.metadata
import itertools
import platform
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

Run = Callable[[], object]

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
_PACKAGES = "torch", "triton", "transformers", "peft", "liger-kernel", "cut-cross-entropy", "trl", "quack-kernels"


def _finish(run: Run) -> None:
    run()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def seconds(run: Run) -> float:
    _finish(lambda: None)
    started = time.perf_counter()
    _finish(run)
    return time.perf_counter() - started


def interleaved_seconds(benchmark: Any, runs: Mapping[str, Run], rounds: int) -> dict[str, list[float]]:
    """pytest-benchmark times the first. A machine's speed drifts, so the others take a turn before each round."""
    ours, *rivals = runs
    times: dict[str, list[float]] = {name: [] for name in runs}

    def time_rivals() -> None:
        for name in rivals:
            times[name].append(seconds(runs[name]))

    benchmark.pedantic(lambda: _finish(runs[ours]), setup=time_rivals, rounds=rounds)
    times[ours] = list(benchmark.stats.stats.data)
    benchmark.extra_info.update(seconds=times, **machine())
    return times


def peak_bytes(run: Run, device: torch.device = DEVICE) -> int:
    """The most that PyTorch's allocator holds during `run`, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(changes, initial=0))


def machine(dtype: torch.dtype = DTYPE) -> dict[str, Any]:
    if DEVICE.type == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        hardware = (
            f"{torch.cpu.get_capabilities().get('cpu_name', platform.machine())} CPU, {torch.get_num_threads()} threads"
        )
    installed = {package.name.replace("_", "-"): package.version for package in importlib.metadata.distributions()}
    versions = {"python": platform.python_version()} | {name: installed.get(name) for name in _PACKAGES}
    return {"hardware": hardware, "dtype": str(dtype).removeprefix("torch."), "versions": versions}
