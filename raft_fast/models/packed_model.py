"""A stock model run on a packed batch: tokens in, log-probabilities of the replies out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import AttentionInterface

from raft_fast.data.images import ImageFile
from raft_fast.models.family import Family, VisionFamily
from raft_fast.models.generation import Decoding, Generated, generate
from raft_fast.models.image_features import ImageFeatures
from raft_fast.models.lora import fuse_lora
from raft_fast.packing.attention import gather_rows, tree_attention
from raft_fast.packing.sequences import TokenSequence
from raft_fast.packing.tree import PackedBatch
from raft_kernels import token_logprobs
from raft_kernels.backends import Backend

_TREE_ATTENTION = "raft_fast_tree"


class FusedHead(nn.Module):
    """Shares the stock head's parameters, so that ZeRO-3 gathers them for the length of the fused call."""

    def __init__(self, head: nn.Linear, backend: Backend) -> None:
        super().__init__()
        self.weight, self.bias, self.backend = head.weight, head.bias, backend

    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return token_logprobs(hidden, self.weight, targets, bias=self.bias, backend=self.backend)


class PackedModel(nn.Module):
    def __init__(
        self, adapted: Any, family: Family, attention: str, loss_backend: Backend, image_cache_bytes: int = 0
    ) -> None:
        """`adapted` is a stock model or a `PeftModel`. It is switched to tree attention and fused LoRA layers."""
        super().__init__()
        self.adapted: Any = adapted
        self.family, self.attention = family, attention
        self.head = FusedHead(self._stock.get_output_embeddings(), loss_backend)
        self._images = ImageFeatures(family, image_cache_bytes) if isinstance(family, VisionFamily) else None
        fuse_lora(adapted)
        AttentionInterface.register(_TREE_ATTENTION, tree_attention)
        self._use_attention(_TREE_ATTENTION)

    @property
    def _stock(self) -> Any:
        return self.adapted.get_base_model() if isinstance(self.adapted, PeftModel) else self.adapted

    def _use_attention(self, implementation: str) -> None:
        self._stock.get_decoder().config._attn_implementation = implementation

    @contextmanager
    def _stock_attention(self) -> Iterator[None]:
        self._use_attention("sdpa")
        try:
            yield
        finally:
            self._use_attention(_TREE_ATTENTION)

    def needs_vision_tower(self, images: Sequence[ImageFile]) -> bool:
        return bool(self._images and self._images.missing(images))

    def forward(self, batch: PackedBatch, run_vision_tower: bool = False) -> Tensor:
        """[N] float32. `run_vision_tower` calls the tower even if only another rank has an image for it."""
        embeddings = self._stock.get_input_embeddings()(batch.tokens)
        if self._images and (
            features := self._images.encode(self._stock, batch.images, batch.tokens.device, run_vision_tower)
        ):
            embeddings = embeddings.index_copy(0, batch.image_rows, torch.cat(features)[batch.feature_rows])
        # ZeRO-3 learns that a layer's backward pass is over from the gradient of its input, the first layer's too.
        embeddings.requires_grad_(torch.is_grad_enabled())
        hidden = self._stock.get_decoder()(
            inputs_embeds=embeddings[None],
            position_ids=batch.positions.unsqueeze(-2),
            use_cache=False,
            packed_batch=batch,
            attention_backend=self.attention,
        ).last_hidden_state
        return self.head(gather_rows(hidden.squeeze(0), batch.predictor_rows), batch.targets)

    @torch.no_grad()
    def stock_logprobs(self, sequence: TokenSequence, device: torch.device) -> Tensor:
        """The reply's token log-probabilities from the model's own forward pass, attention, positions and head."""
        tokens, n_scored = torch.from_numpy(sequence.tokens), len(sequence.reply)
        inputs = {name: value.to(device) for name, value in self.family.stock_inputs(tokens, sequence.images).items()}
        with self._stock_attention():
            logits = self._stock(**inputs, use_cache=False, logits_to_keep=n_scored + 1).logits[0, :-1]
        return -nn.functional.cross_entropy(logits.float(), tokens[-n_scored:].to(device), reduction="none")

    def generate(
        self, prompts: Sequence[TokenSequence], decoding: Decoding, run_vision_tower: bool, in_step_with_ranks: bool
    ) -> list[Generated]:
        with self._stock_attention():
            return generate(
                self._stock, self.family, self._images, prompts, decoding, run_vision_tower, in_step_with_ranks
            )
