"""Rounds a matrix to FP8, with a scale for each row, in one Triton kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from raft_kernels import fp8
from raft_kernels.fp8 import E4M3, FP8Rows

_BLOCK_ELEMENTS = 4096
_INTERPRETED_BLOCK_ELEMENTS = 2**16  # the interpreter's time goes by the number of blocks
_LARGEST = tl.constexpr(fp8.LARGEST)
_SMALLEST_PEAK = tl.constexpr(fp8.SMALLEST_PEAK)
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def scale_of(peak: tl.tensor) -> tl.tensor:
    return tl.maximum(peak, _SMALLEST_PEAK) / _LARGEST


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    """Rounds float32 values of at most 448 to the nearest E4M3."""
    if _IS_INTERPRETED:
        # The interpreter's cast halves a value that rounds up to a power of two, so it is given rounded values.
        # Adding a number 2^20 times as large leaves float32 just three bits of x's mantissa.
        power_of_two = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        large = tl.maximum(power_of_two, 2.0**-6) * (1.5 * 2**20)
        x = (x + large) - large
    return x.to(tl.float8e4nv)


@triton.jit(do_not_specialize=["n_rows"])
def _quantize_kernel(
    x_ptr: tl.tensor,  # [T, WIDTH]
    values_ptr: tl.tensor,  # out: [T, WIDTH]
    scales_ptr: tl.tensor,  # out: [T]
    n_rows: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """An MLP's row does not fit the registers, so it is read twice. It is small enough to stay in the L2 cache."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    peaks = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        real = (rows < n_rows) & (columns < WIDTH)
        x = tl.load(x_ptr + rows * WIDTH + columns, mask=real, other=0.0)
        peaks = tl.maximum(peaks, tl.abs(x.to(tl.float32)))
    scales = scale_of(tl.max(peaks, 1, keep_dims=True))
    tl.store(scales_ptr + rows, scales, mask=rows < n_rows)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        real = (rows < n_rows) & (columns < WIDTH)
        x = tl.load(x_ptr + rows * WIDTH + columns, mask=real, other=0.0)
        tl.store(values_ptr + rows * WIDTH + columns, to_e4m3(x.to(tl.float32) / scales), mask=real)


def empty_rows(like: Tensor) -> FP8Rows:
    """Returns room for `like` [T, K] in FP8."""
    return FP8Rows(like.new_empty(like.shape, dtype=E4M3), like.new_empty(len(like), 1, dtype=torch.float32))


def quantize_rows(x: Tensor) -> FP8Rows:
    """Rounds `x` [T, K] to FP8, with a scale for each row."""
    n_rows, width = x.shape
    block = _INTERPRETED_BLOCK_ELEMENTS if _IS_INTERPRETED else _BLOCK_ELEMENTS
    columns = min(triton.next_power_of_2(width), _BLOCK_ELEMENTS)
    rows = block // columns
    output = empty_rows(x)
    grid = (triton.cdiv(n_rows, rows),)
    with torch.cuda.device_of(x):  # a local teacher's layers may lie on several GPUs
        _quantize_kernel[grid](x.contiguous(), output.values, output.scales, n_rows, width, rows, columns, num_warps=8)
    return output
