"""Runs the vision tower once for each image, and hands the language model its features.

What a frozen tower said is kept in host memory, by the image's content. A cache belongs to one loaded model and one
processor, so no entry can outlive the preprocessing that made it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from raft_fast.batch.padded import padded_inputs
from raft_fast.batch.tokenize import TokenSequence
from raft_fast.batch.tree import Pixels, load_pixels
from raft_fast.families.base import Family, VisionFamily
from raft_fast.families.other import OtherVisionFamily, decoder_arguments
from raft_fast.images import ImageFile, load_image
from raft_fast.model.attention import gather_rows

Features = dict[ImageFile, Tensor]  # [tokens, width] each


class ImageFeatures:
    def __init__(self, family: VisionFamily, cache_bytes: int, outlives_run: bool = False) -> None:
        """A cache that `outlives_run` also keeps the images that one run shows only once, for the next run."""
        self.family = family
        self.cache_bytes = cache_bytes
        self.outlives_run = outlives_run
        self._cache: Features = {}  # the first is evicted first
        self._free_bytes = cache_bytes

    def cached(self) -> set[ImageFile]:
        return set(self._cache)

    def missing(self, images: Iterable[ImageFile]) -> list[ImageFile]:
        """Returns each of the images that is not cached, once."""
        return [image for image in dict.fromkeys(images) if image not in self._cache]

    def that_fit(self, wanted: Sequence[ImageFile], dtype: torch.dtype) -> list[ImageFile]:
        """Returns as many of the images as an empty cache can hold."""
        fitting = []
        room = self.cache_bytes // (self.family.feature_width * dtype.itemsize)
        for image in wanted:
            length = self.family.image_length(image)
            if length <= room:
                fitting.append(image)
                room -= length
        return fitting

    def in_calls(self, images: Sequence[ImageFile], most_tokens: int) -> list[list[ImageFile]]:
        """Splits the images into calls of the encoder. Only a single image may exceed `most_tokens`."""
        calls: list[list[ImageFile]] = []
        n_tokens = 0
        for image in images:
            length = self.family.image_length(image)
            if not calls or n_tokens + length > most_tokens:
                calls.append([])
                n_tokens = 0
            calls[-1].append(image)
            n_tokens += length
        return calls

    def evict_last(self, images: Iterable[ImageFile]) -> None:
        """Makes all other images leave the cache before these."""
        for image in images:
            if image in self._cache:
                self._cache[image] = self._cache.pop(image)

    def run_tower(self, model: Any, pixels: Pixels, device: torch.device) -> Tensor:
        """Returns [tokens, width], one image after another."""
        inputs = {name: value.to(device, non_blocking=True) for name, value in pixels.inputs.items()}
        return self.family.encode(model, inputs)

    def by_image(self, pixels: Pixels, features: Tensor) -> Features:
        lengths = [self.family.image_length(image) for image in pixels.images]
        return dict(zip(pixels.images, features.split(lengths), strict=True)) if lengths else {}

    def _kept(self, image: ImageFile, device: torch.device) -> Tensor:
        features = self._cache[image]
        return (features.pin_memory() if device.type == "cuda" else features).to(device, non_blocking=True)

    def keep(self, features: Mapping[ImageFile, Tensor], make_room: bool = False) -> None:
        """Caches them as far as they fit. Each epoch visits every image, so evicting one for another seldom gains."""
        for image, values in features.items():
            if image in self._cache:
                self._free_bytes += self._cache.pop(image).nbytes
            while make_room and self._cache and values.nbytes > self._free_bytes:
                self._free_bytes += self._cache.pop(next(iter(self._cache))).nbytes
            if values.nbytes <= self._free_bytes:
                self._cache[image] = values.to("cpu", copy=True)
                self._free_bytes -= values.nbytes

    def rows(self, model: Any, images: Sequence[ImageFile], pixels: Pixels | None, device: torch.device) -> Tensor:
        """Returns the images' features [tokens, width]: from the tower for those in `pixels`, else from the cache."""
        fresh, no_rows = {}, []
        if pixels:
            encoded = self.run_tower(model, pixels, device)
            fresh = self.by_image(pixels, encoded)
            no_rows = [encoded[:0]]  # a tower that trains must run backward on every rank, for a blank image too
        if self.outlives_run or not model.training:  # in training, what is worth keeping is known beforehand
            self.keep(fresh)
        features = [fresh[image] if image in fresh else self._kept(image, device) for image in images]
        return torch.cat([*no_rows, *features])


@contextmanager
def _changing_first_call(decoder: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Iterator[None]:
    def hook(_: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        handle.remove()
        return arguments, keywords | change(keywords)

    with decoder.register_forward_pre_hook(hook, with_kwargs=True) as handle:
        yield


def placing_features(
    model: Any, family: VisionFamily, sequences: Sequence[TokenSequence], is_padded_on_left: bool, features: Tensor
) -> AbstractContextManager[None]:
    """Puts `features` [placeholders, width] in the padded sequences' placeholders, in the decoder's next call."""

    def place(keywords: dict[str, Any]) -> dict[str, Any]:
        embeddings = keywords["inputs_embeds"]
        width, slots = embeddings.shape[1], [np.zeros(0, int)]
        for row, sequence in enumerate(sequences):
            start = (row + 1) * width - len(sequence.tokens) if is_padded_on_left else row * width
            slots += [start + own for own in sequence.image_slots]
        rows = torch.from_numpy(np.concatenate(slots)).to(embeddings.device)
        return family.decoder_inputs(embeddings, rows, features.to(embeddings))

    return _changing_first_call(model.get_decoder(), place)


@contextmanager
def showing_pixels(
    model: Any, family: Family, sequences: Sequence[TokenSequence], inputs: Mapping[str, Tensor]
) -> Iterator[dict[str, Tensor]]:
    """Yields the arguments that `inputs` lack for the model to encode the sequences' images itself."""
    assert isinstance(family, OtherVisionFamily)
    shown = [sequence.images for sequence in sequences if sequence.images]
    # States for cross-attention can be copied afterwards. Any other model is given each sequence's own pixels.
    encoded = list(dict.fromkeys(shown)) if family.attends_to_images else shown
    pixels = family.row_inputs([[load_image(image.path) for image in images] for images in encoded])

    def copy_states(keywords: dict[str, Any]) -> dict[str, Any]:
        if not family.attends_to_images:
            return {}
        states = keywords["cross_attention_states"].unflatten(0, (len(encoded), -1))
        rows = torch.tensor([encoded.index(images) for images in shown], device=states.device)
        # Tokens before the first image attend to every state, so those that pad a row's images must be hidden.
        mask, counts = keywords["cross_attention_mask"], rows.new_tensor(list(map(len, shown)))
        image_of_state = torch.arange(mask.shape[-1], device=mask.device) * max(map(len, shown)) // mask.shape[-1]
        mask = mask.masked_fill(image_of_state >= counts[:, None, None, None], torch.finfo(mask.dtype).min)
        return {"cross_attention_states": gather_rows(states, rows).flatten(0, 1), "cross_attention_mask": mask}

    with _changing_first_call(model.get_decoder(), copy_states):
        yield {
            name: value.to(model.device, model.dtype if value.is_floating_point() else None)
            for name, value in pixels.items()
            if name not in inputs and name != "attention_mask"
        }


@torch.no_grad()
def can_place_features(model: Any, family: VisionFamily, sequence: TokenSequence) -> bool:
    """Whether all that the language model learns of a sequence's images is in its input embeddings."""
    if not isinstance(family, OtherVisionFamily):
        return True
    if family.attends_to_images:
        return False
    inputs = {name: value.to(model.device) for name, value in padded_inputs([sequence], True, 0).items()}
    pixels = load_pixels(family, sequence.images)
    assert pixels
    try:
        with showing_pixels(model, family, [sequence], inputs) as own_pixels:
            stock = decoder_arguments(model, inputs | own_pixels)
        features = ImageFeatures(family, 0).run_tower(model, pixels, model.device)
        with placing_features(model, family, [sequence], True, features):
            placed = decoder_arguments(model, inputs)
    except Exception:  # it cannot do without pixels, or hands its decoder something else
        return False
    ours, theirs = ([each.float() for each in tree_leaves(given) if torch.is_tensor(each)] for given in (placed, stock))
    return len(ours) == len(theirs) and all(
        first.shape == second.shape and (first.equal(second) or (first - second).norm() <= 0.05 * second.norm())
        for first, second in zip(ours, theirs, strict=True)
    )
