"""One tile of the head in Triton: the product, with the softmax's work done in its epilogue.

A program sees only one block of a row's columns, yet the second product needs one shift for the whole row.
So a program keeps the row's running shift unless its block would overflow, and otherwise takes one of its own.
`_merge_kernel` then moves the rows where that happened onto their largest shift. After the first tile few rows do.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from raft_kernels.tile import RunningSums, Tile

_LN2 = tl.constexpr(math.log(2))
# A new shift puts the largest exponential near 2^8, and is kept until one would pass 2^15. This is float16's range.
_START_NATS = tl.constexpr(8 * math.log(2))
_LIMIT_NATS = tl.constexpr(15 * math.log(2))
_MERGE_WIDTH = 1024


def _product_config(tile: Tile) -> dict[str, int]:
    """Block shapes that fit the 99 kB of shared memory on consumer cards and spill no registers."""
    if tile.weight.dtype == torch.float32:
        return {"BLOCK_ROWS": 64, "BLOCK_COLUMNS": 64, "BLOCK_HIDDEN": 16, "num_warps": 8, "num_stages": 2}
    needs_more_registers = tile.softcap is not None or any(size % 16 for size in tile.weight.shape)
    columns = 64 if needs_more_registers else 128
    return {"BLOCK_ROWS": 128, "BLOCK_COLUMNS": columns, "BLOCK_HIDDEN": 64, "num_warps": 8, "num_stages": 3}


def scratch_dtype(weight: Tensor) -> torch.dtype:
    return weight.dtype


@triton.jit
def _block_logits(
    hidden_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    n_rows: int,
    n_columns: int,
    logit_scale: float,
    softcap: float,
    HIDDEN: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
) -> tl.tensor:
    """The float32 logits of `rows` x `columns`. Indices past the edge repeat the last one; callers mask them."""
    rows = tl.minimum(rows, n_rows - 1)
    columns = tl.minimum(columns, n_columns - 1)
    depth = tl.arange(0, BLOCK_HIDDEN)
    hidden_ptrs = hidden_ptr + rows.to(tl.int64)[:, None] * HIDDEN + depth[None, :]
    weight_ptrs = weight_ptr + columns.to(tl.int64)[None, :] * HIDDEN + depth[:, None]
    logits = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, HIDDEN, BLOCK_HIDDEN):
        if HIDDEN % BLOCK_HIDDEN == 0:
            hidden = tl.load(hidden_ptrs + start)
            weight = tl.load(weight_ptrs + start)
        else:
            hidden = tl.load(hidden_ptrs + start, mask=depth[None, :] < HIDDEN - start, other=0.0)
            weight = tl.load(weight_ptrs + start, mask=depth[:, None] < HIDDEN - start, other=0.0)
        logits = tl.dot(hidden, weight, logits, input_precision="ieee")  # float32 stays float32, not TF32
    if bias_ptr is not None:
        logits += tl.load(bias_ptr + columns).to(tl.float32)[None, :]
    logits *= logit_scale
    if softcap is not None:
        decay = tl.exp(-2 * tl.abs(logits) / softcap)  # tanh, in operations that the interpreter has too
        logits = tl.where(logits < 0, -softcap, softcap) * (1 - decay) / (1 + decay)
    return logits


@triton.jit
def _store_block(
    scratch_ptr: tl.tensor,
    values: tl.tensor,
    logits: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    n_rows: int,
    n_columns: int,
    softcap: float,
) -> None:
    """Stores `values` times the slope of the soft cap at `logits`."""
    if softcap is not None:
        values *= 1 - (logits / softcap) * (logits / softcap)
    pointers = scratch_ptr + rows.to(tl.int64)[:, None] * n_columns + columns[None, :]
    inside = (rows < n_rows)[:, None] & (columns < n_columns)[None, :]
    tl.store(pointers, values.to(scratch_ptr.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["n_rows"])
def _exponentials_kernel(
    hidden_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    n_rows: int,
    n_columns: int,
    logit_scale: float,
    softcap: float,
    shift_ptr: tl.tensor,
    target_logit_ptr: tl.tensor,
    block_shift_ptr: tl.tensor,
    block_mass_ptr: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
) -> None:
    # Rows vary fastest across programs, so neighbours read the same block of the weight.
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    logits = _block_logits(
        hidden_ptr, weight_ptr, bias_ptr, rows, columns, n_rows, n_columns, logit_scale, softcap, HIDDEN, BLOCK_HIDDEN
    )
    real = rows < n_rows
    targets = tl.load(targets_ptr + rows, mask=real, other=-1).to(tl.int32)
    is_target = columns[None, :] == targets[:, None]
    target_here = (targets >= 0) & (targets < n_columns) & (targets // BLOCK_COLUMNS == tl.program_id(1))
    tl.store(target_logit_ptr + rows, tl.sum(tl.where(is_target, logits, 0.0), 1), mask=target_here)

    rivals = tl.where(is_target | (columns >= n_columns)[None, :], -float("inf"), logits)
    largest = tl.max(rivals, 1)
    shift = tl.load(shift_ptr + rows, mask=real, other=0.0)
    # Shifts are multiples of ln 2, so moving a stored block to another shift costs it no second rounding.
    shift = tl.where(largest > shift + _LIMIT_NATS, tl.ceil((largest - _START_NATS) / _LN2) * _LN2, shift)
    exponentials = tl.exp(rivals - shift[:, None])

    block = rows * tl.num_programs(1) + tl.program_id(1)
    tl.store(block_shift_ptr + block, shift, mask=real)
    tl.store(block_mass_ptr + block, tl.sum(exponentials, 1), mask=real)
    if scratch_ptr is not None:
        _store_block(scratch_ptr, exponentials, logits, rows, columns, n_rows, n_columns, softcap)


@triton.jit
def _merge_kernel(
    block_shift_ptr: tl.tensor,
    block_mass_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    weighted_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    n_columns: int,
    HIDDEN: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    MAX_BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program a row: adds its blocks to the running sums, and rescales what was computed under a lower shift."""
    row = tl.program_id(0).to(tl.int64)
    n_blocks = tl.cdiv(n_columns, BLOCK_COLUMNS)
    blocks = tl.arange(0, MAX_BLOCKS)
    old_shift = tl.load(shift_ptr + row)
    block_shift = tl.load(block_shift_ptr + row * n_blocks + blocks, mask=blocks < n_blocks, other=-float("inf"))
    block_mass = tl.load(block_mass_ptr + row * n_blocks + blocks, mask=blocks < n_blocks, other=0.0)
    shift = tl.max(block_shift, 0)
    rescale = tl.exp(old_shift - shift)
    mass = tl.load(mass_ptr + row) * rescale + tl.sum(block_mass * tl.exp(block_shift - shift), 0)
    tl.debug_barrier()  # every warp has read the old sums before one overwrites them
    tl.store(mass_ptr + row, mass)
    tl.store(shift_ptr + row, shift)

    if scratch_ptr is not None:  # noqa: SIM102 - decided at compile time, unlike the next line
        if shift > old_shift:
            for start in range(0, HIDDEN, WIDTH):
                depth = start + tl.arange(0, WIDTH)
                weighted_ptrs = weighted_ptr + row * HIDDEN + depth
                tl.store(weighted_ptrs, tl.load(weighted_ptrs, mask=depth < HIDDEN) * rescale, mask=depth < HIDDEN)
            for start in range(0, MAX_BLOCKS * BLOCK_COLUMNS, WIDTH):
                columns = start + tl.arange(0, WIDTH)
                inside = columns < n_columns
                used = tl.load(block_shift_ptr + row * n_blocks + columns // BLOCK_COLUMNS, mask=inside, other=shift)
                scratch_ptrs = scratch_ptr + row * n_columns + columns
                moved = tl.load(scratch_ptrs, mask=inside).to(tl.float32) * tl.exp(used - shift)
                tl.store(scratch_ptrs, moved.to(scratch_ptr.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["n_rows"])
def _logit_gradients_kernel(
    hidden_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    n_rows: int,
    n_columns: int,
    logit_scale: float,
    softcap: float,
    rival_logsumexp_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    logits = _block_logits(
        hidden_ptr, weight_ptr, bias_ptr, rows, columns, n_rows, n_columns, logit_scale, softcap, HIDDEN, BLOCK_HIDDEN
    )
    real = rows < n_rows
    targets = tl.load(targets_ptr + rows, mask=real, other=-1).to(tl.int32)
    rival_logsumexp = tl.load(rival_logsumexp_ptr + rows, mask=real, other=0.0)
    shares = tl.exp(tl.minimum(logits - rival_logsumexp[:, None], 0.0))  # only a target can lie above
    gradients = tl.where(columns[None, :] == targets[:, None], 1.0, -shares)
    gradients *= tl.load(row_scale_ptr + rows, mask=real, other=0.0)[:, None]
    _store_block(scratch_ptr, gradients, logits, rows, columns, n_rows, n_columns, softcap)


def _launch_product(kernel: Any, tile: Tile, scratch: Tensor | None, *arguments: Tensor) -> None:
    (n_rows, hidden_size), n_columns = tile.hidden.shape, len(tile.weight)
    config = _product_config(tile)
    kernel[triton.cdiv(n_rows, config["BLOCK_ROWS"]), triton.cdiv(n_columns, config["BLOCK_COLUMNS"])](
        tile.hidden,
        tile.weight,
        tile.bias,
        tile.targets,
        scratch,
        n_rows,
        n_columns,
        tile.logit_scale,
        tile.softcap,
        *arguments,
        HIDDEN=hidden_size,
        **config,
    )


def accumulate(tile: Tile, sums: RunningSums, scratch: Tensor | None) -> None:
    """Adds the tile to `sums.mass`, and leaves `exp(z - shift) * slope` in `scratch` [R, C], if given."""
    (n_rows, hidden_size), n_columns = tile.hidden.shape, len(tile.weight)
    block_columns = _product_config(tile)["BLOCK_COLUMNS"]
    n_blocks = triton.cdiv(n_columns, block_columns)
    block_shift, block_mass = sums.mass.new_empty(n_rows, n_blocks), sums.mass.new_empty(n_rows, n_blocks)
    _launch_product(_exponentials_kernel, tile, scratch, sums.shift, sums.target_logit, block_shift, block_mass)
    _merge_kernel[(n_rows,)](
        block_shift,
        block_mass,
        sums.shift,
        sums.mass,
        sums.weighted,
        scratch,
        n_columns,
        HIDDEN=hidden_size,
        BLOCK_COLUMNS=block_columns,
        MAX_BLOCKS=triton.next_power_of_2(n_blocks),
        WIDTH=_MERGE_WIDTH,
    )


def logit_gradients(tile: Tile, rival_logsumexp: Tensor, row_scale: Tensor, scratch: Tensor) -> None:
    """Writes `row_scale * slope * (1 at the target, else -exp(z - rival_logsumexp))` to `scratch` [R, C]."""
    _launch_product(_logit_gradients_kernel, tile, scratch, rival_logsumexp, row_scale)
