"""What a folder of trained weights says about how to serve them. Imports no torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raft_fast.config import TrainConfig
from raft_fast.store.trained import training_recipe

_QWEN_PROCESSORS = "Qwen2VL", "Qwen2_5_VL", "Qwen3VL"
_TILING_PROCESSORS = "Idefics3", "SmolVLM"


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}


@dataclass(frozen=True)
class SavedModel:
    recipe: TrainConfig | None
    lora: dict[str, Any]  # adapter_config.json; empty for a whole model
    dtype: str  # of a whole model's weights; for an adapter, of its export
    image_processor: dict[str, Any]  # its saved settings; empty for a text model
    has_chat_template: bool

    @classmethod
    def read(cls, folder: Path) -> "SavedModel":
        image_processor = _read_json(folder / "processor_config.json").get("image_processor")
        return cls(
            recipe=training_recipe(folder),
            lora=_read_json(folder / "adapter_config.json"),
            dtype=_read_json(folder / "config.json").get("dtype") or "float32",
            image_processor=image_processor or _read_json(folder / "preprocessor_config.json"),
            has_chat_template=(folder / "chat_template.jinja").is_file(),
        )

    @property
    def base_model(self) -> str | None:
        return self.recipe.model if self.recipe else self.lora.get("base_model_name_or_path")

    @property
    def limits_pixels(self) -> bool:
        """Whether the processor scales an image to an area, as Qwen's does."""
        return self.image_processor.get("image_processor_type", "").startswith(_QWEN_PROCESSORS)

    @property
    def cuts_tiles(self) -> bool:
        """Whether the processor cuts an image into square tiles and an overview, as SmolVLM's does."""
        return self.image_processor.get("image_processor_type", "").startswith(_TILING_PROCESSORS)

    @property
    def needs_scaled_images(self) -> bool:
        """Whether the processor has no limit that we set, so that whoever sends an image must scale it."""
        return bool(self.image_processor) and not (self.limits_pixels or self.cuts_tiles)

    @property
    def image_options(self) -> dict[str, Any]:
        """Returns the keywords that make the base model's processor size an image as training did."""
        if self.limits_pixels:
            size = self.image_processor["size"]
            return {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
        if self.cuts_tiles:
            return {name: self.image_processor[name] for name in ("size", "do_image_splitting")}
        return {}

    @property
    def why_merge_first(self) -> str | None:
        """Returns why vLLM and SGLang cannot serve this adapter unmerged, or None if they can."""
        if self.recipe and self.recipe.train_vision:
            return "it adapts the vision encoder, whose LoRA vLLM skips by default and SGLang refuses"
        if self.lora.get("use_dora") or self.lora.get("modules_to_save") or self.lora.get("lora_bias"):
            return "it holds more than plain LoRA matrices, which vLLM refuses"
        return None
