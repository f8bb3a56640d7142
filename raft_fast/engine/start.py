"""From settings to a checked engine: choose the kernels, plan the memory, load the weights, check them."""

import logging
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from raft_fast.batch.example import Example
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.config import Execution, InferenceConfig, Quantize, TrainConfig, TrainingExecution, TuningConfig
from raft_fast.engine.engine import Engine
from raft_fast.engine.memory.plan import MemoryPlan, explaining_out_of_memory, host_bytes, most_tokens_at_once
from raft_fast.engine.memory.planner import plan_inference, plan_training
from raft_fast.engine.probe import SharedRowsProbe
from raft_fast.engine.ranks import Ranks
from raft_fast.engine.resident import ResidentModel, changes_stock_weights
from raft_fast.engine.selection import Candidates, checked_kernels, find_candidates, repays_compiling
from raft_fast.engine.self_check import check_real_weights, check_stop_token
from raft_fast.engine.zero import FlatAdapter, ZeroModel, sharded_loading
from raft_fast.errors import UserError
from raft_fast.families.base import Family, VisionFamily
from raft_fast.model import load
from raft_fast.model.fast_path import Kernels, layers_of, recompute
from raft_fast.model.frozen import keep_transposes
from raft_fast.model.packed import PackedModel
from raft_fast.model.quantization import keep_4bit_trainable
from raft_fast.model.scoring import ModelSpec, ScoringModel
from raft_fast.model.shared_rows.model import SharedRowsModel
from raft_fast.model.vision import ImageFeatures
from raft_fast.objectives import OBJECTIVES

logger = logging.getLogger(__name__)


def start(
    config: TrainConfig | InferenceConfig,
    encoder: SequenceEncoder,
    rows: Sequence[Example],
    ranks: Ranks,
    resident: ResidentModel | None = None,
) -> Engine:
    """Returns an engine that trains, or one that only scores and generates. Close it when its work is done.

    With a `resident` model, what an earlier engine loaded, chose, checked or encoded is used again.
    """
    family = encoder.family
    dtype = load.resolve_precision(config.precision, ranks.device)
    logger.info("model: %s in %s, on %d %s rank(s)", family.name, dtype, ranks.count, ranks.device.type)
    training = config if isinstance(config, TrainConfig) else None
    execution = training or TrainingExecution()
    trains_vision = training is not None and training.train_vision

    stays_loaded = resident is not None
    resident = resident or ResidentModel()
    weights = family.name, family.model_class, family.trust_remote_code, dtype, config.quantize
    resident.switch_to(weights, ranks.device)

    # Choose the kernels. Their trial's memory is free again when the weights load.
    may_compile = training is not None and repays_compiling(training, encoder, rows, ranks)
    candidates = find_candidates(config, family, dtype, ranks, may_compile)
    workload = _workload(config, family, rows, candidates)
    kernels = resident.once(("kernels", workload), partial(checked_kernels, config, encoder, rows, candidates, ranks))

    # Plan the memory.
    if isinstance(config, TrainConfig):
        plan = plan_training(config, encoder, rows, kernels, ranks, resident.free_bytes)
    else:
        plan = plan_inference(config, family, ranks)
    if stays_loaded and (plan.ranks_in_lockstep or (config.adapter and changes_stock_weights(config.adapter))):
        logger.info("the model is loaded anew, since this run shards or changes its weights")
        stays_loaded = False
        resident.free_stock()

    with explaining_out_of_memory(plan.advice):
        # Load the weights, add the adapter, and patch in the fast path.
        stock = resident.stock
        resident.stock = None
        if stock is None and plan.is_sharded:
            stock = _load_sharded(family, dtype, config.quantize, execution, ranks)
        elif stock is None:
            stock = load.load_stock_model(family, dtype, config.quantize, device_map={"": ranks.device})
        adapted = load.adapt(stock, config.adapter, training, training.seed if training else 0)
        cache_bytes = 0 if trains_vision else _image_cache_bytes(config, ranks)
        model = _scoring_model(adapted, family, kernels, cache_bytes)
        if stays_loaded:
            _use_resident_images(model, resident)
        keep_transposes(stock, plan.keeps_transposes)
        recompute(layers_of(stock.get_decoder())[: plan.checkpointed_layers], model.patches)
        if trains_vision:
            in_vision = load.vision_modules(stock)
            recompute([layer for layer in layers_of(stock) if layer in in_vision], model.patches)

        # Hand what trains, or is sharded, to DeepSpeed.
        zero: ZeroModel | FlatAdapter | None = None
        if plan.ranks_in_lockstep:  # the weights are sharded, or all of them train
            zero = ZeroModel(model, execution, training, dtype, ranks, plan.kept_parameters)
        elif training:  # the usual case: DeepSpeed only averages the adapter's gradient and takes the step
            zero = FlatAdapter(model, config=training, adamw=training, ranks=ranks)
        engine = Engine(model, zero, plan, ranks, dtype, resident if stays_loaded else None)

        # Check the real weights. Weights that were loaded anew are checked anew.
        checks = engine.resident or ResidentModel()
        has_pairs = any(row.has_pair for row in rows)
        head_class = type(stock.get_output_embeddings()).__name__
        checked = workload, kernels, has_pairs, bool(config.adapter), head_class
        model.follow(checks.once(("spec", checked), partial(_check, engine, config, encoder, rows, candidates)))
        _refuse_missing_images(engine, rows)
        if training and _must_learn_to_stop(training, encoder, rows):
            checks.once(("stop token", encoder.stop_token), partial(check_stop_token, engine, encoder.stop_token))
    return engine


def start_on_loaded(adapted: Any, config: TrainConfig, encoder: SequenceEncoder, rows: Sequence[Example]) -> Engine:
    """Returns a checked engine on the caller's own model, without an optimizer.

    The model is left as it was given, and runs the fast path within `engine.model.patches.applied()`.
    """
    family = encoder.family
    dtype = adapted.dtype
    ranks = Ranks(0, 1, adapted.device)  # each of the caller's processes chooses and checks by itself
    config = config.model_copy(update={"precision": str(dtype).removeprefix("torch.")})
    candidates = find_candidates(config, family, dtype, ranks)
    plan = MemoryPlan(most_tokens_at_once(family, ranks.device.type))
    keep_4bit_trainable(adapted)
    modes = {module: module.training for module in adapted.modules()}
    gpus = [ranks.device] if ranks.device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        kernels = checked_kernels(config, encoder, rows, candidates, ranks)
        model = _scoring_model(adapted, family, kernels, image_cache_bytes=0)
        engine = Engine(model, None, plan, ranks, dtype)
        try:
            with model.patches:
                model.follow(_check(engine, config, encoder, rows, candidates))
        finally:
            for module, mode in modes.items():
                module.training = mode
    _refuse_missing_images(engine, rows)
    if _must_learn_to_stop(config, encoder, rows):
        check_stop_token(engine, encoder.stop_token)
    return engine


def _must_learn_to_stop(config: TrainConfig, encoder: SequenceEncoder, rows: Sequence[Example]) -> bool:
    """Whether the trained model will write free replies. Classes and choices are ranked instead."""
    if config.decode == "free" or OBJECTIVES[config.objective].imitates != "answer":
        return True
    return not (encoder.task.ranks and all(row.candidates for row in rows))


def _load_sharded(
    family: Family, dtype: torch.dtype, quantize: Quantize, execution: TrainingExecution, ranks: Ranks
) -> Any:
    """Returns the stock model, of which this rank holds only its shard."""
    buffers = load.computed_buffers(family, dtype)
    with sharded_loading(execution, dtype, ranks):
        stock = load.load_stock_model(family, dtype, quantize, is_sharded=True)
    for name, value in buffers.items():
        buffer = stock.get_buffer(name)
        buffer.data = value.to(buffer.device)
    return stock


def _image_cache_bytes(config: Execution, ranks: Ranks) -> int:
    if config.image_cache_mb is None:
        return ranks.least(host_bytes() / 4)
    return ranks.least(config.image_cache_mb * 2**20)


def _scoring_model(adapted: Any, family: Family, kernels: Kernels, image_cache_bytes: int) -> ScoringModel:
    if family.why_not_packed:
        return SharedRowsModel(adapted, family, kernels, image_cache_bytes).eval()
    return PackedModel(adapted, family, kernels, image_cache_bytes).eval()


def _workload(
    config: TrainConfig | InferenceConfig, family: Family, rows: Sequence[Example], candidates: Candidates
) -> Hashable:
    """Returns what the choice and the check of the kernels depend on, beside the weights."""
    settings = config.model_dump_json(include={"sharing", *Execution.model_fields, *TuningConfig.model_fields})
    images = None
    if isinstance(family, VisionFamily) and any(row.images for row in rows):
        images = family.preprocessing()
    return settings, str(candidates), images


def _use_resident_images(model: ScoringModel, resident: ResidentModel) -> None:
    """Gives the model the image cache that earlier runs filled, unless its adapter changes the vision encoder."""
    own = model.image_features
    if own is None or any(isinstance(module, BaseTunerLayer) for module in load.vision_modules(model.stock)):
        return
    new_cache = partial(ImageFeatures, own.family, own.cache_bytes, outlives_run=True)
    model.image_features = resident.once(("images", own.cache_bytes, own.family.preprocessing()), new_cache)


def _check(
    engine: Engine,
    config: TrainConfig | InferenceConfig,
    encoder: SequenceEncoder,
    rows: Sequence[Example],
    candidates: Candidates,
) -> ModelSpec:
    """Checks the real weights, and returns how to run them.

    With shared rows the check is what finds the fast paths, so it cannot be left out.
    """
    if isinstance(engine.model, PackedModel):
        engine.model.follow(ModelSpec(config.sharing))
        if config.startup_check:
            check_real_weights(engine, encoder, rows)
        return engine.spec
    most_images = max((row.images for row in rows), key=len)
    spec = SharedRowsProbe(engine, encoder, most_images).find_spec(config.sharing, candidates["loss"])
    if config.loss_backend != "auto" and spec.head is None:
        raise UserError(f"--loss-backend {config.loss_backend} cannot run this model's head; leave it out")
    return spec


def _refuse_missing_images(engine: Engine, rows: Sequence[Example]) -> None:
    """Raises if only some rows have images, and the model must run its vision encoder in every micro-batch."""
    family = engine.model.family
    if engine.model.images or not isinstance(family, VisionFamily):
        return
    needs_images = engine.plan.is_sharded or family.attends_to_images
    if needs_images and not all(row.images for row in rows):
        raise UserError(f"{family.name} needs an image in every row or in none, and the data has both")
