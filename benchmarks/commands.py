"""Runs the commands as a user does, on random weights: `deepspeed launch/train.py`, and then `raft-fast eval`.

It records each one's time, and its peak memory beside the plan's. On a GPU the model is the 7B, which takes 17 GB of
disk, and the peak is all that the process holds on the device. On a CPU the model is tiny, and the peak is resident
memory, most of which is the libraries'.
"""

import argparse
import json
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import psutil
import torch

from benchmarks.measuring import DEVICE, DTYPE, machine
from benchmarks.step_workloads import SHAPES, SIZES, Workload, save_family, workload
from benchmarks.wheels import ROOT
from raft_fast.config import Quantize
from raft_fast.data.canonical import portable_rows
from raft_fast.engine.ranks import release_memory
from raft_fast.model.load import random_model
from raft_fast.store.files import write_json_lines, write_whole

_STEPS = 4
_POLL_SECONDS = 0.02


def _used_bytes(process: psutil.Process | None) -> int:
    """Returns what is in use on the GPU, or else what that process and its children hold."""
    if DEVICE.type == "cuda":
        free, total = torch.cuda.mem_get_info()
        return total - free
    if process:
        with suppress(psutil.NoSuchProcess):
            return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
    return 0


def _run(arguments: list[object], log: Path) -> dict[str, Any]:
    """Runs a Python module to its end, and returns its seconds and peak memory. Exits if it fails."""
    before = _used_bytes(None)
    peak = before
    started = time.monotonic()
    with log.open("w") as output:
        process = psutil.Popen([sys.executable, "-m", *map(str, arguments)], stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            peak = max(peak, _used_bytes(process))
            time.sleep(_POLL_SECONDS)
    print(log.read_text(), flush=True)
    if process.returncode:
        raise SystemExit(f"{arguments[0]} ended with status {process.returncode}")
    return {"seconds": time.monotonic() - started, "peak_gb": (peak - before) / 1e9}


def _save_inputs(size: str, n_examples: int, folder: Path) -> Workload:
    """Saves a model with random weights in `folder`/model, and rows of the CUB shape in `folder`/rows.jsonl."""
    family = save_family(size, folder / "model")
    torch.manual_seed(0)
    random_model(family, family.config, DTYPE, DEVICE).save_pretrained(folder / "model")
    release_memory()
    work = workload(family, None, SHAPES["cub"], n_examples, folder)
    write_json_lines(folder / "rows.jsonl", portable_rows(work.examples, folder))
    return work


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _train(work: Workload, quantize: str, folder: Path) -> dict[str, Any]:
    run = folder / quantize
    log = folder / "train.log"
    launcher: list[object] = ["deepspeed.launcher.runner", "--num_gpus=1", f"--master_port={_free_port()}"]
    flags = [
        f"--model={folder / 'model'}",
        f"--data={folder / 'rows.jsonl'}",
        f"--instruction={work.config.instruction}",
        f"--batch-size={len(work.examples)}",
        f"--steps={_STEPS}",
        f"--quantize={quantize}",
        f"--output={run}",
    ]
    measured = _run([*launcher, ROOT / "launch/train.py", *flags], log)
    [planned] = re.findall(r"plan: .*; about (\S+) of", log.read_text())
    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    rate = statistics.median(step["examples_per_second"] for step in steps[1:])  # the first compiles and tunes
    return measured | {"planned_gb": float(planned), "examples_per_second": rate}


def _evaluate(quantize: str, folder: Path) -> dict[str, Any]:
    run = folder / quantize
    flags = [f"--adapter={run / 'adapter'}", f"--data={folder / 'rows.jsonl'}", f"--output={run / 'test'}"]
    measured = _run(["raft_fast", "eval", *flags], folder / "eval.log")
    metrics = json.loads((run / "test/metrics.json").read_text())
    return measured | {"rows": metrics["rows"], "generation_seconds": metrics["generation_seconds"]}


def main() -> None:
    on_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="7b" if on_gpu else "tiny")
    parser.add_argument("--quantize", choices=get_args(Quantize), default="none")
    parser.add_argument("--results", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    results = machine() | {"size": options.size, "quantize": options.quantize}
    path = options.results / f"commands-{options.size}-{options.quantize}.json"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        work = _save_inputs(options.size, 32 if on_gpu else 2, folder)
        results["train"] = _train(work, options.quantize, folder)
        write_whole(path, f"{json.dumps(results)}\n".encode())
        results["eval"] = _evaluate(options.quantize, folder)
        write_whole(path, f"{json.dumps(results)}\n".encode())
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
