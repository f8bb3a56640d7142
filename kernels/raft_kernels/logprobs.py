"""`token_logprobs`: the tiled head as a differentiable function."""

import torch
from torch import Tensor

from raft_kernels.backends import Backend
from raft_kernels.checks import check_head
from raft_kernels.head_ops import HeadOptions, logprobs


def checked_arguments(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    logit_scale: float,
    softcap: float | None,
    ignore_index: int,
    skip_ignored: bool | None,
    scratch_bytes: int | None,
    backend: Backend,
) -> tuple[Tensor, HeadOptions]:
    """Checks the arguments of `token_logprobs`. Returns `hidden` in the dtype of the products, and the options."""
    check_head(hidden, weight, targets, bias)
    if softcap is not None and not 0 < softcap < float("inf"):
        raise ValueError(f"softcap must be positive and finite, or None, not {softcap}")
    if scratch_bytes is not None and not (isinstance(scratch_bytes, int) and scratch_bytes > 0):
        raise ValueError(f"scratch_bytes must be a positive integer or None, not {scratch_bytes!r}")
    if not hidden.is_meta and torch.is_autocast_enabled(hidden.device.type):
        hidden = hidden.to(torch.get_autocast_dtype(hidden.device.type))  # the weight is cast tile by tile
    elif weight.dtype != hidden.dtype:
        raise TypeError(f"weight is {weight.dtype} but hidden is {hidden.dtype}; cast one of them, or use autocast")
    if softcap is not None:
        softcap = float(softcap)
    if skip_ignored is None:
        skip_ignored = hidden.is_cpu
    return hidden, HeadOptions(float(logit_scale), softcap, ignore_index, skip_ignored, scratch_bytes, backend)


def logprobs_of_rows(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, options: HeadOptions
) -> Tensor:
    """Returns the targets' log-probabilities [N] for `hidden` [N, H]. The arguments must have been checked."""
    with_hidden_gradient = hidden.requires_grad and torch.is_grad_enabled()
    values, _, _, _ = logprobs(hidden, weight, bias, targets, *options, with_hidden_gradient)
    return values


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
    """Returns the log-probability of each target under `softmax(logits)`, without building the logits.

    `logits = logit_scale * (hidden @ weight.T + bias)`, then `softcap * tanh(logits / softcap)` if a cap is given.

    Args:
        hidden: [..., H] the states that predict the targets.
        weight: [V, H] the head, in the same dtype unless autocast is on.
        targets: [...] token ids, already shifted.
        skip_ignored: leave ignored rows out of the products. To count them the host must wait for a GPU,
            so the default does it only on a CPU.
        scratch_bytes: bounds the memory other than [tokens, H] tensors. By default 256 MiB on a GPU, else 16 MiB.
        backend: "auto" is "cublas" on Hopper and Blackwell, "triton" on other NVIDIA GPUs, and "torch" elsewhere.
            The first two take CPU tensors under TRITON_INTERPRET=1.

    Returns:
        [...] in float32, and 0 where the target is `ignore_index`.
    """
    hidden, options = checked_arguments(
        hidden, weight, targets, bias, logit_scale, softcap, ignore_index, skip_ignored, scratch_bytes, backend
    )
    rows = hidden.reshape(-1, hidden.shape[-1])
    values = logprobs_of_rows(rows, weight, bias, targets.flatten(), options)
    return values.view(targets.shape)
