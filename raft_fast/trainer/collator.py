"""Turns a batch of rows into the engine's `PackedBatch`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from peft import PeftModel
from transformers import ProcessorMixin

from raft_fast.batch.example import Example
from raft_fast.batch.sampling import draw_traces, replies_of
from raft_fast.batch.task import Task
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.batch.tree import load_pixels, pack
from raft_fast.config import DataConfig, Sharing, TrainConfig, check_settings
from raft_fast.data.reading import TRAINING
from raft_fast.errors import UserError
from raft_fast.families import family_of
from raft_fast.families.base import Family, VisionFamily
from raft_fast.objectives import OBJECTIVES
from raft_fast.store import recipes
from raft_fast.trainer.reading import Source, read_sources

SETTINGS = {
    *("objective", "beta", "simpo_gamma", "reward", "sft_average", "pairs", "negatives", "unpaired", "without", "seed"),
    *("instruction", "instruction_position", "max_image_tokens", "sharing"),
    *("attention", "loss_backend", "layer_kernels", "startup_check"),
    *DataConfig.model_fields,
}


def stock_model(model: Any) -> Any:
    """Returns the transformers model inside a `PeftModel`, or else the model itself."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def _checked_settings(settings: dict[str, Any]) -> TrainConfig:
    unknown = sorted(settings.keys() - SETTINGS)
    if unknown:
        raise UserError(f"unknown setting {unknown[0]!r}; choose from {', '.join(sorted(SETTINGS))}")
    config = recipes.checked(TrainConfig, settings)
    check_settings(config)
    if OBJECTIVES[config.objective].needs_reference:
        raise UserError(f"the objective {config.objective} needs a reference model; use raft_fast.train")
    return config


def _family(stock: Any, processing_class: Any, max_image_tokens: int) -> Family:
    if processing_class is None:
        raise UserError("pass the model's processor, or its tokenizer, as processing_class")
    name = stock.name_or_path or type(stock).__name__
    sees_images = isinstance(processing_class, ProcessorMixin) and hasattr(stock.config, "vision_config")
    has_own_code = not type(stock).__module__.startswith("transformers.")
    return family_of(
        name, stock.config, sees_images, max_image_tokens, loaded=processing_class, trust_remote_code=has_own_code
    )


class RAFTCollator:
    """Turns rows, in any layout that `--data` takes, into one prefix tree with its images."""

    def __init__(self, model: Any, processing_class: Any, **settings: Any) -> None:
        """`processing_class` is the model's processor, or a text model's tokenizer. `settings` are among `SETTINGS`."""
        self.config = _checked_settings(settings)
        family = _family(stock_model(model), processing_class, self.config.max_image_tokens)
        self.encoder = SequenceEncoder(family, Task.of(self.config))
        self.sharing: Sharing = self.config.sharing
        self.places_features = True  # False for a model that must be shown the pixels itself
        self.epoch = torch.zeros((), dtype=torch.long).share_memory_()  # so that persistent workers see it change

    def __call__(self, rows: Sequence[Any]) -> dict[str, Any]:
        """Returns the `PackedBatch`, and the number of imitated tokens [B] of each example."""
        config = self.config
        if not all(isinstance(row, Example) for row in rows):
            [rows] = read_sources([Source("the batch", rows, TRAINING)], config, self.encoder)
        epoch = int(self.epoch) if config.pairs == "resample" else 0
        imitated_column = OBJECTIVES[config.objective].imitated_column

        sequences = []
        imitated_tokens = []
        for row in rows:
            draw = draw_traces(row, config.seed, epoch, config.negatives)
            group = self.encoder.answer_and_traces(row, *replies_of(draw, config))
            sequences += group
            imitated_tokens.append(len(group[imitated_column].reply))

        packed = pack(sequences, self.sharing)
        family = self.encoder.family
        if isinstance(family, VisionFamily) and self.places_features:
            packed = replace(packed, pixels=load_pixels(family, packed.images))
        return {"imitated_tokens": torch.tensor(imitated_tokens), "packed": packed}
