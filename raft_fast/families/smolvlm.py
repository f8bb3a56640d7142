"""SmolVLM (Idefics3) and SmolVLM2: an image is a grid of square tiles and one overview, each of a fixed length."""

import math
from typing import Any

# SmolVLM would import its text model during the sharded load, and DeepSpeed then breaks that class for later loads.
import transformers.models.llama.modeling_llama  # noqa: F401

from raft_fast.batch.images import ImageFile
from raft_fast.errors import UserError
from raft_fast.families.base import VisionFamily


class SmolVLM(VisionFamily):
    model_types = "idefics3", "smolvlm"
    layer_classes = ("LlamaDecoderLayer",)

    @classmethod
    def obstacle(cls, config: Any) -> str | None:
        kind = config.get_text_config().model_type
        if kind != "llama":
            return f"its language model is {kind!r}, not 'llama'"
        return super().obstacle(config)

    def _limit_image_size(self, processor: Any, max_image_tokens: int) -> None:
        if max_image_tokens < processor.image_seq_len:
            raise UserError(f"--max-image-tokens must be at least {processor.image_seq_len} for {self.name}")
        settings = processor.image_processor
        tiles_across = max(1, math.isqrt(max_image_tokens // processor.image_seq_len - 1))  # one is the overview
        longest_edge = tiles_across * settings.max_image_size["longest_edge"]
        settings.size["longest_edge"] = min(settings.size["longest_edge"], longest_edge)
        if tiles_across == 1:
            settings.do_image_splitting = False

    def image_text(self, image: ImageFile) -> str:
        _, rows, columns = self.processor.image_processor.get_number_of_image_patches(image.height, image.width, {})
        return self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
