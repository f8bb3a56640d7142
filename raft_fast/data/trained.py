"""Returns the task of trained weights: the one that was saved with them, or one migrated from an earlier release."""

import logging
from contextlib import suppress
from pathlib import Path

from raft_fast.batch.task import TASK_NAME, Task, TemplateOptions
from raft_fast.config import RECIPE_NAME, ModelConfig, TrainConfig
from raft_fast.data.reading import Part, describe_paths, open_part
from raft_fast.data.rows import prompts_before_tasks
from raft_fast.data.sources import SPLIT_NAMES
from raft_fast.data.task import task_of
from raft_fast.errors import UserError
from raft_fast.store.recipes import training_recipe

logger = logging.getLogger(__name__)

_AS_RELEASED = TemplateOptions(framing="prompt")
_CLOCK_SLACK_SECONDS = 60  # between file servers, or between the files of one copy


def _check_unchanged(source: Path, recipe: Path) -> None:
    """Refuses a file, or a folder of classes, that was modified after the run: it may hold another task by now."""
    path = source if source.exists() else Path(str(source).rpartition(":")[0] or source)  # without its split
    paths = [path]
    if path.is_dir():
        paths += [child for child in path.iterdir() if child.name.lower() in SPLIT_NAMES]
    for each in filter(Path.exists, paths):
        if each.stat().st_mtime > recipe.stat().st_mtime + _CLOCK_SLACK_SECONDS:
            raise UserError(f"{each} has been modified since")


def _migrated(folder: Path, recipe: TrainConfig) -> Task:
    """Works the task out from the rows that the recipe names, read as they were then. Decodes no image."""
    base = Task.of(recipe).model_copy(update={"template": _AS_RELEASED})
    try:
        if recipe.data is None:
            raise UserError("its recipe names none")
        for source in recipe.data:
            _check_unchanged(source, folder / RECIPE_NAME)
        rows = prompts_before_tasks(open_part(Part(recipe.data), recipe), recipe.question)
        if not rows:
            raise UserError(f"no row of {describe_paths(recipe.data)} can be used")
    except UserError as error:
        logger.warning("warning: %s has no %s, and its training rows cannot be used: %s", folder, TASK_NAME, error)
        return base.model_copy(update={"question": recipe.question, "rows": "unknown"})
    logger.info("%s has no %s; its task is taken from %s", folder, TASK_NAME, describe_paths(recipe.data))
    return task_of(rows, base)


def task_in(folder: Path) -> Task | None:
    """Returns the task of an adapter, a checkpoint, a tuned model or an export. None if another tool trained it."""
    task = Task.load(folder)
    if task:
        return task
    recipe = training_recipe(folder)
    return _migrated(folder, recipe) if recipe else None


def trained_task(config: ModelConfig) -> Task | None:
    """Returns the task of --adapter, or else that of --model. None if neither has one."""
    task = task_in(config.adapter) if config.adapter else None
    return task or task_in(Path(config.model))


def template_of_run(checkpoints: Path) -> TemplateOptions:
    """Returns how the run that left these checkpoints uses the chat template: its framing and its date."""
    paths = sorted(checkpoints.glob(f"step-*/{TASK_NAME}"))
    for path in paths:
        with suppress(UserError):  # a damaged checkpoint is reported when the run resumes
            task = Task.load(path.parent)
            assert task is not None
            return task.template
    return TemplateOptions() if paths else _AS_RELEASED
