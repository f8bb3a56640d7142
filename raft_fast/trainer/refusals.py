"""What `Trainer` and peft offer that `RAFTTrainer` would ignore or get wrong. Each is refused by its name."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from peft import PeftMixedModel, PeftModel
from transformers import TrainingArguments

from raft_fast.errors import UserError

_NO_LOGITS = "the fused loss builds no logits; use raft_fast.evaluate on the saved adapter"
_OWN_KERNELS = "it has its own kernels; see layer_kernels"
_ROUNDS_ADAPTER = "it would round the adapter in place; load the model in that precision"
_ONE_DEVICE = "use a process for each GPU, or raft_fast.train"
_OWN_FORWARD = "that method lives in peft's own forward pass, which is not run; use LoRA"

_REFUSED_KEYWORDS = {
    "compute_metrics": _NO_LOGITS,
    "preprocess_logits_for_metrics": _NO_LOGITS,
    "compute_loss_func": "choose an objective, or override compute_loss",
    "model_init": "pass a loaded model",
}
_REFUSED_ARGUMENTS = {
    "label_smoothing_factor": "the loss reads the log-probability of each reply's own tokens alone",
    "neftune_noise_alpha": "its noise depends on a sequence's length, and here a batch is one packed sequence",
    "use_liger_kernel": _OWN_KERNELS,
    "torch_compile": _OWN_KERNELS,
    "bf16_full_eval": _ROUNDS_ADAPTER,
    "fp16_full_eval": _ROUNDS_ADAPTER,
    "parallelism_config": _ONE_DEVICE,
}
_LENGTH_SAMPLERS = "group_by_length", "batch_rebalance"
_METHODS_WITH_OWN_FORWARD = "ADALORA", "ADAPTION_PROMPT", "POLY", "XLORA"


def _refuse(name: str, why: str) -> NoReturn:
    raise UserError(f"RAFTTrainer does not work with {name}: {why}")


def refuse_arguments(args: TrainingArguments, keywords: Mapping[str, Any]) -> None:
    """`keywords` are the others of `Trainer`."""
    for name, why in _REFUSED_KEYWORDS.items():
        if keywords.get(name) is not None:
            _refuse(name, why)
    for name, why in _REFUSED_ARGUMENTS.items():
        if getattr(args, name, None):
            _refuse(name, why)
    for name in _LENGTH_SAMPLERS:
        if getattr(args, "train_sampling_strategy", None) == name or getattr(args, name, False):
            _refuse(name, "a packed batch has no padding to save; leave it out")


def refuse_peft_methods(model: Any) -> None:
    if isinstance(model, PeftMixedModel):
        _refuse("a PeftMixedModel", "use one kind of adapter")
    if not isinstance(model, PeftModel):
        return
    for config in model.peft_config.values():
        method = config.peft_type.value
        if config.is_prompt_learning:
            _refuse(f"prompt or prefix tuning ({method})", _OWN_FORWARD)
        if getattr(config, "alora_invocation_tokens", None):
            _refuse("Activated LoRA (alora_invocation_tokens)", _OWN_FORWARD)
        if method in _METHODS_WITH_OWN_FORWARD:
            _refuse(method, _OWN_FORWARD)


def refuse_sharding(trainer: Any) -> None:
    deepspeed = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    if trainer.is_fsdp_enabled or (deepspeed and deepspeed.zero_stage == 3):
        _refuse("ZeRO-3 or FSDP", _ONE_DEVICE)
    devices = {parameter.device for parameter in trainer.model.parameters()}
    if trainer.args.n_gpu > 1 or len(devices) > 1:
        _refuse("several GPUs in one process", _ONE_DEVICE)


def refuse_unscaled_float16(trainer: Any) -> None:
    """The reasoning term's gradients lie below float16's smallest number, so training in it needs a loss scale."""
    dtypes = {parameter.dtype for parameter in trainer.model.parameters()}
    for module in trainer.model.modules():
        dtypes.add(getattr(module, "compute_dtype", None))  # of a 4-bit layer
    accelerator = trainer.accelerator
    deepspeed_scales = trainer.is_deepspeed_enabled and accelerator.mixed_precision == "fp16"
    if torch.float16 in dtypes and accelerator.scaler is None and not deepspeed_scales:
        _refuse(
            "float16 weights without a loss scale",
            "the reasoning term's gradient would underflow. On a GPU pass fp16=True; "
            "or load the model in bfloat16 or float32; or use raft_fast.train",
        )
