"""Packs sequences into one batch in which every shared prefix stands once.

    system, image, question -+- end of turn, y
                             +- instruction, end of turn -+- z+
                                                          +- z-

In sorted order, a sequence shares its longest prefix with the one before it. What is left of it is one *segment* of
the tree, and one varlen sequence for attention: its queries are those tokens, and its keys are its whole path.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from raft_fast.batch.tokenize import TokenSequence
from raft_fast.config import Sharing
from raft_fast.families.base import VisionFamily
from raft_fast.images import ImageFile, load_image

# What a rank runs when it has nothing to do but must keep step with the others. None of it is scored.
IDLE = TokenSequence(np.zeros(9, np.int64), np.arange(9), prompt_length=9, is_trace=False)


@dataclass(frozen=True)
class Pixels:
    """One call of the vision tower. With no `images` it holds a blank one, to keep step with other ranks."""

    images: tuple[ImageFile, ...]
    inputs: dict[str, Tensor]

    def pin_memory(self) -> Self:
        return replace(self, inputs={name: value.pin_memory() for name, value in self.inputs.items()})


def load_pixels(family: VisionFamily, images: Sequence[ImageFile], even_if_none: bool = False) -> Pixels | None:
    """Decodes and preprocesses the images. Without any, returns None, or on request a blank one."""
    if not images and not even_if_none:
        return None
    pictures = [load_image(image.path) for image in images] or [Image.new("RGB", (64, 1))]
    return Pixels(tuple(images), family.pixel_inputs(pictures))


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

    pixels: Pixels | None = None  # of those `images` whose features are not kept
    segments: tuple[TokenSequence, ...] = ()  # [G] the sequence that each ends, for a model that is not packed

    def _with_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {name: change(value) for name, value in vars(self).items() if torch.is_tensor(value)}
        return replace(self, **changed)

    def pin_memory(self) -> Self:
        return replace(self._with_tensors(Tensor.pin_memory), pixels=self.pixels and self.pixels.pin_memory())

    def to(self, device: torch.device) -> Self:
        return self._with_tensors(lambda tensor: tensor.to(device, non_blocking=True))


def tree_of(sequence: TokenSequence, sharing: Sharing) -> int:
    """Returns a number that sequences must have in common to share a prefix."""
    if sequence.inputs is None:
        return int(sharing == "pair" and sequence.is_trace)
    # A model that we don't know may show an image to the tokens before it, or attend to its prompt in both directions.
    prompt = sequence.tokens[: sequence.prompt_length].tobytes() if sharing == "pair" else b""
    digests = "".join(image.digest for image in sequence.images).encode()
    return int.from_bytes(hashlib.blake2b(digests + prompt, digest_size=7).digest())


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
        return self._sequences_seen if self._sharing == "none" else tree_of(sequence, self._sharing), keys


def _shared_length(first: tuple[int, np.ndarray], second: tuple[int, np.ndarray]) -> int:
    if first[0] != second[0]:
        return 0
    length = min(len(first[1]), len(second[1]))
    differences = np.flatnonzero(first[1][:length] != second[1][:length])
    return int(differences[0]) if len(differences) else length


def _tree_order(keyed: tuple[int, np.ndarray]) -> tuple[int, bytes]:
    return keyed[0], keyed[1].tobytes()


def _joined(arrays: Iterable[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(list(arrays), axis=-1))


def _offsets(lengths: Iterable[int]) -> Tensor:
    return torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32))


def pack(sequences: Sequence[TokenSequence], sharing: Sharing) -> PackedBatch:
    """Returns the sequences as one batch, whose targets are their replies in the order given."""
    runnable = [sequence for sequence in sequences if len(sequence.reply)] or [IDLE]
    tree_keys = _TreeKeys(sharing)
    keyed = [tree_keys(sequence) for sequence in runnable]

    paths: dict[int, np.ndarray] = {}  # for each sequence, the packed row of each of its tokens
    segments: list[tuple[int, slice]] = []
    n_tokens, previous = 0, None
    for index in sorted(range(len(runnable)), key=lambda index: _tree_order(keyed[index])):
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
        segments=tuple(runnable[index] for index, _ in segments if runnable[index].inputs is not None),
    )


def packed_length(sequences: Iterable[TokenSequence], sharing: Sharing) -> int:
    """Returns the number of tokens that `pack` would run, without packing."""
    tree_keys = _TreeKeys(sharing)
    keyed = sorted((tree_keys(sequence) for sequence in sequences if len(sequence.reply)), key=_tree_order)
    return sum(len(keys) for _, keys in keyed) - sum(_shared_length(*pair) for pair in pairwise(keyed))
