"""One run from start to finish: load, check, train, save."""

import logging
from collections.abc import Mapping
from pathlib import Path

import torch
from tqdm import tqdm

from raft_fast.config import TrainConfig
from raft_fast.errors import UserError
from raft_fast.models.family import Family
from raft_fast.models.loading import load_family, load_model
from raft_fast.models.packed_model import PackedModel
from raft_fast.packing.attention import resolve_attention
from raft_fast.packing.sequences import SequenceEncoder
from raft_fast.training.engine import Engine
from raft_fast.training.held_out import score_held_out
from raft_fast.training.inputs import Inputs
from raft_fast.training.loop import train_steps
from raft_fast.training.ranks import Ranks, join_ranks
from raft_fast.training.run_folder import RunFolder, appearing_whole
from raft_fast.training.startup_check import check_fast_path
from raft_kernels.backends import resolve_backend, triton_obstacle

logger = logging.getLogger(__name__)


def _precision(config: TrainConfig, device: torch.device) -> torch.dtype:
    if config.precision != "auto":
        return getattr(torch, config.precision)
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float32


def _start_engine(family: Family, config: TrainConfig, dtype: torch.dtype, ranks: Ranks) -> Engine:
    attention, obstacle = resolve_attention(config.attention, ranks.device, dtype)
    try:
        loss_backend = resolve_backend(config.loss_backend, ranks.device)
    except ValueError as error:
        raise UserError(f"--loss-backend: {error}") from None
    logger.info("model: %s in %s, on %d %s rank(s) with ZeRO-3", family.name, dtype, ranks.count, ranks.device.type)
    logger.info("attention: %s%s", attention, f" (a fallback: {obstacle})" if obstacle else "")
    obstacle = triton_obstacle(ranks.device) if config.loss_backend == "auto" and ranks.device.type == "cuda" else None
    logger.info("loss: fused, on %s%s", loss_backend, f" (a fallback: {obstacle})" if obstacle else "")
    logger.info("sharing: %s", config.sharing)

    def build() -> PackedModel:
        adapted = load_model(family, config, dtype)
        return PackedModel(adapted, family, attention, loss_backend, config.image_cache_mb * 2**20)

    return Engine(build, config, dtype, ranks)


def _save_adapter(engine: Engine, folder: Path) -> None:
    weights = engine.adapter_weights()
    if engine.ranks.rank == 0:
        family = engine.model.family
        with appearing_whole(folder) as partial:
            engine.model.adapted.save_pretrained(str(partial), state_dict=weights, save_embedding_layers=False)
            (family.processor or family.tokenizer).save_pretrained(partial)  # with the image size that was trained on


def _describe(scores: Mapping[str, float | None]) -> str:
    parts = [f"answer loss {scores['sft_loss']:.3f}"]
    if scores["accuracy"] is not None:
        parts.append(f"accuracy {scores['accuracy']:.1%} of {scores['rows_with_choices']}")
    if scores["rda"] is not None:
        shorter = f"the shorter trace is right in {scores['shorter_is_right']:.1%}"
        parts.append(f"RDA {scores['rda']:.1%} of {scores['rows_with_pair']} ({shorter})")
    return ", ".join(parts)


def train(config: TrainConfig, inputs: Inputs, ranks: Ranks, show_progress: bool = False) -> None:
    family = load_family(config.model, config.max_image_tokens)
    encoder = SequenceEncoder(family, config.instruction, config.instruction_position == "before")
    encoder.check([*inputs.training, *inputs.held_out])
    dtype = _precision(config, ranks.device)
    engine = _start_engine(family, config, dtype, ranks)
    if config.startup_check:
        check_fast_path(engine, encoder, inputs.training, config, dtype)

    folder, writes = RunFolder(config.output), ranks.rank == 0
    if writes:
        folder.start(config)
    held_out = {}

    def score(moment: str) -> None:
        if inputs.held_out:
            logger.info("scoring %d held-out rows", len(inputs.held_out))
            held_out[moment] = score_held_out(engine, encoder, inputs.held_out, config)
            for earlier, scores in held_out.items():
                logger.info("held out, %s training: %s", earlier, _describe(scores))
            if writes:
                folder.write_held_out(held_out)

    score("before")
    with tqdm(total=config.steps, desc="training", unit="step", disable=not show_progress) as progress:
        for step, metrics in enumerate(train_steps(engine, encoder, inputs.training, config), 1):
            if writes:
                folder.append_metrics(metrics)
            if config.save_every and step % config.save_every == 0:
                _save_adapter(engine, folder.checkpoint(step))
            progress.set_postfix({name: metrics[name] for name in ("loss", "rda")}, refresh=False)
            progress.update()
    _save_adapter(engine, folder.adapter)
    logger.info("saved the adapter in %s", folder.adapter)
    score("after")


def run(config: TrainConfig, inputs: Inputs, show_progress: bool) -> None:
    with join_ranks() as ranks:
        train(config, inputs, ranks, show_progress)
