"""Finds a model's chat format by rendering small conversations with its template, and comparing them with its prompt.

    question   <|im_end|> <|im_start|>assistant <think> </think>   answer   <|im_end|>
               `------------------ prompt ---------------------'  `----- reply -----'

A direct answer is asked for with thinking off, and a trace with thinking on. The template is amended so that, given no
options, it renders the prompt of a direct answer on any day. Training renders that amended template, and it is the one
that is saved, so a server asks what was trained.
"""

import datetime
import functools
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from raft_fast.batch.example import Turn
from raft_fast.batch.task import TemplateOptions
from raft_fast.errors import UserError

OTHER_TEMPLATE = "give a Jinja file as --chat-template"

# Placeholders, made of Unicode noncharacters, which are reserved for a program's own use.
_QUESTION = "\ufdd2\ufdd3"
_REPLY = "\ufdd4\ufdd5"
_THOUGHT = '\ufdd6"\ufdd7'  # the quote hides it where a template dumps what it does not know as JSON

_SWITCHES = ("enable_thinking", "thinking")  # the variables by which templates turn thinking on and off
_THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")  # where templates look for a message's thought
_THOUGHT_WORD = re.compile(r"think|thought|reason|analysis", re.IGNORECASE)
# A tag that opens a thought, such as <think>, <seed:think> or [THINK], at the end of a prompt.
_OPENING_TAG = re.compile(r"(?P<tag>[<\[◁][\w:]*(?:think|thought|reason)\w*[>\]▷])(?P<space>\s*)\Z", re.IGNORECASE)
_CLOSING_TAG = re.compile(r"[<\[◁]/[\w:]+[>\]▷]\s*\Z")
# Two marks with nothing between them, such as "<think>\n\n</think>\n\n".
_EMPTY_THOUGHT = re.compile(r"(?P<opening>\s*<[^<>]+>\w*\n?)(?P<closing>\s*<[^<>]+>\s*)")

_DATE_MACRO = "{% macro strftime_now(format) %}"
_DATE_DIRECTIVE = re.compile(r"(?<!\{)%-?[aAbBcCdDeFGHIjmMpSTuUVwWxXyYzZ]")


@dataclass(frozen=True)
class ThoughtMarks:
    """What a template writes around a thought."""

    opening: str  # between the prompt and the thought
    closing: str  # between the thought and the answer
    is_opened_by_prompt: bool


@dataclass(frozen=True)
class ReplyFrame:
    """What a template writes around a reply, after the generation prompt."""

    before_answer: str  # with thinking off
    before_trace: str  # with thinking on, for a trace that has no thought
    thought: ThoughtMarks | None
    after_reply: str


class ChatTemplate:
    """A model's Jinja template, amended as the module's docstring says, and the frame that it puts around a reply."""

    def __init__(self, templater: Any, source: str, takes_parts: bool, options: TemplateOptions) -> None:
        """`templater` is a tokenizer or a processor. The latter `takes_parts`: its messages hold typed parts."""
        self._templater = templater
        self._takes_parts = dict.fromkeys(("system", "user", "assistant"), takes_parts)
        self.source = source
        self.switch: str | None = None
        self.date = options.date
        self.drops_system_prompt = False

        if "strftime_now" in source and _DATE_MACRO not in source:
            self.date = self.date or datetime.date.today().isoformat()
            self.source = _date_macro(source, self.date) + source
        if options.framing == "template":
            self._find_content_forms()
        if _QUESTION not in self.prompt([Turn("user", _QUESTION)], thinking=False):
            raise UserError(f"the chat template is empty, or leaves the question out; {OTHER_TEMPLATE}")
        if options.framing == "template":
            self.frame = self._template_frame()
        else:
            self.frame = self._prompt_frame()

    def prompt(self, turns: Sequence[Turn], thinking: bool) -> str:
        """Returns the generation prompt for the turns."""
        messages = [self._message(turn) for turn in turns]
        return self._render(messages, thinking, for_generation=True)

    def prompt_end(self, thinking: bool) -> str:
        """Returns what follows the question in a generation prompt."""
        return self.prompt([Turn("user", _QUESTION)], thinking).rpartition(_QUESTION)[2]

    def _message(self, turn: Turn) -> dict[str, Any]:
        if self._takes_parts[turn.role] or (turn.n_images and self._takes_parts["user"]):
            return {"role": turn.role, "content": turn.parts()}
        return {"role": turn.role, "content": turn.text}

    def _render(self, messages: list[dict[str, Any]], thinking: bool, for_generation: bool) -> str:
        options = {self.switch: thinking} if self.switch else {}
        try:
            return self._templater.apply_chat_template(
                messages, chat_template=self.source, tokenize=False, add_generation_prompt=for_generation, **options
            )
        except (TemplateError, TypeError) as error:  # a TypeError comes from a template that adds a list to a string
            raise UserError(f"the model's chat template refuses the prompt: {error}") from None

    def _conversation_end(self, reply: dict[str, Any], thinking: bool) -> str:
        """Returns what follows the question in a conversation that ends with that message."""
        question = self._message(Turn("user", _QUESTION))
        return self._render([question, reply], thinking, for_generation=False).rpartition(_QUESTION)[2]

    def _around_reply(self, thinking: bool) -> tuple[str, str]:
        """Returns what stands between the question and a reply that has no thought, and what follows that reply."""
        reply = self._message(Turn("assistant", _REPLY))
        before, found, after = self._conversation_end(reply, thinking).partition(_REPLY)
        if not found:
            return "", ""
        return before, after

    def _find_content_forms(self) -> None:
        """Finds for each role whether the template wants a string or a list of parts. Some mix the two."""
        question = Turn("user", _QUESTION)
        self._find_content_form("user", [Turn("user", _REPLY)])
        self._find_content_form("assistant", [question, Turn("assistant", _REPLY), question])
        self.drops_system_prompt = not self._find_content_form("system", [Turn("system", _REPLY), question])

    def _find_content_form(self, role: str, turns: list[Turn]) -> bool:
        """Tries the usual form, then the other. Returns whether one of them shows the role's text."""
        usual = self._takes_parts[role]
        for takes_parts in (usual, not usual):
            self._takes_parts[role] = takes_parts
            try:
                if _REPLY in self.prompt(turns, thinking=False):
                    return True
            except UserError:
                continue
        self._takes_parts[role] = usual
        return False

    def _prompt_frame(self) -> ReplyFrame:
        """Returns the frame of `framing="prompt"`: at most white space stands between the prompt and a reply."""
        question = Turn("user", "?")
        messages = [self._message(question), self._message(Turn("assistant", _REPLY))]
        opening, _, closing = self._render(messages, thinking=False, for_generation=False).partition(_REPLY)
        before = opening.removeprefix(self.prompt([question], thinking=False))
        if not before.isspace():
            before = ""
        return ReplyFrame(before, before, None, closing)

    def _template_frame(self) -> ReplyFrame:
        """Returns the template's own frame, and amends the template so that thinking is off unless it is asked for."""
        self._find_switch()
        thought = self._rendered_marks() or self._implied_marks()

        before_trace = self._before_reply(thinking=True)
        if thought and thought.is_opened_by_prompt:
            if thought.closing.strip() not in before_trace:
                before_trace = thought.opening + thought.closing
            if self.prompt_end(thinking=False) == self.prompt_end(thinking=True):
                self._close_thought_in_prompt(before_trace)
        elif not self.switch:
            self._refuse_unknown_thought()

        _, after_reply = self._around_reply(thinking=False)
        return ReplyFrame(self._before_reply(thinking=False), before_trace, thought, after_reply)

    def _before_reply(self, thinking: bool) -> str:
        """Returns what a conversation has between the generation prompt and the reply."""
        prompt = self.prompt_end(thinking)
        before, _ = self._around_reply(thinking)
        if before.startswith(prompt):
            return before.removeprefix(prompt)
        return ""  # they disagree, and the prompt is what generation sees

    def _find_switch(self) -> None:
        """Finds the variable that turns thinking on and off, and makes off its default."""
        tokenizer = getattr(self._templater, "tokenizer", self._templater)  # a processor warns of unused variables
        render = functools.partial(
            tokenizer.apply_chat_template,
            [self._message(Turn("user", _QUESTION))],
            chat_template=self.source,
            tokenize=False,
            add_generation_prompt=True,
        )
        for name in _SWITCHES:
            try:
                off = render(**{name: False})
                on = render(**{name: True})
            except TemplateError:  # it takes other values, or only one of these
                continue
            if off == on:
                continue
            self.switch = name
            if off != render():
                off_by_default = "{% if NAME is not defined %}{% set NAME = false %}{% endif %}\n"
                self.source = off_by_default.replace("NAME", name) + self.source
            return

    def _close_thought_in_prompt(self, closing: str) -> None:
        """Appends `closing` to the generation prompt when thinking is off. Adds a switch, if the template has none."""
        source = self.source.removesuffix("\n")  # Jinja drops the newline that ends a template
        literal = json.dumps(closing, ensure_ascii=False)
        for name in [self.switch] if self.switch else _SWITCHES:
            self.switch = name
            self.source = f'{source}{{{{ {literal} if add_generation_prompt and not {name} else "" }}}}'
            if self.prompt_end(thinking=False) != self.prompt_end(thinking=True):
                return
        raise UserError(f"the chat template overrides {self.switch}, so its thought stays open; {OTHER_TEMPLATE}")

    def _rendered_marks(self) -> ThoughtMarks | None:
        """Returns the marks that the template writes when a message has a thought, or None if it leaves that out."""
        prompt = self.prompt_end(thinking=True)
        reply = self._message(Turn("assistant", _REPLY))
        thought = dict.fromkeys(_THOUGHT_KEYS, _THOUGHT)
        parts = [{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": _REPLY}]
        call = {"tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}]}
        # Each pair is a message with a thought, and the same without. Some templates show one only before a tool call.
        probes = [(reply | thought, None), (reply | {"content": parts}, None), (reply | call | thought, reply | call)]
        for message, without_thought in probes:
            try:
                opening, found, rest = self._conversation_end(message, thinking=True).partition(_THOUGHT)
                closing = rest.partition(_REPLY)[0]
                if found and without_thought:
                    tool_call = self._conversation_end(without_thought, thinking=True).removeprefix(prompt)
                    closing = rest.removesuffix(tool_call)
            except UserError:
                continue
            if not found or not closing.strip() or _REPLY in closing or not opening.startswith(prompt.rstrip()):
                continue
            opening = opening[len(prompt) :]
            return ThoughtMarks(opening, closing, is_opened_by_prompt=not opening.strip())
        return None

    def _implied_marks(self) -> ThoughtMarks | None:
        """Returns the marks of the empty thought before a direct answer, or of the tag that ends the prompt."""
        prompt = self.prompt_end(thinking=True)
        direct = self.prompt_end(thinking=False) + self._before_reply(thinking=False)
        extra = direct.removeprefix(prompt) if direct.startswith(prompt) else ""

        opened = _OPENING_TAG.search(prompt)
        if opened and extra.strip():
            return ThoughtMarks("", extra, is_opened_by_prompt=True)
        if opened:
            closing_tag = opened["tag"][0] + "/" + opened["tag"][1:]
            closing = opened["space"] + closing_tag + 2 * opened["space"]
            return ThoughtMarks("", closing, is_opened_by_prompt=True)
        empty = _EMPTY_THOUGHT.fullmatch(extra)
        if empty and _THOUGHT_WORD.search(extra):
            return ThoughtMarks(empty["opening"], empty["closing"], is_opened_by_prompt=False)
        return None

    def _refuse_unknown_thought(self) -> None:
        """Refuses a prompt that ends by opening a thought in marks whose end the template never shows."""
        prompt = self.prompt_end(thinking=False)
        before, _ = self._around_reply(thinking=False)
        shared = os.path.commonprefix([prompt, before])  # noqa: RUF071 (not paths)
        extra = prompt.removeprefix(shared)
        if _THOUGHT_WORD.search(extra) and not _CLOSING_TAG.search(prompt):
            raise UserError(
                f"the chat template's prompt ends in {prompt[-40:]!r}, which opens a thought, but the template does "
                f"not show how one is closed; {OTHER_TEMPLATE}"
            )


def _date_macro(source: str, date: str) -> str:
    """Returns Jinja that replaces transformers' `strftime_now` with one for which it is always midnight on `date`."""
    day = datetime.date.fromisoformat(date)
    expression = "format"
    for directive in sorted(set(_DATE_DIRECTIVE.findall(source))):
        expression += f' | replace("{directive}", "{day.strftime(directive)}")'
    return _DATE_MACRO + "{{ " + expression + " }}{% endmacro %}\n"
