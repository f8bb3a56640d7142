"""Turns an example into the token sequences that the model scores, through the model's own chat template."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jinja2 import TemplateError

from raft_fast.batch.example import Example, Turn
from raft_fast.batch.sampling import Draw
from raft_fast.batch.task import Task
from raft_fast.errors import UserError
from raft_fast.families.base import Family, ModelInputs
from raft_fast.images import ImageFile

logger = logging.getLogger(__name__)

# Unicode noncharacters, which are reserved for a program's own use.
_ESCAPE = "\ufdd0\ufdd1"
_REPLY = "\ufdd2\ufdd3"
_OTHER_TEMPLATE = "give a Jinja file as --chat-template"
_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for turn in messages %}"
    "{% if turn.role == 'system' %}{{ turn.content + '\\n\\n' }}"
    "{% elif turn.role == 'user' %}{{ 'Question: ' + turn.content + '\\nAnswer:' }}"
    "{% else %}{{ ' ' + turn.content + (eos_token or '') }}{% endif %}{% endfor %}"
)
# The same for a model such as PaliGemma, which wants its images first, and whose processor adds the first token.
_PLAIN_TEMPLATE_WITH_IMAGES = (
    "{% for turn in messages %}{% for part in turn.content if part.type == 'image' %}{{ placeholder }}{% endfor %}"
    "{% endfor %}"
) + _PLAIN_TEMPLATE.removeprefix("{{ bos_token or '' }}").replace(
    "turn.content", "turn.content | selectattr('text') | map(attribute='text') | join"
)
_END_OF_TURN_BYTES = 64  # more than any template puts around a reply


@dataclass(frozen=True)
class TokenSequence:
    """A prompt and a reply to score. With an empty reply, it holds the place of one that is left out."""

    tokens: np.ndarray  # [L]
    positions: np.ndarray  # [L], or [3, L] under M-RoPE
    prompt_length: int
    is_trace: bool
    images: tuple[ImageFile, ...] = ()
    image_slots: tuple[np.ndarray, ...] = ()  # for each image, where its placeholders stand in `tokens`
    inputs: ModelInputs | None = None  # None for a packed model

    @property
    def reply(self) -> np.ndarray:
        return self.tokens[self.prompt_length :]


LEFT_OUT = TokenSequence(np.zeros(0, np.int64), np.zeros(0, np.int64), prompt_length=0, is_trace=True)


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    stop_token: int  # the end of a turn; the model's own stop tokens count too
    read: Callable[[list[int]], str]  # turns a reply's tokens, without the stop token, into its text
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0


class ChatFormat:
    """Prompts are exactly those of generation, users' text stays text, and a reply never goes through the template.

    Some templates delete or insert `<think>` blocks in a reply, and a trace must be scored as it was written.
    So the template is only asked, once, what it puts before and after a reply.
    """

    def __init__(self, tokenizer: Any, processor: Any = None, needs_template: bool = True) -> None:
        self._tokenizer, self._processor = tokenizer, processor
        special = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        spellings = "|".join(map(re.escape, sorted(special.values(), key=len, reverse=True))) or "(?!)"
        self._special = re.compile(f"({spellings})")
        self._special_start = re.compile(f"(?={spellings}).")
        self.template, self._options = (processor or tokenizer).chat_template, {}
        if not self.template:
            if processor and needs_template:
                raise UserError(f"the model has no chat template to say where images go; {_OTHER_TEMPLATE}")
            self.template = _PLAIN_TEMPLATE
            if processor:
                self.template = _PLAIN_TEMPLATE_WITH_IMAGES.replace("placeholder", repr(str(processor.image_token)))
            self._options = {"chat_template": self.template}
            fallback = "falling back to 'Question: ...\\nAnswer:'"
            logger.warning("warning: the model has no chat template; %s, unless you %s", fallback, _OTHER_TEMPLATE)
        if _REPLY not in self._render([Turn("user", _REPLY)], True):
            raise UserError(f"the chat template is empty, or leaves the question out; {_OTHER_TEMPLATE}")
        self._before_reply, self._end_of_turn = self._reply_frame()
        self.stop_token = self.tokenize(self._end_of_turn)[-1]

    def _render(self, turns: Sequence[Turn], for_generation: bool) -> str:
        messages = [{"role": turn.role, "content": turn.parts() if self._processor else turn.text} for turn in turns]
        try:
            templater = self._processor or self._tokenizer
            return templater.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=for_generation, **self._options
            )
        except TemplateError as error:
            raise UserError(f"the model's chat template refuses the prompt: {error}") from None

    def _reply_frame(self) -> tuple[str, str]:
        prompt = self.prompt([Turn("user", "?")])
        opening, _, closing = self._render([Turn("user", "?"), Turn("assistant", _REPLY)], False).partition(_REPLY)
        before = opening.removeprefix(prompt) if opening.removeprefix(prompt).isspace() else ""
        first_special = self._special.search(closing)  # generation stops here, so what follows is not learned
        if not (end := closing[: first_special.end()] if first_special else self._tokenizer.eos_token):
            raise UserError("the tokenizer has no end-of-sequence token, so the model could not learn to stop")
        return before, end

    def _escape(self, text: str) -> str:
        """Breaks up every spelling of a special token."""
        return self._special_start.sub(lambda match: match[0] + _ESCAPE, text)

    def prompt(self, turns: Sequence[Turn]) -> str:
        """Returns the text for `tokenize`, with one placeholder for each image."""
        return self._render([turn._replace(text=self._escape(turn.text)) for turn in turns], True)

    def tokenize(self, text: str) -> list[int]:
        if _ESCAPE not in text:
            return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        tokens = []
        for piece in self._special.split(text):
            plain = piece.replace(_ESCAPE, "")
            tokens += self._tokenizer.encode(
                plain, add_special_tokens=False, split_special_tokens=plain != piece, verbose=False
            )
        return tokens

    def reply_tokens(self, prompt: str, reply: str) -> list[int]:
        """Returns the tokens that follow the prompt's own: the reply, then the end of the turn."""
        reply = self._before_reply + self._escape(reply) + self._end_of_turn
        # No token spans a special one, so the text before the last of them has no bearing on the reply.
        context = "".join(self._special.split(prompt)[-2:])
        context_tokens, whole = self.tokenize(context), self.tokenize(context + reply)
        if whole[: len(context_tokens)] == context_tokens:
            return whole[len(context_tokens) :]
        return self.tokenize(reply)  # a token merged across the prompt's end, which generation cannot do


class SequenceEncoder:
    def __init__(self, family: Family, task: Task) -> None:
        self.family = family
        self.task = task
        self._chat = ChatFormat(family.tokenizer, family.processor, needs_template=not family.why_not_packed)
        self._instruction, self._instruction_first = task.instruction, task.instruction_position == "before"
        self.stop_token = self._chat.stop_token

    def decoding(self, max_new_tokens: int, temperature: float = 0.0, top_p: float = 1.0) -> Decoding:
        """Returns how to generate replies to this encoder's prompts."""
        return Decoding(max_new_tokens, self.stop_token, self._read, temperature, top_p)

    def _read(self, tokens: list[int]) -> str:
        return self.family.tokenizer.decode(tokens, skip_special_tokens=True).strip()

    def length_of(self, text: str) -> int:
        return len(self._chat.tokenize(text))

    def prompt(self, example: Example, is_trace: bool = False) -> TokenSequence:
        """x or x~, to generate from."""
        return self._encode(example, [None], is_trace)[0]

    def answer_and_traces(self, example: Example, answer: str | None, *traces: str | None) -> list[TokenSequence]:
        """x -> y, then x~ -> z for each trace. One that is None is left out, but keeps its place."""
        present = [trace for trace in traces if trace is not None]
        encoded = iter(self.traces(example, present) if present else ())
        first = [LEFT_OUT] if answer is None else self.answers(example, [answer])
        return first + [LEFT_OUT if trace is None else next(encoded) for trace in traces]

    def drawn(self, draw: Draw) -> list[TokenSequence]:
        """y, z+ and z-. Without a pair, both traces are left out."""
        pair = (draw.positive, draw.negatives[0]) if draw.example.has_pair else (None, None)
        return self.answer_and_traces(draw.example, draw.example.answer, *pair)

    def answers(self, example: Example, answers: Iterable[str]) -> list[TokenSequence]:
        """x -> y, for each answer."""
        return self._encode(example, answers, is_trace=False)

    def traces(self, example: Example, traces: Iterable[str]) -> list[TokenSequence]:
        """x~ -> z, for each trace."""
        return self._encode(example, traces, is_trace=True)

    def _prompt(self, example: Example, is_trace: bool) -> str:
        parts = [example.question_with_choices]
        if is_trace and self._instruction:
            parts.insert(0 if self._instruction_first else 1, self._instruction)
        prompt = self._chat.prompt(example.turns("\n".join(parts)))
        return self.family.expand_images(prompt, example.images)

    def _tokenize(self, prompt: str, images: Sequence[ImageFile]) -> tuple[list[int], ModelInputs | None]:
        return self.family.tokenize_prompt(prompt, images, self._chat.tokenize)

    def _encode(self, example: Example, replies: Iterable[str | None], is_trace: bool) -> list[TokenSequence]:
        prompt = self._prompt(example, is_trace)
        prompt_tokens, inputs = self._tokenize(prompt, example.images)
        slots = self.family.image_slots(np.array(prompt_tokens), example.images)
        sequences = []
        for reply in replies:
            reply_tokens = [] if reply is None else self._chat.reply_tokens(prompt, reply)
            tokens = np.array(prompt_tokens + reply_tokens, np.int64)
            positions = self.family.positions(len(tokens), example.images, slots)
            sequence = TokenSequence(tokens, positions, len(prompt_tokens), is_trace, example.images, slots, inputs)
            sequences.append(sequence)
        return sequences

    def check_fit(self, example: Example) -> None:
        """Refuses a row that this model cannot take. Nothing is ever cut to fit."""
        self._check_length(example, [example.answer, *example.choices], is_trace=False)
        if example.positives or example.negatives:
            self._check_length(example, [*example.positives, *example.negatives], is_trace=True)

    def _check_length(self, example: Example, replies: Sequence[str], is_trace: bool) -> None:
        limit, prompt = self.family.context_length, self._prompt(example, is_trace)
        # A token takes at least a byte, so most texts are known to fit without being tokenised.
        sized = sorted(((len(reply.encode()) + _END_OF_TURN_BYTES, reply) for reply in replies), reverse=True)
        if len(prompt.encode()) + sized[0][0] <= limit and self.family.spells_out_images:
            return
        room = limit - self.prompt(example, is_trace).prompt_length
        for n_bytes, reply in sized:
            if n_bytes > room and (length := len(self._chat.reply_tokens(prompt, reply))) > room:
                raise UserError(
                    f"the prompt ({limit - room} tokens) and {'a trace' if is_trace else 'the answer'} ({length}) "
                    f"do not fit the model's context of {limit}"
                )
