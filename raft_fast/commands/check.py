"""`raft-fast check`: reads data as training would, and loads no weights."""

import itertools
import json
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import tyro
from pydantic import PositiveInt

from raft_fast.batch.example import Example
from raft_fast.batch.sampling import global_batch
from raft_fast.batch.task import Task
from raft_fast.commands.inputs import ModelFit
from raft_fast.config import DataConfig, DataPaths, TrainConfig
from raft_fast.data.canonical import canonical_rows
from raft_fast.data.overlap import describe_overlap
from raft_fast.data.reading import TRAINING, VALIDATION, Part, read_data_set, report_bad_rows
from raft_fast.data.sources import without_split
from raft_fast.data.task import task_of
from raft_fast.data.trainable import without_misplaced_traces
from raft_fast.judge import is_right

if TYPE_CHECKING:
    from raft_fast.batch.tokenize import SequenceEncoder, TokenSequence
    from raft_fast.families.base import Family

logger = logging.getLogger(__name__)


_RECIPE = TrainConfig()
_MOST_MEASURED = 2048  # rows
_SEQUENCES = "answer", "right trace", "wrong trace"


class CheckConfig(DataConfig):
    """Read the data as training would, and report on it."""

    data: DataPaths
    """The rows: one or more files, folders or Hub names."""
    eval_data: Path | None = None
    """Held-out rows, to check too and to compare with the others."""
    model: str | None = None
    """Also count tokens, find rows that are too long, and show an example. Only the tokenizer is loaded."""
    as_json: Annotated[bool, tyro.conf.arg(name="json")] = False
    """Write one canonical row a line to stdout, and all else to stderr."""

    steps: PositiveInt = _RECIPE.steps
    """As in training."""
    batch_size: PositiveInt = _RECIPE.batch_size
    """As in training."""
    trust_remote_code: bool = False
    """As in training."""
    chat_template: Path | None = None
    """As in training."""
    instruction: str = _RECIPE.instruction
    """As in training."""
    instruction_position: Literal["after", "before"] = _RECIPE.instruction_position
    """As in training."""
    max_image_tokens: PositiveInt = _RECIPE.max_image_tokens
    """As in training."""


def _write_rows(rows: Sequence[Example], data: Path) -> None:
    """Writes canonical rows to stdout, as UTF-8 in any locale, with image paths relative to the folder of `data`."""
    data, _ = without_split(data)
    folder = data.parent if data.is_file() else data if data.is_dir() else Path()
    for row in canonical_rows(rows, folder):
        line = json.dumps(row, ensure_ascii=False)
        sys.stdout.buffer.write(f"{line}\n".encode(errors="backslashreplace"))
    sys.stdout.flush()


def _report_rows(rows: Sequence[Example], paired: Sequence[Example], data: str, steps: int, batch_size: int) -> None:
    counts = {
        "rows": len(rows),
        "with choices": sum(bool(row.choices) for row in rows),
        "with earlier turns": sum(bool(row.history) for row in rows),
        "with images": sum(bool(row.images) for row in rows),
        "distinct images": len({image for row in rows for image in row.images}),
    }
    logger.info("%s: %s", data, ", ".join(f"{count:,} {name}" for name, count in counts.items() if count))
    n_right, n_wrong = (sum(len(getattr(row, kind)) for row in paired) for kind in ("positives", "negatives"))
    traces = f", with {n_right:,} right and {n_wrong:,} wrong traces" if paired else "; `raft-fast sample` adds traces"
    logger.info("usable pairs: %s rows%s", f"{len(paired):,}", traces)
    if n_one_sided := sum(bool(row.positives or row.negatives) for row in rows) - len(paired):
        logger.info("%s rows have traces of one kind only", f"{n_one_sided:,}")
    n_drawn = steps * batch_size
    of_pairs = f"{n_drawn / len(paired):,.2f} of the rows with a pair, " if 0 < len(paired) < len(rows) else ""
    of_all = f"{n_drawn / len(rows):,.2f} of all rows"
    logger.info("epochs in %d steps of %d: %s%s", steps, batch_size, of_pairs, of_all)


def _show_turns(example: Example, task: Task) -> None:
    """Shows a row as the model will see it, but for the chat template."""
    logger.info("\n%s as the model sees it", example.source)
    images = iter(example.images)
    for turn in example.turns(task.user_text(example, is_trace=False)):
        parts = (part.get("text") or f"[image {next(images).path}]\n" for part in turn.parts())
        logger.info("--- %s\n%s", turn.role, "".join(parts))
    for name, replies in zip(_SEQUENCES, ([example.answer], example.positives, example.negatives), strict=True):
        if replies:
            logger.info("--- %s\n%s", name, replies[0])


def _shown(tokens: Sequence[int], family: "Family") -> str:
    """Returns the text of the tokens. A run of image placeholders is written once, with its length."""
    placeholder = family.processor.image_token_id if family.processor else None
    pieces = []
    for is_image, run in itertools.groupby(tokens, lambda token: token == placeholder):
        ids = list(run)
        pieces.append(f"{family.processor.image_token}x{len(ids)}" if is_image else family.tokenizer.decode(ids))
    return "".join(pieces)


def _show(example: Example, sequences: Sequence["TokenSequence"], family: "Family") -> None:
    logger.info("\n%s as the model sees it, with the scored tokens between [[ and ]]", example.source)
    for name, sequence in zip(_SEQUENCES, sequences, strict=True):
        if len(sequence.reply):
            prompt, reply = sequence.tokens[: sequence.prompt_length].tolist(), sequence.reply.tolist()
            logger.info("\n--- %s: %d tokens, %d scored", name, len(sequence.tokens), len(reply))
            logger.info("%s[[%s]]", _shown(prompt, family), _shown(reply, family))


def _report_tokens(rows: Sequence[Example], encoder: "SequenceEncoder", config: TrainConfig) -> None:
    """Measures the batches that training would begin with, up to an epoch, each packed whole."""
    import numpy as np

    from raft_fast.batch.tree import pack

    lengths: dict[str, list[int]] = {name: [] for name in ("prompt", *_SEQUENCES, "longest sequence")}
    n_run = {"all": 0, "none": 0}
    n_rows, size = min(len(rows), _MOST_MEASURED), config.batch_size
    for start in range(0, n_rows, size):
        groups = [encoder.drawn(draw) for draw in global_batch(rows, start // size + 1, config)[: n_rows - start]]
        for group in groups:
            lengths["prompt"].append(group[0].prompt_length)
            lengths["longest sequence"].append(max(len(sequence.tokens) for sequence in group))
            for name, sequence in zip(_SEQUENCES, group, strict=True):
                lengths[name] += [len(sequence.reply)] if len(sequence.reply) else []
        for sharing in ("all", "none"):
            n_run[sharing] += len(pack([sequence for group in groups for sequence in group], sharing).tokens)

    measured = f"{n_rows:,} rows" + (f" drawn from {len(rows):,}" if n_rows < len(rows) else "")
    logger.info("\ntokens of %s, in a context of %s", measured, f"{encoder.family.context_length:,}")
    logger.info("  %-18s%8s%8s%8s%8s", "", "least", "median", "95%", "most")
    for name, values in lengths.items():
        if values:
            logger.info("  %-18s%8d%8d%8d%8d", name, *np.percentile(values, [0, 50, 95, 100], method="nearest"))
    saved = 1 - n_run["all"] / n_run["none"]
    logger.info("sharing: %s tokens run in place of %s, %.0f%% saved", *(f"{n:,}" for n in n_run.values()), 100 * saved)
    _show(rows[0], encoder.drawn(global_batch(rows[:1], 1, config)[0]), encoder.family)


def check(config: CheckConfig) -> None:
    for handler in logging.getLogger("raft_fast").handlers if config.as_json else ():
        if isinstance(handler, logging.StreamHandler):
            handler.setStream(sys.stderr)
    recipe = TrainConfig(**config.model_dump(exclude={"as_json", "data"}, exclude_none=True))
    fit = ModelFit(recipe, Task.new()) if config.model else None
    parts = [Part(config.data, TRAINING, fit)]
    if config.eval_data:
        parts.append(Part(config.eval_data, VALIDATION, fit))
    readings = read_data_set(parts, config)
    report_bad_rows(readings, config.skip_bad_rows, in_full=True)

    rows = readings[0].good
    paired = [row for row in rows if row.has_pair]
    _report_rows(rows, paired, readings[0].name, config.steps, config.batch_size)
    without_misplaced_traces(rows[:_MOST_MEASURED], is_right)  # for its warning
    for held_out in readings[1:]:
        logger.info("%s: %s rows", held_out.name, f"{len(held_out.good):,}")
        logger.info("overlap: %s", describe_overlap(rows, held_out.good) or "none")
    if config.as_json:
        _write_rows(rows, config.data[0])
    elif fit:
        _report_tokens(paired or rows, fit.encoder_for(rows), recipe)
    else:
        _show_turns((paired or rows)[0], task_of(rows, Task.new()))
        logger.info("\n--model adds token counts, and shows the row in the model's chat template")
