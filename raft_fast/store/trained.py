"""What a folder of trained weights says about itself: its base model, its recipe, its task and its evaluations."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from raft_fast.batch.task import PROMPT_SETTINGS, TASK_NAME, Task, TemplateOptions
from raft_fast.config import RECIPE_NAME, ModelConfig, ObjectiveConfig, TrainConfig
from raft_fast.errors import UserError
from raft_fast.objectives import OBJECTIVES
from raft_fast.store import fingerprints
from raft_fast.store.migration import upgraded
from raft_fast.store.recipes import read_recipe

logger = logging.getLogger(__name__)

METRICS_NAME = "metrics.json"  # of an evaluation

_BEFORE_TASKS = TemplateOptions(framing="prompt")  # the chat format of the releases that saved no task


def check_adapter(folder: Path) -> None:
    """Raises a UserError unless the folder holds an adapter whose weights are all there."""
    _check_adapter_files(folder)
    weights = folder / "adapter_model.safetensors"
    try:
        safe_open(weights, "numpy")
    except SafetensorError as error:
        remedy = "copy it again, or give another --adapter, such as one of the run's checkpoints"
        raise UserError(f"{weights} is damaged or cut short ({error}); {remedy}") from None


def _check_adapter_files(folder: Path) -> None:
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        if not (folder / name).is_file():
            hint = f"; did you mean {folder / 'adapter'}?" if (folder / "adapter" / name).is_file() else ""
            raise UserError(f"{folder}: not an adapter; it has no {name}{hint}")


def training_recipe(folder: Path) -> TrainConfig | None:
    """Returns the recipe that trained the folder's weights, or None if another tool did."""
    if not (folder / RECIPE_NAME).is_file():
        return None
    return read_recipe(folder / RECIPE_NAME)


def trained_folder(config: ModelConfig) -> Path | None:
    """Returns the adapter's folder, or else the model's if raft_fast tuned or exported it."""
    if config.adapter:
        return config.adapter
    if Path(config.model, RECIPE_NAME).is_file() or Path(config.model, TASK_NAME).is_file():
        return Path(config.model)
    return None


def answers_with_reasoning(recipe: ObjectiveConfig) -> bool:
    """Only CoT fine-tuning is meant to reason when it is used."""
    return OBJECTIVES[recipe.objective].traces == "positive"


def task_to_save(task: Task, recipe: ObjectiveConfig) -> Task:
    """Returns the task with all that prompting needs from the recipe, which a published folder may lack."""
    ranks = task.ranks if OBJECTIVES[recipe.objective].imitates == "answer" else None
    return task.model_copy(update={"reasoning": answers_with_reasoning(recipe), "ranks": ranks})


def prompt_as_trained(folder: Path) -> dict[str, Any]:
    """Returns the settings that prompt an adapter, a tuned model or an export as it was trained."""
    settings = {}
    recipe = training_recipe(folder)
    if recipe:
        settings = recipe.model_dump(include=PROMPT_SETTINGS) | {"reasoning": answers_with_reasoning(recipe)}
    task = Task.load(folder)
    if task:
        settings |= task.model_dump(include={"reasoning", *PROMPT_SETTINGS}, exclude_none=True)
    return settings


def base_as_trained(adapter: Path) -> dict[str, Any]:
    """Returns the adapter's `model` and `quantize`, as far as it records them."""
    recipe = training_recipe(adapter)
    if recipe is None or not recipe.full_fine_tuning:
        _check_adapter_files(adapter)
    if recipe:
        return recipe.model_dump(include={"model", "quantize"})
    try:
        model = json.loads((adapter / "adapter_config.json").read_bytes()).get("base_model_name_or_path")
    except (ValueError, AttributeError) as error:
        raise UserError(f"{adapter / 'adapter_config.json'}: not a valid JSON object: {error}") from None
    return {"model": model} if model else {}


def task_in(folder: Path) -> Task | None:
    """Returns the task of an adapter, a checkpoint, a tuned model or an export. None if another tool trained it.

    The first releases saved no task, and no checksum by which their training rows could be verified. Their weights
    keep their chat format, their instruction and any --question, and their choices are unknown.
    """
    task = Task.load(folder)
    recipe = None if task else training_recipe(folder)
    if recipe is None:
        return task
    logger.info("%s has no %s; rows without a question or choices need --question and --choices", folder, TASK_NAME)
    return Task(question=recipe.question, rows="unknown", template=_BEFORE_TASKS).with_settings(recipe)


def trained_task(config: ModelConfig) -> Task | None:
    """Returns the task of --adapter, or else that of --model. None if neither has one."""
    if config.adapter is None:
        return task_in(Path(config.model))
    task = task_in(config.adapter)
    if task is None and (task := task_in(Path(config.model))):  # another tool's adapter, on a model of ours
        return task.model_copy(update={"ranks": None, "temperature": None})
    return task


def template_of_run(checkpoints: Path) -> TemplateOptions:
    """Returns how the run that left these checkpoints uses the chat template: its framing and its date."""
    paths = sorted(checkpoints.glob(f"step-*/{TASK_NAME}"))
    for path in paths:
        with suppress(UserError):  # a damaged checkpoint is reported when the run resumes
            task = Task.load(path.parent)
            assert task is not None
            return task.template
    return TemplateOptions() if paths else _BEFORE_TASKS


def _ran_model(fingerprint: dict[str, Any], model: str) -> bool:
    return upgraded(fingerprint, model)["model_checksum"] == fingerprints.of_model(model)


def measures(metrics: dict[str, Any], trained: Path, base_model: str | None = None) -> bool:
    """Returns whether the evaluation ran these very weights, wherever they were then, and on that base if given."""
    fingerprint = metrics.get("fingerprint", {})
    if "model_checksum" not in fingerprint:  # a server answered, or an earlier release recorded no checksum
        return False
    if not (trained / "adapter_model.safetensors").is_file():
        return not fingerprint["adapter"] and _ran_model(fingerprint, str(trained))
    if not str(fingerprint["adapter"]).endswith(fingerprints.of_adapter_weights(trained)):
        return False
    return base_model is None or _ran_model(fingerprint, base_model)


def evaluation_in(folder: Path, trained: Path, base_model: str) -> dict[str, Any] | None:
    """Returns the content of the folder's metrics.json if it measures those weights on that base, and else None."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):  # another tool's file
        metrics = json.loads((folder / METRICS_NAME).read_bytes())
        if measures(metrics, trained, base_model):
            return metrics
    return None


def evaluations_of(trained: Path, base_model: str) -> list[dict[str, Any]]:
    """Returns the evaluations of these weights that stand in their run's folder, or beside that."""
    run = trained.resolve().parent
    paths = {*run.glob(f"*/{METRICS_NAME}"), *run.parent.glob(f"*/{METRICS_NAME}")}
    found = [evaluation_in(path.parent, trained, base_model) for path in sorted(paths)]
    return list(filter(None, found))
