"""The whole GPU check, with no network and in under 8 minutes: `python -m benchmarks.gpu_check [FOLDER]`.

Without a GPU it is a rehearsal: the tests are only collected, and the benchmark runs on tiny shapes.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
TOTAL_SECONDS = 460


def run_pytest(arguments: list[str], log: Path, seconds: float) -> str:
    """Returns "passed", "failed" or "out of time". The log is written as the run goes."""
    paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-rs", "--continue-on-collection-errors", *arguments]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
        )
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # pytest then prints the failures so far
            time.sleep(4)
            return "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    deadline = time.monotonic() + TOTAL_SECONDS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("runs/gpu-check"), help="for logs and results")
    folder = parser.parse_args().folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "loss.json").unlink(missing_ok=True)

    rehearsal = not torch.cuda.is_available()
    print(
        "No GPU: this is a rehearsal, and measures nothing." if rehearsal else torch.cuda.get_device_name(), flush=True
    )
    tests = ["--collect-only"] if rehearsal else []
    kernel_tests = ["tests/kernels", "--ignore=tests/kernels/test_compilation.py", "-m", "not gpu"]
    benchmark = ["benchmarks/test_loss.py", f"--results={folder}", f"--suite={'rehearsal' if rehearsal else 'all'}"]
    stages = {  # name: arguments, and the most seconds
        "gpu-tests": ([*tests, "-m", "gpu"], 150),
        "kernel-tests": ([*tests, *kernel_tests], 90),
        "loss-benchmark": (benchmark, TOTAL_SECONDS),
    }
    outcomes = {}
    for name, (arguments, most) in stages.items():
        started, log = time.monotonic(), folder / f"{name}.log"
        outcomes[name] = run_pytest(arguments, log, min(most, deadline - started))
        print(f"{name}: {outcomes[name]} after {time.monotonic() - started:.0f} s; see {log}", flush=True)

    # The benchmark takes what time is left, and its table names the cases that it did not reach.
    measured = (folder / "loss.json").exists() and "FAILED" not in (folder / "loss-benchmark.log").read_text()
    if measured:
        print(f"the results are in {folder / 'loss.md'}")
    return 0 if measured and outcomes["gpu-tests"] == outcomes["kernel-tests"] == "passed" else 1


if __name__ == "__main__":
    sys.exit(main())
