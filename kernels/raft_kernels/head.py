"""Computes token log-probabilities and their gradients one tile of the logits at a time, on any back end.

Let p be the probability of a row's target y, and q the softmax over all its other tokens. Then

    d log p / d hidden = (1 - p) * (weight[y] - q @ weight).

That does not depend on the upstream gradient, so the forward pass computes it, and a frozen head costs two matrix
products in all. A trained head recomputes its tiles in the backward pass, unless `trained_head` keeps them.

`implementation` is always one of the modules `tile_torch`, `tile_triton` and `tile_cublas`.
"""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from raft_kernels.products import add_float32_product
from raft_kernels.tile import LOWEST_SHIFT, RunningSums, Tile
from raft_kernels.tiling import Tiling


class HeadOutput(NamedTuple):
    logprobs: Tensor  # [N] log p
    nontarget_probability: Tensor  # [N] 1 - p
    nontarget_logsumexp: Tensor  # [N] over all logits but the target's
    hidden_gradient: Tensor  # [N, H] d log p / d hidden; [N, 0] if it was not asked for
    target_slope: Tensor  # [N] the derivative of the soft cap at the target's logit


class KeptTiles(NamedTuple):
    """The exponentiated logits, saved by the forward pass for the weight's gradient."""

    exponentials: Tensor  # [N, V padded to `COLUMN_MULTIPLE`] exp(z - shift) * slope, and 0 at the target
    shifts: list[tuple[slice, Tensor]]  # each span of columns, with the shift [N] that it was stored under


def _accumulate_columns(
    implementation: ModuleType, tiling: Tiling, columns: slice, sums: RunningSums, kept: KeptTiles | None
) -> None:
    """Adds one span of the vocabulary to the running sums of all rows."""
    for rows, tile in tiling.tiles(columns):
        scratch = None
        if kept:
            scratch = kept.exponentials[rows, columns][:, : len(tile.weight)]
        elif sums.weighted is not None:
            scratch = tiling.scratch(tile)
        implementation.accumulate(tile, sums[rows], scratch)
        if sums.weighted is not None and scratch is not None:
            add_float32_product(sums.weighted[rows], scratch, tile.weight)
    if kept:
        kept.shifts.append((columns, sums.shift.clone()))


def _sum_over_vocabulary(
    implementation: ModuleType, head: Tile, scratch_bytes: int | None, with_weighted: bool, kept: KeptTiles | None
) -> RunningSums:
    """Returns the sums over all columns. The scratch memory is freed on return."""
    tiling = Tiling(head, implementation, scratch_bytes)
    n_rows = len(head.hidden)
    shift = head.hidden.new_full((n_rows,), LOWEST_SHIFT, dtype=torch.float32)
    weighted = shift.new_zeros(n_rows, tiling.hidden_size) if with_weighted else None
    sums = RunningSums(shift, torch.zeros_like(shift), weighted, torch.zeros_like(shift))
    for columns in tiling.column_spans():
        _accumulate_columns(implementation, tiling, columns, sums, kept)
    return sums


def head_forward(
    implementation: ModuleType,
    head: Tile,
    scratch_bytes: int | None,
    with_hidden_gradient: bool,
    kept: KeptTiles | None = None,
) -> HeadOutput:
    """Runs the forward pass of `head`, which describes all [N, V] logits. Fills `kept`, if it is given.

    A row with a negative target is ignored: its log-probability and its gradient are 0.
    """
    sums = _sum_over_vocabulary(implementation, head, scratch_bytes, with_hidden_gradient, kept)
    is_ignored = head.targets < 0

    log_odds = (sums.target_logit - sums.shift) - sums.sum_exp.log()
    log_odds.masked_fill_(is_ignored, torch.inf)
    logprobs = torch.nn.functional.logsigmoid(log_odds)
    nontarget_probability = torch.sigmoid(-log_odds)

    sums.sum_exp.masked_fill_(sums.sum_exp == 0, 1.0)  # where no other token has any probability
    nontarget_logsumexp = sums.shift + sums.sum_exp.log()
    if head.softcap is None:
        target_slope = torch.ones_like(logprobs)
    else:
        target_slope = 1 - (sums.target_logit / head.softcap).square()

    if sums.weighted is None:
        gradient = logprobs.new_empty(len(logprobs), 0)
    else:
        scale = head.logit_scale * nontarget_probability
        gradient = sums.weighted[:, : head.hidden.shape[1]].contiguous()
        gradient.mul_((-scale / sums.sum_exp)[:, None])
        gradient.addcmul_(head.weight[head.targets.clamp(min=0)], (scale * target_slope)[:, None])
        gradient.masked_fill_(is_ignored[:, None], 0.0)
    return HeadOutput(logprobs, nontarget_probability, nontarget_logsumexp, gradient, target_slope)


def float16_unit(values: Tensor) -> Tensor:
    """Returns the power of two to divide `values` by, so that the largest lies near 2^14, high in float16's range."""
    floor = values.new_full((1,), 1e-30)  # for values that are empty, or all 0
    largest = torch.cat([values.abs().flatten(), floor]).amax()
    exponent = largest.log2().ceil() - 14
    return exponent.exp2()


def head_backward(
    implementation: ModuleType, head: Tile, scratch_bytes: int | None, nontarget_logsumexp: Tensor, row_scale: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of the weight [V, H] and of the bias [V], by recomputing each tile.

    `row_scale` [N] is the upstream gradient times 1 - p.
    """
    tiling = Tiling(head, implementation, scratch_bytes, with_weight_gradient=True)
    weight_gradient = head.weight.new_empty(head.weight.shape)
    bias_gradient = row_scale.new_zeros(len(head.weight))
    unit = float16_unit(row_scale)  # so that float16 tiles do not underflow, whatever the loss's scale
    row_scale = row_scale / unit

    def gradient_of(columns: slice) -> Tensor:
        total = row_scale.new_zeros(len(head.weight[columns]), tiling.hidden_size)
        for rows, tile in tiling.tiles(columns):
            scratch = tiling.scratch(tile)
            implementation.logit_gradients(tile, nontarget_logsumexp[rows], row_scale[rows], scratch)
            add_float32_product(total, scratch.T, tile.hidden)
            if head.bias is not None:
                bias_gradient[columns] += scratch.sum(0, dtype=torch.float32)
        total.mul_(unit * head.logit_scale)
        return total[:, : head.weight.shape[1]]

    for columns in tiling.column_spans():
        weight_gradient[columns] = gradient_of(columns)
    bias_gradient.mul_(unit * head.logit_scale)
    return weight_gradient, bias_gradient
