"""A frozen model that stays loaded for several engines, one after another."""

from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

import torch
from peft import PeftConfig, PeftModel
from safetensors import safe_open

from raft_fast.engine.memory.plan import device_bytes
from raft_fast.engine.ranks import release_memory
from raft_fast.errors import loading

Result = TypeVar("Result")


class ResidentModel:
    """Give the same one to each call of `start`, and close each engine before the next one starts.

    It keeps the stock model, and caches the choice of kernels, the checks' results and the encoded images.
    An engine that is not closed keeps its model, so the next one loads its own.
    """

    def __init__(self) -> None:
        self.free_bytes = 0  # on the device, before the weights were loaded
        self.stock: Any = None  # while no engine has it
        self._weights: Hashable = None
        self._results: dict[Hashable, Any] = {}

    def switch_to(self, weights: Hashable, device: torch.device) -> None:
        """Frees the kept model and results, unless they are of these `weights`: the settings that load a model."""
        if weights != self._weights:
            self._weights = weights
            self._results = {}
            self.free_stock()
            self.free_bytes = device_bytes(device)
        elif self.stock is None:
            self.free_stock()

    def free_stock(self) -> None:
        """Frees the stock model, and any other that this process has finished with."""
        self.stock = None
        release_memory()

    def keep_stock(self, adapted: Any) -> None:
        """Takes a closed engine's model back, without its adapter."""
        if isinstance(adapted, PeftModel):
            self.stock = adapted.unload()
        else:
            self.stock = adapted

    def once(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Returns `compute()`, cached by `key` for as long as the weights stay the same."""
        if key not in self._results:
            self._results[key] = compute()
        return self._results[key]


def changes_stock_weights(adapter: Path) -> bool:
    """Whether loading this adapter does more than add LoRA's matrices, which can be taken off again.

    It may hold embeddings or biases, repeat layers, or subtract its initial value from the weights, as PiSSA does.
    """
    with loading(f"the adapter {adapter}"):
        settings = PeftConfig.from_pretrained(str(adapter)).to_dict()
        with safe_open(adapter / "adapter_model.safetensors", "pt") as weights:
            names = list(weights.keys())
    if settings.get("init_lora_weights") not in (True, False, "gaussian") or settings.get("layer_replication"):
        return True
    return any(".lora_" not in name for name in names)
