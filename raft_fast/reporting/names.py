"""Names the results' methods and test sets. Results share both names only if they differ in nothing but the seed."""

import os
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path

from raft_fast.config import TrainConfig
from raft_fast.objectives import OBJECTIVES
from raft_fast.reporting.results import Result, grouped

# Always part of a method's name, unless they have their default or the method has a label. Beta's default is None.
_VARIANTS = "beta", "without", "swap_pairs", "negatives", "instruction"
# These follow from the data set, so they set a method apart only within one.
_BY_DATA = {"steps", "data", "max_image_tokens", "evaluation_max_new_tokens", "evaluation_matcher"}


def _differing(results: Sequence[Result]) -> set[str]:
    names = set()
    for result in results:
        for name, value in result.settings.items():
            if any(other.settings.get(name) != value for other in results):
                names.add(name)
    return names


def _differing_between_methods(results: Sequence[Result]) -> set[str]:
    """Returns the training settings that differ among the runs on some test set, of those that have a use for them."""
    names = set()
    unlabelled = [result for result in results if result.recipe and not result.recipe.label]
    for column in grouped(unlabelled, lambda result: result.data).values():
        for name in TrainConfig.model_fields.keys() - {"objective", "data"}:  # other training rows get a caveat
            if len({str(result.settings[name]) for result in column if name in result.settings}) > 1:
                names.add(name)
    return names


def _short_paths(paths: Sequence[str]) -> dict[str, str]:
    """Returns {path: name}, without the folders, the file's name and the suffix that tell none apart."""
    bare = {path: Path(path).absolute().with_suffix("") for path in paths}
    n_alike = Counter(bare.values())
    bare = {path: short if n_alike[short] == 1 else Path(path).absolute() for path, short in bare.items()}
    if len({path.name for path in bare.values()}) == 1 and len(bare) > 1:
        bare = {path: short.parent for path, short in bare.items()}
    common = Path(os.path.commonpath([short.parent for short in bare.values()]))
    return {path: str(short.relative_to(common if len(bare) > 1 else common.parent)) for path, short in bare.items()}


def _with_test_set_names(results: Sequence[Result]) -> list[Result]:
    """Returns the results with one `data` for each test set, told apart by content.

    Ids and answers do not show the questions, so without a checksum the file's path must be the same too.
    """
    by_rows = grouped(results, lambda result: (result.data, result.rows_digest))

    def content(result: Result) -> Hashable:
        if result.data_checksum or result.rows_digest is None:
            return result.data_checksum or result.path
        known = {other.data_checksum for other in by_rows[result.data, result.rows_digest]} - {None}
        if len(known) == 1:
            return known.pop()
        return result.data, result.rows_digest

    paths = {key: min(result.data for result in same) for key, same in grouped(results, content).items()}
    short = _short_paths(list(paths.values()))
    names = {}
    for key, path in paths.items():
        versions = [other for other in paths if paths[other] == path]
        names[key] = short[path]
        if len(versions) > 1:
            names[key] += f" (version {versions.index(key) + 1})"
    return [replace(result, data=names[content(result)]) for result in results]


def _with_settings(result: Result, names: set[str], data_names: dict[str, str]) -> Result:
    """Returns the result with those of its settings in its method's name."""
    has_label = result.recipe and result.recipe.label
    parts = [result.method]
    for name, value in result.settings.items():
        is_variant = name in _VARIANTS and not has_label and value != TrainConfig.model_fields[name].default
        if not (name in names or is_variant):
            continue
        if name == "data":
            value = data_names[value]
        elif value in (None, "", []):
            value = "none"
        parts.append(f"{name.replace('_', ' ')} {value}")
    return replace(result, method=", ".join(parts))


def _with_content(cell: list[Result]) -> list[Result]:
    """Sets apart the results of one cell whose files had the same names and other content, or that took other ways."""
    contents = [result.content | {"decode": result.decode} for result in cell]
    changed = []
    for name in ("training rows", "model", "matcher", "judge", "decode"):
        if len({content.get(name) for content in contents} - {None}) > 1:
            changed.append(name)
    named = []
    for result, content in zip(cell, contents, strict=True):
        parts = [f"{name} ({content.get(name) or 'not recorded'})" for name in changed]
        named.append(replace(result, method=", ".join([result.method, *parts])))
    return named


def _with_folders(cell: list[Result]) -> list[Result]:
    """Sets apart the results of one cell that are not different seeds, but one run repeated."""
    seeds = {result.recipe and result.recipe.seed for result in cell}
    if len(seeds) == len(cell):
        return cell
    folders = _short_paths([f"{result.path}/_" for result in cell])
    return [replace(result, method=f"{result.method} [{folders[f'{result.path}/_']}]") for result in cell]


def _place(result: Result) -> int:
    if result.recipe is None:
        return -1
    order = sorted(OBJECTIVES, key=lambda objective: objective == "raft")
    return order.index(result.recipe.objective)


def with_names(results: Sequence[Result]) -> list[Result]:
    """Returns the results with short, distinct names, in the paper's order: no adapter, the baselines, RAFT."""
    if not results:
        return []
    results = _with_test_set_names(results)
    between_methods = _differing_between_methods(results)
    named = []
    for of_method in grouped(results, lambda result: result.method).values():
        recipe = of_method[0].recipe
        cells = grouped(of_method, lambda result: result.data).values()
        names = _differing(of_method) - _BY_DATA
        if recipe and not recipe.label:
            names |= between_methods
        for cell in cells:
            names |= _differing(cell)
        for cell in cells:
            data_names = _short_paths([result.settings["data"] for result in cell]) if cell[0].recipe else {}
            named += [_with_settings(result, names, data_names) for result in cell]

    for set_apart in (_with_content, _with_folders):
        by_name = grouped(named, lambda result: (result.method, result.data))
        named = []
        for cell in by_name.values():
            named += set_apart(cell)
    return sorted(named, key=_place)
