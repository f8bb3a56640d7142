"""The GPU check, in two calls of under 10 minutes each: `python -m benchmarks.gpu_check [FOLDER] [--only second]`.

Without a GPU one call rehearses both: the benchmarks run on tiny shapes, and the tests are only collected. It also
fills `wheels/` in the checkout. Take that folder along, and on a GPU machine without a network the check uses it.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TextIO

from benchmarks import wheels
from benchmarks.wheels import ROOT

TOTAL_SECONDS = 570
# The most telling first. A stage may take its share of the time that is left.
FIRST = {"step": 110, "step-fp8": 60, "candidates": 70, "commands": 130, "generation": 90, "gpu-tests": 70, "loss": 40}
SECOND = {
    "profile": 50,
    "commands-fp8": 120,
    "generation-fp8": 100,
    "any-model": 120,
    "step-rest": 110,
    "loss-rest": 40,
    "kernel-tests": 30,
}
SHARES = FIRST | SECOND
GROUPS = {
    "second": list(SECOND),
    "step-benchmark": ["step", "step-fp8", "any-model", "step-rest"],
    "loss-benchmark": ["loss", "loss-rest"],
}
_ANY_MODEL = "raft_fast without a family file", "RAFTTrainer", "raft_fast --quantize nf4", "TRL's DPO"
PYTEST = "pytest", "-v", "--tb=short", "-rs", "--continue-on-collection-errors", "-p", "no:cacheprovider"
_MOST_STARTS = 3  # of the step benchmark, which goes on after a contender that has ended its process


def run_module(arguments: list[str], log: TextIO, seconds: float, site: str = "") -> str:
    """Returns "passed", "failed" or "out of time". The log is written as the run goes."""
    paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [site, os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, "-m", *arguments]
    process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest then prints the failures so far
        with suppress(subprocess.TimeoutExpired):
            process.wait(3)
        return "out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def commands(folder: Path, rehearsal: bool) -> dict[str, list[str]]:
    # The tests spend their time compiling, so they run side by side, and leave torch.compile to the suite.
    workers = ["-n", str(min(8, os.cpu_count() or 1))] if find_spec("xdist") else []
    tests = [*PYTEST, "-k", "not compil", *(["--collect-only", "-qq"] if rehearsal else workers)]
    marked = [str(path) for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()]
    size = ["--size=tiny", "--rounds=1", "--shapes=cub"] if rehearsal else []
    step = ["benchmarks.step", f"--results={folder}", *size]
    as_a_user = ["benchmarks.commands", f"--results={folder}"]
    generation = ["benchmarks.generation", f"--results={folder}", *size[:1]]
    loss = [*PYTEST, "benchmarks/test_loss.py", f"--results={folder}"]
    target, everything = ("rehearsal", "rehearsal") if rehearsal else ("target", "all")
    return {
        "step": [*step, "--shapes=cub", "--only", "Padded RAFT"],
        "step-fp8": [*step, "--shapes=cub", "--resume", "--only", "raft_fast --quantize fp8"],
        "candidates": ["benchmarks.candidates", f"--results={folder}", *size[:2]],
        "commands": as_a_user,
        "commands-fp8": [*as_a_user, "--quantize=fp8"],
        "generation": generation,
        "generation-fp8": [*generation, "--quantize=fp8"],
        "loss": [*loss, f"--suite={target}", "--brief"],
        "profile": [*step, "--profile"],
        "gpu-tests": [*tests, "-m", "gpu", *marked],
        "any-model": [*step, "--shapes=cub", "--resume", "--only", *_ANY_MODEL],
        "step-rest": [*step, "--resume"],
        "loss-rest": [*loss, f"--suite={everything}", "--resume"],
        "kernel-tests": [*tests, "-m", "not gpu", "tests/kernels"],
    }


def run_stage(arguments: list[str], log: TextIO, deadline: float, site: str, results: Path) -> str:
    """A stage that resumes is started again for as long as it fails with new results."""
    for _ in range(_MOST_STARTS):
        before = results.exists() and results.read_bytes()
        outcome = run_module(arguments, log, deadline - time.monotonic(), site)
        if outcome != "failed" or "--resume" not in arguments or before == (results.exists() and results.read_bytes()):
            break
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("runs/gpu-check"), help="for the log and results")
    parser.add_argument("--only", nargs="+", choices=["wheels", *SHARES, *GROUPS], help="these share all the time")
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheels", help="where the wheels are kept")
    options = parser.parse_args()
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + TOTAL_SECONDS
    is_well = True
    import torch

    rehearsal = not torch.cuda.is_available()
    names = options.only or (SHARES if rehearsal else FIRST)
    stages = [stage for name in names for stage in GROUPS.get(name, [name]) if stage in SHARES]

    with (folder / "check.log").open("a") as log, tempfile.TemporaryDirectory() as site:

        def say(line: str) -> None:
            print(line, flush=True)
            print(f"\n===== {line}", file=log, flush=True)

        say("No GPU: this is a rehearsal, and measures nothing." if rehearsal else torch.cuda.get_device_name())
        if "wheels" in (options.only or ["wheels"] * (rehearsal or bool(wheels.missing()))):
            is_well = wheels.stage(options.wheels, log)
            say(f"wheels: {'staged' if is_well else 'not all could be staged'} in {options.wheels}")
        if lacking := wheels.install_missing(options.wheels, Path(site), log):
            say(f"neither installed nor in {options.wheels}: {', '.join(lacking)}. What needs them will fail")
        for index, name in enumerate(stages):
            started = time.monotonic()
            seconds = (deadline - started) * SHARES[name] / sum(SHARES[later] for later in stages[index:])
            outcome = run_stage(commands(folder, rehearsal)[name], log, started + seconds, site, folder / "step.json")
            # The later stages are open-ended: they take their most telling cases first, and write as they go.
            is_well &= outcome == "passed" or (outcome == "out of time" and name.endswith("-rest"))
            say(f"{name}: {outcome} after {time.monotonic() - started:.0f} s")
    if not rehearsal and not options.only:
        print("The other stages are a call of their own, with --only second.")
    print(f"see {folder}: {', '.join(sorted(path.name for path in folder.iterdir()))}")
    return 0 if is_well else 1


if __name__ == "__main__":
    sys.exit(main())
