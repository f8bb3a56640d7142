"""What training must know about a kind of model, short of its weights."""

import copy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import (
    AutoImageProcessor,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
)

from raft_fast.errors import UserError
from raft_fast.images import ImageFile, load_image
from raft_fast.patches import Patches
from raft_fast.recipes import RECIPE_NAME


class ModelInputs(NamedTuple):
    """What a processor gives beside a prompt's tokens and pixels. Only a model that is not packed needs it."""

    by_token: dict[str, np.ndarray]  # [prompt, ...] each, such as token types
    for_reply: dict[str, np.ndarray]  # what each of those is for a token of the reply
    grids: dict[str, np.ndarray]  # [images, ...] each

    def extended(self, length: int) -> dict[str, np.ndarray]:
        """Returns `by_token` for a sequence of that length."""
        return {
            name: np.concatenate([value, np.repeat([self.for_reply[name]], max(0, length - len(value)), 0)])[:length]
            for name, value in self.by_token.items()
        }


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


class Family:
    model_types: tuple[str, ...] = ()  # the `model_type` of each configuration that it serves
    model_class: Any = AutoModelForCausalLM
    stock_attention: str | None = "sdpa"  # for generation, and for the passes that the fast path is held to
    # The transformers decoder layer classes, by name, that model/decoder.py may replace.
    # A layer of any other class keeps its own forward pass.
    layer_classes: tuple[str, ...] = ()
    norm_offset = 0.0  # what its RMSNorm adds to the weight
    norms_outputs = False  # a layer also normalises the attention's and the MLP's outputs
    joins_projections = False  # a layer has qkv_proj and gate_up_proj
    spells_out_images = True  # `expand_images` writes each of an image's tokens into the prompt's text
    why_not_packed: str | None = None
    takes_left_padding: bool | None = None  # generation finds out, for a model that is not packed

    def __init__(
        self,
        name: str,
        config: Any,
        max_image_tokens: int,
        trust_remote_code: bool = False,
        adapter: Path | None = None,
        loaded: Any = None,
    ) -> None:
        """Loads the tokenizer or the processor, unless one is `loaded` already."""
        self.name, self.config, self.trust_remote_code = name, config, trust_remote_code
        self.max_image_tokens = max_image_tokens
        self.text_config = config.get_text_config()
        limit = getattr(self.text_config, "max_position_embeddings", None)
        self.context_length: int = limit if limit and limit > 0 else sys.maxsize
        self.processor: Any = self._load_processor(max_image_tokens, adapter, loaded)
        if self.processor or loaded is not None:
            self.tokenizer: Any = getattr(self.processor or loaded, "tokenizer", loaded)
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

    def use_chat_template(self, template: str) -> None:
        (self.processor or self.tokenizer).chat_template = template

    @classmethod
    def obstacle(cls, config: Any) -> str | None:
        """Returns why this configuration must not be packed, or None."""
        text = config.get_text_config()
        if text.attention_dropout:
            return "it has attention dropout"
        if text.rope_parameters.get("rope_type") == "longrope":
            return "its positions (longrope) depend on the longest sequence in the batch"
        return None

    def _load_processor(self, max_image_tokens: int, adapter: Path | None, loaded: Any) -> Any:
        return None

    def softcaps(self) -> tuple[float | None, float | None]:
        """Returns the soft caps of the attention scores and of the logits."""
        return None, None

    def sliding_window(self, attention: Any) -> int | None:
        """Returns the window of that attention module, for the written-out layer."""
        return getattr(attention, "sliding_window", None)

    def patch(self, model: Any, patches: Patches, tower_attention: str | None) -> None:
        """Adds the family's own part of the fast path. `tower_attention` names a varlen attention, if there is one."""

    def expand_images(self, prompt: str, images: Sequence[ImageFile]) -> str:
        """Gives each image in the prompt all its placeholders."""
        if images:
            raise UserError(f"the row has images, but {self.name} is a text model")
        return prompt

    def tokenize_prompt(
        self, prompt: str, images: Sequence[ImageFile], tokenize: Callable[[str], list[int]]
    ) -> tuple[list[int], ModelInputs | None]:
        """Returns the prompt's tokens, and for a model that is not packed, what else it takes with them."""
        return tokenize(prompt), ModelInputs({}, {}, {}) if self.why_not_packed else None

    def image_slots(self, tokens: np.ndarray, images: Sequence[ImageFile]) -> tuple[np.ndarray, ...]:
        """Returns, for each image, the indices of its placeholders in `tokens` [L]."""
        return ()

    def positions(self, length: int, images: Sequence[ImageFile], slots: Sequence[np.ndarray]) -> np.ndarray:
        return np.arange(length)

    def stock_inputs(self, tokens: Tensor, images: Sequence[ImageFile]) -> dict[str, Tensor]:
        """The arguments of the model's own forward pass for one sequence [L]."""
        return {"input_ids": tokens[None]}


class VisionFamily(Family):
    """A model that puts image features in the place of placeholder tokens."""

    model_class = AutoModelForImageTextToText
    places_features = True  # the check clears this for a model that must be given the pixels themselves

    def _load_processor(self, max_image_tokens: int, adapter: Path | None, loaded: Any) -> Any:
        processor = self._read_processor(adapter) if loaded is None else copy.deepcopy(loaded)
        self._limit_image_size(processor, max_image_tokens)
        return processor

    def _read_processor(self, adapter: Path | None) -> Any:
        has_tokenizer = adapter and _has_tokenizer(adapter)
        source = (
            str(adapter) if adapter and has_tokenizer and any(adapter.glob("*processor_config.json")) else self.name
        )
        processor = AutoProcessor.from_pretrained(source, trust_remote_code=self.trust_remote_code)
        if has_tokenizer and source == self.name:
            processor.tokenizer = self._load_tokenizer(adapter)
        elif Path(source, RECIPE_NAME).is_file() and source != self.name:  # ours holds that run's limit on the size
            processor.image_processor = AutoImageProcessor.from_pretrained(self.name)
        return processor

    def _limit_image_size(self, processor: Any, max_image_tokens: int) -> None:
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
        """What the processor would write for this image, worked out from its size alone."""
        raise NotImplementedError

    def image_length(self, image: ImageFile) -> int:
        return self.image_text(image).count(self.processor.image_token)

    def expand_images(self, prompt: str, images: Sequence[ImageFile]) -> str:
        first, *after_images = prompt.split(self.processor.image_token)
        return first + "".join(self.image_text(image) + text for image, text in zip(images, after_images, strict=True))

    def image_slots(self, tokens: np.ndarray, images: Sequence[ImageFile]) -> tuple[np.ndarray, ...]:
        placeholders = np.flatnonzero(tokens == self.image_token_id)
        return tuple(np.split(placeholders, np.cumsum([self.image_length(image) for image in images], dtype=int))[:-1])

    def pixel_inputs(self, images: Sequence[Image.Image]) -> dict[str, Tensor]:
        """The arguments of the model's `get_image_features`."""
        inputs = self.processor.image_processor(images=[list(images)], return_tensors="pt")
        return {name: value for name, value in inputs.items() if isinstance(value, Tensor)}

    @property
    def feature_width(self) -> int:
        return self.text_config.hidden_size

    def encode(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        """Returns the `features` of `pixel_inputs`."""
        return self.features(model.get_image_features(**inputs))

    def features(self, tower_output: Any) -> Tensor:
        """[tokens, feature_width], one image after another."""
        return torch.cat([part.flatten(0, -2) for part in tower_output.pooler_output])

    def decoder_inputs(self, embeddings: Tensor, rows: Tensor, features: Tensor) -> dict[str, Any]:
        """The language model's arguments, with `features` at those ascending `rows` of the flattened [B, T, H]."""
        return {"inputs_embeds": embeddings.flatten(0, 1).index_copy(0, rows, features).view_as(embeddings)}

    def stock_inputs(self, tokens: Tensor, images: Sequence[ImageFile]) -> dict[str, Tensor]:
        pixels = self.pixel_inputs([load_image(image.path) for image in images]) if images else {}
        return super().stock_inputs(tokens, images) | pixels
