"""Asks a teacher for the completions that its journal still lacks, and adds them to the rows' pools."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict

from raft_fast.batch.example import Example
from raft_fast.errors import UserError
from raft_fast.judge import Matcher
from raft_fast.progress import ProgressBar
from raft_fast.store.journal import Journal
from raft_fast.teacher.pools import Pool
from raft_fast.teacher.prompts import MOST_FAILED_ROUNDS, Completion, Reply, Request, Teacher

logger = logging.getLogger(__name__)

_FEWEST_COMPLETIONS, _FEWEST_ROWS = 20, 3  # before a warning that comes early; one hard question proves nothing
_MANY = 0.2
_N_EXAMPLES, _SHOWN_CHARACTERS = 3, 100
_FREE = "(stored completions are judged again at no cost)"
_ADVICE = {
    "unparsed": f"end in no readable answer; ask for another form with --template, or pass --matcher {_FREE}",
    "cut_off": "were cut off; raise --max-tokens",
    "wrong": f"are wrong, and none is right; check the labels (--columns answer=COLUMN), or pass --matcher {_FREE}",
}


class StoredCompletions:
    """A teacher's completions in a journal, by their `prompt_key`."""

    def __init__(self, journal: Journal, max_tokens: int) -> None:
        self.journal = journal
        self._max_tokens = max_tokens

    def usable(self, key: str) -> list[Completion]:
        """Returns the prompt's completions, without those that were cut off at a lower limit than today's."""
        found = []
        for record in self.journal.records.get(key, ()):
            for fields in record["completions"]:
                if fields["ending"] != "cut_off" or record["max_tokens"] >= self._max_tokens:
                    found.append(Completion(**fields))
        return found

    def count(self, key: str) -> int:
        """Returns the number of the prompt's completions, usable or not."""
        return sum(len(record["completions"]) for record in self.journal.records.get(key, ()))

    def add(self, request: Request, reply: Reply) -> None:
        record = {"key": request.key, "id": request.prompt.id} | asdict(reply) | {"max_tokens": self._max_tokens}
        del record["failure"], record["is_refusal"]
        self.journal.add([record])


class _EarlyWarnings:
    """Warns once, with examples, when many completions are useless, so that the user can stop before paying more."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._rows: set[str] = set()
        self._examples: dict[str, dict[str, str]] = defaultdict(dict)  # {verdict: {a row's place: a line}}
        self._given: set[str] = set()

    def add(self, row: Example, text: str, verdict: str, answer: str | None) -> None:
        verdict = verdict.removesuffix("_without_reasoning")
        self._counts[verdict] += 1
        self._rows.add(row.source)
        found = f"the answer {answer[:_SHOWN_CHARACTERS]!r}" if answer else f"it ends {text[-_SHOWN_CHARACTERS:]!r}"
        if len(self._examples[verdict]) < _N_EXAMPLES:
            line = f"  {row.source}: {found}; the label is {row.answer[:_SHOWN_CHARACTERS]!r}"
            self._examples[verdict].setdefault(row.source, line)

    def warn(self, is_over: bool) -> None:
        counts, total = self._counts, self._counts.total()
        if not is_over and (total < _FEWEST_COMPLETIONS or len(self._rows) < _FEWEST_ROWS):
            return
        for verdict, advice in _ADVICE.items():
            is_due = counts[verdict] > _MANY * total and not (verdict == "wrong" and counts["right"])
            if is_due and verdict not in self._given:
                self._given.add(verdict)
                examples = "\n".join(self._examples[verdict].values())
                with ProgressBar.external_write_mode():
                    logger.warning("warning: %d of %d completions %s\n%s", counts[verdict], total, advice, examples)


class Sampler:
    """Adds completions to `pools`. `prompts` and `keys` are their `teacher_prompt` and `prompt_key`."""

    def __init__(
        self,
        pools: Sequence[Pool],
        prompts: Sequence[Example],
        keys: Sequence[str],
        matcher: Matcher,
        stored: StoredCompletions,
        is_filling: bool = False,
    ) -> None:
        self._pools = pools
        self._prompts = dict(zip(keys, prompts, strict=True))
        self._matcher = matcher
        self._stored = stored
        self._is_filling = is_filling
        self._pools_by_key: dict[str, list[Pool]] = defaultdict(list)  # rows with one prompt share their completions
        for key, pool in zip(keys, pools, strict=True):
            self._pools_by_key[key].append(pool)
        self._failed_rounds: Counter[str] = Counter()
        self._failures: dict[str, Reply] = {}
        self._warnings = _EarlyWarnings()

    def run(
        self, make_teacher: Callable[[], Teacher], k: int, stop_early: bool, skip_refused: bool
    ) -> tuple[int, list[str]]:
        """Asks in rounds for `k` completions a row, or with `stop_early` until it has enough.

        `make_teacher` is called only if something is missing. Returns how many prompts are still short of
        completions, and what went wrong. With `skip_refused`, a prompt that the server refuses only gets a warning.
        """
        missing = self._missing(k, stop_early)
        self._warnings.warn(is_over=False)
        stopped_by = None
        with self._progress_bar(k, is_shown=bool(missing)) as progress:

            def receive(request: Request, reply: Reply) -> None:
                self._receive(request, reply, k)
                progress.update(min(len(reply.completions), request.count))

            while stopped_by is None:
                requests = [request for request in missing if self._failed_rounds[request.key] < MOST_FAILED_ROUNDS]
                if not requests:
                    break
                stopped_by = self._ask(make_teacher(), requests, receive)
                missing = self._missing(k, stop_early)
        self._warnings.warn(is_over=True)
        if stopped_by is not None:
            return len(missing), [stopped_by]
        failures = []
        for request in missing:
            reply = self._failures[request.key]
            failure = f"{request.prompt.source}: {reply.failure}"
            if not reply.is_refusal:
                failures.append(failure)
            elif skip_refused:
                logger.warning("warning: skipped %s", failure)
            else:
                failures.append(f"{failure} (--skip-bad-rows goes on without its traces)")
        return len(failures), failures

    def _progress_bar(self, k: int, is_shown: bool) -> ProgressBar:
        n_stored = sum(min(len(self._stored.usable(key)), k) for key in self._prompts)
        return ProgressBar(
            desc="filling" if self._is_filling else "sampling",
            unit="completion",
            total=len(self._prompts) * k,
            initial=n_stored,
            disable=not is_shown,
            # A local teacher's replies come a batch at once, so each is shown, and the rate is the mean of all.
            mininterval=0,
            miniters=1,
            smoothing=0,
        )

    def _ask(self, teacher: Teacher, requests: list[Request], receive: Callable[[Request, Reply], None]) -> str | None:
        """Runs one round. Returns the error that stopped it, if there are completions to write all the same."""
        self._failed_rounds.update(request.key for request in requests)  # until a reply says otherwise
        try:
            teacher.answer(requests, receive)
        except UserError as error:
            if self._is_filling or any(pool.completions for pool in self._pools):
                return str(error)
            raise
        return None

    def _receive(self, request: Request, reply: Reply, k: int) -> None:
        if not reply.completions:
            self._failures[request.key] = reply
            return
        self._stored.add(request, reply)
        self._failed_rounds[request.key] = 0
        self._judge_new(request.key, k)
        self._warnings.warn(is_over=False)

    def _judge_new(self, key: str, k: int) -> None:
        for pool in self._pools_by_key[key]:
            for completion in self._stored.usable(key)[len(pool.completions) : k]:
                verdict, answer = pool.add(completion, self._matcher)
                if not self._is_filling:  # hinted completions are all on one side
                    self._warnings.add(pool.row, completion.text, verdict, answer)

    def _missing(self, k: int, stop_early: bool) -> list[Request]:
        """Brings the pools up to date, and returns a request for each prompt that needs more completions."""
        missing = []
        for key, pools in self._pools_by_key.items():
            self._judge_new(key, k)
            count = k - len(pools[0].completions)
            if stop_early:
                if all(pool.has_enough for pool in pools):
                    continue
                count = min(count, pools[0].at_a_time)
            if count:
                missing.append(Request(key, self._prompts[key], count, self._stored.count(key)))
        return missing
