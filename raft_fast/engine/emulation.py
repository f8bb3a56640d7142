"""FP8 products written out in float32. The check before the first step compares the real ones with these."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from raft_fast.model.frozen import FP8Linear, fp8_weights

_N_ROWS = 48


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


def _worst_row_error(actual: Tensor, expected: Tensor) -> Tensor:
    errors = (actual.float() - expected).norm(dim=1) / expected.norm(dim=1)
    return errors.nan_to_num(torch.inf).max()


@torch.no_grad()
def worst_product_error(model: nn.Module, dtype: torch.dtype) -> float:
    """Runs each FP8 weight both ways on random rows, and returns the largest relative error of a row.

    The rows span six powers of ten, as the gradients of answers and traces do.
    """
    errors = [0.0]
    for weight in fp8_weights(model):
        matrix = weight.values.float() * weight.scale
        sizes = torch.logspace(3, -3, _N_ROWS, device=matrix.device)[:, None]
        x = (sizes * torch.randn(_N_ROWS, matrix.shape[1], device=matrix.device)).to(dtype)
        grad = (sizes * torch.randn(_N_ROWS, matrix.shape[0], device=matrix.device)).to(dtype)
        bias = 0 if weight.bias is None else weight.bias
        errors.append(float(_worst_row_error(weight.forward(x), _rounded(x) @ matrix.T + bias)))
        errors.append(float(_worst_row_error(weight.backward(grad), _rounded(grad) @ matrix)))
    return max(errors)
