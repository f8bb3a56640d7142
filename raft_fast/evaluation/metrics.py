"""From the rows' predictions to the paper's metrics, each with a 95% confidence interval."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_Z = statistics.NormalDist().inv_cdf(0.975)


def _per_token(row: Mapping[str, Any], name: str) -> float:
    return row[f"{name}_logprob"] / row[f"{name}_tokens"]


# name: the field that a row needs to count, and its value. Truth values make a rate; in each, a tie is a miss.
_METRICS: dict[str, tuple[str, Callable[[Mapping[str, Any]], float]]] = {
    "accuracy": ("correct", lambda row: row["correct"]),
    "rda": ("positive_logprob", lambda row: _per_token(row, "positive") > _per_token(row, "negative")),  # Eq. 6
    "shorter_is_right": ("positive_tokens", lambda row: row["positive_tokens"] < row["negative_tokens"]),
    "answer_discrimination": ("best_alternative", lambda row: row["answer_logprob"] > row["best_alternative_logprob"]),
    "answer_margin": ("best_alternative", lambda row: row["answer_logprob"] - row["best_alternative_logprob"]),  # A.6
    "log_likelihood": ("answer_logprob", lambda row: _per_token(row, "answer")),  # A.3
    "sft_loss": ("answer_logprob", lambda row: -row["answer_logprob"]),
    "output_tokens": ("output_tokens", lambda row: row["output_tokens"]),  # Table 5
    "unreadable": ("unreadable", lambda row: row["unreadable"]),
    "cut_off": ("cut_off", lambda row: row["cut_off"]),
}


def _interval(values: Sequence[float]) -> list[float] | None:
    """Returns [low, high]: Wilson's interval for a rate, and the normal approximation for a mean."""
    from scipy.stats import binomtest  # here, since it takes a second to import

    count = len(values)
    mean = statistics.fmean(values)
    if isinstance(values[0], bool):
        return list(map(float, binomtest(int(sum(values)), count).proportion_ci(method="wilson")))
    if count == 1 or not math.isfinite(mean):
        return None
    half = _Z * statistics.stdev(values) / math.sqrt(count)
    return [mean - half, mean + half]


def _by_class(predictions: Sequence[Mapping[str, Any]]) -> dict[str, Any] | None:
    """Returns each class's rows, its accuracy, and how often it was taken for each other. None without classes."""
    rows = defaultdict(list)
    for row in predictions:
        if "class" in row:
            rows[row["class"]].append(row)
    classes = {}
    for name, own in sorted(rows.items()):
        mistakes = Counter(row["predicted_class"] for row in own if row["predicted_class"] not in (name, None))
        accuracy = statistics.fmean(row["correct"] for row in own)
        classes[name] = {"rows": len(own), "accuracy": accuracy, "taken_for": dict(mistakes)}
    return classes or None


def summarise(predictions: Sequence[Mapping[str, Any]], generation_seconds: float | None) -> dict[str, Any]:
    """Returns each metric with its interval and its count of rows. A metric that no row counts for is None."""
    means: dict[str, float | None] = dict.fromkeys(_METRICS)
    intervals = {}
    counts = {}
    for name, (field, value_of) in _METRICS.items():
        values = [value_of(row) for row in predictions if row.get(field) is not None]
        counts[name] = len(values)
        if values:
            means[name] = statistics.fmean(values)
            intervals[name] = _interval(values)
    return {
        "rows": len(predictions),
        **means,
        "generation_seconds": generation_seconds,
        "classes": _by_class(predictions),
        "intervals": intervals,
        "counts": counts,
    }


def _rate(metrics: Mapping[str, Any], name: str) -> str:
    low, high = metrics["intervals"][name]
    return f"{metrics[name]:.1%} of {metrics['counts'][name]} ({low:.0%} to {high:.0%})"


def _overlap_parts(overlap: Mapping[str, Any] | None) -> list[str]:
    parts = []
    if overlap and overlap["training_rows"]:
        parts.append(f"{overlap['training_rows']} of them training rows")
    if overlap and overlap["unseen_class_rows"]:
        parts.append(f"{overlap['unseen_class_rows']} of them in classes that training lacks")
    return parts


def describe(metrics: Mapping[str, Any]) -> str:
    """Returns the main metrics in one line, which holds no text of any row."""
    parts = []
    if metrics["accuracy"] is not None:
        parts.append(f"accuracy {_rate(metrics, 'accuracy')}")
    elif _overlap_parts(metrics.get("overlap")):
        parts.append(f"{metrics['rows']} rows")
    parts += _overlap_parts(metrics.get("overlap"))
    if metrics["sft_loss"] is not None:
        parts.append(f"answer loss {metrics['sft_loss']:.3f}")
    if metrics["output_tokens"] is not None:
        parts.append(f"{metrics['output_tokens']:.1f} output tokens")
    if metrics["unreadable"]:
        parts.append(f"{metrics['unreadable']:.0%} unreadable")
    if metrics["cut_off"]:
        parts.append(f"{metrics['cut_off']:.0%} cut off by --max-new-tokens")
    if metrics["rda"] is not None:
        parts.append(f"RDA {_rate(metrics, 'rda')}; the shorter trace is right in {metrics['shorter_is_right']:.0%}")
    return ", ".join(parts)
