"""The commands, for programs and notebooks. A setting is a flag's name with underscores.

`data`, `eval_data` and `test_data` take a path, a list of rows or a `datasets.Dataset`. What the caller can put right
raises `UserError`. Progress goes to the logger "raft_fast".
"""

import logging
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from raft_fast.commands.settings import resolve
from raft_fast.commands.train import TrainResult
from raft_fast.config import TrainConfig
from raft_fast.data.in_memory import as_file, as_row, is_path
from raft_fast.engine.launcher import is_first_rank
from raft_fast.errors import UserError
from raft_fast.evaluation.settings import EvalConfig

Recipe = str | os.PathLike[str] | Mapping[str, Any] | None
Training = TypeVar("Training", bound=TrainConfig)


@contextmanager
def _as_a_command(settings: Mapping[str, Any], keeps_rows: bool = True) -> Iterator[dict[str, Any]]:
    """Yields the settings as a recipe would hold them. Meanwhile it logs, unless the program has set logging up."""
    logger = logging.getLogger("raft_fast")
    given = dict(settings)
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # DeepSpeed's calls
        if not logger.hasHandlers():
            stack.callback(logger.setLevel, logger.level)
            stack.callback(logger.handlers.clear)
            logger.addHandler(logging.StreamHandler())
            logger.setLevel(logger.level or (logging.INFO if is_first_rank() else logging.ERROR))
        for name, value in settings.items():
            if name in ("data", "eval_data", "test_data") and value is not None and not is_path(value):
                given[name] = stack.enter_context(as_file(value, name, keeps_rows))
            elif name in ("model", "teacher") and isinstance(value, os.PathLike):
                given[name] = os.fspath(value)
        yield given


@contextmanager
def _with_recipe(kind: type[Training], recipe: Recipe, settings: Mapping[str, Any]) -> Iterator[Training]:
    with ExitStack() as stack:
        given = stack.enter_context(_as_a_command(settings))
        if isinstance(recipe, str | os.PathLike):
            config = resolve(kind, given, Path(recipe))
        else:
            content = {name: value for name, value in (recipe or {}).items() if name not in given}
            config = resolve(kind, given, stack.enter_context(_as_a_command(content)))
        if config.data is None:
            raise UserError("no training data; pass data=, or set `data` in the recipe")
        yield config


def train(recipe: Recipe = None, **settings: Any) -> TrainResult:
    """Trains as `raft-fast train` does, or resumes. `settings` override the recipe, which is a YAML file or a dict.

    Returns the run's folder, the saved adapter or model, and the metrics of every step and validation.
    """
    from raft_fast.commands.train import run

    with _with_recipe(TrainConfig, recipe, settings) as config:
        return run(config)


def compare(recipe: Recipe = None, **settings: Any) -> dict[str, Any] | None:
    """Compares as `raft-fast compare` does, or resumes. Returns the `results` of comparison.json; a dry run, None."""
    from raft_fast.commands.compare import CompareConfig, run

    with _with_recipe(CompareConfig, recipe, settings) as config:
        return run(config)


def evaluate(**settings: Any) -> dict[str, Any]:
    """Evaluates as `raft-fast eval` does, on `data` and into the folder `output`. Returns what metrics.json holds."""
    from raft_fast.commands.eval import run

    with _as_a_command(settings) as given:
        return run(resolve(EvalConfig, given))


def predict(data: Any, **settings: Any) -> list[dict[str, Any]]:
    """Returns the lines of `raft-fast predict`, and writes them too if there is an `output`.

    `data` is a path, or a list of texts, of images or of rows. In a list, a string is a text and a `Path` a file.
    """
    from raft_fast.commands.predict import PredictConfig, predictions_for, run

    if isinstance(data, list | tuple) and not (data and all(isinstance(item, os.PathLike) for item in data)):
        data = list(map(as_row, data))
    with _as_a_command(settings | {"data": data}, keeps_rows=False) as given:
        if "output" in given:
            lines = run(resolve(PredictConfig, given))
        else:
            with tempfile.TemporaryDirectory() as folder:
                lines = predictions_for(resolve(PredictConfig, given | {"output": Path(folder, "predictions.jsonl")}))
    if not is_path(data):  # the rows' file is gone
        for line in lines:
            line["source"] = line["source"].replace(str(given["data"]), "data")
    return lines


def sample(**settings: Any) -> dict[str, Any]:
    """Samples as `raft-fast sample` does, from `teacher` on `data` into the file `output`. Returns the summary."""
    from raft_fast.commands.sample import SampleConfig, sample

    with _as_a_command(settings) as given:
        return sample(resolve(SampleConfig, given))


def export(**settings: Any) -> Path:
    """Merges `adapter` into its model as `raft-fast export` does. Returns the folder, `output`."""
    from raft_fast.commands.export import ExportConfig, export

    with _as_a_command(settings) as given:
        config = resolve(ExportConfig, given)
        export(config)
    return config.output
