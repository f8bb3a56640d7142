"""A data loader that gives each row to one rank. accelerate's would repeat rows to even out the last batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader, Sampler
from transformers import TrainingArguments
from transformers.trainer_utils import seed_worker


@dataclass(frozen=True)
class _CollateShare:
    """Collates one rank's share of a global batch."""

    collate: Callable[[Sequence[Any]], dict[str, Any]]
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
    collate: Callable[[Sequence[Any]], dict[str, Any]],
    batch_size: int,
    sampler: Sampler[int] | None,
    args: TrainingArguments,
) -> Any:
    """Returns this rank's loader. All ranks draw the same global batches, of `batch_size` rows for each."""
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
