"""Measures the model and the data, without weights, and makes a run's memory plan from them."""

import heapq
import itertools
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from raft_fast.batch.example import Example
from raft_fast.batch.tokenize import SequenceEncoder, TokenSequence
from raft_fast.batch.tree import pack, packed_length
from raft_fast.config import InferenceConfig, TrainConfig
from raft_fast.engine.memory.footprint import Footprint, Lengths
from raft_fast.engine.memory.plan import (
    Hardware,
    MemoryPlan,
    choose_plan,
    describe,
    device_bytes,
    most_tokens_at_once,
    ways_to_save_memory,
    with_advice,
)
from raft_fast.engine.ranks import Ranks, launched_ranks, own_device
from raft_fast.errors import UserError
from raft_fast.families.base import Family, VisionFamily
from raft_fast.model import load
from raft_fast.model.fast_path import Kernels
from raft_fast.model.quantization import check_fp8_runs, is_quantized

logger = logging.getLogger(__name__)

_LONGEST_CANDIDATES = 16
_CHARACTERS_A_TOKEN = 4
_GPU_COUNTS = 2, 4, 8, 16, 32, 64
_MOST_FLAGS = 3  # in one way to fit


def _longest_traces(example: Example, n_negatives: int) -> list[str]:
    return heapq.nlargest(1, example.positives, len) + heapq.nlargest(n_negatives, example.negatives, len)


def _rough_length(example: Example, family: Family, n_negatives: int) -> float:
    """Returns about how many tokens the example has, without tokenising it."""
    texts = [example.system or "", example.question_with_choices, example.answer]
    texts += _longest_traces(example, n_negatives)
    texts += [turn.text for turn in example.history]
    length = sum(map(len, texts)) / _CHARACTERS_A_TOKEN
    if isinstance(family, VisionFamily):
        length += sum(map(family.image_length, example.images))
    return length


def _measure(examples: Sequence[Example], encoder: SequenceEncoder, config: TrainConfig) -> Lengths:
    """Tokenises only the examples with the most text and image, and the one with the least."""

    def sequences_of(example: Example) -> list[TokenSequence]:
        return encoder.answer_and_traces(example, example.answer, *_longest_traces(example, config.negatives))

    tokens_of = partial(packed_length, sharing=config.sharing)
    ordered = sorted(examples, key=partial(_rough_length, family=encoder.family, n_negatives=config.negatives))
    groups = [sequences_of(example) for example in ordered[-_LONGEST_CANDIDATES:]]
    packed = pack(max(groups, key=tokens_of), config.sharing)
    longest = len(packed.tokens)
    shortest = tokens_of(groups[-1] + sequences_of(ordered[0])) - tokens_of(groups[-1])

    longest_sequence = 0
    image_tokens = 0
    for sequence in itertools.chain(*groups):
        longest_sequence = max(longest_sequence, len(sequence.tokens))
        image_tokens = max(image_tokens, sum(map(len, sequence.image_slots)))
    return Lengths(longest, max(1, shortest), longest_sequence, len(packed.key_rows) / longest, image_tokens / longest)


def _likely_kernels(config: TrainConfig, family: Family, hardware: Hardware) -> Kernels:
    """Returns what would run on that hardware. Where that depends on what is installed, takes what needs more."""
    is_recent_gpu = hardware.kind == "cuda" and hardware.auto_dtype == torch.bfloat16
    attention: str = config.attention
    if attention == "auto":
        softcap, _ = family.softcaps()  # which only the flash-attn packages have
        attention = "torch_varlen" if is_recent_gpu and config.precision != "float32" and not softcap else "sdpa"
    layers: str = config.layer_kernels
    if layers == "auto":
        layers = "triton" if is_recent_gpu and not config.compile else "torch"
    return Kernels(attention=attention, layers=layers)


@dataclass(frozen=True)
class Estimate:
    memory_plan: MemoryPlan
    summary: str
    expected_gb: float  # on each rank
    available_gb: float
    ways_to_fit: tuple[str, ...] = ()  # if it does not fit: each is a few flags with which it does

    @property
    def fits(self) -> bool:
        return self.expected_gb <= self.available_gb


class Planner:
    """Estimates one model's memory on one set of rows, under any settings and on any hardware."""

    def __init__(self, config: TrainConfig, encoder: SequenceEncoder, rows: Sequence[Example]) -> None:
        self._family = encoder.family
        self._model = load.random_model(self._family, self._family.config, torch.float32, torch.device("meta"))
        self.lengths = _measure(rows, encoder, config)

    def estimate(self, config: TrainConfig, hardware: Hardware, kernels: Kernels | None = None) -> Estimate:
        """`kernels` are those that will run, if they have been chosen."""
        kernels = kernels or _likely_kernels(config, self._family, hardware)
        dtype = hardware.dtype(config.precision)
        footprint = Footprint(self._model, self._family, config, dtype, kernels, self.lengths)
        plan, expected = choose_plan(config, footprint, hardware, most_tokens_at_once(self._family, hardware.kind))
        return Estimate(plan, describe(plan, config, footprint), expected / 1e9, hardware.memory / 1e9)

    def _fits(self, config: TrainConfig, hardware: Hardware) -> bool:
        try:
            return self.estimate(config, hardware).fits
        except UserError:  # settings that exclude each other
            return False

    def _flags_that_fit(self, plan: MemoryPlan, config: TrainConfig, hardware: Hardware) -> list[str]:
        """Returns the smallest sets of flags with which the run fits."""
        changes = ways_to_save_memory(plan, config, hardware.kind, hardware.count)
        found = []
        for size in range(1, _MOST_FLAGS + 1):
            for flags in itertools.combinations(changes, size):
                settings: dict[str, Any] = {}
                for flag in flags:
                    settings |= changes[flag]
                if self._fits(config.model_copy(update=settings), hardware):
                    found.append(" ".join(flags))
            if found:
                break
        return found

    def _gpus_that_fit(self, config: TrainConfig, hardware: Hardware) -> list[str]:
        """Returns the smallest larger number of such GPUs on which the run fits, if there is one."""
        for count in _GPU_COUNTS if hardware.kind == "cuda" else ():
            if count > hardware.count and self._fits(config, replace(hardware, count=count)):
                return [f"{count} GPUs"]
        return []

    def report(self, config: TrainConfig, hardware: Hardware, kernels: Kernels | None = None) -> Estimate:
        """Logs and returns the estimate. If it does not fit, it has the ways in which it would."""
        found = self.estimate(config, hardware, kernels)
        logger.info("plan: %s; about %.3g of %.3g GB a rank", found.summary, found.expected_gb, found.available_gb)
        if found.fits:
            return found
        ways = self._flags_that_fit(found.memory_plan, config, hardware) + self._gpus_that_fit(config, hardware)
        more_memory = f"{math.ceil(found.expected_gb)} GB a rank (--memory-gb)"
        logger.warning(
            "warning: that may not fit. It would with one of: %s. A lower --max-image-tokens or shorter rows help "
            "too: the longest example has %d tokens",
            "; ".join([*ways, more_memory]),
            self.lengths.longest,
        )
        return replace(found, ways_to_fit=tuple(ways))


def plan_training(
    config: TrainConfig, encoder: SequenceEncoder, rows: Sequence[Example], kernels: Kernels, ranks: Ranks, free: int
) -> MemoryPlan:
    """Logs and returns the plan for ranks that have `free` bytes before any weights are loaded. All get the same."""
    device = ranks.device
    own_memory = config.memory_gb * 1e9 if config.memory_gb else free
    hardware = Hardware(device.type, ranks.count, ranks.least(own_memory), load.resolve_precision("auto", device))
    plan = Planner(config, encoder, rows).report(config, hardware, kernels).memory_plan
    return with_advice(plan, config, ranks)


def plan_inference(config: InferenceConfig, family: Family, ranks: Ranks) -> MemoryPlan:
    """Returns the plan for scoring and generating, which follows from the settings alone."""
    tokens = config.micro_batch_tokens or most_tokens_at_once(family, ranks.device.type, is_training=False)
    plan = MemoryPlan(
        micro_batch_tokens=tokens,
        is_sharded=config.shard,
        ranks_in_lockstep=config.shard,
        is_quantized=is_quantized(config.quantize, family),
    )
    return with_advice(plan, config, ranks)


def _hardware_to_plan_for(config: TrainConfig) -> Hardware:
    """Returns GPUs of `memory_gb` if that is set, or else this machine's device."""
    count = config.gpus or launched_ranks()
    if config.memory_gb:
        auto_dtype = torch.float16 if config.precision == "float16" else torch.bfloat16
        return Hardware("cuda", count, config.memory_gb * 1e9, auto_dtype)
    device = own_device()
    if config.gpus and device.type != "cuda":
        raise UserError("there is no GPU here; give the size of each of the --gpus as --memory-gb")
    if config.quantize == "fp8":
        check_fp8_runs(load.resolve_precision(config.precision, device), device)
    return Hardware(device.type, count, device_bytes(device), load.resolve_precision("auto", device))


def dry_run(config: TrainConfig, encoder: SequenceEncoder, rows: Sequence[Example]) -> Estimate:
    """Logs and returns the plan, without loading weights."""
    hardware = _hardware_to_plan_for(config)
    precision = str(hardware.dtype(config.precision)).removeprefix("torch.")
    planner = Planner(config, encoder, rows)
    logger.info("dry run: %s in %s, on %d %s rank(s)", encoder.family.name, precision, hardware.count, hardware.kind)
    found = planner.report(config, hardware)
    if found.fits:
        logger.info("that should fit; the longest example has %d tokens", planner.lengths.longest)
    return found
