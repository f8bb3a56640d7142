"""One tile of the head in Triton: the product, with the softmax's work done in its epilogue.

The softmax is online: each row has a running shift, which is subtracted from its logits so that no exponential
overflows. The second matrix product needs one shift for a whole row of the tile, but a program sees only a few strips
of that row. So each strip uses the running shift unless it would overflow, and otherwise a larger one of its own.
`_merge_kernel` then rescales such rows to their largest shift. After the first tile, few rows need that.
"""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from raft_kernels import tuning
from raft_kernels.product_triton import STRIP, block_product, scratch_row, store_strip, strip_logits
from raft_kernels.tile import COLUMN_MULTIPLE, LOWEST_SHIFT, RunningSums, Tile

HIDDEN_MULTIPLE = 64
# Rows and columns. The caller's first batch may be far too small to tell block shapes apart.
TUNING_TILE = 4096, 8192

_LN2 = tl.constexpr(math.log(2))
# A new shift puts the largest exponential near 2^8, and is kept until one would pass 2^15. This is float16's range.
_START_NATS = tl.constexpr(8 * math.log(2))
_LIMIT_NATS = tl.constexpr(15 * math.log(2))
_MERGE_STRIPS = tl.constexpr(256)
_MERGE_WIDTH = tl.constexpr(1024)

# Not specialised, or Triton would recompile whenever one of them is 1 or a multiple of 16.
_VARYING = ["n_rows", "n_columns", "scratch_multiples", "group_size", "has_bias", "bias_ptr"]


def product_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype


def bytes_per_logit(tile: Tile) -> float:
    return tile.hidden.itemsize + 8 / STRIP.value  # each strip of a row has a shift and a sum


@triton.jit(do_not_specialize=_VARYING)
def _exponentials_kernel(
    hidden_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    product_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    n_rows: int,
    n_columns: int,
    scratch_multiples: int,
    group_size: int,
    has_bias: int,
    logit_scale: float,
    softcap: float,
    shift_ptr: tl.tensor,
    target_logit_ptr: tl.tensor,
    strip_shift_ptr: tl.tensor,
    strip_sum_exp_ptr: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
) -> None:
    """The forward pass of one block. Writes the targets' logits, and each strip's shift and sum of exponentials.

    If `scratch_multiples` is above 0, it also stores the exponentials, for the second matrix product.
    """
    rows, first_strip, products = block_product(
        hidden_ptr,
        weight_ptr,
        product_ptr,
        n_rows,
        n_columns,
        group_size,
        HIDDEN,
        BLOCK_ROWS,
        BLOCK_COLUMNS,
        BLOCK_HIDDEN,
    )
    row_mask = rows < n_rows
    n_strips = tl.cdiv(n_columns, STRIP)
    targets = tl.load(targets_ptr + rows, mask=row_mask, other=-1).to(tl.int32)
    running_shift = tl.load(shift_ptr + rows, mask=row_mask, other=0.0)
    for index in tl.static_range(BLOCK_COLUMNS // STRIP):
        strip = first_strip + index
        columns = strip * STRIP + tl.arange(0, STRIP)
        logits = strip_logits(products[index], columns, n_columns, bias_ptr, has_bias, logit_scale, softcap)
        is_target = columns[None, :] == targets[:, None]
        target_here = (targets >= 0) & (targets < n_columns) & (targets // STRIP == strip)
        tl.store(target_logit_ptr + rows, tl.sum(tl.where(is_target, logits, 0.0), 1), mask=target_here)

        nontargets = tl.where(is_target | (columns >= n_columns)[None, :], -float("inf"), logits)
        largest = tl.max(nontargets, 1)
        # Shifts are multiples of ln 2, so moving a stored strip to another shift costs it no second rounding.
        own_shift = tl.ceil((largest - _START_NATS) / _LN2) * _LN2
        shift = tl.where(largest > running_shift + _LIMIT_NATS, own_shift, running_shift)
        exponentials = tl.exp(nontargets - shift[:, None])

        entries = rows.to(tl.int64) * n_strips + strip
        entry_mask = row_mask & (strip < n_strips)
        tl.store(strip_shift_ptr + entries, shift, mask=entry_mask)
        tl.store(strip_sum_exp_ptr + entries, tl.sum(exponentials, 1), mask=entry_mask)
        if scratch_multiples > 0:
            row_ptrs = scratch_row(scratch_ptr, rows, scratch_multiples)
            store_strip(row_ptrs, columns, row_mask, exponentials, logits, softcap)


@triton.jit(do_not_specialize=["n_strips", "scratch_multiples"])
def _merge_kernel(
    strip_shift_ptr: tl.tensor,
    strip_sum_exp_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    sum_exp_ptr: tl.tensor,
    weighted_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    n_strips: int,
    scratch_multiples: int,
    HIDDEN: tl.constexpr,
) -> None:
    """One program for each row. Adds its strips to the running sums, and rescales what had a lower shift.

    Loops to a run-time bound are written with `while`, since Triton 3.6 cannot interpret them with `for`.
    """
    row = tl.program_id(0).to(tl.int64)
    strip_shift_ptr += row * n_strips
    old_shift = tl.load(shift_ptr + row)
    sum_exp = tl.load(sum_exp_ptr + row)
    shift = old_shift
    first = 0
    while first < n_strips:
        strips = first + tl.arange(0, _MERGE_STRIPS)
        strip_shift = tl.load(strip_shift_ptr + strips, mask=strips < n_strips, other=-float("inf"))
        strip_sum_exp = tl.load(strip_sum_exp_ptr + row * n_strips + strips, mask=strips < n_strips, other=0.0)
        new_shift = tl.maximum(shift, tl.max(strip_shift, 0))
        sum_exp = sum_exp * tl.exp(shift - new_shift) + tl.sum(strip_sum_exp * tl.exp(strip_shift - new_shift), 0)
        shift = new_shift
        first += _MERGE_STRIPS
    tl.debug_barrier()  # every warp has read the old sums before one overwrites them
    tl.store(sum_exp_ptr + row, sum_exp)
    tl.store(shift_ptr + row, shift)

    if (scratch_multiples > 0) & (shift > old_shift):
        for start in range(0, HIDDEN, _MERGE_WIDTH):
            depth = start + tl.arange(0, _MERGE_WIDTH)
            weighted = tl.load(weighted_ptr + row * HIDDEN + depth, mask=depth < HIDDEN)
            tl.store(weighted_ptr + row * HIDDEN + depth, weighted * tl.exp(old_shift - shift), mask=depth < HIDDEN)
        first = 0
        while first < n_strips:
            stored = first + tl.arange(0, _MERGE_WIDTH // STRIP)[:, None]
            used_shift = tl.load(strip_shift_ptr + stored, mask=stored < n_strips, other=shift)
            pointers = scratch_row(scratch_ptr, row, scratch_multiples) + stored * STRIP + tl.arange(0, STRIP)[None, :]
            rescaled = tl.load(pointers, mask=stored < n_strips).to(tl.float32) * tl.exp(used_shift - shift)
            tl.store(pointers, rescaled.to(scratch_ptr.dtype.element_ty), mask=stored < n_strips)
            first += _MERGE_WIDTH // STRIP


@triton.jit(do_not_specialize=_VARYING)
def _logit_gradients_kernel(
    hidden_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    product_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    n_rows: int,
    n_columns: int,
    scratch_multiples: int,
    group_size: int,
    has_bias: int,
    logit_scale: float,
    softcap: float,
    nontarget_logsumexp_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
) -> None:
    """The backward pass of one block. Recomputes its logits, and stores their gradient in the scratch."""
    rows, first_strip, products = block_product(
        hidden_ptr,
        weight_ptr,
        product_ptr,
        n_rows,
        n_columns,
        group_size,
        HIDDEN,
        BLOCK_ROWS,
        BLOCK_COLUMNS,
        BLOCK_HIDDEN,
    )
    row_mask = rows < n_rows
    targets = tl.load(targets_ptr + rows, mask=row_mask, other=-1).to(tl.int32)
    nontarget_logsumexp = tl.load(nontarget_logsumexp_ptr + rows, mask=row_mask, other=0.0)
    row_scale = tl.load(row_scale_ptr + rows, mask=row_mask, other=0.0)
    for index in tl.static_range(BLOCK_COLUMNS // STRIP):
        columns = (first_strip + index) * STRIP + tl.arange(0, STRIP)
        logits = strip_logits(products[index], columns, n_columns, bias_ptr, has_bias, logit_scale, softcap)
        softmax = tl.exp(tl.minimum(logits - nontarget_logsumexp[:, None], 0.0))  # the clamp is for the target
        gradients = tl.where(columns[None, :] == targets[:, None], 1.0, -softmax) * row_scale[:, None]
        row_ptrs = scratch_row(scratch_ptr, rows, scratch_multiples)
        store_strip(row_ptrs, columns, row_mask, gradients, logits, softcap)


def _scratch_arguments(tile: Tile, scratch: Tensor | None) -> tuple[Tensor, int]:
    """Returns the scratch and its row stride, in units of `COLUMN_MULTIPLE`."""
    if scratch is None:
        return tile.hidden, 0  # with a stride of 0 the kernels do not use the pointer, so any of its dtype will do
    return scratch, scratch.stride(0) // COLUMN_MULTIPLE


def _launch(
    kernel: Any, blocks: tuning.Blocks, tile: Tile, product: Tensor | None, scratch: Tensor | None, *vectors: Tensor
) -> None:
    """Launches one of the two block kernels. `vectors` are its own float32 arguments, which follow the shared ones."""
    n_rows, hidden_size = tile.hidden.shape
    n_columns = len(tile.weight)
    scratch, scratch_multiples = _scratch_arguments(tile, scratch)
    grid = triton.cdiv(n_rows, blocks.rows), triton.cdiv(n_columns, blocks.columns)
    if product is None:
        # As many blocks of the weight as fill a quarter of the L2 cache.
        weight_block_bytes = blocks.columns * hidden_size * tile.weight.itemsize
        group_size = max(tuning.card_of(scratch.device).l2_bytes // 4 // weight_block_bytes, 1)
    else:
        group_size = grid[1]  # a given product is read row after row
        hidden_size = 0  # it is not used, so one compiled kernel serves all models
    bias = vectors[0] if tile.bias is None else tile.bias  # without a bias, any float32 pointer will do
    kernel[grid](
        tile.hidden,
        tile.weight,
        product,
        bias,
        tile.targets,
        scratch,
        n_rows,
        n_columns,
        scratch_multiples,
        group_size,
        int(tile.bias is not None),
        tile.logit_scale,
        tile.softcap or 0.0,
        *vectors,
        HIDDEN=hidden_size,
        BLOCK_ROWS=blocks.rows,
        BLOCK_COLUMNS=blocks.columns,
        BLOCK_HIDDEN=blocks.hidden,
        num_warps=blocks.warps,
        num_stages=blocks.stages,
    )


def _exponentials(
    blocks: tuning.Blocks,
    tile: Tile,
    product: Tensor | None,
    shift: Tensor,
    target_logit: Tensor,
    scratch: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Runs `_exponentials_kernel`. Returns the shift and the sum of exponentials [R, strips] of each strip."""
    n_strips = triton.cdiv(len(tile.weight), STRIP.value)
    strip_shift = shift.new_empty(len(shift), n_strips)
    strip_sum_exp = torch.empty_like(strip_shift)
    _launch(_exponentials_kernel, blocks, tile, product, scratch, shift, target_logit, strip_shift, strip_sum_exp)
    return strip_shift, strip_sum_exp


@functools.cache
def tuned_blocks(device: torch.device, dtype: torch.dtype, hidden_size: int) -> tuning.Blocks:
    """Returns the fastest block shape. It is timed once in a process, whatever the tokens and the vocabulary."""
    choices = tuning.candidates(tuning.card_of(device), dtype)
    if len(choices) == 1 or triton.knobs.runtime.interpret:
        return choices[0]
    generator = torch.Generator(device).manual_seed(0)  # its own, so that the caller's random state stays
    n_rows, n_columns = TUNING_TILE
    hidden = torch.randn(n_rows, hidden_size, generator=generator, device=device, dtype=dtype)
    weight = torch.randn(n_columns, hidden_size, generator=generator, device=device, dtype=dtype)
    targets = torch.arange(n_rows, device=device)
    tile = Tile(hidden, weight, None, targets, logit_scale=hidden_size**-0.5, softcap=None)
    shift = hidden.new_full((n_rows,), LOWEST_SHIFT, dtype=torch.float32)

    def run(blocks: tuning.Blocks) -> list[Tensor]:
        scratch = hidden.new_empty(n_rows, n_columns)
        target_logit = torch.zeros_like(shift)
        strip_shift, strip_sum_exp = _exponentials(blocks, tile, None, shift, target_logit, scratch)
        return [scratch, target_logit, strip_shift, strip_sum_exp]

    return tuning.fastest(choices, run)


def _blocks_for(tile: Tile, product: Tensor | None) -> tuning.Blocks:
    if product is not None:
        return tuning.EPILOGUE_BLOCKS
    return tuned_blocks(tile.hidden.device, tile.hidden.dtype, tile.hidden.shape[1])


def accumulate(tile: Tile, sums: RunningSums, scratch: Tensor | None, product: Tensor | None = None) -> None:
    """Adds the tile to `sums.sum_exp`, and leaves `exp(z - shift) * slope` in `scratch` [R, C], if given.

    With the tile's float32 `product` given, the kernels run their epilogue alone.
    """
    blocks = _blocks_for(tile, product)
    strip_shift, strip_sum_exp = _exponentials(blocks, tile, product, sums.shift, sums.target_logit, scratch)
    weighted = sums.weighted
    weighted_width = tile.hidden.shape[1]
    if weighted is None:
        weighted = sums.sum_exp  # any float32 pointer
        if scratch is not None:
            weighted_width = 0  # the kernel rescales the scratch, and must not touch that pointer
    scratch, scratch_multiples = _scratch_arguments(tile, scratch)
    _merge_kernel[(len(tile.hidden),)](
        strip_shift,
        strip_sum_exp,
        sums.shift,
        sums.sum_exp,
        weighted,
        scratch,
        strip_shift.shape[1],
        scratch_multiples,
        HIDDEN=weighted_width,
    )


def logit_gradients(
    tile: Tile, nontarget_logsumexp: Tensor, row_scale: Tensor, scratch: Tensor, product: Tensor | None = None
) -> None:
    """Writes `row_scale * slope * (1 at the target, else -exp(z - nontarget_logsumexp))` to `scratch` [R, C]."""
    blocks = _blocks_for(tile, product)
    _launch(_logit_gradients_kernel, blocks, tile, product, scratch, nontarget_logsumexp, row_scale)
