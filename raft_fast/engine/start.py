"""From settings to a checked engine: plan the memory, choose the kernels, load the weights."""

import gc
import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from raft_fast.batch.example import Example
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.config import Execution, InferenceConfig, TrainConfig, TrainingExecution
from raft_fast.engine.engine import Engine
from raft_fast.engine.memory.plan import MemoryPlan, explaining_out_of_memory, host_bytes, most_tokens_at_once
from raft_fast.engine.memory.planner import least, plan_inference, plan_training
from raft_fast.engine.ranks import Ranks
from raft_fast.engine.resident import ResidentModel
from raft_fast.engine.selection import Candidates, choose_kernels, find_candidates
from raft_fast.engine.self_check import Trial, check_real_weights, warn_of_untrained_stop_token
from raft_fast.engine.shared_check import SharedCheck
from raft_fast.engine.zero import FlatAdapter, ZeroModel, sharded_loading
from raft_fast.errors import UserError
from raft_fast.families.base import Family
from raft_fast.model import load
from raft_fast.model.fast_path import Kernels, layers_of, recompute
from raft_fast.model.packed import PackedModel
from raft_fast.model.scoring import ScoringModel
from raft_fast.model.shared_rows import SharedRowsModel

logger = logging.getLogger(__name__)


def _model_class(family: Family) -> type[ScoringModel]:
    return SharedRowsModel if family.why_not_packed else PackedModel


def _kernels(
    config: TrainConfig | InferenceConfig,
    encoder: SequenceEncoder,
    rows: Sequence[Example],
    candidates: Candidates,
    timed_tokens: int,
    kept: Mapping[str, str],
    ranks: Ranks,
) -> Kernels:
    """Checks and times a packed model's kernels. An evaluation has no `timed_tokens`."""
    if reason := encoder.family.why_not_packed:
        logger.info("it is not packed, and shares rows in its own forward pass: %s", reason)
        return Kernels()
    has_choice, trial = any(len(names) > 1 for names in candidates.values()), None
    if config.startup_check and (timed_tokens or has_choice):
        trial = Trial(encoder, rows, config, ranks.device, timed_tokens if has_choice else 0)
    kernels = choose_kernels(candidates, trial, kept, ranks)
    del trial
    gc.collect()  # its modules and their patches refer to each other
    return kernels


def _checked(
    engine: Engine, config: Execution, encoder: SequenceEncoder, rows: Sequence[Example], candidates: Candidates
) -> Engine:
    """Checks the real weights. With shared rows that check chooses the fast paths, so it cannot be left out."""
    if not isinstance(model := engine.model, SharedRowsModel):
        if config.startup_check:
            check_real_weights(engine, encoder, rows)
        return engine
    check = SharedCheck(model, engine.forward, engine.ranks.gather, encoder, rows, engine.dtype, engine.ranks.device)
    sharing = check.switch_on(engine.sharing, candidates["loss"], engine.plan.is_sharded)
    if config.loss_backend != "auto" and not model.fuses_head:
        raise UserError(f"--loss-backend {config.loss_backend} cannot run this model's head; leave it out")
    return replace(engine, sharing=sharing)


class _Alone(Ranks):
    """A process that checks and chooses by itself, so that it needs no process group."""

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def max(self, values: torch.Tensor | Sequence[float]) -> torch.Tensor:
        return torch.as_tensor(values)


def start_on_loaded(adapted: Any, config: TrainConfig, encoder: SequenceEncoder, rows: Sequence[Example]) -> Engine:
    """Returns a checked engine on the caller's own model, without an optimizer. The model is left as it was given,
    and runs the fast path within `engine.model.patches.applied()`.
    """
    family, dtype, ranks = encoder.family, adapted.dtype, _Alone(0, 1, adapted.device)
    config = config.model_copy(update={"precision": str(dtype).removeprefix("torch.")})
    candidates, most_tokens = (
        find_candidates(config, family, dtype, ranks),
        most_tokens_at_once(family, ranks.device.type),
    )
    modes = {module: module.training for module in adapted.modules()}
    with torch.random.fork_rng([ranks.device] if ranks.device.type == "cuda" else []):
        kernels = _kernels(config, encoder, rows, candidates, most_tokens, {}, ranks)
        model = _model_class(family)(adapted, family, kernels).eval()
        try:
            engine = Engine(model, None, MemoryPlan(most_tokens), ranks, dtype, config.sharing)
            return _checked(engine, config, encoder, rows, candidates)
        finally:
            model.patches.__exit__()
            for module, mode in modes.items():
                module.training = mode


def start(
    config: TrainConfig | InferenceConfig,
    encoder: SequenceEncoder,
    rows: Sequence[Example],
    ranks: Ranks,
    kept: Mapping[str, str],
    resident: ResidentModel | None = None,
) -> Engine:
    """Returns an engine that trains, or one that only scores and generates. A resumed run has `kept` its kernels."""
    family, dtype = encoder.family, load.resolve_precision(config.precision, ranks.device)
    logger.info("model: %s in %s, on %d %s rank(s)", family.name, dtype, ranks.count, ranks.device.type)
    training = config if isinstance(config, TrainConfig) else None
    if isinstance(config, TrainConfig):
        plan = plan_training(config, encoder, rows, dtype, ranks)
    else:
        plan = plan_inference(config, family, ranks)
    trains_all, trains_vision = (training.full_fine_tuning, training.train_vision) if training else (False, False)
    execution, candidates = training or TrainingExecution(), find_candidates(config, family, dtype, ranks)

    with explaining_out_of_memory(plan.advice):
        timed_tokens = plan.micro_batch_tokens if training else 0
        kernels = _kernels(config, encoder, rows, candidates, timed_tokens, kept, ranks)  # before the weights load

        buffers = load.computed_buffers(family, dtype) if plan.is_sharded else {}
        with sharded_loading(execution, dtype, ranks) if plan.is_sharded else nullcontext():
            placement = {} if plan.is_sharded else {"device_map": {"": ranks.device}}
            stock = load.load_stock_model(family, dtype, config.quantize, plan.is_sharded, **placement)
        for name, value in buffers.items():
            stock.get_buffer(name).data = value.to(stock.get_buffer(name).device)
        adapted = load.adapt(stock, config.adapter, training, training.seed if training else 0)
        cache_bytes = host_bytes() / 4 if config.image_cache_mb is None else config.image_cache_mb * 2**20
        model = _model_class(family)(adapted, family, kernels, 0 if trains_vision else least(cache_bytes, ranks)).eval()
        tower_layers = load.vision_modules(stock) & set(layers_of(stock)) if trains_vision else ()
        recompute([*layers_of(stock.get_decoder())[: plan.checkpointed_layers], *tower_layers], model.patches)

        zero: ZeroModel | FlatAdapter | None = None
        if plan.ranks_in_lockstep:
            zero = ZeroModel(model, execution, training, dtype, ranks, plan.kept_parameters)
        elif training:
            zero = FlatAdapter(model, training, training, ranks)
        engine = _checked(Engine(model, zero, plan, ranks, dtype, config.sharing), config, encoder, rows, candidates)
        if training and not trains_all:
            warn_of_untrained_stop_token(engine, encoder.stop_token)
    return engine
