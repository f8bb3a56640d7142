"""What every back end works on: one tile of the logits, and the running sums of an online softmax."""

from dataclasses import dataclass

from torch import Tensor

# Lower than any real logit, but finite, so that subtracting two shifts is never inf - inf.
LOWEST_SHIFT = -1e30
# A row of scratch is a multiple of this long, so a kernel may store whole, aligned blocks past a tile's last column.
COLUMN_MULTIPLE = 256


@dataclass(frozen=True)
class Tile:
    """The inputs of the logits `z = cap(logit_scale * (hidden @ weight.T + bias))` of R rows and C columns."""

    hidden: Tensor  # [R, H]
    weight: Tensor  # [C, H]
    bias: Tensor | None  # [C]
    targets: Tensor  # [R] int64, counted from the tile's first column; outside [0, C) where the target lies elsewhere
    logit_scale: float
    softcap: float | None


@dataclass(frozen=True)
class RunningSums:
    """Sums over each row's non-target tokens, in the tiles seen so far. All float32.

    Leaving the target out keeps every digit of 1 - p as p nears 1, where log-odds are most sensitive.
    A token's slope is the derivative of the soft cap at its logit, and 1 without a cap.
    """

    shift: Tensor  # [R] subtracted from the logits; it grows so that no exponential overflows
    sum_exp: Tensor  # [R] sum of exp(z - shift)
    weighted: Tensor | None  # [R, H] sum of exp(z - shift) * slope * weight; None when no gradient is wanted
    target_logit: Tensor  # [R] written by the tile that holds the target

    def __getitem__(self, rows: slice) -> "RunningSums":
        """Returns views of these rows."""
        weighted = None if self.weighted is None else self.weighted[rows]
        return RunningSums(self.shift[rows], self.sum_exp[rows], weighted, self.target_logit[rows])
