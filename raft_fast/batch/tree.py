"""Packs sequences into one batch in which every shared prefix stands once.

    system, image, question -+- end of turn, y
                             +- instruction, end of turn -+- z+
                                                          +- z-

In sorted order, a sequence shares its longest prefix with the one before it. What is left of it is one *segment* of
the tree, and one varlen sequence for attention: its queries are those tokens, and its keys are its whole path.
"""

import hashlib
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from raft_fast.batch.images import ImageFile, load_image
from raft_fast.batch.tokenize import TokenSequence
from raft_fast.config import Sharing
from raft_fast.families.base import VisionFamily

# What a rank runs when it has nothing to do but must keep step with the others. None of it is scored.
IDLE = TokenSequence(np.zeros(9, np.int64), np.arange(9), prompt_length=9, is_trace=False)


@dataclass(frozen=True)
class Pixels:
    """The inputs of one call of the vision encoder. With no `images` they are a blank image's."""

    images: tuple[ImageFile, ...]
    inputs: dict[str, Tensor]

    def pin_memory(self) -> Self:
        return replace(self, inputs={name: value.pin_memory() for name, value in self.inputs.items()})


def load_pixels(family: VisionFamily, images: Sequence[ImageFile], even_if_none: bool = False) -> Pixels | None:
    """Decodes and preprocesses the images. Without any, returns None.

    With `even_if_none` it returns a blank image instead, because sharded ranks must all call the vision encoder.
    """
    if images:
        pictures = [load_image(image.path) for image in images]
    elif even_if_none:
        pictures = [Image.new("RGB", (64, 1))]
    else:
        return None
    return Pixels(tuple(images), family.pixel_inputs(pictures))


class KeptKeys:
    """Each layer's keys and values from earlier batches. A later batch's `key_rows` count from their start."""

    def __init__(self) -> None:
        self.n_tokens = 0
        self._layers: dict[object, tuple[Tensor, Tensor]] = {}

    def extend(self, layer: object, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Adds a batch's [T, heads, D] to that layer's, and returns them all."""
        kept_key, kept_value = self._layers.get(layer, (key[:0], value[:0]))
        self._layers[layer] = torch.cat([kept_key, key]), torch.cat([kept_value, value])
        return self._layers[layer]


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

    pixels: Pixels | None = None  # of those `images` whose features are not cached
    segments: tuple[TokenSequence, ...] = ()  # [G] the sequence that each ends, for a model that is not packed
    kept: KeptKeys | None = None

    def _with_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {}
        for name, value in vars(self).items():
            if torch.is_tensor(value):
                changed[name] = change(value)
        return replace(self, **changed)

    def pin_memory(self) -> Self:
        pinned = self._with_tensors(Tensor.pin_memory)
        if self.pixels is None:
            return pinned
        return replace(pinned, pixels=self.pixels.pin_memory())

    def to(self, device: torch.device) -> Self:
        return self._with_tensors(lambda tensor: tensor.to(device, non_blocking=True))


def tree_of(sequence: TokenSequence, sharing: Sharing) -> int:
    """Returns the number of the sequence's tree. Only sequences of one tree may share a prefix."""
    is_long = len(sequence.tokens) > sequence.longrope_limit
    if sequence.inputs is None:  # a packed model
        return 2 * is_long + (sharing == "pair" and sequence.is_trace)
    # A model that we don't know may show an image to the tokens before it, or attend to its prompt in both directions.
    content = bytes(is_long) + "".join(image.digest for image in sequence.images).encode()
    if sharing == "pair":
        content += sequence.tokens[: sequence.prompt_length].tobytes()
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest())


class _Branch(NamedTuple):
    """A sequence with an identity for each token that is run. Two share a token while all so far agree."""

    sequence: TokenSequence
    tree: int
    identities: np.ndarray  # a token's id; for an image's placeholder, -1 minus its row in the features

    def sort_key(self) -> tuple[int, bytes]:
        return self.tree, self.identities.tobytes()


def _branches(sequences: Iterable[TokenSequence], sharing: Sharing) -> tuple[list[_Branch], tuple[ImageFile, ...]]:
    """Returns a branch for each sequence, and the distinct images in the order of their features."""
    branches = []
    first_feature_row: dict[ImageFile, int] = {}
    n_features = 0
    for index, sequence in enumerate(sequences):
        identities = sequence.tokens[:-1].copy()  # the last token predicts nothing
        for image, slots in zip(sequence.images, sequence.image_slots, strict=True):
            if image not in first_feature_row:
                first_feature_row[image] = n_features
                n_features += len(slots)
            identities[slots] = -1 - (first_feature_row[image] + np.arange(len(slots)))
        tree = index if sharing == "none" else tree_of(sequence, sharing)
        branches.append(_Branch(sequence, tree, identities))
    return branches, tuple(first_feature_row)


def _shared_length(first: _Branch, second: _Branch) -> int:
    """Returns the length of the prefix that two branches share."""
    if first.tree != second.tree:
        return 0
    length = min(len(first.identities), len(second.identities))
    differences = np.flatnonzero(first.identities[:length] != second.identities[:length])
    if len(differences):
        return int(differences[0])
    return length


class _Segment(NamedTuple):
    """The tokens of a branch that no earlier branch has: from `start` to its end."""

    branch: _Branch
    start: int
    path: np.ndarray  # the packed row of each token of the whole branch


def _lay_out(branches: Sequence[_Branch]) -> tuple[list[_Segment], dict[int, np.ndarray]]:
    """Gives every token a row of the packed batch. Returns the segments in order, and each branch's path by index."""
    order = sorted(range(len(branches)), key=lambda index: branches[index].sort_key())
    segments = []
    paths: dict[int, np.ndarray] = {}
    n_rows = 0
    previous = None
    for index in order:
        branch = branches[index]
        shared_rows = np.zeros(0, np.int64)
        if previous is not None:
            shared_rows = paths[previous][: _shared_length(branches[previous], branch)]
        n_own = len(branch.identities) - len(shared_rows)
        paths[index] = np.concatenate([shared_rows, np.arange(n_rows, n_rows + n_own)])
        if n_own:
            segments.append(_Segment(branch, len(shared_rows), paths[index]))
        n_rows += n_own
        previous = index
    return segments, paths


def _joined(arrays: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays, axis=-1))


def _offsets(lengths: Iterable[int]) -> Tensor:
    return torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32))


def _with_replies(sequences: Iterable[TokenSequence]) -> list[TokenSequence]:
    return [sequence for sequence in sequences if len(sequence.reply)]


def batch_of_segments(
    tokens: Sequence[np.ndarray], positions: Sequence[np.ndarray], paths: Sequence[np.ndarray]
) -> PackedBatch:
    """Takes each segment's own tokens and positions, and its whole path. The batch has no images or targets yet."""
    query_lengths = tuple(map(len, tokens))
    key_lengths = tuple(map(len, paths))
    no_rows = torch.zeros(0, dtype=torch.int64)
    return PackedBatch(
        tokens=_joined(tokens),
        positions=_joined(positions),
        key_rows=_joined(paths),
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        cu_query_lengths=_offsets(query_lengths),
        cu_key_lengths=_offsets(key_lengths),
        images=(),
        image_rows=no_rows,
        feature_rows=no_rows,
        predictor_rows=no_rows,
        targets=no_rows,
        cu_seqlens=_offsets([]),
    )


def pack(sequences: Sequence[TokenSequence], sharing: Sharing) -> PackedBatch:
    """Returns the sequences as one batch, whose targets are their replies in the order given."""
    runnable = _with_replies(sequences) or [IDLE]
    branches, images = _branches(runnable, sharing)
    segments, paths = _lay_out(branches)

    tokens = []
    positions = []
    identities = []
    key_rows = []
    unpacked_sequences = []
    for branch, start, path in segments:
        own = slice(start, len(path))
        tokens.append(branch.sequence.tokens[own])
        positions.append(branch.sequence.positions[..., own])
        identities.append(branch.identities[own])
        key_rows.append(path)
        if branch.sequence.inputs is not None:
            unpacked_sequences.append(branch.sequence)
    packed_identities = _joined(identities)
    is_placeholder = packed_identities < 0

    predictor_rows = []
    targets = []
    for index, sequence in enumerate(runnable):
        predictor_rows.append(paths[index][sequence.prompt_length - 1 :])  # a token is predicted by the one before it
        targets.append(sequence.reply)

    return replace(
        batch_of_segments(tokens, positions, key_rows),
        images=images,
        image_rows=is_placeholder.nonzero()[:, 0],
        feature_rows=-1 - packed_identities[is_placeholder],
        predictor_rows=_joined(predictor_rows),
        targets=_joined(targets),
        cu_seqlens=_offsets(len(sequence.reply) for sequence in sequences),
        segments=tuple(unpacked_sequences),
    )


@dataclass(frozen=True)
class Packer:
    """Makes the batches that one model takes. It holds no weights, so it can be sent to a worker process."""

    sharing: Sharing
    vision: VisionFamily | None = None  # None for a text model, and for one that loads its own pixels

    def __call__(
        self, sequences: Sequence[TokenSequence], cached: Container[ImageFile] = (), even_if_none: bool = False
    ) -> PackedBatch:
        """Packs the sequences, and loads the pixels of the images that are not `cached`, as `load_pixels` does."""
        batch = pack(sequences, self.sharing)
        if self.vision is None:
            return batch
        missing = [image for image in batch.images if image not in cached]
        return replace(batch, pixels=load_pixels(self.vision, missing, even_if_none))


def packed_length(sequences: Iterable[TokenSequence], sharing: Sharing) -> int:
    """Returns the number of tokens that `pack` would run, without packing."""
    branches, _ = _branches(_with_replies(sequences), sharing)
    branches.sort(key=_Branch.sort_key)
    n_tokens = sum(len(branch.identities) for branch in branches)
    for first, second in pairwise(branches):
        n_tokens -= _shared_length(first, second)
    return n_tokens
