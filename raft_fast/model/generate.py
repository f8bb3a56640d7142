"""Batched generation with a stock model, from the very prompts and image features that training uses."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from raft_fast.batch.padded import padded_inputs
from raft_fast.batch.tokenize import Decoding, TokenSequence
from raft_fast.batch.tree import load_pixels
from raft_fast.errors import UserError
from raft_fast.families.base import Family, VisionFamily
from raft_fast.images import ImageFile
from raft_fast.model.vision import ImageFeatures, placing_features, showing_pixels
from raft_fast.patches import Patches

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Generated:
    text: str
    n_tokens: int  # with the stop token
    is_finished: bool


def images_of(prompts: Sequence[TokenSequence]) -> list[ImageFile]:
    return [image for prompt in prompts for image in prompt.images]


def plain_generation_config(model: Any, stop_token: int) -> Any:
    """Greedy, with nothing of the model's own settings but its stop tokens. Qwen2.5-VL's would forbid all variety."""
    own = model.generation_config.eos_token_id
    stops = sorted({stop_token, *([] if own is None else np.ravel(own).tolist())})
    return GenerationConfig(eos_token_id=stops, pad_token_id=stop_token)


@torch.no_grad()
def features_of(
    model: Any, images: ImageFeatures | None, prompts: Sequence[TokenSequence], run_vision_tower: bool = False
) -> Tensor | None:
    """Returns the features [tokens, width] of the prompts' images. Each distinct image is encoded once."""
    if not images or not ((shown := images_of(prompts)) or run_vision_tower):
        return None
    pixels = load_pixels(images.family, images.missing(shown), run_vision_tower)
    return images.rows(model, shown, pixels, model.device)


def _takes_left_padding(model: Any, stop_token: int, ranks_in_lockstep: bool) -> bool:
    """Whether masked tokens before a prompt change nothing. RWKV reads them, and others count them as positions."""
    logits = []
    with Patches() as patches:
        patches.set(model, "generation_config", plain_generation_config(model, stop_token))
        for n_masked in (0, 5):
            tokens = torch.arange(25 - n_masked, 33, device=model.device)[None]
            options = {"output_logits": True, "return_dict_in_generate": True, "synced_gpus": ranks_in_lockstep}
            mask = (tokens >= 25).long()
            logits.append(model.generate(input_ids=tokens, attention_mask=mask, max_new_tokens=1, **options).logits[0])
    plain, padded = (each.nan_to_num(0, 0, 0).clamp(min=-1e4) for each in logits)
    return bool((plain - padded).norm() <= (1e-4 if model.dtype == torch.float32 else 5e-2) * plain.norm())


@torch.no_grad()
def generate(
    model: Any,
    family: Family,
    prompts: Sequence[TokenSequence],
    features: Tensor | None,
    decoding: Decoding,
    ranks_in_lockstep: bool = False,
) -> list[Generated]:
    """Returns a reply to each prompt. `features` are those of `features_of`."""
    if family.why_not_packed and family.takes_left_padding is None:
        family.takes_left_padding = _takes_left_padding(model, decoding.stop_token, ranks_in_lockstep)
        if not family.takes_left_padding:
            logger.warning("generation: falling back to one prompt at a time: padding changes this model's replies")
    if family.takes_left_padding is False and len({len(prompt.tokens) for prompt in prompts}) > 1:
        if ranks_in_lockstep:
            raise UserError(f"with sharded weights, {family.name} needs --generation-batch-size 1")
        lengths = [sum(map(len, prompt.image_slots)) for prompt in prompts]
        parts = [None] * len(prompts) if features is None else features.split(lengths)
        return [generate(model, family, [each], own, decoding)[0] for each, own in zip(prompts, parts, strict=True)]

    inputs = padded_inputs(prompts, to_generate=True, padding=decoding.stop_token)
    if isinstance(family, VisionFamily) and not family.why_not_packed:
        positions = [torch.from_numpy(prompt.positions.T) for prompt in prompts]
        inputs["position_ids"] = pad_sequence(positions, padding_side="left").transpose(0, -1).contiguous()
    inputs = {name: value.to(model.device) for name, value in inputs.items()}
    width = inputs["input_ids"].shape[1]

    settings = plain_generation_config(model, decoding.stop_token)
    sampling = {"do_sample": True, "temperature": decoding.temperature, "top_p": decoding.top_p, "top_k": 0}
    with Patches() as patches, ExitStack() as stack:
        if isinstance(family, VisionFamily) and features is not None:
            stack.enter_context(placing_features(model, family, prompts, True, features))
        elif images_of(prompts):
            inputs |= stack.enter_context(showing_pixels(model, family, prompts, inputs))
        patches.set(model, "generation_config", settings)  # as an argument, it would be merged with the model's own
        replies = model.generate(
            **inputs,
            **(sampling if decoding.temperature else {}),
            max_new_tokens=max(min(decoding.max_new_tokens, family.context_length - width), 1),
            use_cache=True,
            synced_gpus=ranks_in_lockstep,
        )[:, width:].tolist()

    generated = []
    for reply in replies:
        end = next((at for at, token in enumerate(reply) if token in settings.eos_token_id), len(reply))
        text = decoding.read(reply[:end])
        generated.append(Generated(text, min(end + 1, len(reply)), end < len(reply)))
    return generated
