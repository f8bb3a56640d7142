"""Text models with Llama's layer."""

from typing import Any

from raft_fast.families.base import Family


class Llama(Family):
    model_types = "llama", "qwen2", "qwen3"
    layer_classes = "LlamaDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"


class Mistral(Family):
    model_types = ("mistral",)
    layer_classes = ("MistralDecoderLayer",)

    def sliding_window(self, attention: Any) -> int | None:
        return attention.config.sliding_window
