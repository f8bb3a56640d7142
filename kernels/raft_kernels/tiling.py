"""Cuts the head into tiles that fit the scratch memory, in the dtype and alignment that a back end multiplies."""

import math
from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType

import torch
from torch import Tensor

from raft_kernels.tile import COLUMN_MULTIPLE, Tile

# A GPU needs large tiles to fill it; on a CPU they should stay in the cache.
DEFAULT_SCRATCH_BYTES = {"cuda": 256 * 2**20, "cpu": 16 * 2**20}
_ROW_MULTIPLE = 16
_MOST_COLUMNS = 2**21  # CUDA allows 65,535 blocks along a grid's second axis


def default_scratch_bytes(like: Tensor) -> int:
    return DEFAULT_SCRATCH_BYTES["cuda" if like.is_cuda else "cpu"]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _even_span(size: int, most: float, multiple: int) -> int:
    """Returns the length that cuts `size` into the fewest near-equal pieces.

    It is a multiple of `multiple`, and at most `most`, unless that is less than one multiple.
    """
    if size == 0:
        return multiple
    longest = max(int(most) // multiple, 1) * multiple
    n_pieces = math.ceil(size / longest)
    return round_up(math.ceil(size / n_pieces), multiple)


class Tiling:
    def __init__(
        self, head: Tile, implementation: ModuleType, scratch_bytes: int | None, with_weight_gradient: bool = False
    ) -> None:
        """`head` describes all [N, V] logits. Its hidden states set the dtype of the product."""
        self._dtype = implementation.product_dtype(head.hidden.dtype)
        self.hidden_size = round_up(head.hidden.shape[1], implementation.HIDDEN_MULTIPLE)
        self._head = replace(head, hidden=self.operand(head.hidden))
        self._scratch: Tensor | None = None

        # A tile takes height * width * bytes_per_logit + width * bytes_per_column.
        bytes_per_logit = implementation.bytes_per_logit(self._head)
        bytes_per_column = 0
        if not self._is_operand(head.weight):
            bytes_per_column += self._dtype.itemsize * self.hidden_size  # a copy of the tile's weight
        if with_weight_gradient:
            bytes_per_column += 4 * self.hidden_size  # its gradient, in float32

        budget = scratch_bytes or default_scratch_bytes(head.hidden)
        rows_if_square = math.sqrt(budget / bytes_per_logit)
        rows_if_narrowest = (budget / COLUMN_MULTIPLE - bytes_per_column) / bytes_per_logit
        self._height = _even_span(len(head.hidden), min(rows_if_square, rows_if_narrowest), _ROW_MULTIPLE)
        most_columns = budget / (self._height * bytes_per_logit + bytes_per_column)
        self._width = _even_span(len(head.weight), min(most_columns, _MOST_COLUMNS), COLUMN_MULTIPLE)

    def _is_operand(self, matrix: Tensor) -> bool:
        is_aligned = matrix.is_contiguous() and matrix.data_ptr() % 16 == 0
        return is_aligned and matrix.dtype == self._dtype and matrix.shape[1] == self.hidden_size

    def operand(self, matrix: Tensor) -> Tensor:
        """Returns the matrix [n, H] itself if it can be multiplied as it is, else a copy padded to `hidden_size`."""
        if self._is_operand(matrix):
            return matrix
        copy = matrix.new_empty(len(matrix), self.hidden_size, dtype=self._dtype)
        copy[:, : matrix.shape[1]] = matrix
        copy[:, matrix.shape[1] :] = 0
        return copy

    def column_spans(self) -> list[slice]:
        return [slice(start, start + self._width) for start in range(0, len(self._head.weight), self._width)]

    def tiles(self, columns: slice) -> Iterator[tuple[slice, Tile]]:
        """Yields each span of rows with its tile. Only these columns of the weight are copied, if any must be."""
        head = self._head
        weight = self.operand(head.weight[columns])
        targets = head.targets - columns.start
        bias = None
        if head.bias is not None:
            bias = head.bias[columns].to(torch.float32).contiguous()
        for start in range(0, len(head.hidden), self._height):
            rows = slice(start, start + self._height)
            yield rows, replace(head, hidden=head.hidden[rows], weight=weight, bias=bias, targets=targets[rows])

    def scratch(self, tile: Tile) -> Tensor:
        """Returns a buffer [R, C] for the tile. All tiles share its memory."""
        if self._scratch is None:
            self._scratch = tile.hidden.new_empty(self._height, self._width)
        return self._scratch[: len(tile.hidden), : len(tile.weight)]
