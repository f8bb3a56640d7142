"""Chooses the back end of the fused loss: Triton kernels, cuBLAS with a Triton epilogue, or plain PyTorch."""

import importlib
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Literal, get_args

import torch
from torch import Tensor

from raft_kernels.products import products_as_precise_as

Backend = Literal["auto", "triton", "cublas", "torch"]

_HAS_TRITON = importlib.util.find_spec("triton") is not None


def why_no_triton(device: torch.device, may_interpret: bool = False) -> str | None:
    """Returns why the Triton kernels cannot run on `device`, or None if they can.

    With `may_interpret`, they can run anywhere under TRITON_INTERPRET=1.
    """
    if not _HAS_TRITON:
        return "the triton package is not installed"
    if may_interpret and os.environ.get("TRITON_INTERPRET") == "1":
        return None
    if device.type != "cuda":
        reason = f"the tensors are on {device.type}"
        if may_interpret:
            reason += ", and TRITON_INTERPRET=1 is not set"
        return reason
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the kernels need an NVIDIA GPU of compute capability 8.0 or more"
    return None


def resolve_backend(backend: str, device: torch.device) -> str:
    """Returns the back end that will run for tensors on `device`. Raises ValueError if a named one cannot."""
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be 'auto', 'triton', 'cublas' or 'torch', not {backend!r}")
    if backend == "torch":
        return backend
    if backend == "auto":
        return _default_backend(device)
    reason = why_no_triton(device, may_interpret=True)
    if reason:
        raise ValueError(f"backend {backend!r} cannot run: {reason}")
    return backend


def _default_backend(device: torch.device) -> str:
    if why_no_triton(device):
        return "torch"
    major, _ = torch.cuda.get_device_capability(device)
    # On Hopper and Blackwell, cuBLAS multiplies with TMA and persistent kernels, which our product does not use.
    return "cublas" if major in (9, 10) else "triton"


@contextmanager
def running(stage: Literal["tile", "sequences"], backend: str, like: Tensor) -> Iterator[ModuleType]:
    """Yields the module that implements a stage, such as `tile_triton`, with autocast off and `like`'s GPU current."""
    backend = resolve_backend(backend, like.device)
    if stage == "sequences" and backend == "cublas":
        backend = "triton"  # this stage has no matrix product
    with torch.cuda.device_of(like), torch.autocast(like.device.type, enabled=False), products_as_precise_as(like):
        yield importlib.import_module(f"raft_kernels.{stage}_{backend}")
