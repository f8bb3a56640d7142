"""`raft-fast predict`: a model's answers to rows, or to images, that have none."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import PositiveInt
from tyro.conf import Suppress

from raft_fast import recipes
from raft_fast.batch.example import MOST_CHOICES, Example
from raft_fast.commands.eval import parse_as_trained
from raft_fast.config import AnswerFormat, DataPaths
from raft_fast.data.reading import TEST, read_rows, report_bad_rows
from raft_fast.data.unlabelled import Task, task_of
from raft_fast.engine.launcher import is_first_rank
from raft_fast.errors import UserError
from raft_fast.evaluation.settings import EvalConfig
from raft_fast.files import check_writable, write_json_lines
from raft_fast.inputs import ModelFit

if TYPE_CHECKING:
    from raft_fast.batch.tokenize import SequenceEncoder
    from raft_fast.engine.ranks import Ranks

logger = logging.getLogger(__name__)

_FIELDS = ["id", "source", "prediction", "output", "output_tokens", "cut_off"]


class PredictConfig(EvalConfig):
    """Answer rows that have no answers, with a model alone or with an adapter.

    An adapter brings its model, its image size, and the question and choices that all its training rows had.
    """

    data: DataPaths
    """The rows: files, images, folders of images or Hub names."""
    output: Path
    """A JSON Lines file, with a line for each row."""
    overwrite: bool = False
    """Replace earlier predictions in that file."""
    choices: tuple[str, ...] | None = None
    """The choices of rows that have none of their own; none given means an open question."""
    max_new_tokens: PositiveInt | None = None
    """The longest reply. By default 32 tokens more than the longest choice; or else 256, and 1024 with reasoning."""
    generate: Suppress[bool] = True
    matcher: Suppress[str | None] = None
    answer_format: Suppress[AnswerFormat] = "auto"


def parse(arguments: Sequence[str], program: str) -> PredictConfig:
    return parse_as_trained(PredictConfig, arguments, program)


def _holds_predictions(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return all(list(json.loads(line)) == _FIELDS for line in file)
    except (OSError, ValueError, TypeError):
        return False


def _check_free(config: PredictConfig) -> None:
    path = config.output
    if path.is_dir() or path.suffix.lower() != ".jsonl":
        raise UserError(f"--output {path}: name a JSON Lines file, such as predictions.jsonl")
    check_writable("--output", path.parent)
    if not path.exists():
        return
    if any(source.exists() and path.samefile(source) for source in config.data):
        raise UserError(f"{path} is an input of this command; choose another --output")
    if not _holds_predictions(path):
        raise UserError(f"`raft-fast predict` did not write {path}; move that away, or choose another --output")
    if not config.overwrite:
        raise UserError(f"{path} already holds predictions; choose another --output, or pass --overwrite")


def _task(config: PredictConfig) -> Task:
    """Returns the question and the choices for rows without their own: the flags', or else those of training."""
    trained, folder = Task(), recipes.trained_folder(config)
    recipe = recipes.training_recipe(folder) if folder else None
    if recipe and recipe.data and (config.question is None or config.choices is None):
        try:
            trained = task_of(recipe.data, recipe)
        except UserError as error:
            logger.warning(
                "warning: the training rows cannot be read (%s); if they all had one question or the same choices, "
                "give those as --question and --choices",
                error,
            )
    return Task(config.question or trained.question, trained.choices if config.choices is None else config.choices)


def read_questions(config: PredictConfig) -> tuple[list[Example], "SequenceEncoder"]:
    """Returns the rows, with empty answers, and the model's encoder. Loads no weights."""
    _check_free(config)
    if config.adapter:
        recipes.check_adapter(config.adapter)
    task, fit = _task(config), ModelFit(config)
    if len(task.choices) > MOST_CHOICES:
        raise UserError(f"{len(task.choices)} --choices, and the limit is {MOST_CHOICES}; list them in --question")
    reading_settings = config.model_copy(update={"question": task.question})
    reading = read_rows(config.data, reading_settings, TEST, lambda row: fit(task.asked(row)), needs_answers=False)
    report_bad_rows([reading], config.skip_bad_rows)
    rows = list(map(task.asked, reading.good))
    logger.info("%s rows; %s is asked:\n%s", f"{len(rows):,}", rows[0].source, rows[0].question_with_choices)
    return rows, fit.encoder


def predict_rows(
    config: PredictConfig,
    rows: Sequence[Example],
    encoder: "SequenceEncoder",
    ranks: "Ranks",
    show_progress: bool = False,
) -> list[dict[str, Any]]:
    """Writes a prediction for each row, and returns them on every rank."""
    from tqdm import tqdm

    from raft_fast.engine.start import start
    from raft_fast.evaluation.predictions import answer_rows

    engine = start(config, encoder, rows, ranks, kept={})
    with tqdm(total=len(rows), desc="predicting", unit="row", disable=not show_progress) as progress:
        predictions = answer_rows(engine, encoder, rows, config, config.reasoning, progress.update)

    def write() -> None:
        _check_free(config)  # again, since that may have taken hours
        write_json_lines(config.output, predictions)

    ranks.on_first(write)
    if n_cut_off := sum(row["cut_off"] for row in predictions):
        logger.warning("warning: %d replies were cut off; raise --max-new-tokens", n_cut_off)
    if n_unread := sum(row["prediction"] is None for row in predictions):
        logger.warning("warning: %d replies name no answer or no one choice; their prediction is null", n_unread)
    logger.info("saved %s predictions in %s", f"{len(predictions):,}", config.output)
    return predictions


def run(config: PredictConfig) -> list[dict[str, Any]]:
    rows, encoder = read_questions(config)
    from raft_fast.engine.ranks import join_ranks

    with join_ranks() as ranks:
        return predict_rows(config, rows, encoder, ranks, show_progress=is_first_rank())
