"""Chooses between the Triton kernels and their PyTorch twins."""

import importlib
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Literal

import torch
from torch import Tensor

Backend = Literal["auto", "triton", "torch"]

_HAS_TRITON = importlib.util.find_spec("triton") is not None


def triton_obstacle(device: torch.device) -> str | None:
    """Why the compiled kernels cannot run on `device`, or None if they can."""
    if not _HAS_TRITON:
        return "the triton package is not installed"
    if device.type != "cuda":
        return f"the tensors are on {device.type}"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the kernels need an NVIDIA card of compute capability 8.0 or more"
    return None


def resolve_backend(backend: str, device: torch.device) -> Literal["triton", "torch"]:
    """The back end that will run for tensors on `device`."""
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', not {backend!r}")
    if backend == "torch":
        return "torch"
    obstacle = triton_obstacle(device)
    if backend == "auto":
        return "torch" if obstacle else "triton"
    if obstacle and not (_HAS_TRITON and os.environ.get("TRITON_INTERPRET") == "1"):
        raise ValueError(f"backend 'triton' cannot run: {obstacle}. Triton's interpreter needs TRITON_INTERPRET=1")
    return "triton"


@contextmanager
def running(stage: Literal["tile", "sequences"], backend: str, like: Tensor) -> Iterator[ModuleType]:
    """Yields the back end's module for a stage, with the tensor's device current and autocast off."""
    implementation = importlib.import_module(f"raft_kernels.{stage}_{resolve_backend(backend, like.device)}")
    with torch.cuda.device_of(like), torch.autocast(like.device.type, enabled=False):
        yield implementation
