"""FP8 products written out in float32. The check before the first step compares the real ones with these."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from raft_fast.errors import UserError
from raft_fast.model.frozen import FP8Linear, fp8_weights
from raft_kernels.frozen import FP8Weight

_N_ROWS = 48
_MOST_PRODUCT_ERROR = 0.02  # of a row: several times the rounding of its sum to bf16
_NEAR_A_TIE = 2**-8  # relative to the value. Ada rounds through float16, and may then take the other neighbour


def _rounded(x: Tensor) -> Tensor:
    """Returns the float32 values that `x` [..., K] has in E4M3, with a scale for each row."""
    x = x.float()
    scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return (x / scales).to(torch.float8_e4m3fn).float() * scales


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(matrix)
        return (_rounded(x) @ matrix.T).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        [matrix] = ctx.saved_tensors
        return (_rounded(grad) @ matrix).to(grad.dtype), None


class _EmulatedLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        product = _Product.apply(x, self.weight)
        return product if self.bias is None else product + self.bias


def emulated(model: nn.Module) -> Any:
    """Returns a copy of a model, with or without an adapter, whose FP8 products are emulated."""
    replacements: dict[int, Any] = {}
    for layer in model.modules():
        if isinstance(layer, FP8Linear):
            plain = _EmulatedLinear(layer.in_features, layer.out_features, bias=False, device="meta")
            plain.weight = nn.Parameter(layer.frozen.values.float() * layer.frozen.scale, requires_grad=False)
            plain.bias = layer.bias
            replacements[id(layer)] = plain
    return copy.deepcopy(model, replacements)


def _own_rows(weight: FP8Weight, x: Tensor) -> Tensor:
    """Returns the float32 values to which the weight's own quantiser rounds `x`. Raises unless they are the nearest."""
    rows = weight.quantize_rows(x)
    values = rows.values.float() * rows.scales
    allowed = (_rounded(x) - x).abs() + _NEAR_A_TIE * x.abs()
    if ((values - x).abs() > allowed).any():
        raise UserError("it does not round each row to the nearest FP8 values")
    return values


def _check_product(actual: Tensor, expected: Tensor) -> None:
    errors = (actual.float() - expected).norm(dim=1) / expected.norm(dim=1)
    error = errors.nan_to_num(torch.inf).max()
    if error > _MOST_PRODUCT_ERROR:
        raise UserError(f"its FP8 products differ from a plain emulation by {error:.1e}")


@torch.no_grad()
def check_fp8_products(model: nn.Module, dtype: torch.dtype) -> None:
    """Runs each FP8 weight both ways on random rows, and raises a UserError if a row is wrong.

    The rows span six powers of ten, as the gradients of answers and traces do. A weight's gradient would hide the
    small ones.
    """
    for weight in fp8_weights(model):
        matrix = weight.values.float() * weight.scale
        sizes = torch.logspace(3, -3, _N_ROWS, device=matrix.device)[:, None]
        x = (sizes * torch.randn(_N_ROWS, matrix.shape[1], device=matrix.device)).to(dtype)
        grad = (sizes * torch.randn(_N_ROWS, matrix.shape[0], device=matrix.device)).to(dtype)
        bias = 0 if weight.bias is None else weight.bias
        _check_product(weight.forward(x), _own_rows(weight, x) @ matrix.T + bias)
        _check_product(weight.backward(grad), _own_rows(weight, grad) @ matrix)
