"""Finds runs and evaluations in folders, and gives each a method's and a data set's name."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from raft_fast.adapters import answers_with_reasoning
from raft_fast.config import TrainConfig
from raft_fast.data.text import read_text
from raft_fast.errors import UserError
from raft_fast.objectives import OBJECTIVES
from raft_fast.recipes import FORMAT_VERSION, portable_settings, read_recipe

# Settings that are always part of a method's name, unless they have their default.
_VARIANTS = "without", "swap_pairs", "negatives", "instruction"
# Settings that do not make another method: where things lie, what is reported, and how the work is carried out.
_INCIDENTAL = {
    *("seed", "data", "adapter", "output", "overwrite", "label", "log_to", "save_every", "eval_data", "eval_every"),
    *("best_by", "generate", "max_new_tokens", "generation_batch_size", "matcher", "micro_batch_tokens"),
    *("image_cache_mb", "attention", "loss_backend", "startup_check", "activation_checkpointing"),
    *("zero_persistence_threshold", "zero_reuse_distance", "zero_prefetch"),
}


@dataclass(frozen=True)
class Result:
    """One evaluation, or one run's curves."""

    path: Path
    recipe: TrainConfig | None  # None without an adapter of ours
    data: str
    method: str
    metrics: dict[str, Any]  # of a run: "train" and "validation", each a list of steps


def _read_steps(path: Path) -> list[dict[str, Any]]:
    """A last line that is still being written is left for next time."""
    steps = []
    for number, line in enumerate(read_text(path).split("\n")[:-1] if path.exists() else (), 1):
        try:
            steps += [json.loads(line)] if line.strip() else []
        except ValueError as error:
            raise UserError(f"{path}:{number}: not valid JSON: {error}") from None
    return steps


def _method(recipe: TrainConfig) -> str:
    return recipe.label or OBJECTIVES[recipe.objective].title + " (2-stage)" * bool(recipe.adapter)


def _read_run(folder: Path) -> Result:
    recipe = read_recipe(folder / "config.yaml")
    curves = {"train": "metrics.jsonl", "validation": "validation_metrics.jsonl"}
    metrics = {name: _read_steps(folder / file) for name, file in curves.items()}
    return Result(folder, recipe, str(recipe.eval_data or recipe.data), _method(recipe), metrics)


def _read_evaluation(path: Path) -> Result:
    try:
        metrics = json.loads(read_text(path))
        if metrics["format_version"] != FORMAT_VERSION:
            raise ValueError(f"its format is {metrics['format_version']}, and this release reads {FORMAT_VERSION}")
        settings, recipe = metrics["settings"], metrics["training"] and TrainConfig.model_validate(metrics["training"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path}: not an evaluation by `raft-fast eval`: {error}") from None
    if not recipe:
        model = Path(settings["model"]).name
        method = f"{model} + {settings['adapter']}" if settings["adapter"] else f"{model}, no adapter"
    else:
        name = Path(settings["adapter"]).name
        method = _method(recipe) + (f", {name}" if name == "best" or name.startswith("step-") else "")
    if settings["reasoning"] != bool(recipe and answers_with_reasoning(recipe)):
        method += ", with reasoning" if settings["reasoning"] else ", direct"
    return Result(path.parent, recipe, settings["data"], method, metrics)


def _groups(results: Sequence[Result]) -> list[list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[result.method, result.data].append(result)
    return list(groups.values())


def _short_paths(paths: Sequence[str]) -> dict[str, str]:
    """Without the folders, and the file's name, that all have in common."""
    bare = {path: Path(path).with_suffix("") for path in paths}
    if len({path.name for path in bare.values()}) == 1 and len(bare) > 1:
        bare = {path: short.parent for path, short in bare.items()}
    common = os.path.commonpath([short.absolute().parent for short in bare.values()])
    common = common if len(bare) > 1 else str(Path(common).parent)
    return {path: str(short.absolute().relative_to(common)) for path, short in bare.items()}


def _named(results: Sequence[Result]) -> list[Result]:
    """Results get one name only if they differ in nothing but the seed, so that no others are averaged."""
    named = []
    for group in _groups(results):
        recipes = [portable_settings(result.recipe) for result in group if result.recipe]
        differing = {key for recipe in recipes for key in recipe.keys() - _INCIDENTAL if recipe[key] != recipes[0][key]}
        for result in group:
            settings = portable_settings(result.recipe) if result.recipe else {}
            variants = {key for key in _VARIANTS if settings and settings[key] != TrainConfig.model_fields[key].default}
            shown = differing | (set() if settings.get("label") else variants)
            parts = [f"{key.replace('_', ' ')} {settings[key] or 'none'}" for key in settings if key in shown]
            named.append(replace(result, method=", ".join([result.method, *parts])))

    distinct = []
    for group in _groups(named):
        for origin in (
            None,
            lambda result: str(result.recipe and result.recipe.data),
            lambda result: f"{result.path}/_",
        ):
            sources = [origin(result) if origin else "" for result in group]
            if len({(source, r.recipe and r.recipe.seed) for source, r in zip(sources, group, strict=True)}) == len(
                group
            ):
                break
        short = _short_paths(sources) if origin else {}
        distinct += [
            replace(result, method=f"{result.method} [{short[source]}]") if short else result
            for source, result in zip(sources, group, strict=True)
        ]
    short = _short_paths([result.data for result in distinct]) if distinct else {}
    order = [objective.title for objective in OBJECTIVES.values()]
    distinct.sort(key=lambda r: order.index(OBJECTIVES[r.recipe.objective].title) or len(order) if r.recipe else -1)
    return [replace(result, data=short[result.data]) for result in distinct]


def find_results(folders: Sequence[Path]) -> tuple[list[Result], list[Result]]:
    """The evaluations and the runs, at any depth."""
    evaluations, runs = set[Path](), set[Path]()
    for folder in folders:
        own_evaluations = {path.resolve() for path in folder.rglob("metrics.json")}
        own_runs = {path.parent.resolve() for path in folder.rglob("metrics.jsonl")}
        if not own_evaluations and not own_runs:
            raise UserError(f"{folder}: holds no run (metrics.jsonl) and no evaluation (metrics.json)")
        evaluations, runs = evaluations | own_evaluations, runs | own_runs
    return _named(list(map(_read_evaluation, sorted(evaluations)))), _named(list(map(_read_run, sorted(runs))))
