"""The step benchmark's results as JSON, tables and a plot."""

import json
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from raft_fast.store.files import write_whole

Entry = dict[str, Any]

OURS = "raft_fast"
_COLUMNS = "Step", "Time against ours", "Range", "Examples/s", "Useful TFLOP/s", "Peak GB", "Note"
_PLOTTED = OURS, "Flat varlen RAFT", "Padded RAFT with Liger", "Padded RAFT", "TRL's DPO", "SFT"
_TITLES = {"cub": "CUB (256 image tokens)", "large": "Large image (1,280)", "text": "Text"}


def _table(entries: dict[str, Entry], n_examples: int) -> str:
    rows = [list(_COLUMNS), ["---"] * len(_COLUMNS)]
    for name, entry in entries.items():
        figures = [""] * 5
        if ratios := entry.get("ratios"):  # round by round
            figures[:2] = f"{statistics.median(ratios):.2f}\u00d7", f"{min(ratios):.2f} to {max(ratios):.2f}"
        if entry.get("seconds"):
            median = statistics.median(entry["seconds"])
            rates = n_examples / median, entry["useful_flops"] / median / 1e12, entry["peak_bytes"] / 1e9
            figures[2:] = [f"{value:.3g}" for value in rates]
        rows.append([name, *figures, entry["note"]])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _plot(shapes: dict[str, dict[str, Entry]], setting: str) -> Figure:
    figure = Figure(figsize=(2 + 2.8 * len(shapes), 2.7), layout="constrained")
    panels = figure.subplots(1, len(shapes), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (shape, entries) in zip(panels, shapes.items(), strict=True):
        ratios = {name: statistics.median(each) for name in _PLOTTED if (each := entries.get(name, {}).get("ratios"))}
        colours = ["tab:orange" if name == OURS else "silver" if name == "SFT" else "tab:blue" for name in ratios]
        axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color=colours), fmt="%.1f\u00d7", padding=2)
        axes.set_title(_TITLES[shape], fontsize="medium")
        axes.margins(x=0.17)
    panels[0].invert_yaxis()
    figure.supxlabel(f"Time of a step against ours. {setting}", fontsize="small")
    return figure


def write_results(results: dict[str, Any], folder: Path, with_plot: bool = False) -> str:
    """Returns the tables."""
    setting = "{hardware}, {dtype}, size {size}, {rounds} rounds.".format(**results)
    page = f"# A training step\n\n{setting}\n"
    for shape, entries in results["shapes"].items():
        count = results["examples"][shape]
        page += f"\n## `{shape}`, {count} example(s) a step\n\n{_table(entries, count)}\n"
    write_whole(folder / "step.json", f"{json.dumps(results)}\n".encode())
    write_whole(folder / "step.md", page.encode())
    if with_plot:
        _plot(results["shapes"], setting).savefig(folder / "step.png", dpi=100)
    return page
