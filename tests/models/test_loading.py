import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from raft_fast.config import TrainConfig
from raft_fast.errors import UserError
from raft_fast.models.loading import load_family, load_model
from tests.plain import stock_model


def trained_names(folder, **settings):
    model = load_model(load_family(str(folder), 1280), TrainConfig(**settings), torch.float32)
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


@pytest.mark.parametrize(("family", "decoder"), [("qwen2_5_vl", "language_model"), ("smolvlm", "text_model")])
@pytest.mark.parametrize(("targets", "count"), [((), 7), (("q_proj", "gate_proj"), 2)])
def test_lora_goes_on_the_language_model_alone(tiny_model, family, decoder, targets, count):
    names = trained_names(tiny_model(family)[0], lora_targets=targets)
    assert len(names) == 2 * 2 * count
    assert all(f".{decoder}.layers." in name and ".lora_" in name for name in names)


def test_lora_on_the_head_is_refused_by_name(tiny_model, tmp_path):
    model, _ = tiny_model("qwen2")
    with pytest.raises(UserError, match="cannot adapt lm_head"):
        trained_names(model, lora_targets=["q_proj", "lm_head"])
    get_peft_model(stock_model(model), LoraConfig(target_modules=["lm_head"])).save_pretrained(
        tmp_path, save_embedding_layers=False
    )
    with pytest.raises(UserError, match="the adapter trains lm_head"):
        trained_names(model, adapter=tmp_path)


def test_an_adapter_for_another_model_is_refused(tiny_model):
    with pytest.raises(UserError, match="does not fit this model"):
        trained_names(tiny_model("qwen2_5_vl")[0], adapter=tiny_model("smolvlm")[1])


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("gemma2", {}, "its type is 'gemma2'"),  # which has a soft cap
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 0}, "sliding-window"),
        ("llama", {"attention_dropout": 0.1}, "attention dropout"),
    ],
)
def test_what_would_be_packed_wrongly_is_refused_by_name(tmp_path, model_type, settings, reason):
    transformers.AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=reason):
        load_family(str(tmp_path), 1280)
