"""What training must know about a kind of model, short of its weights."""

import copy
import functools
import json
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from safetensors import safe_open
from torch import Tensor
from transformers import (
    AutoImageProcessor,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
)

from raft_fast.batch.images import ImageFile, load_image
from raft_fast.config import RECIPE_NAME
from raft_fast.errors import UserError
from raft_fast.patches import Patches

_VOCABULARY_WEIGHT = re.compile(r"(embed_tokens|wte|lm_head)(\.token_adapter)?(\.base_layer)?\.weight")


class ModelInputs(NamedTuple):
    """What a processor gives beside a prompt's tokens and pixels. Only a model that is not packed needs it."""

    by_token: dict[str, np.ndarray]  # [prompt, ...] each, such as token types
    for_reply: dict[str, np.ndarray]  # what each of those is for a token of the reply
    grids: dict[str, np.ndarray]  # [images, ...] each

    def extended(self, length: int) -> dict[str, np.ndarray]:
        """Returns `by_token` for a sequence of that length."""
        extended = {}
        for name, of_prompt in self.by_token.items():
            n_reply_tokens = max(0, length - len(of_prompt))
            of_reply = np.repeat([self.for_reply[name]], n_reply_tokens, axis=0)
            extended[name] = np.concatenate([of_prompt, of_reply])[:length]
        return extended


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def adapted_vocabulary(adapter: Path, base_size: int) -> int | None:
    """Returns the number of embeddings that an adapter needs, or None if it leaves them and the head alone."""
    if not (adapter / "adapter_model.safetensors").is_file():
        return None
    with safe_open(adapter / "adapter_model.safetensors", "numpy") as weights:
        for name in filter(_VOCABULARY_WEIGHT.search, weights.keys()):
            return weights.get_slice(name).get_shape()[0]
    indices = json.loads((adapter / "adapter_config.json").read_bytes()).get("trainable_token_indices")
    if isinstance(indices, dict):  # by layer
        indices = [max(of_layer, default=0) for of_layer in indices.values()]
    if indices:
        return max(base_size, max(indices) + 1)
    return None


class Family:
    """Describes a kind of model by its configuration and tokenizer. What is probed on its weights is a `ModelSpec`."""

    model_types: tuple[str, ...] = ()  # the `model_type` of each configuration that it serves
    model_class: Any = AutoModelForCausalLM
    stock_attention: str | None = "sdpa"  # for generation, and for the passes that the fast path is compared with
    # The transformers decoder layer classes, by name, that model/decoder.py may replace.
    # A layer of any other class keeps its own forward pass.
    layer_classes: tuple[str, ...] = ()
    norm_offset = 0.0  # what its RMSNorm adds to the weight
    norms_outputs = False  # a layer also normalises the attention's and the MLP's outputs
    joins_projections = False  # a layer has qkv_proj and gate_up_proj
    spells_out_images = True  # `expand_images` writes each of an image's tokens into the prompt's text

    def __init__(
        self,
        name: str,
        config: Any,
        max_image_tokens: int,
        trust_remote_code: bool = False,
        adapter: Path | None = None,
        loaded: Any = None,
        why_not_packed: str | None = None,
    ) -> None:
        """Loads the tokenizer or the processor, unless one is `loaded` already.

        With `why_not_packed`, the model runs with shared rows.
        """
        self.name = name
        self.config = config
        self.trust_remote_code = trust_remote_code
        self.why_not_packed = why_not_packed
        self.max_image_tokens = max_image_tokens
        self.text_config = config.get_text_config()
        n_positions = getattr(self.text_config, "max_position_embeddings", None) or 0
        self.context_length: int = n_positions if n_positions > 0 else sys.maxsize
        base_size = self.size("vocab_size", sys.maxsize)
        adapted_size = adapted_vocabulary(adapter, base_size) if adapter else None
        self.has_adapted_tokens = adapted_size is not None  # only another tool's adapter has
        self.vocab_size = adapted_size or base_size
        self.processor: Any = self._load_processor(max_image_tokens, adapter, loaded)
        if self.processor:
            self.tokenizer: Any = getattr(self.processor, "tokenizer", loaded)
        elif loaded is not None:
            self.tokenizer = getattr(loaded, "tokenizer", loaded)
        else:
            self.tokenizer = self._load_tokenizer(adapter)
        if adapter and (adapter / "chat_template.jinja").is_file():
            self.use_chat_template((adapter / "chat_template.jinja").read_text(encoding="utf-8-sig"))

    def _load_tokenizer(self, adapter: Path | None) -> Any:
        source = str(adapter) if adapter and _has_tokenizer(adapter) else self.name
        return AutoTokenizer.from_pretrained(source, config=self.config, trust_remote_code=self.trust_remote_code)

    def refuse_if_quantised(self, action: str) -> None:
        if getattr(self.config, "quantization_config", None):
            raise UserError(f"{action} cannot change the quantised weights of {self.name}; give --model the original")

    @functools.cached_property
    def tokens_without_embedding(self) -> set[int]:
        """Those that were added to the tokenizer alone."""
        return {token for token in self.tokenizer.added_tokens_decoder if token >= self.vocab_size}

    def use_chat_template(self, template: str) -> None:
        (self.processor or self.tokenizer).chat_template = template

    @classmethod
    def obstacle(cls, config: Any) -> str | None:
        """Returns why this configuration must not be packed, or None."""
        if config.get_text_config().attention_dropout:
            return "it has attention dropout"
        return None

    @functools.cached_property
    def longrope_limit(self) -> int:
        """The length above which a whole sequence takes longrope's other frequencies."""
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return rope["original_max_position_embeddings"]
        return sys.maxsize

    def _load_processor(self, max_image_tokens: int, adapter: Path | None, loaded: Any) -> Any:
        return None

    def size(self, name: str, default: int) -> int:
        """Returns a size of the language model, such as `head_dim`: the largest, where its layers differ."""
        configs = [self.text_config]
        if self.text_config.is_heterogeneous:
            configs = list(self.text_config.per_layer_config)
        return max(int(np.max(getattr(config, name, None) or default)) for config in configs)  # some hold a list

    def softcaps(self) -> tuple[float | None, float | None]:
        """Returns the soft caps of the attention scores and of the logits."""
        return None, None

    def sliding_window(self, attention: Any) -> int | None:
        """Returns the window of that attention module, for the written-out layer."""
        return getattr(attention, "sliding_window", None)

    def patch(self, model: Any, patches: Patches, vision_attention: str | None) -> None:
        """Adds the family's own part of the fast path. `vision_attention` names a varlen attention, if there is one."""

    def expand_images(self, prompt: str, images: Sequence[ImageFile]) -> str:
        """Gives each image in the prompt all its placeholders."""
        if images:
            raise UserError(f"the row has images, but {self.name} is a text model")
        return prompt

    def tokenize_prompt(
        self, prompt: str, images: Sequence[ImageFile], tokenize: Callable[[str], list[int]]
    ) -> tuple[list[int], ModelInputs | None]:
        """Returns the prompt's tokens, and for a model that is not packed, what else it takes with them."""
        return tokenize(prompt), None

    def image_slots(self, tokens: np.ndarray, images: Sequence[ImageFile]) -> tuple[np.ndarray, ...]:
        """Returns, for each image, the indices of its placeholders in `tokens` [L]."""
        return ()

    def positions(self, length: int, images: Sequence[ImageFile], slots: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the position of each token in a sequence of that length."""
        return np.arange(length)

    def stock_inputs(self, tokens: Tensor, images: Sequence[ImageFile]) -> dict[str, Tensor]:
        """Returns the arguments of the model's own forward pass for one sequence [L]."""
        return {"input_ids": tokens[None]}


class VisionFamily(Family):
    """A model that puts image features in the place of placeholder tokens."""

    model_class = AutoModelForImageTextToText

    def _load_processor(self, max_image_tokens: int, adapter: Path | None, loaded: Any) -> Any:
        processor = self._read_processor(adapter) if loaded is None else copy.deepcopy(loaded)
        self._limit_image_size(processor, max_image_tokens)
        return processor

    def _read_processor(self, adapter: Path | None) -> Any:
        """Returns the model's processor, with as much of the adapter's own as that has."""
        if adapter is None or not _has_tokenizer(adapter):
            return AutoProcessor.from_pretrained(self.name, trust_remote_code=self.trust_remote_code)
        if not any(adapter.glob("*processor_config.json")):
            processor = AutoProcessor.from_pretrained(self.name, trust_remote_code=self.trust_remote_code)
            processor.tokenizer = self._load_tokenizer(adapter)
            return processor
        processor = AutoProcessor.from_pretrained(str(adapter), trust_remote_code=self.trust_remote_code)
        if (adapter / RECIPE_NAME).is_file():
            # A run saves its image processor with its own limit on the size, which a flag must be able to raise.
            processor.image_processor = AutoImageProcessor.from_pretrained(self.name)
        return processor

    def _limit_image_size(self, processor: Any, max_image_tokens: int) -> None:
        """Sets the processor to scale larger images down."""
        raise NotImplementedError

    def preprocessing(self) -> tuple[int, str]:
        """Returns the settings that decide an image's pixels. Encoded images hold only while these stay the same."""
        return self.max_image_tokens, self.processor.image_processor.to_json_string()

    @property
    def image_token_id(self) -> int:
        return self.processor.image_token_id

    @property
    def attends_to_images(self) -> bool:
        """Whether its layers read the images through cross-attention, as Llama 3.2 Vision's do."""
        return bool(getattr(self.text_config, "cross_attention_layers", None))

    def image_text(self, image: ImageFile) -> str:
        """Returns what the processor would write for this image, worked out from its size alone."""
        raise NotImplementedError

    def image_length(self, image: ImageFile) -> int:
        return self.image_text(image).count(self.processor.image_token)

    def expand_images(self, prompt: str, images: Sequence[ImageFile]) -> str:
        expanded, *after_images = prompt.split(self.processor.image_token)
        for image, text in zip(images, after_images, strict=True):
            expanded += self.image_text(image) + text
        return expanded

    def image_slots(self, tokens: np.ndarray, images: Sequence[ImageFile]) -> tuple[np.ndarray, ...]:
        placeholders = np.flatnonzero(tokens == self.image_token_id)
        slots = []
        start = 0
        for image in images:
            end = start + self.image_length(image)
            slots.append(placeholders[start:end])
            start = end
        return tuple(slots)

    def pixel_inputs(self, images: Sequence[Image.Image]) -> dict[str, Tensor]:
        """Returns the arguments of the model's `get_image_features`."""
        inputs = self.processor.image_processor(images=[list(images)], return_tensors="pt")
        return {name: value for name, value in inputs.items() if isinstance(value, Tensor)}

    @property
    def feature_width(self) -> int:
        return self.text_config.hidden_size

    def encode(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        """Runs the vision encoder on `pixel_inputs`, and returns their `features`."""
        return self.features(model.get_image_features(**inputs))

    def features(self, encoded: Any) -> Tensor:
        """Returns the vision encoder's output as [tokens, feature_width], one image after another."""
        return torch.cat([part.flatten(0, -2) for part in encoded.pooler_output])

    def decoder_inputs(self, embeddings: Tensor, rows: Tensor, features: Tensor) -> dict[str, Any]:
        """Returns the language model's arguments: `embeddings` [B, T, H], with `features` in the placeholders.

        `rows` holds the placeholders' indices among the B * T tokens, in ascending order.
        """
        placed = embeddings.flatten(0, 1).index_copy(0, rows, features)
        return {"inputs_embeds": placed.view_as(embeddings)}

    def stock_inputs(self, tokens: Tensor, images: Sequence[ImageFile]) -> dict[str, Tensor]:
        inputs = super().stock_inputs(tokens, images)
        if images:
            inputs |= self.pixel_inputs([load_image(image.path) for image in images])
        return inputs
