"""A tiny random model of any architecture in transformers, from its default configuration and processor."""

import inspect
import re

import torch
import transformers as hf
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

from reference.tiny import CHATML, tokenizer

_MOST_PARAMETERS = 100e6
# The first pattern that matches a setting's name gives its size.
_SIZES = {
    r"(.*_)?vocab_size.*": 512,
    r"hidden_size|d_model|n_embd|dim|embed_dim|emb_dim|(out|text|output)_hidden_size|projection_dim": 64,
    r"embedding_size|word_embed_proj_dim|attention_hidden_size|lru_width": 64,
    r"(mamba_n|mamba_num|linear_num_\w+|n_mamba)_heads": 8,
    r"(num|n)_(attention_)?heads?|.*attention_heads|num_(global_)?key_value_heads|num_kv_heads": 4,
    r"qk_head_dim": 32,
    r".*head_dim|.*d_head|kv_channels|head_size|.*lora_rank|.*state_size|.*d_state|.*chunk_size": 16,
    r".*intermediate_size.*|.*ffn.*_(dim|size)|d_ff|dff|n_inner|.*_per_layer_input": 32,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k(_experts)?|.*selected_experts": 2,
    r"(.*_)?(num|n)_(local_|routed_|zero_)?experts|zero_expert_num": 4,
    r"n_shared_experts|n_group|topk_group|(mamba_)?n_groups|first_k_dense_replace": 1,
    r"rotary_dim": 8,
}
_DEPTH = r"(num|n)_(hidden_)?layers?|depth|(de|en)coder_layers"
_OFTEN_UNSET = r"head_dim|num_experts_per_tok|n_(routed|shared)_experts"
_HYBRIDS = {"attn_layer_period": 2, "attn_layer_offset": 1, "attn_layer_indices": [1], "mamba_d_ssm": 128}
_TOKENS = (
    *("image", "video", "audio", "boi", "eoi", "boa", "eoa", "start_image", "end_image", "context_image"),
    *("vision_start", "vision_end", "image_start", "image_end", "image_break", "image_thumbnail", "img_line_break"),
    *("image_boundary", "fake_image", "global_image", "image_wrapper", "begin_image", "end_of_utterance"),
)


def _shrunk(settings, is_wide):
    depth = next((value for name, value in settings.items() if re.fullmatch(_DEPTH, name) and value), None)
    depth = depth if isinstance(depth, int) else None
    by_layer = [value for value in settings.values() if isinstance(value, list) and len(value) == depth]
    # Deep enough to have a layer of each kind, within reason.
    kept = min(8, max([2] + [value.index(each) + 1 for value in by_layer for each in value]))
    small = {}
    for name, value in settings.items():
        if name == "per_layer_config":
            continue
        if value is None and re.fullmatch(_OFTEN_UNSET, name):
            value = 128
        if name in _HYBRIDS:
            value = _HYBRIDS[name]
        elif isinstance(value, dict) and name.endswith("config"):
            value = _shrunk(value, is_wide and "vision" not in name)
        elif isinstance(value, dict) and "rope" in name and not is_wide:
            value = {key: [2, 3, 3] if key == "mrope_section" else each for key, each in value.items()}
        elif isinstance(value, list) and len(value) == depth:
            value = value[:kept]
        elif name.endswith("pad_token_id"):  # its embedding is zero, so in a tied head it could end no turn
            value = 0
        elif name.endswith(("bos_token_id", "eos_token_id")):
            value = 2
        elif re.search("drop|jitter", name) and isinstance(value, float):
            value = 0.0
        elif type(value) is int and value > 0:
            size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), value)
            if is_wide and size == 64:
                size = 512
            elif is_wide and re.fullmatch("(global_)?head_dim", name):
                size = value
            value = kept if re.fullmatch(_DEPTH, name) else 0 if "shared_layers" in name else size
        small[name] = value
    return small | ({"is_decoder": True} if "is_decoder" in settings else {})


def _match_the_tower(images, tower):
    for name in ("patch_size", "temporal_patch_size", "merge_size"):
        if isinstance(value := tower.get(name.replace("merge", "spatial_merge")), int) and hasattr(images, name):
            setattr(images, name, value if isinstance(getattr(images, name), int) else getattr(images, name))
    side = tower.get("image_size")
    for size in filter(None, (getattr(images, name, None) for name in ("size", "crop_size"))):
        if isinstance(side, int) and not size.get("longest_edge"):
            for key in filter(size.get, ("height", "width", "shortest_edge")):
                size[key] = side


def _processor(config):
    named = {f"{name}_token": f"<{name}>" for name in _TOKENS}
    kind, words = PROCESSOR_MAPPING[type(config)], tokenizer((), None, extra_special_tokens=named)
    words.bos_token, parts = "<|endoftext|>", {"tokenizer": words}
    images = IMAGE_PROCESSOR_MAPPING[type(config)]
    parts["image_processor"] = next(filter(None, images.values() if isinstance(images, dict) else images[::-1]))()
    wanted = inspect.signature(kind.__init__).parameters
    if "video_processor" in wanted:
        parts["video_processor"] = hf.Qwen2VLVideoProcessor()
    if "feature_extractor" in wanted:
        parts["feature_extractor"] = hf.WhisperFeatureExtractor()
    _match_the_tower(parts["image_processor"], tower := vars(config.vision_config))
    known = tower | vars(config) | {"num_additional_image_tokens": int("clip" in config.vision_config.model_type)}
    names = "patch_size", "spatial_merge_size", "vision_feature_select_strategy", "num_additional_image_tokens"
    parts |= {name: known[name] for name in names if name in wanted and name in known}
    if "mm_tokens_per_image" in known:
        config.mm_tokens_per_image = parts["image_seq_length"] = 4
    if kind is hf.PaliGemmaProcessor:  # it has no template
        parts["image_processor"].image_seq_length = (tower["image_size"] // tower["patch_size"]) ** 2
        config.image_token_id = words.image_token_id
        return kind(**parts)
    processor = kind(**parts)
    placeholder = str(processor.image_token)
    words.add_special_tokens({"additional_special_tokens": [placeholder]})
    processor.chat_template = CHATML.replace("<|vision_start|><|image_pad|><|vision_end|>", f"[{placeholder}]")
    is_frame = placeholder == words.boi_token  # as in Gemma 3, whose processor adds the placeholders within it
    config.image_token_id = words.convert_tokens_to_ids(words.image_token if is_frame else placeholder)
    return processor


def shrunken_model(model_type, model_class, with_images, is_wide):
    """Returns the model and its processor, or its tokenizer. Raises anything if these rules don't suit it.

    A wide one keeps heads of 128, which some rotations need.
    """
    default = hf.AutoConfig.for_model(model_type)
    config = type(default).from_dict(_shrunk(default.to_dict(), is_wide))
    if hasattr(getattr(config, "vision_config", None), "out_hidden_size"):
        config.vision_config.out_hidden_size = config.get_text_config().hidden_size
    processor = _processor(config) if with_images else tokenizer()
    with torch.device("meta"):
        if (count := model_class.from_config(config).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    return model_class.from_config(config, dtype=torch.float32).eval(), processor
