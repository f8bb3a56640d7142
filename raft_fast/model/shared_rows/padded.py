"""The padded batch that a stock forward pass takes, and the two ways to give it its images."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from raft_fast.batch.images import load_image
from raft_fast.batch.tokenize import TokenSequence
from raft_fast.batch.tree import load_pixels
from raft_fast.families.base import Family, VisionFamily
from raft_fast.families.other import OtherVisionFamily, decoder_arguments
from raft_fast.model.attention import gather_rows
from raft_fast.model.vision import ImageFeatures

Keywords = dict[str, Any]


def _stacked(rows: Sequence[np.ndarray | None], width: int, on_left: bool, fill: int = 0) -> Tensor:
    """Pads rows [L, ...] to [B, width, ...], on all axes. A row that is None is all padding."""
    present = [row for row in rows if row is not None]
    other_axes = np.max([row.shape for row in present], axis=0)[1:]
    padded = np.full((len(rows), width, *other_axes), fill, present[0].dtype)
    for target, row in zip(padded, rows, strict=True):
        if row is None:
            continue
        start = width - len(row) if on_left else 0
        place = [slice(size) for size in row.shape]
        place[0] = slice(start, start + len(row))
        target[tuple(place)] = row
    return torch.from_numpy(padded)


def padded_inputs(sequences: Sequence[TokenSequence], to_generate: bool, padding: int) -> dict[str, Tensor]:
    """Returns the model's arguments but for the pixels: padded on the left to generate, or else on the right.

    For scoring, the last token is left out, since it predicts nothing.
    """
    tokens = [sequence.tokens for sequence in sequences]
    if not to_generate:
        tokens = [row[:-1] for row in tokens]
    width = max(map(len, tokens))
    inputs = {
        "input_ids": _stacked(tokens, width, to_generate, padding),
        "attention_mask": _stacked([np.ones_like(row) for row in tokens], width, to_generate),
    }

    by_token: dict[str, list[np.ndarray | None]] = {}
    grids: dict[str, list[np.ndarray]] = {}
    for index, sequence in enumerate(sequences):
        if sequence.inputs is None:
            continue
        # Padding on the right goes on like a reply, which no earlier token looks at.
        length = len(sequence.tokens) if to_generate else width
        for name, value in sequence.inputs.extended(length).items():
            by_token.setdefault(name, [None] * len(sequences))[index] = value
        for name, value in sequence.inputs.grids.items():
            grids.setdefault(name, []).append(value)
    for name, rows in by_token.items():
        inputs[name] = _stacked(rows, width, to_generate)
    for name, parts in grids.items():
        inputs[name] = torch.from_numpy(np.concatenate(parts))
    return inputs


@contextmanager
def _changing_first_call(decoder: Any, change: Callable[[Keywords], Keywords]) -> Iterator[None]:
    """`change` gets the keywords of the decoder's next call, and returns those to replace."""

    def hook(_: Any, arguments: Any, keywords: Keywords) -> tuple[Any, Keywords]:
        handle.remove()
        return arguments, keywords | change(keywords)

    with decoder.register_forward_pre_hook(hook, with_kwargs=True) as handle:
        yield


def placing_features(
    model: Any, family: VisionFamily, sequences: Sequence[TokenSequence], is_padded_on_left: bool, features: Tensor
) -> AbstractContextManager[None]:
    """Puts `features` [placeholders, width] in the padded sequences' placeholders, in the decoder's next call."""

    def place(keywords: Keywords) -> Keywords:
        embeddings = keywords["inputs_embeds"]
        width = embeddings.shape[1]
        slots = [np.zeros(0, int)]
        for row, sequence in enumerate(sequences):
            start = row * width
            if is_padded_on_left:
                start += width - len(sequence.tokens)
            for image_slots in sequence.image_slots:
                slots.append(start + image_slots)
        rows = torch.from_numpy(np.concatenate(slots)).to(embeddings.device)
        return family.decoder_inputs(embeddings, rows, features.to(embeddings))

    return _changing_first_call(model.get_decoder(), place)


@contextmanager
def showing_pixels(
    model: Any, family: Family, sequences: Sequence[TokenSequence], inputs: Mapping[str, Tensor]
) -> Iterator[dict[str, Tensor]]:
    """Yields the pixel arguments to add to `inputs`, with which the model encodes the images itself."""
    assert isinstance(family, OtherVisionFamily)
    shown = [sequence.images for sequence in sequences if sequence.images]
    # States for cross-attention can be copied afterwards. Any other model is given each sequence's own pixels.
    encoded = list(dict.fromkeys(shown)) if family.attends_to_images else shown
    pictures = []
    for images in encoded:
        pictures.append([load_image(image.path) for image in images])
    pixels = {}
    for name, value in family.row_inputs(pictures).items():
        if name not in inputs and name != "attention_mask":
            pixels[name] = value.to(model.device, model.dtype if value.is_floating_point() else None)
    if not family.attends_to_images:
        yield pixels
        return

    def copy_states(keywords: Keywords) -> Keywords:
        states = keywords["cross_attention_states"].unflatten(0, (len(encoded), -1))
        rows = torch.tensor([encoded.index(images) for images in shown], device=states.device)
        # Tokens before the first image attend to every state, so those that pad a row's images must be hidden.
        mask = keywords["cross_attention_mask"]
        counts = [len(images) for images in shown]
        n_states = mask.shape[-1]
        image_of_state = torch.arange(n_states, device=mask.device) * max(counts) // n_states
        is_padding = image_of_state >= rows.new_tensor(counts)[:, None, None, None]
        return {
            "cross_attention_states": gather_rows(states, rows).flatten(0, 1),
            "cross_attention_mask": mask.masked_fill(is_padding, torch.finfo(mask.dtype).min),
        }

    with _changing_first_call(model.get_decoder(), copy_states):
        yield pixels


@torch.no_grad()
def can_place_features(model: Any, family: VisionFamily, sequence: TokenSequence) -> bool:
    """Whether images reach the language model through its input embeddings alone, so that they can be cached."""
    if not isinstance(family, OtherVisionFamily):
        return True
    if family.attends_to_images:
        return False
    inputs = padded_inputs([sequence], to_generate=True, padding=0)
    inputs = {name: value.to(model.device) for name, value in inputs.items()}
    pixels = load_pixels(family, sequence.images)
    assert pixels
    try:
        with showing_pixels(model, family, [sequence], inputs) as own_pixels:
            from_pixels = decoder_arguments(model, inputs | own_pixels)
        features = ImageFeatures(family, 0).run_encoder(model, pixels, model.device)
        with placing_features(model, family, [sequence], True, features):
            from_features = decoder_arguments(model, inputs)
    except Exception:  # it cannot do without pixels, or hands its decoder something else
        return False
    return _have_like_tensors(from_features, from_pixels)


def _have_like_tensors(found: Keywords, expected: Keywords) -> bool:
    found_tensors = [value.float() for value in tree_leaves(found) if torch.is_tensor(value)]
    expected_tensors = [value.float() for value in tree_leaves(expected) if torch.is_tensor(value)]
    if len(found_tensors) != len(expected_tensors):
        return False
    for first, second in zip(found_tensors, expected_tensors, strict=True):
        if first.shape != second.shape:
            return False
        is_close = (first - second).norm() <= 0.05 * second.norm()
        if not (is_close or first.equal(second)):  # a mask may hold infinities
            return False
    return True
