import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from raft_fast.models.lora import fuse_lora
from tests.naive import relative_error


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"lora_dropout": 0.3, "use_rslora": True}, {"lora_bias": True}])
def test_the_fused_layer_is_pefts(dtype, options):
    torch.manual_seed(0)
    lora = LoraConfig(r=4, lora_alpha=12, target_modules=["0"], init_lora_weights=False, **options)
    stock = get_peft_model(torch.nn.Sequential(torch.nn.Linear(16, 24, dtype=dtype)), lora).train()
    fused = copy.deepcopy(stock)
    fuse_lora(fused)
    inputs, upstream = torch.randn(2, 5, 16, dtype=dtype, requires_grad=True), torch.randn(2, 5, 24, dtype=dtype)

    def results(model):
        torch.manual_seed(1)
        output = model(inputs)
        with model.disable_adapter():
            base = model(inputs)
        leaves = [inputs, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
        return output, base, *torch.autograd.grad(output, leaves, upstream)

    for ours, theirs in zip(results(fused), results(stock), strict=True):
        assert ours.dtype == theirs.dtype
        assert relative_error(ours, theirs) < 1e-6
