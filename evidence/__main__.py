"""The entry point: `python -m evidence --help`."""

from pathlib import Path
from typing import Literal, get_args

import tyro

from evidence import plots, tasks
from evidence.parity import Parity
from evidence.recording import Experiment, record
from evidence.rounding import Rounding
from raft_fast import UserError

Name = Literal["commonsenseqa", "gsm8k", "grocery", "parity", "rounding"]
_PLOTS = {
    "commonsenseqa": plots.comparison,
    "gsm8k": plots.comparison,
    "parity": plots.parity,
    "rounding": plots.rounding,
}


def main(
    commonsenseqa: Path | None = None,
    gsm8k: Path | None = None,
    grocery: Path | None = None,
    only: tuple[Name, ...] = get_args(Name),
    output: Path = Path("runs/evidence"),
    results: Path = Path("evidence/results"),
) -> None:
    """Run the experiments of docs/results.md. A second call skips the trainings and evaluations that have finished.

    Args:
        commonsenseqa: The folder with train_rand_split.jsonl and dev_rand_split.jsonl.
        gsm8k: The file of questions with published solutions, as canonical rows.
        grocery: The fruit photos: train/CLASS/ and test/CLASS/.
        only: The experiments to run.
        output: The folder for the runs.
        results: The folder for each experiment's figures and plot.
    """

    def needed(path: Path | None, name: str) -> Path:
        if path is None or not path.exists():
            raise UserError(f"--{name} {path or 'PATH'}: the data is missing; --only runs the other experiments")
        return path

    experiments: dict[str, Experiment] = {"parity": Parity(), "rounding": Rounding()}
    for name, source in {"commonsenseqa": commonsenseqa, "gsm8k": gsm8k, "grocery": grocery}.items():
        if name in only:
            experiments[name] = getattr(tasks, name)(needed(source, name))
    for name in only:
        record(experiments[name], _PLOTS.get(name), output / name, results)
        print(f"saved the results of {name} in {results}")


if __name__ == "__main__":
    try:
        tyro.cli(main, prog="python -m evidence")
    except UserError as error:
        raise SystemExit(f"error: {error}") from None
