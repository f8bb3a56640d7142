"""Writes prompts and replies in a model's own chat format, and reads its generated replies back as plain text.

Outside this module a trace is plain text, with its thought between <think> and </think>.
"""

import logging
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from raft_fast.batch.example import Turn
from raft_fast.batch.task import Task, TemplateOptions
from raft_fast.batch.template import OTHER_TEMPLATE, ChatTemplate
from raft_fast.errors import UserError

logger = logging.getLogger(__name__)

_ESCAPE = "\ufdd0\ufdd1"  # Unicode noncharacters, which are reserved for a program's own use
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

# The tags around the thought of a trace, as teachers write them.
_TAG_NAME = r"(?:\w{1,20}:)?(?:think|thinking|thought|reasoning)"
_THOUGHT_START = re.compile(rf"<{_TAG_NAME}>|\[THINK\]|◁think▷", re.IGNORECASE)
_THOUGHT_END = re.compile(rf"</{_TAG_NAME}>|\[/THINK\]|◁/think▷", re.IGNORECASE)
_CHANNEL_NAME = re.compile(r"[a-z_]{0,16}")  # or a role's: a word alone between two special tokens


def template_kwargs(task: Task, is_trace: bool = False) -> dict[str, bool]:
    """Returns the `chat_template_kwargs` with which a server renders the trained prompt."""
    if task.template.switch is None:
        return {}
    return {task.template.switch: is_trace}


def _split_trace(trace: str) -> tuple[str, str] | None:
    """Returns a trace's thought and what follows it, or None if it has no thought. Only two tags are left out."""
    ends = list(_THOUGHT_END.finditer(trace))
    if ends:
        thought = trace[: ends[-1].start()]
        answer = trace[ends[-1].end() :]
    elif _THOUGHT_START.match(trace.lstrip()):  # never closed, so it ends where the answer starts
        thought, tag, answer = trace.partition("<answer>")
        answer = tag + answer
    else:
        return None
    return _THOUGHT_START.sub("", thought, count=1).strip(), answer.strip()


def _template_source(templater: Any, processor: Any, needs_template: bool) -> str:
    """Returns the model's chat template, or a plain one if it has none."""
    source = templater.chat_template
    if isinstance(source, dict):
        if "default" not in source:
            raise UserError(f"the model has the chat templates {', '.join(source)}, but no default; {OTHER_TEMPLATE}")
        source = source["default"]
    if source:
        return source
    if processor and needs_template:
        raise UserError(f"the model has no chat template to say where images go; {OTHER_TEMPLATE}")
    fallback = "falling back to 'Question: ...\\nAnswer:'"
    logger.warning("warning: the model has no chat template; %s, unless you %s", fallback, OTHER_TEMPLATE)
    if processor:
        return _PLAIN_TEMPLATE_WITH_IMAGES.replace("placeholder", repr(str(processor.image_token)))
    return _PLAIN_TEMPLATE


def _any_of(spellings: Sequence[str]) -> str:
    """Returns a regular expression for any of the spellings, the longest first."""
    if not spellings:
        return "(?!)"
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))


class ChatFormat:
    """Prompts are exactly those of generation, and users' text stays text, even where it spells a special token.

    A reply never goes through the template, because some templates delete its thought. It is put into the frame
    that `ChatTemplate` found.
    """

    def __init__(
        self,
        tokenizer: Any,
        processor: Any = None,
        needs_template: bool = True,
        options: TemplateOptions | None = None,
        has_label_tokens: bool = False,
    ) -> None:
        """With `has_label_tokens`, an answer that spells one special token is that token."""
        options = options or TemplateOptions()
        self._tokenizer = tokenizer
        self._asks_template = options.framing == "template"

        self._special_tokens: dict[int, str] = {}
        for index, token in tokenizer.added_tokens_decoder.items():
            if token.special:
                self._special_tokens[index] = token.content
        self._label_tokens = set(self._special_tokens.values()) if has_label_tokens else set()
        spellings = _any_of(list(self._special_tokens.values()))
        self._special = re.compile(f"({spellings})")
        self._special_start = re.compile(f"(?={spellings}).")

        templater = processor or tokenizer
        source = _template_source(templater, processor, needs_template)
        self._template = ChatTemplate(templater, source, bool(processor), options)
        self._frame = self._template.frame
        self.template = self._template.source  # the one to save
        self.options = options.model_copy(update={"date": self._template.date, "switch": self._template.switch})

        self._end_of_turn = self._find_end_of_turn()
        self.stop_token = self.tokenize(self._end_of_turn)[-1]
        self._headers = {is_trace: self._find_header(is_trace) for is_trace in (False, True)}

    def _find_header(self, is_trace: bool) -> str:
        """Returns the end of every prompt, from the first special token after the question."""
        _, *header = self._special.split(self._template.prompt_end(is_trace), maxsplit=1)
        return "".join(header)

    def _find_end_of_turn(self) -> str:
        """Returns what follows a reply, up to the token at which generation stops."""
        closing = self._frame.after_reply
        stops = self._special.findall(closing)
        if self._asks_template:
            stops = self._possible_stops(closing)
        if stops:
            return closing[: closing.index(stops[0])] + stops[0]

        eos = self._tokenizer.eos_token
        if not eos:
            raise UserError("the tokenizer has no end-of-sequence token, so the model could not learn to stop")
        if self._asks_template:
            return closing.rstrip() + eos
        return eos

    def _possible_stops(self, closing: str) -> list[str]:
        """Returns the tokens of `closing` at which generation could stop, the best first."""
        stops = self._special.findall(closing)
        if not stops:
            added = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.content.strip()]
            stops = re.findall(_any_of(added), closing)
        if self._frame.thought:  # or generation would stop before the answer
            stops = [stop for stop in stops if stop not in self._frame.thought.closing]
        end_of_question = self._special.search(self._template.prompt_end(thinking=False))
        if end_of_question and end_of_question[0] in stops:  # an earlier one only closes the reply's text
            return [end_of_question[0]]
        return stops

    @property
    def may_think(self) -> bool:
        """Whether the format has thoughts, and the prompt of a direct answer has no way to rule one out."""
        if self._template.switch:
            return False
        return bool(self._frame.thought or self._frame.before_answer.strip())

    @property
    def frame_bytes(self) -> int:
        """An upper bound on the bytes that `reply_tokens` adds to a reply."""
        frame = self._frame
        marks = frame.before_answer + frame.before_trace + self._end_of_turn
        if frame.thought:
            marks += frame.thought.opening + frame.thought.closing
        return len(marks.encode())

    def _escape(self, text: str) -> str:
        """Breaks up every spelling of a special token."""
        return self._special_start.sub(lambda match: match[0] + _ESCAPE, text)

    def prompt(self, turns: Sequence[Turn], is_trace: bool = False) -> str:
        """Returns the text for `tokenize`, with one placeholder for each image. For a trace, thinking is on."""
        if self._template.drops_system_prompt and turns[0].role == "system":
            raise UserError(
                "the row has a system prompt, but the model's chat template has no system role; "
                f"put that text in the question, or {OTHER_TEMPLATE}"
            )
        escaped = [turn._replace(text=self._escape(turn.text)) for turn in turns]
        prompt = self._template.prompt(escaped, thinking=is_trace)
        if self._frame.thought and not prompt.endswith(self._headers[is_trace]):
            raise UserError(
                f"the row makes the chat template end the prompt in {prompt[-40:]!r}, so the reply would be out of "
                "place; remove any command such as /think or /no_think from it"
            )
        return prompt

    def tokenize(self, text: str) -> list[int]:
        """Returns the tokens of a text. An escaped spelling of a special token becomes ordinary tokens."""
        if _ESCAPE not in text:
            return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        tokens = []
        for piece in self._special.split(text):
            plain = piece.replace(_ESCAPE, "")
            tokens += self._tokenizer.encode(
                plain, add_special_tokens=False, split_special_tokens=plain != piece, verbose=False
            )
        return tokens

    def reply_tokens(self, prompt: str, reply: str, is_trace: bool = False) -> list[int]:
        """Returns the tokens that follow the prompt's own: the reply in its frame, then the end of the turn."""
        reply = self._framed(reply, is_trace) + self._end_of_turn
        # No token spans a special one, so the text before the last of them has no bearing on the reply.
        context = "".join(self._special.split(prompt)[-2:])
        context_tokens = self.tokenize(context)
        whole = self.tokenize(context + reply)
        if whole[: len(context_tokens)] == context_tokens:
            return whole[len(context_tokens) :]
        return self.tokenize(reply)  # a token merged across the prompt's end, which generation cannot do

    def _framed(self, reply: str, is_trace: bool) -> str:
        if not is_trace:
            return self._frame.before_answer + (reply if reply in self._label_tokens else self._escape(reply))
        marks = self._frame.thought
        parts = _split_trace(reply) if marks else None
        if not marks or not parts:
            return self._frame.before_trace + self._escape(reply)
        thought, answer = parts
        return marks.opening + self._escape(thought) + marks.closing + self._escape(answer)

    def read(self, tokens: Sequence[int], is_trace: bool = False) -> str:
        """Returns a generated reply, less its stop token, as plain text. A thought that was cut off stays open."""
        if not self._asks_template:
            return self._tokenizer.decode(tokens, skip_special_tokens=True).strip()
        text = self._decode(tokens).strip()
        thought, answer = self._split_generated(text, is_trace)
        thought = self._plain(thought)
        if answer is None:
            return f"<think>\n{thought}"
        last_words = self._end_of_turn.rpartition(self._tokenizer.decode([self.stop_token]))[0]
        answer = answer.removesuffix(last_words.strip()).strip()
        answer = self._plain(answer) or answer  # special tokens alone are a label
        if thought:
            return f"<think>\n{thought}\n</think>\n{answer}"
        return answer

    def _decode(self, tokens: Sequence[int]) -> str:
        """Returns the text with its special tokens. Ordinary tokens that spell one are escaped."""
        text = ""
        for is_special, run in groupby(tokens, key=lambda token: token in self._special_tokens):
            if is_special:
                text += "".join(self._special_tokens[token] for token in run)
            else:
                text += self._escape(self._tokenizer.decode(list(run)))
        return text

    def _plain(self, text: str) -> str:
        return self._special.sub("", text).replace(_ESCAPE, "").strip()

    def _split_generated(self, text: str, is_trace: bool) -> tuple[str, str | None]:
        """Returns the thought, which may be empty, and the answer. That is None if the thought never ends."""
        before = (self._frame.before_trace if is_trace else self._frame.before_answer).strip()
        if before and text.startswith(before):
            return "", text.removeprefix(before)

        marks = self._frame.thought
        if marks is None:
            return self._split_at_special_tokens(text, before)
        opening = marks.opening.strip()
        is_thinking = is_trace if marks.is_opened_by_prompt else text.startswith(opening)
        thought, is_closed, answer = text.removeprefix(opening).rpartition(marks.closing.strip())
        if is_closed:
            return thought.removeprefix("<think>"), answer  # a model may repeat the tag that its prompt ended in
        if is_thinking:
            return answer, None
        return "", text

    def _split_at_special_tokens(self, text: str, before: str) -> tuple[str, str | None]:
        """The same where the template shows no thought, but the model may set one off with special tokens."""
        first = self._special.match(text)
        if first is None or first[0] == text:
            return "", text
        if before:  # the header of the answer's channel
            closing = before
        elif self._template.switch or _THOUGHT_START.match(text):
            second = self._special.search(text, first.end())
            closing = second[0] if second else ""
        else:
            return "", text

        answer = None
        if closing and closing in text:
            text, _, answer = text.rpartition(closing)
        pieces = self._special.split(text)[::2]
        sentences = [piece for piece in pieces if not _CHANNEL_NAME.fullmatch(piece)]
        return "\n".join(sentences), answer
