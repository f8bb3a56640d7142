"""A stock model run on a packed batch: tokens in, log-probabilities of the replies out."""

from typing import Any

import torch
from torch import Tensor, nn

from raft_fast.batch.tokenize import TokenSequence
from raft_fast.batch.tree import PackedBatch
from raft_fast.families.base import Family
from raft_fast.model.attention import gather_rows
from raft_fast.model.fast_path import Kernels, switch_on
from raft_fast.model.scoring import FusedHead, ScoringModel, is_plain_head, logprobs_of

_HEAD_PARTS = 8  # a fixed number, since sharded ranks must call the head equally often


class AdaptedHead(nn.Module):
    """A head that an adapter or a hook changes. It builds the logits of a few rows at a time."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, hidden: Tensor, targets: Tensor, softcap: float | None, **_: Any) -> Tensor:
        logprobs = []
        for states, ids in zip(hidden.tensor_split(_HEAD_PARTS), targets.tensor_split(_HEAD_PARTS), strict=True):
            logits = self.head(states).float()
            if softcap:
                logits = softcap * (logits / softcap).tanh()
            logprobs.append(logprobs_of(logits, ids))
        return torch.cat(logprobs)


class PackedModel(ScoringModel):
    """Runs the whole prefix tree as one sequence, in which attention follows each token's own path."""

    def __init__(self, adapted: Any, family: Family, kernels: Kernels, image_cache_bytes: int = 0) -> None:
        super().__init__(adapted, family, kernels, image_cache_bytes)
        head = self.stock.get_output_embeddings()
        self.head: nn.Module = FusedHead(head) if is_plain_head(head) else AdaptedHead(head)
        switch_on(self.stock, family, kernels, self.patches, self.lora_matrices)

    def forward(self, batch: PackedBatch) -> Tensor:
        """Returns the log-probabilities [N] of the batch's targets."""
        with self.longrope_by_sequence(batch):
            output = self.stock.get_decoder()(
                **self._embed(batch),
                position_ids=batch.positions.unsqueeze(-2),
                use_cache=False,
                packed_batch=batch,
                attention_backend=self.kernels.attention,
            )
        hidden = output.last_hidden_state.squeeze(0)
        _, softcap = self.family.softcaps()
        if batch.kept and isinstance(self.head, FusedHead):
            return self._branch_logprobs(hidden, batch, softcap)
        predictors = gather_rows(hidden, batch.predictor_rows)
        return self.head(predictors, batch.targets, backend=self.kernels.loss, softcap=softcap)

    def _branch_logprobs(self, hidden: Tensor, batch: PackedBatch, softcap: float | None) -> Tensor:
        """The same where a token has many targets. The head runs for its first, and the others differ by a logit."""
        rows, row_of_target, counts = batch.predictor_rows.unique_consecutive(return_inverse=True, return_counts=True)
        firsts = counts.cumsum(0) - counts
        logprobs = self.head(hidden[rows], batch.targets[firsts], backend=self.kernels.loss, softcap=softcap)

        head = self.stock.get_output_embeddings()
        logits = torch.linalg.vecdot(hidden[batch.predictor_rows].float(), head.weight[batch.targets].float())
        if head.bias is not None:
            logits += head.bias[batch.targets]
        if softcap:
            logits = softcap * (logits / softcap).tanh()
        return logits + (logprobs - logits[firsts])[row_of_target]

    def _embed(self, batch: PackedBatch) -> dict[str, Any]:
        """Returns the decoder's inputs: the tokens' embeddings, with image features in the placeholders' rows."""
        embeddings = self.stock.get_input_embeddings()(batch.tokens)[None]
        if not self.images or not (batch.images or batch.pixels):
            return {"inputs_embeds": embeddings}
        features = self.images.rows(self.stock, batch.images, batch.pixels, batch.tokens.device)
        features = gather_rows(features, batch.feature_rows).to(embeddings.dtype)
        return self.images.family.decoder_inputs(embeddings, batch.image_rows, features)

    def stock_logprobs(self, sequence: TokenSequence, device: torch.device) -> Tensor:
        """Returns the reply's log-probabilities from the model's own layers, attention, positions and head."""
        tokens = torch.from_numpy(sequence.tokens)
        n_scored = len(sequence.reply)
        inputs = self.family.stock_inputs(tokens, sequence.images)
        inputs = {name: value.to(device) for name, value in inputs.items()}
        with self.patches.lifted():
            logits = self.stock(**inputs, use_cache=False, logits_to_keep=n_scored + 1).logits[0, :-1]
        return logprobs_of(logits, tokens[-n_scored:].to(device))
