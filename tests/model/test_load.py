import json
import os
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from raft_fast.batch.example import Example
from raft_fast.batch.task import Task
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.cli import run_command
from raft_fast.config import TrainConfig
from raft_fast.errors import UserError
from raft_fast.families import load_family
from raft_fast.model.load import adapt, cudnn_switches, load_stock_model
from reference import tiny
from reference.trainer import PlainRaft, save_random_adapter, stock_model
from tests.launching import flags


def trained_names(folder, **settings):
    config = TrainConfig(**settings)
    model = adapt(load_stock_model(load_family(str(folder), 1280), torch.float32), config.adapter, config)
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


@pytest.mark.parametrize("family", tiny.VISION_FAMILIES)
@pytest.mark.parametrize("full", [False, True])
def test_the_tower_trains_only_when_asked(tiny_model, family, full):
    frozen, trained = (
        trained_names(tiny_model(family)[0], full_fine_tuning=full, train_vision=ask) for ask in (False, True)
    )
    added = set(trained) - set(frozen)
    assert added and all("vis" in name or "connector" in name for name in added)
    assert not any("vis" in name or "connector" in name for name in frozen)
    assert ("lm_head.weight" in frozen) == full


def test_an_adapter_with_vision_layers_needs_the_flag_to_train_on(tiny_model, tmp_path):
    model, language_only = tiny_model("qwen2_5_vl")
    with pytest.raises(UserError, match="has vision layers; pass --train-vision"):
        trained_names(model, adapter=save_random_adapter(model, tmp_path, r".*_proj"))
    with pytest.raises(UserError, match="has no vision layers"):
        trained_names(model, adapter=language_only, train_vision=True)


def changed_copy(source, folder, **settings):
    shutil.copytree(source, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return str(folder)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model_type": "granite"}, "its type is 'granite'"),  # which scales its logits
        ({"attention_dropout": 0.1}, "attention dropout"),
    ],
)
def test_what_would_be_packed_wrongly_is_not_packed(tiny_model, tmp_path, settings, reason):
    assert (
        reason in load_family(changed_copy(tiny_model("llama")[0], tmp_path / "model", **settings), 1280).why_not_packed
    )


@pytest.mark.parametrize("model_type", ["bert", "t5", "bart", "florence2"])
def test_a_model_that_is_not_a_decoder_is_refused(tmp_path, model_type):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="not a decoder-only language model"):
        load_family(str(tmp_path), 1280)


def test_a_models_own_code_runs_only_on_request(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    folder = changed_copy(tiny_model("llama")[0], tmp_path / "model", model_type="own", auto_map=classes)
    (tmp_path / "model/own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Own(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    with pytest.raises(UserError, match="pass --trust-remote-code"):
        load_family(folder, 1280)
    assert not (tmp_path / "ran").exists()
    family = load_family(folder, 1280, trust_remote_code=True)
    assert type(load_stock_model(family, torch.float32)).__name__ == "Own" and family.why_not_packed


@pytest.mark.parametrize("fault", ["misnamed", "another shape"])
def test_a_checkpoint_without_all_its_weights_is_refused_with_their_names(tiny_model, tmp_path, fault):
    file, name = shutil.copytree(tiny_model("qwen2")[0], tmp_path / "model") / "model.safetensors", "model.norm.weight"
    weights = load_file(file)
    weights |= {"module.norm": weights.pop(name)} if fault == "misnamed" else {name: torch.ones(3)}
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(UserError, match=name + ("; it has module.norm instead" if fault == "misnamed" else "$")):
        trained_names(file.parent)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


BROKEN = {
    "a base that has moved": (lambda model, adapter: model.rename(model.with_name("moved")), "as --model"),
    "a cut adapter": (lambda model, adapter: os.truncate(adapter / "adapter_model.safetensors", 999), "--adapter"),
    "cut weights": (lambda model, adapter: os.truncate(model / "model.safetensors", 999), "cannot load the model"),
    "a blank template": (lambda model, adapter: (model / "chat_template.jinja").write_text(" \n"), "--chat-template"),
    "4 bits": (
        lambda model, adapter: edit_json(model / "config.json", quantization_config={"quant_method": "bitsandbytes"}),
        "export cannot change the quantised weights",
    ),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_model_or_adapter_is_one_line_with_its_remedy(tiny_model, tmp_path, capsys, fault):
    model, adapter = (shutil.copytree(folder, tmp_path / folder.name) for folder in tiny_model("qwen2"))
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(model))
    BROKEN[fault][0](model, adapter)
    assert run_command("export", flags({"adapter": adapter, "output": tmp_path / "merged"})) == 1
    [line] = (line for line in capsys.readouterr().err.splitlines() if line.strip() and "Loading" not in line)
    assert line.startswith("error: ") and BROKEN[fault][1] in line


def test_full_fine_tuning_refuses_quantised_weights(tiny_model, tmp_path, train_here):
    model = changed_copy(tiny_model("llama")[0], tmp_path / "model", quantization_config={"quant_method": "awq"})
    with pytest.raises(UserError, match="--full-fine-tuning cannot change the quantised weights"):
        train_here(
            model=model, data=tiny.write_rows(tmp_path, tiny.rows([[]])), output=tmp_path / "out", full_fine_tuning=True
        )


def test_a_given_chat_template_is_trained_with_and_stays_with_the_adapter(
    tiny_model, tmp_path, train_here, evaluate_here
):
    """The adapter's limit on the image size does not stay, if a flag gives another."""
    model = shutil.copytree(tiny_model("qwen2_5_vl")[0], tmp_path / "model")
    template = (model / "chat_template.jinja").rename(tmp_path / "mine.jinja")
    data, run = tiny.write_rows(tmp_path, tiny.rows([["c.png"]])), tmp_path / "run"
    settings = {"model": str(model), "data": data, "output": run, "steps": 1, "batch_size": 1, "max_image_tokens": 4}
    with pytest.raises(UserError, match=r"no chat template.*--chat-template"):
        train_here(**settings)
    train_here(**settings, chat_template=template, startup_check=False)
    metrics, _ = evaluate_here(
        "--no-generate", adapter=run / "adapter", data=data, output=run / "test", max_image_tokens=99
    )
    template.rename(model / "chat_template.jinja")
    assert metrics["sft_loss"] == pytest.approx(PlainRaft(model, run / "adapter", data).terms()[0].item(), rel=1e-4)


def test_a_frozen_head_that_cannot_learn_to_stop_trains_only_to_be_ranked(tiny_model, tmp_path, train_here):
    file = shutil.copytree(tiny_model("qwen2")[0], tmp_path / "model") / "model.safetensors"
    weights = load_file(file)
    weights["lm_head.weight"][2] = weights["lm_head.weight"][-1] + 0.001 * torch.randn(64)
    save_file(weights, file, {"format": "pt"})
    free = tiny.write_rows(tmp_path, tiny.rows([[]]))
    closed = tiny.write_rows(tmp_path, [tiny.rows([[]])[0] | {"choices": ["a food court", "red"]}], "closed.jsonl")
    (template := tmp_path / "mine.jinja").write_text(tiny.CHATML.replace("<|im_end|>", "<|endoftext|>"))
    settings = {"model": str(file.parent), "steps": 1, "batch_size": 1, "startup_check": False}
    for refused in ({"data": free}, {"data": closed, "decode": "free"}):
        with pytest.raises(UserError, match=r"never trained on its end-of-turn token '<\|im_end\|>'"):
            train_here(**settings, **refused, output=tmp_path / "refused")
    train_here(**settings, data=closed, output=tmp_path / "ranked")
    train_here(**settings, data=free, output=tmp_path / "refused", chat_template=template)
    train_here(**settings, data=free, output=tmp_path / "full", full_fine_tuning=True)


@pytest.mark.parametrize(("family", "excludes"), [("llama", False), ("qwen2_5_vl", True)])
def test_the_targets_are_saved_as_a_list_that_peft_reads_the_same(tiny_model, tmp_path, family, excludes):
    folder = tiny_model(family)[0]
    adapted = adapt(load_stock_model(load_family(str(folder), 1280), torch.float32), None, TrainConfig())
    adapted.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "adapter_config.json").read_text())
    assert sorted(saved["target_modules"]) == [f"{name}_proj" for name in ("down", "gate", "k", "o", "q", "up", "v")]
    assert bool(saved["exclude_modules"]) == excludes
    assert PeftModel.from_pretrained(stock_model(folder), tmp_path).state_dict().keys() == adapted.state_dict().keys()


def test_activated_lora_is_refused_by_name(tiny_model, tmp_path):
    family = load_family(str(tiny_model("llama")[0]), 1280)
    lora = LoraConfig(alora_invocation_tokens=[1], task_type="CAUSAL_LM")
    get_peft_model(load_stock_model(family, torch.float32), lora).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="activated LoRA"):
        adapt(load_stock_model(family, torch.float32), tmp_path)


def test_cudnns_switches_are_restored_after_a_run_that_fails(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    had_sdp = torch.backends.cuda.cudnn_sdp_enabled()
    with pytest.raises(ZeroDivisionError), cudnn_switches():
        assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.cudnn_sdp_enabled()
        raise ZeroDivisionError
    assert torch.backends.cudnn.allow_tf32 and torch.backends.cuda.cudnn_sdp_enabled() == had_sdp


def test_a_token_without_an_embedding_makes_a_bad_row(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("qwen2")[0], tmp_path / "model")
    words = transformers.AutoTokenizer.from_pretrained(model)
    words.add_tokens([*(f"<spare{number}>" for number in range(7)), "<fern>"])
    words.save_pretrained(model)
    encoder = SequenceEncoder(load_family(str(model), 1280), Task())
    good = Example("1", "Is it <spare6>?", "no")
    encoder.check_fit(good)
    for change in ({"question": "A <fern>?"}, {"answer": "<fern>"}, {"positives": ("So <fern>.",)}):
        with pytest.raises(UserError, match="'<fern>' is in the tokenizer, but the model has no embedding"):
            encoder.check_fit(replace(good, **change))
