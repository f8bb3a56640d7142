"""`token_logprobs`: the tiled head as a differentiable function."""

import torch
from torch import Tensor

from raft_kernels import head_ops
from raft_kernels.backends import Backend
from raft_kernels.checks import check_head


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    skip_ignored: bool | None = None,
    scratch_bytes: int | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """The log-probability of each target under `softmax(logits)`, without building the logits.

    `logits = logit_scale * (hidden @ weight.T + bias)`, then `softcap * tanh(logits / softcap)` if a cap is given.

    Args:
        hidden: [..., H] the states that predict the targets.
        weight: [V, H] the head, in the same dtype unless autocast is on.
        targets: [...] token ids, already shifted.
        skip_ignored: leave ignored rows out of the products. To count them the host must wait for a GPU,
            so the default does it only on a CPU.
        scratch_bytes: bounds the memory beyond the tensors of tokens x H. By default 256 MiB on a GPU, else 16 MiB.
        backend: "auto" is Triton on CUDA and PyTorch elsewhere. "triton" takes CPU tensors under TRITON_INTERPRET=1.

    Returns:
        [...] in float32, and 0 where the target is `ignore_index`.
    """
    check_head(hidden, weight, targets, bias)
    if softcap is not None and not 0 < softcap < float("inf"):
        raise ValueError(f"softcap must be positive and finite, or None, not {softcap}")
    if scratch_bytes is not None and not (isinstance(scratch_bytes, int) and scratch_bytes > 0):
        raise ValueError(f"scratch_bytes must be a positive integer or None, not {scratch_bytes!r}")
    if not hidden.is_meta and torch.is_autocast_enabled(hidden.device.type):
        hidden = hidden.to(torch.get_autocast_dtype(hidden.device.type))  # the weight follows, a tile at a time
    elif weight.dtype != hidden.dtype:
        raise TypeError(f"weight is {weight.dtype} but hidden is {hidden.dtype}; cast one of them, or use autocast")
    values, *_ = head_ops.logprobs(
        hidden.reshape(-1, hidden.shape[-1]),
        weight,
        bias,
        targets.flatten(),
        float(logit_scale),
        None if softcap is None else float(softcap),
        ignore_index,
        hidden.is_cpu if skip_ignored is None else skip_ignored,
        scratch_bytes,
        backend,
        hidden.requires_grad and torch.is_grad_enabled(),
    )
    return values.view(targets.shape)
