"""The RAFT loss with a trained head in three matrix products, where `token_logprobs` takes four.

It serves the drop-in loss alone: `raft_loss` and `FusedLinearRAFTLoss`. The training engine and `RAFTTrainer` never
reach it. They call `token_logprobs`, also in full fine-tuning.

The weight's gradient is `sum_t g_t (onehot - p_t) h_t^T`, where g_t is the derivative of the loss by token t's
log-probability. That is known only once the example's three sequences are scored. So the examples are split into
groups whose exponentiated logits fit in memory. For each group, the forward pass scores it, computes g, and adds to
the weight's gradient while those logits are still there. The backward pass only scales that gradient.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raft_kernels.backends import running
from raft_kernels.checks import check_first_derivative, check_offsets, check_targets
from raft_kernels.head import HeadOutput, KeptTiles, float16_unit, head_forward
from raft_kernels.head_ops import HeadOptions, head_gradients, on_all_rows, rows_to_run, scatter_rows
from raft_kernels.products import add_float32_product, float32_product
from raft_kernels.tile import COLUMN_MULTIPLE, Tile
from raft_kernels.tiling import default_scratch_bytes, round_up

# Each group reads and writes the whole gradient, which on a GPU takes as long as the product of about 1,000 rows.
DEFAULT_BYTES = {"cuda": 2**30, "cpu": 448 * 2**20}


class _Group(NamedTuple):
    """Consecutive whole examples."""

    rows: slice
    offsets: slice  # its entries of cu_seqlens


class _HeadGradients(NamedTuple):
    """In float32. The bias is handled as the weight of one more input, which is always 1."""

    weight: Tensor  # [V, H]
    bias: Tensor | None  # [V, 1]


def _groups(cu_seqlens: Tensor, n_rows: int, most_rows: int) -> list[_Group] | None:
    """Splits the examples into groups of at most `most_rows` rows. Returns None if that cannot be done."""
    if n_rows == 0:
        return None
    if n_rows <= most_rows:
        return [_Group(slice(0, n_rows), slice(None))]
    if cu_seqlens.is_cuda and torch.cuda.is_current_stream_capturing():
        return None  # a CUDA graph cannot read the offsets back
    starts = cu_seqlens[::3].tolist()  # each example's first row, and then N. The host waits for a GPU here.
    first_examples = [0]
    for example, (start, end) in enumerate(pairwise(starts)):
        if end - start > most_rows:
            return None
        group_start = starts[first_examples[-1]]
        if end - group_start > most_rows:
            first_examples.append(example)
    n_examples = len(starts) - 1
    groups = []
    for first, stop in pairwise([*first_examples, n_examples]):
        groups.append(_Group(slice(starts[first], starts[stop]), slice(3 * first, 3 * stop + 1)))
    return groups


def _add_to_gradient(
    total: Tensor, inputs: Tensor, group: Tile, output: HeadOutput, kept: KeptTiles, row_scale: Tensor
) -> None:
    """Adds `(d loss / d logits).T @ inputs` to `total` [V, K], for a group's float32 `inputs` [n, K]."""
    dtype = kept.exponentials.dtype
    for columns, shift in kept.shifts:  # the non-target tokens
        exponentials = kept.exponentials[:, : len(group.weight)][:, columns].T
        scale = -row_scale * (shift - output.nontarget_logsumexp).exp()
        scaled = inputs * scale[:, None]
        if dtype == torch.float16:
            unit = float16_unit(scaled)
            total[columns].addcmul_(float32_product(exponentials, (scaled / unit).half()), unit)
        else:
            add_float32_product(total[columns], exponentials, scaled.to(dtype))

    targets = group.targets.clamp(min=0)
    of_targets = inputs * (row_scale * output.target_slope)[:, None]
    if total.is_cuda:  # index_put_ is deterministic on a GPU, and index_add_ on a CPU
        total.index_put_((targets,), of_targets, accumulate=True)
    else:
        total.index_add_(0, targets, of_targets)


def _add_group(totals: _HeadGradients, group: Tile, output: HeadOutput, kept: KeptTiles, slopes: Tensor) -> None:
    """Adds a group's part to the gradients of the weight and the bias. `slopes` [n] is d loss / d log p."""
    row_scale = slopes * output.nontarget_probability * group.logit_scale
    _add_to_gradient(totals.weight, group.hidden.float(), group, output, kept, row_scale)
    if totals.bias is not None:
        ones = row_scale.new_ones(len(row_scale), 1)
        _add_to_gradient(totals.bias, ones, group, output, kept, row_scale)


def _zero_gradients(head: Tile) -> _HeadGradients:
    weight = head.hidden.new_zeros(head.weight.shape, dtype=torch.float32)
    if head.bias is None:
        return _HeadGradients(weight, None)
    return _HeadGradients(weight, weight.new_zeros(len(weight), 1))


def _concatenated(outputs: list[HeadOutput]) -> HeadOutput:
    fields = [torch.cat(parts) for parts in zip(*outputs, strict=True)]
    return HeadOutput(*fields)


def _forward_by_groups(
    head: Tile, cu_seqlens: Tensor, beta: Any, log_odds: bool, options: HeadOptions, with_hidden_gradient: bool
) -> tuple[HeadOutput, Tensor | None, _HeadGradients | None]:
    """Returns the head's output, d loss / d log p [N], and the gradients of the weight and the bias.

    The last two are None if the examples cannot be split into groups that fit.
    """
    budget = options.scratch_bytes or DEFAULT_BYTES["cuda" if head.hidden.is_cuda else "cpu"]
    tile_bytes = min(default_scratch_bytes(head.hidden), budget // 4 + 1)
    padded_vocabulary = round_up(len(head.weight), COLUMN_MULTIPLE)
    n_examples = len(cu_seqlens) // 3
    with (
        running("tile", options.backend, head.hidden) as tiles,
        running("sequences", options.backend, head.hidden) as sequences,
    ):
        dtype = tiles.product_dtype(head.hidden.dtype)
        most_rows = (budget - tile_bytes) // (padded_vocabulary * dtype.itemsize)
        groups = _groups(cu_seqlens, len(head.hidden), most_rows)
        if groups is None:
            return head_forward(tiles, head, options.scratch_bytes, with_hidden_gradient), None, None

        largest_group = max(group.rows.stop - group.rows.start for group in groups)
        exponentials = head.hidden.new_empty(largest_group, padded_vocabulary, dtype=dtype)
        totals = _zero_gradients(head)
        outputs = []
        all_slopes = []
        for rows, entries in groups:
            group = replace(head, hidden=head.hidden[rows], targets=head.targets[rows])
            kept = KeptTiles(exponentials[: len(group.hidden)], [])
            output = head_forward(tiles, group, tile_bytes, with_hidden_gradient, kept)

            scored = group.targets >= 0
            offsets = cu_seqlens[entries] - rows.start
            sft_losses, _, _, _, sequence_slopes = sequences.example_terms(output.logprobs, scored, offsets, log_odds)
            sft_upstream = torch.full_like(sft_losses, 1 / n_examples)
            slopes = sequences.token_gradients(sft_upstream, sft_upstream * beta, sequence_slopes, scored, offsets)

            _add_group(totals, group, output, kept, slopes)
            outputs.append(output)
            all_slopes.append(slopes)
    return _concatenated(outputs), torch.cat(all_slopes), totals


class TrainedHead(torch.autograd.Function):
    """Returns the token log-probabilities [N], and a scalar 0 that has the gradient of the whole loss.

    The scalar is None if no group fits. A gradient that arrives through the log-probabilities, or in a second
    backward pass, recomputes the tiles.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        cu_seqlens: Tensor,
        beta: Any,
        log_odds: bool,
        options: HeadOptions,
    ) -> tuple[Tensor, Tensor | None]:
        check_targets(targets, len(weight), options.ignore_index)
        check_offsets(cu_seqlens, len(targets))
        whole = Tile(hidden, weight, bias, targets, options.logit_scale, options.softcap)
        head, rows = rows_to_run(whole, options.ignore_index, options.skip_ignored)
        offsets = cu_seqlens.long()
        if isinstance(rows, Tensor):
            offsets = torch.searchsorted(rows, offsets)  # counted in the rows that are run

        output, slopes, totals = _forward_by_groups(head, offsets, beta, log_odds, options, ctx.needs_input_grad[0])
        logprobs, nontarget_probability, nontarget_logsumexp, hidden_gradient = on_all_rows(output, rows, len(hidden))
        gradient_carrier = None
        if slopes is not None:
            slopes = scatter_rows(slopes, rows, len(hidden))
            gradient_carrier = logprobs.new_zeros(())

        ctx.save_for_backward(
            slopes, nontarget_probability, nontarget_logsumexp, hidden_gradient, hidden, weight, bias, targets
        )
        ctx.set_materialize_grads(False)
        ctx.options = options
        ctx.totals = totals
        return logprobs, gradient_carrier

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_loss: Tensor | None) -> tuple[Tensor | None, ...]:
        check_first_derivative()
        slopes, nontarget_probability, nontarget_logsumexp, hidden_gradient, *head_inputs = ctx.saved_tensors
        upstream = grad_logprobs
        if upstream is None:
            upstream = torch.zeros_like(nontarget_probability)
        if grad_loss is not None:
            upstream = upstream + grad_loss * slopes

        # They are as large as the head, so they are scaled in place, and can be used only once.
        totals = ctx.totals
        ctx.totals = None
        if totals is not None and grad_loss is not None and grad_logprobs is None:
            grad_weight = totals.weight.mul_(grad_loss)
            grad_bias = None if totals.bias is None else totals.bias[:, 0] * grad_loss
        else:
            del totals  # before new ones are allocated
            row_scale = upstream * nontarget_probability
            grad_weight, grad_bias = head_gradients(row_scale, nontarget_logsumexp, *head_inputs, *ctx.options)

        grad_hidden = None
        if ctx.needs_input_grad[0]:
            grad_hidden = hidden_gradient * upstream[:, None]
        if not ctx.needs_input_grad[2]:
            grad_bias = None
        return grad_hidden, grad_weight, grad_bias, None, None, None, None, None
