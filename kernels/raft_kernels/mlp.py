"""A whole SwiGLU MLP with LoRA: the frozen products around one Triton kernel each way.

The three adapters lie side by side along one axis of R LoRA ranks, padded to a power of two: gate, up, down.

    outer [R, H] = [A_gate; A_up; B_down.T]     at the model's width, for library calls
    inner [I, R] = [B_gate, B_up, A_down.T]     at the MLP's width, for the kernels
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor, nn

from raft_kernels.fp8 import FP8Rows
from raft_kernels.frozen import FrozenWeight, LowRank
from raft_kernels.lora import Lora, cast_all, input_gradient
from raft_kernels.products import add_float32_product, float32_product
from raft_kernels.swiglu import KernelLora, swiglu_backward, swiglu_forward

_FEWEST_RANKS = 16  # that tl.dot takes


class MLP(NamedTuple):
    """An MLP's frozen weights, with its adapters joined. `join_mlp` makes one."""

    gate_and_up: tuple[FrozenWeight, ...]  # two weights, or one that holds the rows of both
    down: FrozenWeight
    matrices: tuple[Tensor, ...]  # outer and inner. These get the gradients
    cast: tuple[Tensor, ...]  # the same in the input's dtype
    gate_end: int  # where gate's ranks end, and up's begin
    up_end: int


def join_mlp(weights: Sequence[FrozenWeight], gate: Lora, up: Lora, down: Lora, dtype: torch.dtype) -> MLP:
    """Joins an MLP's adapters, of at most `MOST_MLP_RANKS` in all, for that `dtype`. Down's weight comes last."""
    outer = torch.cat([gate.a, up.a, down.b.T])
    inner = torch.cat([gate.b, up.b, down.a.T], 1)
    padding = max(_FEWEST_RANKS, triton.next_power_of_2(len(outer))) - len(outer)
    outer = nn.functional.pad(outer, (0, 0, 0, padding))
    inner = nn.functional.pad(inner, (0, padding))
    matrices = (outer, inner)
    gate_end = len(gate.a)
    return MLP(tuple(weights[:-1]), weights[-1], matrices, cast_all(matrices, dtype), gate_end, gate_end + len(up.a))


def _halves(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns gate's and up's [T, I], from those two or from one [T, 2 * I]."""
    if len(tensors) == 1:
        return tensors[0].chunk(2, dim=1)
    return tensors


class _LoraMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, x_fp8: FP8Rows | None, mlp: MLP, *matrices: Tensor) -> Tensor:
        """`matrices` are the MLP's own, and are passed only to receive their gradients."""
        outer, inner = mlp.cast
        products = [weight.forward(x, x_fp8=x_fp8) for weight in mlp.gate_and_up]
        gate, up = _halves(products)
        low_rank = x @ outer.T
        hidden, down_low_rank = swiglu_forward(gate, up, KernelLora(low_rank, inner, mlp.gate_end, mlp.up_end))
        ctx.save_for_backward(x, low_rank, down_low_rank, *products)
        ctx.mlp = mlp
        return mlp.down.forward(hidden, LowRank(down_low_rank, outer))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, low_rank, down_low_rank, *products = ctx.saved_tensors
        mlp: MLP = ctx.mlp
        outer, inner = mlp.cast
        gate, up = _halves(products)
        grad_hidden = mlp.down.backward(grad_output)

        # The kernel reads gate's and up's ranks of the input, and down's ranks of the output's gradient.
        grad_down_low_rank = grad_output @ outer.T
        low_rank_and_grad = torch.cat([low_rank[:, : mlp.up_end], grad_down_low_rank[:, mlp.up_end :]], 1)
        lora = KernelLora(low_rank_and_grad, inner, mlp.gate_end, mlp.up_end)
        grad_products = [torch.empty_like(product) for product in products]
        grad_gate, grad_up = _halves(grad_products)
        grad_low_rank, grad_inner = swiglu_backward(gate, up, grad_hidden, grad_gate, grad_up, lora)
        del grad_hidden  # it is as large as an activation

        grad_outer = float32_product(grad_low_rank.T, x)
        grad_outer = add_float32_product(grad_outer, down_low_rank.T, grad_output)
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = input_gradient(mlp.gate_and_up, grad_products, LowRank(grad_low_rank, outer))
        return grad_x, None, None, grad_outer, grad_inner


def lora_mlp(x: Tensor, mlp: MLP, x_fp8: FP8Rows | None = None) -> Tensor:
    """Returns `down(silu(gate(x)) * up(x))`, [T, H] in and out. `x_fp8` is `x` in FP8, if the caller has that already.

    The hidden activation is not saved: the backward kernel computes it again from gate and up.
    """
    return _LoraMLP.apply(x, x_fp8, mlp, *mlp.matrices)
