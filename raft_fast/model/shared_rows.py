"""Shares prefixes in a model that we know nothing about, through its own forward pass on a padded batch.

In a causal model, rows with equal prefixes have equal activations in every layer. So each module that works row by row
(an MLP or MoE block, a projection, a norm) picks the prefix tree's rows, runs on those, and copies its result back out.
Whatever mixes tokens, be it attention, a convolution or a recurrence, sees the padded batch that it expects.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.pytorch_utils import Conv1D

from raft_fast.batch.padded import TreeRows, padded_inputs, tree_rows
from raft_fast.batch.tree import IDLE, PackedBatch, pack
from raft_fast.families.base import Family, ModelInputs
from raft_fast.model.attention import gather_rows
from raft_fast.model.fast_path import Kernels, layers_of
from raft_fast.model.layers import fuse_lora
from raft_fast.model.scoring import FusedHead, ScoringModel, is_plain_head, logprobs_of
from raft_fast.model.vision import placing_features, showing_pixels
from raft_fast.patches import Patches

_BLOCK_NAMES = {"mlp", "ffn", "feed_forward", "block_sparse_moe", "moe", "shared_mlp", "experts", "router"}
# What the head is made to return. From what the model makes of these, its logit scale and soft cap follow.
_PROBE_LOGITS = 2.0**-10, 4.0, 2.0**24


class RowSharing:
    """Makes a decoder's row-wise modules run on the tree's rows alone."""

    def __init__(self, decoder: nn.Module, head: nn.Module | None, patches: Patches) -> None:
        # It stays after the forward pass, for the layers that are recomputed in the backward pass.
        self.rows: TreeRows | None = None
        named = {module: name.rpartition(".")[2] for name, module in decoder.named_modules() if module is not head}
        self.blocks = {module for module, name in named.items() if name in _BLOCK_NAMES}
        self.left_alone: set[nn.Module] = set()
        self._is_inside = False
        self._known: list[tuple[Tensor, int, Tensor]] = []  # a padded tensor, its version, and its tree's rows
        for module in named:
            is_norm = type(module).__name__.endswith(("RMSNorm", "LayerNorm"))
            if module in self.blocks or is_norm or isinstance(module, nn.Linear | Conv1D | BaseTunerLayer):
                patches.set(module, "forward", partial(self._on_tree, module, module.forward))
        for module in [*layers_of(decoder), decoder]:
            patches.set(module, "forward", partial(self._afresh, module.forward))

    def _afresh(self, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Nothing may bypass a layer's input and output, by which checkpointing and ZeRO-3 follow it."""
        self._known = []
        try:
            return forward(*arguments, **keywords)
        finally:
            self._known = []

    def _remember(self, padded: Tensor, rows: Tensor) -> None:
        # An inference tensor has no version, and rows that were picked under no_grad would cut the gradient off.
        if not padded.is_inference() and rows.requires_grad == padded.requires_grad:
            self._known = [*self._known[-4:], (padded, padded._version, rows)]

    def _pick(self, tree: TreeRows, is_flat: bool, padded: Tensor) -> Tensor:
        """q, k and v read one input, which is a norm's output, so most picks are known already."""
        rows = next((rows for each, version, rows in self._known if each is padded and version == each._version), None)
        if rows is None:
            rows = (padded if is_flat else padded.flatten(0, 1)).index_select(0, tree.picked)
            self._remember(padded, rows)
        return rows if is_flat else rows[None]

    def _expand(self, tree: TreeRows, rows: Tensor) -> Tensor:
        is_flat = rows.shape[:2] != (1, len(tree.picked))
        if is_flat and rows.shape[:1] != tree.picked.shape:
            return rows  # such as a router's loss
        rows = rows if is_flat else rows[0]
        padded = gather_rows(rows, tree.copies if is_flat else tree.copies.view(tree.shape))
        self._remember(padded, rows)
        return padded

    def _on_tree(self, module: nn.Module, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if (tree := self.rows) is None or self._is_inside or module in self.left_alone:
            return forward(*arguments, **keywords)
        tensors = [value for value in tree_leaves((arguments, keywords)) if isinstance(value, Tensor)]
        is_flat = bool(tensors) and tensors[0].ndim == 2
        leading = (len(tree.copies),) if is_flat else tree.shape
        if not tensors or tensors[0].ndim < 2 or any(each.shape[: len(leading)] != leading for each in tensors):
            self.left_alone.add(module)  # for good: it reads something else, whose shape could match by chance
            return forward(*arguments, **keywords)
        arguments, keywords = tree_map_only(Tensor, partial(self._pick, tree, is_flat), (arguments, keywords))
        self._is_inside = True
        try:
            output = forward(*arguments, **keywords)
        finally:
            self._is_inside = False
        return tree_map_only(Tensor, partial(self._expand, tree), output)


class SharedRowsModel(ScoringModel):
    """It starts plain, with the model's own head on the scored rows. `SharedCheck` switches on what is right."""

    def __init__(self, adapted: Any, family: Family, kernels: Kernels, image_cache_bytes: int = 0) -> None:
        super().__init__(adapted, family, kernels, image_cache_bytes)
        decoder, head = self.stock.get_decoder(), self.stock.get_output_embeddings()
        self.head = FusedHead(head) if is_plain_head(head) else None
        self.shares_rows = self.fuses_head = False
        self.idle = replace(IDLE, prompt_length=5, inputs=ModelInputs({}, {}, {}))  # run to keep step with other ranks
        self._head_options: dict[str, Any] | None = None
        self._on_head: Callable[..., Tensor] | None = None
        for layer in layers_of(decoder):  # ZeRO-3 gathers a layer whole, and only there may we read a weight directly
            fuse_lora(layer, self.patches)
        self.sharing = RowSharing(decoder, head, self.patches)
        if head is not None:
            self.patches.set(head, "forward", partial(self._head_forward, head.forward))

    def _head_forward(self, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        return self._on_head(forward, hidden) if self._on_head else forward(hidden)

    def forward(self, batch: PackedBatch) -> Tensor:
        if not batch.segments:
            return self.forward(replace(pack([self.idle], "none"), pixels=batch.pixels).to(batch.tokens.device))[:0]
        tree, device = tree_rows(batch), batch.tokens.device
        predictors = tree.picked[batch.predictor_rows]
        inputs = padded_inputs(batch.segments, to_generate=False, padding=0)
        if self.shares_rows:  # no token looks at padding on its right, and without a mask SDPA takes its fastest path
            del inputs["attention_mask"]
        inputs = {name: value.to(device, non_blocking=True) for name, value in inputs.items()}
        scored: list[Tensor] = []

        def on_head(forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
            scored.append(gather_rows(hidden.flatten(0, 1), predictors))
            return torch.tensor([[_PROBE_LOGITS]]).to(device) if self.fuses_head else forward(scored[0][None])

        with ExitStack() as stack:
            if self.images and (batch.images or batch.pixels):
                features = self.images.rows(self.stock, batch.images, batch.pixels, device)
                shown = gather_rows(features, _feature_rows(batch))
                stack.enter_context(placing_features(self.stock, self.images.family, batch.segments, False, shown))
            elif batch.images:
                inputs |= stack.enter_context(showing_pixels(self.stock, self.family, batch.segments, inputs))
            self.sharing.rows, self._on_head = tree if self.shares_rows else None, on_head
            stack.callback(setattr, self, "_on_head", None)
            logits = self.stock(**inputs, use_cache=False).logits
        if self.head and self.fuses_head:
            self._head_options = self._head_options or _scale_and_cap(logits)
            return self.head(scored[0], batch.targets, backend=self.kernels.loss, **self._head_options)
        return logprobs_of(logits[0] if scored else logits.flatten(0, 1)[predictors], batch.targets)


def _feature_rows(batch: PackedBatch) -> Tensor:
    """Returns, for each placeholder of the padded batch, its row in the features of `batch.images`."""
    pairs = [pair for each in batch.segments for pair in zip(each.images, map(len, each.image_slots), strict=True)]
    lengths = list(map(dict(pairs).__getitem__, batch.images))
    rows = dict(zip(batch.images, torch.arange(sum(lengths)).split(lengths), strict=True)) if lengths else {}
    return torch.cat([torch.arange(0), *(rows[image] for image, _ in pairs)]).to(batch.tokens.device)


def _scale_and_cap(logits: Tensor) -> dict[str, Any]:
    """Returns the fused loss's options, from what the model made of `_PROBE_LOGITS`."""
    small, middle, large = logits.flatten().tolist()
    scale = small / _PROBE_LOGITS[0]
    cap = large if abs(large) < 0.5 * abs(scale) * _PROBE_LOGITS[2] else None
    expected = torch.tensor(scale * _PROBE_LOGITS[1])
    if not torch.isclose(cap * (expected / cap).tanh() if cap else expected, torch.tensor(middle), rtol=1e-4):
        raise ValueError("it does more to its logits than scale and cap them")
    return {"logit_scale": scale, "softcap": cap}
