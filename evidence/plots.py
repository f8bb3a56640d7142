"""A figure for each experiment, drawn from its summary."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from evidence.summaries import Record

_METHODS = {
    "float32-all": ("float32\nall", "tab:blue"),
    "bfloat16-all": ("bf16\nall", "tab:red"),
    "bfloat16-pair": ("bf16\npair", "tab:green"),
    "bfloat16-all-beta-0": ("bf16, all\nβ = 0", "tab:gray"),
}
_LINES = "-", "--", "-.", ":"


def _panels(*titles: str) -> tuple[Figure, list[Any]]:
    figure = Figure(figsize=(4.2 * len(titles), 3.4), layout="constrained")
    panels = [figure.add_subplot(1, len(titles), index, title=title) for index, title in enumerate(titles, 1)]
    for axes in panels:
        axes.grid(axis="y", alpha=0.3)
    return figure, panels


def _line(name: str, index: int) -> Record:
    label, colour = _METHODS[name]
    return {"label": label.replace("\n", ", "), "color": colour, "linestyle": _LINES[index]}


def _points(axes: Any, methods: Mapping[str, Record], figure: str, factor: float = 100) -> None:
    """Each method's value with its interval, and its seeds if it has several."""
    for at, (name, figures) in enumerate(methods.items()):
        value, colour = factor * figures[figure]["value"], _METHODS[name][1]
        axes.vlines(at, *factor * np.array(figures[figure]["interval"]), color=colour)
        axes.plot(at, value, "o", color=colour)
        seeds = factor * np.array(figures[figure].get("seeds", []))
        axes.plot(np.full_like(seeds, at + 0.15), seeds, ".", color=colour, alpha=0.4)
    axes.set_xticks(range(len(methods)), [_METHODS[name][0] for name in methods])
    axes.margins(x=0.12)


def parity(summary: Record) -> Figure:
    figure, (*curves, gaps) = _panels("SFT term", "Reasoning term", "Relative difference in the loss")
    for index, (beta, terms) in enumerate(summary.items()):
        steps, colour = np.arange(len(terms["loss"]["fast"])) + 1, f"C{index}"
        for axes, term in zip(curves, ("sft_loss", "reasoning_loss"), strict=True):
            axes.plot(steps, terms[term]["fast"], color=colour, label=f"Fast, β = {beta}")
            axes.plot(steps[::4], terms[term]["plain"][::4], "o", color=colour, mfc="none", label=f"Plain, β = {beta}")
        gaps.plot(steps, abs(np.divide(terms["loss"]["fast"], terms["loss"]["plain"]) - 1), ".", color=colour)
    for axes in (*curves, gaps):
        axes.set_xlabel("Step")
    curves[0].legend(fontsize="small")
    return figure


def rounding(summary: Record) -> Figure:
    figure, (*curves, final) = _panels("SFT term", "Reasoning term", "Reasoning term at the end, by seed")
    for axes, term in zip(curves, ("sft_loss", "reasoning_loss"), strict=True):
        for index, (name, method) in enumerate(summary["methods"].items()):
            axes.plot(method["curves"]["step"], method["curves"][term], **_line(name, index))
        axes.set_xlabel("Step")
    curves[0].set_yscale("log")
    curves[0].legend(fontsize="small")
    _points(final, summary["methods"], "reasoning_loss", 1)
    return figure
