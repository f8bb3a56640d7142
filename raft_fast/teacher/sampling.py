"""Asks a teacher for what its journal still lacks, and sorts the completions into right and wrong traces (Eq. 5)."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from tqdm import tqdm

from raft_fast.batch.example import Example
from raft_fast.errors import UserError
from raft_fast.judge import Matcher, judge
from raft_fast.teacher.early_warnings import EarlyWarnings
from raft_fast.teacher.journal import Journal
from raft_fast.teacher.prompts import MOST_FAILED_ROUNDS, Completion, Reply, Request, Teacher

_VERDICTS = "right", "wrong", "right_without_reasoning", "wrong_without_reasoning", "cut_off", "refused", "unparsed"


def verdict_of(completion: Completion, row: Example, matcher: Matcher) -> tuple[str, str | None]:
    """Returns one of `_VERDICTS`, and the answer that was found. Only "right" and "wrong" are trained on."""
    if completion.ending != "finished":
        return completion.ending, None
    judgement = judge(completion.text, row, matcher)
    if judgement.verdict == "unreadable":
        return "unparsed", judgement.answer
    return judgement.verdict + ("" if judgement.has_reasoning else "_without_reasoning"), judgement.answer


@dataclass(frozen=True)
class Pool:
    """A row's completions, each with its verdict and the answer that was found in it."""

    row: Example
    completions: list[Completion] = field(default_factory=list)
    verdicts: list[str] = field(default_factory=list)
    answers: list[str | None] = field(default_factory=list)

    at_a_time: ClassVar[int] = 4  # completions to ask for, when the row may need no more

    def verdict(self, completion: Completion, matcher: Matcher) -> tuple[str, str | None]:
        return verdict_of(completion, self.row, matcher)

    def texts(self, wanted: str) -> tuple[str, ...]:
        return tuple(c.text for c, verdict in zip(self.completions, self.verdicts, strict=True) if verdict == wanted)

    @property
    def has_enough(self) -> bool:
        return self.with_traces.has_pair

    @property
    def with_traces(self) -> Example:
        """The row with the new right and wrong traces after those that it had."""
        right, wrong = self.texts("right"), self.texts("wrong")
        return replace(self.row, positives=self.row.positives + right, negatives=self.row.negatives + wrong)


def summarise(pools: Sequence[Pool]) -> dict[str, Any]:
    """Returns the counts of rows and of completions by kind, and the teacher's accuracy."""
    verdicts = Counter(verdict for pool in pools for verdict in pool.verdicts)
    kinds = Counter(("right" in pool.verdicts, "wrong" in pool.verdicts) for pool in pools)
    n_right = verdicts["right"] + verdicts["right_without_reasoning"]
    n_answered = n_right + verdicts["wrong"] + verdicts["wrong_without_reasoning"]
    several = [pool for pool in pools if len(pool.completions) > 1]
    return {
        "rows": {
            "total": len(pools),
            "both_kinds": kinds[True, True],
            "all_right": kinds[True, False],
            "all_wrong": kinds[False, True],
            "no_trace": kinds[False, False],
            "without_variety": sum(len(set(pool.completions)) == 1 for pool in several),
        },
        "completions": {"total": verdicts.total()} | {name: verdicts[name] for name in _VERDICTS},
        "teacher_accuracy": n_right / n_answered if n_answered else None,  # over the completions with an answer
    }


class Sampler:
    """Adds completions to `pools`. `prompts` and `keys` are their `teacher_prompt` and `prompt_key`."""

    def __init__(
        self,
        pools: Sequence[Pool],
        prompts: Sequence[Example],
        keys: Sequence[str],
        matcher: Matcher,
        journal: Journal,
        is_filling: bool = False,
    ) -> None:
        self._prompts, self._matcher, self._journal = dict(zip(keys, prompts, strict=True)), matcher, journal
        self.pools = pools
        self._pools_by_key: dict[str, list[Pool]] = defaultdict(list)  # rows with one prompt share their completions
        for key, pool in zip(keys, self.pools, strict=True):
            self._pools_by_key[key].append(pool)
        self._failed_rounds: Counter[str] = Counter()
        self._failures: dict[str, str] = {}
        self._is_filling = is_filling
        self._warnings = None if is_filling else EarlyWarnings()  # hinted completions are all on one side

    def _judge_new(self, key: str, k: int) -> None:
        for pool in self._pools_by_key[key]:
            for completion in self._journal.completions[key][len(pool.completions) : k]:
                verdict, answer = pool.verdict(completion, self._matcher)
                pool.completions.append(completion)
                pool.verdicts.append(verdict)
                pool.answers.append(answer)
                if self._warnings:
                    self._warnings.add(pool.row, completion.text, verdict, answer)

    def _warn(self, is_over: bool) -> None:
        if self._warnings:
            self._warnings.warn(is_over)

    def _missing(self, k: int, stop_early: bool) -> dict[str, Request]:
        """Brings the pools up to date, and returns {key: request}."""
        missing = {}
        for key, pools in self._pools_by_key.items():
            self._judge_new(key, k)
            count = k - len(pools[0].completions)
            if stop_early:
                count = 0 if all(pool.has_enough for pool in pools) else min(count, pools[0].at_a_time)
            if count:
                n_stored = sum(len(reply.completions) for reply in self._journal.replies[key])
                missing[key] = Request(key, self._prompts[key], count, n_stored)
        return missing

    def run(self, make_teacher: Callable[[], Teacher], k: int, stop_early: bool) -> tuple[int, list[str]]:
        """Asks in rounds for `k` completions a row, or with `stop_early` until it has enough.

        `make_teacher` is called only if something is missing.
        Returns how many prompts are still short of completions, and what went wrong.
        """
        teacher, missing = None, self._missing(k, stop_early)
        stopped_by: list[str] = []
        self._warn(is_over=False)
        total = len(self._prompts) * k
        stored = sum(min(len(self._journal.completions[key]), k) for key in self._prompts)
        task = "filling" if self._is_filling else "sampling"
        # A local teacher's replies come a batch at once, so each is shown, and the rate is the mean of all.
        shown: dict[str, Any] = {"desc": task, "unit": "completion", "mininterval": 0, "miniters": 1, "smoothing": 0}
        with tqdm(total=total, initial=stored, disable=not missing, **shown) as progress:

            def receive(request: Request, reply: Reply) -> None:
                if reply.completions:
                    self._journal.add(request, reply)
                    self._failed_rounds[request.key] = 0
                    progress.update(min(len(reply.completions), request.count))
                    self._judge_new(request.key, k)
                    self._warn(is_over=False)
                else:
                    self._failures[request.key] = f"{request.prompt.source}: {reply.failure}"

            while not stopped_by and (
                requests := [r for r in missing.values() if self._failed_rounds[r.key] < MOST_FAILED_ROUNDS]
            ):
                teacher = teacher or make_teacher()
                self._failed_rounds.update(request.key for request in requests)  # until a reply says otherwise
                try:
                    teacher.answer(requests, receive)
                except UserError as error:
                    if not (self._is_filling or any(pool.completions for pool in self.pools)):
                        raise
                    stopped_by = [str(error)]  # what there is should still be written
                missing = self._missing(k, stop_early)
        self._warn(is_over=True)
        return len(missing), stopped_by or [self._failures[key] for key in missing]
