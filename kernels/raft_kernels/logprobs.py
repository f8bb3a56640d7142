"""`token_logprobs`: the tiled head as a differentiable function."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from raft_kernels.backends import Backend, resolve_backend
from raft_kernels.checks import check_head, check_values
from raft_kernels.head import head_backward, head_forward
from raft_kernels.tile import Tile


def _whole_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, logit_scale: float, softcap: float | None
) -> Tile:
    bias = None if bias is None else bias.contiguous()
    return Tile(hidden.contiguous(), weight.contiguous(), bias, targets, logit_scale, softcap)


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        logit_scale: float,
        softcap: float | None,
        backend: str,
        with_hidden_gradient: bool,
    ) -> Tensor:
        head = _whole_head(hidden, weight, bias, targets, logit_scale, softcap)
        with torch.autocast(hidden.device.type, enabled=False):
            output = head_forward(head, backend, with_hidden_gradient)
        ctx.options, ctx.backend, ctx.hidden_dtype = (logit_scale, softcap), backend, hidden.dtype
        # A frozen weight is not kept: ZeRO-3 has released it by the time of the backward pass.
        recompute = (output.rival_probability, output.rival_logsumexp, hidden, weight, bias, targets)
        ctx.save_for_backward(output.hidden_gradient, *(recompute if any(ctx.needs_input_grad[1:3]) else ()))
        return output.logprobs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden_gradient, *recompute = ctx.saved_tensors
        weight_gradient = bias_gradient = None
        if hidden_gradient is not None:
            scaled = torch.empty_like(hidden_gradient, dtype=ctx.hidden_dtype)
            hidden_gradient = torch.mul(hidden_gradient, upstream[:, None], out=scaled)
        if recompute:
            rival_probability, rival_logsumexp, *inputs = recompute
            with torch.autocast(upstream.device.type, enabled=False):
                weight_gradient, bias_gradient = head_backward(
                    _whole_head(*inputs, *ctx.options), ctx.backend, rival_logsumexp, upstream * rival_probability
                )
        return hidden_gradient, weight_gradient, bias_gradient if ctx.needs_input_grad[2] else None, *[None] * 5


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    backend: Backend = "auto",
) -> Tensor:
    """The log-probability of each target under `softmax(logits)`, without building the logits.

    `logits = logit_scale * (hidden @ weight.T + bias)`, then `softcap * tanh(logits / softcap)` if a cap is given.

    Args:
        hidden: [..., H] the states that predict the targets.
        weight: [V, H] the head, in the same dtype unless autocast is on.
        targets: [...] token ids, already shifted.
        backend: "auto" is Triton on CUDA and PyTorch elsewhere. "triton" takes CPU tensors under TRITON_INTERPRET=1.

    Returns:
        [...] in float32, and 0 where the target is `ignore_index`.
    """
    if torch.is_autocast_enabled(hidden.device.type):
        dtype = torch.get_autocast_dtype(hidden.device.type)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
    check_head(hidden, weight, targets, bias, softcap)
    ignored = targets == ignore_index
    in_vocabulary = (targets >= 0) & (targets < len(weight))
    check_values(ignored | in_vocabulary, f"targets must lie in [0, {len(weight)}) or be {ignore_index}")
    with torch.cuda.device_of(hidden):
        logprobs = _TokenLogprobs.apply(
            hidden.reshape(-1, hidden.shape[-1]),
            weight,
            bias,
            torch.where(in_vocabulary & ~ignored, targets.long(), -1).flatten(),
            float(logit_scale),
            None if softcap is None else float(softcap),
            resolve_backend(backend, hidden.device),
            hidden.requires_grad and torch.is_grad_enabled(),
        )
    return logprobs.view(targets.shape)
