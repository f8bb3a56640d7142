"""Walks the head tile by tile, on either back end, for the log-probabilities and their gradients.

With q the softmax over a row's rivals (every token but the target y), and p the target's probability,

    d log p / d hidden = (1 - p) * (weight[y] - q @ weight).

That does not depend on the upstream gradient, so the forward pass computes it and a frozen head costs
two matrix products in all. A trained head recomputes its tiles in the backward pass.
"""

from dataclasses import dataclass, replace
from types import ModuleType

import torch
from torch import Tensor

from raft_kernels import tile_torch
from raft_kernels.tile import LOWEST_SHIFT, RunningSums, Tile

# The most rows and columns in a tile. A GPU needs large ones to fill it; on a CPU they should stay in the cache.
TILE_SHAPES = {"cuda": (8192, 8192), "cpu": (2048, 2048)}


@dataclass(frozen=True)
class HeadOutput:
    logprobs: Tensor  # [N] log p
    rival_probability: Tensor  # [N] 1 - p
    rival_logsumexp: Tensor  # [N]
    hidden_gradient: Tensor | None  # [N, H] d log p / d hidden


def _implementation(backend: str) -> ModuleType:
    if backend == "torch":
        return tile_torch
    from raft_kernels import tile_triton

    return tile_triton


def _spans(head: Tile) -> tuple[list[slice], list[slice]]:
    height, width = TILE_SHAPES["cuda" if head.hidden.is_cuda else "cpu"]
    return (
        [slice(start, start + height) for start in range(0, len(head.hidden), height)],
        [slice(start, start + width) for start in range(0, len(head.weight), width)],
    )


def _cut(head: Tile, rows: slice, columns: slice) -> Tile:
    return replace(
        head,
        hidden=head.hidden[rows],
        weight=head.weight[columns],
        bias=None if head.bias is None else head.bias[columns],
        targets=head.targets[rows] - columns.start,
    )


def _scratch(tile: Tile, implementation: ModuleType) -> Tensor:
    return tile.hidden.new_empty(len(tile.hidden), len(tile.weight), dtype=implementation.scratch_dtype(tile.weight))


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, accumulated in float32."""
    if left.is_cuda and left.dtype != torch.float32:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total.addmm_(left.float(), right.float())


def head_forward(head: Tile, backend: str, with_hidden_gradient: bool) -> HeadOutput:
    """`head` is the whole [N, V] product as one tile. Rows with a negative target give zeros."""
    implementation = _implementation(backend)
    zeros = head.hidden.new_zeros(len(head.hidden), dtype=torch.float32)
    shift, mass, target_logit = zeros + LOWEST_SHIFT, zeros.clone(), zeros.clone()
    weighted = zeros.new_zeros(head.hidden.shape) if with_hidden_gradient else None

    row_spans, column_spans = _spans(head)
    for rows in row_spans:
        sums = RunningSums(shift[rows], mass[rows], None if weighted is None else weighted[rows], target_logit[rows])
        for columns in column_spans:
            tile = _cut(head, rows, columns)
            if sums.weighted is None:
                implementation.accumulate(tile, sums, None)
                continue
            scratch = _scratch(tile, implementation)
            implementation.accumulate(tile, sums, scratch)
            _add_product(sums.weighted, scratch, tile.weight)
            del scratch  # so that the next tile reuses its memory

    ignored = head.targets < 0
    log_odds = ((target_logit - shift) - mass.log()).masked_fill_(ignored, torch.inf)
    rival_probability = torch.sigmoid(-log_odds)
    mass.masked_fill_(mass == 0, 1.0)  # a target without rivals
    if weighted is not None:
        target_weight = head.weight[head.targets.clamp(min=0)]
        target_slope = zeros + 1 if head.softcap is None else 1 - (target_logit / head.softcap).square()
        weighted.div_(-mass[:, None]).addcmul_(target_weight, target_slope[:, None])
        weighted.mul_(head.logit_scale * rival_probability[:, None]).masked_fill_(ignored[:, None], 0.0)
    return HeadOutput(torch.nn.functional.logsigmoid(log_odds), rival_probability, shift + mass.log(), weighted)


def head_backward(head: Tile, backend: str, rival_logsumexp: Tensor, row_scale: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the weight [V, H] and of the bias [V]. `row_scale` [N] is the upstream gradient times 1 - p."""
    implementation = _implementation(backend)
    weight_gradient = torch.empty_like(head.weight)
    bias_gradient = row_scale.new_zeros(len(head.weight))
    # Tiles are stored at a scale of 1, where float16 has its range, whatever the scale of the loss.
    unit = torch.cat([row_scale.abs(), row_scale.new_full((1,), 1e-30)]).amax()
    row_scale = row_scale / unit

    row_spans, column_spans = _spans(head)
    for columns in column_spans:
        total = row_scale.new_zeros(head.weight[columns].shape)
        for rows in row_spans:
            tile = _cut(head, rows, columns)
            scratch = _scratch(tile, implementation)
            implementation.logit_gradients(tile, rival_logsumexp[rows], row_scale[rows], scratch)
            _add_product(total, scratch.T, tile.hidden)
            if head.bias is not None:
                bias_gradient[columns] += scratch.sum(0, dtype=torch.float32)
            del scratch
        weight_gradient[columns] = total.mul_(unit * head.logit_scale)
    return weight_gradient, bias_gradient.mul_(unit * head.logit_scale)
