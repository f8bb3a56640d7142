"""Packs sequences into one batch in which every shared prefix stands once.

    system, image, question -+- end of turn, y
                             +- instruction, end of turn -+- z+
                                                          +- z-

In sorted order, a sequence shares its longest prefix with the one before it. What is left of it is one *segment* of
the tree, and one varlen sequence for attention: its queries are those tokens, and its keys are its whole path.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from raft_fast.config import Sharing
from raft_fast.data.images import ImageFile
from raft_fast.packing.sequences import TokenSequence

# What a rank runs when it has nothing to do but must keep step with the others. None of it is scored.
IDLE = TokenSequence(np.zeros(9, np.int64), np.arange(9), prompt_length=9, is_trace=False)


@dataclass(frozen=True)
class PackedBatch:
    """T tokens to run, in G segments, that predict the N reply tokens of S sequences."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T] or [3, T], each token's place in its own sequence

    key_rows: Tensor  # the segments' paths, one after another, as indices into the T tokens
    query_lengths: tuple[int, ...]  # [G]
    key_lengths: tuple[int, ...]  # [G]
    cu_query_lengths: Tensor  # [G + 1] int32
    cu_key_lengths: Tensor  # [G + 1] int32

    images: tuple[ImageFile, ...]  # each distinct image once
    image_rows: Tensor  # the tokens that are placeholders
    feature_rows: Tensor  # for each of those, its row in the features of `images`, one image after another

    predictor_rows: Tensor  # [N] the token whose hidden state predicts each target
    targets: Tensor  # [N]
    cu_seqlens: Tensor  # [S + 1] where each sequence's targets start, in the order that they were given

    def to(self, device: torch.device) -> Self:
        values: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(self)}
        moved: dict[str, Any] = {name: value.to(device) for name, value in values.items() if isinstance(value, Tensor)}
        return replace(self, **moved)


class _TreeKeys:
    """Gives a sequence one key for each token that is run. Sequences share a token while all their keys agree."""

    def __init__(self, sharing: Sharing) -> None:
        self._sharing = sharing
        self._sequences_seen = 0
        self.first_feature_rows: dict[ImageFile, int] = {}
        self._n_features = 0

    def __call__(self, sequence: TokenSequence) -> tuple[int, np.ndarray]:
        """The tree that the sequence belongs to, and its keys: a token's id, or -1 - a placeholder's feature row."""
        keys = sequence.tokens[:-1].copy()  # the last token predicts nothing
        for image, slots in zip(sequence.images, sequence.image_slots, strict=True):
            if image not in self.first_feature_rows:
                self.first_feature_rows[image] = self._n_features
                self._n_features += len(slots)
            keys[slots] = -1 - (self.first_feature_rows[image] + np.arange(len(slots)))
        self._sequences_seen += 1
        return {"all": 0, "pair": int(sequence.is_trace), "none": self._sequences_seen}[self._sharing], keys


def _shared_length(first: tuple[int, np.ndarray], second: tuple[int, np.ndarray]) -> int:
    if first[0] != second[0]:
        return 0
    length = min(len(first[1]), len(second[1]))
    differences = np.flatnonzero(first[1][:length] != second[1][:length])
    return int(differences[0]) if len(differences) else length


def _joined(arrays: Iterable[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(list(arrays), axis=-1))


def _offsets(lengths: Iterable[int]) -> Tensor:
    return torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32))


def pack(sequences: Sequence[TokenSequence], sharing: Sharing) -> PackedBatch:
    runnable = [sequence for sequence in sequences if len(sequence.reply)] or [IDLE]
    tree_keys = _TreeKeys(sharing)
    keyed = [tree_keys(sequence) for sequence in runnable]

    paths: dict[int, np.ndarray] = {}  # for each sequence, the packed row of each of its tokens
    segments: list[tuple[int, slice]] = []
    n_tokens, previous = 0, None
    for index in sorted(range(len(runnable)), key=lambda index: (keyed[index][0], keyed[index][1].tobytes())):
        length = len(keyed[index][1])
        shared = 0 if previous is None else _shared_length(keyed[previous], keyed[index])
        paths[index] = np.arange(n_tokens - shared, n_tokens - shared + length)
        if previous is not None:
            paths[index][:shared] = paths[previous][:shared]
        if shared < length:
            segments.append((index, slice(shared, length)))
        n_tokens, previous = n_tokens + length - shared, index

    keys = _joined(keyed[index][1][own] for index, own in segments)
    query_lengths = tuple(own.stop - own.start for _, own in segments)
    key_lengths = tuple(own.stop for _, own in segments)
    return PackedBatch(
        tokens=_joined(runnable[index].tokens[own] for index, own in segments),
        positions=_joined(runnable[index].positions[..., own] for index, own in segments),
        key_rows=_joined(paths[index] for index, _ in segments),
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        cu_query_lengths=_offsets(query_lengths),
        cu_key_lengths=_offsets(key_lengths),
        images=tuple(tree_keys.first_feature_rows),
        image_rows=(keys < 0).nonzero()[:, 0],
        feature_rows=-1 - keys[keys < 0],
        predictor_rows=_joined(paths[index][sequence.prompt_length - 1 :] for index, sequence in enumerate(runnable)),
        targets=_joined(sequence.reply for sequence in runnable),
        cu_seqlens=_offsets(len(sequence.reply) for sequence in sequences),
    )


def micro_batches(groups: Iterable[Sequence[TokenSequence]], budget: int, sharing: Sharing) -> list[PackedBatch]:
    """Packs the groups, in order, into batches of at most `budget` tokens. A group is never split, even if larger."""
    batches: list[list[TokenSequence]] = []
    tree_keys = _TreeKeys(sharing)
    in_batch: list[tuple[int, np.ndarray]] = []
    n_tokens = 0

    def tokens_added(keyed: list[tuple[int, np.ndarray]], earlier: list[tuple[int, np.ndarray]]) -> int:
        return sum(
            len(keys[1]) - max((_shared_length(keys, other) for other in [*earlier, *keyed[:index]]), default=0)
            for index, keys in enumerate(keyed)
        )

    for group in groups:
        keyed = [tree_keys(sequence) for sequence in group if len(sequence.reply)]
        n_tokens += tokens_added(keyed, in_batch)
        if not batches or n_tokens > budget:
            batches.append([])
            in_batch, n_tokens = [], tokens_added(keyed, [])
        batches[-1] += group
        in_batch += keyed
    return [pack(sequences, sharing) for sequences in batches]
