"""Says where a table's column sets methods side by side that differ in more than the method."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from raft_fast.objectives import OBJECTIVES
from raft_fast.reporting.results import Result
from raft_fast.reporting.tables import as_markdown


def _rows_by_recipe(result: Result) -> str:
    """Returns which rows the recipe trains on, for a result that has no checksum of them."""
    assert result.recipe
    traces = OBJECTIVES[result.recipe.objective].required_traces(result.recipe.unpaired)
    rows = {None: "all rows", "pair": "the rows with a pair", "positive": "the rows with a right trace"}[traces]
    return f"{rows} of {result.settings['data']}"


def _listed(methods_by_value: Mapping[str, Sequence[str]]) -> str:
    parts = []
    for value, methods in methods_by_value.items():
        parts.append(f"{' and '.join(dict.fromkeys(methods))}: {value}")
    return as_markdown("; ".join(parts))


def _training_rows(results: Sequence[Result]) -> str | None:
    by_checksum = defaultdict(list)
    by_recipe = defaultdict(list)
    is_known = True
    for result in results:
        if not result.recipe:
            continue
        by_recipe[_rows_by_recipe(result)].append(result.method)
        if "training rows" in result.content:
            by_checksum[result.content["training rows"]].append(result.method)
        else:
            is_known = False
    if len(by_checksum) > 1:
        return f"trained on different rows, which may explain a difference ({_listed(by_checksum)})"
    if not is_known and len(by_recipe) > 1:
        return f"may have trained on different rows, which not all of them recorded ({_listed(by_recipe)})"
    return None


def _matchers(results: Sequence[Result]) -> str | None:
    by_checksum = defaultdict(list)
    for result in results:
        if "fingerprint" in result.metrics:
            by_checksum[result.content.get("matcher", "the built-in one")].append(result.method)
    if len(by_checksum) > 1:
        return f"were judged by different matchers ({_listed(by_checksum)})"
    return None


def _judges(results: Sequence[Result]) -> str | None:
    by_checksum = defaultdict(list)
    for result in results:
        if "judge" in result.content:
            by_checksum[result.content["judge"]].append(result.method)
    if len(by_checksum) > 1:
        return f"were judged by different releases, so evaluate the earlier ones again ({_listed(by_checksum)})"
    return None


def _ways_to_answer(results: Sequence[Result]) -> str | None:
    by_way = defaultdict(list)
    for result in results:
        if result.decode:
            by_way[result.decode].append(result.method)
    if len(by_way) > 1:
        return f"answered in different ways; `eval --decode free` gives one for all ({_listed(by_way)})"
    return None


def _tested_on_training_rows(results: Sequence[Result]) -> str | None:
    by_count = defaultdict(list)
    for result in results:
        overlap = result.metrics.get("overlap")
        if overlap and overlap["training_rows"]:
            by_count[f"{overlap['training_rows']:,} of {result.metrics['rows']:,}"].append(result.method)
    if by_count:
        return f"were tested on rows that they trained on ({_listed(by_count)})"
    return None


def caveats(evaluations: Sequence[Result]) -> str:
    """Returns a Markdown paragraph for each difference, in each test set. The results must have their names."""
    by_data = defaultdict(list)
    for result in evaluations:
        by_data[result.data].append(result)
    paragraphs = []
    for data, results in by_data.items():
        for find in (_training_rows, _matchers, _judges, _ways_to_answer, _tested_on_training_rows):
            difference = find(results)
            if difference:
                paragraphs.append(f"**Not like for like:** the methods on {as_markdown(data)} {difference}.\n")
    return "\n".join(paragraphs)
