"""`RAFTTrainer`'s batches: the collator that packs rows, and the data loader that gives each rank its share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader, Sampler
from transformers import ProcessorMixin, TrainingArguments
from transformers.trainer_utils import seed_worker

from raft_fast.batch.example import Example
from raft_fast.batch.sampling import draw_traces, replies_of
from raft_fast.batch.task import Task
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.batch.tree import Packer
from raft_fast.config import DataConfig, TrainConfig, check_settings
from raft_fast.errors import UserError
from raft_fast.families import family_of
from raft_fast.families.base import Family, VisionFamily
from raft_fast.model.scoring import stock_model
from raft_fast.objectives import OBJECTIVES
from raft_fast.store import recipes
from raft_fast.trainer.reading import read_datasets

SETTINGS = {
    *("objective", "beta", "simpo_gamma", "reward", "sft_average", "pairs", "negatives", "unpaired", "without", "seed"),
    *("instruction", "instruction_position", "max_image_tokens", "sharing", "matcher"),
    *("attention", "loss_backend", "layer_kernels", "startup_check"),
    *DataConfig.model_fields,
}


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
        # The trainer replaces this with its model's own, once it has probed the model.
        self.packer = Packer(self.config.sharing, family if isinstance(family, VisionFamily) else None)
        self.epoch = torch.zeros((), dtype=torch.long).share_memory_()  # so that persistent workers see it change

    def __call__(self, rows: Sequence[Any]) -> dict[str, Any]:
        """Returns the `PackedBatch`, and the number of imitated tokens [B] of each example."""
        config = self.config
        if not all(isinstance(row, Example) for row in rows):
            [rows] = read_datasets({"the batch": rows}, config, self.encoder, training="the batch").values()
        epoch = int(self.epoch) if config.pairs == "resample" else 0
        imitated_column = OBJECTIVES[config.objective].imitated_column

        sequences = []
        imitated_tokens = []
        for row in rows:
            draw = draw_traces(row, config.seed, epoch, config.negatives)
            group = self.encoder.answer_and_traces(row, *replies_of(draw, config))
            sequences += group
            imitated_tokens.append(len(group[imitated_column].reply))
        return {"imitated_tokens": torch.tensor(imitated_tokens), "packed": self.packer(sequences)}


@dataclass(frozen=True)
class _CollateShare:
    """Collates one rank's share of a global batch."""

    collate: RAFTCollator
    rank: int
    n_ranks: int

    def __call__(self, rows: Sequence[Any]) -> dict[str, Any]:
        share = rows[self.rank :: self.n_ranks]
        if not share:
            # Every rank must take part in the backward pass, so this one runs a row that counts for nothing.
            batch = self.collate(rows[:1])
            return batch | {"is_padding": True, "input_ids": batch["packed"].tokens[:0]}
        batch = self.collate(share)
        return batch | {"input_ids": batch["packed"].tokens}  # for Trainer's counts of tokens and of FLOP


def data_loader(
    dataset: Any,
    collate: RAFTCollator,
    batch_size: int,
    sampler: Sampler[int] | None,
    args: TrainingArguments,
) -> Any:
    """Returns this rank's loader. All ranks draw the same global batches, of `batch_size` rows for each.

    Each row goes to one rank. accelerate's own sharding would repeat rows to even out the last batch.
    """
    if not args.accelerator_config.split_batches:
        batch_size *= args.world_size
    loader = DataLoader(
        dataset,
        batch_size=batch_size,
        sampler=sampler,
        collate_fn=_CollateShare(collate, args.process_index, args.world_size),
        drop_last=args.dataloader_drop_last,
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory,
        persistent_workers=args.dataloader_persistent_workers,
        prefetch_factor=args.dataloader_prefetch_factor,
        multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
        worker_init_fn=partial(seed_worker, num_workers=args.dataloader_num_workers, rank=0),
    )
    # As for one process: accelerate then shards nothing, but still shuffles by the seed and the epoch, and can resume.
    seed = args.seed if args.data_seed is None else args.data_seed
    return prepare_data_loader(loader, num_processes=1, process_index=0, use_seedable_sampler=True, data_seed=seed)
