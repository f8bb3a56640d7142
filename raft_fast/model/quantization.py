"""Decides which layers are quantised, refuses what cannot work, and quantises them: in NF4 or in FP8.

Only the language model's linear layers are. The embeddings, the head and the vision encoder keep their precision.
"""

import importlib
import logging
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, FineGrainedFP8Config
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from raft_fast.config import Quantize
from raft_fast.errors import UserError
from raft_fast.families.base import Family
from raft_fast.model.frozen import is_4bit, matrix_of, to_fp8
from raft_fast.patches import Patches
from raft_kernels import fp8

logger = logging.getLogger(__name__)

_FIRST_WITH_FP8 = (8, 9)  # compute capability
_READ_ONE_INPUT = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")  # FP8 joins each set into one product


def _checkpoint_settings(family: Family) -> dict[str, Any]:
    """Returns how the checkpoint itself is quantised, or an empty dict."""
    for config in (family.config, family.text_config):
        settings = getattr(config, "quantization_config", None)
        if settings:
            return settings if isinstance(settings, dict) else settings.to_dict()
    return {}


def _loads_dequantized(family: Family) -> bool:
    """transformers' own FP8 layers have no backward pass, so such a checkpoint is loaded as plain weights."""
    return _checkpoint_settings(family).get("quant_method") == "fp8"


def _kept_settings(family: Family) -> dict[str, Any]:
    """Returns the checkpoint's quantisation if the loaded model keeps it, or an empty dict."""
    return {} if _loads_dequantized(family) else _checkpoint_settings(family)


def _is_other_fp8(settings: Mapping[str, Any]) -> bool:
    """Whether it is one of the FP8 formats that only servers' kernels read: FBGEMM, ModelOpt or compressed-tensors."""
    if "fp8" in f"{settings.get('quant_method')} {settings.get('quant_algo')}".lower():
        return True
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        if weights.get("type") == "float" and weights.get("num_bits") == 8:
            return True
    return False


def is_quantized(quantize: Quantize, family: Family) -> bool:
    """Whether the loaded model is quantised: by the flag, or in the checkpoint by any method."""
    return quantize != "none" or bool(_kept_settings(family))


def check_fp8_runs(dtype: torch.dtype, device: torch.device) -> None:
    """Raises a UserError unless that device multiplies FP8 for a model of that dtype. Any CPU does, slowly."""
    if device.type != "cuda":
        return
    if torch.cuda.get_device_capability(device) < _FIRST_WITH_FP8:
        raise UserError(
            f"--quantize fp8 needs an Ada, Hopper or Blackwell GPU, and {torch.cuda.get_device_name(device)} has no "
            "FP8. Pass --quantize none, or --quantize nf4 to save memory"
        )
    if dtype != torch.bfloat16:
        raise UserError("on a GPU, --quantize fp8 needs --precision bfloat16")


def _linears(model: nn.Module) -> dict[str, Any]:
    """Returns, by name, the layers that are one matrix product."""
    linears = {}
    for name, module in model.named_modules():
        if type(module) is nn.Linear or isinstance(module, Conv1D):
            linears[name] = module
    return linears


def _language_linears(model: Any) -> dict[str, Any]:
    modules = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    return {name: layer for name, layer in _linears(model).items() if layer in modules}


def _4bit_settings(model: Any, quantize: Quantize, family: Family) -> BitsAndBytesConfig | None:
    """Returns the 4-bit settings for that stock model: the checkpoint's, or else the flag's. None if it has none."""
    stored = _kept_settings(family)
    if stored.get("load_in_4bit"):
        return BitsAndBytesConfig.from_dict(stored)
    if stored or quantize != "nf4":
        return None
    skipped = sorted(_linears(model).keys() - _language_linears(model).keys())
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=quantize, llm_int8_skip_modules=skipped)


def _check_checkpoint(quantize: Quantize, family: Family) -> None:
    stored = _kept_settings(family)
    if _is_other_fp8(stored):
        raise UserError(
            f"{family.name} is stored in an FP8 format ({stored.get('quant_method')}) that only servers read. "
            "Give the unquantised model that it was made from, with --quantize fp8"
        )
    stored_type = stored.get("bnb_4bit_quant_type", "fp4") if stored.get("load_in_4bit") else None
    if stored and quantize not in ("none", stored_type):
        raise UserError(f"{family.name} is already quantised in another way; pass --quantize none")
    if quantize == "nf4" and _loads_dequantized(family):
        raise UserError(f"{family.name} is stored in FP8; pass --quantize fp8 or none, or give the unquantised model")


def _is_read_directly(model: Any, name: str) -> bool:
    """Whether it is one of the layers whose weight Mamba's kernels read, without calling the layer."""
    parent, _, own_name = name.rpartition(".")
    return own_name in ("x_proj", "dt_proj", "out_proj") and hasattr(model.get_submodule(parent), "A_log")


def layers_to_quantize(model: Any, quantize: Quantize, family: Family) -> dict[str, Any]:
    """Returns, by name, the layers of an unquantised stock model that loading puts in 4 bits or in FP8."""
    _check_checkpoint(quantize, family)
    in_float32 = list(model._keep_in_fp32_modules or ())
    if quantize == "fp8":
        layers = {}
        for name, layer in _language_linears(model).items():
            is_aligned = all(width % fp8.ALIGNMENT == 0 for width in layer.weight.shape)
            if is_aligned and not _is_read_directly(model, name) and should_convert_module(name, in_float32):
                layers[name] = layer
        return layers

    settings = _4bit_settings(model, quantize, family)
    if settings is None:
        return {}
    linears = _linears(model)
    skipped = settings.llm_int8_skip_modules
    if skipped is None:
        skipped = [name for name, layer in linears.items() if layer is model.get_output_embeddings()]
    return {name: layer for name, layer in linears.items() if should_convert_module(name, [*skipped, *in_float32])}


def import_bitsandbytes() -> bool:
    """Imports it if it is installed, and returns whether it is. Call this before peft, which imports it too.

    On a CPU with AVX-512, its import would download a kernel that we never run, or log that it could not.
    """
    if find_spec("bitsandbytes") is None:
        return False
    with Patches() as patches:
        patches.set(logging.getLogger("bitsandbytes.backends.cpu.ops"), "disabled", True)
        if hasattr(sys.modules.get("kernels"), "get_kernel"):
            patches.set(sys.modules["kernels"], "get_kernel", None)
        importlib.import_module("bitsandbytes")
    return True


def _check_bitsandbytes() -> None:
    if not import_bitsandbytes():
        raise UserError("4-bit weights (--quantize nf4) need that package: pip install bitsandbytes")


def _check_reach(model: Any, layers: Mapping[str, Any], quantize: Quantize, family: Family) -> None:
    """Refuses a flag that would quantise nothing, and warns if it leaves out most of the weights."""
    others = "such as a mixture's experts, are not in linear layers"
    if quantize == "fp8":
        others += f" whose widths {fp8.ALIGNMENT} divides"
    if not layers:
        raise UserError(f"--quantize {quantize} does not work with {family.name}: its weights, {others}")
    n_weights = model.get_decoder().num_parameters() - model.get_input_embeddings().weight.numel()
    share = sum(layer.weight.numel() for layer in layers.values()) / n_weights
    if share < 0.5:
        reach = f"--quantize {quantize} reaches {share:.0%} of the layers' weights"
        logger.warning("warning: %s. The others, %s", reach, others)


def loading_options(empty_model: Any, quantize: Quantize, family: Family, is_sharded: bool) -> dict[str, Any]:
    """Checks that the quantisation can work, and returns its arguments for `from_pretrained`.

    `empty_model` is the family's stock model on the meta device.
    """
    layers = layers_to_quantize(empty_model, quantize, family)
    if is_sharded and (quantize != "none" or _checkpoint_settings(family)):
        what = f"the quantised weights of {family.name}" if quantize == "none" else f"--quantize {quantize}"
        raise UserError(f"--shard does not work with {what}: DeepSpeed cannot shard them")
    if quantize != "none":
        _check_reach(empty_model, layers, quantize, family)
    if _loads_dequantized(family):
        logger.info("%s is stored in FP8, and is dequantised as it loads", family.name)
        return {"quantization_config": FineGrainedFP8Config(dequantize=True)}
    if quantize == "fp8" or not layers:
        return {}
    _check_bitsandbytes()
    if empty_model.get_output_embeddings() in layers.values():
        raise UserError(f"{family.name} has a 4-bit head, which the loss cannot read; quantise the original instead")
    if _kept_settings(family):
        return {}
    return {"quantization_config": _4bit_settings(empty_model, quantize, family)}


def changes_loading(quantize: Quantize, family: Family) -> bool:
    """Whether the flag or the checkpoint asks for quantisation, so that loading needs `loading_options`."""
    return quantize != "none" or bool(_checkpoint_settings(family))


def set_4bit_precision(model: Any, dtype: torch.dtype) -> Any:
    """Makes a model with 4-bit layers compute in `dtype`, whatever its checkpoint says. Returns the model."""
    layers = [module for module in model.modules() if is_4bit(module)]
    if not layers:
        return model
    # transformers leaves the other weights of a quantised checkpoint, or some of them, as they are stored.
    in_float32 = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    for name, value in model.named_parameters():
        stays_float32 = value.dtype == torch.float32 and any(part in name for part in in_float32)
        if value.is_floating_point() and not hasattr(value, "quant_state") and not stays_float32:
            value.data = value.data.to(dtype)
    for layer in layers:
        layer.compute_dtype = dtype
        layer.weight.quant_state.dtype = dtype
    keep_4bit_trainable(model)
    return model


def keep_4bit_trainable(model: Any) -> None:
    """On a CPU with AVX-512, a pass without gradients would repack 4-bit weights into a form with no backward pass."""
    for module in model.modules():
        if is_4bit(module):
            module.support_avx512bf16_for_cpu = False


def _joined_with(name: str, layers: Mapping[str, Any]) -> list[str]:
    """Returns the names of the layers that share one FP8 product with that one, its own included."""
    parent, _, own_name = name.rpartition(".")
    for short_names in _READ_ONE_INPUT:
        names = [f"{parent}.{short_name}" for short_name in short_names]
        if own_name in short_names and all(each in layers for each in names):
            kinds = {(matrix_of(layers[each]).shape[1], layers[each].bias is None) for each in names}
            if len(kinds) == 1:
                return names
    return [name]


def quantize_to_fp8(model: Any, family: Family, device: torch.device | None = None) -> Any:
    """Replaces a stock model's linear layers with FP8 ones, on `device` or where each is. Returns the model."""
    layers = layers_to_quantize(model, "fp8", family)
    while layers:
        names = _joined_with(next(iter(layers)), layers)
        plain = [layers.pop(name) for name in names]  # popped, so that each is freed as soon as it is replaced
        own_device = device or plain[0].weight.device
        check_fp8_runs(plain[0].weight.dtype, own_device)
        for name, converted in zip(names, to_fp8(plain, own_device), strict=True):
            model.set_submodule(name, converted)
    return model


def quantize_like_loaded(model: Any, quantize: Quantize, family: Family) -> Any:
    """Quantises a stock model with random weights, in place, as loading would the family's real one. Returns it."""
    if quantize == "fp8":
        return quantize_to_fp8(model, family)
    settings = _4bit_settings(model, quantize, family)
    if settings is None:
        return model
    _check_bitsandbytes()
    from bitsandbytes.nn import Linear4bit, Params4bit

    dtype = model.dtype
    options = {"quant_type": settings.bnb_4bit_quant_type, "compress_statistics": settings.bnb_4bit_use_double_quant}
    for name, layer in layers_to_quantize(model, quantize, family).items():
        matrix = matrix_of(layer)
        converted = Linear4bit(matrix.shape[1], len(matrix), False, dtype, device="meta", **options)
        converted.weight = Params4bit(matrix, module=converted, **options).to(matrix.device)
        converted.bias = layer.bias
        model.set_submodule(name, converted)
    model.is_loaded_in_4bit = True  # peft chooses its layers by this
    return set_4bit_precision(model, dtype)
