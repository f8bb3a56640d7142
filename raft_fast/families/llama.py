"""Text models that need nothing of their own. A sliding window reaches attention as an argument."""

from raft_fast.families.base import Family


class Llama(Family):
    model_types = "llama", "mistral", "qwen2", "qwen3"
    layer_classes = "LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"
