"""How often does the judge give a published reply its publisher's mark? `python -m evidence.judging FILE...`

A file is JSON Lines. A line has an `answer`, any `choices`, and either a `reply` with its `kind` and the mark that it
should get as `want`, or the `positives` and `negatives` of a canonical row.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from evidence.summaries import Record, read_lines
from raft_fast.batch.example import Example
from raft_fast.judge import judge

_OPPOSITES = {"right": "wrong", "wrong": "right"}


def _marked_replies(line: Record) -> Iterator[tuple[str, str]]:
    if "reply" in line:
        yield line["reply"], line["want"]
    for reply in line.get("positives", ()):
        yield reply, "right"
    for reply in line.get("negatives", ()):
        yield reply, "wrong"


def count(path: Path) -> dict[str, Counter[str]]:
    """Returns, for each kind of reply, how many verdicts are as published, swapped, or neither."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for line in read_lines(path):
        example = Example("", line.get("question", ""), line["answer"], tuple(line.get("choices") or ()))
        for reply, mark in _marked_replies(line):
            verdict = judge(reply, example).verdict
            if verdict == mark:
                outcome = "as published"
            elif verdict == _OPPOSITES.get(mark):
                outcome = "swapped"
            else:
                outcome = verdict
            counts[line.get("kind", path.name)][outcome] += 1
    return counts


if __name__ == "__main__":
    for name in sys.argv[1:]:
        for kind, outcomes in count(Path(name)).items():
            print(f"{kind}: {outcomes['as published'] / outcomes.total():.1%} of {outcomes.total()}; {dict(outcomes)}")
