"""Runs a script under DeepSpeed's launcher, on CPU ranks that are forked with their libraries already imported."""

import os
import runpy
import sys
from functools import partial

from tests.training.victims import _deepspeed, in_warm_process


def _rank(script, arguments, environment):
    os.environ.update(environment)
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name="__main__")


def _keep_to_one_core_if_all_are_busy():
    """Ranks wait for each other thousands of times, and each time would queue behind another worker's tests."""
    n_workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0))
    if n_workers and sys.platform == "linux":
        cores = sorted(os.sched_getaffinity(0))
        if len(cores) <= n_workers:
            worker = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
            os.sched_setaffinity(0, [cores[worker % len(cores)]])


def _launch(n_ranks, script, arguments, environment):
    os.environ.update(environment)
    _keep_to_one_core_if_all_are_busy()
    _deepspeed([script, *arguments], n_ranks, partial(_rank, script))


def launch_warm(n_ranks, script, *arguments):
    """Returns the launcher's exit status and output."""
    environment = os.environ | {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    return in_warm_process(_launch, n_ranks, str(script), list(map(str, arguments)), environment)
