"""The paper's figures: curves by step (Figures 3, 8 and 9), the beta sweep and output length (Figure 5)."""

import io
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from raft_fast.objectives import OBJECTIVES
from raft_fast.reporting.classes import Classes, confusion_counts
from raft_fast.reporting.results import Result
from raft_fast.reporting.tables import METRICS, classes_by_test_set, coverage_curves, mean_and_spread, seeds_by_cell

# file name: the metric, the axis's title and the factor that it is shown with
_VALIDATION_CURVES = {
    "accuracy": ("accuracy", "Validation accuracy (%)", 100),
    "rda": ("rda", "Validation RDA (%)", 100),
    "margin": ("answer_margin", "Validation answer margin (nats)", 1),
}
_MOST_PANELS_ACROSS = 4
_SMOOTHED_SHARE = 0.1  # of a run's steps
_FEWEST_SMOOTHED_PAIRS = 32
_MOST_CLASSES_PLOTTED = 26
_MOST_CONFUSION_PANELS = 12
_LONGEST_CLASS_NAME = 50  # characters
_MOST_METHODS_NAMED = 40  # more cannot be read, and laying them out takes longer than all the rest
_MOST_BETAS_MARKED = 12


def png(figure: Figure) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110, bbox_inches="tight")  # so that no title is clipped
    return picture.getvalue()


def _panels(
    titles: Sequence[str], x_label: str, y_label: str, height: float = 3.4, width: float = 4
) -> tuple[Figure, dict[str, Any]]:
    across = min(len(titles), _MOST_PANELS_ACROSS)
    down = math.ceil(len(titles) / across)
    figure = Figure(figsize=(width * across + 1, height * down), layout="constrained")
    panels = {title: figure.add_subplot(down, across, index) for index, title in enumerate(titles, 1)}
    for title, axes in panels.items():
        axes.set(title=fill(title, 40), xlabel=x_label, ylabel=y_label)
        axes.grid(alpha=0.3)
    return figure, panels


def _add_legend(figure: Figure, lines: Mapping[str, Any]) -> None:
    """Names each method's line, to the right of the panels."""
    if len(lines) > _MOST_METHODS_NAMED:
        figure.suptitle(f"{len(lines)} methods, too many for a legend")
    else:
        figure.legend(list(lines.values()), [fill(name, 40) for name in lines], loc="upper left", bbox_to_anchor=(1, 1))


def _training_rda(runs: Sequence[Result]) -> Figure | None:
    """Each step has other pairs, so a single one's RDA is mostly noise. Plots a moving mean, at each window's end."""
    window = 2
    for run in runs:
        assert run.recipe
        enough_pairs = math.ceil(_FEWEST_SMOOTHED_PAIRS / run.recipe.batch_size)
        window = max(window, enough_pairs, round(_SMOOTHED_SHARE * len(run.metrics["train"])))
    smoothed = []
    for run in runs:
        steps = [step for step in run.metrics["train"] if step.get("rda") is not None]
        if steps:
            size = min(window, len(steps))
            means = np.convolve([step["rda"] for step in steps], np.ones(size) / size, "valid")
            points = [{"step": step["step"], "rda": mean} for step, mean in zip(steps[size - 1 :], means, strict=True)]
            smoothed.append(replace(run, metrics={"train": points}))
    return _curves(smoothed, "train", "rda", f"Training RDA (%),\nmoving mean of {window} steps' batches", 100)


def _curves(runs: Sequence[Result], section: str, metric: str, title: str, factor: float) -> Figure | None:
    """Plots the mean over seeds by step, with a band from the lowest to the highest. None without data."""
    values: dict[tuple[str, str], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for step in run.metrics[section]:
            if step.get(metric) is not None:
                values[run.data, run.method][step["step"]].append(step[metric] * factor)
    if not values:
        return None
    figure, panels = _panels(list(dict.fromkeys(data for data, _ in values)), "Step", title)
    methods = list(dict.fromkeys(run.method for run in runs))
    lines = {}
    for (data, method), by_step in values.items():
        steps = sorted(by_step)
        index = methods.index(method)
        colour = f"C{index % 10}"
        marker = "o" if section == "validation" or len(steps) == 1 else ""
        low, mean, high = ([reduce(by_step[step]) for step in steps] for reduce in (min, np.mean, max))
        style = {"color": colour, "marker": marker, "markersize": 3, "linestyle": ["-", "--", ":"][index % 3]}
        [lines[method]] = panels[data].plot(steps, mean, **style)
        panels[data].fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
        panels[data].xaxis.set_major_locator(MaxNLocator(integer=True))
    _add_legend(figure, lines)
    return figure


def _loss_terms(runs: Sequence[Result]) -> dict[str, list[tuple[Result, str]]]:
    """Returns {term: each run that has it, with its name among that run's metrics}."""
    terms = defaultdict(list)
    for run in runs:
        assert run.recipe
        objective = OBJECTIVES[run.recipe.objective]
        if objective.imitates:
            imitated = "answer" if objective.imitates == "answer" else "right trace"
            averaged = "a token" if objective.averages_tokens or run.recipe.sft_average == "token" else "an example"
            terms[f"SFT term on the {imitated}, nats {averaged}"].append((run, "sft_loss"))
        if objective.prefers:
            terms[f"{objective.title}'s reasoning term"].append((run, "reasoning_loss"))
    return terms


def _training_loss(runs: Sequence[Result]) -> Figure | None:
    """A panel for each term. The totals cannot be compared: RAFT's holds a term that SFT's lacks."""
    curves = []
    for term, holders in _loss_terms(runs).items():
        for run, metric in holders:
            steps = [{"step": step["step"], "term": step.get(metric)} for step in run.metrics["train"]]
            curves.append(replace(run, data=f"{term}, on {run.data}", metrics={"train": steps}))
    return _curves(curves, "train", "term", "Training loss", 1)


def _accuracy(seeds: Sequence[Result]) -> tuple[float, float, float]:
    """Returns, in percent, the mean over seeds and a standard deviation below and above it, within 0 and 100."""
    mean, spread = mean_and_spread(seeds, "accuracy")
    spread = spread or 0
    return 100 * mean, 100 * max(mean - spread, 0), 100 * min(mean + spread, 1)


def _beta_sweep(evaluations: Sequence[Result]) -> Figure | None:
    """Evaluations of RAFT whose names differ only in their beta make one line. SFT's accuracy is a level line."""
    sweeps: dict[tuple[str, str], dict[float, list[Result]]] = defaultdict(dict)
    baselines: dict[str, dict[str, list[Result]]] = defaultdict(dict)
    for (method, data), seeds in seeds_by_cell(evaluations, "accuracy").items():
        recipe = seeds[0].recipe
        if recipe and recipe.objective == "sft":
            baselines[data][method] = seeds
        elif recipe and recipe.objective == "raft" and recipe.objective_beta:
            name = method.replace(f", beta {recipe.objective_beta}", "")
            sweeps[data, name][recipe.objective_beta] = seeds
    swept = {key: by_beta for key, by_beta in sweeps.items() if len(by_beta) > 1}
    if not swept:
        return None
    figure, panels = _panels(sorted({data for data, _ in swept}), "beta", METRICS["accuracy"][0])
    for (data, name), by_beta in swept.items():
        axes = panels[data]
        betas = sorted(by_beta)
        means, lows, highs = np.array([_accuracy(by_beta[beta]) for beta in betas]).T
        axes.errorbar(betas, means, [means - lows, highs - means], marker="o", capsize=3, label=name)
        axes.set_xscale("log")
        if len(betas) <= _MOST_BETAS_MARKED:
            axes.set_xticks(betas, [f"{beta:g}" for beta in betas])
            axes.set_xticks([], minor=True)
    for data, axes in panels.items():
        for index, (name, seeds) in enumerate(baselines[data].items()):
            mean, low, high = _accuracy(seeds)
            axes.axhline(mean, color="gray", linestyle=["--", ":", "-."][index % 3], label=name)
            axes.axhspan(low, high, color="gray", alpha=0.15, linewidth=0)
        bottom, top = axes.get_ylim()
        axes.set_ylim(max(bottom, 0), min(top, 100))
        for line in axes.lines:
            line.set_clip_on(False)  # a point at 0% or 100% lies on the frame
        axes.legend()
    return figure


def _coverage(evaluations: Sequence[Result]) -> Figure | None:
    """Plots the accuracy of the answers that reach a confidence against their share. One line shows the thresholds."""
    found = coverage_curves(evaluations)
    if not found:
        return None
    x_label = "Coverage: rows answered (%)\nThe numbers are values of --min-confidence"
    figure, panels = _panels(list(found), x_label, "Accuracy of the answered rows (%)", height=4.4, width=5)
    methods = list(dict.fromkeys(result.method for result in evaluations if result.metrics.get("by_confidence")))
    lines = {}
    for data, curves in found.items():
        for method, curve in curves.items():
            points = 100 * np.array(list(curve.values()))
            colour = f"C{methods.index(method) % 10}"
            [lines[method]] = panels[data].plot(*points.T, marker="o", markersize=3, color=colour)
        last_marked = math.inf
        for threshold, point in zip(curve, points, strict=True):
            if last_marked - point[0] > 4:  # or the numbers would overlap
                panels[data].annotate(f"{threshold:g}", point, (3, 4), textcoords="offset points", color=colour)
                last_marked = point[0]
        panels[data].margins(0.1)
    _add_legend(figure, lines)
    return figure


def _output_length(evaluations: Sequence[Result]) -> Figure | None:
    means: dict[str, dict[str, float]] = defaultdict(dict)
    for (method, data), seeds in seeds_by_cell(evaluations, "output_tokens").items():
        means[data][fill(method, 40)] = mean_and_spread(seeds, "output_tokens")[0]
    methods = set().union(*means.values())
    if not 0 < len(methods) <= _MOST_METHODS_NAMED:
        return None
    n_lines = max(method.count("\n") + 1 for method in methods)
    height = 1.2 + len(methods) * (0.1 + 0.18 * n_lines)
    figure, panels = _panels(sorted(means), "Output tokens an answer", "", height, width=7)
    for data, axes in panels.items():
        bars = axes.barh(list(means[data]), list(means[data].values()))
        axes.bar_label(bars, fmt="%.1f", padding=2)
        axes.margins(x=0.15)
        axes.invert_yaxis()
    return figure


def _class_label(name: str, number: int) -> str:
    """A very long name loses its middle, and gets its number in the plot, so that no two look alike."""
    if len(name) <= _LONGEST_CLASS_NAME:
        return name
    kept = _LONGEST_CLASS_NAME // 2 - 3
    return f"{name[:kept]}…{name[-kept:]} ({number})"


def confusion(methods: Mapping[str, Sequence[Classes]]) -> Figure:
    """Plots each method's confusion matrix over all its seeds, as shares of each class's rows."""
    across = math.ceil(math.sqrt(len(methods)))
    down = math.ceil(len(methods) / across)
    figure = Figure(layout="constrained")
    side = 0.0
    for index, (method, seeds) in enumerate(methods.items(), 1):
        names, counts = confusion_counts(seeds, _MOST_CLASSES_PLOTTED)
        shares = np.array(counts) / np.sum(counts, 1, keepdims=True).clip(1)
        labels = [_class_label(name, number) for number, name in enumerate(names, 1)]
        side = max(side, 2 + 0.26 * len(labels) + 0.07 * max(map(len, labels)))  # inches
        axes = figure.add_subplot(down, across, index)
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        axes.set_xticks(range(len(labels) + 1), [*labels, "(anything else)"], rotation=90, parse_math=False)
        axes.set_yticks(range(len(labels)), labels, parse_math=False)
        axes.set_title(fill(method, 24 + len(labels)), parse_math=False)
        axes.set_xlabel("Predicted (% of the class's rows)")
        axes.set_ylabel("Class (those most confused)" if len(seeds[0]) > len(labels) else "Class")
        for row, column in zip(*shares.nonzero(), strict=True):
            colour = "white" if shares[row, column] > 0.6 else "black"
            axes.text(column, row, f"{100 * shares[row, column]:.0f}", ha="center", va="center", size=7, color=colour)
    figure.set_size_inches(side * across, side * down)
    return figure


def make_plots(evaluations: Sequence[Result], runs: Sequence[Result]) -> dict[str, Figure]:
    """Returns {file name: plot} for each plot that these results have data for."""
    figures = {"loss": _training_loss(runs)}
    for name, curve in _VALIDATION_CURVES.items():
        figures[name] = _curves(runs, "validation", *curve)
    figures["training_rda"] = _training_rda(runs)
    figures["beta"] = _beta_sweep(evaluations)
    figures["coverage"] = _coverage(evaluations)
    figures["output_length"] = _output_length(evaluations)
    for number, (data, methods) in enumerate(classes_by_test_set(evaluations).items(), 1):
        if len(methods) <= _MOST_CONFUSION_PANELS:
            figure = confusion(methods)
            figure.suptitle(data)
            figures[f"confusion_{number}"] = figure
    return {name: figure for name, figure in figures.items() if figure}
