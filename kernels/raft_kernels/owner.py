"""Refuses a transformers model's head if the model's logits are not what the loss was told to compute.

A weight shows neither an adapter around it nor what its model does to the logits, and has no link to that model.
So the model is looked for among the live objects, once for each weight.
"""

import gc
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

# Their names in transformers' configurations. Some models multiply by a scale, and others divide.
_SOFTCAPS = "final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap"
_SCALES = "logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier"

_owners = WeakIdKeyDictionary()  # {weight: weak references to the models whose head has it}


def _has(module: nn.Module | None, weight: nn.Parameter) -> bool:
    return module is not None and any(value is weight for value in module.parameters())


def _models_of(weight: nn.Parameter) -> list[Any]:
    if weight not in _owners:
        found = []
        for model in gc.get_objects():
            is_model = issubclass(type(model), nn.Module) and hasattr(type(model), "can_generate")
            if is_model and _has(model, weight) and _has(model.get_output_embeddings(), weight):
                found.append(weakref.ref(model))
        _owners[weight] = found
    return [model() for model in _owners[weight] if model() is not None]


def check_owner(weight: Tensor, bias: Tensor | None, logit_scale: float, softcap: float | None) -> None:
    """Raises a ValueError if the weight's model has an adapter on it, or a bias, scale or cap that was not given."""
    if torch.compiler.is_compiling() or not isinstance(weight, nn.Parameter):
        return
    for model in _models_of(weight):
        name = type(model).__name__
        head = model.get_output_embeddings()
        if hasattr(head, "base_layer"):
            raise ValueError(f"the head of {name} has LoRA, which the fused loss would skip. Adapt other layers only")
        if bias is None and getattr(head, "bias", None) is not None:
            raise ValueError(f"the head of {name} has a bias. Pass it as bias")
        config = model.config.get_text_config()
        for setting in _SOFTCAPS:
            if softcap is None and getattr(config, setting, None):
                raise ValueError(f"{name} caps its logits. Pass softcap={getattr(config, setting)}")
        for setting in _SCALES:
            if logit_scale == 1 and getattr(config, setting, None) not in (None, 1):
                raise ValueError(
                    f"{name} scales its logits ({setting} is {getattr(config, setting)}). "
                    "Pass the factor that it multiplies them by as logit_scale"
                )
