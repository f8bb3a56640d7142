"""FP8 training as one would write it down: round to E4M3's grid, and multiply in float64.

It shares no code with the package, and uses neither torch's cast nor its scaled product.
"""

import re

import torch

_CODES = torch.arange(127)  # the last one is NaN
GRID = torch.where(_CODES < 8, _CODES * 2.0**-9, (8 + _CODES % 8) * 2.0 ** (_CODES // 8 - 10)).double()
JOINED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


def rounded(x, dims=-1):
    """The nearest E4M3 values, ties to even, with the largest along `dims` at 448."""
    x, grid = x.double(), GRID.to(x.device)
    scale = x.abs().amax(dims, keepdim=True).clamp(min=1e-300) / 448
    size = (x / scale).abs().contiguous()
    middles = (grid[1:] + grid[:-1]) / 2
    lower, upper = torch.bucketize(size, middles), torch.bucketize(size, middles, right=True)
    return grid[torch.where(lower % 2 == 0, lower, upper)] * x.sign() * scale


class Product(torch.autograd.Function):
    """`x @ matrix.T`, for a matrix that is rounded already."""

    @staticmethod
    def forward(ctx, x, matrix):
        ctx.matrix = matrix
        return (rounded(x) @ matrix.T).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return (rounded(grad) @ ctx.matrix).to(grad.dtype), None


def _emulate(layers, is_one_product):
    matrix = rounded(torch.cat([layer.weight.detach() for layer in layers]), (0, 1))
    widths, outputs = [layer.out_features for layer in layers], []

    def forward(index, x):
        if not is_one_product:
            output = Product.apply(x, matrix.split(widths)[index])
        else:  # the first layer is called first
            outputs[:] = outputs if index else Product.apply(x, matrix).split(widths, -1)
            output = outputs[index].contiguous()
        return output if layers[index].bias is None else output + layers[index].bias

    for index, layer in enumerate(layers):
        layer.forward = lambda x, index=index: forward(index, x)


def emulate(model, joins_products=False):
    """Makes the language model's projections multiply in FP8. q, k and v share a scale, and so do gate and up.

    With `joins_products`, their gradients share each token's scale too.
    """
    for name, module in model.named_modules():
        if re.search(r"layers\.\d+\.\w+$", name) and "vis" not in name:
            children = {key: getattr(each, "base_layer", each) for key, each in module.named_children()}
            linears = {key: each for key, each in children.items() if type(each) is torch.nn.Linear}
            for names in JOINED:
                if linears.keys() >= set(names):
                    _emulate([linears.pop(each) for each in names], joins_products)
            for layer in linears.values():
                _emulate([layer], False)
    return model
