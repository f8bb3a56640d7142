"""Frozen linear layers with LoRA, in fewer passes over memory than peft makes.

peft casts the input to the adapter's float32, and scales and adds at the output's width. Here only the small matrices
are cast and scaled. Layers that read one input have their ranks side by side, and so share one pass over it each way.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raft_kernels.fp8 import FP8Rows
from raft_kernels.frozen import FrozenWeight, LowRank
from raft_kernels.products import float32_product

MOST_MLP_RANKS = 64  # of a fused MLP's three adapters together; more would not fit its kernel's registers
_ALIGNMENT_BYTES = 16  # of a row, for cuBLAS's fast kernels; rank 4 in bf16 has 8


class Lora(NamedTuple):
    """One layer's adapter, which adds `x @ a.T @ b.T`. The rank is 0 for a layer that has none."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank], already scaled


class Projection(NamedTuple):
    """Frozen weights that read one input, with their adapters joined. `join_projection` makes one."""

    weights: tuple[FrozenWeight, ...]
    matrices: tuple[Tensor, ...] = ()  # A [R, in], then each weight's B [out, R]. These get the gradients
    cast: tuple[Tensor, ...] = ()  # the same in the input's dtype


def cast_all(matrices: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    return tuple(matrix.detach().to(dtype).contiguous() for matrix in matrices)


def join_projection(weights: Sequence[FrozenWeight], loras: Sequence[Lora], dtype: torch.dtype) -> Projection:
    """Joins the adapters of layers that read one input of that `dtype`.

    There is a weight for each adapter, or one weight that holds all the layers' rows.
    """
    rank = sum(len(lora.a) for lora in loras)
    if rank == 0:
        return Projection(tuple(weights))
    padding = -rank % (_ALIGNMENT_BYTES // dtype.itemsize)
    a = torch.cat([lora.a for lora in loras])
    b = torch.block_diag(*[lora.b for lora in loras])  # each B is zero in the others' ranks
    a = nn.functional.pad(a, (0, 0, 0, padding))
    b = nn.functional.pad(b, (0, padding))
    matrices = (a, *b.split([weight.out_features for weight in weights]))
    return Projection(tuple(weights), matrices, cast_all(matrices, dtype))


def input_gradient(weights: Sequence[FrozenWeight], grads: Sequence[Tensor], term: LowRank | None) -> Tensor:
    """Returns the sum of each `grad @ W`, and of LoRA's term."""
    total = weights[0].backward(grads[0], term)
    for weight, grad in zip(weights[1:], grads[1:], strict=True):
        total = weight.backward(grad, total)
    return total


class _FrozenLinears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, x_fp8: FP8Rows | None, weights: Sequence[FrozenWeight]) -> tuple[Tensor, ...]:
        ctx.weights = weights
        return tuple(weight.forward(x, x_fp8=x_fp8) for weight in weights)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None, None]:
        return input_gradient(ctx.weights, grad_outputs, None), None, None


class _LoraLinears(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dropped: Tensor | None, x_fp8: FP8Rows | None, projection: Projection, *matrices: Tensor
    ) -> tuple[Tensor, ...]:
        """`matrices` are the projection's own, and are passed only to receive their gradients."""
        a, *bs = projection.cast
        lora_input = x if dropped is None else dropped
        low_rank = lora_input @ a.T
        ctx.save_for_backward(lora_input, low_rank, a, *bs)
        ctx.weights = projection.weights
        ctx.has_dropout = dropped is not None
        outputs = []
        for weight, b in zip(projection.weights, bs, strict=True):
            outputs.append(weight.forward(x, LowRank(low_rank, b.T), x_fp8))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        lora_input, low_rank, a, *bs = ctx.saved_tensors
        grad_low_rank = grad_outputs[0] @ bs[0]
        for grad_output, b in zip(grad_outputs[1:], bs[1:], strict=True):
            grad_low_rank.addmm_(grad_output, b)

        grad_x = None
        grad_dropped = None
        if ctx.needs_input_grad[0] and ctx.has_dropout:
            grad_x = input_gradient(ctx.weights, grad_outputs, None)
            grad_dropped = grad_low_rank @ a
        elif ctx.needs_input_grad[0]:
            grad_x = input_gradient(ctx.weights, grad_outputs, LowRank(grad_low_rank, a))

        grad_a = float32_product(grad_low_rank.T, lora_input)
        # Transposed twice, since a CPU is 3 times as fast this way.
        grad_bs = [float32_product(low_rank.T, grad_output).T for grad_output in grad_outputs]
        return grad_x, grad_dropped, None, None, grad_a, *grad_bs


def lora_linears(
    x: Tensor, projection: Projection, dropped: Tensor | None = None, x_fp8: FP8Rows | None = None
) -> list[Tensor]:
    """Returns each weight's output [..., out] for `x` [..., in], with LoRA's term added.

    The adapters read `dropped` in place of `x`, if it is given. `x_fp8` is `x` in FP8, if the caller has that already.
    """
    flat = x.reshape(-1, x.shape[-1])
    if dropped is not None:
        dropped = dropped.reshape(flat.shape)
    if projection.matrices:
        outputs = _LoraLinears.apply(flat, dropped, x_fp8, projection, *projection.matrices)
    else:
        outputs = _FrozenLinears.apply(flat, x_fp8, projection.weights)
    return [output.view(*x.shape[:-1], output.shape[-1]) for output in outputs]
