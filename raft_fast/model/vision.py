"""Runs the vision encoder once for each image, and hands the language model its features.

A frozen encoder's features are cached in host memory, by the image's content. A cache belongs to one loaded model and
one processor, so no entry can outlive the preprocessing that made it.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from raft_fast.batch.images import ImageFile
from raft_fast.batch.tree import Pixels
from raft_fast.families.base import VisionFamily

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

    def run_encoder(self, model: Any, pixels: Pixels, device: torch.device) -> Tensor:
        """Runs the vision encoder. Returns [tokens, width], one image after another."""
        inputs = {name: value.to(device, non_blocking=True) for name, value in pixels.inputs.items()}
        return self.family.encode(model, inputs)

    def by_image(self, pixels: Pixels, features: Tensor) -> Features:
        """Splits the result of `run_encoder`."""
        if not pixels.images:
            return {}
        lengths = [self.family.image_length(image) for image in pixels.images]
        return dict(zip(pixels.images, features.split(lengths), strict=True))

    def keep(self, features: Mapping[ImageFile, Tensor], make_room: bool = False) -> None:
        """Caches them as far as they fit. Each epoch visits every image, so evicting one for another seldom gains."""
        for image, values in features.items():
            if image in self._cache:
                self._evict(image)
            while make_room and self._cache and values.nbytes > self._free_bytes:
                self._evict(next(iter(self._cache)))
            if values.nbytes <= self._free_bytes:
                self._cache[image] = values.to("cpu", copy=True)
                self._free_bytes -= values.nbytes

    def _evict(self, image: ImageFile) -> None:
        self._free_bytes += self._cache.pop(image).nbytes

    def look_up(self, images: Sequence[ImageFile], fresh: Features, device: torch.device) -> list[Tensor]:
        """Returns each image's features on the device: those in `fresh`, or else the cached ones."""
        features = []
        for image in images:
            if image in fresh:
                features.append(fresh[image])
            elif device.type == "cuda":
                features.append(self._cache[image].pin_memory().to(device, non_blocking=True))
            else:
                features.append(self._cache[image].to(device))
        return features

    def rows(self, model: Any, images: Sequence[ImageFile], pixels: Pixels | None, device: torch.device) -> Tensor:
        """Returns the images' features [tokens, width]: from the encoder for those in `pixels`, else from the cache."""
        if pixels is None:
            return torch.cat(self.look_up(images, {}, device))
        encoded = self.run_encoder(model, pixels, device)
        fresh = self.by_image(pixels, encoded)
        if self.outlives_run or not model.training:  # a run caches the images that it repeats before its first step
            self.keep(fresh)
        # The empty slice keeps the encoder in the graph: if it trains, every rank must run its backward pass.
        return torch.cat([encoded[:0], *self.look_up(images, fresh, device)])
