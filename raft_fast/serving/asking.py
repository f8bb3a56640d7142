"""Asks a served model about rows, with the prompt and the limit that a local model would be given."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from raft_fast.batch.chat import template_kwargs
from raft_fast.batch.example import Example
from raft_fast.batch.images import ImageFile
from raft_fast.batch.task import Task
from raft_fast.data.rows import BadRow
from raft_fast.errors import loading
from raft_fast.evaluation.replies import REASONING_TOKENS, RowReply, answer_limit
from raft_fast.evaluation.settings import EvalConfig
from raft_fast.serving.saved import SavedModel
from raft_fast.store.trained import trained_folder
from raft_fast.teacher.prompts import Completion, Reply
from raft_fast.teacher.served import ServedModel, ask_served, own_size

ImageSize = Callable[[ImageFile], tuple[int, int]]
OnReply = Callable[[Example, RowReply], object]

_PIXELS_A_TOKEN = 28 * 28  # as for a teacher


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


def _within_tokens(max_image_tokens: int, image: ImageFile) -> tuple[int, int]:
    scale = min(1.0, math.sqrt(max_image_tokens * _PIXELS_A_TOKEN / (image.width * image.height)))
    return max(1, int(image.width * scale)), max(1, int(image.height * scale))


def _image_size(config: EvalConfig, trained: Path | None) -> ImageSize:
    """Returns the size to send each image at, so that the server shows the model what training did."""
    task = Task.load(trained) if trained else None
    if trained is None or (task and task.max_image_tokens != config.max_image_tokens):
        return functools.partial(_within_tokens, config.max_image_tokens)
    saved = SavedModel.read(trained)
    if not saved.needs_scaled_images:
        return own_size  # the server's processor scales it

    from raft_fast.families import load_family
    from raft_fast.families.other import OtherVisionFamily

    model = str(saved.base_model if saved.lora else trained)
    family = load_family(model, config.max_image_tokens, config.trust_remote_code, trained if saved.lora else None)
    return family.shown_size if isinstance(family, OtherVisionFamily) else own_size


def _was_still_thinking(completion: Completion) -> bool:
    """A server gives a thought apart from the answer, inside it, or not at all."""
    if completion.ending != "cut_off":
        return False
    return not completion.text or completion.text.startswith("<think>")


class ServedPredictor:
    """Gets a served model's replies. It loads no weights, and gets no likelihoods."""

    def __init__(self, config: EvalConfig, task: Task, rows: Sequence[Example], has_answered_before: bool) -> None:
        self._config = config
        self._task = task
        self._has_answered_before = has_answered_before
        trained = trained_folder(config)
        self._model = ServedModel(
            config,
            config.model,
            config.max_new_tokens or _default_limit(rows, trained, config.reasoning),
            _image_size(config, trained) if any(row.images for row in rows) else own_size,
            template_kwargs(task, config.reasoning),
        )

    def ask(self, rows: Sequence[Example], on_reply: OnReply) -> list[BadRow]:
        """Calls `on_reply` for each row, as its reply arrives. Returns the rows that the server refused.

        A teacher may think before it answers. Under the default limit, it is then asked again with room for that.
        """
        has_room = self._config.max_new_tokens is not None or self._model.max_new_tokens >= REASONING_TOKENS
        still_thinking: list[Example] = []
        refused = self._ask(self._model, rows, on_reply, None if has_room else still_thinking)
        if still_thinking:
            refused += self._ask(replace(self._model, max_new_tokens=REASONING_TOKENS), still_thinking, on_reply, None)
        return refused

    def _ask(
        self, model: ServedModel, rows: Sequence[Example], on_reply: OnReply, still_thinking: list[Example] | None
    ) -> list[BadRow]:
        """A row whose reply is cut off in a thought goes to `still_thinking`, if that is given, and has no reply."""
        last_arrival = time.perf_counter()

        def receive(index: int, reply: Reply) -> None:
            nonlocal last_arrival
            self._has_answered_before = True
            completion = reply.completions[0]
            if still_thinking is not None and _was_still_thinking(completion):
                still_thinking.append(rows[index])
                return
            seconds = time.perf_counter() - last_arrival
            last_arrival += seconds
            is_cut_off = completion.ending == "cut_off"
            on_reply(rows[index], RowReply(completion.text, reply.completion_tokens, is_cut_off, seconds))

        prompts = []
        for row in rows:
            prompts.append(replace(row, question=self._task.user_text(row, self._config.reasoning), choices=()))
        return ask_served(model, prompts, receive, self._has_answered_before)
