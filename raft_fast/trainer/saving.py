"""Saves beside a `Trainer`'s weights what the engine saves beside its own, so that the commands can use them."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import TrainingArguments

from raft_fast.batch.example import Example
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.config import RECIPE_NAME, TrainConfig
from raft_fast.errors import UserError
from raft_fast.evaluation.trained_on import TRAINED_ON_NAME, record_of
from raft_fast.model.load import vision_modules
from raft_fast.model.scoring import stock_model
from raft_fast.serving.card import CARD_NAME, card_text
from raft_fast.store import recipes
from raft_fast.store.files import json_file
from raft_fast.store.outputs import Outputs
from raft_fast.store.trained import task_to_save

logger = logging.getLogger(__name__)

_OUTPUTS = Outputs("train")


def _model_settings(model: Any) -> dict[str, Any]:
    stock = stock_model(model)
    settings: dict[str, Any] = {"precision": str(stock.dtype).removeprefix("torch.")}
    quantizer = getattr(stock, "hf_quantizer", None)
    if quantizer and getattr(stock, "is_loaded_in_4bit", False) and not quantizer.pre_quantized:
        settings["quantize"] = quantizer.quantization_config.bnb_4bit_quant_type
    if hasattr(stock.config, "vision_config"):
        settings["train_vision"] = False
        for module in vision_modules(stock):
            if any(parameter.requires_grad for parameter in module.parameters(recurse=False)):
                settings["train_vision"] = True
    if not isinstance(model, PeftModel):
        return settings | {"full_fine_tuning": True}

    adapter = model.active_peft_config
    for ours, theirs in (("lora_rank", "r"), ("lora_alpha", "lora_alpha"), ("lora_dropout", "lora_dropout")):
        settings[ours] = getattr(adapter, theirs, None)
    targets = set()
    for name, module in stock.named_modules():
        if isinstance(module, BaseTunerLayer):
            targets.add(name.rpartition(".")[2])
    settings["lora_targets"] = sorted(targets)
    return settings


def _optimizer_settings(args: TrainingArguments, n_steps: int) -> dict[str, Any]:
    n_ranks = 1 if args.accelerator_config.split_batches else args.world_size
    settings = {
        "lr": args.learning_rate,
        "weight_decay": args.weight_decay,
        "max_grad_norm": args.max_grad_norm,
        "batch_size": args.train_batch_size * args.gradient_accumulation_steps * n_ranks,
    }
    if n_steps > 0:
        settings["steps"] = n_steps
        settings["warmup_ratio"] = args.get_warmup_steps(n_steps) / n_steps
    else:
        settings["epochs"] = args.num_train_epochs
    return settings


def recipe_of(config: TrainConfig, model: Any, args: TrainingArguments, n_steps: int) -> TrainConfig:
    """Returns the collator's settings, with those of the model and of `Trainer` that a recipe can express."""
    for name, value in (_model_settings(model) | _optimizer_settings(args, n_steps)).items():
        with suppress(UserError):  # such as FP4, or a fractional alpha
            checked = recipes.checked(TrainConfig, {name: value})
            config = config.model_copy(update={name: getattr(checked, name)})
    return config


def weights_folder(folder: Path, model: Any) -> Path:
    """peft saves an adapter that has a name of its own in a folder of that name."""
    if isinstance(model, PeftModel) and model.active_adapter != "default":
        return folder / model.active_adapter
    return folder


def has_foreign_card(folder: Path) -> bool:
    return bool(_OUTPUTS.foreign_files(folder / CARD_NAME))


def _hide_base_path(folder: Path) -> None:
    """peft writes the base model's path into an adapter's configuration."""
    path = folder / "adapter_config.json"
    settings = json.loads(path.read_bytes()) if path.is_file() else {}
    if settings.get("base_model_name_or_path"):
        settings["base_model_name_or_path"] = recipes.public_name(settings["base_model_name_or_path"])
        path.write_bytes(json_file(settings))


def refuse_private_saves(folder: Path) -> None:
    """A push uploads every subfolder but the checkpoints, and an earlier `save_model` may have written one."""
    for path in filter(_OUTPUTS.wrote, folder.glob(f"*/**/{RECIPE_NAME}")):
        if path.relative_to(folder).parts[0].startswith(("checkpoint-", "_")):
            continue
        is_private = path.read_bytes() != recipes.as_public_yaml(recipes.read_recipe(path))
        if is_private or path.with_name(TRAINED_ON_NAME).exists():
            raise UserError(f"{path.parent} holds local paths or digests of the rows; move it out before pushing")


def save_description(
    folder: Path,
    encoder: SequenceEncoder,
    recipe: TrainConfig,
    rows: Sequence[Example] | None,
    keep_card: bool,
    is_public: bool,
) -> None:
    """Saves the processor, the task, the recipe, the record of the training rows and the model card.

    `rows` is None for a stream. With `keep_card`, the folder's README is the user's, and is not replaced.
    A folder that `is_public` goes to the Hub, so it gets no path of this machine and no record of the rows.
    """
    trained_on = record_of(rows) if rows else None
    encoder.save(folder)
    if is_public:
        _hide_base_path(folder)
        _OUTPUTS.remove(folder / TRAINED_ON_NAME)
    with _OUTPUTS.filling(folder) as staging:  # the folder is the user's, and may hold files of these names
        task_to_save(encoder.task, recipe).save(staging)
        (staging / RECIPE_NAME).write_bytes(recipes.as_public_yaml(recipe) if is_public else recipes.as_yaml(recipe))
        if trained_on and not is_public:
            trained_on.save(staging)
    if keep_card:
        logger.warning(
            "warning: raft_fast did not write %s, so it stays, and there is no model card", folder / CARD_NAME
        )
        return
    (folder / CARD_NAME).unlink(missing_ok=True)  # peft's, written with the weights
    _OUTPUTS.commit({folder / CARD_NAME: card_text(folder, recipe, trained_on).encode()})
