"""Writes a report's files."""

from collections.abc import Sequence
from pathlib import Path

from raft_fast.reporting.results import Result
from raft_fast.reporting.tables import csv_table, markdown_tables
from raft_fast.store.files import locked
from raft_fast.store.outputs import Outputs

_HEADING = (
    "# Results\n\n"
    "A cell with several seeds is their mean ± standard deviation. "
    "A cell with one has the 95% confidence interval over its rows. "
    "An accuracy is of `free` replies, of the likeliest class (`ranked`), "
    "or of a server that was held to the classes (`constrained`).\n"
)
_NOTHING_EVALUATED = "Nothing is evaluated yet: use `raft-fast eval`, or train with `--eval-data`.\n"


def write_report(
    outputs: Outputs, folder: Path, evaluations: Sequence[Result], runs: Sequence[Result], opening: str = ""
) -> str:
    """Writes report.md, results.csv and the plots, and returns the tables. `opening` goes before them."""
    from matplotlib import rc_context

    from raft_fast.reporting.plots import make_plots, png

    tables = markdown_tables(evaluations) or _NOTHING_EVALUATED
    page = [opening, _HEADING, tables]
    contents = {folder / "results.csv": csv_table(evaluations)}
    with rc_context({"text.parse_math": False}):  # a dollar sign in a name is just that
        for name, figure in make_plots(evaluations, runs).items():
            contents[folder / f"{name}.png"] = png(figure)
            page.append(f"![{name.replace('_', ' ')}]({name}.png)\n")
    contents[folder / "report.md"] = "\n".join(filter(None, page)).encode()

    stale = [path for path in folder.glob("*.png") if outputs.wrote(path)]
    with locked(folder, "report.md"):
        outputs.commit(dict.fromkeys(stale) | contents)
    return tables
