"""Loads a family's stock model, and decides what trains: a new LoRA adapter, a saved one, or its own weights."""

import copy
import re
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import LoraConfig, PeftConfig, get_peft_model
from safetensors import safe_open
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from raft_fast.config import Precision, Quantize, TuningConfig
from raft_fast.errors import UserError, loading
from raft_fast.families.base import Family
from raft_fast.model.quantization import loading_options, set_precision

_MAMBAS = "mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h"  # those whose out_proj peft refuses
_VOCABULARY_WEIGHT = re.compile(r"(embed_tokens|wte|lm_head)(\.base_layer)?\.weight")


def resolve_precision(precision: Precision, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return getattr(torch, precision)
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def load_stock_model(
    family: Family, dtype: torch.dtype, quantize: Quantize = "none", is_sharded: bool = False, **options: Any
) -> Any:
    """Returns the family's model with its real weights. `options` are `from_pretrained`'s."""
    options |= loading_options(quantize, family, dtype, is_sharded)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new length, and ours always change
    torch.backends.cudnn.allow_tf32 = False  # or a float32 tower would convolve with three digits
    with loading(f"the model {family.name}"):
        # Otherwise transformers downloads kernels, and puts them in our place at each switch to training.
        options |= _options(family, dtype) | {"use_kernels": False, "ignore_mismatched_sizes": True}
        model, report = family.model_class.from_pretrained(family.name, output_loading_info=True, **options)
    # transformers would only warn, and fill them with random numbers.
    if missing := sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}):
        unused = f"; it has {_some(sorted(report['unexpected_keys']))} instead" if report["unexpected_keys"] else ""
        raise UserError(f"{family.name} lacks these weights, or has them in another shape: {_some(missing)}{unused}")
    return set_precision(model, dtype)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def random_model(family: Family, config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Returns the family's model for that configuration, with random weights."""
    with loading(f"the model {family.name}"), device:
        return family.model_class.from_config(copy.deepcopy(config), **_options(family, dtype))


def computed_buffers(family: Family, dtype: torch.dtype) -> dict[str, Tensor]:
    """Returns the buffers that no checkpoint holds, such as RoPE's frequencies. A sharded load can round them."""
    with init_empty_weights(include_buffers=False):
        model = random_model(family, family.config, dtype, torch.device("cpu"))
    stored = model.state_dict()
    return {name: value for name, value in model.named_buffers() if name not in stored}


def _options(family: Family, dtype: torch.dtype) -> dict[str, Any]:
    return {
        "dtype": dtype,
        "attn_implementation": family.stock_attention,
        "trust_remote_code": family.trust_remote_code,
    }


def vision_modules(model: Any) -> set[nn.Module]:
    """Returns the modules of the tower, and of what joins it to the language model."""
    decoder = model.get_decoder()
    holders = {module for module in model.modules() if decoder in module.modules()}
    return set(model.modules()) - holders - set(decoder.modules()) - {model.get_output_embeddings()}


def _linears(model: Any) -> tuple[list[str], list[str]]:
    """Returns the full names of the language model's linear layers, and of the tower's, whose short ones are alike."""
    vision, head = vision_modules(model), model.get_output_embeddings()
    linears = {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear | Conv1D)}
    language = [name for name, module in linears.items() if module not in vision and module is not head]
    return language, [name for name, module in linears.items() if module in vision]


def _takes_lora(model: Any, name: str) -> bool:
    """Some linear layers do more than their product, and Mamba's kernels read the last one's weight directly."""
    is_more = type(model.get_submodule(name)).__name__.endswith(("Router", "GroupedLinear"))
    return not is_more and not (model.config.model_type in _MAMBAS and name.endswith("out_proj"))


def _new_adapter(model: Any, config: TuningConfig, seed: int) -> Any:
    language, vision = _linears(model)
    if not language:
        raise UserError(f"{type(model).__name__} is not supported: no linear layer was found in its decoder")
    linears = [name for name in language if _takes_lora(model, name)] + (vision if config.train_vision else [])
    kinds = sorted({name.rpartition(".")[2] for name in linears})
    if unknown := set(config.lora_targets) - set(kinds):
        raise UserError(f"--lora-targets: cannot adapt {', '.join(sorted(unknown))}; choose from {', '.join(kinds)}")
    targets = [name for name in linears if name.rpartition(".")[2] in (config.lora_targets or kinds)]
    # A list of short names, since SGLang takes no pattern. peft would find them elsewhere too, as in the tower.
    short_names = sorted({name.rpartition(".")[2] for name in targets})
    others = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in short_names} - set(targets)
    patterns = sorted({re.sub(r"\\\.\d+(?=\\\.)", r"\\.\\d+", re.escape(name)) for name in others})
    lora = LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        target_modules=short_names,
        exclude_modules="|".join(patterns) or None,
        fan_in_fan_out=isinstance(model.get_submodule(targets[0]), Conv1D),
        task_type="CAUSAL_LM",
    )
    torch.manual_seed(seed)  # here, so that the adapter starts the same however the model was loaded
    with loading("a new adapter"):
        return get_peft_model(model, lora)


def _fit_vocabulary(model: Any, folder: Path) -> None:
    """An adapter whose author added tokens holds the embeddings or the head at their new size."""
    with safe_open(folder / "adapter_model.safetensors", "pt") as weights:
        names = filter(_VOCABULARY_WEIGHT.search, weights.keys())
        sizes = {weights.get_slice(name).get_shape()[0] for name in names}
    for size in sizes - {model.get_input_embeddings().num_embeddings}:
        model.resize_token_embeddings(size, mean_resizing=False)


def _saved_adapter(model: Any, folder: Path, config: TuningConfig | None) -> Any:
    language, vision = _linears(model)
    with loading(f"the adapter {folder}"):
        lora = PeftConfig.from_pretrained(str(folder))
        if not isinstance(lora, LoraConfig):
            raise UserError(f"{folder}: only LoRA adapters are supported")
        if config and lora.use_dora:
            raise UserError(f"{folder}: a DoRA adapter can be evaluated and exported, but not trained on")
        _fit_vocabulary(model, folder)
        lora.inference_mode = False
        adapted = get_peft_model(model, lora)
        try:  # not PeftModel.from_pretrained, which only warns of weights that it did not find
            keys = adapted.load_adapter(str(folder), "default", is_trainable=True, torch_device="cpu")
            # With added tokens, peft saves a second copy of each saved module, and does not read it back.
            misfits = keys.missing_keys + [key for key in keys.unexpected_keys if ".modules_to_save." not in key]
        except RuntimeError as error:
            misfits = str(error).splitlines()[-1:]
    if misfits:
        raise UserError(f"{folder}: the adapter does not fit this model: {misfits[0].strip()}")
    if not config:
        return adapted.requires_grad_(False)
    layers = {name.partition(".lora_")[0] for name, value in model.named_parameters() if value.requires_grad}
    if others := sorted(name for name in layers - {*language, *vision} if ".experts" not in name):
        raise UserError(
            f"{folder}: the adapter trains {others[0]}, so it can be evaluated and exported, but not trained on"
        )
    if config.train_vision == layers.isdisjoint(vision):
        advice = "has no vision layers; leave out" if config.train_vision else "has vision layers; pass"
        raise UserError(f"{folder}: the adapter {advice} --train-vision")
    return adapted


def adapt(model: Any, adapter: Path | None, tuning: TuningConfig | None = None, seed: int = 0) -> Any:
    """Returns the stock model, inside a `PeftModel` if it has an adapter. Only what trains requires a gradient.

    Without `tuning`, it is for inference.
    """
    if adapter:
        return _saved_adapter(model, adapter, tuning)
    if not tuning:
        return model.requires_grad_(False)
    if not tuning.full_fine_tuning:
        return _new_adapter(model, tuning, seed)
    for module in vision_modules(model):
        module.requires_grad_(tuning.train_vision)
    return model
