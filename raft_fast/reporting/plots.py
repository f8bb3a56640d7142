"""The paper's figures: curves by step (Figures 3, 8 and 9), the beta sweep and output length (Figure 5)."""

import io
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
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
_SMOOTHED_SHARE, _FEWEST_SMOOTHED_PAIRS = 0.1, 32  # of a run's steps; in a window
_MOST_CLASSES_PLOTTED, _MOST_CONFUSION_PANELS = 26, 12
# More names cannot be read, and laying them out takes longer than all the rest.
_MOST_METHODS_NAMED, _MOST_BETAS_MARKED = 40, 12


def png(figure: Figure) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()


def _wrapped(name: str) -> str:
    return textwrap.fill(name, 32, break_long_words=False, break_on_hyphens=False)


def _panels(
    titles: Sequence[str], x_label: str, y_label: str, height: float = 3.4, width: float = 4
) -> tuple[Figure, dict[str, Any]]:
    across = min(len(titles), _MOST_PANELS_ACROSS)
    down = -(-len(titles) // across)
    figure = Figure(figsize=(width * across + 3, height * down), layout="constrained")
    panels = {title: figure.add_subplot(down, across, index) for index, title in enumerate(titles, 1)}
    for title, axes in panels.items():
        axes.set(title=title, xlabel=x_label, ylabel=y_label)
        axes.grid(alpha=0.3)
    return figure, panels


def _window(run: Result) -> int:
    """Returns the steps to average a batch's RDA over: a tenth of the run, and enough for 32 pairs."""
    batch_size = run.recipe.batch_size if run.recipe else 1
    return max(round(_SMOOTHED_SHARE * len(run.metrics["train"])), -(-_FEWEST_SMOOTHED_PAIRS // batch_size), 2)


def _with_smoothed_rda(run: Result, window: int) -> Result:
    """Returns the run with, at the last step of each full window, the mean RDA over that window."""
    steps = [step for step in run.metrics["train"] if step.get("rda") is not None]
    window = min(window, len(steps))
    means = list(np.convolve([step["rda"] for step in steps], np.ones(window) / window, "valid")) if steps else []
    smoothed = [{"step": step["step"], "rda": mean} for step, mean in zip(steps[window - 1 :], means, strict=True)]
    return replace(run, metrics={"train": smoothed})


def _training_rda(runs: Sequence[Result]) -> Figure | None:
    """Each step has other pairs, so a single one's RDA is mostly noise."""
    window = max(map(_window, runs), default=0)
    title = f"Training RDA (%),\nmoving mean of {window} steps' batches"
    return _curves([_with_smoothed_rda(run, window) for run in runs], "train", "rda", title, 100)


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
    methods = {method: index for index, method in enumerate(dict.fromkeys(run.method for run in runs))}
    lines = {}
    for (data, method), by_step in values.items():
        steps, index = sorted(by_step), methods[method]
        colour, marker = colormaps["tab10"](index % 10), "o" if section == "validation" or len(steps) == 1 else ""
        low, mean, high = ([reduce(by_step[step]) for step in steps] for reduce in (min, np.mean, max))
        style = {"color": colour, "marker": marker, "markersize": 3, "linestyle": ["-", "--", ":"][index % 3]}
        [lines[method]] = panels[data].plot(steps, mean, **style)
        panels[data].fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
        panels[data].xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(lines) > _MOST_METHODS_NAMED:
        figure.suptitle(f"{len(lines)} methods, too many for a legend")
        return figure
    figure.set_figheight(
        max(figure.get_figheight(), 0.24 * sum(_wrapped(name).count("\n") + 1 for name in lines) + 0.3)
    )
    figure.legend(list(lines.values()), [_wrapped(name) for name in lines], loc="outside right upper")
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
            curves.append(replace(run, data=f"{term}\n{run.data}", metrics={"train": steps}))
    return _curves(curves, "train", "term", "Training loss", 1)


class _Accuracy(NamedTuple):
    """In percent: the mean over seeds, and a standard deviation either way, within 0 and 100."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, seeds: Sequence[Result]) -> "_Accuracy":
        mean, spread = mean_and_spread(seeds, "accuracy")
        spread = spread or 0
        return cls(100 * mean, 100 * max(mean - spread, 0), 100 * min(mean + spread, 1))


def _plot_sweep(axes: Any, name: str, by_beta: Mapping[float, _Accuracy]) -> None:
    betas = sorted(by_beta)
    means, lows, highs = np.array([by_beta[beta] for beta in betas]).T
    axes.errorbar(betas, means, [means - lows, highs - means], marker="o", capsize=3, label=name)
    axes.set_xscale("log")
    if len(betas) <= _MOST_BETAS_MARKED:
        axes.set_xticks(betas, [f"{beta:g}" for beta in betas])
        axes.set_xticks([], minor=True)


def _beta_sweep(evaluations: Sequence[Result]) -> Figure | None:
    """Evaluations of RAFT whose names differ only in their beta make one line. SFT's accuracy is a level line."""
    sweeps: dict[tuple[str, str], dict[float, _Accuracy]] = defaultdict(dict)
    baselines: dict[str, dict[str, _Accuracy]] = defaultdict(dict)
    for (method, data), seeds in seeds_by_cell(evaluations, "accuracy").items():
        recipe = seeds[0].recipe
        if recipe and recipe.objective == "sft":
            baselines[data][method] = _Accuracy.of(seeds)
        elif recipe and recipe.objective == "raft" and recipe.objective_beta:
            name = method.replace(f", beta {recipe.objective_beta}", "")
            sweeps[data, name][recipe.objective_beta] = _Accuracy.of(seeds)
    swept = {key: by_beta for key, by_beta in sweeps.items() if len(by_beta) > 1}
    if not swept:
        return None
    figure, panels = _panels(sorted({data for data, _ in swept}), "beta", METRICS["accuracy"][0])
    for (data, name), by_beta in swept.items():
        _plot_sweep(panels[data], name, by_beta)
    for data, axes in panels.items():
        for index, (name, accuracy) in enumerate(baselines[data].items()):
            axes.axhline(accuracy.mean, color="gray", linestyle=["--", ":", "-."][index % 3], label=name)
            axes.axhspan(accuracy.low, accuracy.high, color="gray", alpha=0.15, linewidth=0)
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
    for data, curves in found.items():
        axes = panels[data]
        for method, curve in curves.items():
            points = 100 * np.array(list(curve.values()))
            [line] = axes.plot(*points.T, marker="o", markersize=3, label=_wrapped(method))
        last_marked = np.inf
        for threshold, point in zip(curve, points, strict=True):
            if last_marked - point[0] > 4:  # or the numbers would overlap
                axes.annotate(f"{threshold:g}", point, (3, 4), textcoords="offset points", color=line.get_color())
                last_marked = point[0]
        if len(curves) <= _MOST_METHODS_NAMED:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def _output_length(evaluations: Sequence[Result]) -> Figure | None:
    if not (found := seeds_by_cell(evaluations, "output_tokens")):
        return None
    methods = {method for method, _ in found}
    if len(methods) > _MOST_METHODS_NAMED:
        return None
    height = 1.2 + len(methods) * (0.1 + 0.18 * max(_wrapped(method).count("\n") + 1 for method in methods))
    figure, panels = _panels(sorted({data for _, data in found}), "Output tokens an answer", "", height, width=6)
    for data, axes in panels.items():
        means = {
            method: mean_and_spread(seeds, "output_tokens")[0] for (method, d), seeds in found.items() if d == data
        }
        axes.bar_label(axes.barh(list(map(_wrapped, means)), list(means.values())), fmt="%.1f", padding=2)
        axes.margins(x=0.15)
        axes.invert_yaxis()
    return figure


def confusion(methods: Mapping[str, Sequence[Classes]]) -> Figure:
    """Plots each method's confusion matrix over all its seeds, as shares of each class's rows."""
    matrices = {method: confusion_counts(seeds, _MOST_CLASSES_PLOTTED) for method, seeds in methods.items()}
    side = 2.6 + 0.34 * max(len(names) for names, _ in matrices.values())
    across = min(len(matrices), 3)
    down = -(-len(matrices) // across)
    figure = Figure(figsize=(side * across, side * down), layout="constrained")
    for index, (method, (names, counts)) in enumerate(matrices.items(), 1):
        axes, shares = (
            figure.add_subplot(down, across, index),
            np.array(counts) / np.sum(counts, 1, keepdims=True).clip(1),
        )
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        labels = [name if len(name) <= 24 else f"{name[:23]}…" for name in names]
        axes.set_xticks(range(len(names) + 1), [*labels, "(anything else)"], rotation=60, ha="right", parse_math=False)
        axes.set_yticks(range(len(names)), labels, parse_math=False)
        is_part = len(methods[method][0]) > len(names)
        axes.set(
            xlabel="Predicted (% of the class's rows)", ylabel="Class (those most confused)" if is_part else "Class"
        )
        axes.set_title(_wrapped(method), parse_math=False)
        for row, column in zip(*shares.nonzero(), strict=True):
            colour = "white" if shares[row, column] > 0.6 else "black"
            axes.text(column, row, f"{100 * shares[row, column]:.0f}", ha="center", va="center", size=7, color=colour)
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
