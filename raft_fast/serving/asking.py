"""Asks a served model about rows, with the prompt and the limit that a local model would be given.

A server cannot rank. Where a local model would, the server is held to the row's known answers with a grammar.
"""

import functools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from raft_fast.batch.chat import template_kwargs
from raft_fast.batch.example import Example
from raft_fast.batch.images import ImageFile
from raft_fast.batch.task import Task
from raft_fast.errors import UserError, loading, raise_problems
from raft_fast.evaluation.replies import REASONING_TOKENS, RowReply, answer_limit, known_answers, ranked_form
from raft_fast.evaluation.settings import EvalConfig
from raft_fast.serving.saved import SavedModel
from raft_fast.serving.servers import grammar_fields
from raft_fast.store.trained import trained_folder
from raft_fast.teacher.bodies import exact_image_url, size_within
from raft_fast.teacher.dialect import Generation
from raft_fast.teacher.prompts import MOST_FAILED_ROUNDS, Reply, Request
from raft_fast.teacher.server import ServerTeacher

logger = logging.getLogger(__name__)

ImageSize = Callable[[ImageFile], tuple[int, int]]
OnReply = Callable[[Example, RowReply], object]

_UNLIKELY_REPLY = "walrus 7"


def _default_limit(rows: Sequence[Example], trained: Path | None, reasoning: bool) -> int:
    """Returns local `eval`'s limit where the trained folder's tokenizer can count it, and else room to reason."""
    if reasoning or trained is None or not (trained / "tokenizer.json").is_file():
        return REASONING_TOKENS
    from tokenizers import Tokenizer

    with loading(f"the tokenizer of {trained}"):
        tokenizer = Tokenizer.from_file(str(trained / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return answer_limit(rows, lambda text: len(tokenizer.encode(text, add_special_tokens=False)))


def _own_size(image: ImageFile) -> tuple[int, int]:
    return image.width, image.height


def _image_size(config: EvalConfig, trained: Path | None) -> ImageSize:
    """Returns the size to send each image at, so that the server shows the model what training did."""
    task = Task.load(trained) if trained else None
    if trained is None or (task and task.max_image_tokens != config.max_image_tokens):
        return functools.partial(size_within, max_image_tokens=config.max_image_tokens)
    saved = SavedModel.read(trained)
    if not saved.needs_scaled_images:
        return _own_size  # the server's processor scales it

    from raft_fast.families import load_family
    from raft_fast.families.other import OtherVisionFamily

    model = str(saved.base_model if saved.lora else trained)
    family = load_family(model, config.max_image_tokens, config.trust_remote_code, trained if saved.lora else None)
    return family.shown_size if isinstance(family, OtherVisionFamily) else _own_size


def _was_still_thinking(reply: RowReply) -> bool:
    """A server gives a thought apart from the answer, inside it, or not at all."""
    return reply.is_cut_off and (not reply.text or reply.text.startswith("<think>"))


def _as_row_reply(reply: Reply, held_to: Sequence[str], seconds: float) -> RowReply:
    completion = reply.completions[0]
    is_held = completion.text in held_to
    if completion.ending == "cut_off":
        is_held = any(answer.startswith(completion.text) for answer in held_to)
    return RowReply(
        completion.text,
        reply.completion_tokens or None,
        is_cut_off=completion.ending == "cut_off",
        is_filtered=completion.ending == "refused",
        seconds=seconds,
        decode="constrained" if is_held else "free",
    )


class ServedPredictor:
    """Gets one greedy reply to each row from a served model. It loads no weights, and gets no likelihoods."""

    def __init__(self, config: EvalConfig, task: Task, rows: Sequence[Example], has_answered_before: bool) -> None:
        """`has_answered_before` says that an earlier run got replies, which shows that the model's name is right."""
        self._config = config
        self._task = task
        self._has_answered_before = has_answered_before
        trained = trained_folder(config)
        self._reasoning = config.reasoning and config.decode != "ranked"
        self._limit = config.max_new_tokens or _default_limit(rows, trained, self._reasoning)
        self._image_size = _image_size(config, trained) if any(row.images for row in rows) else _own_size
        self._form = ranked_form(config, task, config.reasoning)
        closed = [row for row in rows if known_answers(row, self._form)]
        self._grammar_field = self._find_grammar_field(closed) if closed else None

    def _server(self, limit: int, has_answered_before: bool) -> ServerTeacher:
        switches = template_kwargs(self._task, self._reasoning)
        generation = Generation(self._config.model, "--model", limit, template_kwargs=switches)
        return ServerTeacher(self._config, generation, self._image_url, has_answered_before)

    def _image_url(self, image: ImageFile) -> str:
        return exact_image_url(image, self._image_size(image))

    def _prompt(self, row: Example) -> Example:
        return replace(row, question=self._task.user_text(row, self._reasoning), choices=())

    def _find_grammar_field(self, rows: Sequence[Example]) -> str | None:
        """Returns the field that makes this server give an unlikely reply. Most ignore the others in silence."""
        server = self._server(limit=32, has_answered_before=True)  # so that a refusal is not blamed on --model
        prompt = self._prompt(min(rows, key=lambda row: len(row.question)))
        replies: list[Reply] = []
        for name, value in grammar_fields([_UNLIKELY_REPLY]).items():
            server.answer([Request("probe", prompt, 1, 0, {name: value})], lambda _, reply: replies.append(reply))
            if any(completion.text == _UNLIKELY_REPLY for completion in replies[-1].completions):
                return name
        problem = f"the server cannot be held to the classes ({replies[0].failure or 'it ignores a grammar'})"
        if self._config.decode == "ranked":
            raise UserError(f"{problem}; use llama.cpp, vLLM or SGLang, or --decode free")
        logger.warning("warning: %s; falling back to free replies", problem)
        return None

    def _held_to(self, row: Example) -> Sequence[str]:
        return known_answers(row, self._form) if self._grammar_field else ()

    def ask(self, rows: Sequence[Example], on_reply: OnReply) -> dict[Example, str]:
        """Calls `on_reply` for each row, as its reply arrives. Returns {a row that the server refused: why}.

        A teacher may think before it answers. Under the default limit, it is then asked again with room for that.
        """
        has_room = self._config.max_new_tokens is not None or self._limit >= REASONING_TOKENS
        still_thinking = []

        def on_first_reply(row: Example, reply: RowReply) -> None:
            if _was_still_thinking(reply) and not has_room:
                still_thinking.append(row)
            else:
                on_reply(row, reply)

        refusals = self._ask(rows, self._limit, on_first_reply)
        if still_thinking:
            refusals |= self._ask(still_thinking, REASONING_TOKENS, on_reply)
        return refusals

    def _ask(self, rows: Sequence[Example], limit: int, on_reply: OnReply) -> dict[Example, str]:
        """Raises a UserError for the rows on which the server keeps failing, once it has answered the others."""
        missing = {}
        fields_for = functools.cache(grammar_fields)  # rows share their classes, which may be thousands
        for index, row in enumerate(rows):
            fields = {}
            if self._grammar_field and self._held_to(row):
                fields[self._grammar_field] = fields_for(self._held_to(row))[self._grammar_field]
            missing[row] = Request(str(index), self._prompt(row), count=1, n_stored=0, fields=fields)
        failures: dict[Example, Reply] = {}
        last_arrival = time.perf_counter()

        def receive(request: Request, reply: Reply) -> None:
            nonlocal last_arrival
            row = rows[int(request.key)]
            if not reply.completions:
                failures[row] = reply
                return
            del missing[row]
            self._has_answered_before = True
            seconds = time.perf_counter() - last_arrival
            last_arrival += seconds
            on_reply(row, _as_row_reply(reply, self._held_to(row), seconds))

        server = self._server(limit, self._has_answered_before)
        for _ in range(MOST_FAILED_ROUNDS):
            if missing:
                server.answer(list(missing.values()), receive)
        if not all(failures[row].is_refusal for row in missing):
            problems = [f"{row.source}: {failures[row].failure}" for row in missing]
            raise_problems([f"the server failed for {len(missing)} rows; the same command asks again", *problems])
        return {row: failures[row].failure for row in missing}
