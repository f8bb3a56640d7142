"""Loads a family's stock model, and decides what trains: a new LoRA adapter, a saved one, or its own weights."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import LoraConfig, PeftConfig, get_peft_model
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from raft_fast.config import Precision, Quantize, TuningConfig
from raft_fast.errors import UserError, loading
from raft_fast.families.base import Family, adapted_vocabulary
from raft_fast.model import quantization
from raft_fast.model.frozen import fp8_weights
from raft_kernels.products import cpu_has_bfloat16

_MAMBAS = "mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h"  # those whose out_proj peft refuses
# With added tokens, peft saves a saved module and a tied head's trained rows twice, and reads them back once.
_SECOND_COPY = re.compile(r"\.modules_to_save\.|lm_head\.token_adapter\.trainable_tokens_delta")
_PLAIN_INITS = True, False, "gaussian", "eva", "orthogonal"  # peft's others read and change the frozen weights


def resolve_precision(precision: Precision, device: torch.device) -> torch.dtype:
    """Returns the frozen weights' dtype. "auto" is bfloat16 on any device that multiplies it natively."""
    if precision != "auto":
        return getattr(torch, precision)
    if device.type != "cuda":
        return torch.bfloat16 if cpu_has_bfloat16() else torch.float32
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float16


def _class_options(family: Family, dtype: torch.dtype) -> dict[str, Any]:
    return {
        "dtype": dtype,
        "attn_implementation": family.stock_attention,
        "trust_remote_code": family.trust_remote_code,
    }


def random_model(family: Family, config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Returns the family's model for that configuration, with random weights."""
    with loading(f"the model {family.name}"), device:
        return family.model_class.from_config(copy.deepcopy(config), **_class_options(family, dtype))


def _first_few(names: list[str]) -> str:
    if len(names) > 3:
        return f"{', '.join(names[:3])} and {len(names) - 3} more"
    return ", ".join(names)


def _from_pretrained(family: Family, dtype: torch.dtype, options: dict[str, Any]) -> Any:
    with loading(f"the model {family.name}"):
        model, report = family.model_class.from_pretrained(
            family.name,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            use_kernels=False,  # or transformers downloads kernels, which replace ours at each switch to training
            **_class_options(family, dtype),
            **options,
        )
    # transformers would only warn of these, and fill them with random numbers.
    missing = set(report["missing_keys"]) | {name for name, *_ in report["mismatched_keys"]}
    if missing:
        message = f"{family.name} lacks these weights, or has them in another shape: {_first_few(sorted(missing))}"
        if report["unexpected_keys"]:
            message += f"; it has {_first_few(sorted(report['unexpected_keys']))} instead"
        raise UserError(message)
    return model


def load_stock_model(
    family: Family, dtype: torch.dtype, quantize: Quantize = "none", is_sharded: bool = False, **options: Any
) -> Any:
    """Returns the family's model with its real weights. `options` are `from_pretrained`'s."""
    if quantization.changes_loading(quantize, family):
        empty_model = random_model(family, family.config, dtype, torch.device("meta"))
        options |= quantization.loading_options(empty_model, quantize, family, is_sharded)
    if quantize != "fp8":
        return quantization.set_4bit_precision(_from_pretrained(family, dtype, options), dtype)
    if options.get("device_map") == "auto":
        model = _from_pretrained(family, dtype, options)
        if any(value.is_meta for value in model.parameters()):  # accelerate has offloaded those
            raise UserError(f"--quantize fp8: {family.name} must fit the GPUs before it is quantised; use nf4")
        return quantization.quantize_to_fp8(model, family)

    # The weights are read on the host and moved a layer at a time, so the device never holds them all unquantised.
    device = torch.device(options.pop("device_map", {"": "cpu"})[""])
    quantization.check_fp8_runs(dtype, device)
    model = quantization.quantize_to_fp8(_from_pretrained(family, dtype, options), family, device)
    return model.to(device)


def computed_buffers(family: Family, dtype: torch.dtype) -> dict[str, Tensor]:
    """Returns the buffers that no checkpoint holds, such as RoPE's frequencies. A sharded load can round them."""
    with init_empty_weights(include_buffers=False):
        model = random_model(family, family.config, dtype, torch.device("cpu"))
    stored = model.state_dict()
    return {name: value for name, value in model.named_buffers() if name not in stored}


@contextmanager
def cudnn_switches() -> Iterator[None]:
    """Sets two of cuDNN's process-wide switches for a run, and restores them after it."""
    had_sdp = torch.backends.cuda.cudnn_sdp_enabled()
    had_tf32 = torch.backends.cudnn.allow_tf32
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new length, and ours always change
    torch.backends.cudnn.allow_tf32 = False  # or a float32 vision encoder would convolve with three digits
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(had_sdp)
        torch.backends.cudnn.allow_tf32 = had_tf32


def vision_modules(model: Any) -> set[nn.Module]:
    """Returns the modules of the vision encoder, and of what joins it to the language model."""
    decoder = model.get_decoder()
    holders = {module for module in model.modules() if decoder in module.modules()}
    return set(model.modules()) - holders - set(decoder.modules()) - {model.get_output_embeddings()}


def _linears(model: Any) -> tuple[list[str], list[str]]:
    """Returns the full names of the language model's linear layers, and of the vision encoder's."""
    in_vision = vision_modules(model)
    head = model.get_output_embeddings()
    language = []
    vision = []
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear | Conv1D) or module is head:
            continue
        if module in in_vision:
            vision.append(name)
        else:
            language.append(name)
    return language, vision


def _short_name(name: str) -> str:
    return name.rpartition(".")[2]


def _takes_lora(model: Any, name: str) -> bool:
    """Some linear layers do more than their product, and Mamba's kernels read the last one's weight directly."""
    if type(model.get_submodule(name)).__name__.endswith(("Router", "GroupedLinear")):
        return False
    return not (model.config.model_type in _MAMBAS and name.endswith("out_proj"))


def _lora_targets(model: Any, config: TuningConfig) -> list[str]:
    """Returns the full names of the layers that a new adapter changes."""
    language, vision = _linears(model)
    if not language:
        raise UserError(f"{type(model).__name__} is not supported: no linear layer was found in its decoder")
    linears = [name for name in language if _takes_lora(model, name)]
    if config.train_vision:
        linears += vision
    kinds = sorted(set(map(_short_name, linears)))
    unknown = sorted(set(config.lora_targets) - set(kinds))
    if unknown:
        raise UserError(f"--lora-targets: cannot adapt {', '.join(unknown)}; choose from {', '.join(kinds)}")
    return [name for name in linears if _short_name(name) in (config.lora_targets or kinds)]


def _new_adapter(model: Any, config: TuningConfig, seed: int) -> Any:
    targets = _lora_targets(model, config)
    # The targets are listed by short name, since SGLang takes no pattern. Other layers of those names are excluded.
    short_names = sorted(set(map(_short_name, targets)))
    excluded = set()
    for name, _ in model.named_modules():
        if _short_name(name) in short_names and name not in targets:
            for_any_layer_number = re.sub(r"\\\.\d+(?=\\\.)", r"\\.\\d+", re.escape(name))
            excluded.add(for_any_layer_number)
    lora = LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        target_modules=short_names,
        exclude_modules="|".join(sorted(excluded)) or None,
        fan_in_fan_out=isinstance(model.get_submodule(targets[0]), Conv1D),
        task_type="CAUSAL_LM",
    )
    torch.manual_seed(seed)  # here, so that the adapter starts the same however the model was loaded
    quantization.import_bitsandbytes()
    with loading("a new adapter"):
        return get_peft_model(model, lora)


def check_adapter_kind(lora: Any, name: object, in_fp8: bool = False) -> None:
    """Raises a UserError for a peft configuration whose adapter we would score wrongly."""
    if not isinstance(lora, LoraConfig):
        raise UserError(f"{name}: only LoRA adapters are supported")
    if lora.alora_invocation_tokens:
        raise UserError(
            f"{name}: activated LoRA (alora_invocation_tokens) is not supported: "
            "it changes only part of each sequence, so it can be neither packed nor merged"
        )
    if in_fp8 and lora.use_dora:
        raise UserError(f"{name}: DoRA does not work with --quantize fp8; pass --quantize none")
    if in_fp8 and lora.init_lora_weights not in _PLAIN_INITS:
        raise UserError(
            f"{name}: init_lora_weights={lora.init_lora_weights!r} changes the frozen weights, "
            "so it does not work with --quantize fp8; pass --quantize none"
        )


def _load_adapter_weights(adapted: Any, folder: Path) -> None:
    """`PeftModel.from_pretrained` would only warn of weights that it did not find."""
    try:
        keys = adapted.load_adapter(str(folder), "default", is_trainable=True, torch_device="cpu")
        misfits = keys.missing_keys + [key for key in keys.unexpected_keys if not _SECOND_COPY.search(key)]
    except RuntimeError as error:
        misfits = str(error).splitlines()[-1:]
    if misfits:
        raise UserError(f"{folder}: the adapter does not fit this model: {misfits[0].strip()}")


def _check_trainable(model: Any, language: list[str], vision: list[str], folder: Path, config: TuningConfig) -> None:
    """Raises a UserError unless the loaded adapter trains just what the settings train."""
    trained = {name.partition(".lora_")[0] for name, value in model.named_parameters() if value.requires_grad}
    others = sorted(name for name in trained - {*language, *vision} if ".experts" not in name)
    if others:
        raise UserError(
            f"{folder}: the adapter trains {others[0]}, so it can be evaluated and exported, but not trained on"
        )
    has_vision = not trained.isdisjoint(vision)
    if has_vision and not config.train_vision:
        raise UserError(f"{folder}: the adapter has vision layers; pass --train-vision")
    if config.train_vision and not has_vision:
        raise UserError(f"{folder}: the adapter has no vision layers; leave out --train-vision")


def _saved_adapter(model: Any, folder: Path, config: TuningConfig | None) -> Any:
    language, vision = _linears(model)
    quantization.import_bitsandbytes()
    with loading(f"the adapter {folder}"):
        lora = PeftConfig.from_pretrained(str(folder))
        check_adapter_kind(lora, folder, in_fp8=bool(fp8_weights(model)))
        if config and lora.use_dora:
            raise UserError(f"{folder}: a DoRA adapter can be evaluated and exported, but not trained on")
        n_tokens = adapted_vocabulary(folder, model.get_input_embeddings().num_embeddings)
        if n_tokens:  # rows that the adapter does not hold get transformers' default, the mean of the others
            model.resize_token_embeddings(n_tokens, mean_resizing=bool(lora.trainable_token_indices))
        lora.inference_mode = False
        adapted = get_peft_model(model, lora)
        _load_adapter_weights(adapted, folder)
    if not config:
        return adapted.requires_grad_(False)
    _check_trainable(model, language, vision, folder, config)
    return adapted


def adapt(model: Any, adapter: Path | None, tuning: TuningConfig | None = None, seed: int = 0) -> Any:
    """Returns the stock model, inside a `PeftModel` if it has an adapter. Only what trains requires a gradient.

    Without `tuning`, the model is for inference.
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
