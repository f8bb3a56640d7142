"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: an image is a grid of tokens, and positions have three axes (M-RoPE)."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from raft_fast.batch.images import ImageFile
from raft_fast.errors import UserError
from raft_fast.families.base import VisionFamily
from raft_fast.patches import Patches


def _token_side(processor: Any) -> int:
    """Returns the side, in pixels, of the square that one token covers."""
    return processor.image_processor.patch_size * processor.image_processor.merge_size


def _embed_patches(convolution: torch.nn.Conv3d, pixels: Tensor) -> Tensor:
    """Each input is as large as the kernel, so the convolution is one product, which a GPU does many times faster."""
    output = pixels.flatten(1) @ convolution.weight.flatten(1).T
    if convolution.bias is not None:
        output = output + convolution.bias
    return output[..., None, None, None]


class QwenVL(VisionFamily):
    model_types: tuple[str, ...] = "qwen2_vl", "qwen2_5_vl"
    layer_classes: tuple[str, ...] = "Qwen2VLDecoderLayer", "Qwen2_5_VLDecoderLayer"

    def _limit_image_size(self, processor: Any, max_image_tokens: int) -> None:
        size = processor.image_processor.size
        size["longest_edge"] = min(size["longest_edge"], max_image_tokens * _token_side(processor) ** 2)  # an area
        size["shortest_edge"] = min(size["shortest_edge"], size["longest_edge"])

    def _grid(self, image: ImageFile) -> tuple[int, int]:
        """Returns the rows and the columns of an image's tokens."""
        size = self.processor.image_processor.size
        side = _token_side(self.processor)
        try:
            height, width = smart_resize(image.height, image.width, side, size["shortest_edge"], size["longest_edge"])
        except ValueError as error:
            raise UserError(f"image {image.path}: {error}") from None
        return height // side, width // side

    def image_text(self, image: ImageFile) -> str:
        rows, columns = self._grid(image)
        return self.processor.image_token * (rows * columns)

    def positions(self, length: int, images: Sequence[ImageFile], slots: Sequence[np.ndarray]) -> np.ndarray:
        """Returns [3, L]: time, row and column. Text counts up on all three; an image counts as its longer side."""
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

    def patch(self, model: Any, patches: Patches, vision_attention: str | None) -> None:
        encoder = model.model.visual
        patches.set(encoder.patch_embed.proj, "forward", partial(_embed_patches, encoder.patch_embed.proj))
        if vision_attention:
            patches.set(encoder.config, "_attn_implementation", vision_attention)


def _add_at(hidden: Tensor, mask: Tensor, features: Tensor) -> Tensor:
    return hidden + torch.zeros_like(hidden).masked_scatter(mask[..., None], features)


class Qwen3VL(QwenVL):
    """Adds further features of an image to the outputs of its first layers (DeepStack).

    An image's features are those of all these levels, side by side.
    """

    model_types = "qwen3_vl", "qwen3_vl_moe"
    layer_classes = "Qwen3VLTextDecoderLayer", "Qwen3VLMoeTextDecoderLayer"

    @property
    def feature_width(self) -> int:
        return self.text_config.hidden_size * (1 + len(self.config.vision_config.deepstack_visual_indexes))

    def features(self, encoded: Any) -> Tensor:
        levels = []
        for level in [encoded.pooler_output, *encoded.deepstack_features]:
            if not isinstance(level, Tensor):  # split by image
                level = torch.cat(level)
            levels.append(level)
        return torch.cat(levels, dim=1)

    def decoder_inputs(self, embeddings: Tensor, rows: Tensor, features: Tensor) -> dict[str, Any]:
        first, *deeper = features.split(self.text_config.hidden_size, 1)
        mask = rows.new_zeros(embeddings.shape[:2], dtype=torch.bool)
        mask.view(-1).index_fill_(0, rows, True)
        deep_stack = {"visual_pos_masks": mask, "deepstack_visual_embeds": deeper}
        return super().decoder_inputs(embeddings, rows, first) | deep_stack

    def patch(self, model: Any, patches: Patches, vision_attention: str | None) -> None:
        super().patch(model, patches, vision_attention)
        # The stock method indexes with a boolean mask, which makes the host wait for the GPU.
        patches.set(model.get_decoder(), "_deepstack_process", _add_at)
