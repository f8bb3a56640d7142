"""What `eval` and `predict` share: getting a reply to every row, from a local model or a server, into a journal."""

from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from raft_fast.batch.example import Example
from raft_fast.batch.task import Task
from raft_fast.commands.inputs import Inputs
from raft_fast.data.trained import trained_task
from raft_fast.engine.launcher import is_first_rank
from raft_fast.errors import UserError
from raft_fast.evaluation.journal import Journal
from raft_fast.evaluation.replies import RowReply
from raft_fast.evaluation.settings import EvalConfig, check_source
from raft_fast.store import recipes

if TYPE_CHECKING:
    from raft_fast.engine.ranks import Ranks
    from raft_fast.engine.resident import ResidentModel


def checked_task(config: EvalConfig) -> Task | None:
    """Checks the flags that name the model. Returns the task that it was trained for, or None if it has none."""
    check_source(config)
    if config.base_url is not None and not is_first_rank():
        raise UserError("--base-url needs one process; start it without the launcher, and raise --concurrency")
    if config.adapter and config.base_url is None:
        recipes.check_adapter(config.adapter)
    return trained_task(config)


def ask_local(
    config: EvalConfig,
    inputs: Inputs,
    ranks: "Ranks",
    journal: Journal,
    show_progress: bool,
    likelihoods: bool,
    resident: "ResidentModel | None" = None,
) -> None:
    """Runs the held-out rows that the journal lacks. Only the first rank's journal gets their replies."""
    from tqdm import tqdm

    from raft_fast.engine.start import start
    from raft_fast.evaluation.predictions import Predictor

    rows = inputs.held_out
    missing = [rows[index] for index in journal.missing(rows)]
    if not missing:
        return
    with closing(start(config, inputs.encoder, rows, ranks, resident)) as engine:
        predictor = Predictor(engine, inputs.encoder, rows, config, inputs.matcher, config.reasoning, likelihoods)
        n_done = len(rows) - len(missing)
        with tqdm(total=len(rows), initial=n_done, desc="answering", unit="row", disable=not show_progress) as progress:

            def keep(chunk: Sequence[Example], replies: Sequence[RowReply]) -> None:
                ranks.on_first(lambda: journal.add(chunk, replies))
                progress.update(len(chunk))

            predictor.ask(missing, keep)


def ask_server(config: EvalConfig, task: Task | None, rows: Sequence[Example], journal: Journal) -> None:
    """Asks the server about the rows that the journal lacks."""
    from tqdm import tqdm

    from raft_fast.serving.asking import ServedPredictor

    missing = [rows[index] for index in journal.missing(rows)]
    if not missing:
        return
    n_done = len(rows) - len(missing)
    predictor = ServedPredictor(config, (task or Task()).with_settings(config), rows, has_answered_before=n_done > 0)
    with tqdm(total=len(rows), initial=n_done, desc="asking", unit="row") as progress:

        def keep(chunk: Sequence[Example], replies: Sequence[RowReply]) -> None:
            journal.add(chunk, replies)
            progress.update(len(chunk))

        predictor.ask(missing, keep)
