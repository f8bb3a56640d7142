"""Recipes, which are settings as YAML files, and what a trained folder's recipe says about how to use it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from raft_fast.config import RECIPE_NAME, ModelConfig, ObjectiveConfig, Settings, TrainConfig
from raft_fast.errors import UserError, closest
from raft_fast.objectives import OBJECTIVES
from raft_fast.store.files import is_hub_name, write_whole

Config = TypeVar("Config", bound=Settings)

FORMAT_VERSION = 1  # of a recipe, and of the run and evaluation folders


class _RecipeLoader(yaml.SafeLoader):
    """Refuses a key that is given twice, where YAML would keep the last in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        """YAML would take 0123 for octal."""
        if node.value.isdecimal():
            return int(node.value)
        return self.construct_yaml_int(node)


_RecipeLoader.add_constructor("tag:yaml.org,2002:int", _RecipeLoader.construct_decimal)


def read_recipe(path: Path) -> TrainConfig:
    try:
        with path.open("rb") as file:
            settings = yaml.load(file, _RecipeLoader)
    except OSError as error:
        raise UserError(f"{path}: cannot read the recipe: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path}: not a valid YAML recipe: {error}") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path}: a recipe is lines of 'setting: value'")
    version = settings.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise UserError(f"{path}: format_version is {version!r}, and this release reads {FORMAT_VERSION}")
    if "steps" in settings and settings.get("epochs") is not None:
        raise UserError(f"{path}: steps and epochs both set the run's length; keep one")
    return checked(TrainConfig, settings, f"{path}: ")


def checked(kind: type[Config], settings: Mapping[str, Any], where: str = "") -> Config:
    """Returns the settings as that class, or raises a UserError with a line for each that is wrong."""
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        raise UserError("\n".join(where + _explain(detail, kind) for detail in error.errors())) from None


def _explain(detail: Any, kind: type[Settings]) -> str:
    """Returns one of pydantic's errors in a line that names the setting."""
    if not detail["loc"]:
        return detail["msg"]
    key = str(detail["loc"][0])
    if detail["type"] == "missing":
        return f"{key} must be given"
    if detail["type"] != "extra_forbidden":
        return f"{key} is {detail['input']!r}: {detail['msg']}"
    suggestion = "lr" if key == "learning_rate" else closest(key, kind.model_fields)
    if suggestion:
        return f"unknown setting {key!r}; did you mean {suggestion!r}?"
    return f"unknown setting {key!r}; --help lists them all"


def _portable_path(name: str, path: Path) -> str:
    if name.endswith("data") and is_hub_name(path):
        return str(path)
    return str(path.resolve())


def portable_settings(config: ModelConfig) -> dict[str, Any]:
    """Returns every setting as a JSON value that means the same from any directory, and if a default changes."""
    settings = config.model_dump(mode="json")
    settings["overwrite"] = False
    for name, value in config:
        values = value if isinstance(value, tuple) else (value,)
        paths = [_portable_path(name, each) for each in values if isinstance(each, Path)]
        if len(paths) == 1:
            settings[name] = paths[0]
        elif paths:
            settings[name] = paths
    if Path(config.model).is_dir():
        settings["model"] = str(Path(config.model).resolve())
    if isinstance(config, TrainConfig):
        settings["beta"] = config.objective_beta
    return settings


def as_yaml(config: TrainConfig) -> bytes:
    """Returns the recipe that `read_recipe` reads back as these settings."""
    settings = {"format_version": FORMAT_VERSION} | portable_settings(config)
    if config.epochs is not None:
        del settings["steps"]
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode()


def write_recipe(config: TrainConfig, path: Path) -> None:
    write_whole(path, as_yaml(config))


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
    if Path(config.model, RECIPE_NAME).is_file() or Path(config.model, "task.json").is_file():
        return Path(config.model)
    return None


def prompt_as_trained(folder: Path) -> dict[str, Any]:
    """Returns the settings that prompt an adapter, a tuned model or an export as it was trained."""
    recipe = training_recipe(folder)
    if recipe is None:
        return {}
    settings = recipe.model_dump(include={"instruction", "instruction_position", "max_image_tokens"})
    settings["reasoning"] = answers_with_reasoning(recipe)
    return settings


def settings_as_trained(folder: Path) -> dict[str, Any]:
    """Returns the settings that load and prompt an adapter as it was trained."""
    recipe = training_recipe(folder)
    if recipe is None or not recipe.full_fine_tuning:
        _check_adapter_files(folder)
    if recipe:
        return recipe.model_dump(include={"model", "quantize"}) | prompt_as_trained(folder)
    try:
        model = json.loads((folder / "adapter_config.json").read_bytes()).get("base_model_name_or_path")
    except (ValueError, AttributeError) as error:
        raise UserError(f"{folder / 'adapter_config.json'}: not a valid JSON object: {error}") from None
    return {"model": model} if model else {}


def answers_with_reasoning(recipe: ObjectiveConfig) -> bool:
    """Only CoT fine-tuning is meant to reason when it is used."""
    objective = OBJECTIVES[recipe.objective]
    return objective.imitates == "positive" and objective.prefers is None
