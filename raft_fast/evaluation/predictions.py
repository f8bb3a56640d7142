"""Runs a local model on rows: a generated or ranked reply to each, and the likelihood of its answers and traces."""

import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from string import ascii_uppercase
from typing import Any

from raft_fast.batch.example import MOST_CHOICES, Example
from raft_fast.batch.sampling import draw_traces
from raft_fast.batch.tokenize import LEFT_OUT, SequenceEncoder, TokenSequence
from raft_fast.batch.trie import Node
from raft_fast.config import GenerationConfig
from raft_fast.engine.engine import Engine
from raft_fast.engine.ranking import rank
from raft_fast.evaluation.replies import REASONING_TOKENS, RowReply, answer_limit, known_answers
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


@dataclass
class _Scoring:
    """What is scored of one row. No answer runs again that its ranking has scored."""

    row: Example
    own: list[TokenSequence]  # the answer, the right trace and the wrong trace
    rivals: dict[str, TokenSequence] = field(default_factory=dict)
    ranked: dict[str, float] = field(default_factory=dict)  # the likeliest answers' log-probabilities

    def sequences(self) -> list[TokenSequence]:
        answer = LEFT_OUT if self.row.answer in self.ranked else self.own[0]
        return [answer, *self.own[1:], *self.rivals.values()]

    def fields(self, logprobs: Sequence[float]) -> dict[str, Any]:
        """Takes the log-probabilities of the `sequences`, and returns a prediction's fields."""
        scores: dict[str, Any] = {}
        names = ["answer", "positive", "negative"] if self.row.has_pair else ["answer"]
        for index, name in enumerate(names):
            scores[f"{name}_logprob"] = logprobs[index]
            scores[f"{name}_tokens"] = len(self.own[index].reply)
        scores["answer_logprob"] = self.ranked.get(self.row.answer, logprobs[0])

        rivals = list(zip(logprobs[3:], self.rivals, strict=True))
        for answer, logprob in self.ranked.items():
            if answer not in self.row.accepted_answers:
                rivals.append((logprob, answer))
        if rivals:
            best_logprob, scores["best_alternative"] = max(rivals)
            scores["best_alternative_logprob"] = best_logprob
        return scores


class Predictor:
    """The one way from rows to a local model's replies, for `eval`, `predict` and validation. All ranks call it."""

    def __init__(
        self,
        engine: Engine,
        encoder: SequenceEncoder,
        rows: Sequence[Example],
        config: GenerationConfig,
        reasoning: bool,
        form: str | None,
        likelihoods: bool = True,
    ) -> None:
        """`form` is what `ranked_form` returns. Rows without known answers get a free reply all the same."""
        self.engine = engine
        self._encoder = encoder
        self._config = config
        self._reasoning = reasoning
        self._form = form
        self._likelihoods = likelihoods
        self._tries: dict[Sequence[str], Node] = {}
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
                replies = ranks.map(self._answer, chunk, rows_a_rank)
                seconds = float(ranks.max([time.perf_counter() - started]))
                replies = [replace(reply, seconds=seconds / len(chunk)) for reply in replies]
            if self._likelihoods:
                scores = ranks.map(self._score, list(zip(chunk, replies, strict=True)), rows_a_rank)
                replies = [replace(reply, scores=own) for reply, own in zip(replies, scores, strict=True)]
            yield chunk, replies

    def _answer(self, rows: Sequence[Example]) -> list[RowReply]:
        closed = [row for row in rows if known_answers(row, self._form)]
        replies = dict(zip(closed, self._rank(closed), strict=True))
        others = [row for row in rows if row not in replies]
        if self.engine.most(len(others)):
            replies |= dict(zip(others, self._generate(others), strict=True))
        return [replies[row] for row in rows]

    def _generate(self, rows: Sequence[Example]) -> list[RowReply]:
        prompts = [self._encoder.prompt(row, is_trace=self._reasoning) for row in rows]
        generated = self.engine.generate(prompts, self._decoding, self._config.generation_batch_size)
        return [RowReply(reply.text, reply.n_tokens, is_cut_off=not reply.is_finished) for reply in generated]

    def _trie(self, row: Example) -> Node:
        answers = known_answers(row, self._form)
        if not row.classes:  # its own choices, which no other row has
            return self._encoder.trie(row, answers)
        if answers not in self._tries:
            self._tries[answers] = self._encoder.trie(row, answers)
        return self._tries[answers]

    def _rank(self, rows: Sequence[Example]) -> list[RowReply]:
        prompts = [self._encoder.prompt(row) for row in rows]
        replies = []
        for row, ranking in zip(rows, rank(self.engine, prompts, list(map(self._trie, rows))), strict=True):
            text = ranking.top[0]
            if self._form == "letters" and row.choices:
                ranking = replace(ranking, top=[row.choices[ascii_uppercase.index(letter)] for letter in ranking.top])
                if text in row.choices:  # such as the blood group A, which the letter would be taken for
                    text = ranking.top[0]
            replies.append(RowReply(text, ranking.n_tokens, decode="ranked", ranking=ranking))
        return replies

    def _rivals(self, row: Example) -> dict[str, TokenSequence]:
        """Returns {alternative: its sequence}, for those that fit the context. Another row's answer may not."""
        answers = alternatives(row, self._all_answers)
        rivals = {}
        for answer, sequence in zip(answers, self._encoder.answers(row, answers), strict=True):
            if len(sequence.tokens) <= self._encoder.family.context_length:
                rivals[answer] = sequence
        return rivals

    def _to_score(self, row: Example, reply: RowReply) -> _Scoring:
        scoring = _Scoring(row, self._encoder.drawn(draw_traces(row, _PAIR_SEED)))
        if reply.ranking and self._form == "names" and row.answer in known_answers(row, "names"):
            scoring.ranked = dict(zip(reply.ranking.top, reply.ranking.logprobs.tolist(), strict=False))
        if not scoring.ranked.keys() - set(row.accepted_answers):
            scoring.rivals = self._rivals(row)
        return scoring

    def _score(self, answered: Sequence[tuple[Example, RowReply]]) -> list[dict[str, Any]]:
        """Returns, for each row, the log-probabilities of its answer, of a pair of traces, and of its best rival."""
        scorings = [self._to_score(row, reply) for row, reply in answered]
        all_logprobs = self.engine.score([scoring.sequences() for scoring in scorings])
        return [scoring.fields(logprobs) for scoring, logprobs in zip(scorings, all_logprobs, strict=True)]
