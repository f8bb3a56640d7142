"""The paper's comparison table: a row for each method and a column for each data set."""

import re
import statistics
from collections import defaultdict
from collections.abc import Sequence

from raft_fast.reporting.classes import Classes, pool_seeds
from raft_fast.reporting.results import Result, grouped
from raft_fast.store.files import csv_file

# metric: its title, the factor that it is shown with, and its decimals
METRICS = {
    "accuracy": ("Accuracy (%)", 100, 1),
    "macro_f1": ("Macro-F1 (%)", 100, 1),
    "top5_accuracy": ("Top-5 accuracy (%)", 100, 1),
    "calibration_error": ("Calibration error (points)", 100, 1),
    "outside_classes": ("Free replies outside the classes (%)", 100, 1),
    "rda": ("RDA (%)", 100, 1),
    "answer_discrimination": ("Answer discrimination (%)", 100, 1),
    "answer_margin": ("Answer margin (nats)", 1, 2),
    "log_likelihood": ("Log-likelihood of the answer (nats a token)", 1, 3),
    "output_tokens": ("Output tokens", 1, 1),
    "generation_seconds": ("Seconds to generate all answers", 1, 1),
}


def seeds_by_cell(results: Sequence[Result], metric: str) -> dict[tuple[str, str], list[Result]]:
    """Returns {(method, data): the results that have the metric, one for each seed}."""
    having = [result for result in results if result.metrics.get(metric) is not None]
    return grouped(having, lambda result: (result.method, result.data))


def mean_and_spread(seeds: Sequence[Result], metric: str) -> tuple[float, float | None]:
    values = [result.metrics[metric] for result in seeds]
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


def as_markdown(text: str) -> str:
    """Returns the text on one line, with all that Markdown or HTML would act on escaped."""
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))


def _cell(seeds: Sequence[Result], metric: str) -> str:
    _, factor, decimals = METRICS[metric]

    def number(value: float) -> str:
        return f"{value * factor:.{decimals}f}"

    mean, spread = mean_and_spread(seeds, metric)
    interval = seeds[0].metrics["intervals"].get(metric)
    text = number(mean)
    if spread is not None:
        text += f" ± {number(spread)} (n={len(seeds)})"
    elif interval:
        text += f" ({number(interval[0])} to {number(interval[1])})"
    if metric == "accuracy":
        text += f", {seeds[0].decode}"
    return text


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header."""
    return "".join(f"| {' | '.join(row)} |\n" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def _metric_table(cells: dict[tuple[str, str], list[Result]], metric: str) -> str:
    """A row for each method and a column for each test set. Several test sets also get their average."""
    title, factor, decimals = METRICS[metric]
    columns = sorted({data for _, data in cells})
    rows = [["Method", *map(as_markdown, columns), "Average"]]
    for method in dict.fromkeys(method for method, _ in cells):
        own = [cells.get((method, data)) for data in columns]
        means = [mean_and_spread(seeds, metric)[0] for seeds in own if seeds]
        average = f"{statistics.fmean(means) * factor:.{decimals}f}" if all(own) else ""
        rows.append([as_markdown(method), *(_cell(seeds, metric) if seeds else "" for seeds in own), average])
    if len(columns) == 1:
        rows = [row[:-1] for row in rows]
    return f"## {title}\n\n{markdown_table(rows)}"


def markdown_tables(results: Sequence[Result]) -> str:
    tables = []
    for metric in METRICS:
        cells = seeds_by_cell(results, metric)
        if cells:
            tables.append(_metric_table(cells, metric))
    return "\n".join([*tables, *_confidence_tables(results), *_class_tables(results)])


def coverage_curves(results: Sequence[Result]) -> dict[str, dict[str, dict[float, tuple[float, float]]]]:
    """Returns {data: {method: {threshold: (coverage, accuracy)}}}, over the answers of all seeds together."""
    curves: dict[str, dict[str, dict[float, tuple[float, float]]]] = defaultdict(lambda: defaultdict(dict))
    for (method, data), seeds in seeds_by_cell(results, "by_confidence").items():
        answered: dict[float, float] = defaultdict(float)
        right: dict[float, float] = defaultdict(float)
        for result in seeds:
            for point in result.metrics["by_confidence"]:
                answered[point["min_confidence"]] += point["coverage"]
                right[point["min_confidence"]] += point["coverage"] * point["accuracy"]
        for threshold, share in answered.items():
            curves[data][method][threshold] = share / len(seeds), right[threshold] / share
    return curves


def _confidence_tables(results: Sequence[Result]) -> list[str]:
    """A table for each test set with confidences: a row for each threshold, and a column for each method."""
    tables = []
    for data, curves in coverage_curves(results).items():
        rows = [["`--min-confidence`", *map(as_markdown, curves)]]
        for threshold in max(curves.values(), key=len):
            cells = []
            for curve in curves.values():
                coverage, accuracy = curve.get(threshold, (0, 0))
                cells.append(f"{coverage:.1%} answered, {accuracy:.1%} of them right" if coverage else "none answered")
            rows.append([f"{threshold:g}", *cells])
        tables.append(f"## Accuracy by confidence on {as_markdown(data)}\n\n{markdown_table(rows)}")
    return tables


def _class_tables(results: Sequence[Result]) -> list[str]:
    """A table for each test set with classes: a row for each class, and a column for each method."""
    tables = []
    for data, methods in classes_by_test_set(results).items():
        pooled = {method: pool_seeds(seeds) for method, seeds in methods.items()}
        rows = [["Class", "Rows", *map(as_markdown, methods)]]
        for name, counts in next(iter(methods.values()))[0].items():
            cells = (f"{100 * each[name]['accuracy']:.1f}" if name in each else "" for each in pooled.values())
            rows.append([as_markdown(name), str(counts["rows"]), *cells])
        tables.append(f"## Accuracy by class on {as_markdown(data)} (%, mean over seeds)\n\n{markdown_table(rows)}")
    return tables


def classes_by_test_set(results: Sequence[Result]) -> dict[str, dict[str, list[Classes]]]:
    """Returns {data: {method: each seed's figures by class}}."""
    found: dict[str, dict[str, list[Classes]]] = defaultdict(dict)
    for (method, data), seeds in seeds_by_cell(results, "classes").items():
        found[data][method] = [result.metrics["classes"] for result in seeds]
    return dict(found)


def csv_table(results: Sequence[Result]) -> bytes:
    rows: list[list[object]] = [["metric", "method", "data", "seeds", "mean", "standard_deviation", "decode"]]
    for metric in METRICS:
        for (method, data), seeds in seeds_by_cell(results, metric).items():
            rows.append([metric, method, data, len(seeds), *mean_and_spread(seeds, metric), seeds[0].decode])
    return csv_file(rows)
