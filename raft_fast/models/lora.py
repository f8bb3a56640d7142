"""peft's LoRA layer with fewer passes over memory. The parameters, and so the saved adapter, stay peft's."""

from typing import Any

from peft.tuners import lora
from torch import Tensor, nn


class _FusedLoraLinear(lora.Linear):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        [name] = self.active_adapters
        if self.disable_adapters or self.lora_variant or self.lora_bias[name]:
            return super().forward(x, *args, **kwargs)
        # peft expands, scales and adds at the output's width. Here the scaling is done at the adapter's rank,
        # and the second product adds itself to the output.
        rows, up = x.flatten(0, -2), self.lora_B[name].weight
        low_rank = self.lora_A[name](self.lora_dropout[name](rows.to(up.dtype))) * self.scaling[name]
        output = self.base_layer(rows).to(up.dtype).addmm_(low_rank, up.T)
        return output.to(x.dtype).unflatten(0, x.shape[:-1])


def fuse_lora(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is lora.Linear:
            module.__class__ = _FusedLoraLinear
