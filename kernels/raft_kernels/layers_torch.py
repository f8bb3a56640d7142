"""A decoder layer's element-wise parts in PyTorch, in fewer passes over memory than transformers makes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raft_kernels.fp8 import FP8Rows


class Normed(NamedTuple):
    output: Tensor
    stream: Tensor  # go on with this one, so that the backward kernel adds the stream's two gradients
    fp8: FP8Rows | None = None  # the output in FP8


class _RMSNorm(torch.autograd.Function):
    """Saves its input alone, where autograd would save two float32 copies."""

    @staticmethod
    def forward(ctx: Any, stream: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        x = stream.to(torch.float32, copy=True)
        mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1]
        scale = (mean_square + epsilon).rsqrt()
        ctx.save_for_backward(stream, weight, scale)
        # Compiled by torch 2.11, a Function that returns one of its intermediates gets a gradient of zero.
        return x.mul_(scale).mul_(weight).to(stream.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        stream, weight, scale = ctx.saved_tensors
        unit = stream.to(torch.float32, copy=True).mul_(scale)
        grad = grad_output.to(torch.float32, copy=True)
        products = grad * unit
        grad_weight = products.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along_unit = products.mul_(weight).mean(-1, keepdim=True)
        grad.mul_(weight).addcmul_(unit, along_unit, value=-1).mul_(scale)
        return grad.to(stream.dtype), grad_weight, None


def rms_norm(stream: Tensor, weight: Tensor, epsilon: float, offset: float = 0.0) -> Tensor:
    """Normalises `stream` [..., H] in float32, with `weight + offset` [H]."""
    return _RMSNorm.apply(stream, weight.float() + offset, epsilon)


def _rotated(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = states.chunk(2, dim=2)
    return torch.cat([torch.addcmul(first * cos, second, sin, value=-1), torch.addcmul(second * cos, first, sin)], 2)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Returns Llama's RoPE of `query` and `key` [T, heads, D], by `cos` and `sin` [T, D], whose halves are equal."""
    half = cos.shape[1] // 2
    cos = cos[:, None, :half]
    sin = sin[:, None, :half]
    return _rotated(query, cos, sin), _rotated(key, cos, sin)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return nn.functional.silu(gate) * up
