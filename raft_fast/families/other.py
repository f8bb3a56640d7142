"""Models without a file of their own, which run with shared rows. We know only their configuration and processor."""

import copy
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import BatchFeature
from transformers.modeling_outputs import BaseModelOutputWithPast

from raft_fast.batch.images import ImageFile
from raft_fast.errors import UserError
from raft_fast.families.base import Family, ModelInputs, VisionFamily
from raft_fast.patches import Patches

logger = logging.getLogger(__name__)

Size = tuple[int, int]  # width and height

_KEPT_SIZES = 4096
_SMALLEST_SIDE = 56
_LARGEST_KEPT_TENSOR = 1024  # elements; a larger one holds pixels, or a mask for them


class OtherFamily(Family):
    stock_attention = None  # its own default

    def tokenize_prompt(
        self, prompt: str, images: Sequence[ImageFile], tokenize: Callable[[str], list[int]]
    ) -> tuple[list[int], ModelInputs]:
        return tokenize(prompt), ModelInputs({}, {}, {})


class _DecoderOutput(BaseModelOutputWithPast):
    def __getattr__(self, name: str) -> None:
        """Whatever else a model's own decoder would return is None."""
        if name.startswith("_"):
            raise AttributeError(name)


def decoder_arguments(model: Any, inputs: dict[str, Tensor]) -> dict[str, Any]:
    """Runs the model up to its language model, and returns the keywords that it would pass to that."""
    given: dict[str, Any] = {}

    def decoder(*_: Any, **keywords: Any) -> Any:
        given.update(keywords)
        return _DecoderOutput(last_hidden_state=keywords["inputs_embeds"][:, -1:])

    with Patches() as patches:
        patches.set(model.get_decoder(), "forward", decoder)
        model.base_model(**inputs, use_cache=False)
    return given


def _without_memory(value: Any) -> Any:
    """Replaces a large tensor with zeros of its shape that take no memory."""
    if isinstance(value, Tensor) and value.numel() > _LARGEST_KEPT_TENSOR:
        return torch.zeros((), dtype=value.dtype).expand(value.shape)
    return value


class _Shown(NamedTuple):
    """An image as the model gets it."""

    size: Size
    n_tokens: int


class OtherVisionFamily(VisionFamily):
    """The processor tokenises each prompt, with blank images of the right sizes, and so places the images itself."""

    stock_attention = None
    spells_out_images = False

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._blank_results: dict[tuple[Size, ...], dict[str, Any]] = {}  # the image processor's, by the images' sizes
        self._shown_by_size: dict[Size, _Shown] = {}
        self._has_warned = False

    def _limit_image_size(self, processor: Any, max_image_tokens: int) -> None:
        """Its processor has no setting that we know of, so images are scaled down before it gets them."""
        if not getattr(processor, "image_token", None) or not hasattr(processor, "image_processor"):
            raise UserError(f"{self.name} is not supported: its processor has no token that stands for an image")
        if processor.tokenizer.pad_token is None:
            processor.tokenizer.pad_token = processor.tokenizer.eos_token

    @property
    def image_token_id(self) -> int:
        """The token that the features replace. In Gemma 3 that is not the one which the template writes."""
        own = getattr(self.config, "image_token_id", None)
        return self.processor.image_token_id if own is None else own

    def _call(self, processor: Any, texts: list[str], images: list[list[Image.Image]]) -> dict[str, Tensor]:
        """Returns the tensors that the processor makes of the texts, and of each text's images."""
        options: dict[str, Any] = {}
        first_token = processor.tokenizer.bos_token
        if first_token and texts[0].startswith(first_token):
            options["add_special_tokens"] = False
        if any(images):
            options["images"] = images
        try:
            result = processor(text=texts, padding=True, return_tensors="pt", **options)
        except (ValueError, TypeError) as error:
            raise UserError(f"the processor of {self.name} refuses the row: {' '.join(str(error).split())}") from None
        return {name: value for name, value in result.items() if isinstance(value, Tensor)}

    def _with_blanks(self, text: str, sizes: tuple[Size, ...]) -> tuple[dict[str, Tensor], set[str]]:
        """Runs the processor on the text and on blank images. Its image processor runs only once for these sizes.

        Returns the result, and the names in it that come from the image processor.
        """

        def preprocess(*arguments: Any, **keywords: Any) -> Any:
            if sizes not in self._blank_results:
                if len(self._blank_results) >= _KEPT_SIZES:
                    self._blank_results.clear()
                result = self.processor.image_processor.preprocess(*arguments, **keywords)
                self._blank_results[sizes] = {name: _without_memory(value) for name, value in result.items()}
            return BatchFeature(self._blank_results[sizes])

        processor = copy.copy(self.processor)
        processor.image_processor = copy.copy(processor.image_processor)
        processor.image_processor.preprocess = preprocess
        blanks = [Image.new("RGB", size) for size in sizes]
        result = self._call(processor, [text], [blanks])
        return result, set(self._blank_results.get(sizes, ()))

    def _at_size(self, size: Size) -> _Shown:
        result, _ = self._with_blanks(str(self.processor.image_token), (size,))
        return _Shown(size, int((result["input_ids"] == self.image_token_id).sum()))

    def _scaled_to_limit(self, size: Size) -> _Shown:
        """Scales an image down until its tokens are within the limit, or as few as they can be."""
        best = self._at_size(size)
        while best.n_tokens > self.max_image_tokens and min(size) > _SMALLEST_SIDE:
            factor = math.sqrt(self.max_image_tokens / best.n_tokens)
            factor = min(0.85, max(0.5, factor))
            size = int(size[0] * factor), int(size[1] * factor)
            smaller = self._at_size(size)
            if smaller.n_tokens < best.n_tokens:
                best = smaller
        if best.n_tokens > self.max_image_tokens and not self._has_warned:
            logger.warning(
                "warning: %s takes %d tokens for an image, over --max-image-tokens", self.name, best.n_tokens
            )
            self._has_warned = True
        return best

    def _shown(self, size: Size) -> _Shown:
        if size not in self._shown_by_size:
            self._shown_by_size[size] = self._scaled_to_limit(size)
        return self._shown_by_size[size]

    def shown_size(self, image: ImageFile) -> Size:
        """Returns the size to which the image is scaled before the processor gets it."""
        return self._shown((image.width, image.height)).size

    def image_length(self, image: ImageFile) -> int:
        return self._shown((image.width, image.height)).n_tokens

    def expand_images(self, prompt: str, images: Sequence[ImageFile]) -> str:
        return prompt

    def tokenize_prompt(
        self, prompt: str, images: Sequence[ImageFile], tokenize: Callable[[str], list[int]]
    ) -> tuple[list[int], ModelInputs]:
        """Returns the prompt's tokens, and what else the model takes with them, short of the pixels."""
        result, of_images = self._with_blanks(prompt, tuple(map(self.shown_size, images)))
        if "position_ids" in result:
            raise UserError(f"{self.name} is not supported: its processor gives positions for the prompt alone")
        tokens = result.pop("input_ids")
        makes_labels = result.pop("labels", None) is not None
        result.pop("attention_mask", None)

        inputs = ModelInputs({}, {}, {})
        for name, value in result.items():
            if "grid" in name:
                inputs.grids[name] = value.numpy()
            if name not in of_images and value.shape[:2] == tokens.shape:
                by_token = value[0].numpy()
                inputs.by_token[name] = by_token
                # A reply's tokens have type 0, and keep the last token's row of a mask, as in generation.
                inputs.for_reply[name] = by_token[-1] if by_token.ndim > 1 else np.zeros_like(by_token[-1])
        # A processor that makes labels, as PaliGemma's does, gives the reply a type of its own.
        # Without that, the reply would be attended to in both directions, like the prompt.
        if makes_labels and "token_type_ids" in inputs.for_reply:
            inputs.for_reply["token_type_ids"] += 1
        return tokens[0].tolist(), inputs

    def image_slots(self, tokens: np.ndarray, images: Sequence[ImageFile]) -> tuple[np.ndarray, ...]:
        if (tokens == self.image_token_id).sum() != sum(map(self.image_length, images)):
            raise UserError(f"{self.name} does not support several images in a row; give it one image a row")
        return super().image_slots(tokens, images)

    def row_inputs(self, rows: Sequence[Sequence[Image.Image]]) -> dict[str, Tensor]:
        """Returns the model's arguments for a batch of prompts that hold those images and no text."""
        texts = []
        scaled = []
        for row in rows:
            texts.append(str(self.processor.image_token) * len(row))
            scaled.append([image.resize(self._shown(image.size).size) for image in row])
        inputs = self._call(self.processor, texts, scaled)
        inputs.pop("labels", None)
        return inputs

    def pixel_inputs(self, images: Sequence[Image.Image]) -> dict[str, Tensor]:
        return self.row_inputs([[image] for image in images])

    def encode(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        """Runs the model up to its decoder, and returns the embeddings at the image placeholders."""
        inputs = dict(inputs)
        for name, value in inputs.items():
            if value.is_floating_point():
                inputs[name] = value.to(model.dtype)
        embeddings = decoder_arguments(model, inputs)["inputs_embeds"]
        return embeddings[inputs["input_ids"] == self.image_token_id]
