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


def _launch(n_ranks, script, arguments, environment):
    os.environ.update(environment)
    _deepspeed([script, *arguments], n_ranks, partial(_rank, script))


def launch_warm(n_ranks, script, *arguments):
    """Returns the launcher's exit status and output."""
    environment = os.environ | {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    return in_warm_process(_launch, n_ranks, str(script), list(map(str, arguments)), environment)
