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
