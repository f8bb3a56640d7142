"""A model's reply to a row, whether it ran here or on a server, and the prediction that is read from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any, Literal

from raft_fast.batch.example import Example
from raft_fast.batch.task import Task
from raft_fast.config import GenerationConfig
from raft_fast.data.classes import class_labels, label_of
from raft_fast.errors import UserError
from raft_fast.judge import Judgement, Matcher, answer_of, judge, normalise

if TYPE_CHECKING:
    from raft_fast.batch.trie import Ranking

Prediction = dict[str, Any]

REASONING_TOKENS = 1024
_OPEN_ANSWER_TOKENS = 256
_SPARE_ANSWER_TOKENS = 32


@dataclass(frozen=True)
class RowReply:
    text: str | None = None  # None with --no-generate
    n_tokens: int | None = 0  # None if a server does not say
    is_cut_off: bool = False
    seconds: float = 0.0  # this row's share of the time spent generating
    scores: dict[str, Any] = field(default_factory=dict)  # log-probabilities, under their names in a prediction
    is_filtered: bool = False  # a server refused to answer, or its content filter ended the reply
    decode: Literal["free", "ranked", "constrained"] = "free"  # "constrained": a server was held to the known answers
    ranking: "Ranking | None" = None  # until `calibrated` turns it into the next two
    top: list[dict[str, Any]] | None = None  # the likeliest answers, each with its probability
    confidence: float | None = None

    def calibrated(self, temperature: float | None) -> "RowReply":
        """Returns the reply with its ranking as probabilities. Without a temperature, they give no confidence."""
        if self.ranking is None:
            return self
        probabilities = self.ranking.probabilities(temperature or 1.0)
        top = []
        for answer, probability in zip(self.ranking.top, probabilities, strict=True):
            top.append({"answer": answer, "probability": probability})
        confidence = probabilities[0] if temperature else None
        return replace(self, ranking=None, top=top, confidence=confidence)

    def fields(self) -> Prediction:
        fields: Prediction = {"output": self.text, "output_tokens": self.n_tokens, "cut_off": self.is_cut_off}
        fields |= {"decode": self.decode, "top": self.top, "confidence": self.confidence}
        if self.is_filtered:
            fields["filtered"] = True
        return fields


def ranked_form(config: GenerationConfig, task: Task | None, reasoning: bool) -> str | None:
    """Returns what is ranked of a row's known answers, "names" or "letters"; or None if replies are free.

    `task` is that of the weights. With --decode ranked they answer directly, even if they were trained to reason.
    """
    trained_form = task.ranks if task else None
    if config.decode == "free" or not config.generate:
        return None
    if config.decode == "ranked":
        return trained_form or "names"
    if reasoning or config.matcher:
        return None
    return trained_form


def check_rankable(config: GenerationConfig, rows: Sequence[Example]) -> None:
    """With --decode ranked, refuses a row whose answers are open."""
    for row in rows:
        if config.decode == "ranked" and not row.candidates:
            raise UserError(f"{row.source}: --decode ranked needs classes or choices; give --classes")


def temperature_for(row: Example, task: Task) -> float | None:
    """Returns the task's temperature, unless the row has another question, or other choices or classes."""
    is_asked_alike = row.question.endswith(task.question or "") and row.choices == task.choices
    if task.classes and not (is_asked_alike and set(row.candidates) == set(task.classes)):
        return None
    return task.temperature


def known_answers(row: Example, form: str | None) -> Sequence[str]:
    """Returns the replies that the row can have, as the choices' "letters" or as "names". Empty if it is open."""
    if form is None:
        return ()
    if form == "letters" and row.choices:
        return tuple(ascii_uppercase[: len(row.choices)])
    return row.candidates


def answer_limit(rows: Sequence[Example], length_of: Callable[[str], int]) -> int:
    """Returns the default limit, in tokens, of a reply without reasoning: a little more than the longest answer."""
    expected: set[str] = set()
    for row in rows:
        if row.answer:
            expected.update(row.accepted_answers)
        elif row.candidates:
            expected.update(row.candidates)
        else:
            return _OPEN_ANSWER_TOKENS
    return max(map(length_of, expected)) + _SPARE_ANSWER_TOKENS


def generation_seconds(replies: Sequence[RowReply]) -> float | None:
    if replies[0].text is None:
        return None
    return sum(reply.seconds for reply in replies)


def unlabelled_predictions(rows: Sequence[Example], replies: Sequence[RowReply]) -> list[Prediction]:
    """Returns the lines that `predict` writes."""
    predictions = []
    for row, reply in zip(rows, replies, strict=True):
        answer = reply.top[0]["answer"] if reply.top else answer_of(reply.text or "", row)
        predictions.append({"id": row.id, "source": row.source, "prediction": answer} | reply.fields())
    return predictions


def _class_fields(row: Example, reply: str, judgement: Judgement, classes: dict[str, str]) -> Prediction:
    """The predicted class is the row's own if and only if the answer counts as right, and None if it names none."""
    label = label_of(row)
    if judgement.verdict == "right":
        return {"class": label, "predicted_class": label}
    named = answer_of(reply, row)
    if named is not None and not row.choices and named not in row.classes:
        named = classes.get(normalise(named))
    return {"class": label, "predicted_class": None if named == label else named}


def judged_predictions(rows: Sequence[Example], replies: Sequence[RowReply], matcher: Matcher) -> list[Prediction]:
    """Returns the lines that `eval` writes."""
    classes = {normalise(name): name for name in sorted(set(class_labels(rows) or ()))}
    predictions = []
    for row, reply in zip(rows, replies, strict=True):
        prediction: Prediction = {"id": row.id, "answer": row.answer}
        if reply.text is not None:
            judgement = judge(reply.text, row, matcher)
            prediction |= reply.fields()
            prediction["prediction"] = judgement.answer or reply.text
            prediction["correct"] = judgement.verdict == "right"
            prediction["unreadable"] = judgement.verdict == "unreadable"
            if reply.top:
                verdicts = [judge(entry["answer"], row, matcher).verdict for entry in reply.top]
                prediction["in_top"] = "right" in verdicts
            elif row.candidates:
                prediction["outside_classes"] = answer_of(reply.text, row) not in row.candidates
            if classes:
                prediction |= _class_fields(row, reply.text, judgement, classes)
        predictions.append(prediction | reply.scores)
    return predictions
