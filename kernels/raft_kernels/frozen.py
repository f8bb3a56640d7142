"""A frozen weight W [out, in] with its bias, in three forms: plain, NF4 and FP8.

Each gives `x @ W.T` and `grad @ W` through a library call. No kernel of ours reads a frozen weight.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from raft_kernels import fp8
from raft_kernels.fp8 import FP8Rows


class LowRank(NamedTuple):
    """LoRA's term `left @ right`, not yet multiplied out. Each form adds it in the way that moves the least memory."""

    left: Tensor  # [T, R]
    right: Tensor  # [R, width]


class FrozenWeight(Protocol):
    out_features: int

    def forward(self, x: Tensor, addend: LowRank | None = None, x_fp8: FP8Rows | None = None) -> Tensor:
        """Returns `x @ W.T + bias + addend`. `x_fp8` is `x` in FP8, if the caller has that already."""

    def backward(self, grad: Tensor, addend: LowRank | Tensor | None = None) -> Tensor:
        """Returns `grad @ W + addend`. It may overwrite the addend."""


class PlainWeight:
    """The product adds itself to LoRA's term, so that their sum is rounded once."""

    def __init__(self, weight: Tensor, bias: Tensor | None, out_features: int) -> None:
        self.weight = weight
        self.bias = bias
        self.out_features = out_features

    def matrix(self, dtype: torch.dtype) -> Tensor:
        return self.weight

    def forward(self, x: Tensor, addend: LowRank | None = None, x_fp8: FP8Rows | None = None) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        if addend is None:
            return nn.functional.linear(x, self.matrix(x.dtype), bias)
        total = nn.functional.linear(addend.left, addend.right.T, bias)
        return total.addmm_(x, self.matrix(x.dtype).T)

    def backward(self, grad: Tensor, addend: LowRank | Tensor | None = None) -> Tensor:
        if addend is None:
            return grad @ self.matrix(grad.dtype)
        if isinstance(addend, LowRank):
            addend = addend.left @ addend.right
        return addend.addmm_(grad, self.matrix(grad.dtype))


class NF4Weight(PlainWeight):
    """bitsandbytes' 4 bits. The matrix is made for one product, and freed after it."""

    def __init__(self, layer: nn.Linear) -> None:
        """`layer` is a `bitsandbytes.nn.Linear4bit`."""
        super().__init__(layer.weight, layer.bias, layer.out_features)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(self.weight.data, self.weight.quant_state).to(dtype)  # type: ignore[attr-defined]


class FP8Weight:
    """E4M3 values with one scale for the matrix, so that it and its transpose hold the same numbers."""

    def __init__(self, values: Tensor, scale: Tensor, bias: Tensor | None) -> None:
        self.values = values  # [out, in]
        self.scale = scale  # [] float32
        self.bias = bias
        self.out_features, in_features = values.shape
        # Beside a scale for each token, a GPU wants one for each column, even if all are equal.
        self._out_scales = scale.repeat(1, self.out_features)
        self._in_scales = scale.repeat(1, in_features)
        self._keeps_transpose = False
        self._transpose: Tensor | None = None
        self.quantize_rows: Callable[[Tensor], FP8Rows] = fp8.quantize_rows
        if values.is_cuda:
            from raft_kernels import fp8_triton

            self.quantize_rows = fp8_triton.quantize_rows

    @classmethod
    def of(cls, matrix: Tensor, bias: Tensor | None = None) -> "FP8Weight":
        """Rounds `matrix` [out, in] to FP8."""
        scale = fp8.scale_of(matrix.abs().amax())
        values = (matrix.float() / scale).to(fp8.E4M3, memory_format=torch.contiguous_format)
        return cls(values, scale, bias)

    def keep_transpose(self, keep: bool) -> None:
        """Sets whether the backward pass keeps the transpose that it makes. If not, one that is kept is freed now."""
        self._keeps_transpose = keep
        if not keep:
            self._transpose = None

    def _column_major(self) -> Tensor:
        """Returns W stored by columns: Hopper multiplies FP8 only as row-major by column-major."""
        transpose = self._transpose
        if transpose is None:
            transpose = self.values.T.contiguous()
        self._transpose = transpose if self._keeps_transpose else None
        return transpose.T

    def forward(self, x: Tensor, addend: LowRank | None = None, x_fp8: FP8Rows | None = None) -> Tensor:
        if x_fp8 is None:
            x_fp8 = self.quantize_rows(x)
        takes_bias = x.dtype == torch.bfloat16  # on a GPU, a float32 product takes none
        bias = self.bias if takes_bias else None
        product = fp8.scaled_product(x_fp8, self.values.T, self._out_scales, x.dtype, bias, fast_accumulation=True)
        if self.bias is not None and not takes_bias:
            product += self.bias
        return _plus(product, addend)

    def backward(self, grad: Tensor, addend: LowRank | Tensor | None = None) -> Tensor:
        grad_fp8 = self.quantize_rows(grad)
        weight = self._column_major()
        product = fp8.scaled_product(grad_fp8, weight, self._in_scales, grad.dtype)
        return _plus(product, addend)


def _plus(product: Tensor, addend: LowRank | Tensor | None) -> Tensor:
    """The scaled product cannot add into its output, so the addend is added afterwards, in place."""
    if addend is None:
        return product
    if isinstance(addend, LowRank):
        return product.addmm_(addend.left, addend.right)
    return product.add_(addend)
