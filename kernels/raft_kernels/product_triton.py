"""Triton functions that the head's two kernels share: one block of the matrix product, as strips of logits.

A strip is `STRIP` adjacent columns of a block.
"""

import triton
import triton.language as tl

from raft_kernels.tile import COLUMN_MULTIPLE

# The epilogue works on strips of this many columns whatever the block's width. That keeps it within the
# registers, and makes blocks of different widths add their exponentials in the same order.
STRIP = tl.constexpr(64)
_COLUMN_MULTIPLE = tl.constexpr(COLUMN_MULTIPLE)


@triton.jit
def _split(block: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns the block's strips, from left to right."""
    if block.shape[1] == STRIP:
        return (block,)
    else:
        halves = tl.reshape(block, (block.shape[0], 2, block.shape[1] // 2))
        left, right = tl.split(tl.permute(halves, (0, 2, 1)))
        return _split(left) + _split(right)


@triton.jit
def block_product(
    hidden_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    product_ptr: tl.tensor,
    n_rows: int,
    n_columns: int,
    group_size: int,
    HIDDEN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tuple[tl.tensor, ...]]:
    """Returns this program's rows, the index of its first strip, and its strips of `hidden @ weight.T` in float32.

    If `product_ptr` is given, the product is read from there; its rows are padded to `COLUMN_MULTIPLE`. Otherwise it
    is computed here. Rows and columns past the edge then repeat the last one, so that no load needs a mask.
    """
    # Programs sweep all rows for `group_size` blocks of the weight, which stay in L2, before they take the next.
    column_block, row_block = tl.swizzle2d(
        tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), group_size
    )
    rows = row_block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = column_block * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    read_rows = tl.minimum(rows, n_rows - 1).to(tl.int64)[:, None]
    if product_ptr is not None:
        row_ptrs = scratch_row(product_ptr, read_rows, tl.cdiv(n_columns, _COLUMN_MULTIPLE))
        product = tl.load(row_ptrs + columns[None, :])
        product = tl.where(columns[None, :] < n_columns, product, 0.0)
    else:
        depth = tl.arange(0, BLOCK_HIDDEN)
        hidden_ptrs = hidden_ptr + read_rows * HIDDEN + depth[None, :]
        read_columns = tl.minimum(columns, n_columns - 1).to(tl.int64)[None, :]
        weight_ptrs = weight_ptr + read_columns * HIDDEN + depth[:, None]
        product = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        for start in range(0, HIDDEN, BLOCK_HIDDEN):
            hidden = tl.load(hidden_ptrs + start)
            weight = tl.load(weight_ptrs + start)
            product = tl.dot(hidden, weight, product, input_precision="ieee")  # float32 stays float32, not TF32
    first_strip = column_block * (BLOCK_COLUMNS // STRIP)
    return rows, first_strip, _split(product)


@triton.jit
def strip_logits(
    product: tl.tensor,
    columns: tl.tensor,
    n_columns: int,
    bias_ptr: tl.tensor,
    has_bias: int,
    logit_scale: float,
    softcap: float,
) -> tl.tensor:
    """Applies the bias, the scale and the soft cap to a strip of the product. A `softcap` of 0 means no cap.

    These are run-time branches, so that one compiled and tuned kernel serves every model.
    """
    logits = product
    if has_bias != 0:
        logits += tl.load(bias_ptr + tl.minimum(columns, n_columns - 1))[None, :]
    logits *= logit_scale
    if softcap > 0:
        decay = tl.exp(tl.abs(logits) * (-2 / softcap))  # tanh, in operations that the interpreter has too
        logits = tl.where(logits < 0, -softcap, softcap) * (1 - decay) / (1 + decay)
    return logits


@triton.jit
def scratch_row(scratch_ptr: tl.tensor, rows: tl.tensor, scratch_multiples: int) -> tl.tensor:
    """Returns a pointer to the start of each row.

    The row stride is given in units of `COLUMN_MULTIPLE`, so that the compiler knows that the rows are aligned.
    """
    return scratch_ptr + rows.to(tl.int64) * scratch_multiples * _COLUMN_MULTIPLE


@triton.jit
def store_strip(
    row_ptrs: tl.tensor, columns: tl.tensor, row_mask: tl.tensor, values: tl.tensor, logits: tl.tensor, softcap: float
) -> None:
    """Stores `values` times the slope of the soft cap at `logits`, in the rows of `row_mask`."""
    if softcap > 0:
        tanh = logits * (1 / softcap)
        values *= 1 - tanh * tanh
    tl.store(row_ptrs[:, None] + columns[None, :], values.to(row_ptrs.dtype.element_ty), mask=row_mask[:, None])
