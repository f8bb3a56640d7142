"""The trainings and evaluations that make up a comparison, and how long they will take."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raft_fast.commands.comparison.rows import Rows
from raft_fast.commands.comparison.settings import CompareConfig, Method, methods_of, training_config
from raft_fast.config import TrainConfig
from raft_fast.evaluation.replies import ranked_form
from raft_fast.store.trained import answers_with_reasoning, task_to_save

FIRST_STEPS = 3  # the time is first estimated after so many


@dataclass(frozen=True)
class Job:
    """A training run, or an evaluation. The untrained model's evaluation has no method and no run."""

    output: Path
    split: str  # "train" for a training run
    method: Method | None = None
    run: TrainConfig | None = None

    @property
    def trains(self) -> bool:
        return self.split == "train"


def jobs_of(config: CompareConfig, rows: Rows) -> list[Job]:
    """Returns the jobs seed by seed, so that a comparison that is stopped early can be reported with fewer --seeds.

    RAFT goes first: most of the time is its runs', so its first steps tell the most about the whole.
    """
    methods = sorted(methods_of(config), key=lambda method: method.objective != "raft")
    jobs = [Job(config.output / "runs" / "untrained" / "test", "test")]
    for seed in range(config.seed, config.seed + config.seeds):
        for method in methods:
            run = training_config(config, method, seed)
            is_ranked = ranked_form(run, task_to_save(rows.encoder.task, run), answers_with_reasoning(run))
            if is_ranked and rows.splits["validation"]:  # to fit its temperature on
                run = run.model_copy(update={"eval_data": config.rows_file("validation")})
            jobs.append(Job(run.output, "train", method, run))
            if method.objective == "raft" and len(config.raft_betas) > 1:
                jobs.append(Job(run.output / "validation", "validation", method, run))
            jobs.append(Job(run.output / "test", "test", method, run))
    return jobs


def describe_plan(config: CompareConfig, rows: Rows, jobs: Sequence[Job], unfinished: Sequence[Job]) -> str:
    """Returns lines on the runs, their length, and how many of them are left to do."""
    n_rows = len(rows.splits["train"])
    steps = config.in_steps(n_rows).steps
    epochs = steps * config.batch_size / n_rows
    n_runs = sum(job.trains for job in jobs)
    titles = ", ".join(method.title for method in methods_of(config))
    lines = [
        f"plan: {n_runs} runs, {config.seeds} seed(s) each of {titles}; and {len(jobs) - n_runs} evaluations",
        f"each run: {steps:,} steps of {config.batch_size} examples, which are {round(epochs, 2):,g} epochs",
    ]
    if len(unfinished) < len(jobs):
        n_runs_left = sum(job.trains for job in unfinished)
        lines.append(f"left to do: {n_runs_left} runs and {len(unfinished) - n_runs_left} evaluations")
    return "\n".join(lines)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 100 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


class Pace:
    """Estimates the time that is left, from the steps and the evaluations so far."""

    def __init__(self, config: CompareConfig, rows: Rows) -> None:
        self._config = config
        self._n_rows = {split: len(of_split) for split, of_split in rows.splits.items()}
        self.steps = config.in_steps(self._n_rows["train"]).steps
        self._step_seconds: dict[str, list[float]] = {}  # by objective
        self._row_seconds: float | None = None

    @property
    def n_timed_steps(self) -> int:
        return sum(map(len, self._step_seconds.values()))

    def add_step(self, objective: str, metrics: Mapping[str, Any]) -> None:
        seconds = self._config.batch_size / metrics["examples_per_second"]
        self._step_seconds.setdefault(objective, []).append(seconds)

    def add_evaluation(self, split: str, seconds: float) -> None:
        self._row_seconds = seconds / self._n_rows[split]

    def _seconds_a_step(self) -> dict[str, float]:
        means = {}
        for objective, seconds in self._step_seconds.items():
            warm = seconds[1:] or seconds  # the first step compiles kernels
            means[objective] = sum(warm) / len(warm)
        return means

    def time_left(self, jobs: Sequence[Job], steps_done: int = 0) -> str:
        """Returns the estimate for these jobs, the first of which has taken `steps_done`. Needs a timed step."""
        by_objective = self._seconds_a_step()
        slowest = max(by_objective.values())  # stands in for an objective that has not run yet
        seconds = 0.0
        n_evaluated = 0
        for index, job in enumerate(jobs):
            if not (job.run and job.trains):
                n_evaluated += self._n_rows[job.split]
                continue
            steps = self.steps - steps_done if index == 0 else self.steps
            seconds += steps * by_objective.get(job.run.objective, slowest)
            if job.run.eval_data:
                n_validations = math.ceil(steps / (job.run.eval_every or self.steps))
                n_evaluated += n_validations * self._n_rows["validation"]
        if self._row_seconds is None:
            return f"about {_duration(seconds)} more, and the evaluations"
        return f"about {_duration(seconds + n_evaluated * self._row_seconds)} more"
