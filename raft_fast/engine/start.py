"""From settings to a checked engine: plan the memory, choose the kernels, load the weights."""

import gc
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from raft_fast.batch.example import Example
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.config import Execution, InferenceConfig, Settings, TrainConfig, TrainingExecution, TuningConfig
from raft_fast.engine.engine import Engine
from raft_fast.engine.memory.plan import MemoryPlan, explaining_out_of_memory, host_bytes, most_tokens_at_once
from raft_fast.engine.memory.planner import least, plan_inference, plan_training
from raft_fast.engine.ranks import Ranks
from raft_fast.engine.resident import ResidentModel, Weights, changes_stock_weights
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
from raft_fast.model.vision import ImageFeatures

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


def _plan(
    config: TrainConfig | InferenceConfig,
    encoder: SequenceEncoder,
    rows: Sequence[Example],
    dtype: torch.dtype,
    ranks: Ranks,
    free_bytes: int,
) -> MemoryPlan:
    """`free_bytes` counts the memory of weights that are already loaded as free, since the plan counts them too."""
    if not isinstance(config, TrainConfig):
        return plan_inference(config, encoder.family, ranks)
    if config.memory_gb is None:
        config = config.model_copy(update={"memory_gb": free_bytes / 1e9})
    return plan_training(config, encoder, rows, dtype, ranks)


def _load(weights: Weights, family: Family, plan: MemoryPlan, execution: TrainingExecution, ranks: Ranks) -> Any:
    """Returns the stock model, whole on this rank's device or sharded over the ranks."""
    if not plan.is_sharded:
        return load.load_stock_model(family, weights.dtype, weights.quantize, False, device_map={"": ranks.device})
    buffers = load.computed_buffers(family, weights.dtype)
    with sharded_loading(execution, weights.dtype, ranks):
        stock = load.load_stock_model(family, weights.dtype, weights.quantize, True)
    for name, value in buffers.items():
        buffer = stock.get_buffer(name)
        buffer.data = value.to(buffer.device)
    return stock


def _image_cache_bytes(config: Execution, ranks: Ranks) -> int:
    if config.image_cache_mb is None:
        return least(host_bytes() / 4, ranks)
    return least(config.image_cache_mb * 2**20, ranks)


def _has_vision_adapter(stock: Any) -> bool:
    return any(isinstance(module, BaseTunerLayer) for module in load.vision_modules(stock))


def _section(config: Settings, section: type[Settings]) -> str:
    """Returns the settings of that section, as a part of a key."""
    return config.model_dump_json(include=set(section.model_fields))


def start(
    config: TrainConfig | InferenceConfig,
    encoder: SequenceEncoder,
    rows: Sequence[Example],
    ranks: Ranks,
    kept: Mapping[str, str],
    resident: ResidentModel | None = None,
) -> Engine:
    """Returns an engine that trains, or one that only scores and generates. Close it when its work is done.

    `kept` holds the kernels that a resumed run began with. With a `resident` model, what an earlier engine loaded,
    chose, checked or encoded is used again.
    """
    family = encoder.family
    dtype = load.resolve_precision(config.precision, ranks.device)
    logger.info("model: %s in %s, on %d %s rank(s)", family.name, dtype, ranks.count, ranks.device.type)
    training = config if isinstance(config, TrainConfig) else None
    execution = training or TrainingExecution()
    trains_vision = training is not None and training.train_vision

    stays_loaded = resident is not None
    resident = resident or ResidentModel()
    weights = Weights(family.name, family.model_class, family.trust_remote_code, dtype, config.quantize)
    resident.switch_to(weights, ranks.device)
    plan = _plan(config, encoder, rows, dtype, ranks, resident.free_bytes)
    if stays_loaded and (plan.ranks_in_lockstep or (config.adapter and changes_stock_weights(config.adapter))):
        logger.info("the model is loaded anew, since this run shards or changes its weights")
        stays_loaded = False
        resident.free_stock()

    candidates = find_candidates(config, family, dtype, ranks)
    timed_tokens = plan.micro_batch_tokens if training else 0
    has_images = any(row.images for row in rows)
    workload = _section(config, Execution), _section(config, TuningConfig), str(candidates), config.sharing, has_images

    with explaining_out_of_memory(plan.advice):
        # The kernels come first, so that their trial's memory is free again when the weights load.
        choose = partial(_kernels, config, encoder, rows, candidates, timed_tokens, kept, ranks)
        kernels = resident.once(("kernels", workload, str(kept)), choose)

        stock = resident.take_stock()
        if stock is None:
            stock = _load(weights, family, plan, execution, ranks)
        adapted = load.adapt(stock, config.adapter, training, training.seed if training else 0)
        cache_bytes = 0 if trains_vision else _image_cache_bytes(config, ranks)
        model = _model_class(family)(adapted, family, kernels, cache_bytes).eval()
        if model.images and stays_loaded and not _has_vision_adapter(stock):
            key = "images", cache_bytes, model.images.family.preprocessing()
            model.images = resident.once(key, partial(ImageFeatures, family, cache_bytes, outlives_run=True))

        checkpointed = layers_of(stock.get_decoder())[: plan.checkpointed_layers]
        if trains_vision:
            checkpointed += load.vision_modules(stock) & set(layers_of(stock))
        recompute(checkpointed, model.patches)

        zero: ZeroModel | FlatAdapter | None = None
        if plan.ranks_in_lockstep:
            zero = ZeroModel(model, execution, training, dtype, ranks, plan.kept_parameters)
        elif training:
            zero = FlatAdapter(model, training, training, ranks)
        engine = Engine(model, zero, plan, ranks, dtype, config.sharing, resident if stays_loaded else None)

        def check() -> Engine:
            checked = _checked(engine, config, encoder, rows, candidates)
            if training and not training.full_fine_tuning:
                warn_of_untrained_stop_token(engine, encoder.stop_token)
            return checked

        if stays_loaded and not family.why_not_packed:
            resident.once(("check", workload, kernels, bool(config.adapter)), lambda: bool(check()))
            return engine
        return check()
