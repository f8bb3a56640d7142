import copy
from collections import Counter

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModel

from raft_fast.batch.tokenize import TokenSequence
from raft_fast.batch.tree import pack
from raft_fast.families import packed_families
from raft_fast.families.llama import Llama
from raft_fast.model.decoder import TorchOps, TritonOps, replace_layers
from raft_fast.model.lora import JoinedMatrices, fuse_lora
from raft_fast.patches import Patches
from reference.loss import DEVICE, relative_error

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def layers(dtype, device="cpu", **options):
    """peft's, and ours."""
    torch.manual_seed(0)
    lora = LoraConfig(r=4, lora_alpha=12, target_modules=["0"], init_lora_weights=False, **options)
    stock = get_peft_model(torch.nn.Sequential(torch.nn.Linear(64, 96, dtype=dtype)), lora).to(device).train()
    fused = copy.deepcopy(stock)
    fuse_lora(fused, Patches())
    return stock, fused


def results(model, dtype, device="cpu"):
    torch.manual_seed(1)
    inputs, upstream = (torch.randn(2, 50, width).bfloat16().to(device, dtype) for width in (64, 96))
    output = model(inputs.requires_grad_())
    leaves = [inputs, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    return output, *torch.autograd.grad(output, leaves, upstream)


@pytest.mark.parametrize("options", [{}, {"lora_dropout": 0.3, "use_rslora": True}, {"lora_bias": True}])
def test_the_fused_layer_is_pefts(options):
    stock, fused = layers(torch.float32, **options)
    for ours, theirs in zip(results(fused, torch.float32), results(stock, torch.float32), strict=True):
        assert relative_error(ours, theirs) < 1e-6


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_errs_no_more_than_peft_under_autocast_and_gradients_are_float32(device):
    stock, fused = layers(torch.bfloat16, device)
    with torch.autocast(device, torch.bfloat16):
        rounded = results(stock, torch.bfloat16, device)
    ours, exact = results(fused, torch.bfloat16, device), results(stock.float(), torch.float32, device)
    for result, theirs, truth in zip(ours, rounded, exact, strict=True):
        assert result.dtype == theirs.dtype
        assert relative_error(result, truth) < 1.25 * relative_error(theirs, truth)
    assert all(not torch.equal(gradient, gradient.bfloat16().float()) for gradient in ours[2:])


def decoders(family="qwen2", adapter="default", change=None, ops=TritonOps, **options):
    """A stock decoder with peft's layers, and a copy with our layer on those `ops`."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.for_model(
        family, vocab_size=9, num_hidden_layers=1, pad_token_id=0, initializer_range=0.3, **sizes
    )
    config.update(options.pop("config", {}))
    lora = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False} | options)
    stock = get_peft_model(AutoModel.from_config(config), lora, adapter).to(DEVICE).train()
    if change:
        change(stock)
    fused = copy.deepcopy(stock)
    fused.matrices = JoinedMatrices()
    fuse_lora(fused, Patches(), fused.matrices)
    its_family = object.__new__(packed_families().get(family, Llama))  # without a tokenizer
    replace_layers(fused.get_base_model(), its_family, ops(0.0), fused.matrices, Patches())
    return stock, fused


ONE_SEQUENCE = pack([TokenSequence(np.zeros(12, int), np.arange(12), prompt_length=1, is_trace=False)], "none")


def run_decoder(model, inputs):
    packed = {"packed_batch": ONE_SEQUENCE.to(DEVICE), "attention_backend": "sdpa"}
    return model(inputs_embeds=inputs, use_cache=False, **packed).last_hidden_state


def decoder_results(model):
    """The output and the gradients; and the names of the autograd functions that ran."""
    torch.manual_seed(1)
    inputs, upstream = torch.randn(2, 1, 11, 32).to(DEVICE)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        output = run_decoder(model, inputs.requires_grad_())
    leaves = [inputs, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    gradients = torch.autograd.grad(output, leaves, upstream, materialize_grads=True)
    return [output, *gradients], Counter(event.name for event in profile.events())


def assert_same_results(stock, fused):
    ours, names = decoder_results(fused)
    assert max(map(relative_error, ours, decoder_results(stock)[0])) < 2e-5
    return names


def second_adapter(model):
    model.add_adapter("other", LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])


# settings: how many fused MLPs, lone SwiGLUs and LoRA passes run
LAYER_CASES = {
    "the default": ({}, (1, 0, 2)),
    "another name": ({"adapter": "mine"}, (1, 0, 2)),
    "uneven ranks": ({"r": 3, "rank_pattern": {"up_proj": 17, "k_proj": 1}, "use_rslora": True}, (1, 0, 2)),
    "a large rank": ({"r": 24}, (0, 1, 4)),
    "attention alone": ({"target_modules": ["q_proj", "v_proj"]}, (0, 1, 1)),
    "one of the MLP": ({"target_modules": ["down_proj"]}, (1, 0, 0)),
    "dropout": ({"lora_dropout": 0.3}, (0, 1, 7)),
    "dropout, evaluated": ({"lora_dropout": 0.3, "change": lambda model: model.eval()}, (1, 0, 2)),
    "DoRA": ({"use_dora": True}, (0, 1, 0)),
    "trained biases": ({"bias": "all"}, (1, 0, 1)),
    "two adapters": ({"change": second_adapter}, (0, 1, 5)),
    "merged": ({"change": lambda model: model.merge_adapter()}, (0, 1, 0)),
    "every weight trains": ({"change": lambda model: model.requires_grad_(True)}, (0, 1, 0)),
    "one product for gate and up": ({"family": "phi3"}, (1, 0, 2)),
    "the same, with a large rank": ({"family": "phi3", "r": 24}, (0, 1, 4)),
    "dropout on the residual stream": ({"family": "phi3", "config": {"resid_pdrop": 0.3}}, (0, 0, 4)),
    "a window that Llama ignores": ({"family": "llama", "config": {"sliding_window": 3}}, (1, 0, 2)),
    "another activation": ({"config": {"hidden_act": "gelu"}}, (0, 0, 4)),
    "a layer of another class": ({"family": "granite", "config": {"residual_multiplier": 0.5}}, (0, 0, 7)),
}


@pytest.mark.parametrize("name", LAYER_CASES)
def test_the_triton_layers_give_pefts_result_fused_or_not(name):
    settings, expected = LAYER_CASES[name]
    names = assert_same_results(*decoders(**settings))
    assert (names["_LoraMLP"], names["_SwiGLU"], names["_LoraLinears"]) == expected


@pytest.mark.parametrize("name", ["the default", "every weight trains", "one product for gate and up", "dropout"])
def test_the_torch_layers_give_pefts_result(name):
    assert assert_same_results(*decoders(ops=TorchOps, **LAYER_CASES[name][0]))["_RMSNorm"] == 3


def test_a_disabled_adapter_is_left_out_and_comes_back():
    stock, fused = decoders()
    with stock.disable_adapter(), fused.disable_adapter():
        assert not assert_same_results(stock, fused)["_LoraLinears"]
    assert assert_same_results(stock, fused)["_LoraMLP"]


@pytest.mark.parametrize("options", [{}, {"family": "phi3"}, {"lora_dropout": 0.3}, {"target_modules": ["v_proj"]}])
def test_matrices_that_are_joined_once_a_step_give_pefts_gradients_in_each_step(options):
    stock, fused = decoders(**options)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in (stock, fused)]
    for step in range(2):
        fused.matrices.start_accumulating()
        joins = []
        for model in (stock, fused):
            torch.manual_seed(step)
            for inputs in torch.randn(2, 1, 11, 32).to(DEVICE):
                with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                    run_decoder(model, inputs).sin().sum().backward()
                joins.append(any(event.name == "aten::block_diag" for event in profile.events()))
        fused.matrices.backward_into_adapter()
        assert joins[2:] == [True, False]
        for ours, theirs in zip(fused.parameters(), stock.parameters(), strict=True):
            assert not theirs.requires_grad or relative_error(ours.grad, theirs.grad) < 2e-5
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def test_a_patch_of_a_name_that_does_not_exist_is_an_error():
    with pytest.raises(AttributeError, match="_renamed"):
        Patches().set(torch.nn.Linear(1, 1), "_renamed", None)
