"""The padded batch that a stock forward pass takes, and where a prefix tree's tokens stand in it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raft_fast.batch.tokenize import TokenSequence
from raft_fast.batch.tree import PackedBatch


class TreeRows(NamedTuple):
    """Maps between the tree's R rows and the B x T rows of the padded batch."""

    shape: tuple[int, int]  # B, T
    picked: Tensor  # [R] for each row of the tree, one padded row that holds it
    copies: Tensor  # [B * T] for each padded row, its row of the tree; padding takes the first


def tree_rows(batch: PackedBatch) -> TreeRows:
    """Each segment's path is one row of the batch, padded on the right."""
    device, width = batch.tokens.device, max(batch.key_lengths)
    ends, n_own = np.array(batch.key_lengths)[:, None], np.array(batch.query_lengths)[:, None]
    is_filled = np.arange(width) < ends
    filled, picked = (
        torch.from_numpy(np.flatnonzero(mask)).to(device, non_blocking=True)
        for mask in (is_filled, is_filled & (np.arange(width) >= ends - n_own))
    )
    copies = batch.key_rows.new_zeros(is_filled.size).index_copy(0, filled, batch.key_rows)
    return TreeRows((len(ends), width), picked, copies)


def _stacked(rows: Sequence[np.ndarray | None], width: int, on_left: bool, fill: int = 0) -> Tensor:
    """Rows [L, ...] -> [B, width, ...]. A row that is None is all padding, and so is what other axes lack."""
    present = [row for row in rows if row is not None]
    others = np.max([row.shape for row in present], axis=0)[1:]
    padded = np.full((len(rows), width, *others), fill, present[0].dtype)
    for target, row in zip(padded, rows, strict=True):
        if row is not None:
            start = width - len(row) if on_left else 0
            target[(slice(start, start + len(row)), *map(slice, row.shape[1:]))] = row
    return torch.from_numpy(padded)


def padded_inputs(sequences: Sequence[TokenSequence], to_generate: bool, padding: int) -> dict[str, Tensor]:
    """Returns the model's arguments but for the pixels: padded on the left to generate, or else on the right.

    For scoring, the last token is left out, since it predicts nothing.
    """
    tokens = [sequence.tokens if to_generate else sequence.tokens[:-1] for sequence in sequences]
    width = max(map(len, tokens))
    inputs = {
        "input_ids": _stacked(tokens, width, to_generate, padding),
        "attention_mask": _stacked(list(map(np.ones_like, tokens)), width, to_generate),
    }
    # Padding on the right goes on like a reply, which no earlier token looks at.
    lengths = [len(row) if to_generate else width for row in tokens]
    extras = [each.inputs.extended(n) if each.inputs else {} for each, n in zip(sequences, lengths, strict=True)]
    for name in {name: None for extra in extras for name in extra}:
        inputs[name] = _stacked([extra.get(name) for extra in extras], width, to_generate)
    grids = [sequence.inputs.grids for sequence in sequences if sequence.inputs and sequence.inputs.grids]
    for name in grids[0] if grids else ():
        inputs[name] = torch.from_numpy(np.concatenate([each[name] for each in grids]))
    return inputs
