"""`raft-fast sample`: right and wrong reasoning traces from a teacher."""

import functools
import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import PositiveInt

from raft_fast.config import DataConfig, DataPaths
from raft_fast.data.canonical import portable_rows
from raft_fast.data.classes import describe_classes, lost_classes
from raft_fast.data.reading import RowCheck, read_examples
from raft_fast.errors import UserError, raise_problems
from raft_fast.judge import Matcher, load_matcher
from raft_fast.store import files
from raft_fast.store.journal import FORMAT_VERSION, open_journal
from raft_fast.store.outputs import Outputs
from raft_fast.teacher.bodies import compact_image_url
from raft_fast.teacher.dialect import Generation
from raft_fast.teacher.filling import hinted_pools, summarise_filling, with_filled_traces
from raft_fast.teacher.pools import Pool, summarise
from raft_fast.teacher.prompts import (
    LocalSettings,
    ServerSettings,
    Teacher,
    Templates,
    prompt_key,
    read_templates,
    teacher_prompt,
)
from raft_fast.teacher.sampling import Sampler, StoredCompletions

if TYPE_CHECKING:
    from raft_fast.batch.tokenize import SequenceEncoder


logger = logging.getLogger(__name__)

_OUTPUTS = Outputs("sample")
_OTHER_FORMATS = {
    *(".csv", ".tsv", ".tab", ".parquet", ".arrow", ".feather", ".xlsx", ".xls", ".ods", ".yaml", ".yml", ".xml"),
    *(".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".pkl"),
}


class SampleConfig(LocalSettings, ServerSettings, DataConfig):
    """Sample reasoning traces from a teacher, and sort them into right and wrong ones.

    Every completion is kept in OUTPUT.completions, so the same command asks only for what is still missing.
    """

    data: DataPaths
    """Rows with questions and answers: files, folders of image classes or Hub names."""
    output: Path
    """The rows with their traces, ready to train on: a JSON Lines file."""
    k: PositiveInt = 50
    """Completions for each row."""
    stop_early: bool = False
    """Ask no more for a row once it has a right and a wrong trace."""
    template: Path | None = None
    """A text file with your own prompt, in which {question} stands for the question and its choices."""
    fill_pairs: bool = False
    """Where a row still lacks a right or a wrong trace, ask again, and give the teacher the answer to end on."""
    fill_k: PositiveInt = 8
    """The most completions to ask for, two at a time, for each trace that is lacking."""
    fill_template: Path | None = None
    """Your own prompt for those, with {question} and {answer}. By default, the other prompt and then a hint."""
    matcher: str | None = None
    """FILE.py:function, your own function(prediction, answer) -> bool to judge the teacher's answers."""


def _local_fit(config: SampleConfig, templates: Templates) -> RowCheck:
    """Returns a check that a row's prompt fits the teacher. The tokenizer loads at the first good row."""

    @functools.cache
    def encoder() -> "SequenceEncoder":
        from raft_fast.teacher.local import teacher_tokens

        return teacher_tokens(config)[1]

    longest = templates.hinted if config.fill_pairs else templates.plain
    return lambda row: encoder().check_fit(teacher_prompt(row, longest, row.answer))


def _teacher(config: SampleConfig, has_answered_before: bool) -> Teacher:
    if config.base_url:
        from raft_fast.teacher.server import ServerTeacher

        generation = Generation(config.teacher, "--teacher", config.max_tokens, config.temperature, config.top_p)
        image_url = functools.partial(compact_image_url, max_image_tokens=config.max_image_tokens)
        return ServerTeacher(config, generation, image_url, has_answered_before)
    from raft_fast.teacher.local import LocalTeacher

    return LocalTeacher(config)


class _Sampling:
    """Both passes of one command, which share the teacher and the journal."""

    def __init__(self, config: SampleConfig, matcher: Matcher, stored: StoredCompletions) -> None:
        self._config = config
        self._matcher = matcher
        self._stored = stored
        self._keys: set[str] = set()
        self.n_short = 0  # of completions
        self.failures: list[str] = []

    @functools.cached_property
    def _teacher(self) -> Teacher:
        has_answered_before = any(map(self._stored.count, self._keys))
        return _teacher(self._config, has_answered_before)

    def run(self, pools: Sequence[Pool], k: int, is_filling: bool) -> None:
        prompts = [pool.prompt(pool.row) for pool in pools]
        # The list of classes is no part of a key, or one corrected label could cost every row's completions.
        keys = [prompt_key(pool.prompt(replace(pool.row, classes=(), labels=())), self._config) for pool in pools]
        self._keys.update(keys)
        sampler = Sampler(pools, prompts, keys, self._matcher, self._stored, is_filling)
        stop_early = is_filling or self._config.stop_early
        n_short, failures = sampler.run(lambda: self._teacher, k, stop_early, self._config.skip_bad_rows)
        self.n_short += n_short
        self.failures = list(dict.fromkeys(self.failures + failures))

    def count_unused(self) -> int:
        """Returns the number of stored completions that belong to no prompt of this command."""
        return sum(map(self._stored.count, self._stored.journal.records.keys() - self._keys))

    def count_tokens(self) -> dict[str, int | None]:
        """A count is None if the server reported none."""
        tokens = {"prompt": 0, "completion": 0}
        for key in self._keys:
            for record in self._stored.journal.records.get(key, ()):
                tokens["prompt"] += record["prompt_tokens"]
                tokens["completion"] += record["completion_tokens"]
        return {name: count or None for name, count in tokens.items()}


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items() if count)


def _log_summary(summary: dict[str, Any]) -> None:
    for section in ("rows", "completions", "tokens"):
        logger.info("%s: %s", section, _counts(summary[section]) or "not reported")
    if summary["teacher_accuracy"] is not None:
        logger.info("the teacher's accuracy, where it gave an answer: %.1f%%", 100 * summary["teacher_accuracy"])
    remedy = "add --fill-pairs to this command"
    if "filling" in summary:
        remedy = "raise --fill-k or change --fill-template"
        logger.info("filling, rows: %s", _counts(summary["filling"]["rows"]))
        logger.info("filling, completions: %s", _counts(summary["filling"]["completions"]) or "none")
    rows = summary["rows"]
    logger.info("%d of %d rows have a pair", summary["paired_rows"], rows["total"])

    classes = summary["lost_classes"]
    if not summary["paired_rows"]:
        logger.warning("warning: no row has both kinds of trace, which RAFT needs; %s", remedy)
    elif classes:
        message = "warning: %d class(es) would train the SFT term alone, since no row has a pair: %s; %s"
        logger.warning(message, len(classes), describe_classes(classes), remedy)
    if rows["without_variety"] > rows["total"] / 5:
        logger.warning("warning: many rows got the same completion every time; is the teacher sampling?")


def _check_settings(config: SampleConfig) -> None:
    if config.base_url and config.quantize != "none":
        raise UserError("--quantize is for a local teacher; a server holds its model its own way")
    if not config.fill_pairs:
        config.refuse_if_set(["fill_template", "fill_k"], "needs --fill-pairs")


def _check_free(config: SampleConfig, journal: Path, summary: Path) -> None:
    """Raises a UserError unless the files can be written, with no loss of an input or of any file of the user's."""
    path = config.output
    inputs = [*config.data, config.template, config.fill_template]
    if config.matcher:
        inputs.append(Path(config.matcher.rpartition(":")[0]))
    if path.is_dir() or path.name in ("", ".."):
        raise UserError(f"--output {path} is a folder; name a file, such as {path / 'traces.jsonl'}")
    if path.suffix.lower() in _OTHER_FORMATS:
        raise UserError(f"--output {path}: the rows are written as JSON Lines; end the name in .jsonl")
    files.check_writable("--output", path.parent)
    _OUTPUTS.check_replaceable(path, summary, inputs=filter(None, inputs))
    if path.exists() and not journal.exists():
        raise UserError(
            f"{journal} is missing, so the traces in {path} would be lost; move that away, or choose another --output"
        )


def sample(config: SampleConfig) -> dict[str, Any]:
    """Writes the rows with their traces, and returns the summary that is saved beside them."""
    _check_settings(config)
    journal_path = Path(f"{config.output}.completions")
    summary_path = Path(f"{config.output}.summary.json")
    with files.writing(config.output):
        _check_free(config, journal_path, summary_path)
    templates = read_templates(config.template, config.fill_template)
    matcher = load_matcher(config.matcher)
    check_row = None if config.base_url else _local_fit(config, templates)
    rows = read_examples(config.data, config, check_row=check_row)

    with open_journal(journal_path) as journal:
        sampling = _Sampling(config, matcher, StoredCompletions(journal, config.max_tokens))
        pools = [Pool(row, templates) for row in rows]
        sampling.run(pools, config.k, is_filling=False)
        rows = [pool.with_traces for pool in pools]
        summary = {"format_version": FORMAT_VERSION, "teacher": config.teacher, **summarise(pools)}

        if config.fill_pairs:
            # A row without a completion is the teacher's or the server's failure, and is asked again unhinted.
            answered = [pool for pool in pools if pool.completions]
            hinted = hinted_pools(answered, matcher)
            sampling.run(hinted, config.fill_k, is_filling=True)
            filled = with_filled_traces(rows, hinted)
            summary["filling"] = summarise_filling(rows, filled, hinted)
            rows = filled

        n_unused = sampling.count_unused()
        if n_unused:
            logger.info("%d stored completions are for other prompts or settings; they are kept but not used", n_unused)
        paired = [row for row in rows if row.has_pair]
        summary["paired_rows"] = len(paired)
        summary["lost_classes"] = lost_classes(rows, paired)
        summary["tokens"] = sampling.count_tokens()

        lines = files.json_lines(portable_rows(rows, config.output.parent))
        record = summary | {"output_checksums": [hashlib.sha256(lines).hexdigest()]}
        journal_path.touch()  # even if no completion came, since the rows are not replaced without it
        _OUTPUTS.commit({config.output: lines, summary_path: files.json_file(record)})

    _log_summary(summary)
    logger.info("saved the rows in %s", config.output)
    if sampling.failures:
        heading = f"{sampling.n_short} rows are short of completions; the same command asks again"
        raise_problems([heading, *sampling.failures])
    return summary
