"""The loop that generates one batch of replies, a token at a time.

transformers prepares the inputs and owns the cache. Our loop differs from its own in that a prompt runs once, however
many replies it gets, and a finished reply leaves the batch. Both are done by selecting rows of the cache.
"""

import random
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface, Cache, TopPLogitsWarper
from transformers.cache_utils import DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from raft_fast.batch.tokenize import Decoding
from raft_fast.errors import UserError
from raft_fast.patches import Patches

NOT_FINITE = "the model's logits are not finite; try --precision bfloat16 or float32"
SPARE_TOKENS = 64  # by which a layer of the cache grows when it is full
_DROP_SHARE = 1 / 8  # finished rows leave once they are this share of the batch, since that copies the cache


class Replies:
    """Chooses each next token of a batch's replies, and holds those chosen so far.

    A reply draws from its own seed, so it does not depend on the batch that it is in.
    """

    def __init__(self, decoding: Decoding, stop_tokens: Collection[int], limit: int, seeds: Sequence[int]) -> None:
        """There is one reply for each seed. It ends with a stop token, or after `limit` tokens."""
        self.tokens: list[list[int]] = [[] for _ in seeds]
        self.limit = limit
        self._decoding = decoding
        self._stop_tokens = set(stop_tokens)
        self._randoms = [random.Random(seed) for seed in seeds]

    def has_stopped(self, reply: int) -> bool:
        return bool(self.tokens[reply]) and self.tokens[reply][-1] in self._stop_tokens

    def is_done(self, reply: int) -> bool:
        return self.has_stopped(reply) or len(self.tokens[reply]) == self.limit

    def extend(self, replies: Sequence[int], logits: Tensor) -> Tensor:
        """Returns the next tokens [B] for `logits` [B, V], and adds them to those `replies` that are not done."""
        tokens = self.choose(replies, logits.float())
        for reply, token in zip(replies, tokens.tolist(), strict=True):
            if token < 0:
                raise UserError(NOT_FINITE)
            if not self.is_done(reply):
                self.tokens[reply].append(token)
        return tokens

    def choose(self, replies: Sequence[int], logits: Tensor) -> Tensor:
        """Returns a token for each row, or -1 where nothing can be drawn."""
        if not self._decoding.temperature:
            best = logits.max(-1)
            return best.indices.masked_fill(~best.values.isfinite(), -1)
        logits = logits / self._decoding.temperature
        if self._decoding.top_p < 1:
            logits = TopPLogitsWarper(self._decoding.top_p)(None, logits)
        # In float32, rounding in the sum would give a chance to tokens that have none.
        cumulative = logits.softmax(-1).cumsum(-1, dtype=torch.float64)
        totals = cumulative[:, -1:]
        draws = totals.new_tensor([[self._randoms[reply].random()] for reply in replies])
        tokens = torch.searchsorted(cumulative, draws * totals, right=True)
        return tokens.masked_fill(totals.isnan(), -1)[:, 0]


class _GrowingLayer(DynamicLayer):
    """A layer of the cache that keeps spare room. transformers' own copies all its keys and values for each token."""

    def __init__(self, layer: DynamicLayer) -> None:
        self.__dict__.update(vars(layer))
        self._key_room: Tensor = layer.keys  # [B, heads, length and spare tokens, D]
        self._value_room: Tensor = layer.values

    def update(self, keys: Tensor, values: Tensor, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + keys.shape[-2]
        if end > self._key_room.shape[-2]:
            padding = 0, 0, 0, end - self._key_room.shape[-2] + SPARE_TOKENS
            self._key_room = torch.nn.functional.pad(self._key_room, padding)
            self._value_room = torch.nn.functional.pad(self._value_room, padding)
        self._key_room[..., start:end, :] = keys
        self._value_room[..., start:end, :] = values
        self._show(end)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        rows = rows.to(self._key_room.device)
        self._key_room = self._key_room.index_select(0, rows)
        self._value_room = self._value_room.index_select(0, rows)
        self._show(self.get_seq_length())

    def _show(self, length: int) -> None:
        self.keys = self._key_room[..., :length, :]
        self.values = self._value_room[..., :length, :]


def _grouped_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """SDPA, in which a new token's heads that share keys run as one head's queries, so no key is read twice."""
    n_rows, n_heads, n_queries, head_dim = query.shape
    if n_queries > 1:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    grouped = query.reshape(n_rows, key.shape[1], -1, head_dim)
    output = torch.nn.functional.scaled_dot_product_attention(
        grouped, key, value, attention_mask, scale=options.get("scaling")
    )
    return output.reshape(n_rows, 1, n_heads, -1), None


def use_grouped_attention(model: Any, patches: Patches) -> None:
    """For a model whose attention goes through `AttentionInterface`, and is SDPA."""
    name = "raft_fast_grouped_sdpa"
    AttentionInterface.register(name, _grouped_attention)
    AttentionMaskInterface.register(name, sdpa_mask)
    patches.set(model.get_decoder().config, "_attn_implementation", name)


class Batch:
    """The rows that a model is generating: their tokens, and transformers' arguments with the cache."""

    def __init__(self, model: Any, inputs: dict[str, Tensor], limit: int) -> None:
        """`inputs` are the arguments of `model.generate` for the prompts."""

        def prepared(
            model: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **rest: Any,
        ) -> tuple[Tensor, dict[str, Any]]:
            return input_ids, rest

        self._model = model
        # transformers hands a custom loop all that it has prepared. This one only returns it.
        self._tokens, self._arguments = model.generate(
            **inputs, max_new_tokens=limit, use_cache=True, custom_generate=prepared
        )
        self._by_token = [name for name, value in inputs.items() if value.shape[:2] == self._tokens.shape]

    def _forward(self, **options: Any) -> Tensor:
        inputs = self._model.prepare_inputs_for_generation(self._tokens, **options, **self._arguments)
        outputs = self._model(**inputs, return_dict=True)
        self._arguments = self._model._update_model_kwargs_for_generation(
            outputs, self._arguments, is_encoder_decoder=False
        )
        return outputs.logits[:, -1].to(self._tokens.device)

    def run_prompts(self, n_shared: int = 0) -> Tensor:
        """Returns the logits [B, V] of each prompt's first new token. The first `n_shared` tokens run only once."""
        if n_shared:
            n_rows, width = self._tokens.shape
            cache = {name: value for name, value in self._arguments.items() if value is self.cache}
            self._model.get_decoder()(self._tokens[:1, :n_shared], **cache, use_cache=True)
            self.cache.reorder_cache(self._tokens.new_zeros(n_rows))
            logits = self._forward(next_sequence_length=width - n_shared)
        else:
            logits = self._forward(is_first_iteration=True)
        layers = self.cache.layers
        for index, layer in enumerate(layers):
            if type(layer) is DynamicLayer and layer.get_seq_length():
                layers[index] = _GrowingLayer(layer)
        return logits

    def run_last_tokens(self) -> Tensor:
        """Returns the logits [B, V] of the token after the one that was appended last."""
        return self._forward(next_sequence_length=1)

    def append(self, tokens: Tensor) -> None:
        self._tokens = torch.cat([self._tokens, tokens[:, None]], dim=1)

    @property
    def cache(self) -> Cache:
        for value in self._arguments.values():  # its name varies with the model and with transformers' version
            if isinstance(value, Cache):
                return value
        raise TypeError("it has a cache of its own kind")

    def state_bytes(self) -> int:
        """Returns what a row holds in those layers of the cache that are not plain keys and values."""
        layers = [vars(layer) for layer in self.cache.layers if not isinstance(layer, _GrowingLayer)]
        return sum(value.nbytes for value in tree_leaves(layers) if torch.is_tensor(value)) // len(self._tokens)

    def select(self, rows: Sequence[int]) -> None:
        """Keeps those rows, each as often as it is named."""
        if list(rows) == list(range(len(self._tokens))):
            return
        indices = torch.tensor(rows, device=self._tokens.device)
        self._tokens = self._tokens[indices]
        self.cache.reorder_cache(indices)
        for name, value in self._arguments.items():
            if value is None:
                continue
            if name == "position_ids":
                self._arguments[name] = value.index_select(-2, indices)  # M-RoPE's axes come first
            elif name in self._by_token:
                self._arguments[name] = value[indices]

    def rewind(self) -> None:
        """Moves the next token to position 0. For rows whose results are not used, and might outgrow the context."""
        if self._arguments.get("position_ids") is not None:
            self._arguments["position_ids"].zero_()


def decode(
    batch: Batch, prompt_rows: Sequence[int], replies: Replies, most: Callable[[int], int], n_shared: int = 0
) -> None:
    """Generates the `replies`. `prompt_rows` holds, for each, the row of its prompt in the batch.

    `most` returns the largest of the ranks' values, if they must all run the model equally often.
    """
    logits = batch.run_prompts(n_shared)[list(prompt_rows)]
    rows = list(prompt_rows)  # for each reply in `running`, its row in the batch
    running = list(range(len(prompt_rows)))
    while True:
        tokens = replies.extend(running, logits)
        unfinished = [place for place, reply in enumerate(running) if not replies.is_done(reply)]
        if not most(len(unfinished)):
            return
        if not unfinished:  # one row goes on, only to keep step with the other ranks
            unfinished = [0]
            batch.rewind()
        if len(unfinished) <= (1 - _DROP_SHARE) * len(running):
            running = [running[place] for place in unfinished]
            rows = [rows[place] for place in unfinished]
            tokens = tokens[unfinished]
        batch.select(rows)
        batch.append(tokens)
        logits = batch.run_last_tokens()
        rows = list(range(len(running)))


def decode_stock(model: Any, inputs: dict[str, Tensor], replies: Replies, in_lockstep: bool) -> None:
    """Generates the `replies` in transformers' own loop. `inputs` have a row for each, and all run to the end."""

    def force_choice(input_ids: Tensor, logits: Tensor) -> Tensor:
        tokens = replies.extend(range(len(logits)), logits)
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

    model.generate(
        **inputs, logits_processor=[force_choice], max_new_tokens=replies.limit, use_cache=True, synced_gpus=in_lockstep
    )
