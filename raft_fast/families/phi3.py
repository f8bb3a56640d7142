"""Phi-3 and Phi-4: a Llama whose projections are joined."""

from typing import Any

from raft_fast.families.base import Family


class Phi3(Family):
    model_types = ("phi3",)
    layer_classes = ("Phi3DecoderLayer",)
    joins_projections = True

    def sliding_window(self, attention: Any) -> int | None:
        return attention.config.sliding_window
