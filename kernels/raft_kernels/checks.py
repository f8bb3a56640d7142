"""Checks the arguments of the fused loss. No check of a tensor's values makes the host wait for a GPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_SHARDED = "If it is sharded, call the loss inside the forward of the module that owns it"
_SHARDING_HOOKS = "deepspeed.", "torch.distributed.fsdp."  # they only gather weights, and a shard is refused anyway


def check_values(condition: Tensor, message: str) -> None:
    """Fails unless `condition` is true everywhere: by ValueError on a CPU, and by a device-side assertion on a GPU."""
    if condition.device.type == "cpu":
        if not condition.all():
            raise ValueError(message)
    else:
        torch._assert_async(condition.all(), message)


def check_targets(targets: Tensor, vocabulary: int, ignore_index: int) -> None:
    is_in_vocabulary = (targets >= 0) & (targets < vocabulary)
    is_valid = is_in_vocabulary | (targets == ignore_index)
    check_values(is_valid, f"targets must lie in [0, {vocabulary}) or be {ignore_index}")


def check_offsets(cu_seqlens: Tensor, n_tokens: int) -> None:
    is_valid = (cu_seqlens[0] == 0) & (cu_seqlens[-1] == n_tokens) & (cu_seqlens.diff() >= 0).all()
    check_values(is_valid, f"cu_seqlens must rise from 0 to the number of tokens, {n_tokens}")


def check_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
        if hasattr(value, "placements"):
            raise TypeError(f"{name} must be a whole tensor, not a DTensor. {_SHARDED}")


def check_indices(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, not {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but hidden is on {device}")


def check_head(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None) -> None:
    """Checks the types, shapes, dtypes and devices of the head's inputs."""
    floats = {"hidden": hidden, "weight": weight}
    if bias is not None:
        floats["bias"] = bias
    check_tensors(targets=targets, **floats)
    if weight.ndim != 2 or weight.numel() == 0:
        raise ValueError(f"weight must be [vocabulary, hidden size], not {list(weight.shape)}. {_SHARDED}")
    if hidden.ndim == 0 or hidden.shape[-1] != weight.shape[1]:
        raise ValueError(f"hidden must be [..., {weight.shape[1]}] to match weight, not {list(hidden.shape)}")
    if targets.shape != hidden.shape[:-1]:
        raise ValueError(f"targets must be {list(hidden.shape[:-1])} to match hidden, not {list(targets.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must be [{weight.shape[0]}] to match weight, not {list(bias.shape)}")
    for name, tensor in floats.items():
        if tensor.dtype not in _FLOATS:
            raise TypeError(f"{name} must be float32, float16 or bfloat16, not {tensor.dtype}")
        if tensor.device != hidden.device:
            raise ValueError(f"{name} is on {tensor.device}, but hidden is on {hidden.device}")
        # A custom operator would drop the tangent, and give a derivative of 0.
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise RuntimeError("the fused loss has no forward-mode derivative, so no jvp or jacfwd; use backward")
    check_indices("targets", targets, hidden.device)


def check_first_derivative() -> None:
    """Refuses `create_graph=True`, which is the only thing that enables gradients in a backward pass."""
    if torch.is_grad_enabled():
        raise RuntimeError("the fused loss has no second derivative, so it cannot be used with create_graph=True")


def _replaced_forward(head: nn.Module) -> Any:
    """Returns what was assigned to `head.forward` in place of its class's method, or None."""
    forward = head.__dict__.get("forward")  # not `head.forward`, whose `__func__` torch.compile cannot see
    wrapper = getattr(head, "_hf_hook", None)
    if type(wrapper).__name__ == "AlignDevicesHook":  # accelerate's, which only moves tensors between devices
        forward = getattr(head, "_old_forward", forward)
    if getattr(forward, "__func__", None) is type(head).forward:
        return None
    return forward


def skipped_hook(head: nn.Module) -> str | None:
    """Returns the name of a hook or a replaced `forward` that the fused loss would skip, or None."""
    hooks: list[Any] = []
    for table in (head._forward_pre_hooks, head._forward_hooks, head._backward_pre_hooks, head._backward_hooks):
        hooks.extend(table.values())
    forward = _replaced_forward(head)
    if forward is not None:
        hooks.append(forward)
    for hook in hooks:
        if not str(getattr(hook, "__module__", "")).startswith(_SHARDING_HOOKS):
            return getattr(hook, "__name__", type(hook).__name__)
    return None


def linear_parameters(head: nn.Module, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Returns the weight and the bias of a plain linear head, and refuses any other.

    A LoRA layer has a `weight` too, but using it would leave the adapter out.
    """
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        raise TypeError(
            f"weight must be a tensor or a plain torch.nn.Linear, not {type(head).__module__}.{type(head).__name__}. "
            "A head with LoRA, quantisation or a wrapper cannot be fused"
        )
    hook = skipped_hook(head)
    if hook:
        raise ValueError(
            f"the head has a hook or a replaced forward ({hook}), which the fused loss would skip. "
            "Remove it; or, if it changes nothing, pass the head's weight and bias"
        )
    if bias is not None:
        raise ValueError("bias must be None when weight is a torch.nn.Linear, which brings its own")
    return head.weight, head.bias
