"""Matrix products that are summed in float32, whatever the dtype of their factors."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


def cpu_has_bfloat16() -> bool:
    """Whether this CPU multiplies bf16 natively, as Zen 4 and Xeons with AMX do. oneDNN only emulates it on others."""
    is_native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return is_native and torch.ops.mkldnn._is_mkldnn_bf16_supported()


@contextmanager
def products_as_precise_as(like: Tensor) -> Iterator[None]:
    """If `like` is bf16 on a CPU, float32 products within the block may round their factors to bf16.

    A CPU's bf16 product has no float32 output, and this stands in for it. oneDNN then takes the products over from
    MKL, at twice the speed or more. Their sums stay float32.
    """
    if not like.is_cpu or like.dtype != torch.bfloat16:
        yield
        return
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = settings.fp32_precision
    settings.fp32_precision = "bf16"
    try:
        yield
    finally:
        settings.fp32_precision = before


def float32_product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """Returns `left @ right` in float32. Rounding it to bf16 would lose RAFT's small reasoning term."""
    if not left.is_cuda or left.dtype == torch.float32:
        with products_as_precise_as(left):
            return torch.mm(left.float(), right.float(), out=out)
    if out is None:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.mm(left, right, out_dtype=torch.float32, out=out)


def add_float32_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Adds `left @ right` to the float32 `total` in place, and returns it."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    return total.addmm_(left.float(), right.float())
