"""One tile of the head in PyTorch: the fast path on a CPU. Everything is computed in float32."""

import torch
from torch import Tensor

from raft_kernels.tile import RunningSums, Tile

# Processors take a slow path for subnormal numbers, so terms this far below the largest one count as zero.
# They are 28 orders of magnitude under float32's resolution of the sum.
_UNDERFLOW_NATS = -80.0

HIDDEN_MULTIPLE = 1


def product_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32


def bytes_per_logit(tile: Tile) -> float:
    return 4 if tile.softcap is None else 8  # the cap's slope is a second tile


def _logits(tile: Tile, out: Tensor) -> Tensor | None:
    """Writes the logits to `out` [R, C]. Returns the slope of the soft cap, if there is one."""
    torch.mm(tile.hidden, tile.weight.T, out=out)
    if tile.bias is not None:
        out += tile.bias
    if tile.logit_scale != 1.0:
        out *= tile.logit_scale
    if tile.softcap is None:
        return None
    out.div_(tile.softcap).tanh_()
    slope = out.square().neg_().add_(1)  # 1 - tanh^2, in one new tile
    out *= tile.softcap
    return slope


def _replace_targets(tile: Tile, values: Tensor, replacement: Tensor | float) -> tuple[Tensor, Tensor]:
    """Overwrites each row's target in `values`. Returns which rows have it in this tile, and what stood there."""
    columns = tile.targets.clamp(0, values.shape[1] - 1)
    has_target = columns == tile.targets
    previous = values.gather(1, columns[:, None])[:, 0]
    replaced = torch.where(has_target, replacement, previous)
    values.scatter_(1, columns[:, None], replaced[:, None])
    return has_target, previous


def _shifted_exp(logits: Tensor, shift: Tensor) -> Tensor:
    """Overwrites the logits with `exp(logits - shift)`, and returns them."""
    logits.sub_(shift[:, None])
    torch.threshold_(logits, _UNDERFLOW_NATS, -torch.inf)
    return logits.exp_()


def accumulate(tile: Tile, sums: RunningSums, scratch: Tensor | None) -> None:
    """Adds the tile to `sums.sum_exp`, and leaves `exp(z - shift) * slope` in `scratch` [R, C], if given."""
    logits = scratch
    if logits is None:
        logits = sums.sum_exp.new_empty(len(tile.hidden), len(tile.weight))
    slope = _logits(tile, logits)
    has_target, target_logit = _replace_targets(tile, logits, -torch.inf)
    sums.target_logit.copy_(torch.where(has_target, target_logit, sums.target_logit))

    shift = torch.maximum(sums.shift, logits.amax(1))
    rescale = (sums.shift - shift).exp_()
    sums.shift.copy_(shift)
    exponentials = _shifted_exp(logits, shift)
    sums.sum_exp.mul_(rescale).add_(exponentials.sum(1))
    if sums.weighted is not None:
        sums.weighted.mul_(rescale[:, None])
    if scratch is not None and slope is not None:
        exponentials *= slope


def logit_gradients(tile: Tile, nontarget_logsumexp: Tensor, row_scale: Tensor, scratch: Tensor) -> None:
    """Writes `row_scale * slope * (1 at the target, else -exp(z - nontarget_logsumexp))` to `scratch` [R, C]."""
    slope = _logits(tile, scratch)
    _shifted_exp(scratch, nontarget_logsumexp)
    _replace_targets(tile, scratch, -1.0)
    scratch *= -row_scale[:, None]
    if slope is not None:
        scratch *= slope
