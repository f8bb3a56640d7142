"""The tiled head as custom PyTorch operators, so that autograd and `torch.compile` do not trace into it."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raft_kernels.backends import running
from raft_kernels.checks import check_first_derivative, check_targets
from raft_kernels.head import HeadOutput, head_backward, head_forward
from raft_kernels.tile import Tile


class HeadOptions(NamedTuple):
    """The keywords of `token_logprobs`, in the order that the operators take them."""

    logit_scale: float
    softcap: float | None
    ignore_index: int
    skip_ignored: bool
    scratch_bytes: int | None
    backend: str


def rows_to_run(head: Tile, ignore_index: int, skip_ignored: bool) -> tuple[Tile, Tensor | slice]:
    """Returns the head with -1 for each ignored target, and which of the original rows it has.

    `skip_ignored` leaves the ignored rows out. To count them, the host must wait for a GPU.
    """
    scored = (head.targets != ignore_index) & (head.targets >= 0) & (head.targets < len(head.weight))
    targets = torch.where(scored, head.targets.long(), -1)
    rows: Tensor | slice = slice(None)
    if skip_ignored:
        scored_rows = scored.nonzero()[:, 0]
        if len(scored_rows) < len(scored):
            rows = scored_rows
    return replace(head, hidden=head.hidden[rows], targets=targets[rows]), rows


def scatter_rows(values: Tensor, rows: Tensor | slice, n_rows: int) -> Tensor:
    """Puts the values of the rows that were run back in their places, with zeros in the rows that were left out."""
    if isinstance(rows, slice):
        return values
    scattered = values.new_zeros(n_rows, *values.shape[1:])
    return scattered.index_copy_(0, rows, values)


def on_all_rows(output: HeadOutput, rows: Tensor | slice, n_rows: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns log p, 1 - p, the non-target logsumexp and d log p / d hidden, for all the original rows."""
    return (
        scatter_rows(output.logprobs, rows, n_rows),
        scatter_rows(output.nontarget_probability, rows, n_rows),
        scatter_rows(output.nontarget_logsumexp, rows, n_rows),
        scatter_rows(output.hidden_gradient, rows, n_rows),
    )


@torch.library.custom_op("raft_kernels::logprobs", mutates_args=())
def logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_scale: float,
    softcap: float | None,
    ignore_index: int,
    skip_ignored: bool,
    scratch_bytes: int | None,
    backend: str,
    with_hidden_gradient: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns log p, 1 - p, the non-target logsumexp and d log p / d hidden. Only log p is differentiable."""
    check_targets(targets, len(weight), ignore_index)
    whole = Tile(hidden, weight, bias, targets, logit_scale, softcap)
    head, rows = rows_to_run(whole, ignore_index, skip_ignored)
    with running("tile", backend, hidden) as implementation:
        output = head_forward(implementation, head, scratch_bytes, with_hidden_gradient)
    return on_all_rows(output, rows, len(hidden))


@logprobs.register_fake
def _logprobs_shapes(hidden: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    n_rows, hidden_size = hidden.shape
    with_hidden_gradient = arguments[-1]
    values = hidden.new_empty(n_rows, dtype=torch.float32)
    hidden_gradient = values.new_empty(n_rows, hidden_size if with_hidden_gradient else 0)
    return values, torch.empty_like(values), torch.empty_like(values), hidden_gradient


@torch.library.custom_op("raft_kernels::head_gradients", mutates_args=())
def head_gradients(
    row_scale: Tensor,
    nontarget_logsumexp: Tensor,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_scale: float,
    softcap: float | None,
    ignore_index: int,
    skip_ignored: bool,
    scratch_bytes: int | None,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Returns the gradient of the weight, in its dtype, and of the bias, in float32. See `head_backward`."""
    whole = Tile(hidden, weight, bias, targets, logit_scale, softcap)
    head, rows = rows_to_run(whole, ignore_index, skip_ignored)
    with running("tile", backend, hidden) as implementation:
        return head_backward(
            implementation, head, scratch_bytes, nontarget_logsumexp[rows].contiguous(), row_scale[rows]
        )


@head_gradients.register_fake
def _head_gradients_shapes(
    row_scale: Tensor, nontarget_logsumexp: Tensor, hidden: Tensor, weight: Tensor, *arguments: Any
) -> tuple[Tensor, Tensor]:
    return weight.new_empty(weight.shape), row_scale.new_empty(weight.shape[0])


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    hidden, weight, bias, targets, *options, _ = inputs
    _, nontarget_probability, nontarget_logsumexp, hidden_gradient = output
    ctx.mark_non_differentiable(nontarget_probability, nontarget_logsumexp, hidden_gradient)
    ctx.set_materialize_grads(False)
    ctx.hidden_dtype = hidden.dtype
    ctx.options = options
    _, trains_weight, trains_bias = ctx.needs_input_grad[:3]
    if trains_weight or trains_bias:
        ctx.save_for_backward(
            hidden_gradient, nontarget_probability, nontarget_logsumexp, hidden, weight, bias, targets
        )
    else:
        # A frozen weight is not saved: ZeRO-3 has released it by the time of the backward pass.
        ctx.save_for_backward(hidden_gradient)


def _backward(ctx: Any, upstream: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
    check_first_derivative()
    gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if upstream is None:
        return tuple(gradients)
    trains_hidden, trains_weight, trains_bias = ctx.needs_input_grad[:3]
    hidden_gradient, *saved_for_head = ctx.saved_tensors
    if trains_hidden:
        scaled = torch.empty_like(hidden_gradient, dtype=ctx.hidden_dtype)
        gradients[0] = torch.mul(hidden_gradient, upstream[:, None], out=scaled)
    if trains_weight or trains_bias:
        nontarget_probability, nontarget_logsumexp, *head_inputs = saved_for_head
        row_scale = upstream * nontarget_probability
        weight_gradient, bias_gradient = head_gradients(row_scale, nontarget_logsumexp, *head_inputs, *ctx.options)
        if trains_weight:
            gradients[1] = weight_gradient
        if trains_bias:
            gradients[2] = bias_gradient
    return tuple(gradients)


logprobs.register_autograd(_backward, setup_context=_save_for_backward)
