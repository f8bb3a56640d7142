"""`raft-fast predict`: a model's answers to rows, or to images, that have none."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, PositiveInt
from tyro.conf import Suppress

from raft_fast.batch.example import Example
from raft_fast.batch.task import Task
from raft_fast.commands.answering import Answers, checked_task, local_answers, served_answers
from raft_fast.commands.inputs import Inputs, ModelFit
from raft_fast.config import Affects, AnswerFormat, DataPaths
from raft_fast.data.reading import read_without_answers
from raft_fast.engine.launcher import is_first_rank
from raft_fast.errors import UserError
from raft_fast.evaluation.replies import Prediction, known_answers, ranked_form, temperature_for, unlabelled_predictions
from raft_fast.evaluation.settings import EvalConfig
from raft_fast.judge import load_matcher
from raft_fast.store.files import check_writable, csv_file, json_lines
from raft_fast.store.outputs import Outputs

if TYPE_CHECKING:
    from raft_fast.engine.ranks import Ranks

logger = logging.getLogger(__name__)

_OUTPUTS = Outputs("predict")


class PredictConfig(EvalConfig):
    """Answer rows that have no answers, with a model: alone, with an adapter, or behind a server.

    An adapter brings its model. It, an export or a fully tuned model brings the question, the choices, the system
    prompt and the image size of its training. With --base-url, --model is the model's name on the server.
    """

    data: DataPaths
    """The rows: files, images, folders of images or Hub names."""
    output: Path
    """A .jsonl or .csv file, with a line for each row. After a kill, the same command resumes."""
    overwrite: bool = False
    """Replace earlier predictions in that file."""
    choices: Annotated[tuple[str, ...] | None, Affects.ROWS] = None
    """The choices of rows that have none of their own; none given means an open question."""
    max_new_tokens: PositiveInt | None = None
    """The longest reply. By default 32 tokens more than the longest choice; or else 256, and 1024 with reasoning."""
    min_confidence: Annotated[Annotated[float, Field(gt=0, le=1)] | None, Affects.NOTHING] = None
    """Leave a prediction null if its confidence is lower. The weights need a temperature, from held-out rows."""
    generate: Suppress[bool] = True
    matcher: Suppress[str | None] = None
    answer_format: Suppress[AnswerFormat] = "auto"


def _check_free(config: PredictConfig) -> None:
    path = config.output
    if path.is_dir() or path.suffix.lower() not in (".jsonl", ".csv"):
        raise UserError(f"--output {path}: name a JSON Lines or CSV file, such as predictions.jsonl")
    check_writable("--output", path.parent)
    _OUTPUTS.check_replaceable(path, inputs=config.data)
    if path.exists() and not config.overwrite:
        raise UserError(f"{path} already holds predictions; choose another --output, or pass --overwrite")


def _check_confidences(config: PredictConfig, task: Task | None, rows: Sequence[Example]) -> None:
    """Refuses --min-confidence unless every row will have a confidence."""
    if task is None or task.temperature is None:
        raise UserError(
            "--min-confidence needs weights with a temperature, which `train --eval-data` and `compare` fit"
        )
    form = ranked_form(config, task, config.reasoning)
    if form is None or config.base_url is not None:
        raise UserError("--min-confidence needs ranked answers, so not --base-url, --decode free or --reasoning")
    for row in rows:
        if not known_answers(row, form) or temperature_for(row, task) is None:
            raise UserError(f"{row.source}: --min-confidence needs the temperature's own question and classes")


def _read_rows(config: PredictConfig, task: Task | None, fit: ModelFit | None = None) -> list[Example]:
    rows = read_without_answers(config.data, config, task, config.choices, fit)
    if config.min_confidence:
        _check_confidences(config, task, rows)
    asked = (task or Task()).user_text(rows[0], is_trace=False)
    logger.info("%s rows; %s is asked:\n%s", f"{len(rows):,}", rows[0].source, asked)
    return rows


def read_questions(config: PredictConfig) -> Inputs:
    """Returns the rows for a local model as `held_out`, with empty answers. Loads no weights."""
    _check_free(config)
    task = checked_task(config)
    fit = ModelFit(config, task)
    return Inputs([], _read_rows(config, task, fit), load_matcher(None), fit.encoder)


def _as_csv(rows: Sequence[Example], predictions: Sequence[Prediction]) -> bytes:
    """Returns a table with each row's text, or its images, beside its prediction."""
    table: list[list[object]] = [["id", "input", "prediction", "confidence"]]
    for row, line in zip(rows, predictions, strict=True):
        text = row.question.removesuffix(row.task_question or "").removesuffix("\n\n")
        parts = [*(str(image.path) for image in row.images), text]
        table.append([row.id, "\n".join(filter(None, parts)), line["prediction"], line["confidence"]])
    return csv_file(table)


def _save(config: PredictConfig, answers: Answers) -> list[Prediction]:
    _check_free(config)  # again, since answering may have taken hours
    predictions = unlabelled_predictions(answers.rows, answers.replies)
    n_cut_off = sum(line["cut_off"] for line in predictions)
    if n_cut_off:
        logger.warning("warning: %d replies were cut off; raise --max-new-tokens", n_cut_off)
    n_unread = sum(line["prediction"] is None for line in predictions)
    if n_unread:
        logger.warning("warning: %d replies name no answer or no one choice; their prediction is null", n_unread)
    if config.min_confidence:
        unsure = [line for line in predictions if line["confidence"] < config.min_confidence]
        for line in unsure:
            line["prediction"] = None
        logger.info("%s predictions are under --min-confidence, and null", f"{len(unsure):,}")

    is_csv = config.output.suffix.lower() == ".csv"
    _OUTPUTS.commit({config.output: _as_csv(answers.rows, predictions) if is_csv else json_lines(predictions)})
    return predictions


def predict(config: PredictConfig, inputs: Inputs, ranks: "Ranks", show_progress: bool = False) -> list[Prediction]:
    """Writes a local model's prediction for each row, or resumes. Returns them on every rank."""
    with local_answers(config, inputs, config.output, ranks, show_progress, likelihoods=False) as answers:
        return ranks.on_first(lambda: _save(config, answers))


def _predict_served(config: PredictConfig) -> list[Prediction]:
    _check_free(config)
    task = checked_task(config)
    with served_answers(config, task, _read_rows(config, task), config.output) as answers:
        return _save(config, answers)


def predictions_for(config: PredictConfig) -> list[Prediction]:
    if config.base_url is not None:
        return _predict_served(config)
    inputs = read_questions(config)  # before torch is imported, so that an error in the data does not wait for it
    from raft_fast.engine.ranks import join_ranks

    with join_ranks() as ranks:
        return predict(config, inputs, ranks, show_progress=is_first_rank())


def run(config: PredictConfig) -> list[Prediction]:
    predictions = predictions_for(config)
    logger.info("saved %s predictions in %s", f"{len(predictions):,}", config.output)
    return predictions
