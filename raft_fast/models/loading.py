"""Finds a model's family, loads its weights, and gives it a LoRA adapter."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model
from torch import nn
from transformers import AutoConfig

from raft_fast.config import ModelConfig, Precision, TrainConfig
from raft_fast.errors import UserError
from raft_fast.models.family import Family
from raft_fast.models.qwen2_5_vl import Qwen25VL
from raft_fast.models.smolvlm import SmolVLM

FAMILIES: dict[str, type[Family]] = {"qwen2_5_vl": Qwen25VL, "idefics3": SmolVLM, "llama": Family, "qwen2": Family}


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load {what}: {error}") from None


def _unsupported_feature(config: Any) -> str | None:
    """What the packed path would get wrong, if anything."""
    text = config.get_text_config()
    if config.model_type not in FAMILIES:
        return f"its type is {config.model_type!r}, not one of {', '.join(FAMILIES)}"
    if "sliding_attention" in (getattr(text, "layer_types", None) or ()):
        return "it has sliding-window attention"
    if getattr(text, "attention_dropout", 0):
        return "it has attention dropout"
    if text.rope_parameters.get("rope_type") == "longrope":
        return "its positions (longrope) depend on the longest sequence in the batch"
    return None


def resolve_precision(precision: Precision, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return getattr(torch, precision)
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float32


def load_family(name: str, max_image_tokens: int, packed: bool = True) -> Family:
    """Reads the model's configuration and tokenizer, but no weights. Any text model will do if it is not `packed`."""
    with _loading(f"the model {name}"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if not packed and not hasattr(config, "vision_config"):
            return Family(name, config, max_image_tokens)
        if feature := _unsupported_feature(config):
            raise UserError(f"{name} is not supported: {feature}")
        return FAMILIES[config.model_type](name, config, max_image_tokens)


def _decoder_linears(model: Any) -> list[str]:
    """Full names, because the vision tower has layers with the same short ones."""
    in_decoder = set(model.get_decoder().modules())
    return [name for name, module in model.named_modules() if module in in_decoder and isinstance(module, nn.Linear)]


def _new_adapter(model: Any, config: TrainConfig) -> Any:
    linears = _decoder_linears(model)
    kinds = sorted({name.rpartition(".")[2] for name in linears})
    if unknown := set(config.lora_targets) - set(kinds):
        raise UserError(f"--lora-targets: cannot adapt {', '.join(sorted(unknown))}; choose from {', '.join(kinds)}")
    decoder = next(name for name, module in model.named_modules() if module is model.get_decoder())
    lora = LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        target_modules=rf"{re.escape(decoder)}\..*\.({'|'.join(config.lora_targets or kinds)})",
        task_type="CAUSAL_LM",
    )
    torch.manual_seed(config.seed)  # here, so that the adapter starts the same however the model was loaded
    return get_peft_model(model, lora)


def _saved_adapter(model: Any, folder: Path) -> Any:
    allowed = set(_decoder_linears(model))
    with _loading(f"the adapter {folder}"):
        lora = PeftConfig.from_pretrained(str(folder))
        if not isinstance(lora, LoraConfig) or lora.use_dora:
            raise UserError(f"{folder}: only plain LoRA adapters are supported")
        lora.inference_mode = False
        adapted = get_peft_model(model, lora)
        try:  # not PeftModel.from_pretrained, which only warns of weights that it did not find
            keys = adapted.load_adapter(str(folder), "default", is_trainable=True, torch_device="cpu")
            misfits = keys.missing_keys + keys.unexpected_keys
        except RuntimeError as error:
            misfits = str(error).splitlines()[-1:]
    if misfits:
        raise UserError(f"{folder}: the adapter does not fit this model: {misfits[0].strip()}")
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and name.partition(".lora_")[0] not in allowed:
            raise UserError(f"{folder}: the adapter trains {name}, outside the language model's own linear layers")
    return adapted


def load_stock_model(family: Family, dtype: torch.dtype, **options: Any) -> Any:
    with _loading(f"the model {family.name}"):
        return family.model_class.from_pretrained(family.name, dtype=dtype, **options)


def load_model(family: Family, config: ModelConfig, dtype: torch.dtype) -> Any:
    """The stock model inside a `PeftModel`, in which only the adapter trains. To evaluate, it may have no adapter."""
    model = load_stock_model(family, dtype, attn_implementation="sdpa")
    if isinstance(config, TrainConfig) and config.activation_checkpointing:
        # transformers renamed this method after 5.17.
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    if config.adapter:
        return _saved_adapter(model, config.adapter)
    return _new_adapter(model, config) if isinstance(config, TrainConfig) else model
