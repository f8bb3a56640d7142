"""`raft-fast export`: merges an adapter into a model that plain transformers loads."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from raft_fast.batch.task import Task
from raft_fast.commands.inputs import ModelFit
from raft_fast.config import RECIPE_NAME, ModelConfig, Settings
from raft_fast.errors import UserError
from raft_fast.evaluation.trained_on import read_trained_on
from raft_fast.serving.card import CARD_NAME, card_text
from raft_fast.serving.servers import serving_commands
from raft_fast.store.files import check_writable, is_leftover, locked, remove_leftovers
from raft_fast.store.outputs import MANIFEST_NAME, Outputs
from raft_fast.store.recipes import as_public_yaml
from raft_fast.store.trained import (
    base_as_trained,
    check_adapter,
    evaluation_in,
    evaluations_of,
    task_in,
    task_to_save,
    training_recipe,
)

if TYPE_CHECKING:
    from raft_fast.batch.tokenize import SequenceEncoder

logger = logging.getLogger(__name__)


class ExportConfig(Settings):
    """Merge an adapter into its model, as a folder that plain transformers loads."""

    adapter: Path
    """The adapter's folder."""
    output: Path
    """A new or empty folder."""
    model: str | None = None
    """The base model, if it is not where the adapter says."""
    chat_template: Path | None = None
    """A Jinja file to save in place of the adapter's, or the model's, own chat template."""
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    """Of the saved weights. The smaller ones round off part of what the adapter changed; the log says how much."""
    trust_remote_code: bool = False
    """Run the code that comes with the model."""
    evaluations: tuple[Path, ...] = ()
    """Folders from `eval` to show in the model card. By default, the adapter's in its run's folder, or beside that."""


def _rounding_error(adapted: Any, dtype: Any) -> float:
    """Returns what saving in `dtype` adds to the adapter's change to the weights, relative to that change."""
    from peft.tuners.lora import Linear

    error = 0.0
    change = 0.0
    for layer in adapted.modules():
        if isinstance(layer, Linear):
            delta = layer.get_delta_weight("default")
            merged = layer.weight + delta
            error += (merged.to(dtype) - merged).square().sum().item()
            change += delta.square().sum().item()
    return (error / change) ** 0.5 if change else 0.0


def _untie_if_adapted(model: Any) -> None:
    """An adapter may change the head and not the embeddings, or the reverse. They can then share no weight."""
    import torch

    head = model.get_output_embeddings()
    embeddings = model.get_input_embeddings()
    if not (isinstance(head, torch.nn.Linear) and isinstance(embeddings, torch.nn.Embedding)):
        head = getattr(head, "base_layer", None) or getattr(head, "original_module", head)
        head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _encoder_as_trained(config: ExportConfig) -> "SequenceEncoder":
    """Returns the encoder of the adapter's task, on the unquantised base model. Loads no weights."""
    as_trained = base_as_trained(config.adapter)
    base_model = config.model or as_trained.get("model")
    if not base_model:
        raise UserError(f"{config.adapter} does not name its base model; pass --model")
    if as_trained.get("quantize", "none") != "none":
        logger.info(
            "the adapter was trained on %s weights, and is merged into the original ones, so its answers may differ a "
            "little; `raft-fast eval --quantize none` measures them",
            as_trained["quantize"],
        )
    task = task_in(config.adapter) or Task.of(ModelConfig())
    settings = config.model_dump(include={"adapter", "chat_template", "trust_remote_code"})
    settings |= task.model_dump(include={"instruction", "instruction_position", "max_image_tokens"})
    encoder = ModelFit(ModelConfig(model=base_model, **settings), task).encoder
    encoder.family.refuse_if_quantised("export")
    return encoder


def _merged_model(config: ExportConfig, encoder: "SequenceEncoder") -> Any:
    """Merges in float32, and then rounds to the precision that was asked for."""
    import torch

    from raft_fast.model.generate import plain_generation_config
    from raft_fast.model.load import adapt, load_stock_model

    dtype = getattr(torch, config.precision)
    adapted = adapt(load_stock_model(encoder.family, torch.float32), config.adapter)
    if dtype != torch.float32:
        error = _rounding_error(adapted, dtype)
        logger.info("rounding to %s errs by %.0f%% of the adapter's change", dtype, 100 * error)
    _untie_if_adapted(adapted.get_base_model())
    try:
        merged = adapted.merge_and_unload(safe_merge=True).to(dtype)
    except (RuntimeError, ValueError) as error:  # peft's refusal of a kind of adapter, or of weights that are NaN
        raise UserError(f"{config.adapter} cannot be merged: {' '.join(str(error).split())}") from None
    merged.generation_config = plain_generation_config(merged, encoder.stop_token)  # so that it answers as in `eval`
    return merged


def _check_empty(folder: Path) -> None:
    check_writable("--output", folder)
    not_content = MANIFEST_NAME, ".lock", "lost+found"  # the last is in a new file system
    if any(path.name not in not_content and not is_leftover(path) for path in folder.glob("*")):
        raise UserError(f"{folder} is not empty; choose another --output")


def _evaluations(config: ExportConfig, base_model: str) -> list[dict[str, Any]]:
    if not config.evaluations:
        return evaluations_of(config.adapter, base_model)
    evaluations = []
    for folder in config.evaluations:
        metrics = evaluation_in(folder, config.adapter, base_model)
        if not metrics:
            measured = f"the weights in {config.adapter} on {base_model}"
            raise UserError(f"{folder} holds no evaluation of {measured}; `raft-fast eval` writes one")
        evaluations.append(metrics)
    return evaluations


def export(config: ExportConfig) -> None:
    """The folder is ready to publish: it holds no path of this machine, and no record of the training rows."""
    _check_empty(config.output)
    check_adapter(config.adapter)
    encoder = _encoder_as_trained(config)
    base_model = encoder.family.name
    evaluations = _evaluations(config, base_model)
    recipe = training_recipe(config.adapter)
    trained_on = read_trained_on(config.adapter)
    merged = _merged_model(config, encoder)

    with ExitStack() as stack:
        stack.enter_context(locked(config.output))
        _check_empty(config.output)  # again, since another command may have come first
        remove_leftovers(config.output)
        staging = stack.enter_context(Outputs("export").filling(config.output))
        merged.save_pretrained(staging)
        encoder.save(staging)
        if recipe:
            recipe = recipe.model_copy(update={"model": base_model})
            (staging / RECIPE_NAME).write_bytes(as_public_yaml(recipe))
        (task_to_save(encoder.task, recipe) if recipe else encoder.task).save(staging)
        card = card_text(staging, recipe, trained_on, evaluations, config.output.resolve().name, base_model)
        (staging / CARD_NAME).write_bytes(card.encode())
    logger.info("saved the merged model in %s. To serve it:", config.output)
    logger.info("  %s", "\n  ".join(serving_commands(config.output)))
    logger.info("%s has its prompt, and the commands for other servers", config.output / CARD_NAME)
