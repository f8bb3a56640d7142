"""Turns an example into the token sequences that the model scores: x -> y for an answer, and x~ -> z for a trace."""

import copy
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from raft_fast.batch.chat import ChatFormat
from raft_fast.batch.example import Example
from raft_fast.batch.images import ImageFile
from raft_fast.batch.sampling import Draw
from raft_fast.batch.task import Task
from raft_fast.batch.trie import Node, Tokens
from raft_fast.errors import UserError
from raft_fast.families.base import Family, ModelInputs

_SPARE_TOKENS = 64  # for those that a tokenizer adds without a byte of text, such as SentencePiece's leading spaces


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
    longrope_limit: int = sys.maxsize  # the family's

    @property
    def reply(self) -> np.ndarray:
        return self.tokens[self.prompt_length :]

    def followed_by(self, reply: Sequence[int]) -> "TokenSequence":
        """Returns this prompt with those tokens of text as its reply."""
        positions = self.positions[..., -1:] + np.arange(1, len(reply) + 1)
        return replace(self, tokens=np.append(self.tokens, reply), positions=np.append(self.positions, positions, -1))


LEFT_OUT = TokenSequence(np.zeros(0, np.int64), np.zeros(0, np.int64), prompt_length=0, is_trace=True)


@dataclass(frozen=True)
class Decoding:
    """How replies are generated, and turned back into text."""

    max_new_tokens: int
    stop_token: int  # the end of a turn; the model's own stop tokens count too
    read: Callable[[list[int]], str]  # turns a reply's tokens, without the stop token, into its text
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0


class SequenceEncoder:
    """Tokenises the examples of one task for one model."""

    def __init__(self, family: Family, task: Task) -> None:
        needs_template = not family.why_not_packed
        self.family = family
        self.chat = ChatFormat(
            family.tokenizer, family.processor, needs_template, task.template, family.has_adapted_tokens
        )
        self.task = task.model_copy(update={"template": self.chat.options})  # with its date and its switch fixed
        self.stop_token = self.chat.stop_token

    def save(self, folder: Path) -> None:
        """Saves the tokenizer or processor with the image size and the chat template of training."""
        processor = copy.copy(self.family.processor or self.family.tokenizer)
        processor.chat_template = self.chat.template
        processor.save_pretrained(folder)

    def decoding(
        self, max_new_tokens: int, temperature: float = 0.0, top_p: float = 1.0, is_trace: bool = False
    ) -> Decoding:
        """Returns how to generate replies to the prompts that `prompt` makes with the same `is_trace`."""
        read = functools.partial(self.chat.read, is_trace=is_trace)
        return Decoding(max_new_tokens, self.stop_token, read, temperature, top_p)

    def length_of(self, text: str) -> int:
        """Returns the number of tokens in a text."""
        return len(self.chat.tokenize(text))

    def prompt(self, example: Example, is_trace: bool = False) -> TokenSequence:
        """Returns x or x~, to generate from."""
        return self._encode(example, [None], is_trace)[0]

    def answers(self, example: Example, answers: Iterable[str]) -> list[TokenSequence]:
        """Returns x -> y, for each answer."""
        return self._encode(example, answers, is_trace=False)

    def trie(self, example: Example, answers: Iterable[str]) -> Node:
        """Returns the root of the trie of those replies to x. It serves every row that has them."""
        by_tokens: dict[Tokens, str] = {}
        prompt = self._prompt_text(example, is_trace=False)
        for answer in answers:
            by_tokens.setdefault(tuple(self.chat.reply_tokens(prompt, answer)), answer)
        return Node((), by_tokens)

    def traces(self, example: Example, traces: Iterable[str]) -> list[TokenSequence]:
        """Returns x~ -> z, for each trace."""
        return self._encode(example, traces, is_trace=True)

    def answer_and_traces(self, example: Example, answer: str | None, *traces: str | None) -> list[TokenSequence]:
        """Returns x -> y, then x~ -> z for each trace. One that is None is left out, but keeps its place."""
        sequences = [LEFT_OUT] if answer is None else self.answers(example, [answer])
        present = [trace for trace in traces if trace is not None]
        encoded = self.traces(example, present) if present else []
        for trace in traces:
            if trace is None:
                sequences.append(LEFT_OUT)
            else:
                sequences.append(encoded.pop(0))
        return sequences

    def drawn(self, draw: Draw) -> list[TokenSequence]:
        """Returns y, z+ and z-. Without a pair, both traces are left out."""
        example = draw.example
        if not example.has_pair:
            return self.answer_and_traces(example, example.answer, None, None)
        return self.answer_and_traces(example, example.answer, draw.positive, draw.negatives[0])

    def _prompt_text(self, example: Example, is_trace: bool) -> str:
        prompt = self.chat.prompt(example.turns(self.task.user_text(example, is_trace)), is_trace)
        return self.family.expand_images(prompt, example.images)

    def _encode(self, example: Example, replies: Iterable[str | None], is_trace: bool) -> list[TokenSequence]:
        """Returns a sequence for each reply. For None, it is the prompt alone."""
        prompt = self._prompt_text(example, is_trace)
        prompt_tokens, inputs = self.family.tokenize_prompt(prompt, example.images, self.chat.tokenize)
        slots = self.family.image_slots(np.array(prompt_tokens), example.images)
        sequences = []
        for reply in replies:
            reply_tokens = [] if reply is None else self.chat.reply_tokens(prompt, reply, is_trace)
            tokens = np.array(prompt_tokens + reply_tokens, np.int64)
            positions = self.family.positions(len(tokens), example.images, slots)
            of_prompt = len(prompt_tokens), is_trace, example.images, slots, inputs
            sequences.append(TokenSequence(tokens, positions, *of_prompt, self.family.longrope_limit))
        return sequences

    def check_fit(self, example: Example) -> None:
        """Refuses a row that this model cannot take. Nothing is ever cut to fit."""
        longest_class = max(example.classes, key=len, default="")
        self._check_length(example, [example.answer, *example.choices, longest_class], is_trace=False)
        if example.positives or example.negatives:
            self._check_length(example, [*example.positives, *example.negatives], is_trace=True)

    def _check_embeddings(self, example: Example, replies: Sequence[str], is_trace: bool) -> None:
        if not self.family.tokens_without_embedding:
            return
        for sequence in self._encode(example, replies, is_trace):
            of_text = np.delete(sequence.tokens, [slot for slots in sequence.image_slots for slot in slots])
            for token in self.family.tokens_without_embedding.intersection(of_text.tolist()):
                spelling = self.family.tokenizer.decode(token)
                raise UserError(f"the token {spelling!r} is in the tokenizer, but the model has no embedding for it")

    def _check_length(self, example: Example, replies: Sequence[str], is_trace: bool) -> None:
        self._check_embeddings(example, replies, is_trace)
        limit = self.family.context_length
        prompt = self._prompt_text(example, is_trace)
        overhead = self.chat.frame_bytes + _SPARE_TOKENS

        # A token takes at least a byte, so most texts are known to fit without being tokenised.
        def most_tokens(reply: str) -> int:
            return len(reply.encode()) + overhead

        longest_first = sorted(replies, key=most_tokens, reverse=True)
        if self.family.spells_out_images and len(prompt.encode()) + most_tokens(longest_first[0]) <= limit:
            return
        prompt_length = self.prompt(example, is_trace).prompt_length
        for reply in longest_first:
            if prompt_length + most_tokens(reply) <= limit:
                return
            reply_length = len(self.chat.reply_tokens(prompt, reply, is_trace))
            if prompt_length + reply_length > limit:
                what = "a trace" if is_trace else "the answer"
                raise UserError(
                    f"the prompt ({prompt_length} tokens) and {what} ({reply_length}) "
                    f"do not fit the model's context of {limit}"
                )
