"""The entry point: `python -m evidence --help`."""

from pathlib import Path

import tyro

from evidence import plots, tasks
from evidence.parity import Parity
from evidence.recording import Experiment, record
from evidence.rounding import Rounding
from raft_fast import UserError

_PLOTS = {"parity": plots.parity, "rounding": plots.rounding}


def main(
    banking77: Path | None = None,
    grocery: Path | None = None,
    only: tuple[str, ...] = (),
    output: Path = Path("runs/evidence"),
    results: Path = Path("evidence/results"),
) -> None:
    """Run the experiments of docs/results.md. A second call skips the trainings and evaluations that have finished.

    Args:
        banking77: The folder with train.csv and test.csv.
        grocery: The fruit photos: train/CLASS/ and test/CLASS/.
        only: The experiments to run, named as their results are. By default all whose data is given.
        output: The folder for the runs.
        results: The folder for each experiment's figures and plot.
    """
    experiments: dict[str, Experiment] = {"parity": Parity(), "rounding": Rounding()}
    for source, experiments_on in (banking77, tasks.banking77), (grocery, tasks.grocery):
        if source and not source.is_dir():
            raise UserError(f"{source}: there is no such folder")
        if source:
            experiments |= experiments_on(source)
    for name in only:
        if name not in experiments:
            raise UserError(f"--only {name}: give --banking77 or --grocery, or one of {', '.join(experiments)}")
    for name in only or experiments:
        record(experiments[name], _PLOTS.get(name), output / name, results)
        print(f"saved the results of {name} in {results}")


if __name__ == "__main__":
    try:
        tyro.cli(main, prog="python -m evidence")
    except UserError as error:
        raise SystemExit(f"error: {error}") from None
