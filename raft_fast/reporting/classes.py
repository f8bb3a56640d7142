"""Reads the figures by class that an evaluation holds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

# {class: {"rows": count, "accuracy": share, "taken_for": {another class: count}}}
Classes = Mapping[str, Mapping[str, Any]]

_MOST_LISTED = 26


def pool_seeds(seeds: Sequence[Classes]) -> Classes:
    """Returns the figures of several evaluations as if they were one."""
    pooled: dict[str, dict[str, Any]] = {}
    for name in dict.fromkeys(name for classes in seeds for name in classes):
        parts = [classes[name] for classes in seeds if name in classes]
        n_rows = sum(part["rows"] for part in parts)
        pooled[name] = {
            "rows": n_rows,
            "accuracy": sum(part["accuracy"] * part["rows"] for part in parts) / n_rows,
            "taken_for": sum((Counter(part["taken_for"]) for part in parts), Counter()),
        }
    return pooled


def confusion_counts(seeds: Sequence[Classes], most: int) -> tuple[list[str], list[list[int]]]:
    """Returns the classes, and counts [class, predicted class] with a last column for every other answer.

    Of more than `most` classes, it keeps those that are most often part of a mistake.
    """
    classes = pool_seeds(seeds)
    mistakes = Counter[str]()
    for name, figures in classes.items():
        mistakes[name] += round(figures["rows"] * (1 - figures["accuracy"]))
        mistakes.update(figures["taken_for"])
    names = sorted(name for name, _ in mistakes.most_common(most))
    matrix = []
    for name in names:
        figures = classes.get(name, {"rows": 0, "accuracy": 0, "taken_for": {}})  # a choice that no row has
        predicted = {**figures["taken_for"], name: round(figures["rows"] * figures["accuracy"])}
        counts = [predicted.get(other, 0) for other in names]
        matrix.append([*counts, figures["rows"] - sum(counts)])
    return names, matrix


def describe_by_class(classes: Classes) -> str:
    """Returns a line for each class, the weakest first."""
    weakest = sorted(classes, key=lambda name: classes[name]["accuracy"])[:_MOST_LISTED]
    part = f", for the weakest {len(weakest)} of {len(classes)}" if len(weakest) < len(classes) else ""
    lines = [f"accuracy by class{part}:"]
    for name in weakest:
        figures = classes[name]
        mistaken = [f"; {n} taken for {other}" for other, n in Counter[str](figures["taken_for"]).most_common(1)]
        lines.append(f"  {figures['accuracy']:6.1%} of {figures['rows']:<4} {name}{''.join(mistaken)}")
    return "\n".join(lines)
