"""RAFT in transformers' `Trainer`, for a model that the user has loaded: the engine's batches, model and loss."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import ProcessorMixin, Trainer, TrainerCallback, TrainingArguments

from raft_fast import recipes
from raft_fast.batch.example import Example
from raft_fast.batch.sampling import draw_traces, replies_of
from raft_fast.batch.task import Task
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.batch.tree import load_pixels, pack
from raft_fast.config import DataConfig, Sharing, TrainConfig
from raft_fast.data.in_memory import as_file, is_path
from raft_fast.data.reading import TRAINING, VALIDATION, read_examples
from raft_fast.engine.start import start_on_loaded
from raft_fast.errors import UserError
from raft_fast.families import family_of
from raft_fast.families.base import VisionFamily
from raft_fast.inputs import trainable_rows
from raft_fast.objectives import OBJECTIVES, Scores, batch_loss
from raft_fast.patches import Patches
from raft_fast.settings import check_settings

SETTINGS = {
    *("objective", "beta", "simpo_gamma", "reward", "sft_average", "pairs", "negatives", "unpaired", "without", "seed"),
    *("instruction", "instruction_position", "max_image_tokens", "sharing"),
    *("attention", "loss_backend", "layer_kernels", "startup_check"),
    *DataConfig.model_fields,
}
_CHECKED_ROWS = 32  # of a stream, for the check before the first step


class RAFTCollator:
    """Turns rows, in any layout that `--data` takes, into one prefix tree with its images."""

    def __init__(self, model: Any, processing_class: Any, **settings: Any) -> None:
        """`processing_class` is the model's processor, or a text model's tokenizer. `settings` are among `SETTINGS`."""
        if unknown := sorted(settings.keys() - SETTINGS):
            raise UserError(f"unknown setting {unknown[0]!r}; choose from {', '.join(sorted(SETTINGS))}")
        self.config = config = recipes.checked(TrainConfig, settings)
        check_settings(config)
        if OBJECTIVES[config.objective].needs_reference:
            raise UserError(f"the objective {config.objective} needs a reference model; use raft_fast.train")
        if processing_class is None:
            raise UserError("pass the model's processor, or its tokenizer, as processing_class")
        stock = model.get_base_model() if isinstance(model, PeftModel) else model
        with_tower = isinstance(processing_class, ProcessorMixin) and hasattr(stock.config, "vision_config")
        has_own_code = not type(stock).__module__.startswith("transformers.")
        options = {"loaded": processing_class, "trust_remote_code": has_own_code}
        name = stock.name_or_path or type(stock).__name__
        family = family_of(name, stock.config, with_tower, config.max_image_tokens, **options)
        self.encoder = SequenceEncoder(family, Task.of(config))
        self.sharing: Sharing = config.sharing
        self.epoch = torch.zeros((), dtype=torch.long).share_memory_()  # so that persistent workers see it change

    def read(self, data: Any, name: str, splits: Sequence[str] = TRAINING) -> list[Example]:
        """Returns the checked examples of a path, a list of rows or a `Dataset`."""
        if is_path(data):
            paths = recipes.checked(TrainConfig, {"data": data}).data
            return read_examples(paths or (), self.config, splits, self.encoder.check_fit)
        with as_file(data, name, keep=False) as path:
            examples = read_examples(path, self.config, splits, self.encoder.check_fit)
        return [replace(row, source=row.source.replace(str(path), name)) for row in examples]

    def __call__(self, rows: Sequence[Any]) -> dict[str, Any]:
        """Returns the `PackedBatch`, and the number of imitated tokens [B] of each example."""
        config, family = self.config, self.encoder.family
        examples = rows if all(isinstance(row, Example) for row in rows) else self.read(rows, "the batch")
        epoch = int(self.epoch) if config.pairs == "resample" else 0
        draws = [draw_traces(example, config.seed, epoch, config.negatives) for example in examples]
        groups = [self.encoder.answer_and_traces(draw.example, *replies_of(draw, config)) for draw in draws]
        packed = pack([sequence for group in groups for sequence in group], self.sharing)
        if isinstance(family, VisionFamily) and family.places_features:
            packed = replace(packed, pixels=load_pixels(family, packed.images))
        column = OBJECTIVES[config.objective].imitated_column
        return {"imitated_tokens": torch.tensor([len(group[column].reply) for group in groups]), "packed": packed}


class _NewPairsEachEpoch(TrainerCallback):
    def __init__(self, collator: RAFTCollator) -> None:
        self._collator = collator

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._collator.epoch.fill_(int((state.epoch or 0) + 1e-9))


class RAFTTrainer(Trainer):
    """Takes `Trainer`'s arguments, and `RAFTCollator`'s settings as further keywords.

    The datasets are paths, lists of rows or `Dataset`s. The model is changed only for the length of a step.
    """

    def __init__(
        self,
        model: Any,
        args: TrainingArguments | None = None,
        data_collator: RAFTCollator | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        **keywords: Any,
    ) -> None:
        args = args or TrainingArguments("tmp_trainer")
        settings = {name: keywords.pop(name) for name in SETTINGS & keywords.keys()}
        if data_collator is not None and (settings or not isinstance(data_collator, RAFTCollator)):
            raise UserError("data_collator must be a RAFTCollator, which then takes the settings; or leave it out")
        self._collator = data_collator or RAFTCollator(model, processing_class, **{"seed": args.seed} | settings)
        args.remove_unused_columns = False  # the collator reads them, not the model
        training, held_out = self._rows(train_dataset, is_held_out=False), self._rows(eval_dataset, is_held_out=True)
        super().__init__(model, args, self._collator, training, held_out, processing_class, **keywords)
        self._refuse_what_cannot_work()
        self.model_accepts_loss_kwargs = False
        self.add_callback(_NewPairsEachEpoch(self._collator))
        self._sums = {is_training: torch.zeros(6, device=args.device) for is_training in (True, False)}

        rows = training if training is not None else held_out
        rows = next(iter(rows.values())) if isinstance(rows, dict) else rows
        if rows is None:
            raise UserError("pass a train_dataset or an eval_dataset")
        rows = rows if isinstance(rows, list) else self._collator.read(list(islice(rows, _CHECKED_ROWS)), "the stream")
        # Half-precision weights run as they do in the engine. Only float32 ones need Trainer's mixed precision.
        self._autocasts = self.model.dtype == torch.float32 and self.accelerator.mixed_precision != "no"
        config = self._collator.config
        if self._autocasts:
            config = config.model_copy(update={"layer_kernels": "stock"})
        engine = start_on_loaded(self.model, config, self._collator.encoder, rows)
        self._scoring, self._collator.sharing = engine.model, engine.sharing

    def _rows(self, data: Any, is_held_out: bool) -> Any:
        """Reads a whole dataset at once, since how a column is written is decided for all its rows."""
        if data is None or isinstance(data, torch.utils.data.IterableDataset):
            return data
        if isinstance(data, list) and data and isinstance(data[0], Example):
            return data
        if is_held_out and isinstance(data, Mapping):
            return {name: self._rows(each, is_held_out) for name, each in data.items()}
        config = self._collator.config
        if not is_held_out:
            return trainable_rows(self._collator.read(data, "train_dataset"), config, "train_dataset")
        draws = (
            draw_traces(row, 0, 0, config.negatives) for row in self._collator.read(data, "eval_dataset", VALIDATION)
        )
        # The same pairs in every evaluation.
        return [
            replace(draw.example, positives=(draw.positive,) if draw.positive else (), negatives=draw.negatives)
            for draw in draws
        ]

    def _refuse_what_cannot_work(self) -> None:
        plugin = getattr(self.accelerator.state, "deepspeed_plugin", None)
        conflicts = {
            "ZeRO-3 or FSDP": self.is_fsdp_enabled or (plugin and plugin.zero_stage == 3),
            "several GPUs in one process": self.args.n_gpu > 1 or len({p.device for p in self.model.parameters()}) > 1,
            "torch_compile": self.args.torch_compile,
        }
        for name in filter(conflicts.get, conflicts):
            raise UserError(f"RAFTTrainer does not work with {name}; use a process for each GPU, or raft_fast.train")

    @contextmanager
    def _fast_path(self) -> Iterator[None]:
        """The batch must go through the model's own call, which is what DDP and DeepSpeed wrap."""
        stock_forward = self.model.forward

        def forward(*arguments: Any, raft_batch: Any = None, **keywords: Any) -> Any:
            return stock_forward(*arguments, **keywords) if raft_batch is None else self._scoring(raft_batch)

        with self._scoring.patches.applied(), Patches() as patches:
            patches.set(self.model, "forward", forward)
            yield

    def get_batch_samples(self, *arguments: Any, **keywords: Any) -> tuple[list[Any], None]:
        """Tells each batch the size of its whole step, so that the cut into batches and ranks does not matter."""
        batches, _ = super().get_batch_samples(*arguments, **keywords)
        if not batches:
            return batches, None
        counts = torch.cat([batch["imitated_tokens"] for batch in batches]).to(self.args.device)
        n_examples, n_tokens = self.accelerator.reduce(torch.stack([counts.new_tensor(len(counts)), counts.sum()]))
        step = int(n_examples), int(n_tokens), len(batches) * self.accelerator.num_processes
        return [{**batch, "step": step} for batch in batches], None

    def compute_loss(self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, **_: Any) -> Any:
        """Returns a loss whose mean over a step's batches and ranks is the step's."""
        counts, packed = inputs["imitated_tokens"], inputs["packed"].to(self.args.device)
        n_examples, n_tokens, n_batches = inputs.get("step") or (len(counts), int(counts.sum()), 1)
        config = self._collator.config.model_copy(update={"batch_size": n_examples})
        with self._fast_path(), self.accelerator.autocast() if self._autocasts else nullcontext():
            logprobs = model(raft_batch=packed)
        no_reference = logprobs.new_zeros(len(counts), 2 + config.negatives)
        scores = Scores(logprobs, packed.cu_seqlens, no_reference, self._scoring.kernels.loss)
        loss, sums = batch_loss(scores, config, n_tokens)
        sums[:3] *= n_examples
        self._sums[model.training] += torch.cat([sums, sums.new_full((1,), len(counts))])
        return (loss * n_batches, {}) if return_outputs else loss * n_batches

    def training_step(self, *arguments: Any, **keywords: Any) -> Tensor:
        with self._fast_path():  # the backward pass too, which may recompute layers
            return super().training_step(*arguments, **keywords)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        is_name = isinstance(eval_dataset, str) and isinstance(self.eval_dataset, dict)
        return super().get_eval_dataloader(eval_dataset if is_name else self._rows(eval_dataset, is_held_out=True))

    @torch.no_grad()
    def prediction_step(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> tuple[Tensor, None, None]:
        return self.compute_loss(model, inputs), None, None

    def log(self, logs: dict[str, float], *arguments: Any, **keywords: Any) -> None:
        """Adds the two terms and the RDA beside each loss."""
        for name in [name for name in logs if name.endswith("loss") and name != "train_loss"]:
            prefix = name.removesuffix("loss")
            sums = self._sums[not prefix]
            _, sft, reasoning, preferred, pairs, n_examples = self.accelerator.reduce(sums).tolist()
            sums.zero_()
            if n_examples:
                logs |= {f"{prefix}sft_loss": sft / n_examples, f"{prefix}reasoning_loss": reasoning / n_examples}
                logs |= {f"{prefix}rda": preferred / pairs} if pairs else {}
        super().log(logs, *arguments, **keywords)
