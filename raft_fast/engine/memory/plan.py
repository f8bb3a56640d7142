"""Chooses the fastest way to train that fits in memory. What the user has set stays as it is.

Memory is won first with smaller micro-batches, which cost little; then by recomputing layers, which costs at most one
more forward pass; and last by sharding the weights, whose cost depends on the network.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from raft_fast.config import TrainingExecution
from raft_fast.engine.memory.footprint import Footprint
from raft_fast.engine.ranks import ranks_on_this_node
from raft_fast.errors import UserError
from raft_fast.families.base import Family

MOST_TOKENS = {"cuda": 8192, "cpu": 2048}
_FEWEST_TOKENS = 2048  # below this a GPU would wait for the host, so layers are recomputed instead
_USABLE = 0.85  # the rest is for workspaces, the vision tower, the loss's tiles and fragmentation


def most_tokens_at_once(family: Family, device_type: str) -> int:
    return MOST_TOKENS[device_type]


def host_bytes() -> int:
    """Returns this rank's share of the total. What is free changes, and a resumed run should get the same plan."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # a container's
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits) // ranks_on_this_node()


def device_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host_bytes() // 2


@dataclass(frozen=True)
class MemoryPlan:
    micro_batch_tokens: int
    is_sharded: bool = False  # ZeRO-3 holds the model's weights
    ranks_in_lockstep: bool = False  # they communicate within a micro-batch, so must call each module equally often
    kept_parameters: int = 0  # of a sharded model, stay gathered for a whole step
    checkpointed_layers: int = 0
    layers: int = 0
    is_quantized: bool = False
    advice: str = ""  # the flags to try if memory runs out


def _sharding_options(config: TrainingExecution, footprint: Footprint, n_ranks: int) -> list[bool]:
    shards = {"--offload all": config.offload == "all", "--shard-weights always": config.shard_weights == "always"}
    keeps = {"--zero-stage 2": config.zero_stage == 2, "--shard-weights never": config.shard_weights == "never"}
    keeps["quantisation"] = footprint.is_quantized
    must, must_not = (next((flag for flag, is_set in flags.items() if is_set), None) for flags in (shards, keeps))
    if must and must_not:
        raise UserError(f"{must} shards the weights, and {must_not} keeps them whole")
    if must or (footprint.is_full_fine_tuning and config.zero_stage == 3):
        return [True]
    return [False] if must_not or n_ranks == 1 else [False, True]


def choose_plan(
    config: TrainingExecution,
    footprint: Footprint,
    memory: float,
    n_ranks: int,
    batch_size: int,
    longest: int,
    most_tokens: int,
) -> tuple[MemoryPlan, float]:
    """Returns the plan for examples of up to `longest` tokens, and its bytes: more than `memory` if nothing fits."""
    in_a_step = longest * math.ceil(batch_size / n_ranks)
    fewest = max(longest, min(config.micro_batch_tokens or _FEWEST_TOKENS, in_a_step))
    given = config.checkpointed_layers
    counts = range(footprint.layers + 1) if given is None else [min(given, footprint.layers)]

    def room(is_sharded: bool) -> float:
        return _USABLE * memory - footprint.fixed_bytes(config.offload, is_sharded, n_ranks)

    shardings = _sharding_options(config, footprint, n_ranks)
    options = [(is_sharded, count) for is_sharded in shardings for count in counts]
    fitting = (option for option in options if fewest * footprint.token_bytes(option[1]) <= room(option[0]))
    is_sharded, checkpointed = next(fitting, options[-1])

    token_bytes = footprint.token_bytes(checkpointed)
    budget = config.micro_batch_tokens or max(1, min(most_tokens, int(room(is_sharded) / token_bytes)))
    spare = room(is_sharded) - max(longest, min(budget, in_a_step)) * token_bytes
    kept = 0
    if is_sharded and config.shard_weights == "never":
        kept = footprint.parameters
    elif is_sharded and config.shard_weights == "auto" and config.offload != "all":
        kept = max(0, min(footprint.parameters, int(spare / footprint.element_bytes)))
    in_lockstep = is_sharded or footprint.is_full_fine_tuning
    plan = MemoryPlan(budget, is_sharded, in_lockstep, kept, checkpointed, footprint.layers, footprint.is_quantized)
    return plan, memory - (spare - kept * footprint.element_bytes) / _USABLE


def describe(plan: MemoryPlan, config: TrainingExecution, footprint: Footprint) -> str:
    weights = "quantised and whole on each rank" if plan.is_quantized else "whole on each rank"
    if plan.is_sharded:
        weights = f"sharded, {plan.kept_parameters / footprint.parameters:.0%} of them gathered only once a step"
    at_once = f"up to {plan.micro_batch_tokens} tokens" if plan.micro_batch_tokens > 1 else "one example"
    return (
        f"ZeRO-{config.zero_stage}; weights {weights}; {plan.checkpointed_layers} of {plan.layers} layers "
        f"recomputed; offload {config.offload}; {at_once} at once"
    )


def ways_to_save_memory(plan: MemoryPlan, training: TrainingExecution | None, trains_all: bool, n_ranks: int) -> str:
    """Returns the flags that would help, the cheapest first. Without `training`, those of an evaluation."""
    ways = {f"--micro-batch-tokens {plan.micro_batch_tokens // 2}": plan.micro_batch_tokens > 1}
    can_shard = n_ranks > 1 and not plan.is_quantized and (plan.kept_parameters > 0 or not plan.is_sharded)
    if not training:
        ways |= {"--shard": can_shard, "--quantize nf4, if it is not set": not plan.is_sharded}
    else:
        ways |= {
            f"--checkpointed-layers {plan.layers}": plan.checkpointed_layers < plan.layers,
            "--shard-weights always": can_shard and training.zero_stage == 3,
            "--zero-stage 3 --shard-weights always": can_shard and training.zero_stage == 2,
            "--offload optimizer": trains_all and training.offload == "none",
            "--quantize nf4": not (plan.is_quantized or plan.is_sharded or trains_all or training.compile),
            "--offload all": training.offload != "all" and not plan.is_quantized,
        }
    return "; ".join([*(way for way, helps in ways.items() if helps), "a lower --max-image-tokens, or shorter rows"])


@contextmanager
def explaining_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise UserError(f"out of memory. Try, in this order: {advice}") from None
