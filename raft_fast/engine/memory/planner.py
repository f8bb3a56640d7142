"""Measures the model and the data, without weights, and makes a run's memory plan from them."""

import heapq
import itertools
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from raft_fast.batch.example import Example
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.batch.tree import packed_length
from raft_fast.config import InferenceConfig, Sharing, TrainConfig
from raft_fast.engine.memory import plan as memory_plan
from raft_fast.engine.memory.footprint import Footprint
from raft_fast.engine.memory.plan import MemoryPlan, choose_plan, device_bytes
from raft_fast.engine.ranks import Ranks, launched_ranks, own_device
from raft_fast.errors import UserError
from raft_fast.families.base import Family, VisionFamily
from raft_fast.model import load
from raft_fast.model.quantization import is_quantized

logger = logging.getLogger(__name__)

_LONGEST_CANDIDATES = 16
_CHARACTERS_A_TOKEN = 4
_MORE_CARDS = 2, 4, 8, 16, 32, 64
_MOST_FLAGS = 3  # in one way to fit


def _longest(
    examples: Sequence[Example], encoder: SequenceEncoder, negatives: int, sharing: Sharing
) -> tuple[int, int]:
    """Returns the tokens of the longest example, packed, and of the longest sequence.

    Only the examples with the most text and image are tokenised.
    """
    family = encoder.family

    def traces(example: Example) -> list[str]:
        return heapq.nlargest(1, example.positives, len) + heapq.nlargest(negatives, example.negatives, len)

    def rough_length(example: Example) -> float:
        texts = [example.system or "", example.question_with_choices, example.answer, *traces(example)]
        texts += [turn.text for turn in example.history]
        images = sum(map(family.image_length, example.images)) if isinstance(family, VisionFamily) else 0
        return images + sum(map(len, texts)) / _CHARACTERS_A_TOKEN

    candidates = heapq.nlargest(_LONGEST_CANDIDATES, examples, rough_length)
    groups = [encoder.answer_and_traces(example, example.answer, *traces(example)) for example in candidates]
    longest_sequence = max(len(sequence.tokens) for group in groups for sequence in group)
    return max(packed_length(group, sharing) for group in groups), longest_sequence


@dataclass(frozen=True)
class Hardware:
    kind: str  # "cuda" or "cpu"
    count: int
    memory: float  # bytes, of each
    auto_dtype: torch.dtype  # bfloat16 on just those cards that have FlashAttention too


@dataclass(frozen=True)
class Estimate:
    memory_plan: MemoryPlan
    summary: str
    expected_gb: float  # on each rank
    available_gb: float
    ways_to_fit: tuple[str, ...] = ()  # if it does not: each a few flags, with which it does

    @property
    def fits(self) -> bool:
        return self.expected_gb <= self.available_gb


class Planner:
    """Estimates one model's memory on one set of rows, under any settings and on any hardware."""

    def __init__(self, config: TrainConfig, encoder: SequenceEncoder, rows: Sequence[Example]) -> None:
        self._family = family = encoder.family
        self._model = load.random_model(family, family.config, torch.float32, torch.device("meta"))
        self.longest, self._longest_sequence = _longest(rows, encoder, config.negatives, config.sharing)

    def _footprint(self, config: TrainConfig, hardware: Hardware) -> Footprint:
        dtype = hardware.auto_dtype if config.precision == "auto" else getattr(torch, config.precision)
        has_flash = hardware.auto_dtype == torch.bfloat16 and dtype != torch.float32 and config.attention != "sdpa"
        has_flash &= config.attention != "auto" or not self._family.softcaps()[0]  # that takes a flash-attn package
        return Footprint(self._model, self._family, config, dtype, self._longest_sequence, has_flash)

    def estimate(self, config: TrainConfig, hardware: Hardware) -> Estimate:
        footprint, most_tokens = self._footprint(config, hardware), memory_plan.MOST_TOKENS[hardware.kind]
        sizes = hardware.memory, hardware.count, config.batch_size, self.longest, most_tokens
        plan, expected = choose_plan(config, footprint, *sizes)
        return Estimate(plan, memory_plan.describe(plan, config, footprint), expected / 1e9, hardware.memory / 1e9)

    def _changes(self, config: TrainConfig, hardware: Hardware) -> dict[str, dict[str, Any]]:
        """Returns {flags: their settings} for what could save memory, the cheapest first."""
        layers, tokens = self.estimate(config, hardware).memory_plan.layers, min(self.longest, 2048)
        changes: dict[str, dict[str, Any]] = {}
        if (config.micro_batch_tokens or 0) > tokens:
            changes[f"--micro-batch-tokens {tokens}"] = {"micro_batch_tokens": tokens}
        if config.checkpointed_layers is not None:
            changes[f"--checkpointed-layers {layers}"] = {"checkpointed_layers": layers}
        if config.precision == "float32" and hardware.kind == "cuda":
            changes["--precision auto"] = {"precision": "auto"}
        if config.attention == "sdpa":
            changes["--attention auto"] = {"attention": "auto"}
        if is_quantized(config.quantize, self._family):
            return changes
        changes["--zero-stage 3 --shard-weights auto"] = {"zero_stage": 3, "shard_weights": "auto"}
        if not (config.full_fine_tuning or config.compile):
            changes["--quantize nf4"] = {"quantize": "nf4"}
        if hardware.kind == "cuda":  # a CPU has no other memory
            changes |= {f"--offload {what}": {"offload": what} for what in ("optimizer", "all")}
        return changes | {"--no-full-fine-tuning": {"full_fine_tuning": False}}

    def _fits(self, config: TrainConfig, hardware: Hardware) -> bool:
        try:
            return self.estimate(config, hardware).fits
        except UserError:  # settings that exclude each other
            return False

    def ways_to_fit(self, config: TrainConfig, hardware: Hardware) -> list[str]:
        """Returns the smallest sets of flags with which the plan fits, and the fewest more cards that would do."""
        changes, ways = self._changes(config, hardware), list[str]()
        for size in range(1, _MOST_FLAGS + 1):
            for flags in itertools.combinations(changes, size) if not ways else ():
                settings = {name: value for flag in flags for name, value in changes[flag].items()}
                ways += [" ".join(flags)] if self._fits(config.model_copy(update=settings), hardware) else []
        counts = [count for count in _MORE_CARDS if count > hardware.count and hardware.kind == "cuda"]
        enough = next((count for count in counts if self._fits(config, replace(hardware, count=count))), None)
        return ways + ([f"{enough} GPUs"] if enough else [])

    def report(self, config: TrainConfig, hardware: Hardware) -> Estimate:
        """Returns the estimate, and logs it."""
        found = self.estimate(config, hardware)
        logger.info("plan: %s; about %.3g of %.3g GB a rank", found.summary, found.expected_gb, found.available_gb)
        if found.fits:
            return found
        ways = self.ways_to_fit(config, hardware)
        larger = f"{math.ceil(found.expected_gb)} GB a rank (--memory-gb)"
        logger.warning(
            "warning: that may not fit. It would with one of: %s. A lower --max-image-tokens or shorter rows help "
            "too: the longest example has %d tokens",
            *("; ".join([*ways, larger]), self.longest),
        )
        return replace(found, ways_to_fit=tuple(ways))


def least(value: float, ranks: Ranks) -> int:
    """All ranks must come to the same plan."""
    return -int(ranks.max([-int(value)]))


def plan_training(
    config: TrainConfig, encoder: SequenceEncoder, rows: Sequence[Example], dtype: torch.dtype, ranks: Ranks
) -> MemoryPlan:
    planner, device = Planner(config, encoder, rows), ranks.device
    memory = least(config.memory_gb * 1e9 if config.memory_gb else device_bytes(device), ranks)
    hardware = Hardware(device.type, ranks.count, memory, load.resolve_precision("auto", device))
    plan = planner.report(config.model_copy(update={"precision": _name(dtype)}), hardware).memory_plan
    return replace(plan, advice=memory_plan.ways_to_save_memory(plan, config, config.full_fine_tuning, ranks.count))


def plan_inference(config: InferenceConfig, family: Family, ranks: Ranks) -> MemoryPlan:
    most_tokens = config.micro_batch_tokens or memory_plan.most_tokens_at_once(family, ranks.device.type)
    plan = MemoryPlan(most_tokens, is_sharded=config.shard, ranks_in_lockstep=config.shard)
    return replace(plan, advice=memory_plan.ways_to_save_memory(plan, None, False, ranks.count))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dry_run(config: TrainConfig, encoder: SequenceEncoder, rows: Sequence[Example]) -> Estimate:
    """Logs and returns the plan for cards of `memory_gb` if that is set, or else for this machine's device."""
    count, device = config.gpus or launched_ranks(), own_device()
    if config.memory_gb:
        auto_dtype = torch.float16 if config.precision == "float16" else torch.bfloat16
        hardware = Hardware("cuda", count, config.memory_gb * 1e9, auto_dtype)
    elif config.gpus and device.type != "cuda":
        raise UserError("there is no GPU here; give the size of each of the --gpus as --memory-gb")
    else:
        hardware = Hardware(device.type, count, device_bytes(device), load.resolve_precision("auto", device))
    precision = _name(hardware.auto_dtype) if config.precision == "auto" else config.precision
    planner = Planner(config, encoder, rows)
    logger.info("dry run: %s in %s, on %d %s rank(s)", encoder.family.name, precision, count, hardware.kind)
    found = planner.report(config, hardware)
    if found.fits:
        logger.info("that should fit; the longest example has %d tokens", planner.longest)
    return found
