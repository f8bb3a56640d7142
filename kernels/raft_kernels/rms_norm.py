"""RMSNorm in one Triton kernel each way, which also adds to the residual stream and can write its output in FP8."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from raft_kernels.fp8 import FP8Rows
from raft_kernels.fp8_triton import empty_rows, scale_of, to_e4m3
from raft_kernels.layers_torch import Normed

_BLOCK_ELEMENTS = 4096  # narrow rows, such as a head's, go several to a program


@triton.jit
def _block(n_rows: int, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns this program's rows and columns, and which of their elements exist."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < n_rows) & (columns < WIDTH)


@triton.jit(do_not_specialize=["n_rows"])
def _norm_forward_kernel(
    stream_ptr: tl.tensor,
    update_ptr: tl.tensor,  # or None, and then the next is None too
    sum_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    output_ptr: tl.tensor,
    fp8_ptr: tl.tensor,  # the output once more in FP8; or None, and then the next is None too
    scales_ptr: tl.tensor,
    n_rows: int,
    epsilon: float,
    offset: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, real = _block(n_rows, WIDTH, ROWS, COLUMNS)
    offsets = rows * WIDTH + columns
    x = tl.load(stream_ptr + offsets, mask=real, other=0.0)
    if update_ptr is not None:
        update = tl.load(update_ptr + offsets, mask=real, other=0.0)
        x = (x.to(tl.float32) + update.to(tl.float32)).to(x.dtype)
        tl.store(sum_ptr + offsets, x, mask=real)
    x = x.to(tl.float32)
    weight = tl.load(weight_ptr + columns, mask=columns < WIDTH, other=0.0).to(tl.float32) + offset
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + epsilon)
    output = (x * scale * weight).to(output_ptr.dtype.element_ty)
    tl.store(output_ptr + offsets, output, mask=real)
    if fp8_ptr is not None:
        rounded = output.to(tl.float32)
        scales = scale_of(tl.max(tl.abs(rounded), 1, keep_dims=True))
        tl.store(scales_ptr + rows, scales, mask=rows < n_rows)
        tl.store(fp8_ptr + offsets, to_e4m3(rounded / scales), mask=real)


@triton.jit(do_not_specialize=["n_rows"])
def _norm_backward_kernel(
    stream_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    grad_output_ptr: tl.tensor,
    grad_stream_ptr: tl.tensor,  # from the stream's later readers, or None
    grad_input_ptr: tl.tensor,
    n_rows: int,
    epsilon: float,
    offset: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, real = _block(n_rows, WIDTH, ROWS, COLUMNS)
    offsets = rows * WIDTH + columns
    x = tl.load(stream_ptr + offsets, mask=real, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, mask=columns < WIDTH, other=0.0).to(tl.float32) + offset
    grad_unit = tl.load(grad_output_ptr + offsets, mask=real, other=0.0).to(tl.float32) * weight
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + epsilon)
    unit = x * scale
    grad_input = scale * (grad_unit - unit * (tl.sum(grad_unit * unit, 1, keep_dims=True) / WIDTH))
    if grad_stream_ptr is not None:
        grad_input += tl.load(grad_stream_ptr + offsets, mask=real, other=0.0).to(tl.float32)
    tl.store(grad_input_ptr + offsets, grad_input.to(grad_input_ptr.dtype.element_ty), mask=real)


def _launch(kernel: Any, stream: Tensor, *tensors: Tensor | None, epsilon: float, offset: float) -> None:
    width = stream.shape[-1]
    n_rows = stream.numel() // width
    columns = triton.next_power_of_2(width)
    rows = max(1, _BLOCK_ELEMENTS // columns)
    warps = 8 if columns <= 8192 else 16
    grid = (triton.cdiv(n_rows, rows),)
    kernel[grid](stream, *tensors, n_rows, epsilon, offset, width, rows, columns, num_warps=warps)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        stream: Tensor,
        update: Tensor | None,
        weight: Tensor,
        epsilon: float,
        offset: float,
        rows: FP8Rows | None,
    ) -> tuple[Tensor, Tensor]:
        """Also fills `rows`, if they are given."""
        ctx.options = {"epsilon": epsilon, "offset": offset}
        ctx.has_update = update is not None
        ctx.set_materialize_grads(False)
        output = torch.empty_like(stream)
        total = None if update is None else torch.empty_like(stream)
        values, scales = rows or (None, None)
        _launch(_norm_forward_kernel, stream, update, total, weight, output, values, scales, **ctx.options)
        if total is not None:
            stream = total
        ctx.save_for_backward(stream, weight)
        return output, stream

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, grad_stream: Tensor | None) -> tuple[Tensor | None, ...]:
        stream, weight = ctx.saved_tensors
        grad_input = grad_stream
        grad_weight = None
        if grad_output is not None:
            if grad_stream is not None:
                grad_stream = grad_stream.contiguous()
            grad_output = grad_output.contiguous()
            grad_input = torch.empty_like(stream)
            _launch(_norm_backward_kernel, stream, weight, grad_output, grad_stream, grad_input, **ctx.options)
            if ctx.needs_input_grad[2]:  # only in full fine-tuning
                unit = torch.rms_norm(stream.float(), weight.shape, eps=ctx.options["epsilon"])
                grad_weight = unit.mul_(grad_output).flatten(0, -2).sum(0)
        grad_update = grad_input if ctx.has_update else None
        return grad_input, grad_update, grad_weight, None, None, None


def rms_norm(
    stream: Tensor,
    weight: Tensor,
    epsilon: float,
    offset: float = 0.0,
    update: Tensor | None = None,
    with_fp8: bool = False,
) -> Normed:
    """Adds `update` to the residual `stream` [..., H], if given, and normalises it with `weight + offset` [H]."""
    stream = stream.contiguous()
    if update is not None:
        update = update.contiguous()
    rows = empty_rows(stream.flatten(0, -2)) if with_fp8 else None
    output, stream = _RMSNorm.apply(stream, update, weight, epsilon, offset, rows)
    return Normed(output, stream, rows)
