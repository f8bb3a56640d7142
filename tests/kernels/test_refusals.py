"""Uses in which the fused loss would be wrong in silence."""

import re

import pytest
import torch
import transformers as hf
from accelerate.hooks import AlignDevicesHook, ModelHook, add_hook_to_module
from peft import LoraConfig, get_peft_model
from torch.autograd import forward_ad

from raft_kernels import FusedLinearRAFTLoss, raft_loss, token_logprobs

TARGETS, OFFSETS = torch.tensor([0, 1, 2]), torch.arange(4)
LOSSES = {
    "token_logprobs": lambda hidden, weight, bias: token_logprobs(hidden, weight, TARGETS, bias=bias),
    "raft_loss": lambda hidden, weight, bias: raft_loss(hidden, weight, TARGETS, OFFSETS, bias=bias).loss,
}


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("name", LOSSES)
def test_forward_mode_is_refused(name, index):
    tensors = [torch.randn(3, 4), torch.randn(5, 4), torch.randn(5)]

    def loss(varied):
        return LOSSES[name](*tensors[:index], varied, *tensors[index + 1 :])

    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.func.jvp(loss, (tensors[index],), (tensors[index],))
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.func.jacfwd(loss)(tensors[index])
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        loss(forward_ad.make_dual(tensors[index], tensors[index]))


def loss_with(head):
    return FusedLinearRAFTLoss()(torch.ones(3, 2, 4), head, torch.ones(3, 2, dtype=torch.long)).loss


@pytest.mark.parametrize(
    "change",
    [
        lambda head: head.register_forward_hook(lambda module, inputs, logits: 2 * logits),
        lambda head: head.register_forward_pre_hook(lambda module, inputs: 2 * inputs[0]),
        lambda head: head.register_full_backward_hook(lambda *_: None),
        lambda head: head.register_full_backward_pre_hook(lambda *_: None),
        lambda head: setattr(head, "forward", torch.zeros_like),
        lambda head: add_hook_to_module(head, ModelHook()),
    ],
)
def test_a_hook_on_the_head_is_refused(change):
    change(head := torch.nn.Linear(4, 5))
    with pytest.raises(ValueError, match="which the fused loss would skip"):
        loss_with(head)


def test_a_removed_hook_and_a_device_map_are_no_obstacle():
    expected = loss_with(head := torch.nn.Linear(4, 5))
    head.register_forward_hook(print).remove()
    assert loss_with(add_hook_to_module(head, AlignDevicesHook("cpu"))) == expected


TOKENS = torch.arange(12).view(3, 4)


def model_of(kind, **settings):
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 1.0, "pad_token_id": None}
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **sizes, **settings))


def fused_and_stock(model, head, **options):
    output = model(TOKENS, output_hidden_states=True)
    stock = torch.nn.functional.cross_entropy(output.logits[0, :-1], TOKENS[0, 1:], reduction="sum")
    return FusedLinearRAFTLoss(**options)(output.hidden_states[-1], head, TOKENS).sft_loss, stock


@pytest.mark.parametrize("is_bare", [False, True])
@pytest.mark.parametrize(
    ("kind", "settings", "advice", "options"),
    [
        ("gemma2", {"final_logit_softcapping": 2.0}, "Pass softcap=2.0", {"softcap": 2.0}),
        ("granite", {"logits_scaling": 4.0}, "(logits_scaling is 4.0)", {"logit_scale": 0.25}),
        ("cohere", {"logit_scale": 0.5}, "(logit_scale is 0.5)", {"logit_scale": 0.5}),
    ],
)
def test_a_models_cap_or_scale_cannot_be_forgotten(kind, settings, advice, options, is_bare):
    model = model_of(kind, **settings)
    head = model.lm_head.weight if is_bare else model.lm_head
    with pytest.raises(ValueError, match=re.escape(advice)):
        fused_and_stock(model, head)
    torch.testing.assert_close(*fused_and_stock(model, head, **options))


def test_a_bare_weight_is_refused_once_its_head_has_lora_or_a_bias():
    model = model_of("llama")
    torch.testing.assert_close(*fused_and_stock(model, model.lm_head.weight))
    model.lm_head.bias = torch.nn.Parameter(torch.ones(16))
    with pytest.raises(ValueError, match="has a bias"):
        fused_and_stock(model, model.lm_head.weight)
    get_peft_model(model, LoraConfig(target_modules=["lm_head"]))
    with pytest.raises(ValueError, match="has LoRA"):
        fused_and_stock(model, model.lm_head.weight)
