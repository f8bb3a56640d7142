"""Qwen2.5-VL: an image is a grid of tokens, and positions have three axes (M-RoPE)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from raft_fast.data.images import ImageFile
from raft_fast.errors import UserError
from raft_fast.models.family import VisionFamily


def _token_side(processor: Any) -> int:
    return processor.image_processor.patch_size * processor.image_processor.merge_size


class Qwen25VL(VisionFamily):
    def _limit_image_size(self, processor: Any, max_image_tokens: int) -> None:
        size = processor.image_processor.size
        size["longest_edge"] = min(size["longest_edge"], max_image_tokens * _token_side(processor) ** 2)  # an area
        size["shortest_edge"] = min(size["shortest_edge"], size["longest_edge"])

    def _grid(self, image: ImageFile) -> tuple[int, int]:
        size, side = self.processor.image_processor.size, _token_side(self.processor)
        try:
            height, width = smart_resize(image.height, image.width, side, size["shortest_edge"], size["longest_edge"])
        except ValueError as error:
            raise UserError(f"image {image.path}: {error}") from None
        return height // side, width // side

    def image_text(self, image: ImageFile) -> str:
        rows, columns = self._grid(image)
        return self.processor.image_token * (rows * columns)

    def positions(self, length: int, images: Sequence[ImageFile], slots: Sequence[np.ndarray]) -> np.ndarray:
        """[3, L] time, row and column. Text counts up on all three, and resumes after an image's longer side."""
        positions = np.tile(np.arange(length), (3, 1))
        for image, placeholders in zip(images, slots, strict=True):
            rows, columns = self._grid(image)
            start = positions[0, placeholders[0]]
            positions[:, placeholders] = start + np.indices((1, rows, columns)).reshape(3, -1)
            positions[:, placeholders[-1] + 1 :] -= rows * columns - max(rows, columns)
        return positions

    def stock_inputs(self, tokens: Tensor, images: Sequence[ImageFile]) -> dict[str, Tensor]:
        is_image = tokens[None] == self.processor.image_token_id
        return super().stock_inputs(tokens, images) | {"mm_token_type_ids": is_image.int()}
