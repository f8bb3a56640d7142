"""What `eval` and `predict` share: getting a reply to every row, from a local model or a server, through a journal."""

import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from raft_fast.batch.example import Example
from raft_fast.batch.task import Task
from raft_fast.commands.inputs import Inputs
from raft_fast.commands.settings import with_actual_precision
from raft_fast.data.reading import ReadResult, describe_paths, report_bad_rows
from raft_fast.data.rows import BadRow
from raft_fast.engine.launcher import is_first_rank
from raft_fast.errors import UserError
from raft_fast.evaluation.replies import RowReply, check_rankable, known_answers, ranked_form, temperature_for
from raft_fast.evaluation.settings import EvalConfig, check_source, fingerprint_of_replies
from raft_fast.store import fingerprints, migration
from raft_fast.store.fingerprints import Fingerprint, digest
from raft_fast.store.journal import Journal, open_journal
from raft_fast.store.trained import check_adapter, trained_task

if TYPE_CHECKING:
    from raft_fast.engine.ranks import Ranks
    from raft_fast.engine.resident import ResidentModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answers:
    config: EvalConfig  # with the precision that the model ran in
    fingerprint: Fingerprint  # taken before the model ran, in case a file changed meanwhile
    rows: list[Example]  # without those that a server refused
    replies: list[RowReply]


def checked_task(config: EvalConfig) -> Task | None:
    """Checks the flags that name the model. Returns the task that it was trained for, or None if it has none."""
    check_source(config)
    if config.base_url is not None and not is_first_rank():
        raise UserError("--base-url needs one process; start it without the launcher, and raise --concurrency")
    if config.adapter and config.base_url is None:
        check_adapter(config.adapter)
    return trained_task(config)


def _requests(rows: Sequence[Example], likelihoods: bool, form: str | None) -> list[object]:
    """Returns what each row's reply depends on: its prompt and what is ranked; with likelihoods, all that is scored."""
    requests: list[list[object]] = []
    if likelihoods:
        from raft_fast.evaluation.predictions import alternatives

        all_answers = sorted({row.answer for row in rows})
        requests = [[fingerprints.of_rows([row]), alternatives(row, all_answers)] for row in rows]
    else:
        requests = [[row.turns(row.question_with_choices), [image.digest for image in row.images]] for row in rows]
    digest_once = functools.cache(digest)
    return [[*request, digest_once(known_answers(row, form))] for row, request in zip(rows, requests, strict=True)]


class _Replies:
    """The replies that a journal holds for these rows, this model and these settings."""

    def __init__(self, journal: Journal, config: EvalConfig, rows: Sequence[Example], likelihoods: bool) -> None:
        self._journal = journal
        self._fingerprint = fingerprint_of_replies(config)
        # Empty settings are left out, so that a release can add one. The precision is stored beside each reply.
        by_content = fingerprints.without_paths(self._fingerprint)
        model = digest({name: value for name, value in by_content.items() if value and name != "precision"})
        form = ranked_form(config, trained_task(config), config.reasoning)
        requests = _requests(rows, likelihoods, form)
        self._keys = {row: digest([model, request]) for row, request in zip(rows, requests, strict=True)}

        earlier = migration.replies_of_e53ae9d(journal, self._fingerprint, config.adapter, rows, likelihoods)
        for row, record in earlier.items():
            if self._keys[row] not in journal.records and not known_answers(row, form):  # they were all free
                journal.add([record | {"key": self._keys[row]}])

        stored = [record for key in self._keys.values() for record in journal.records.get(key, ())]
        if config.base_url is None:
            config = with_actual_precision(config, stored[-1]["precision"] if stored else None)
        self.config = config
        self._replies: dict[str, RowReply] = {}
        for record in stored:
            if record["precision"] == config.precision:
                self._replies[record["key"]] = RowReply(**record["reply"])

        if self._replies:
            n_done = len(self.answers().rows)
            logger.info("resuming: %s holds the replies to %d of %d rows", journal.path, n_done, len(rows))
        elif journal.records:
            logger.info("the replies in %s are for other rows, weights or settings; starting anew", journal.path)

    def missing(self) -> list[Example]:
        """Returns one row for each request that has no reply yet."""
        by_key: dict[str, Example] = {}
        for row, key in self._keys.items():
            if key not in self._replies:
                by_key.setdefault(key, row)
        return list(by_key.values())

    def add(self, rows: Sequence[Example], replies: Sequence[RowReply]) -> None:
        new = {self._keys[row]: reply for row, reply in zip(rows, replies, strict=True)}
        precision = self.config.precision
        self._journal.add({"key": key, "precision": precision, "reply": asdict(new[key])} for key in new)
        self._replies |= new

    def bad_rows(self, refusals: Mapping[Example, str]) -> list[BadRow]:
        """Returns the rows that were refused, and the others that make the same requests."""
        causes = {self._keys[row]: cause for row, cause in refusals.items()}
        return [BadRow(row.source, causes[key]) for row, key in self._keys.items() if key in causes]

    def answers(self) -> Answers:
        rows = [row for row, key in self._keys.items() if key in self._replies]
        replies = [self._replies[self._keys[row]] for row in rows]
        return Answers(self.config, self._fingerprint | {"precision": self.config.precision}, rows, replies)


@contextmanager
def _journaled(predictions: Path, config: EvalConfig, rows: Sequence[Example], likelihoods: bool) -> Iterator[_Replies]:
    """Holds the command's lock. The journal is removed once the block has written the results without an error."""
    check_rankable(config, rows)
    with open_journal(predictions.with_name(f"{predictions.name}.unfinished")) as journal:
        yield _Replies(journal, config, rows, likelihoods)
        journal.remove()


@contextmanager
def local_answers(
    config: EvalConfig,
    inputs: Inputs,
    predictions: Path,
    ranks: "Ranks",
    show_progress: bool,
    likelihoods: bool,
    resident: "ResidentModel | None" = None,
) -> Iterator[Answers]:
    """Runs the held-out rows that the journal lacks, on all ranks. Write `predictions` inside the block."""
    from raft_fast.engine.start import start
    from raft_fast.evaluation.predictions import Predictor
    from raft_fast.progress import ProgressBar

    rows = inputs.held_out
    with ExitStack() as stack:
        # Only the first rank's copy of the replies is added to.
        replies = ranks.on_first(lambda: stack.enter_context(_journaled(predictions, config, rows, likelihoods)))
        missing = replies.missing()
        if missing:
            with closing(start(replies.config, inputs.encoder, rows, ranks, resident)) as engine:
                task = inputs.encoder.task
                form = ranked_form(config, task, config.reasoning)
                predictor = Predictor(engine, inputs.encoder, rows, config, config.reasoning, form, likelihoods)
                n_done = len(rows) - len(missing)
                progress = ProgressBar(desc="answering", total=len(rows), initial=n_done, disable=not show_progress)
                with progress:
                    for chunk, of_chunk in predictor.ask(missing):
                        for index, row in enumerate(chunk):
                            of_chunk[index] = of_chunk[index].calibrated(temperature_for(row, task))
                        ranks.on_first(functools.partial(replies.add, chunk, of_chunk))
                        progress.update(len(chunk))
        yield ranks.on_first(replies.answers)


@contextmanager
def served_answers(config: EvalConfig, task: Task | None, rows: list[Example], predictions: Path) -> Iterator[Answers]:
    """Asks the server about the rows that the journal lacks. A row that it refuses is a bad row.

    Write `predictions` inside the block.
    """
    from raft_fast.progress import ProgressBar
    from raft_fast.serving.asking import ServedPredictor

    with _journaled(predictions, config, rows, likelihoods=False) as replies:
        missing = replies.missing()
        if missing:
            has_answered_before = bool(replies.answers().rows)
            predictor = ServedPredictor(config, (task or Task()).with_settings(config), rows, has_answered_before)
            with ProgressBar(desc="asking", total=len(rows), initial=len(rows) - len(missing)) as progress:

                def keep(row: Example, reply: RowReply) -> None:
                    replies.add([row], [reply])
                    progress.update()

                refusals = predictor.ask(missing, keep)
            reading = ReadResult(describe_paths(config.data), replies.answers().rows, replies.bad_rows(refusals))
            report_bad_rows([reading], config.skip_bad_rows)
        answers = replies.answers()
        n_filtered = sum(reply.is_filtered for reply in answers.replies)
        if n_filtered:
            logger.warning("warning: the server withheld all or part of %d replies, marked `filtered`", n_filtered)
        yield answers
