"""Names the results' methods and test sets. Results share both names only if they differ in nothing but the seed."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from pathlib import Path

from raft_fast.config import TrainConfig
from raft_fast.objectives import OBJECTIVES
from raft_fast.reporting.results import Result

# Always part of a method's name, unless they have their default or the method has a label.
_VARIANTS = "without", "swap_pairs", "negatives", "instruction"
# These follow from the data set, so they set a method apart only within one.
_BY_DATA = {"steps", "data", "max_image_tokens", "evaluation_max_new_tokens", "evaluation_matcher"}


def _grouped(results: Sequence[Result], key: Callable[[Result], Hashable]) -> list[list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return list(groups.values())


def _differing(results: Sequence[Result]) -> set[str]:
    names = {name for result in results for name in result.settings}
    return {name for name in names if any(r.settings.get(name) != results[0].settings.get(name) for r in results)}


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
    checksums = defaultdict(set)
    for result in filter(lambda result: result.data_checksum, results):
        checksums[result.data, result.rows_digest].add(result.data_checksum)

    def content(result: Result) -> Hashable:
        if result.data_checksum or result.rows_digest is None:
            return result.data_checksum or result.path
        known = checksums[result.data, result.rows_digest]
        return next(iter(known)) if len(known) == 1 else (result.data, result.rows_digest)

    paths = {content(same[0]): min(result.data for result in same) for same in _grouped(results, content)}
    short, n_versions, seen, names = _short_paths(list(paths.values())), Counter(paths.values()), Counter[str](), {}
    for key, path in paths.items():
        seen[path] += 1
        names[key] = short[path] + (f" (version {seen[path]})" if n_versions[path] > 1 else "")
    return [replace(result, data=names[content(result)]) for result in results]


def _with_settings(result: Result, names: set[str], data_names: dict[str, str]) -> Result:
    """Returns the result with those of its settings in its method's name."""
    if result.recipe and not result.recipe.label:
        names = names | {name for name in _VARIANTS if result.settings[name] != TrainConfig.model_fields[name].default}
    parts = [result.method]
    for name, value in result.settings.items():
        if name not in names:
            continue
        if name == "data":
            value = data_names[value]
        elif value in (None, "", []):
            value = "none"
        parts.append(f"{name.replace('_', ' ')} {value}")
    return replace(result, method=", ".join(parts))


def _with_content(cell: list[Result]) -> list[Result]:
    """Sets apart the results of one cell whose files had the same names and other content."""
    changed = []
    for name in ("training rows", "model", "matcher", "judge"):
        checksums = {result.content[name] for result in cell if name in result.content}
        if len(checksums) > 1:
            changed.append(name)
    named = []
    for result in cell:
        parts = [f"{name} ({result.content.get(name, 'not recorded')})" for name in changed]
        named.append(replace(result, method=", ".join([result.method, *parts])))
    return named


def _with_decode(cell: list[Result]) -> list[Result]:
    """Sets apart the results of one cell that answered in different ways."""
    if len({result.decode for result in cell} - {None}) < 2:
        return cell
    return [replace(result, method=f"{result.method}, decode {result.decode or 'none'}") for result in cell]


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
    named = []
    for of_method in _grouped(_with_test_set_names(results), lambda result: result.method):
        cells = _grouped(of_method, lambda result: result.data)
        names = _differing(of_method) - _BY_DATA
        for cell in cells:
            names |= _differing(cell)
        for cell in cells:
            data_names = _short_paths([result.settings["data"] for result in cell]) if cell[0].recipe else {}
            named += [_with_settings(result, names, data_names) for result in cell]

    for set_apart in (_with_content, _with_decode, _with_folders):
        cells = _grouped(named, lambda result: (result.method, result.data))
        named = []
        for cell in cells:
            named += set_apart(cell)
    return sorted(named, key=_place)
