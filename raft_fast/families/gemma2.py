"""Gemma 2: soft caps on the attention scores and on the logits."""

from raft_fast.families.base import Family


class Gemma2(Family):
    model_types = ("gemma2",)
    stock_attention = "eager"  # SDPA would leave out the soft cap
    layer_classes = ("Gemma2DecoderLayer",)
    norm_offset = 1.0
    norms_outputs = True

    def softcaps(self) -> tuple[float | None, float | None]:
        return self.config.attn_logit_softcapping, self.config.final_logit_softcapping
