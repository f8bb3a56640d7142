"""One tile of the head with cuBLAS's product, and the Triton kernels as its epilogue.

Unlike `tile_triton` it writes and reads the tile's float32 logits, in return for a product that may be faster.
"""

import torch
from torch import Tensor

from raft_kernels import tile_triton
from raft_kernels.products import float32_product
from raft_kernels.tile import COLUMN_MULTIPLE, RunningSums, Tile
from raft_kernels.tiling import round_up

HIDDEN_MULTIPLE = 8
product_dtype = tile_triton.product_dtype


def bytes_per_logit(tile: Tile) -> float:
    return 4 + tile_triton.bytes_per_logit(tile)


def _product(tile: Tile) -> Tensor:
    """Returns `hidden @ weight.T` in float32, with its rows padded to `COLUMN_MULTIPLE`."""
    n_columns = len(tile.weight)
    padded = tile.hidden.new_empty(len(tile.hidden), round_up(n_columns, COLUMN_MULTIPLE), dtype=torch.float32)
    float32_product(tile.hidden, tile.weight.T, out=padded[:, :n_columns])
    return padded


def accumulate(tile: Tile, sums: RunningSums, scratch: Tensor | None) -> None:
    tile_triton.accumulate(tile, sums, scratch, _product(tile))


def logit_gradients(tile: Tile, nontarget_logsumexp: Tensor, row_scale: Tensor, scratch: Tensor) -> None:
    tile_triton.logit_gradients(tile, nontarget_logsumexp, row_scale, scratch, _product(tile))
