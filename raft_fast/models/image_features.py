"""Runs the frozen vision tower, and remembers what it said."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from raft_fast.data.images import ImageFile, load_image
from raft_fast.models.family import VisionFamily


class ImageFeatures:
    """The cache fills and then stays as it is: each epoch visits every image, so evicting one gains nothing."""

    def __init__(self, family: VisionFamily, cache_bytes: int) -> None:
        self._family = family
        self._cache: dict[ImageFile, Tensor] = {}
        self._free_bytes = cache_bytes

    def missing(self, images: Sequence[ImageFile]) -> list[ImageFile]:
        return [image for image in images if image not in self._cache]

    @torch.no_grad()
    def encode(self, model: Any, images: Sequence[ImageFile], device: torch.device, run_tower: bool) -> list[Tensor]:
        """[tokens, H] for each image. With `run_tower` the tower is called once even if no image needs it."""
        missing, encoded = self.missing(images), {}
        if missing or run_tower:
            pictures = [load_image(image.path) for image in missing] or [Image.new("RGB", (64, 1))]
            inputs = {name: value.to(device) for name, value in self._family.pixel_inputs(pictures).items()}
            features = torch.cat([part.flatten(0, -2) for part in model.get_image_features(**inputs).pooler_output])
            if missing:
                lengths = [self._family.image_length(image) for image in missing]
                encoded = dict(zip(missing, features.split(lengths), strict=True))
        for image, features in encoded.items():
            if features.nbytes <= self._free_bytes:
                self._cache[image] = features.to("cpu", copy=True)
                self._free_bytes -= features.nbytes
        return [encoded[image] if image in encoded else self._cache[image].to(device) for image in images]
