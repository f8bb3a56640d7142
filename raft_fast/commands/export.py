"""`raft-fast export`: merges an adapter into a model that plain transformers loads."""

import gc
import logging
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from raft_fast.batch.example import Turn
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
    from torch import Tensor

    from raft_fast.batch.tokenize import SequenceEncoder

logger = logging.getLogger(__name__)

_PROMPT = "Which is larger, a whale or a mouse? Say why."
_MOST_DIFFERENCE = 1e-3  # of two float32 passes' logits, relative to their norm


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
    if isinstance(head, torch.nn.Linear) and isinstance(model.get_input_embeddings(), torch.nn.Embedding):
        return
    for layer in head.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(layer.weight.clone(), requires_grad=False)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _logits(model: Any, encoder: "SequenceEncoder") -> "Tensor":
    """Returns the logits at each token of one prompt."""
    import torch

    prompt = encoder.chat.tokenize(encoder.chat.prompt([Turn("user", _PROMPT)]))
    with torch.no_grad():
        logits = model.eval()(input_ids=torch.tensor([prompt]), use_cache=False).logits
    return logits.nan_to_num(0, 0, 0).clamp(min=-1e4)  # some models rule tokens out


def _check_same(logits: "Tensor", expected: "Tensor", adapter: Path) -> None:
    difference = (logits - expected).norm() / expected.norm()
    if difference > _MOST_DIFFERENCE:
        raise UserError(
            f"{adapter} cannot be merged: the merged model's logits differ from its own by {difference:.1%}"
        )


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


def _save_merged(config: ExportConfig, encoder: "SequenceEncoder", folder: Path) -> "Tensor":
    """Merges in float32, and saves the weights in --precision. Returns the `_logits` that they must give."""
    import torch

    from raft_fast.model.generate import plain_generation_config
    from raft_fast.model.load import adapt, load_stock_model

    dtype = getattr(torch, config.precision)
    adapted = adapt(load_stock_model(encoder.family, torch.float32), config.adapter)
    expected = _logits(adapted, encoder)
    if dtype != torch.float32:
        error = _rounding_error(adapted, dtype)
        logger.info("rounding to %s errs by %.0f%% of the adapter's change", dtype, 100 * error)
    _untie_if_adapted(adapted.get_base_model())
    try:
        merged = adapted.merge_and_unload(safe_merge=True)
    except (RuntimeError, ValueError) as error:  # peft's refusal of a kind of adapter, or of weights that are NaN
        raise UserError(f"{config.adapter} cannot be merged: {' '.join(str(error).split())}") from None
    if dtype != torch.float32:  # rounding could hide a fault, so the merge is checked before it, and the files after
        _check_same(_logits(merged, encoder), expected, config.adapter)
        for value in merged.state_dict().values():
            if value.is_floating_point():
                value.copy_(value.to(dtype))
        expected = _logits(merged, encoder)
    merged.generation_config = plain_generation_config(merged, encoder.stop_token)  # so that it answers as in `eval`
    merged.to(dtype).save_pretrained(folder)
    return expected


def _check_saved(config: ExportConfig, encoder: "SequenceEncoder", folder: Path, expected: "Tensor") -> None:
    """Loads the folder, which must give the `expected` logits."""
    import torch

    from raft_fast.families import load_family
    from raft_fast.model.load import load_stock_model

    gc.collect()  # two copies of the model may not fit
    family = load_family(str(folder), encoder.task.max_image_tokens, config.trust_remote_code)
    _check_same(_logits(load_stock_model(family, torch.float32), encoder), expected, config.adapter)


def _check_empty(folder: Path) -> None:
    check_writable("--output", folder)
    not_content = MANIFEST_NAME, ".lock", "lost+found"  # the last is in a new file system
    if any(path.name not in not_content and not is_leftover(path) for path in folder.glob("*")):
        raise UserError(f"{folder} is not empty; choose another --output")


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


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

    with ExitStack() as stack:
        if not config.output.exists():
            stack.callback(_remove_if_empty, config.output)  # the lock makes it
        stack.enter_context(locked(config.output))
        _check_empty(config.output)  # again, since another command may have come first
        remove_leftovers(config.output)
        staging = stack.enter_context(Outputs("export").filling(config.output))
        expected = _save_merged(config, encoder, staging)
        encoder.save(staging)
        _check_saved(config, encoder, staging, expected)
        if recipe:
            recipe = recipe.model_copy(update={"model": base_model})
            (staging / RECIPE_NAME).write_bytes(as_public_yaml(recipe))
        (task_to_save(encoder.task, recipe) if recipe else encoder.task).save(staging)
        card = card_text(staging, recipe, trained_on, evaluations, config.output.resolve().name, base_model)
        (staging / CARD_NAME).write_bytes(card.encode())
    logger.info("saved the merged model in %s. To serve it:", config.output)
    logger.info("  %s", "\n  ".join(serving_commands(config.output)))
    logger.info("%s has its prompt, and the commands for other servers", config.output / CARD_NAME)
