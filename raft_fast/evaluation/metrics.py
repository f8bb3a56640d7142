"""From the rows' predictions to the paper's metrics, each with a 95% confidence interval."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_Z = statistics.NormalDist().inv_cdf(0.975)
_CALIBRATION_BINS = 10
_THRESHOLDS = 0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99  # for --min-confidence


def _per_token(row: Mapping[str, Any], name: str) -> float:
    return row[f"{name}_logprob"] / row[f"{name}_tokens"]


# name: the field that a row needs to count, and its value. Truth values make a rate; in each, a tie is a miss.
_METRICS: dict[str, tuple[str, Callable[[Mapping[str, Any]], float]]] = {
    "accuracy": ("correct", lambda row: row["correct"]),
    "top5_accuracy": ("in_top", lambda row: row["in_top"]),
    "outside_classes": ("outside_classes", lambda row: row["outside_classes"]),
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
_CLASSIFIER_TITLES = {
    "macro_f1": "macro-F1",
    "top5_accuracy": "top-5 accuracy",
    "calibration_error": "calibration error",
    "outside_classes": "outside the classes",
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


def _macro_f1(predictions: Sequence[Mapping[str, Any]]) -> float | None:
    """Returns the mean F1 of the classes that a row has or was taken for. An answer that names no class is a miss."""
    rows = [row for row in predictions if "class" in row]
    if not rows:
        return None
    actual = Counter(row["class"] for row in rows)
    predicted = Counter(row["predicted_class"] for row in rows if row["predicted_class"] is not None)
    hits = Counter(row["class"] for row in rows if row["predicted_class"] == row["class"])
    return statistics.fmean(2 * hits[name] / total for name, total in (actual + predicted).items())


def _calibration_error(rows: Sequence[Mapping[str, Any]]) -> float | None:
    """Returns the gap between confidence and accuracy in bins of equal width, each weighted by its rows."""
    if not rows:
        return None
    gaps = [0.0] * _CALIBRATION_BINS
    for row in rows:
        index = min(int(row["confidence"] * _CALIBRATION_BINS), _CALIBRATION_BINS - 1)
        gaps[index] += row["confidence"] - row["correct"]
    return sum(map(abs, gaps)) / len(rows)


def _by_confidence(rows: Sequence[Mapping[str, Any]]) -> list[dict[str, float]] | None:
    """Returns, for each threshold that some row reaches, the share of the rows that do and their accuracy."""
    points = []
    for threshold in _THRESHOLDS:
        marks = [row["correct"] for row in rows if row["confidence"] >= threshold]
        if marks:
            coverage = len(marks) / len(rows)
            points.append({"min_confidence": threshold, "coverage": coverage, "accuracy": statistics.fmean(marks)})
    return points or None


def decode_of(predictions: Sequence[Mapping[str, Any]]) -> str | None:
    """Returns "free", "ranked", "constrained" or "mixed". None if no row was answered."""
    ways = {row.get("decode", "free") for row in predictions if "correct" in row}  # earlier releases had only "free"
    if len(ways) > 1:
        return "mixed"
    return next(iter(ways), None)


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
    with_confidence = [row for row in predictions if row.get("confidence") is not None]
    return {
        "rows": len(predictions),
        "decode": decode_of(predictions),
        **means,
        "macro_f1": _macro_f1(predictions),
        "calibration_error": _calibration_error(with_confidence),
        "by_confidence": _by_confidence(with_confidence),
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
    """Returns the main metrics in one line, which holds no text of any row. Stored metrics may lack the newer."""
    parts = []
    if metrics["accuracy"] is not None:
        parts.append(f"accuracy {_rate(metrics, 'accuracy')}")
    elif _overlap_parts(metrics.get("overlap")):
        parts.append(f"{metrics['rows']} rows")
    parts += _overlap_parts(metrics.get("overlap"))
    if metrics.get("decode") not in (None, "free"):
        parts.append(f"{metrics['decode']} answers")
    for name, title in _CLASSIFIER_TITLES.items():
        if metrics.get(name) is not None:
            parts.append(f"{title} {metrics[name]:.1%}")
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
