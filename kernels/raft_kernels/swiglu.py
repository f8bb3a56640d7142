"""SwiGLU in one Triton kernel each way, which can also do an MLP's LoRA products (see `mlp.py`).

LoRA has little arithmetic, but each of its products at the MLP's width would read or write a whole activation.
SwiGLU touches those already, so its kernels do that work in registers.

Sums across programs go through partial results, not atomics, so the same inputs give the same bits.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from raft_kernels import tuning

_SPAN = tl.constexpr(512)  # the columns that a program sweeps in the forward pass, and the rows in the backward pass
_VARYING = ["n_rows", "gate_end", "up_end"]


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(left.to(right.dtype), right, total, input_precision="ieee")  # float32 stays float32, not TF32


@triton.jit
def _only(block: tl.tensor, start: int, end: int) -> tl.tensor:
    """Returns the block [n, R] with zeros outside the ranks from `start` to `end`."""
    ranks = tl.arange(0, block.shape[1])[None, :]
    return tl.where((ranks >= start) & (ranks < end), block, tl.zeros_like(block))


@triton.jit
def _rows_of(matrix_ptr: tl.tensor, first: tl.tensor, ROWS: tl.constexpr, width: int, columns: tl.tensor) -> tl.tensor:
    """Returns pointers to `columns` of ROWS rows. Only the first row's offset takes 64 bits, to save registers."""
    return matrix_ptr + first.to(tl.int64) * width + (tl.arange(0, ROWS)[:, None] * width + columns[None, :])


@triton.jit(do_not_specialize=_VARYING)
def _swiglu_forward_kernel(
    gate_ptr: tl.tensor,  # [T, I] the frozen products
    up_ptr: tl.tensor,
    low_rank_ptr: tl.tensor,  # [T, R] x @ outer.T
    inner_ptr: tl.tensor,
    hidden_ptr: tl.tensor,  # out: [T, I]
    partial_ptr: tl.tensor,  # out: [spans, T, R] hidden @ inner, in down's ranks
    n_rows: int,
    gate_end: int,
    up_end: int,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,  # between gate's rows, and up's: 2 * WIDTH if one product holds both
    LORA_RANKS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BLOCK_ROWS
    real_rows = (first + tl.arange(0, BLOCK_ROWS) < n_rows)[:, None]
    if LORA_RANKS:
        ranks = tl.arange(0, LORA_RANKS)
        low_rank = tl.load(_rows_of(low_rank_ptr, first, BLOCK_ROWS, LORA_RANKS, ranks), mask=real_rows, other=0.0)
        down_low_rank = tl.zeros((BLOCK_ROWS, LORA_RANKS), tl.float32)
    for step in tl.range(0, min(_SPAN, WIDTH), BLOCK_COLUMNS, num_stages=STAGES):
        start = tl.program_id(1) * _SPAN + step
        columns = start + tl.arange(0, BLOCK_COLUMNS)
        real = real_rows & (columns < WIDTH)[None, :]
        gate = tl.load(_rows_of(gate_ptr, first, BLOCK_ROWS, STRIDE, columns), mask=real, other=0.0).to(tl.float32)
        up = tl.load(_rows_of(up_ptr, first, BLOCK_ROWS, STRIDE, columns), mask=real, other=0.0).to(tl.float32)
        if LORA_RANKS:
            inner_ptrs = _rows_of(inner_ptr, start, BLOCK_COLUMNS, LORA_RANKS, ranks)
            inner = tl.load(inner_ptrs, mask=(columns < WIDTH)[:, None], other=0.0)
            gate = _dot(_only(low_rank, 0, gate_end), tl.trans(inner), gate)
            up = _dot(_only(low_rank, gate_end, up_end), tl.trans(inner), up)
        hidden = (gate * tl.sigmoid(gate) * up).to(hidden_ptr.dtype.element_ty)
        tl.store(_rows_of(hidden_ptr, first, BLOCK_ROWS, WIDTH, columns), hidden, mask=real)
        if LORA_RANKS:
            down_low_rank = _dot(hidden, inner, down_low_rank)
    if LORA_RANKS:
        partial_ptrs = _rows_of(partial_ptr, tl.program_id(1) * n_rows + first, BLOCK_ROWS, LORA_RANKS, ranks)
        tl.store(partial_ptrs, _only(down_low_rank, up_end, LORA_RANKS), mask=real_rows)


@triton.jit(do_not_specialize=_VARYING)
def _swiglu_backward_kernel(
    gate_ptr: tl.tensor,  # [T, I] the frozen products
    up_ptr: tl.tensor,
    grad_hidden_ptr: tl.tensor,  # [T, I] through down's frozen weight
    low_rank_ptr: tl.tensor,  # [T, R] x @ outer.T, but in down's ranks grad_output @ outer.T
    inner_ptr: tl.tensor,
    grad_gate_ptr: tl.tensor,  # out: [T, I]
    grad_up_ptr: tl.tensor,
    grad_low_rank_ptr: tl.tensor,  # out: [column blocks, T, up_end]
    grad_inner_ptr: tl.tensor,  # out: [spans, I, R]
    n_rows: int,
    gate_end: int,
    up_end: int,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,  # between gate's rows, and up's: 2 * WIDTH if one product holds both
    LORA_RANKS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    dtype: tl.constexpr = grad_gate_ptr.dtype.element_ty
    start = tl.program_id(0) * BLOCK_COLUMNS
    columns = start + tl.arange(0, BLOCK_COLUMNS)
    if LORA_RANKS:
        ranks = tl.arange(0, LORA_RANKS)
        inner_ptrs = _rows_of(inner_ptr, start, BLOCK_COLUMNS, LORA_RANKS, ranks)
        inner = tl.load(inner_ptrs, mask=(columns < WIDTH)[:, None], other=0.0)
        grad_inner = tl.zeros((BLOCK_COLUMNS, LORA_RANKS), tl.float32)
    for step in tl.range(0, _SPAN, BLOCK_ROWS, num_stages=STAGES):
        first = tl.program_id(1) * _SPAN + step
        real_rows = (first + tl.arange(0, BLOCK_ROWS) < n_rows)[:, None]
        real = real_rows & (columns < WIDTH)[None, :]
        gate = tl.load(_rows_of(gate_ptr, first, BLOCK_ROWS, STRIDE, columns), mask=real, other=0.0).to(tl.float32)
        up = tl.load(_rows_of(up_ptr, first, BLOCK_ROWS, STRIDE, columns), mask=real, other=0.0).to(tl.float32)
        grad_hidden_ptrs = _rows_of(grad_hidden_ptr, first, BLOCK_ROWS, WIDTH, columns)
        grad_hidden = tl.load(grad_hidden_ptrs, mask=real, other=0.0).to(tl.float32)
        if LORA_RANKS:
            low_rank = tl.load(_rows_of(low_rank_ptr, first, BLOCK_ROWS, LORA_RANKS, ranks), mask=real_rows, other=0.0)
            gate_low_rank = _only(low_rank, 0, gate_end)
            up_low_rank = _only(low_rank, gate_end, up_end)
            grad_down_low_rank = _only(low_rank, up_end, LORA_RANKS)
            gate = _dot(gate_low_rank, tl.trans(inner), gate)
            up = _dot(up_low_rank, tl.trans(inner), up)
            grad_hidden = _dot(grad_down_low_rank, tl.trans(inner), grad_hidden)
        sigmoid = tl.sigmoid(gate)
        silu = gate * sigmoid
        hidden = (silu * up).to(dtype)
        grad_up = (grad_hidden * silu).to(dtype)
        grad_gate = (grad_hidden * up * (sigmoid + silu * (1 - sigmoid))).to(dtype)
        tl.store(_rows_of(grad_gate_ptr, first, BLOCK_ROWS, STRIDE, columns), grad_gate, mask=real)
        tl.store(_rows_of(grad_up_ptr, first, BLOCK_ROWS, STRIDE, columns), grad_up, mask=real)
        if LORA_RANKS:
            grad_inner = _dot(tl.trans(hidden), grad_down_low_rank, grad_inner)
            grad_inner = _dot(tl.trans(grad_gate), gate_low_rank, grad_inner)
            grad_inner = _dot(tl.trans(grad_up), up_low_rank, grad_inner)
            zeros = tl.zeros((BLOCK_ROWS, LORA_RANKS), tl.float32)
            grad_low_rank = _dot(grad_gate, inner, zeros)
            grad_low_rank = tl.where(ranks[None, :] < gate_end, grad_low_rank, _dot(grad_up, inner, zeros))
            partial_ptrs = _rows_of(grad_low_rank_ptr, tl.program_id(0) * n_rows + first, BLOCK_ROWS, up_end, ranks)
            tl.store(partial_ptrs, grad_low_rank, mask=real_rows & (ranks < up_end)[None, :])
    if LORA_RANKS:
        grad_inner_ptrs = _rows_of(grad_inner_ptr, tl.program_id(1) * WIDTH + start, BLOCK_COLUMNS, LORA_RANKS, ranks)
        tl.store(grad_inner_ptrs, grad_inner, mask=(columns < WIDTH)[:, None])


def _is_interpreted() -> bool:
    return triton.knobs.runtime.interpret


class KernelLora(NamedTuple):
    """The kernels' LoRA arguments. With these defaults they compute plain SwiGLU."""

    low_rank: Tensor | None = None  # [T, R]
    inner: Tensor | None = None  # [I, R]
    gate_end: int = 0
    up_end: int = 0


class _Blocks(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


def _blocks(gate: Tensor, ranks: int) -> _Blocks:
    """Returns the largest blocks that spill no register. A test compiles each for every GPU."""
    major = tuning.card_of(gate.device).major
    if _is_interpreted():  # its time goes by the number of blocks
        return _Blocks(256, 128, warps=4, stages=1)
    if ranks == 0:
        return _Blocks(16, 256, warps=8, stages=1)
    if gate.dtype == torch.float32:
        return _Blocks(16, 16, warps=8, stages=1)
    if ranks == 16 and major < 10:  # the paper's rank
        return _Blocks(64, 64, warps=4, stages=3)
    if ranks == 16 and major == 10:
        return _Blocks(64, 64, warps=8, stages=3)
    if major < 10:
        return _Blocks(32, 64, warps=4, stages=2)
    return _Blocks(16, 64, warps=4, stages=2)


def _options(gate: Tensor, lora: KernelLora) -> dict[str, int]:
    """Returns the arguments that both kernels take by keyword."""
    ranks = 0 if lora.inner is None else lora.inner.shape[1]
    blocks = _blocks(gate, ranks)
    return {
        "n_rows": len(gate),
        "gate_end": lora.gate_end,
        "up_end": lora.up_end,
        "WIDTH": gate.shape[1],
        "STRIDE": gate.stride(0),
        "LORA_RANKS": ranks,
        "BLOCK_ROWS": blocks.rows,
        "BLOCK_COLUMNS": blocks.columns,
        "STAGES": blocks.stages,
        "num_warps": blocks.warps,
    }


def swiglu_forward(gate: Tensor, up: Tensor, lora: KernelLora) -> tuple[Tensor, Tensor]:
    """Returns the hidden activation [T, I], and its product with down's A [T, R]. Gate and up have equal strides."""
    n_rows, width = gate.shape
    options = _options(gate, lora)
    n_spans = triton.cdiv(width, _SPAN.value)
    hidden = gate.new_empty(n_rows, width)
    partial = gate.new_empty(n_spans, n_rows, options["LORA_RANKS"], dtype=torch.float32)
    grid = (triton.cdiv(n_rows, options["BLOCK_ROWS"]), n_spans)
    _swiglu_forward_kernel[grid](gate, up, lora.low_rank, lora.inner, hidden, partial, **options)
    return hidden, partial.sum(0).to(gate.dtype)


def swiglu_backward(
    gate: Tensor, up: Tensor, grad_hidden: Tensor, grad_gate: Tensor, grad_up: Tensor, lora: KernelLora
) -> tuple[Tensor, Tensor]:
    """Fills `grad_gate` and `grad_up`, which have gate's strides.

    Returns the gradients of the low ranks [T, R], and of `inner` [I, R] in float32.
    """
    n_rows, width = gate.shape
    options = _options(gate, lora)
    n_blocks = triton.cdiv(width, options["BLOCK_COLUMNS"])
    n_spans = triton.cdiv(n_rows, _SPAN.value)
    grad_low_rank = gate.new_empty(n_blocks, n_rows, lora.up_end, dtype=torch.float32)
    grad_inner = gate.new_empty(n_spans, width, options["LORA_RANKS"], dtype=torch.float32)
    _swiglu_backward_kernel[(n_blocks, n_spans)](
        gate, up, grad_hidden, lora.low_rank, lora.inner, grad_gate, grad_up, grad_low_rank, grad_inner, **options
    )
    grad_low_rank = grad_low_rank.sum(0).to(gate.dtype)
    grad_low_rank = nn.functional.pad(grad_low_rank, (0, options["LORA_RANKS"] - lora.up_end))
    return grad_low_rank, grad_inner.sum(0)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        hidden, _ = swiglu_forward(gate, up, KernelLora())
        return hidden

    @staticmethod
    def backward(ctx: Any, grad_hidden: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = torch.empty_like(gate)
        grad_up = torch.empty_like(up)
        swiglu_backward(gate, up, grad_hidden.contiguous(), grad_gate, grad_up, KernelLora())
        return grad_gate, grad_up


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns `silu(gate) * up`, for two tensors [T, I]."""
    return _SwiGLU.apply(gate.contiguous(), up.contiguous())
