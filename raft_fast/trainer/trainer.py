"""RAFT in transformers' `Trainer`, for a model that the user has loaded: the engine's batches, model and loss."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.trainer_utils import get_last_checkpoint

from raft_fast.batch.example import Example
from raft_fast.batch.task import Task, TemplateOptions
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.config import TrainConfig
from raft_fast.data.in_memory import is_path
from raft_fast.data.task import task_of
from raft_fast.data.trainable import is_trainable, trainable_rows, without_misplaced_traces
from raft_fast.engine.start import start_on_loaded
from raft_fast.errors import UserError
from raft_fast.judge import load_matcher
from raft_fast.objectives import Scores, batch_loss
from raft_fast.patches import Patches
from raft_fast.serving.card import CARD_NAME
from raft_fast.store import recipes
from raft_fast.store.trained import training_recipe
from raft_fast.trainer import refusals, saving
from raft_fast.trainer.collator import SETTINGS, RAFTCollator, data_loader
from raft_fast.trainer.metrics import Metrics, Size
from raft_fast.trainer.reading import Stream, is_examples, read_datasets, with_fixed_pair

_TRAINING = "train_dataset"


def _size_of(batch: dict[str, Any]) -> Size:
    counts = batch["imitated_tokens"]
    return Size(len(counts), int(counts.sum()))


class _CountEpochs(TrainerCallback):
    """Tells the collator the epoch, so that it draws new pairs. For a stream, `state.epoch` does not count passes."""

    def __init__(self, collator: RAFTCollator) -> None:
        self._collator = collator
        self._next = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._next = int((state.epoch or 0) + 1e-9)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._collator.epoch.fill_(self._next)
        self._next += 1


def _switch_off_hub_kernels(model: Any) -> None:
    """With them on, each switch between training and evaluation downloads kernels, and puts them in place of ours."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module.use_kernels:
            module.use_kernels = False


def _training_task(rows: list[Example], collator: RAFTCollator, is_stream: bool) -> Task:
    task = task_of(rows, collator.encoder.task)
    if is_stream and not (collator.config.classes or task.choices):
        task = task.model_copy(update={"classes": (), "ranks": None})  # its first rows may not have them all
    return task.model_copy(update={"template": task.template.model_copy(update={"question_first": True})})


class RAFTTrainer(Trainer):
    """Takes `Trainer`'s arguments, and `RAFTCollator`'s settings as further keywords.

    The datasets are paths, lists of rows, `Dataset`s or streams. The model is changed only for the length of a step.
    """

    model: Any
    train_dataset: Any

    def __init__(
        self,
        model: Any = None,
        args: TrainingArguments | None = None,
        data_collator: RAFTCollator | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        **keywords: Any,
    ) -> None:
        args = args or TrainingArguments("tmp_trainer")
        settings = {name: keywords.pop(name) for name in SETTINGS & keywords.keys()}
        refusals.refuse_arguments(args, keywords)
        refusals.refuse_peft_methods(model)
        if model is None:
            raise UserError("pass a loaded model")
        _switch_off_hub_kernels(model)
        if data_collator is None:
            data_collator = RAFTCollator(model, processing_class, **{"seed": args.seed} | settings)
        elif settings or not isinstance(data_collator, RAFTCollator):
            raise UserError("data_collator must be a RAFTCollator, which then takes the settings; or leave it out")
        self._collator = data_collator
        family = data_collator.encoder.family
        self._origin: dict[str, Any] = {"model": family.name}  # for the recipe
        if train_dataset is not None and is_path(train_dataset):
            self._origin["data"] = recipes.checked(TrainConfig, {"data": train_dataset}).data

        training, held_out, checked_rows = self._read(train_dataset, eval_dataset)
        processor = family.processor or family.tokenizer  # with the limit on the image size
        super().__init__(model, args, data_collator, training, held_out, processor, **keywords)
        refusals.refuse_sharding(self)
        if training is not None:
            refusals.refuse_unscaled_float16(self)
        self.model_accepts_loss_kwargs = False
        self.add_callback(_CountEpochs(data_collator))
        self._training_metrics = Metrics(data_collator.config, args.device)
        self._evaluation_metrics = Metrics(data_collator.config, args.device)
        self._choose_kernels(checked_rows)

    def _read(self, train_dataset: Any, eval_dataset: Any) -> tuple[Any, Any, list[Example]]:
        """Returns both datasets as examples, or still as streams; and some examples for the check of the kernels."""
        held_out = {"eval_dataset": eval_dataset}
        if isinstance(eval_dataset, Mapping):
            held_out = {f"eval_dataset[{key!r}]": data for key, data in eval_dataset.items()}
        given = {name: data for name, data in ({_TRAINING: train_dataset} | held_out).items() if data is not None}
        if not given:
            raise UserError("pass a train_dataset or an eval_dataset")
        collator = self._collator
        examples = read_datasets(given, collator.config, collator.encoder, _TRAINING)
        streams = {name: data for name, data in given.items() if isinstance(data, IterableDataset)}
        if train_dataset is not None:
            rows = without_misplaced_traces(examples[_TRAINING], load_matcher(collator.config.matcher))
            collator.encoder.task = _training_task(rows, collator, _TRAINING in streams)
            if _TRAINING not in streams:
                examples[_TRAINING] = trainable_rows(rows, collator.config, _TRAINING)

        datasets = examples | streams
        training = datasets.pop(_TRAINING, None)
        checked_rows = examples[next(iter(given))]
        if isinstance(eval_dataset, Mapping):
            return training, dict(zip(eval_dataset, datasets.values(), strict=True)), checked_rows
        return training, datasets.get("eval_dataset"), checked_rows

    def _choose_kernels(self, rows: list[Example]) -> None:
        if not self.place_model_on_device and self.model.device.type == "cpu":
            self.model.to(self.args.device)  # DeepSpeed would move it only when training starts
        # Half-precision weights run as they do in the engine. Only float32 ones need Trainer's mixed precision.
        self._autocasts = self.model.dtype == torch.float32 and self.accelerator.mixed_precision != "no"
        config = self._collator.config
        if self._autocasts:
            config = config.model_copy(update={"layer_kernels": "stock"})
        self._scoring = start_on_loaded(self.model, config, self._collator.encoder, rows).model
        self._collator.packer = self._scoring.packer

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        refusals.refuse_unscaled_float16(self)
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        if checkpoint:
            self._keep_settings_of(saving.weights_folder(Path(checkpoint), self.model))
        if self.model_wrapped is self.model and self.args.world_size > 1:
            # An earlier `evaluate` leaves this mark, with which the model would train without DDP, each rank alone.
            self.model._is_accelerate_prepared = False
        self._training_metrics = Metrics(self._collator.config, self.args.device)
        return super().train(resume_from_checkpoint, *arguments, **keywords)

    def _keep_settings_of(self, checkpoint: Path) -> None:
        """Keeps the checkpoint's chat format, its date and its rows, whatever today's defaults are."""
        collator = self._collator
        task = Task.load(checkpoint)
        recipe = training_recipe(checkpoint)
        # A checkpoint without these files is from a release that had other defaults.
        template = task.template if task else TemplateOptions(framing="prompt")
        unpaired = recipe.unpaired if recipe else "drop"
        task = collator.encoder.task.model_copy(update={"template": template})
        collator.encoder = SequenceEncoder(collator.encoder.family, task)
        if "unpaired" not in collator.config.model_fields_set and is_examples(self.train_dataset):
            collator.config = collator.config.model_copy(update={"unpaired": unpaired})
            self.train_dataset = [row for row in self.train_dataset if is_trainable(row, collator.config)]

    def get_train_dataloader(self) -> Any:
        data = self.train_dataset
        if data is None:
            raise UserError("pass a train_dataset")
        sampler = None
        if isinstance(data, IterableDataset):
            data = Stream("train_dataset", data, self._collator.config, self._collator.encoder, is_training=True)
        else:
            sampler = self._get_train_sampler()
        return data_loader(data, self.data_collator, self._train_batch_size, sampler, self.args)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is None:
            eval_dataset = self.eval_dataset
        elif isinstance(eval_dataset, str) and isinstance(self.eval_dataset, dict):
            eval_dataset = self.eval_dataset.get(eval_dataset, eval_dataset)  # a name, or else a path
        if eval_dataset is None:
            raise UserError("pass an eval_dataset")
        return self._held_out_loader("eval_dataset", eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._held_out_loader("test_dataset", test_dataset)

    def _held_out_loader(self, name: str, data: Any) -> Any:
        config = self._collator.config
        encoder = self._collator.encoder
        if isinstance(data, IterableDataset):
            data = Stream(name, data, config, encoder, is_training=False)
        else:
            rows = read_datasets({name: data}, config, encoder)[name]
            data = [with_fixed_pair(row, config.negatives) for row in rows]
        return data_loader(data, self.data_collator, self.args.eval_batch_size, None, self.args)

    def get_batch_samples(self, *arguments: Any, **keywords: Any) -> tuple[list[Any], None]:
        """Tells each batch the size of its whole step, so that the cut into batches and ranks does not matter."""
        batches, _ = super().get_batch_samples(*arguments, **keywords)
        if not batches:
            return batches, None
        n_examples = n_tokens = 0
        for batch in batches:
            if not batch.get("is_padding"):
                own = _size_of(batch)
                n_examples += own.n_examples
                n_tokens += own.n_imitated_tokens
        totals = self.accelerator.reduce(torch.tensor([n_examples, n_tokens], device=self.args.device), "sum")
        n_examples, n_tokens = totals.tolist()
        step = Size(n_examples, n_tokens, len(batches) * self.accelerator.num_processes)
        return [batch | {"step": tuple(step)} for batch in batches], None

    @contextmanager
    def _fast_path(self) -> Iterator[None]:
        """The batch must go through the model's own call, which is what DDP and DeepSpeed wrap."""
        stock_forward = self.model.forward

        def forward(*arguments: Any, raft_batch: Any = None, **keywords: Any) -> Any:
            if raft_batch is None:
                return stock_forward(*arguments, **keywords)
            return self._scoring(raft_batch)

        with self._scoring.patches.applied(), Patches() as patches:
            patches.set(self.model, "forward", forward)
            yield

    def _batch_loss(self, model: Any, batch: dict[str, Any], step: Size) -> tuple[Tensor, Tensor]:
        """Returns `batch_loss`: the batch's share of the step's loss, and its sums for the metrics."""
        packed = batch["packed"].to(self.args.device)
        autocast = self.accelerator.autocast() if self._autocasts else nullcontext()
        with self._fast_path(), autocast:
            logprobs = model(raft_batch=packed)
        config = self._collator.config.model_copy(update={"batch_size": step.n_examples})
        no_reference = logprobs.new_zeros(len(batch["imitated_tokens"]), 2 + config.negatives)
        scores = Scores(logprobs, packed.cu_seqlens, no_reference, self._scoring.kernels.loss)
        return batch_loss(scores, config, max(step.n_imitated_tokens, 1))

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Returns a loss whose mean over a step's batches and ranks is the step's."""
        step = Size(*inputs["step"]) if "step" in inputs else _size_of(inputs)
        loss, sums = self._batch_loss(model, inputs, step)
        if inputs.get("is_padding"):
            loss = loss * 0
        elif "step" in inputs:
            self._training_metrics.add(sums, _size_of(inputs), step)
        loss = loss * step.n_batches
        return (loss, {}) if return_outputs else loss

    def training_step(self, *arguments: Any, **keywords: Any) -> Tensor:
        with self._fast_path():  # the backward pass too, which may recompute layers
            return super().training_step(*arguments, **keywords)

    def log(self, logs: dict[str, float], *arguments: Any, **keywords: Any) -> None:
        """Adds the two terms and the RDA since the last line beside `Trainer`'s own loss."""
        if "loss" in logs:
            metrics, _ = self._training_metrics.take(self.accelerator)
            logs.update(metrics | logs)
        super().log(logs, *arguments, **keywords)

    @torch.no_grad()
    def prediction_step(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> tuple[Tensor, None, None]:
        size = _size_of(inputs)
        loss, sums = self._batch_loss(model, inputs, size)
        if not inputs.get("is_padding"):
            self._evaluation_metrics.add(sums, size, size)
        return loss, None, None

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Replaces `Trainer`'s loss, a mean of the batches' means, with that of the whole dataset."""
        self._evaluation_metrics = Metrics(self._collator.config, self.args.device)
        output = super().evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        metrics, n_examples = self._evaluation_metrics.take(self.accelerator)
        for name, value in metrics.items():
            output.metrics[f"{metric_key_prefix}_{name}"] = value
        return output._replace(num_samples=n_examples)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Also saves what `eval`, `predict` and `export` read. `Trainer` calls it for each checkpoint."""
        folder = saving.weights_folder(Path(output_dir or self.args.output_dir), self.model)
        # `push_to_hub`, as an argument or as a call, sets that id and uploads the output folder.
        is_public = bool(self.hub_model_id) and folder.resolve().is_relative_to(Path(self.args.output_dir).resolve())
        if is_public:
            saving.refuse_private_saves(folder)
        keep_card = self.args.should_save and saving.has_foreign_card(folder)
        super().save_model(output_dir, _internal_call=True)
        if self.args.should_save:
            config = self._collator.config.model_copy(update=self._origin)
            recipe = saving.recipe_of(config, self.model, self.args, self.state.max_steps or self.args.max_steps)
            rows = self.train_dataset if is_examples(self.train_dataset) else None
            saving.save_description(folder, self._collator.encoder, recipe, rows, keep_card, is_public)
            if is_public:
                (folder / TRAINING_ARGS_NAME).unlink(missing_ok=True)  # it names local folders
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def create_model_card(self, *arguments: Any, **keywords: Any) -> None:
        """`push_to_hub` calls it after `save_model`, whose card it must not replace."""
        if not Path(self.args.output_dir, CARD_NAME).exists():
            self.save_model(_internal_call=True)
