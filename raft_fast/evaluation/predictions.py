"""What a model makes of each row: a generated answer, and the likelihood of answers and traces."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from raft_fast.batch.example import MOST_CHOICES, Example
from raft_fast.batch.sampling import draw_traces
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.config import GenerationConfig
from raft_fast.data.classes import choice_named, class_labels, class_named, label_of
from raft_fast.engine.engine import Engine
from raft_fast.judge import Judgement, Matcher, judge, normalise, split_answer

Prediction = dict[str, Any]

_REASONING_TOKENS, _SPARE_ANSWER_TOKENS, _OPEN_ANSWER_TOKENS = 1024, 32, 256
_PAIR_SEED = 0  # not the run's seed, so that every model is judged on the same pairs


def alternatives(row: Example, all_answers: Sequence[str]) -> list[str]:
    """Returns the other choices; else the wrong traces' answers; else other rows' answers. At most 25."""
    if row.choices:
        return list(row.wrong_answers() or ())
    rng = random.Random(row.id)
    stated = [answer for trace in row.negatives if (answer := split_answer(trace)[1])]
    for pool in (stated, rng.sample(all_answers, min(len(all_answers), MOST_CHOICES))):
        distinct = {normalise(answer): answer for answer in pool}
        distinct.pop(normalise(row.answer), None)
        if distinct:
            return list(distinct.values())[: MOST_CHOICES - 1]
    return []


def stated_answer(reply: str, row: Example) -> str | None:
    """Returns the choice that a reply names; for a row without choices, its final answer, or else all of it."""
    if not row.choices:
        return split_answer(reply)[1] or reply.strip() or None
    answer = judge(reply, replace(row, answer=row.choices[0])).answer  # any label makes the judge read a choice
    return choice_named(answer, row.choices) if answer else None


def answer_rows(
    engine: Engine,
    encoder: SequenceEncoder,
    rows: Sequence[Example],
    config: GenerationConfig,
    reasoning: bool,
    on_progress: Callable[[int], object] | None = None,
) -> list[Prediction]:
    """Returns, on every rank, a generated answer to each row. The rows' own answers are not read."""
    limit = _REASONING_TOKENS if reasoning else _OPEN_ANSWER_TOKENS
    if not reasoning and all(row.choices for row in rows):
        limit = max(map(encoder.length_of, {choice for row in rows for choice in row.choices})) + _SPARE_ANSWER_TOKENS
    decoding, size = encoder.decoding(config.max_new_tokens or limit), config.generation_batch_size

    def answer(rows: Sequence[Example]) -> list[Prediction]:
        replies = engine.generate([encoder.prompt(row, is_trace=reasoning) for row in rows], decoding, size)
        return [
            {
                "id": row.id,
                "source": row.source,
                "prediction": stated_answer(reply.text, row),
                "output": reply.text,
                "output_tokens": reply.n_tokens,
                "cut_off": not reply.is_finished,
            }
            for row, reply in zip(rows, replies, strict=True)
        ]

    return engine.ranks.map(answer, rows, engine.rows_at_once(size), on_progress)


class Predictor:
    def __init__(
        self,
        engine: Engine,
        encoder: SequenceEncoder,
        rows: Sequence[Example],
        config: GenerationConfig,
        matcher: Matcher,
        reasoning: bool,
        likelihoods: bool = True,
    ) -> None:
        self.engine, self._encoder, self._rows, self._config = engine, encoder, rows, config
        self._matcher, self._reasoning, self._likelihoods = matcher, reasoning, likelihoods
        self._classes = {normalise(name): name for name in sorted(set(class_labels(rows) or ()))}
        self._all_answers = sorted({row.answer for row in rows})
        limit = config.max_new_tokens or (
            _REASONING_TOKENS if reasoning else max(map(encoder.length_of, self._all_answers)) + _SPARE_ANSWER_TOKENS
        )
        self._decoding = encoder.decoding(limit)

    def __call__(self, on_progress: Callable[[int], object] | None = None) -> tuple[list[Prediction], float | None]:
        """Returns every row's prediction on every rank, and the seconds that the slowest rank spent generating."""
        seconds = 0.0

        def predict(rows: Sequence[Example]) -> list[Prediction]:
            nonlocal seconds
            # Generation goes first, so that its time includes the vision tower as it would in service.
            started = time.perf_counter()
            generated = self._generate(rows) if self._config.generate else [{} for _ in rows]
            seconds += time.perf_counter() - started
            parts = zip(rows, generated, self._score(rows) if self._likelihoods else [{} for _ in rows], strict=True)
            return [{"id": row.id, "answer": row.answer} | reply | scores for row, reply, scores in parts]

        ranks, size = self.engine.ranks, self.engine.rows_at_once(self._config.generation_batch_size)
        predictions = ranks.map(predict, self._rows, size, on_progress)
        return predictions, float(ranks.max([seconds])) if self._config.generate else None

    def _generate(self, rows: Sequence[Example]) -> list[Prediction]:
        prompts = [self._encoder.prompt(row, is_trace=self._reasoning) for row in rows]
        predictions = []
        replies = self.engine.generate(prompts, self._decoding, self._config.generation_batch_size)
        for row, reply in zip(rows, replies, strict=True):
            judgement = judge(reply.text, row, self._matcher)
            predictions.append(
                {
                    "output": reply.text,
                    "prediction": judgement.answer or reply.text,
                    "correct": judgement.verdict == "right",
                    "unreadable": judgement.verdict == "unreadable",
                    "output_tokens": reply.n_tokens,
                    "cut_off": not reply.is_finished,
                }
                | self._class_fields(row, judgement, reply.text)
            )
        return predictions

    def _class_fields(self, row: Example, judgement: Judgement, reply: str) -> Prediction:
        """The predicted class is the row's own if and only if the answer counts as right, and None if it names none."""
        if not self._classes:
            return {}
        label = label_of(row)
        if judgement.verdict == "right":
            return {"class": label, "predicted_class": label}
        named = class_named(judgement.answer or reply, row, self._classes)
        return {"class": label, "predicted_class": None if named == label else named}

    def _score(self, rows: Sequence[Example]) -> list[Prediction]:
        others = [alternatives(row, self._all_answers) for row in rows]
        groups = [
            self._encoder.drawn(draw_traces(row, _PAIR_SEED)) + self._encoder.answers(row, wrong)
            for row, wrong in zip(rows, others, strict=True)
        ]
        predictions = []
        for row, wrong, group, sums in zip(rows, others, groups, self.engine.score(groups), strict=True):
            prediction: Prediction = {}
            for name, sequence, value in zip(("answer", "positive", "negative"), group, sums, strict=False):
                if name == "answer" or row.has_pair:
                    prediction |= {f"{name}_logprob": value, f"{name}_tokens": len(sequence.reply)}
            if wrong:
                value, answer = max(zip(sums[3:], wrong, strict=True))
                prediction |= {"best_alternative": answer, "best_alternative_logprob": value}
            predictions.append(prediction)
        return predictions
