"""Says, while there is still a budget to save, that a teacher's completions are of little use."""

import logging
from collections import Counter, defaultdict

from tqdm import tqdm

from raft_fast.batch.example import Example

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


class EarlyWarnings:
    """Counts the verdicts, and gives each warning once, with examples."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._rows: set[str] = set()
        self._examples: dict[str, list[tuple[str, str]]] = defaultdict(list)  # by verdict: a row's place, and a line
        self._given: set[str] = set()

    def add(self, row: Example, text: str, verdict: str, answer: str | None) -> None:
        verdict = verdict.removesuffix("_without_reasoning")
        self._counts[verdict] += 1
        self._rows.add(row.source)
        found = f"the answer {answer[:_SHOWN_CHARACTERS]!r}" if answer else f"it ends {text[-_SHOWN_CHARACTERS:]!r}"
        example = row.source, f"  {row.source}: {found}; the label is {row.answer[:_SHOWN_CHARACTERS]!r}"
        examples = self._examples[verdict]
        sources = [source for source, _ in examples]
        if len(examples) < _N_EXAMPLES:
            examples.append(example)
        elif row.source not in sources:  # examples from different rows say more
            twice = [index for index, source in enumerate(sources) if source in sources[:index]]
            if twice:
                examples[twice[0]] = example

    def warn(self, is_over: bool) -> None:
        counts, total = self._counts, self._counts.total()
        if not is_over and (total < _FEWEST_COMPLETIONS or len(self._rows) < _FEWEST_ROWS):
            return
        for verdict, advice in _ADVICE.items():
            is_due = counts[verdict] > _MANY * total and not (verdict == "wrong" and counts["right"])
            if is_due and verdict not in self._given:
                self._given.add(verdict)
                examples = "\n".join(line for _, line in self._examples[verdict])
                with tqdm.external_write_mode():
                    logger.warning("warning: %d of %d completions %s\n%s", counts[verdict], total, advice, examples)
