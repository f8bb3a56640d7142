"""Reads a command's flags, and shows its --help by section."""

import dataclasses
import functools
import re
from collections.abc import Container, Sequence
from typing import Annotated, Any

import tyro

from raft_fast.config import Settings


@functools.cache
def _list_flags(kind: type[Settings]) -> set[str]:
    """Returns the flags that take several values."""
    flags = set()
    for name, schema in kind.model_json_schema()["properties"].items():
        if any(option.get("type") == "array" for option in schema.get("anyOf", [schema])):
            flags.add("--" + name.replace("_", "-"))
    return flags


def _with_repeats_joined(arguments: Sequence[str], list_flags: Container[str]) -> list[str]:
    """`--data a --data b` becomes `--data a b`. The parser would keep only the last."""
    others: list[str] = []
    lists: dict[str, list[str]] = {}
    current = others
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        if flag in list_flags:
            current = lists.setdefault(flag, [flag])
            if equals:
                current.append(value)
            continue
        if argument.startswith("--"):
            current = others
        current.append(argument)
    for flag_and_values in lists.values():
        others += flag_and_values
    return others


def given_flags(kind: type[Settings], arguments: Sequence[str], program: str) -> dict[str, Any]:
    """Returns {setting: value} of those that the arguments give. Exits with a message if one is wrong."""
    config = tyro.cli(kind, prog=program, args=_with_repeats_joined(arguments, _list_flags(kind)))
    named = set()
    for argument in arguments:
        if argument.startswith("--"):
            name = argument[2:].partition("=")[0].replace("-", "_")
            named.update([name, name.removeprefix("no_")])
    return {name: value for name, value in config if name in named or value != kind.model_fields[name].default}


def _group(kind: type[Settings], title: str, names: Sequence[str], description: str) -> tuple[str, Any]:
    """Returns a dataclass field that tyro shows as one box of flags."""
    fields = []
    for name in names:
        setting = kind.model_fields[name]
        markers = [*setting.metadata, tyro.conf.arg(help=" ".join((setting.description or "").split()))]
        default = dataclasses.MISSING if setting.is_required() else setting.default
        fields.append((name, Annotated[setting.annotation, *markers], dataclasses.field(default=default)))
    group = dataclasses.make_dataclass(title, fields, kw_only=True, namespace={"__doc__": description or " "})
    return title, group


def show_help(kind: type[Settings], program: str, main_flags: Sequence[str]) -> None:
    """Prints the main flags, the command's own, and then each section of settings. Exits."""
    main = [name for name in main_flags if name in kind.model_fields]
    sections: dict[type, list[str]] = {kind: []}
    for name in kind.model_fields:
        if name not in main:
            sections.setdefault(kind.section_of(name), []).append(name)

    groups = [_group(kind, "main", main, ""), _group(kind, "more", sections.pop(kind), "")]
    for section, names in sections.items():
        words = re.findall("[A-Z][a-z]+", re.sub("(Config|Settings)$", "", section.__name__))
        description = (section.__doc__ or "").partition("\n")[0]
        groups.append(_group(kind, "_".join(words).lower(), names, description))
    command = dataclasses.make_dataclass(kind.__name__, groups, namespace={"__doc__": kind.__doc__})
    tyro.cli(command, prog=program, args=["--help"], config=(tyro.conf.OmitArgPrefixes,))
