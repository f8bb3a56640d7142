"""Chooses the fastest way to train that fits in memory. What the user has set stays as it is.

Memory is won first with smaller micro-batches, down to one example, which costs little; then by gradient checkpointing,
which adds up to half to the products; and last by sharding the weights, whose cost depends on the network.
"""

import itertools
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from raft_fast.config import InferenceConfig, Precision, TrainConfig, TrainingExecution
from raft_fast.engine.memory.footprint import Footprint, Lengths
from raft_fast.engine.ranks import Ranks, ranks_on_this_node
from raft_fast.errors import UserError
from raft_fast.families.base import Family
from raft_fast.model.generate import is_out_of_memory

MOST_TOKENS = {"cuda": 8192, "cpu": 2048}  # in a micro-batch, for a model as wide as the 7B
_7B_WIDTH = 3584
_MOST_GROWTH = 16  # of that cap, for a narrower model
_FILL = 0.85  # of the free memory, for micro-batches. The rest allows for fragmentation by their changing lengths
_ADVISED_TOKENS = 2048  # the largest --micro-batch-tokens that an error suggests
# A factor on the activations, for fragmentation; and a GPU's bytes for the loss's tiles, cuBLAS, DeepSpeed and NCCL.
_MARGIN_ALONE = 1.05, 0.4e9
_MARGIN_WITH_OTHERS = 1.2, 1.5e9  # wider, since several ranks cannot retry a step


@dataclass(frozen=True)
class Hardware:
    kind: str  # "cuda" or "cpu"
    count: int
    memory: float  # bytes, of each
    auto_dtype: torch.dtype  # what `--precision auto` means there

    def dtype(self, precision: Precision) -> torch.dtype:
        return self.auto_dtype if precision == "auto" else getattr(torch, precision)


def most_tokens_at_once(family: Family, device_type: str, is_training: bool = True) -> int:
    """Returns the cap on a micro-batch's tokens. On a GPU it is higher for a narrower model.

    Python takes as long to launch a narrow layer as a wide one, so the cap keeps the layer's arithmetic the same.
    Scoring has no memory plan, so there it keeps the activations' size the same.
    """
    if device_type != "cuda":
        return MOST_TOKENS[device_type]
    narrowness = _7B_WIDTH / family.size("hidden_size", _7B_WIDTH)
    growth = narrowness**2 if is_training else narrowness
    return MOST_TOKENS["cuda"] * min(max(1, int(growth)), _MOST_GROWTH)


def host_bytes() -> int:
    """Returns this rank's share of the host's total memory. Free memory would give a resumed run another plan."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # a container's
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits) // ranks_on_this_node()


def device_bytes(device: torch.device) -> int:
    """Returns a GPU's free memory, with what torch has only cached; or on a CPU half of `host_bytes`."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(device)
        return free
    return host_bytes() // 2


@dataclass(frozen=True)
class MemoryPlan:
    micro_batch_tokens: int
    is_sharded: bool = False  # ZeRO-3 holds the model's weights
    ranks_in_lockstep: bool = False  # they communicate within a micro-batch, so must call each module equally often
    kept_parameters: int = 0  # of a sharded model, stay gathered for a whole step
    checkpointed_layers: int = 0
    layers: int = 0
    is_quantized: bool = False
    keeps_transposes: bool = False  # FP8 weights keep the transpose that the backward pass needs
    advice: str = ""  # the flags to try if memory runs out


def _sharding_options(config: TrainingExecution, footprint: Footprint, n_ranks: int) -> list[bool]:
    """Returns the values that `is_sharded` may have, the faster first."""
    shards = None
    if config.offload == "all":
        shards = "--offload all"
    elif config.shard_weights == "always":
        shards = "--shard-weights always"
    keeps_whole = None
    if config.zero_stage == 2:
        keeps_whole = "--zero-stage 2"
    elif config.shard_weights == "never":
        keeps_whole = "--shard-weights never"
    elif footprint.is_quantized:
        keeps_whole = "quantisation"

    if shards and keeps_whole:
        raise UserError(f"{shards} shards the weights, and {keeps_whole} keeps them whole")
    if shards or (footprint.is_full_fine_tuning and config.zero_stage == 3):
        return [True]
    if keeps_whole or n_ranks == 1:
        return [False]
    return [False, True]


def _kept_parameters(config: TrainingExecution, footprint: Footprint, spare_bytes: float) -> int:
    """Returns how many of a sharded model's parameters stay gathered for a whole step."""
    if config.shard_weights == "never":
        return footprint.parameters
    if config.shard_weights == "always" or config.offload == "all":
        return 0
    return max(0, min(footprint.parameters, int(spare_bytes / footprint.element_bytes)))


def _largest_micro_batch(budget: int, n_examples: int, lengths: Lengths) -> int:
    """Returns the most tokens in a micro-batch, when a rank's examples are cut evenly into parts within `budget`."""
    most_examples = max(1, budget // lengths.shortest)
    fewest_parts = math.ceil(n_examples / most_examples)
    at_once = math.ceil(n_examples / fewest_parts)
    return max(lengths.longest, min(budget, at_once * lengths.longest))


def choose_plan(
    config: TrainConfig, footprint: Footprint, hardware: Hardware, most_tokens: int
) -> tuple[MemoryPlan, float]:
    """Returns the plan, and its bytes on each rank: more than the hardware has, if nothing fits."""
    n_ranks = hardware.count
    factor, buffer_bytes = _MARGIN_ALONE if n_ranks == 1 else _MARGIN_WITH_OTHERS
    usable = hardware.memory - buffer_bytes if hardware.kind == "cuda" else hardware.memory
    n_examples = math.ceil(config.batch_size / n_ranks)
    fewest_tokens = _largest_micro_batch(config.micro_batch_tokens or 1, n_examples, footprint.lengths)
    layer_counts = list(range(footprint.layers + 1))
    if config.checkpointed_layers is not None:
        layer_counts = [min(config.checkpointed_layers, footprint.layers)]

    # Take the first option that has room for the fewest tokens, or else the last.
    for is_sharded, checkpointed in itertools.product(_sharding_options(config, footprint, n_ranks), layer_counts):
        room = usable - footprint.fixed_bytes(config, is_sharded, n_ranks)
        token_bytes = factor * footprint.token_bytes(checkpointed)
        if fewest_tokens * token_bytes <= room:
            break

    keeps_transposes = 0 < footprint.transpose_bytes <= room - fewest_tokens * token_bytes
    if keeps_transposes:
        room -= footprint.transpose_bytes
    tokens = config.micro_batch_tokens or max(1, min(most_tokens, int(_FILL * room / token_bytes)))
    spare = room - _largest_micro_batch(tokens, n_examples, footprint.lengths) * token_bytes
    kept = _kept_parameters(config, footprint, spare) if is_sharded else 0
    spare -= kept * footprint.element_bytes
    plan = MemoryPlan(
        micro_batch_tokens=tokens,
        is_sharded=is_sharded,
        ranks_in_lockstep=is_sharded or footprint.is_full_fine_tuning,
        kept_parameters=kept,
        checkpointed_layers=checkpointed,
        layers=footprint.layers,
        is_quantized=footprint.is_quantized,
        keeps_transposes=keeps_transposes,
    )
    return plan, hardware.memory - spare


def smaller_plan(
    plan: MemoryPlan, config: TrainingExecution, n_tokens: int, n_examples: int
) -> tuple[MemoryPlan, str] | None:
    """Returns the next plan to try and what it changes, or None if there is none.

    `n_tokens` and `n_examples` are those of the largest micro-batch in a step that ran out of memory.
    """
    if n_examples > 1 and not config.micro_batch_tokens:
        tokens = max(1, min(n_tokens, plan.micro_batch_tokens) // 2)
        return replace(plan, micro_batch_tokens=tokens), f"up to {tokens} tokens at once"
    if plan.keeps_transposes:
        return replace(plan, keeps_transposes=False), "the FP8 weights' transposes made for each use"
    if plan.checkpointed_layers < plan.layers and config.checkpointed_layers is None:
        layers = min(plan.checkpointed_layers + math.ceil(plan.layers / 4), plan.layers)
        return replace(plan, checkpointed_layers=layers), f"{layers} of {plan.layers} layers checkpointed"
    return None


def describe(plan: MemoryPlan, config: TrainingExecution, footprint: Footprint) -> str:
    """Returns the plan as one line for the log."""
    weights = "whole on each rank"
    if plan.is_sharded:
        weights = f"sharded, {plan.kept_parameters / footprint.parameters:.0%} of them gathered only once a step"
    elif footprint.transpose_bytes:
        transposes = "kept" if plan.keeps_transposes else "made for each use"
        weights = f"in FP8 and whole on each rank, with their transposes {transposes}"
    elif plan.is_quantized:
        weights = "quantised and whole on each rank"
    at_once = f"up to {plan.micro_batch_tokens} tokens" if plan.micro_batch_tokens > 1 else "one example"
    return (
        f"ZeRO-{config.zero_stage}; weights {weights}; {plan.checkpointed_layers} of {plan.layers} layers "
        f"checkpointed; offload {config.offload}; {at_once} at once"
    )


def ways_to_save_memory(
    plan: MemoryPlan, config: TrainConfig | InferenceConfig, device_type: str, n_ranks: int
) -> dict[str, dict[str, Any]]:
    """Returns {flags: the settings that they change} for each way to use less memory, the cheapest first."""
    ways: dict[str, dict[str, Any]] = {}
    on_gpu = device_type == "cuda"
    can_shard = n_ranks > 1 and not plan.is_quantized and (plan.kept_parameters > 0 or not plan.is_sharded)
    can_use_nf4 = config.quantize == "fp8" or not plan.is_quantized

    tokens = min(plan.micro_batch_tokens // 2, _ADVISED_TOKENS)
    if tokens:
        ways[f"--micro-batch-tokens {tokens}"] = {"micro_batch_tokens": tokens}
    if plan.checkpointed_layers < plan.layers:
        ways[f"--checkpointed-layers {plan.layers}"] = {"checkpointed_layers": plan.layers}
    if on_gpu and config.precision == "float32":
        ways["--precision auto"] = {"precision": "auto"}
    if on_gpu and config.attention == "sdpa":
        ways["--attention auto"] = {"attention": "auto"}
    if isinstance(config, InferenceConfig):
        if can_shard:
            ways["--shard"] = {"shard": True}
        if can_use_nf4 and not config.shard:
            ways["--quantize nf4"] = {"quantize": "nf4"}
        return ways

    if can_shard:
        stage = "--zero-stage 3 " if config.zero_stage == 2 else ""
        ways[f"{stage}--shard-weights always"] = {"zero_stage": 3, "shard_weights": "always"}
    must_shard = config.shard_weights == "always" or config.offload == "all"
    if can_use_nf4 and not (must_shard or config.full_fine_tuning):
        ways["--quantize nf4"] = {"quantize": "nf4"}
    if on_gpu and config.full_fine_tuning and config.offload == "none":  # a CPU has no other memory to offload to
        ways["--offload optimizer"] = {"offload": "optimizer"}
    if on_gpu and config.offload != "all" and not plan.is_quantized:
        ways["--offload all"] = {"offload": "all"}
    if config.full_fine_tuning:
        ways["--no-full-fine-tuning"] = {"full_fine_tuning": False}
    return ways


def with_advice(plan: MemoryPlan, config: TrainConfig | InferenceConfig, ranks: Ranks) -> MemoryPlan:
    """Returns the plan with its `advice` filled in."""
    ways = ways_to_save_memory(plan, config, ranks.device.type, ranks.count)
    return replace(plan, advice="; ".join([*ways, "a lower --max-image-tokens, or shorter rows"]))


def out_of_memory(advice: str) -> UserError:
    return UserError(f"out of memory. Try, in this order: {advice}")


@contextmanager
def explaining_out_of_memory(advice: str) -> Iterator[None]:
    """Turns running out of memory into a UserError that gives the advice."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise out_of_memory(advice) from None
