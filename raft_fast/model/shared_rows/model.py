"""Runs a model's row-wise modules on the prefix tree's rows alone, and scores a `PackedBatch` that way."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.pytorch_utils import Conv1D

from raft_fast.batch.tree import IDLE, PackedBatch, pack
from raft_fast.families.base import Family, ModelInputs, VisionFamily
from raft_fast.model.attention import gather_rows
from raft_fast.model.fast_path import Kernels, layers_of
from raft_fast.model.lora import fuse_lora
from raft_fast.model.scoring import FusedHead, ModelSpec, ScoringModel, is_plain_head, logprobs_of
from raft_fast.model.shared_rows.padded import padded_inputs, placing_features, showing_pixels
from raft_fast.patches import Patches

# With the fused loss, the stock head returns these. The model's output then reveals its logit scale and soft cap.
PROBE_LOGITS = 2.0**-10, 4.0, 2.0**24
PLAIN = ModelSpec(idle=replace(IDLE, prompt_length=5, inputs=ModelInputs({}, {}, {})))

_BLOCK_NAMES = {"mlp", "ffn", "feed_forward", "block_sparse_moe", "moe", "shared_mlp", "experts", "router"}
_MOST_KNOWN = 5


class TreeRows(NamedTuple):
    """Maps between the tree's R rows and the B x T rows of the padded batch."""

    shape: tuple[int, int]  # B, T
    picked: Tensor  # [R] for each row of the tree, one padded row that holds it
    copies: Tensor  # [B * T] for each padded row, its row of the tree; padding takes the first


def tree_rows(batch: PackedBatch) -> TreeRows:
    """Each segment's path is one row of the padded batch, with the padding on the right."""
    device = batch.tokens.device
    width = max(batch.key_lengths)
    ends = np.array(batch.key_lengths)[:, None]
    starts = ends - np.array(batch.query_lengths)[:, None]  # of the tokens that no earlier segment has
    columns = np.arange(width)
    is_token = columns < ends
    is_own = is_token & (columns >= starts)
    filled = torch.from_numpy(np.flatnonzero(is_token)).to(device, non_blocking=True)
    picked = torch.from_numpy(np.flatnonzero(is_own)).to(device, non_blocking=True)
    copies = batch.key_rows.new_zeros(is_token.size).index_copy(0, filled, batch.key_rows)
    return TreeRows((len(ends), width), picked, copies)


class _Known(NamedTuple):
    """A cache entry: a padded tensor, and the tree's rows of it."""

    padded: Tensor
    version: int  # changes if the tensor is changed in place
    rows: Tensor


def _is_row_wise(module: nn.Module) -> bool:
    is_norm = type(module).__name__.endswith(("RMSNorm", "LayerNorm"))
    return is_norm or isinstance(module, nn.Linear | Conv1D | BaseTunerLayer)


class RowSharing:
    """Makes a decoder's row-wise modules run on the rows of `tree` alone. While that is None, nothing is shared."""

    def __init__(self, decoder: nn.Module, head: nn.Module | None, patches: Patches) -> None:
        self.tree: TreeRows | None = None
        self._shares_blocks = False
        self._blocks: set[nn.Module] = set()
        self._reading_other_shapes: set[nn.Module] = set()
        self._is_inside = False  # a module that already runs on the tree's rows
        self._known: list[_Known] = []
        for name, module in decoder.named_modules():
            if module is head:
                continue
            if name.rpartition(".")[2] in _BLOCK_NAMES:
                self._blocks.add(module)
            if module in self._blocks or _is_row_wise(module):
                patches.set(module, "forward", partial(self._on_tree, module, module.forward))
        for module in [*layers_of(decoder), decoder]:
            patches.set(module, "forward", partial(self._with_empty_cache, module.forward))

    def use(self, tree: TreeRows | None, shares_blocks: bool) -> None:
        """Sets the next batch's tree. It stays after the forward pass, since gradient checkpointing runs that again."""
        self.tree = tree
        self._shares_blocks = shares_blocks

    def _with_empty_cache(self, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Clears the known rows around a layer, since checkpointing and ZeRO-3 track only its input and output."""
        self._known = []
        try:
            return forward(*arguments, **keywords)
        finally:
            self._known = []

    def _remember(self, padded: Tensor, rows: Tensor) -> None:
        # An inference tensor has no version, and rows that were picked under no_grad would cut the gradient off.
        if padded.is_inference() or rows.requires_grad != padded.requires_grad:
            return
        self._known.append(_Known(padded, padded._version, rows))
        del self._known[:-_MOST_KNOWN]

    def _rows_of(self, tree: TreeRows, is_flat: bool, padded: Tensor) -> Tensor:
        # q, k and v read one input, which is a norm's output, so most rows are known already.
        for known in self._known:
            if known.padded is padded and known.version == padded._version:
                return known.rows
        flat = padded if is_flat else padded.flatten(0, 1)
        rows = flat.index_select(0, tree.picked)
        self._remember(padded, rows)
        return rows

    def _pick(self, tree: TreeRows, is_flat: bool, padded: Tensor) -> Tensor:
        """Turns [B * T, ...] into [R, ...], or [B, T, ...] into [1, R, ...]."""
        rows = self._rows_of(tree, is_flat, padded)
        return rows if is_flat else rows[None]

    def _expand(self, tree: TreeRows, output: Tensor) -> Tensor:
        """The inverse of `_pick`."""
        if output.shape[:2] == (1, len(tree.picked)):
            rows = output[0]
            padded = gather_rows(rows, tree.copies.view(tree.shape))
        elif output.shape[:1] == tree.picked.shape:
            rows = output
            padded = gather_rows(rows, tree.copies)
        else:
            return output  # such as a router's loss
        self._remember(padded, rows)
        return padded

    def _may_share(self, module: nn.Module) -> bool:
        if self._is_inside or module in self._reading_other_shapes:
            return False
        return self._shares_blocks or module not in self._blocks

    def _on_tree(self, module: nn.Module, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        tree = self.tree
        if tree is None or not self._may_share(module):
            return forward(*arguments, **keywords)
        tensors = [value for value in tree_leaves((arguments, keywords)) if isinstance(value, Tensor)]
        if not _are_padded_rows(tensors, tree):
            self._reading_other_shapes.add(module)  # for good: in another batch, its shapes could match by chance
            return forward(*arguments, **keywords)
        is_flat = tensors[0].ndim == 2
        arguments, keywords = tree_map_only(Tensor, partial(self._pick, tree, is_flat), (arguments, keywords))
        self._is_inside = True
        try:
            output = forward(*arguments, **keywords)
        finally:
            self._is_inside = False
        return tree_map_only(Tensor, partial(self._expand, tree), output)


def _are_padded_rows(tensors: list[Tensor], tree: TreeRows) -> bool:
    """Whether a module's inputs are all [B * T, ...], or all [B, T, ...]."""
    if not tensors or tensors[0].ndim < 2:
        return False
    leading = (len(tree.copies),) if tensors[0].ndim == 2 else tree.shape
    return all(tensor.shape[: len(leading)] == leading for tensor in tensors)


class SharedRowsModel(ScoringModel):
    """It starts with the spec `PLAIN`: the padded batch, and the model's own head on the scored rows."""

    def __init__(self, adapted: Any, family: Family, kernels: Kernels, image_cache_bytes: int = 0) -> None:
        super().__init__(adapted, family, kernels, image_cache_bytes)
        self.spec = PLAIN
        decoder = self.stock.get_decoder()
        head = self.stock.get_output_embeddings()
        self.head = FusedHead(head) if is_plain_head(head) else None
        for layer in layers_of(decoder):  # ZeRO-3 gathers a layer whole, and only there may we read a weight directly
            fuse_lora(layer, self.patches, self.lora_matrices)
        self.row_sharing = RowSharing(decoder, head, self.patches)

    def follow(self, spec: ModelSpec) -> None:
        super().follow(spec)
        self.kernels = Kernels(loss=spec.head.backend) if spec.head else Kernels()

    def forward(self, batch: PackedBatch) -> Tensor:
        device = batch.tokens.device
        if not batch.segments:
            idle = replace(pack([self.spec.idle], "none"), pixels=batch.pixels)
            return self.forward(idle.to(device))[:0]

        tree = tree_rows(batch)
        self.row_sharing.use(tree if self.spec.shares_rows else None, self.spec.shares_blocks)
        inputs = padded_inputs(batch.segments, to_generate=False, padding=0)
        if self.spec.shares_rows:
            del inputs["attention_mask"]  # no token looks at padding on its right, and SDPA is fastest without a mask
        inputs = {name: value.to(device, non_blocking=True) for name, value in inputs.items()}

        with ExitStack() as stack:
            stack.enter_context(self.longrope_by_sequence(batch))
            if self.images and (batch.images or batch.pixels):
                features = self.images.rows(self.stock, batch.images, batch.pixels, device)
                features = gather_rows(features, _feature_rows(batch, self.images.family))
                stack.enter_context(placing_features(self.stock, self.images.family, batch.segments, False, features))
            elif batch.images:
                inputs |= stack.enter_context(showing_pixels(self.stock, self.family, batch.segments, inputs))
            return self._logprobs(inputs, tree.picked[batch.predictor_rows], batch.targets)

    def _logprobs(self, inputs: dict[str, Tensor], predictors: Tensor, targets: Tensor) -> Tensor:
        """Runs the stock model, with its head on the padded rows `predictors` [N] alone."""
        head = self.stock.get_output_embeddings()
        fused = self.spec.head
        hidden_states: list[Tensor] = []  # [N, H], once the model has called its head

        def on_predictors(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
            hidden_states.append(gather_rows(hidden.flatten(0, 1), predictors))
            if fused:
                return torch.tensor([[PROBE_LOGITS]]).to(targets.device)
            return forward(hidden_states[0][None])

        with Patches() as patches:
            if head is not None:
                patches.set(head, "forward", partial(on_predictors, head.forward))
            logits = self.stock(**inputs, use_cache=False).logits
        if fused and self.head:
            options = {"backend": fused.backend, "logit_scale": fused.logit_scale, "softcap": fused.softcap}
            return self.head(hidden_states[0], targets, **options)
        if hidden_states:
            return logprobs_of(logits[0], targets)
        return logprobs_of(logits.flatten(0, 1)[predictors], targets)


def _feature_rows(batch: PackedBatch, family: VisionFamily) -> Tensor:
    """Returns, for each placeholder of the padded batch, its row in the features of `batch.images`."""
    lengths = [family.image_length(image) for image in batch.images]
    rows_of_image = dict(zip(batch.images, torch.arange(sum(lengths)).split(lengths), strict=True))
    rows = [torch.arange(0)]
    for segment in batch.segments:
        for image in segment.images:
            rows.append(rows_of_image[image])
    return torch.cat(rows).to(batch.tokens.device)
