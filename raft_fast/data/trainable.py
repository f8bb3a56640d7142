"""Selects the rows and traces that an objective trains on."""

import logging
from dataclasses import replace

from raft_fast.batch.example import Example
from raft_fast.batch.sampling import with_swapped_pairs
from raft_fast.config import ObjectiveConfig
from raft_fast.data.classes import describe_classes, lost_classes
from raft_fast.errors import UserError
from raft_fast.judge import Matcher, judge
from raft_fast.judge.finding import find_statement
from raft_fast.objectives import OBJECTIVES, Traces

logger = logging.getLogger(__name__)

_MANY_UNPAIRED = 0.2
_LACKING = {"pair": "a right or a wrong trace", "positive": "a right trace"}


def _used_traces(config: ObjectiveConfig) -> Traces | None:
    return "pair" if config.swap_pairs else OBJECTIVES[config.objective].traces


def with_needed_traces(row: Example, config: ObjectiveConfig) -> Example:
    """Returns the row without the traces that the objective never uses, which then need not fit the model."""
    traces = _used_traces(config)
    if traces == "pair":
        return row
    if traces == "positive":
        return replace(row, negatives=())
    return replace(row, positives=(), negatives=())


def _without_verdict(traces: tuple[str, ...], verdict: str, row: Example, matcher: Matcher) -> tuple[str, ...]:
    """Leaves out the traces that mark a final answer, and get that verdict."""
    return tuple(
        trace for trace in traces if judge(trace, row, matcher).verdict != verdict or not find_statement(trace)
    )


def without_misplaced_traces(rows: list[Example], matcher: Matcher) -> list[Example]:
    """Returns the rows without right traces that state a wrong answer, and wrong traces that state the right one."""
    kept = []
    changed = []
    for row in rows:
        positives = _without_verdict(row.positives, "wrong", row, matcher)
        negatives = _without_verdict(row.negatives, "right", row, matcher)
        if (positives, negatives) != (row.positives, row.negatives):
            changed.append(row.source)
            filled = tuple(trace for trace in row.filled_traces if trace in positives + negatives)
            row = replace(row, positives=positives, negatives=negatives, filled_traces=filled)
        kept.append(row)
    if changed:
        logger.warning(
            "warning: %d rows, such as %s, have traces whose final answer puts them on the other side. Training leaves "
            "those traces out; if they are where they belong, train with your own --matcher",
            *(len(changed), changed[0]),
        )
    return kept


def is_trainable(row: Example, config: ObjectiveConfig) -> bool:
    return row.has(OBJECTIVES[config.objective].required_traces(config.unpaired))


def _report_left_out(rows: list[Example], usable: list[Example], count: str, could_be_kept: bool) -> None:
    sentences = [f"{count}, and are left out"]
    lost = lost_classes(rows, usable)
    if lost:
        sentences.append(f"These classes lose every row, and are not learned: {describe_classes(lost)}")
    advice = "`raft-fast sample --fill-pairs` gets the missing traces"
    if could_be_kept:
        advice += "; --unpaired keep trains on their answers"
    message = ". ".join([*sentences, advice])
    if lost or len(rows) - len(usable) > _MANY_UNPAIRED * len(rows):
        logger.warning("warning: %s", message)
    else:
        logger.info("%s", message)


def trainable_rows(rows: list[Example], config: ObjectiveConfig, name: str) -> list[Example]:
    """Returns the rows that the objective trains on, and says how many of the file `name` lack its traces."""
    objective = OBJECTIVES[config.objective]
    rows = [with_needed_traces(row, config) for row in rows]
    traces = _used_traces(config)
    if traces is None:
        return rows
    usable = [row for row in rows if row.has(traces)]
    if not usable:
        raise UserError(
            f"{name}: every row lacks {_LACKING[traces]} ('positives', 'negatives'); "
            "add some with `raft-fast sample --fill-pairs`, or use --objective sft"
        )
    usable = with_swapped_pairs(usable, config.swap_pairs, config.seed)
    if len(usable) == len(rows):
        return usable

    count = f"{len(rows) - len(usable)} of {len(rows)} rows lack {_LACKING[traces]}"
    if objective.required_traces(config.unpaired) is None:
        logger.info("%s, and train the SFT term alone", count)
        by_id = {row.id: row for row in usable}
        return [by_id.get(row.id, row) for row in rows]
    _report_left_out(rows, usable, count, could_be_kept=objective.required_traces("keep") is None)
    return usable
