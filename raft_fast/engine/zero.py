"""The one module that knows DeepSpeed: sharded loading, ZeRO steps, and moving their state in and out."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import HfDeepSpeedConfig

from raft_fast.config import OptimizerConfig, TrainingExecution
from raft_fast.engine.ranks import TIMEOUT, Ranks
from raft_fast.model.fast_path import layers_of
from raft_fast.model.scoring import ScoringModel
from raft_fast.patches import Patches

MOMENTS = "exp_avg", "exp_avg_sq"
EVERYTHING = 2**62


def _without_overflow_message(record: logging.LogRecord) -> bool:
    """A log filter. DeepSpeed would say that it skips the step, but we retry it or stop with our own message."""
    return "OVERFLOW!" not in record.getMessage()


def _deepspeed(ranks: Ranks) -> Any:
    """Imports DeepSpeed, sets it up for these ranks, and returns the module."""
    os.environ.setdefault("DS_ACCELERATOR", ranks.device.type)
    import deepspeed

    # On a CPU, DeepSpeed would first compile this extension and then leave its buffers in /dev/shm.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if ranks.device.type == "cpu":  # it asks for float16 instructions, without which torch is only slower
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.utils.logger.addFilter(_without_overflow_message)
    deepspeed.init_distributed(timeout=TIMEOUT)
    return deepspeed


def _settings(
    config: TrainingExecution, dtype: torch.dtype, ranks: Ranks, n_persistent: int, n_prefetched: int
) -> dict[str, Any]:
    """Returns DeepSpeed's settings. The counts are of parameters: gathered for a whole step, and prefetched."""
    zero: dict[str, Any] = {
        "stage": config.zero_stage,
        "reduce_bucket_size": 25_000_000,  # the default would set aside 2 GB
        "sub_group_size": 200_000_000,
        "stage3_param_persistence_threshold": EVERYTHING if n_persistent else 0,
        "stage3_model_persistence_threshold": n_persistent,
        "stage3_max_reuse_distance": 0,
        "stage3_max_live_parameters": EVERYTHING,
        "stage3_prefetch_bucket_size": n_prefetched,
    }
    # In bf16, the reasoning term, whose weight is 0.001 by default, would be rounded away wherever gradients are added.
    data_types: dict[str, Any] = {"grad_accum_dtype": "fp32"}
    on_host = {"device": "cpu", "pin_memory": ranks.device.type == "cuda"}
    if config.offload != "none":
        zero["offload_optimizer"] = on_host
    if config.offload == "all":
        # DeepSpeed cannot offload weights of two dtypes. The optimizer's copy of the adapter is float32 even so.
        zero["offload_param"] = on_host
    else:
        data_types["keep_in_fp32_modules"] = ["lora_"]
    return {
        # DeepSpeed divides the loss by its accumulation steps, so it is told of none; `forward` marks the boundary.
        "train_batch_size": ranks.count,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": True},
        # DeepSpeed's dynamic loss scaling is off. We overwrite the scale before each backward pass.
        "fp16": {"enabled": dtype == torch.float16, "loss_scale": 1},
        "data_types": data_types,
        "communication_data_type": "fp32",
        "zero_force_ds_cpu_optimizer": False,  # its own would have to be compiled first
        "zero_optimization": zero,
    }


@contextmanager
def sharded_loading(config: TrainingExecution, dtype: torch.dtype, ranks: Ranks) -> Iterator[None]:
    """Within this, `from_pretrained` gives each rank only its shard of the weights."""
    _deepspeed(ranks)
    active = HfDeepSpeedConfig(_settings(config, dtype, ranks, 0, 0))  # transformers shards while this lives
    try:
        yield
    finally:
        del active


def _require_gradient(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    """ZeRO-3 learns that a layer's backward pass is over from the gradient of its input, the first layer's too."""
    if torch.is_grad_enabled():
        arguments[0].requires_grad_()


def _gather_layers_whole(deepspeed: Any, module: nn.Module) -> int:
    """Makes ZeRO-3 gather a transformer layer at a time. Returns the number of elements in the largest layer.

    Module by module, LoRA would need thousands of hooks a pass, and DeepSpeed's plan of what to release takes time
    quadratic in their number. Our fused layers rely on this too: they read a weight without calling its module.
    """
    layers = layers_of(module)
    if not layers:
        return 0
    classes = {type(layer) for layer in layers}
    deepspeed.utils.set_z3_leaf_modules(module, [*classes, nn.MultiheadAttention])  # that also reads weights directly
    largest = 0
    for layer in layers:
        if any(value.requires_grad for value in layer.parameters()):
            layer.register_forward_pre_hook(_require_gradient)
        largest = max(largest, sum(getattr(value, "ds_numel", 0) for value in layer.parameters()))
    return largest


class ZeroModel:
    """A whole model under DeepSpeed, for sharded weights or full fine-tuning. Without `adamw` nothing trains."""

    def __init__(
        self,
        module: nn.Module,
        config: TrainingExecution,
        adamw: OptimizerConfig | None,
        dtype: torch.dtype,
        ranks: Ranks,
        n_persistent: int,
    ) -> None:
        """`n_persistent` parameters stay gathered for a whole step."""
        deepspeed = _deepspeed(ranks)
        self._ranks = ranks
        self._is_stage_3 = config.zero_stage == 3
        n_prefetched = _gather_layers_whole(deepspeed, module) if self._is_stage_3 else 0

        optimizer = None
        if adamw:
            trained = [value for value in module.parameters() if value.requires_grad]
            optimizer = torch.optim.AdamW(trained, lr=adamw.peak_lr, weight_decay=adamw.weight_decay, fused=True)
        settings = _settings(config, dtype, ranks, n_persistent, n_prefetched)
        settings["gradient_clipping"] = adamw.max_grad_norm if adamw else 0
        # memory_efficient_linear replaces `linear` process-wide, with one that saves even a frozen weight's input.
        # Only sharded weights need it, and their load has installed it already.
        settings["zero_optimization"]["memory_efficient_linear"] = False
        self._engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=settings)
        self._utilities = deepspeed.utils
        self._gathered = deepspeed.zero.GatheredParameters

    def forward(self, *arguments: Any, is_last: bool) -> Tensor:
        """`is_last` marks the last micro-batch of a step."""
        self._engine.set_gradient_accumulation_boundary(is_last)
        return self._engine(*arguments)

    def backward(self, loss: Tensor, scale: float = 1.0) -> None:
        """Adds the gradient of this rank's share of the loss, times the loss `scale`, which `step` divides out."""
        self._engine.optimizer.loss_scale = scale
        self._engine.backward(loss * self._ranks.count)  # DeepSpeed averages over ranks, and shares must add up

    def step(self, lr: float) -> float | None:
        """Clips and applies the gradient. Returns its norm, or None if it was not finite and nothing was applied."""
        for group in self._engine.optimizer.param_groups:
            group["lr"] = lr
        self._engine.step()
        if not self._engine.was_step_applied():
            return None
        return float(self._engine.get_global_grad_norm())

    def discard_gradient(self) -> None:
        """Forgets a step that failed anywhere in a forward or backward pass, on the only rank.

        DeepSpeed has no call for this, but clears all its buffers when it skips a step. So it is made to skip one.
        """
        zero = self._engine.optimizer
        self._engine.set_gradient_accumulation_boundary(True)
        zero.set_gradient_accumulation_boundary(True)
        if not self._is_stage_3:
            zero.setup_buckets()
        zero.overlapping_partition_gradients_reduce_epilogue()  # what the end of a backward pass does
        zero.exit_backward()
        with Patches() as patches:
            patches.set(sys.modules[type(zero).__module__], "is_invalid_grad_norm", lambda norm: True)
            self._engine.step()

    def whole(self, parameters: list[nn.Parameter], moment: str | None = None) -> Iterator[Tensor]:
        """Yields each parameter, or one of its `MOMENTS`, gathered from all ranks and in float32."""
        if self._is_stage_3 and not all(parameter.requires_grad for parameter in parameters):
            self._engine.optimizer.parameter_offload.partition_all_parameters()  # a prefetched one may be in flight
        return (self._whole(parameter, moment) for parameter in parameters)

    def _whole(self, parameter: nn.Parameter, moment: str | None) -> Tensor:
        if moment:
            return self._utilities.safe_get_full_optimizer_state(parameter, moment)
        if parameter.requires_grad:
            return self._utilities.safe_get_full_fp32_param(parameter)
        with self._gathered([parameter]):
            return parameter.to(torch.float32, copy=True)

    def restore(self, states: Mapping[nn.Parameter, Mapping[str | None, Tensor]], step: int) -> None:
        """Sets each parameter's value (under the key None) and moments from whole tensors, on any number of ranks."""
        zero = self._engine.optimizer
        utilities = self._utilities
        groups = zero.fp32_partitioned_groups_flat if self._is_stage_3 else zero.single_partition_of_fp32_groups
        for flat in groups:  # AdamW makes its state only in its first step
            zeros = {moment: torch.zeros_like(flat) for moment in MOMENTS}
            zero.optimizer.state[flat] = zeros | {"step": flat.new_tensor(step)}
        if not self._is_stage_3:
            zero._lazy_init_hp_params_optimizer_state()
            for parameter, state in states.items():
                parameter.data.copy_(state[None])
                for moment, value in state.items():
                    parameter.set_full_hp_param(value, moment)  # type: ignore[attr-defined]
            return
        zero.parameter_offload.partition_all_parameters()
        for parameter, state in states.items():
            shards = {moment: self._own_shard(value) for moment, value in state.items()}
            parameter.ds_tensor.data.copy_(shards[None])  # type: ignore[attr-defined]
            utilities.safe_set_local_fp32_param(parameter, shards[None])
            for moment in MOMENTS:
                utilities.safe_set_local_optimizer_state(parameter, shards[moment], moment)

    def close(self) -> None:
        """Removes DeepSpeed's hooks, which would keep the model in memory for the rest of the process."""
        self._engine.destroy()

    def _own_shard(self, whole: Tensor) -> Tensor:
        """Returns this rank's shard, with the padding that DeepSpeed's setters of whole tensors leave out."""
        padded = nn.functional.pad(whole.flatten(), (0, -whole.numel() % self._ranks.count))
        return padded.view(self._ranks.count, -1)[self._ranks.rank]


class _Flat(nn.Module):
    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.values = nn.Parameter(values.clone())

    def forward(self, gradient: Tensor) -> Tensor:
        """Returns a loss whose gradient is the one given."""
        return self.values @ gradient


class FlatAdapter:
    """Trains an adapter on a frozen model that every rank holds whole. Has the methods of `ZeroModel`.

    DeepSpeed is given the adapter alone, as one flat parameter, and sees one backward pass a step. So the micro-batches
    run without its hooks, its waits for the device, or any communication, and the frozen weights are never gathered.
    """

    def __init__(self, model: ScoringModel, config: TrainingExecution, adamw: OptimizerConfig, ranks: Ranks) -> None:
        """The model's trained parameters and their gradients become views of two flat tensors."""
        self._model = model
        self._scale = 1.0
        self._is_last = True
        self._trained = [value for value in model.parameters() if value.requires_grad]
        self._values = torch.cat([value.detach().flatten() for value in self._trained])
        self._gradient = torch.zeros_like(self._values)
        values = self._parts(self._values)
        gradients = self._parts(self._gradient)
        for parameter in self._trained:
            parameter.data = values[parameter]
            parameter.grad = gradients[parameter]
        self._flat = _Flat(self._values)
        self._zero = ZeroModel(self._flat, config, adamw, torch.float32, ranks, n_persistent=EVERYTHING)

    def _parts(self, flat: Tensor) -> dict[nn.Parameter, Tensor]:
        """Returns each trained parameter's view of a flat tensor."""
        parts = flat.split([value.numel() for value in self._trained])
        return {value: part.view_as(value) for value, part in zip(self._trained, parts, strict=True)}

    def forward(self, batch: Any, is_last: bool) -> Tensor:
        self._is_last = is_last
        if not is_last:  # more micro-batches will use the same matrices
            self._model.lora_matrices.start_accumulating()
        return self._model(batch)

    def backward(self, loss: Tensor, scale: float = 1.0) -> None:
        self._scale = scale
        (loss * scale).backward()
        if self._is_last:
            self._model.lora_matrices.backward_into_adapter()

    def step(self, lr: float) -> float | None:
        """Hands the gradient to DeepSpeed, which sums it over the ranks and steps. Then takes the new values back."""
        self._gradient.div_(self._scale)
        surrogate_loss = self._zero.forward(self._gradient, is_last=True)  # `values @ gradient`, not the model
        self._zero.backward(surrogate_loss)
        norm = self._zero.step(lr)
        self._gradient.zero_()
        if norm is not None:  # after a step that it has skipped, DeepSpeed leaves the parameter sharded
            self._values.copy_(self._flat.values.detach())
        return norm

    def discard_gradient(self) -> None:
        self._model.lora_matrices.backward_into_adapter()  # empties the joined matrices' gradients
        self._gradient.zero_()

    def whole(self, parameters: list[nn.Parameter], moment: str | None = None) -> Iterator[Tensor]:
        [flat] = self._zero.whole([self._flat.values], moment)
        return map(self._parts(flat).__getitem__, parameters)

    def restore(self, states: Mapping[nn.Parameter, Mapping[str | None, Tensor]], step: int) -> None:
        flat = {}
        for key in (None, *MOMENTS):
            flat[key] = torch.cat([states[value][key].flatten() for value in self._trained])
        self._zero.restore({self._flat.values: flat}, step)
        self._values.copy_(flat[None])

    def close(self) -> None:
        self._zero.close()
