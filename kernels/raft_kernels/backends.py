"""Chooses between the Triton kernels and their PyTorch twins."""

import importlib.util
import os
from typing import Literal

import torch

Backend = Literal["auto", "triton", "torch"]

_HAS_TRITON = importlib.util.find_spec("triton") is not None


def resolve_backend(backend: str, device: torch.device) -> Literal["triton", "torch"]:
    """The back end that will run for tensors on `device`."""
    if backend == "auto":
        return "triton" if device.type == "cuda" and _HAS_TRITON else "torch"
    if backend == "torch":
        return "torch"
    if backend != "triton":
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', not {backend!r}")
    if not _HAS_TRITON:
        raise ValueError("backend 'triton' needs the triton package, which is not installed")
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError(f"backend 'triton' needs CUDA tensors, or TRITON_INTERPRET=1 for tensors on {device.type}")
    return "triton"
