"""Resolves a command's settings, for the command line and for `api` alike."""

import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from raft_fast.config import PAPER_LR, InferenceConfig, ModelConfig, TrainConfig
from raft_fast.errors import UserError
from raft_fast.objectives import OBJECTIVES
from raft_fast.store import recipes, trained
from raft_fast.store.fingerprints import auto_precision, without_paths
from raft_fast.store.migration import stored_precision
from raft_fast.store.recipes import Config
from raft_fast.store.run_folder import RunFolder

logger = logging.getLogger(__name__)

Values = Mapping[str, Any]
WithModel = TypeVar("WithModel", bound=ModelConfig)

_RATES = {960: 3e-3, 2048: 2e-3, 3584: PAPER_LR}  # by hidden size, with a power law between each two


def resolve(
    kind: type[Config], given: Values, recipe: Path | Values | None = None, defaults: Values | None = None
) -> Config:
    """Returns a command's settings. Each of these overrides those before it:

    1. the defaults of the class, and then `defaults`;
    2. how the adapter or the tuned model was trained;
    3. the recipe, a YAML file or its content;
    4. `given`, the flags or the keywords.

    A run or a comparison that is resumed keeps its own `unpaired`. `with_actual_precision` and `with_run_defaults`
    do the same for theirs, once the rows are read.
    """
    if "steps" in given and given.get("epochs") is not None:
        raise UserError("--steps and --epochs both set the run's length; give one")
    from_recipe = _from_recipe(kind, recipe)
    if "steps" in given:
        from_recipe.pop("epochs", None)
    chosen = {**from_recipe, **given}

    config = recipes.checked(kind, {**(defaults or {}), **chosen})
    if not isinstance(config, TrainConfig | InferenceConfig):
        return config
    settings = {**(defaults or {}), **_as_trained(config), **chosen}
    resolved = recipes.checked(kind, settings)
    if not isinstance(resolved, TrainConfig):
        return resolved
    started_with = _started_with(resolved)
    is_comparison = kind is not TrainConfig
    if is_comparison and resolved.lr is None and started_with.get("lr") == PAPER_LR:  # earlier releases' default
        resolved = _keeping(resolved, "lr", PAPER_LR)
    # A comparison's value overrides a recipe's: the paper's recipes had no such key when older comparisons began.
    if "unpaired" in given or ("unpaired" in from_recipe and not is_comparison):
        return resolved
    return _keeping(resolved, "unpaired", started_with.get("unpaired"))


def default_rate(config: TrainConfig, width: int) -> float:
    """Returns the learning rate for a model of that hidden size. docs/results.md has the sweep behind it."""
    import numpy as np

    if config.adapter or config.full_fine_tuning or not OBJECTIVES[config.objective].imitates:
        return PAPER_LR
    rate = math.exp(np.interp(math.log(width), np.log(list(_RATES)), np.log(list(_RATES.values()))))
    return float(f"{rate:.2g}")


def with_run_defaults(config: TrainConfig, width: int, resumed: Values) -> TrainConfig:
    """Sets `lr` if it was not given. `resumed` is the identity of the run that goes on, or empty.

    That run keeps earlier releases' defaults: the paper's rate, and free replies, by which it has chosen best/ so far.
    """
    if resumed and config.eval_every and config.decode == "auto":
        config = _keeping(config, "decode", resumed.get("decode", "free"))
    if config.lr is not None:
        return config
    config = config.model_copy(update={"lr": default_rate(config, width)})
    return _keeping(config, "lr", PAPER_LR) if resumed.get("lr") == PAPER_LR else config


def with_actual_precision(config: WithModel, started_in: str | None = None) -> WithModel:
    """Replaces --precision auto by the precision to run in and to store. Imports torch, so read the rows first.

    What is resumed keeps its own; `started_in` is that of an unfinished evaluation. Weights from an earlier release,
    whose recipe says "auto", are evaluated as that release evaluated them.
    """
    if config.precision != "auto":
        return config
    precision = auto_precision()
    if isinstance(config, TrainConfig):
        started_in = _started_with(config).get("precision")
    else:
        folder = trained.trained_folder(config)
        recipe = trained.training_recipe(folder) if folder else None
        if recipe and recipe.precision == "auto":
            precision = stored_precision("auto")
    config = config.model_copy(update={"precision": precision})
    return _keeping(config, "precision", started_in and stored_precision(started_in))


def _keeping(config: Config, name: str, stored: object) -> Config:
    if stored in (None, getattr(config, name)):
        return config
    logger.info("the work that is resumed began with --%s %s, and keeps that", name, stored)
    return config.model_copy(update={name: stored})


def _from_recipe(kind: type[Config], recipe: Path | Values | None) -> dict[str, Any]:
    if isinstance(recipe, Path):
        recipe = recipes.read_recipe(recipe).model_dump(exclude_unset=True)
    return {name: value for name, value in (recipe or {}).items() if name not in kind.not_from_recipe}


def _as_trained(config: ModelConfig) -> dict[str, Any]:
    """Returns the settings that the adapter brings. A tuned or exported model brings its prompt, except to training."""
    folder = trained.trained_folder(config)
    if folder is None or (isinstance(config, TrainConfig) and not config.adapter):
        return {}
    settings = trained.prompt_as_trained(folder)
    is_served = getattr(config, "base_url", None) is not None  # then `model` is a name on the server
    if config.adapter and not is_served:
        settings |= trained.base_as_trained(folder)
    return {name: value for name, value in settings.items() if name in type(config).model_fields}


def _stored_settings(record: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(record.read_bytes())["settings"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}  # a damaged record is reported by the command that opens it


def _started_with(config: TrainConfig) -> Values:
    """Returns the stored settings of the run or the comparison that this command resumes, or {} if it starts anew."""
    if type(config) is not TrainConfig:
        stored = _stored_settings(config.output / "comparison.json")
    elif RunFolder(config.output).is_unfinished:
        stored = _stored_settings(RunFolder(config.output).unfinished)
    else:
        return {}
    if config.overwrite and not _is_same_command(config, stored):
        return {}
    return stored


def _is_same_command(config: TrainConfig, stored: Values) -> bool:
    """Compares the settings that are known before the rows are read. Files may have moved, so paths do not count."""
    now = recipes.portable_settings(config)
    unknown_yet = {"unpaired", "data", "eval_data", "adapter", "epochs"}  # stored as checksums, or as steps
    if config.epochs is not None:
        unknown_yet.add("steps")
    if config.lr is None:
        unknown_yet.add("lr")
    unknown_yet.update(name for name in ("precision", "decode") if now[name] == "auto")
    names = now.keys() & without_paths(stored).keys() - unknown_yet
    return all(now[name] == stored[name] for name in names)
