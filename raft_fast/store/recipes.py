"""Reads and writes recipes, which are settings as YAML files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from raft_fast.config import Affects, ModelConfig, Settings, TrainConfig
from raft_fast.errors import UserError, closest
from raft_fast.store.files import is_hub_name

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


def _as_yaml(settings: dict[str, Any]) -> bytes:
    if settings["epochs"] is not None:
        del settings["steps"]
    return yaml.safe_dump({"format_version": FORMAT_VERSION} | settings, sort_keys=False, allow_unicode=True).encode()


def as_yaml(config: TrainConfig) -> bytes:
    """Returns the recipe that `read_recipe` reads back as these settings."""
    return _as_yaml(portable_settings(config))


def is_local(model: str) -> bool:
    return Path(model).is_absolute() or model.startswith(".") or Path(model).is_dir()


def public_name(model: str) -> str:
    """Returns a Hub name as it is, and a local folder as /path/to/NAME. NAME alone could be a model on the Hub."""
    if is_local(model):
        return f"/path/to/{Path(model).resolve().name}"
    return model


def as_public_yaml(config: TrainConfig) -> bytes:
    """Returns the recipe to publish with the weights: how they were trained, without any path of this machine."""
    settings = portable_settings(config)
    public = {name: settings[name] for name in TrainConfig.affecting(Affects.MODEL | Affects.TRAINING)}
    del public["adapter"], public["chat_template"]
    public["model"] = public_name(config.model)
    if config.label:
        public["label"] = config.label
    return _as_yaml(public)
