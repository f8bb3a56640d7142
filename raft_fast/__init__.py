"""Reasoning-Aware Fine-Tuning on the fast path. Each name is imported at its first use, so this import is quick."""

import importlib
from typing import TYPE_CHECKING, Any

from raft_fast.errors import Stopped, UserError

if TYPE_CHECKING:
    from raft_fast.api import compare, evaluate, export, predict, sample, train
    from raft_fast.trainer.trainer import RAFTCollator, RAFTTrainer

__all__ = [
    "RAFTCollator",
    "RAFTTrainer",
    "Stopped",
    "UserError",
    "compare",
    "evaluate",
    "export",
    "predict",
    "sample",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "trainer.trainer" if name.startswith("RAFT") else "api"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return __all__
