"""Models without a file of their own. All that we know of them is what their configuration and processor say."""

import copy
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import BatchFeature
from transformers.modeling_outputs import BaseModelOutputWithPast

from raft_fast.errors import UserError
from raft_fast.families.base import Family, ModelInputs, VisionFamily
from raft_fast.images import ImageFile
from raft_fast.patches import Patches

logger = logging.getLogger(__name__)

Size = tuple[int, int]  # width and height

_KEPT_SIZES = 4096
_SMALLEST_SIDE = 56
_LARGEST_KEPT_TENSOR = 1024  # elements; a larger one holds pixels, or a mask for them


class OtherFamily(Family):
    stock_attention = None  # its own default


class _DecoderOutput(BaseModelOutputWithPast):
    def __getattr__(self, name: str) -> None:
        """Whatever else a model's own decoder would return is left empty."""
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


class OtherVisionFamily(VisionFamily):
    """The processor tokenises each prompt, with blank images of the right sizes, and so places the images itself."""

    stock_attention = None
    spells_out_images = False

    def _limit_image_size(self, processor: Any, max_image_tokens: int) -> None:
        if not getattr(processor, "image_token", None) or not hasattr(processor, "image_processor"):
            raise UserError(f"{self.name} is not supported: its processor has no token that stands for an image")
        if processor.tokenizer.pad_token is None:
            processor.tokenizer.pad_token = processor.tokenizer.eos_token
        self._most_tokens, self._has_warned = max_image_tokens, False
        self._blank_results: dict[tuple[Size, ...], dict[str, Any]] = {}
        self._fits: dict[Size, tuple[Size, int]] = {}

    @property
    def image_token_id(self) -> int:
        """Of the tokens that the features replace. In Gemma 3 that is not the one which the template writes."""
        own = getattr(self.config, "image_token_id", None)
        return self.processor.image_token_id if own is None else own

    def _call(self, processor: Any, texts: list[str], images: Sequence[Sequence[Image.Image]]) -> dict[str, Tensor]:
        start = processor.tokenizer.bos_token
        options: dict[str, Any] = {"add_special_tokens": False} if start and texts[0].startswith(start) else {}
        options |= {"images": list(map(list, images))} if any(images) else {}
        try:
            result = processor(text=texts, padding=True, return_tensors="pt", **options)
        except (ValueError, TypeError) as error:
            raise UserError(f"the processor of {self.name} refuses the row: {' '.join(str(error).split())}") from None
        return {name: value for name, value in result.items() if isinstance(value, Tensor)}

    def _with_blanks(self, text: str, sizes: tuple[Size, ...]) -> tuple[dict[str, Tensor], set[str]]:
        """Returns the processor's result, and which parts are the image processor's. That runs once for these sizes."""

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
        result = self._call(processor, [text], [[Image.new("RGB", size) for size in sizes]])
        return result, set(self._blank_results.get(sizes, ()))

    def _length_at(self, size: Size) -> int:
        tokens = self._with_blanks(str(self.processor.image_token), (size,))[0]["input_ids"]
        return int((tokens == self.image_token_id).sum())

    def _shown(self, size: Size) -> tuple[Size, int]:
        if size not in self._fits:
            self._fits[size] = self._fit(size)
        return self._fits[size]

    def _fit(self, size: Size) -> tuple[Size, int]:
        """Returns the size at which such an image is shown, and its tokens: within the limit, or as few as can be."""
        best = size, self._length_at(size)
        while best[1] > self._most_tokens and min(size) > _SMALLEST_SIDE:
            factor = min(0.85, max(0.5, math.sqrt(self._most_tokens / best[1])))
            size = int(size[0] * factor), int(size[1] * factor)
            best = min(best, (size, self._length_at(size)), key=lambda option: option[1])
        if best[1] > self._most_tokens and not self._has_warned:
            logger.warning("warning: %s takes %d tokens for an image, over --max-image-tokens", self.name, best[1])
            self._has_warned = True
        return best

    def image_length(self, image: ImageFile) -> int:
        return self._shown((image.width, image.height))[1]

    def expand_images(self, prompt: str, images: Sequence[ImageFile]) -> str:
        return prompt

    def tokenize_prompt(
        self, prompt: str, images: Sequence[ImageFile], tokenize: Callable[[str], list[int]]
    ) -> tuple[list[int], ModelInputs]:
        """Returns the prompt's tokens, and what else the model takes with them, short of the pixels."""
        result, of_images = self._with_blanks(prompt, tuple(self._shown((i.width, i.height))[0] for i in images))
        tokens, marks_reply = result.pop("input_ids"), result.pop("labels", None) is not None
        result.pop("attention_mask", None)
        by_token = {
            name: value[0].numpy()
            for name, value in result.items()
            if name not in of_images and value.shape[:2] == tokens.shape
        }
        if "position_ids" in result:
            raise UserError(f"{self.name} is not supported: its processor gives positions for the prompt alone")
        # A reply goes on as its prompt ended, as in generation. A processor that makes labels, as PaliGemma's does,
        # gives it a type of its own, without which it would be attended to in both directions like the prompt.
        for_reply = {name: value[-1] * (value.ndim > 1) for name, value in by_token.items()}
        if marks_reply and "token_type_ids" in by_token:
            for_reply["token_type_ids"] += 1
        grids = {name: value.numpy() for name, value in result.items() if "grid" in name}
        return tokens[0].tolist(), ModelInputs(by_token, for_reply, grids)

    def image_slots(self, tokens: np.ndarray, images: Sequence[ImageFile]) -> tuple[np.ndarray, ...]:
        if (tokens == self.image_token_id).sum() != sum(map(self.image_length, images)):
            raise UserError(f"{self.name} cuts an image up otherwise when there are several; give it one image a row")
        return super().image_slots(tokens, images)

    def row_inputs(self, rows: Sequence[Sequence[Image.Image]]) -> dict[str, Tensor]:
        """The model's arguments for a batch of prompts that hold those images and no text."""
        sizes = [[self._shown(image.size)[0] for image in row] for row in rows]
        shown = [list(map(Image.Image.resize, row, own)) for row, own in zip(rows, sizes, strict=True)]
        inputs = self._call(self.processor, [str(self.processor.image_token) * len(row) for row in rows], shown)
        return {name: value for name, value in inputs.items() if name != "labels"}

    def pixel_inputs(self, images: Sequence[Image.Image]) -> dict[str, Tensor]:
        return self.row_inputs([[image] for image in images])

    def encode(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        """What the model itself puts in the placeholders' rows, however it gets there."""
        inputs = {name: each.to(model.dtype) if each.is_floating_point() else each for name, each in inputs.items()}
        return decoder_arguments(model, inputs)["inputs_embeds"][inputs["input_ids"] == self.image_token_id]


def _without_memory(value: Any) -> Any:
    is_large = isinstance(value, Tensor) and value.numel() > _LARGEST_KEPT_TENSOR
    return torch.zeros((), dtype=value.dtype).expand(value.shape) if is_large else value
