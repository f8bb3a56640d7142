"""Generation with a stock model, from the very prompts and image features that training uses.

This file sorts prompts into batches that fit in memory, and `decoding.py` generates each batch.
"""

import gc
import logging
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from raft_fast.batch.images import ImageFile
from raft_fast.batch.tokenize import Decoding, TokenSequence
from raft_fast.batch.tree import IDLE, load_pixels
from raft_fast.errors import error_line
from raft_fast.families.base import Family, VisionFamily
from raft_fast.model.decoding import SPARE_TOKENS, Batch, Replies, decode, decode_stock, use_grouped_attention
from raft_fast.model.frozen import tolerance_of
from raft_fast.model.lora import JoinedMatrices, fuse_lora
from raft_fast.model.shared_rows.padded import padded_inputs, placing_features, showing_pixels
from raft_fast.model.vision import Features, ImageFeatures
from raft_fast.patches import Patches

logger = logging.getLogger(__name__)


class DeviceLimits(NamedTuple):
    most_rows: int  # a larger batch would be no faster
    step_tokens: int  # a decoding step, however small, takes about as long as so many tokens of a prompt
    image_tokens: int  # the most in one call of the vision encoder


LIMITS = {"cuda": DeviceLimits(1024, 512, 8192), "cpu": DeviceLimits(128, 16, 2048)}
_USABLE = 0.8  # of the free memory; the rest is for workspaces and fragmentation
_BYTES_A_LOGIT = 32  # its copies while a token is drawn
_MOST_PROMPTS_WITH_PIXELS = 32  # where the model encodes the images itself, all in one call


@dataclass(frozen=True)
class Generated:
    text: str
    n_tokens: int  # with the stop token
    is_finished: bool


@dataclass(frozen=True)
class _Spec:
    """How a model generates. These defaults hold for a packed model; any other is probed when it first generates."""

    takes_left_padding: bool = True  # masked tokens before a prompt change nothing
    selects_rows: bool = True  # its cache's rows can be repeated and dropped
    state_bytes: int = 0  # what its cache holds for a row however short, such as a recurrence's state


class _Wanted(NamedTuple):
    """A reply that is still to be generated."""

    number: int  # its place among the prompts that were given
    prompt: TokenSequence
    first: int  # the place of the first prompt that equals this one
    seed: int


def _sorted_by_length(prompts: Sequence[TokenSequence], seeds: Sequence[int]) -> list[_Wanted]:
    """Equal prompts end up next to each other, in the order given."""
    firsts: dict[Hashable, int] = {}
    waiting = []
    for number, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True)):
        first = firsts.setdefault((prompt.tokens.tobytes(), prompt.images), number)
        waiting.append(_Wanted(number, prompt, first, seed))
    return sorted(waiting, key=lambda wanted: (len(wanted.prompt.tokens), wanted.first))


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)  # a GPU's, or a CPU's


def plain_generation_config(model: Any, stop_token: int) -> Any:
    """Greedy, with nothing of the model's own settings but its stop tokens. Qwen2.5-VL's would forbid all variety."""
    stop_tokens = {stop_token}
    own = model.generation_config.eos_token_id
    if own is not None:
        stop_tokens.update(np.ravel(own).tolist())
    return GenerationConfig(eos_token_id=sorted(stop_tokens), pad_token_id=stop_token)


class _Probe(Replies):
    """Replies that go as scripted, and keep their last logits. The first stops at once, unless it is alone."""

    def __init__(self, decoding: Decoding, n_replies: int) -> None:
        super().__init__(decoding, [decoding.stop_token], limit=3, seeds=[0] * n_replies)
        self.logits = torch.zeros(0)

    def choose(self, replies: Sequence[int], logits: Tensor) -> Tensor:
        self.logits = logits[-2:].nan_to_num(0, 0, 0).clamp(min=-1e4)
        tokens = torch.tensor(replies, device=logits.device) + 40
        if len(replies) == 3:
            tokens[0] = self._decoding.stop_token
        return tokens

    def agrees_with(self, other: "_Probe", model: Any) -> bool:
        """Whether the last logits differ by no more than that model's rounding."""
        tolerance = tolerance_of(model, model.dtype).relative
        return bool((self.logits - other.logits).norm() <= tolerance * other.logits.norm())


def _takes_left_padding(model: Any, decoding: Decoding) -> bool:
    """Whether masked tokens before a prompt change nothing. RWKV reads them, and others count them as positions."""
    probes = []
    for n_masked in (0, 5):
        tokens = torch.arange(25 - n_masked, 33, device=model.device)[None]
        probes.append(_Probe(decoding, 1))
        decode_stock(model, {"input_ids": tokens, "attention_mask": (tokens >= 25).long()}, probes[-1], False)
    return probes[1].agrees_with(probes[0], model)


def _probe_row_selection(model: Any, decoding: Decoding) -> int:
    """Compares our loop with transformers' own, on a prompt that is repeated and one that is dropped.

    Returns the bytes in a short row's cache. Raises an error if the loops disagree.
    """
    prompts = torch.arange(20, 36, device=model.device).view(2, 8)
    prompt_rows = [0, 1, 1]
    stock = _Probe(decoding, 3)
    repeated = prompts[prompt_rows]
    decode_stock(model, {"input_ids": repeated, "attention_mask": torch.ones_like(repeated)}, stock, False)
    ours = _Probe(decoding, 3)
    batch = Batch(model, {"input_ids": prompts, "attention_mask": torch.ones_like(prompts)}, ours.limit)
    decode(batch, prompt_rows, ours, most=int)
    if not ours.agrees_with(stock, model):
        raise ValueError("its replies change when its cache is repeated")
    return batch.state_bytes()


def cached_token_bytes(model: Any, family: Family) -> int:
    """Returns the size of one token's keys and values in all layers."""
    heads = family.size("num_attention_heads", 1)
    head_size = family.size("head_dim", family.size("hidden_size", 4096) // heads)
    key_width = family.size("num_key_value_heads", heads) * head_size
    return 2 * model.dtype.itemsize * key_width * family.size("num_hidden_layers", 1)


class _Memory:
    """Estimates what a batch needs, from the model's configuration."""

    def __init__(self, model: Any, family: Family, state_bytes: int) -> None:
        hidden = family.size("hidden_size", 4096)
        heads = family.size("num_attention_heads", 1)
        self._cached_token = cached_token_bytes(model, family)
        self._row = state_bytes + _BYTES_A_LOGIT * family.size("vocab_size", 2**18)
        # One layer's activations. In an adapter's layers they are float32.
        self._prompt_token = 4 * (3 * family.size("intermediate_size", 4 * hidden) + 4 * hidden)
        self._prompt_token_pair = 4  # the mask
        if model.get_decoder().config._attn_implementation == "eager":
            self._prompt_token_pair += 12 * heads  # the scores

    def of_prompt(self, width: int) -> int:
        """Returns the bytes that each distinct prompt takes while the prompts run."""
        return width * (self._cached_token + self._prompt_token + width * self._prompt_token_pair) + self._row

    def of_reply(self, length: int) -> int:
        """Returns the bytes that each row takes once it has that many tokens, with its prompt's."""
        return (length + SPARE_TOKENS) * self._cached_token + self._row


class Generator:
    """Generates replies with one loaded model. It remembers its probe's results, and a batch size that fits."""

    def __init__(
        self,
        model: Any,
        family: Family,
        free_bytes: Callable[[], float],
        images: ImageFeatures | None = None,
        patches: Patches | None = None,
        most: Callable[[int], int] | None = None,
    ) -> None:
        """Without `images`, a vision model is shown the pixels.

        `patches` are the fast path's, which the vision encoder uses and the language model must not.
        If the ranks must call the model equally often, `most` returns the largest of their values.
        """
        self.images = images
        self._model = model
        self._family = family
        self._free_bytes = free_bytes
        self._patches = patches or Patches()
        self._in_lockstep = most is not None
        self._most = most or int
        self._limits = LIMITS[model.device.type]
        self._rows_that_fit: int | None = None  # set once memory has run out
        self._is_packed = not family.why_not_packed
        self._needs_probe = not self._is_packed
        self._spec = _Spec()

    def _on_any_rank(self, condition: bool) -> bool:
        return bool(self._most(int(condition)))

    def _probe(self, decoding: Decoding) -> _Spec:
        state_bytes = 0
        fault = None
        with self._stock_model(decoding):
            reads_padding = not _takes_left_padding(self._model, decoding)
            try:
                state_bytes = _probe_row_selection(self._model, decoding)
            except Exception as error:  # a model can object in any way
                fault = error_line(error)
        spec = _Spec(not self._on_any_rank(reads_padding), not self._on_any_rank(bool(fault)), state_bytes)
        if not spec.takes_left_padding:
            logger.warning("generation: falling back to prompts of one length at a time: padding changes its replies")
        if not spec.selects_rows:
            logger.warning("generation: falling back to running the prompt for each reply: %s", fault)
        return spec

    @contextmanager
    def _stock_model(self, decoding: Decoding) -> Iterator[None]:
        """The model without packing, and without its own settings for sampling. Our LoRA layers stay."""
        with self._patches.lifted(), Patches() as patches:
            # As an argument of `generate`, these settings would be merged with the model's own.
            patches.set(self._model, "generation_config", plain_generation_config(self._model, decoding.stop_token))
            if self._family.stock_attention == "sdpa":
                use_grouped_attention(self._model, patches)
            if self._is_packed:
                matrices = JoinedMatrices()
                matrices.start_accumulating()
                fuse_lora(self._model.get_decoder(), patches, matrices)
            yield

    @torch.no_grad()
    def generate(
        self,
        prompts: Sequence[TokenSequence],
        decoding: Decoding,
        size: int | None = None,
        seeds: Sequence[int] | None = None,
        idle: TokenSequence = IDLE,
    ) -> Iterator[tuple[int, Generated]]:
        """Yields a reply to each prompt, with that prompt's index. Equal prompts get theirs in the order given.

        A batch has at most `size` replies, by default as many as fit in free memory.
        A sampled reply depends on its seed alone, which is by default its index.
        """
        if self._needs_probe:
            self._spec = self._probe(decoding)
            self._needs_probe = False
        waiting = _sorted_by_length(prompts, seeds or range(len(prompts)))
        while self._on_any_rank(bool(waiting)):
            if not waiting:
                self._generate_batch([_Wanted(0, idle, 0, 0)], replace(decoding, max_new_tokens=1))
                continue
            batch = self._next_batch(waiting, decoding, size)
            replies = self._unless_out_of_memory(batch, decoding)
            for wanted, reply in zip(batch, replies, strict=False):
                yield wanted.number, reply
            del waiting[: len(replies)]

    def _limit(self, prompt: TokenSequence, decoding: Decoding) -> int:
        """Returns the most tokens in a reply to that prompt."""
        room = self._family.context_length - len(prompt.tokens)
        return max(1, min(decoding.max_new_tokens, room))

    def _next_batch(self, waiting: Sequence[_Wanted], decoding: Decoding, size: int | None) -> list[_Wanted]:
        """Returns the first replies, as many as can go together."""
        most_rows = size or self._limits.most_rows
        most_rows = min(most_rows, self._rows_that_fit or most_rows)
        shortest = waiting[0].prompt
        limit = self._limit(shortest, decoding)
        batch = []
        for wanted in waiting[:most_rows]:
            if self._limit(wanted.prompt, decoding) != limit:  # the longer prompt leaves less of the context
                break
            length = len(wanted.prompt.tokens)
            # longrope switches the whole batch, so rows that may reach its limit must reach it together.
            may_switch = len(shortest.tokens) <= self._family.longrope_limit < length + limit
            if length != len(shortest.tokens) and (may_switch or not self._spec.takes_left_padding):
                break
            batch.append(wanted)
        if size is None:
            batch = batch[: self._n_that_fit(batch, limit)]
        if not self._spec.selects_rows or len(batch) == len(waiting):
            return batch
        # A prompt whose replies were split would run twice, so they all wait, unless they fill the batch.
        split = waiting[len(batch)].first
        return [wanted for wanted in batch if wanted.first != split] or batch

    def _n_that_fit(self, batch: Sequence[_Wanted], limit: int) -> int:
        """Returns how many of the first replies fit in free memory without too much padding, and at least one."""
        memory = _Memory(self._model, self._family, self._spec.state_bytes)
        free_bytes = _USABLE * self._free_bytes()
        most_padding = limit * self._limits.step_tokens  # which costs as much as the steps of one more batch
        n_prompts = 1
        n_prompt_tokens = len(batch[0].prompt.tokens)
        for index in range(1, len(batch)):
            prompt = batch[index].prompt
            width = len(prompt.tokens)
            if (index + 1) * memory.of_reply(width + limit) > free_bytes:
                return index
            if self._shares_prompt(batch, index):
                continue
            n_prompts += 1
            n_prompt_tokens += width
            if n_prompts * memory.of_prompt(width) > free_bytes or n_prompts * width - n_prompt_tokens > most_padding:
                return index
            if prompt.images and not self.images and n_prompts > _MOST_PROMPTS_WITH_PIXELS:
                return index
        return len(batch)

    def _shares_prompt(self, batch: Sequence[_Wanted], index: int) -> bool:
        """Whether that reply starts from a copy of the cache of the one before it."""
        return self._spec.selects_rows and index > 0 and batch[index].first == batch[index - 1].first

    def _unless_out_of_memory(self, batch: Sequence[_Wanted], decoding: Decoding) -> list[Generated]:
        """Returns the replies; or, if memory runs out, none, and later batches are half as large."""
        try:
            return self._generate_batch(batch, decoding)
        except RuntimeError as error:
            # In lockstep, the other ranks are already waiting for this one's next layer.
            if not is_out_of_memory(error) or len(batch) == 1 or self._in_lockstep:
                raise
        self._rows_that_fit = len(batch) // 2
        logger.warning(
            "generation: out of memory with %d replies at once; going on with %d", len(batch), len(batch) // 2
        )
        gc.collect()
        torch.cuda.empty_cache()
        return []

    def _generate_batch(self, batch: Sequence[_Wanted], decoding: Decoding) -> list[Generated]:
        model = self._model
        images = self.images
        prompts: list[TokenSequence] = []
        prompt_rows = []
        for index, wanted in enumerate(batch):
            if not self._shares_prompt(batch, index):
                prompts.append(wanted.prompt)
            prompt_rows.append(len(prompts) - 1)
        n_shared = self._shared_length(prompts, decoding)
        inputs = self._inputs(prompts, decoding, n_shared)

        with ExitStack() as stack:
            features = self._features(prompts, images) if images else []
            if images and features:
                stack.enter_context(placing_features(model, images.family, prompts, True, torch.cat(features)))
            elif any(prompt.images for prompt in prompts):
                inputs |= stack.enter_context(showing_pixels(model, self._family, prompts, inputs))
            del features
            stack.enter_context(self._stock_model(decoding))
            stop_tokens = model.generation_config.eos_token_id
            seeds = [wanted.seed for wanted in batch]
            replies = Replies(decoding, stop_tokens, self._limit(prompts[-1], decoding), seeds)
            if self._spec.selects_rows:
                decode(Batch(model, inputs, replies.limit), prompt_rows, replies, self._most, n_shared)
            else:
                decode_stock(model, inputs, replies, self._in_lockstep)

        generated = []
        for index, tokens in enumerate(replies.tokens):
            has_stopped = replies.has_stopped(index)
            text = decoding.read(tokens[:-1] if has_stopped else tokens)
            generated.append(Generated(text, len(tokens), has_stopped))
        return generated

    def _shared_length(self, prompts: Sequence[TokenSequence], decoding: Decoding) -> int:
        """Returns how many first tokens to run once for all the prompts. Their padding then follows those tokens."""
        if not self._is_packed or self._in_lockstep or len(prompts) == 1 or any(prompt.images for prompt in prompts):
            return 0
        longest = len(prompts[-1].tokens) + self._limit(prompts[-1], decoding)
        # A window would count the padding, and longrope would take the shared tokens for a short sequence.
        if longest > min(self._family.size("sliding_window", longest), self._family.longrope_limit):
            return 0
        beginnings = [prompt.tokens[:-1].tolist() for prompt in prompts]
        return len(os.path.commonprefix(beginnings))  # noqa: RUF071 (not paths)

    def _inputs(self, prompts: Sequence[TokenSequence], decoding: Decoding, n_shared: int) -> dict[str, Tensor]:
        """Returns the arguments of the model's `generate`, but for the images."""
        inputs = padded_inputs(prompts, to_generate=True, padding=decoding.stop_token)
        if self._is_packed and isinstance(self._family, VisionFamily):
            # The model would work out M-RoPE's positions from the pixels' grids, which it is not given.
            positions = [torch.from_numpy(prompt.positions.T) for prompt in prompts]
            inputs["position_ids"] = pad_sequence(positions, padding_side="left").transpose(0, -1).contiguous()
        if n_shared:
            places = inputs["attention_mask"].cumsum(1)  # 0 for padding
            order = ((places == 0) | (places > n_shared)).argsort(dim=1, stable=True)
            inputs = {name: value.gather(-1, order.expand_as(value)) for name, value in inputs.items()}
        return {name: value.to(self._model.device) for name, value in inputs.items()}

    def _features(self, prompts: Sequence[TokenSequence], images: ImageFeatures) -> list[Tensor]:
        """Returns the features [tokens, width] of each of the prompts' images. A distinct image is encoded once."""
        shown: list[ImageFile] = []
        for prompt in prompts:
            shown += prompt.images
        calls = images.in_calls(images.missing(shown), self._limits.image_tokens)
        calls += [[]] * (self._most(len(calls)) - len(calls))  # blank ones, to keep step with other ranks
        fresh: Features = {}
        for call in calls:
            pixels = load_pixels(images.family, call, even_if_none=True)
            assert pixels
            fresh |= images.by_image(pixels, images.run_encoder(self._model, pixels, self._model.device))
        images.keep(fresh)
        return images.look_up(shown, fresh, self._model.device)
