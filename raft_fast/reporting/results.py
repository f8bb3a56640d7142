"""Finds and reads the runs and evaluations in folders."""

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from raft_fast.config import Affects, TrainConfig, unused_settings
from raft_fast.data.formats import read_text
from raft_fast.errors import UserError
from raft_fast.objectives import OBJECTIVES
from raft_fast.store.outputs import Outputs
from raft_fast.store.recipes import FORMAT_VERSION, portable_settings, read_recipe
from raft_fast.store.trained import answers_with_reasoning, training_recipe

logger = logging.getLogger(__name__)

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Result:
    """One evaluation, or one run's curves."""

    path: Path
    recipe: TrainConfig | None  # None without an adapter of ours
    data: str
    method: str
    settings: dict[str, Any]  # those that make a method
    metrics: dict[str, Any]  # of a run: "train" and "validation", each a list of steps
    data_checksum: str | None  # of the test set's content. Runs, and evaluations by release 0.1.0, have none.
    rows_digest: str | None  # of the ids and answers in its predictions. None if those are lost.
    # Checksums of the "training rows", the "model", the "matcher" and the "judge", where the result has stored them.
    content: dict[str, str] = field(default_factory=dict)

    @property
    def decode(self) -> str | None:
        """How the rows were answered. Earlier releases, which did not store it, decoded freely."""
        if self.metrics.get("accuracy") is None:
            return None
        return self.metrics.get("decode", "free")


def grouped(results: Iterable[Result], key: Callable[[Result], Key]) -> dict[Key, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return dict(groups)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Returns the value of each line of JSON. A last line that is still being written is left for next time."""
    if not path.exists():
        return []
    values = []
    for number, line in enumerate(read_text(path).split("\n")[:-1], 1):
        if not line.strip():
            continue
        try:
            values.append(json.loads(line))
        except ValueError as error:
            raise UserError(f"{path}:{number}: not valid JSON: {error}") from None
    return values


def _rows_digest(predictions: Path | None) -> str | None:
    if not (predictions and predictions.is_file()):
        return None
    try:
        rows = sorted(json.dumps([row["id"], row["answer"]]) for row in read_lines(predictions))
    except (UserError, KeyError, TypeError):
        return None
    return hashlib.sha256("".join(rows).encode()).hexdigest()


def _as_one(paths: str | list[str] | None) -> str:
    """Returns one path that stands for several: the first, with the others' names joined to its own."""
    if not isinstance(paths, list):
        return paths or "unrecorded data"
    return " + ".join([str(Path(paths[0]).with_suffix("")), *(Path(path).name for path in paths[1:])])


def _method(recipe: TrainConfig) -> str:
    title = OBJECTIVES[recipe.objective].title
    if recipe.label or not recipe.adapter:
        return recipe.label or title
    earlier = training_recipe(recipe.adapter)
    if earlier:
        return f"{title} (after {OBJECTIVES[earlier.objective].title})"
    return f"{title} (2-stage)"


def method_settings(recipe: TrainConfig | None) -> dict[str, Any]:
    """Returns the settings in which two runs must agree to be seeds of one method. Unused ones are left out."""
    if not recipe:
        return {}
    objective = OBJECTIVES[recipe.objective]
    left_out = {"seed", "eval_data", "adapter"}  # each seed may start from an adapter of its own
    left_out.update(unused_settings(recipe.objective))
    if not objective.prefers:
        left_out.add("beta")
    if not (objective.prefers and objective.imitates == "answer"):
        left_out.add("unpaired")
    if recipe.adapter or recipe.full_fine_tuning:
        left_out.update(["lora_rank", "lora_alpha"])
    every = portable_settings(recipe)  # with the objective's usual beta, if none was given
    every["data"] = _as_one(every["data"])
    names = ["beta", *recipe.affecting(Affects.MODEL | Affects.TRAINING | Affects.ROWS)]
    return {name: every[name] for name in names if name not in left_out}


def _read_run(folder: Path) -> Result:
    recipe = read_recipe(folder / "config.yaml")
    metrics = {
        "train": read_lines(folder / "metrics.jsonl"),
        "validation": read_lines(folder / "validation_metrics.jsonl"),
    }
    digest: str | None = ""
    if recipe.eval_data or metrics["validation"]:
        digest = _rows_digest(min(folder.glob("predictions/step-*.jsonl"), default=None))
    settings = portable_settings(recipe)
    data = _as_one(settings["eval_data"] or settings["data"])
    return Result(folder, recipe, data, _method(recipe), method_settings(recipe), metrics, None, digest)


def _evaluated_method(settings: dict[str, Any], recipe: TrainConfig | None) -> str:
    if settings.get("base_url"):
        method = f"{settings['model']}, served at {settings['base_url']}"
    elif recipe:
        method = _method(recipe)
        folder = Path(settings["adapter"] or settings["model"]).name
        if folder == "best" or folder.startswith("step-"):
            method += f", {folder}"
        if not (settings["adapter"] or recipe.full_fine_tuning):
            method += ", merged"
    elif settings["adapter"]:
        method = f"{Path(settings['model']).name} + {settings['adapter']}"
    else:
        method = f"{Path(settings['model']).name}, no adapter"
    usually_reasons = recipe is not None and answers_with_reasoning(recipe)
    if settings["reasoning"] == usually_reasons:
        return method
    if settings["reasoning"]:
        return f"{method}, with reasoning"
    return f"{method}, direct"


def _content(metrics: dict[str, Any], is_tuned_model: bool) -> dict[str, str]:
    fingerprint = metrics.get("fingerprint", {})
    checksums = {"training rows": metrics.get("training_rows"), "matcher": fingerprint.get("matcher_checksum")}
    if metrics.get("accuracy") is not None:
        checksums["judge"] = fingerprint.get("judge_checksum", "an earlier release's")
    if not is_tuned_model:  # each seed has its own
        checksums["model"] = fingerprint.get("model_checksum")
    return {name: checksum for name, checksum in checksums.items() if checksum}


def _read_evaluation(path: Path) -> Result:
    try:
        metrics = json.loads(path.read_bytes())
        if metrics["format_version"] != FORMAT_VERSION:
            raise ValueError(f"its format is {metrics['format_version']}, and this release reads {FORMAT_VERSION}")
        asked = metrics["settings"]
        recipe = TrainConfig.model_validate(metrics["training"]) if metrics["training"] else None
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path}: cannot be read as an evaluation: {error}") from None
    settings = method_settings(recipe)
    as_trained = dict(settings)
    is_tuned_model = recipe is not None and not asked["adapter"]
    if is_tuned_model:
        as_trained["model"] = asked["model"]  # its own folder
    for name in TrainConfig.affecting(Affects.MODEL | Affects.REPLIES | Affects.VERDICTS):
        if name in asked and name not in ("adapter", "generate", "decode") and asked[name] != as_trained.get(name):
            settings[f"evaluation_{name}"] = asked[name]
    return Result(
        path=path.parent,
        recipe=recipe,
        data=_as_one(asked["data"]),
        method=_evaluated_method(asked, recipe),
        settings=settings,
        metrics=metrics,
        data_checksum=metrics.get("data_checksum"),
        rows_digest=_rows_digest(path.with_name("predictions.jsonl")),
        content=_content(metrics, is_tuned_model),
    )


def _read(path: Path) -> Result | None:
    """Returns the result that a metrics.json or a metrics.jsonl stands for, or None if it is not one of ours."""
    if path.suffix == ".json":
        if Outputs("eval").knows(path):
            return _read_evaluation(path)
        logger.warning("skipped %s: not written by `raft-fast eval`", path)
        return None
    folder = path.parent
    if Outputs("train").knows(folder / "config.yaml"):
        return _read_run(folder)
    is_in_a_run = folder.parent.name == "checkpoints" and Outputs("train").knows(folder.parents[1] / "config.yaml")
    if not (is_in_a_run or (folder / "checkpoint.json").exists()):  # a checkpoint holds a copy
        logger.warning("skipped %s: no config.yaml of `raft-fast train` is beside it", path)
    return None


def find_results(folders: Sequence[Path]) -> tuple[list[Result], list[Result]]:
    """Returns the evaluations and the runs in these folders, at any depth. Other tools' files are named and skipped."""
    found: dict[Path, Result | None] = {}  # by file, since one folder may lie in another
    for folder in folders:
        paths = {path.resolve() for path in [*folder.rglob("metrics.json"), *folder.rglob("metrics.jsonl")]}
        for path in sorted(paths - found.keys()):
            found[path] = _read(path)
        if not any(found[path] for path in paths):
            raise UserError(f"{folder}: holds no run (metrics.jsonl) and no evaluation (metrics.json)")
    evaluations = []
    runs = []
    for path in sorted(found):
        result = found[path]
        if result and path.suffix == ".json":
            evaluations.append(result)
        elif result:
            runs.append(result)
    return evaluations, runs
