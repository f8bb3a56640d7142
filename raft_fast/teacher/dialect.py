"""The sampling fields of a request. Servers differ in which they take, and say so only by refusing one."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

# Servers fill in their own or the model's settings, which narrow the samples. These switch them off.
_PLAIN_SAMPLING = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "repeat_penalty": 1.0}
# Other names for `n` in a complaint: Gemini's candidate_count, llama.cpp's n_cmpl, and plain words.
_ABOUT_N = re.compile(r"\b(?:choice|candidates?|candidate_?count|n_cmpl)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Generation:
    """Which of a server's models generates, and how."""

    model: str
    model_flag: str  # the flag that named it, for messages
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # for a server that takes them

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0


def _generation_config(generation: Generation) -> str:
    """Returns `_PLAIN_SAMPLING` as the one field that `transformers serve` takes."""
    if generation.is_greedy:
        return json.dumps({"do_sample": False, "repetition_penalty": 1.0})
    return json.dumps({"do_sample": True, "top_k": 0, "repetition_penalty": 1.0})


def _without(fields: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


class Dialect:
    """Starts with every field that some server needs, and gives up those that this one refuses.

    Its dicts are replaced, never changed, so that a shallow copy is independent.
    """

    def __init__(self, generation: Generation) -> None:
        self.most_choices = 128
        self._generation = generation
        self._length = {"max_tokens": generation.max_tokens}
        self._sampling = {"top_p": generation.top_p, "temperature": generation.temperature}
        self._plain_sampling: dict[str, Any] = _PLAIN_SAMPLING
        self._template_kwargs = generation.template_kwargs

    def fields(self, count: int) -> dict[str, Any]:
        """Returns the fields of a request for `count` completions."""
        fields: dict[str, Any] = self._length | self._sampling | self._plain_sampling
        if self._template_kwargs:
            fields["chat_template_kwargs"] = self._template_kwargs
        n_choices = min(count, self.most_choices)
        if n_choices > 1:
            fields["n"] = n_choices
        return fields

    def ask_for_fewer_than(self, n_choices: int) -> None:
        self.most_choices = min(self.most_choices, n_choices // 2)

    def drop_refused_field(self, sent: dict[str, Any], complaint: str) -> bool:
        """Stops sending a field that the complaint is about. Returns whether there was one."""
        named = {name for name in sent if re.search(rf"(?<![\w\\]){name}\b", complaint)}
        neutral = [name for name, value in self._sampling.items() if name in named and value == 1]
        if "max_tokens" in named and "max_completion_tokens" in complaint and "support" in complaint:
            self._length = {"max_completion_tokens": sent["max_tokens"]}
        elif named & self._plain_sampling.keys():
            self._plain_sampling = _without(self._plain_sampling, named)
            if "top_k" in named and "generation_config" not in sent:
                self._plain_sampling["generation_config"] = _generation_config(self._generation)
        elif "chat_template_kwargs" in named:
            self._template_kwargs = {}
        elif neutral:  # at 1 it changes nothing, so the samples stay the ones that were asked for
            self._sampling = _without(self._sampling, {neutral[0]})
        elif "n" in sent and ("n" in named or _ABOUT_N.search(complaint)):
            self.ask_for_fewer_than(sent["n"])
        else:
            return False
        return True
