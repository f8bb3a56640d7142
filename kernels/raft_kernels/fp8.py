"""FP8 (E4M3) with a scale for each token, in PyTorch. `fp8_triton.py` does the same in one kernel.

One scale for a whole tensor would lose RAFT's reasoning term: a trace token's gradient is about 1e-5 of an answer
token's, which is below E4M3's range.
"""

from typing import NamedTuple

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
LARGEST = 448.0  # of E4M3
SMALLEST_PEAK = 1e-30  # a row of zeros needs a scale above 0
ALIGNMENT = 16  # a GPU multiplies only matrices whose widths this divides

_CPU_TAKES_ROW_SCALES = torch.__version__ >= "2.14"  # 2.11 takes only one scale a tensor there


class FP8Rows(NamedTuple):
    """A matrix that is `values * scales`."""

    values: Tensor  # [T, K] E4M3
    scales: Tensor  # [T, 1] float32


def scale_of(peak: Tensor) -> Tensor:
    """Returns the float32 scale that takes `peak` to `LARGEST`. No value then overflows, so none needs a clamp."""
    return peak.float().clamp(min=SMALLEST_PEAK) / LARGEST


def quantize_rows(x: Tensor) -> FP8Rows:
    """Rounds `x` [T, K] to FP8, with a scale for each row."""
    scales = scale_of(x.abs().amax(1, keepdim=True))
    values = (x / scales).to(E4M3, memory_format=torch.contiguous_format)
    return FP8Rows(values, scales)


def scaled_product(
    left: FP8Rows,
    right: Tensor,
    column_scales: Tensor,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    fast_accumulation: bool = False,
) -> Tensor:
    """Returns `left @ (right * column_scales) + bias` in `dtype`, for `right` [K, N] in E4M3 and scales [1, N]."""
    if right.is_cpu and not _CPU_TAKES_ROW_SCALES:
        product = left.values.float() @ right.float()
        product *= left.scales * column_scales
        if bias is not None:
            product += bias
        return product.to(dtype)
    return torch._scaled_mm(
        left.values, right, left.scales, column_scales, bias=bias, out_dtype=dtype, use_fast_accum=fast_accumulation
    )
