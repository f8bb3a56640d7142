"""`raft-fast sample`: right and wrong reasoning traces from a teacher."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import PositiveInt

from raft_fast.batch.example import Example
from raft_fast.config import DataConfig, DataPaths
from raft_fast.data.classes import describe_classes, lost_classes
from raft_fast.data.reading import RowCheck, read_examples
from raft_fast.errors import UserError, raise_problems
from raft_fast.judge import load_matcher
from raft_fast.teacher.bodies import compact_image_url
from raft_fast.teacher.dialect import Generation
from raft_fast.teacher.filling import hinted_pools, summarise_filling, with_filled_traces
from raft_fast.teacher.journal import FORMAT_VERSION, open_journal
from raft_fast.teacher.output import SampleOutput
from raft_fast.teacher.prompts import (
    LocalSettings,
    ServerSettings,
    Teacher,
    Templates,
    prompt_key,
    read_templates,
    teacher_prompt,
)
from raft_fast.teacher.sampling import Pool, Sampler, summarise

if TYPE_CHECKING:
    from raft_fast.batch.tokenize import SequenceEncoder


logger = logging.getLogger(__name__)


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


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items() if count)


def _log_summary(summary: dict[str, Any]) -> None:
    for section in ("rows", "completions", "tokens"):
        logger.info("%s: %s", section, _counts(summary[section]) or "not reported")
    rows, filling = summary["rows"], summary.get("filling")
    if summary["teacher_accuracy"] is not None:
        logger.info("the teacher's accuracy, where it gave an answer: %.1f%%", 100 * summary["teacher_accuracy"])
    if filling:
        logger.info("filling, rows: %s", _counts(filling["rows"]))
        logger.info("filling, completions: %s", _counts(filling["completions"]) or "none")
    logger.info("%d of %d rows have a pair", summary["paired_rows"], rows["total"])
    remedy = "raise --fill-k or change --fill-template" if filling else "add --fill-pairs to this command"
    lost = summary["lost_classes"]
    warnings = {
        f"no row has both kinds of trace, which RAFT needs; {remedy}": not summary["paired_rows"],
        f"training would lose {len(lost)} class(es), in which no row has a pair: {describe_classes(lost)}; "
        f"{remedy}, or train with --unpaired keep": lost and summary["paired_rows"],
        "many rows got the same completion every time; is the teacher sampling?": rows["without_variety"]
        > rows["total"] / 5,
    }
    for warning in filter(warnings.get, warnings):
        logger.warning("warning: %s", warning)


def _check_settings(config: SampleConfig) -> None:
    if config.base_url and config.quantize != "none":
        raise UserError("--quantize is for a local teacher; a server holds its model its own way")
    for name in ("fill_template", "fill_k"):
        if not config.fill_pairs and getattr(config, name) != SampleConfig.model_fields[name].default:
            raise UserError(f"--{name.replace('_', '-')} needs --fill-pairs")


def sample(config: SampleConfig) -> dict[str, Any]:
    """Writes the rows with their traces, and returns the summary that is saved beside them."""
    _check_settings(config)
    output = SampleOutput(config.output)
    matcher_file = Path(config.matcher.rpartition(":")[0]) if config.matcher else None
    output.check_free(filter(None, [*config.data, config.template, config.fill_template, matcher_file]))
    templates, matcher = read_templates(config.template, config.fill_template), load_matcher(config.matcher)
    rows = read_examples(config.data, config, check_row=None if config.base_url else _local_fit(config, templates))

    with open_journal(output.journal, config.max_tokens) as journal:
        keys: set[str] = set()
        teacher = functools.cache(lambda: _teacher(config, any(journal.completions[key] for key in keys)))

        def sampler(pools: Sequence[Pool], prompts: Sequence[Example], is_filling: bool = False) -> Sampler:
            own_keys = [prompt_key(prompt, config) for prompt in prompts]
            keys.update(own_keys)
            return Sampler(pools, prompts, own_keys, matcher, journal, is_filling)

        pools, prompts = [Pool(row) for row in rows], [teacher_prompt(row, templates.plain) for row in rows]
        n_short, failures = sampler(pools, prompts).run(teacher, config.k, config.stop_early)
        rows = [pool.with_traces for pool in pools]
        summary = {"format_version": FORMAT_VERSION, "teacher": config.teacher, **summarise(pools)}
        if config.fill_pairs:
            # A row without a completion is the teacher's or the server's failure, and is asked again unhinted.
            hinted = hinted_pools([pool for pool in pools if pool.completions], templates, matcher)
            prompts = [teacher_prompt(pool.row, templates.hinted, pool.hint) for pool in hinted]
            more_short, more_failures = sampler(hinted, prompts, is_filling=True).run(
                teacher, config.fill_k, stop_early=True
            )
            n_short, failures = n_short + more_short, list(dict.fromkeys(failures + more_failures))
            unfilled, rows = rows, with_filled_traces(rows, hinted)
            summary["filling"] = summarise_filling(unfilled, rows, hinted)

        if n_other := sum(len(journal.completions[key]) for key in journal.completions.keys() - keys):
            logger.info("%d stored completions are for other prompts or settings; they are kept but not used", n_other)
        paired, replies = [row for row in rows if row.has_pair], [r for key in keys for r in journal.replies[key]]
        summary |= {
            "paired_rows": len(paired),
            "lost_classes": lost_classes(rows, paired),
            "tokens": {
                "prompt": sum(reply.prompt_tokens for reply in replies),
                "completion": sum(reply.completion_tokens for reply in replies),
            },
        }
        output.write(rows, summary)

    _log_summary(summary)
    logger.info("saved the rows in %s", config.output)
    if failures:
        raise_problems([f"{n_short} rows are short of completions; the same command asks again", *failures])
    return summary
