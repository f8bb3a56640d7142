"""Says where a table's column sets methods side by side that differ in more than the method."""

from collections.abc import Callable, Iterator, Sequence

from raft_fast.objectives import OBJECTIVES
from raft_fast.reporting.results import Result, grouped
from raft_fast.reporting.tables import as_markdown


def _rows_by_recipe(result: Result) -> str | None:
    """Returns which rows the recipe trains on, for a result that has no checksum of them."""
    if not result.recipe:
        return None
    traces = OBJECTIVES[result.recipe.objective].required_traces(result.recipe.unpaired)
    rows = {None: "all rows", "pair": "the rows with a pair", "positive": "the rows with a right trace"}[traces]
    return f"{rows} of {result.settings['data']}"


def _matcher(result: Result) -> str | None:
    if "fingerprint" not in result.metrics:
        return None
    return result.content.get("matcher", "the built-in one")


def _tested_training_rows(result: Result) -> str | None:
    overlap = result.metrics.get("overlap")
    if not (overlap and overlap["training_rows"]):
        return None
    return f"{overlap['training_rows']:,} of {result.metrics['rows']:,}"


def _listed(results: Sequence[Result], value_of: Callable[[Result], str | None]) -> list[str]:
    """Returns "METHODS: VALUE" for each value that these results have."""
    parts = []
    for value, same in grouped(results, value_of).items():
        if value:
            methods = dict.fromkeys(result.method for result in same)
            parts.append(f"{' and '.join(methods)}: {value}")
    return parts


def _differences(results: Sequence[Result]) -> Iterator[tuple[str, list[str]]]:
    """Yields each way in which the results on one test set are not alike, with who has what."""
    checksums = _listed(results, lambda result: result.content.get("training rows"))
    found = {"trained on different rows, which may explain a difference": checksums}
    if len(checksums) < 2 and any(result.recipe and "training rows" not in result.content for result in results):
        found["may have trained on different rows, which not all of them recorded"] = _listed(results, _rows_by_recipe)
    found["were judged by different matchers"] = _listed(results, _matcher)
    judges = _listed(results, lambda result: result.content.get("judge"))
    found["were judged by different releases, so evaluate the earlier ones again"] = judges
    ways = _listed(results, lambda result: result.decode)
    found["answered in different ways; `eval --decode free` gives one for all"] = ways
    for difference, values in found.items():
        if len(values) > 1:
            yield difference, values
    leaks = _listed(results, _tested_training_rows)
    if leaks:
        yield "were tested on rows that they trained on", leaks


def caveats(evaluations: Sequence[Result]) -> str:
    """Returns a Markdown paragraph for each difference, in each test set. The results must have their names."""
    paragraphs = []
    for data, results in grouped(evaluations, lambda result: result.data).items():
        for difference, values in _differences(results):
            details = as_markdown("; ".join(values))
            paragraphs.append(f"**Not like for like:** the methods on {as_markdown(data)} {difference} ({details}).\n")
    return "\n".join(paragraphs)
