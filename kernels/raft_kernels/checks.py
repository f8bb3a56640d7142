"""Argument checks. Those on a tensor's values never make the host wait for a GPU."""

import torch
from torch import Tensor

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def check_values(condition: Tensor, message: str) -> None:
    """Raises at once on a CPU, and as a device-side assertion on a GPU."""
    if condition.device.type == "cpu":
        if not condition.all():
            raise ValueError(message)
    else:
        torch._assert_async(condition.all(), message)


def check_indices(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, not {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but hidden is on {device}")


def check_head(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, softcap: float | None) -> None:
    if weight.ndim != 2 or weight.numel() == 0:
        raise ValueError(
            f"weight must be [vocabulary, hidden size], not {list(weight.shape)}. "
            "If it is sharded, call the loss inside the forward of the module that owns it"
        )
    if hidden.ndim == 0 or hidden.shape[-1] != weight.shape[1]:
        raise ValueError(f"hidden must be [..., {weight.shape[1]}] to match weight, not {list(hidden.shape)}")
    if targets.shape != hidden.shape[:-1]:
        raise ValueError(f"targets must be {list(hidden.shape[:-1])} to match hidden, not {list(targets.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must be [{weight.shape[0]}] to match weight, not {list(bias.shape)}")
    if softcap is not None and not softcap > 0:
        raise ValueError(f"softcap must be positive or None, not {softcap}")
    for name, tensor in (("hidden", hidden), ("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.dtype not in _FLOATS:
            raise TypeError(f"{name} must be float32, float16 or bfloat16, not {tensor.dtype}")
        if tensor is not None and tensor.device != hidden.device:
            raise ValueError(f"{name} is on {tensor.device}, but hidden is on {hidden.device}")
    if weight.dtype != hidden.dtype:
        raise TypeError(f"weight is {weight.dtype} but hidden is {hidden.dtype}; cast one of them, or use autocast")
    check_indices("targets", targets, hidden.device)
