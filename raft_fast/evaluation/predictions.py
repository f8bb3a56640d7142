"""Runs a local model on rows: a generated reply to each, and the likelihood of its answers and traces."""

import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from raft_fast.batch.example import MOST_CHOICES, Example
from raft_fast.batch.sampling import draw_traces
from raft_fast.batch.tokenize import SequenceEncoder, TokenSequence
from raft_fast.config import GenerationConfig
from raft_fast.engine.engine import Engine
from raft_fast.evaluation.replies import (
    REASONING_TOKENS,
    RowReply,
    answer_limit,
)
from raft_fast.judge import normalise, split_answer

_PAIR_SEED = 0  # not the run's seed, so that every model is judged on the same pairs


def alternatives(row: Example, all_answers: Sequence[str]) -> list[str]:
    """Returns the other choices; else the wrong traces' answers; else other rows' answers. At most 25."""
    if row.choices:
        wrong = row.wrong_answers()
        return list(row.choices if wrong is None else wrong)  # None for a class that the task lacks
    stated = list(filter(None, (split_answer(trace)[1] for trace in row.negatives)))
    drawn = random.Random(row.id).sample(all_answers, min(len(all_answers), MOST_CHOICES))
    for pool in (stated, drawn):
        distinct = {normalise(answer): answer for answer in pool}
        for accepted in row.accepted_answers:
            distinct.pop(normalise(accepted), None)
        if distinct:
            return list(distinct.values())[: MOST_CHOICES - 1]
    return []


class Predictor:
    """The one way from rows to a local model's replies, for `eval`, `predict` and validation. All ranks call it."""

    def __init__(
        self,
        engine: Engine,
        encoder: SequenceEncoder,
        rows: Sequence[Example],
        config: GenerationConfig,
        reasoning: bool,
        likelihoods: bool = True,
    ) -> None:
        self.engine = engine
        self._encoder = encoder
        self._config = config
        self._reasoning = reasoning
        self._likelihoods = likelihoods
        self._all_answers = sorted({row.answer for row in rows})
        limit = config.max_new_tokens
        if limit is None and (reasoning or encoder.chat.may_think):
            limit = REASONING_TOKENS
        self._decoding = encoder.decoding(limit or answer_limit(rows, encoder.length_of), is_trace=reasoning)

    def ask(self, rows: Sequence[Example]) -> Iterator[tuple[Sequence[Example], list[RowReply]]]:
        """Runs these of its rows in order. On every rank, it yields each chunk of rows with all their replies."""
        ranks = self.engine.ranks
        rows_a_rank = self.engine.rows_at_once(self._config.generation_batch_size)
        size = rows_a_rank * ranks.count
        for start in range(0, len(rows), size):
            chunk = rows[start : start + size]
            replies = [RowReply()] * len(chunk)
            # Generation goes first, so that its time includes the vision encoder, as it would in service.
            if self._config.generate:
                started = time.perf_counter()
                replies = ranks.map(self._generate, chunk, rows_a_rank)
                seconds = float(ranks.max([time.perf_counter() - started]))
                replies = [replace(reply, seconds=seconds / len(chunk)) for reply in replies]
            if self._likelihoods:
                scores = ranks.map(self._score, chunk, rows_a_rank)
                replies = [replace(reply, scores=own) for reply, own in zip(replies, scores, strict=True)]
            yield chunk, replies

    def _generate(self, rows: Sequence[Example]) -> list[RowReply]:
        prompts = [self._encoder.prompt(row, is_trace=self._reasoning) for row in rows]
        generated = self.engine.generate(prompts, self._decoding, self._config.generation_batch_size)
        return [RowReply(reply.text, reply.n_tokens, is_cut_off=not reply.is_finished) for reply in generated]

    def _rivals(self, row: Example) -> dict[str, TokenSequence]:
        """Returns {alternative: its sequence}, for those that fit the context. Another row's answer may not."""
        answers = alternatives(row, self._all_answers)
        rivals = {}
        for answer, sequence in zip(answers, self._encoder.answers(row, answers), strict=True):
            if len(sequence.tokens) <= self._encoder.family.context_length:
                rivals[answer] = sequence
        return rivals

    def _score(self, rows: Sequence[Example]) -> list[dict[str, Any]]:
        """Returns, for each row, the log-probabilities of its answer, of a pair of traces, and of its best rival."""
        all_rivals = [self._rivals(row) for row in rows]
        groups = []  # each is the answer, the right trace, the wrong trace, and then the rivals
        for row, rivals in zip(rows, all_rivals, strict=True):
            groups.append([*self._encoder.drawn(draw_traces(row, _PAIR_SEED)), *rivals.values()])
        all_scores = []
        for row, rivals, group, logprobs in zip(rows, all_rivals, groups, self.engine.score(groups), strict=True):
            scores: dict[str, Any] = {}
            names = ["answer", "positive", "negative"] if row.has_pair else ["answer"]
            for index, name in enumerate(names):
                scores[f"{name}_logprob"] = logprobs[index]
                scores[f"{name}_tokens"] = len(group[index].reply)
            if rivals:
                best_logprob, best_answer = max(zip(logprobs[3:], rivals, strict=True))
                scores["best_alternative"] = best_answer
                scores["best_alternative_logprob"] = best_logprob
            all_scores.append(scores)
        return all_scores
