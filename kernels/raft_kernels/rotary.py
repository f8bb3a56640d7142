"""RoPE in one Triton kernel, whose output has FlashAttention's layout."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_ELEMENTS = 2048  # of each half


@triton.jit(do_not_specialize=["n_rows"])
def _rotate_kernel(
    states_ptr: tl.tensor,  # [tokens, HEADS, 2 * HALF], perhaps a slice of a wider product
    cos_ptr: tl.tensor,  # [tokens, 2 * HALF], with equal halves
    sin_ptr: tl.tensor,
    output_ptr: tl.tensor,  # out: as the states, but contiguous
    n_rows: int,  # tokens * HEADS
    direction: float,  # -1 rotates back, which is the gradient
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    real = (rows < n_rows) & (columns < HALF)
    tokens = rows // HEADS
    sources = tokens * TOKEN_STRIDE + rows % HEADS * HEAD_STRIDE + columns
    angles = tokens * (2 * HALF) + columns
    offsets = rows * (2 * HALF) + columns
    cos = tl.load(cos_ptr + angles, mask=real, other=0.0).to(tl.float32)
    sin = tl.load(sin_ptr + angles, mask=real, other=0.0).to(tl.float32) * direction
    first = tl.load(states_ptr + sources, mask=real, other=0.0).to(tl.float32)
    second = tl.load(states_ptr + sources + HALF, mask=real, other=0.0).to(tl.float32)
    tl.store(output_ptr + offsets, (first * cos - second * sin).to(output_ptr.dtype.element_ty), mask=real)
    tl.store(output_ptr + offsets + HALF, (second * cos + first * sin).to(output_ptr.dtype.element_ty), mask=real)


def _rotated(states: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    n_tokens, heads, size = states.shape
    # Strides that grow with the number of tokens would compile a kernel for each batch.
    if states.stride(2) != 1 or states.stride(1) > states.stride(0):
        states = states.contiguous()
    output = states.new_empty(states.shape)
    n_rows = n_tokens * heads
    columns = triton.next_power_of_2(size // 2)
    rows = max(1, _BLOCK_ELEMENTS // columns)
    token_stride, head_stride, _ = states.stride()
    _rotate_kernel[(triton.cdiv(n_rows, rows),)](
        states, cos, sin, output, n_rows, direction, token_stride, head_stride, heads, size // 2, rows, columns
    )
    return output


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(states, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(grad_output, cos, sin, -1.0), None, None


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Returns Llama's RoPE of `query` and `key` [T, heads, D], by `cos` and `sin` [T, D]."""
    cos = cos.contiguous()
    sin = sin.contiguous()
    return _Rotate.apply(query, cos, sin), _Rotate.apply(key, cos, sin)
