import json
import shutil

import pytest
import torch
import transformers as hf
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

import raft_fast
from raft_fast.cli import run_command
from raft_fast.config import TrainConfig
from reference import tiny
from reference.trainer import PlainRaft, stock_model
from tests.launching import flags, write_recipe


@pytest.mark.parametrize("family", ["qwen2_5_vl", "smolvlm", "gemma3", "llama", "no template"])
def test_plain_transformers_gives_the_adapters_answers(family, tiny_model, tmp_path, train_here, evaluate_here):
    """The base model's own settings would sample, and the images are larger than training allowed."""
    model = shutil.copytree(tiny_model("qwen2" if family == "no template" else family)[0], tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"do_sample": True, "repetition_penalty": 5.0}))
    if family == "no template":
        (model / "chat_template.jinja").unlink()
    has_vision = family not in ("llama", "no template")
    rows = tiny.rows([["a.png"], ["c.png"]] if has_vision else [[], []])
    data, adapter = tiny.write_rows(tmp_path, rows), tmp_path / "run/adapter"
    train_here(model=str(model), data=data, output=adapter.parent, steps=12, batch_size=2, lr=0.02, max_image_tokens=4)
    _, predictions = evaluate_here(adapter=adapter, data=data, output=tmp_path / "eval", max_new_tokens=10)
    assert run_command("export", flags({"adapter": adapter, "output": tmp_path / "merged"})) == 0

    shutil.rmtree(model)
    merged, processor = stock_model(tmp_path / "merged"), hf.AutoProcessor.from_pretrained(tmp_path / "merged")
    for row, prediction in zip(rows, predictions, strict=True):

        def content(text, names=()):
            parts = [{"type": "image", "path": str(tmp_path / name)} for name in names] + [
                {"type": "text", "text": text}
            ]
            return parts if has_vision else text

        turns = [{"role": "system", "content": content(row["system"])}] if row["system"] else []
        turns.append({"role": "user", "content": content(row["question"], row["images"])})
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(turns, **options)
        reply = merged.generate(**inputs, max_new_tokens=10)[0, inputs["input_ids"].shape[1] :]
        assert processor.decode(reply, skip_special_tokens=True).strip() == prediction["output"]
        assert len(reply) == prediction["output_tokens"]


def test_half_precision_says_what_it_rounds_off_and_a_full_folder_is_refused(tiny_model, tmp_path, capsys):
    arguments = flags({"adapter": tiny_model("llama")[1], "output": tmp_path / "merged", "precision": "bfloat16"})
    assert run_command("export", arguments) == 0
    assert "errs by 2% of the adapter's change" in capsys.readouterr().out
    assert hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged").dtype == torch.bfloat16
    assert run_command("export", arguments) == 1
    assert "is not empty" in capsys.readouterr().err


FOREIGN = {
    "DoRA": {"use_dora": True},
    "a saved head and norm": {"modules_to_save": ["lm_head", "post_attention_layernorm"]},
    "LoRA on a tied head": {"target_modules": ["lm_head"]},
    "LoRA that peft tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "a head that peft tied": {"modules_to_save": ["lm_head", "embed_tokens"], "ensure_weight_tying": True},
    "added tokens": {"modules_to_save": ["lm_head", "embed_tokens"]},
    "added tokens, trained alone": {"trainable_token_indices": []},
    "added tokens, saved alone": {"trainable_token_indices": []},
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_another_tools_adapter_is_evaluated_and_exported_as_peft_runs_it(kind, tiny_model, tmp_path, evaluate_here):
    """It brings a chat template of its own, and some a tokenizer."""
    folder, adapter = tiny_model("llama")[0], tmp_path / "adapter"
    model, words = stock_model(folder), hf.AutoTokenizer.from_pretrained(folder)
    words.chat_template = "Theirs: " + words.chat_template
    settings = {"target_modules": ["q_proj", "up_proj"]} | FOREIGN[kind]
    if kind.startswith("added tokens"):
        words.add_tokens([*(f"unused{index}" for index in range(9)), "food court"])
        model.resize_token_embeddings(len(words), mean_resizing=False)
    if "trainable_token_indices" in settings:
        settings["trainable_token_indices"] = list(range(len(words) - 10, len(words)))
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(**settings))
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(adapter, save_embedding_layers=False if "saved alone" in kind else "auto")
    words.save_pretrained(adapter)
    data = tiny.write_rows(tmp_path, tiny.rows([[]]))
    plain = PlainRaft(folder, None, data)
    plain.model, plain.processor = model, words
    expected = plain.terms()[0].item()

    metrics, _ = evaluate_here(adapter=adapter, data=data, output=tmp_path / "eval", max_new_tokens=2)
    assert metrics["sft_loss"] == pytest.approx(expected, rel=1e-4)
    assert run_command("export", flags({"adapter": adapter, "output": tmp_path / "merged"})) == 0
    assert PlainRaft(tmp_path / "merged", None, data).terms()[0].item() == pytest.approx(expected, rel=1e-4)


def test_an_adapter_trained_on_quantised_weights_is_merged_into_the_original_ones(tiny_model, tmp_path, capsys):
    model, random_adapter = tiny_model("llama")
    adapter = shutil.copytree(random_adapter, tmp_path / "adapter")
    write_recipe(TrainConfig(model=str(model), quantize="fp8"), adapter / "recipe.yaml")
    assert run_command("export", flags({"adapter": adapter, "output": tmp_path / "merged"})) == 0
    assert "--dtype float32" in capsys.readouterr().out
    expected = PeftModel.from_pretrained(stock_model(model), adapter).merge_and_unload().state_dict()
    torch.testing.assert_close(stock_model(tmp_path / "merged").state_dict(), expected, rtol=0, atol=0)


def test_an_export_needs_no_recipe_to_reason_and_eval_says_that_overlap_is_unknown(tiny_model, tmp_path, capsys, ranks):
    model, random_adapter = tiny_model("llama")
    adapter = shutil.copytree(random_adapter, tmp_path / "adapter")
    write_recipe(TrainConfig(model=str(model), objective="cot", instruction="Think."), adapter / "recipe.yaml")
    (merged := tmp_path / "merged").mkdir()
    inode = merged.stat().st_ino  # a mount point cannot be renamed
    assert run_command("export", flags({"adapter": adapter, "output": merged})) == 0
    assert merged.stat().st_ino == inode

    (merged / "recipe.yaml").unlink()
    arguments = flags({"model": merged, "data": tiny.write_rows(tmp_path, tiny.rows([[]])), "output": tmp_path / "e"})
    assert run_command("eval", [*arguments, "--no-generate", "--no-startup-check"]) == 0
    settings = json.loads((tmp_path / "e/metrics.json").read_text())["settings"]
    assert (settings["reasoning"], settings["instruction"]) == (True, "Think.")
    assert "it is unknown whether it trained on any of these rows" in capsys.readouterr().out


def test_an_adapter_that_cannot_be_merged_is_refused_in_a_line(tiny_model, tmp_path, capsys):
    adapter = shutil.copytree(tiny_model("llama")[1], tmp_path / "adapter")
    weights = load_file(adapter / "adapter_model.safetensors")
    save_file({name: value * torch.nan for name, value in weights.items()}, adapter / "adapter_model.safetensors")
    assert run_command("export", flags({"adapter": adapter, "output": tmp_path / "merged"})) == 1
    assert f"error: {adapter} cannot be merged: NaNs" in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "merged").exists()


def drop_the_adapter(monkeypatch):
    monkeypatch.setattr(PeftModel, "merge_and_unload", lambda self, **_: self.unload(), raising=False)


def save_another_head(monkeypatch):
    def save(model, folder, stock=hf.PreTrainedModel.save_pretrained):
        stock(model, folder, state_dict=model.state_dict() | {"lm_head.weight": model.lm_head.weight.flip(0)})

    monkeypatch.setattr(hf.PreTrainedModel, "save_pretrained", save)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", [drop_the_adapter, save_another_head])
def test_an_export_that_differs_from_the_adapter_is_not_kept(tiny_model, tmp_path, monkeypatch, fault, precision):
    adapter = tiny_model("qwen2")[1]
    fault(monkeypatch)
    with pytest.raises(raft_fast.UserError, match="logits differ"):
        raft_fast.export(adapter=adapter, output=tmp_path / "merged", precision=precision)
    assert not list(tmp_path.iterdir())


def test_python_exports_and_returns_the_folder(tiny_model, tmp_path):
    model, adapter = tiny_model("qwen2")
    assert raft_fast.export(adapter=adapter, model=model, output=str(tmp_path)) == tmp_path
    assert (tmp_path / "model.safetensors").is_file()


def test_a_label_that_is_a_special_token_is_read_and_scored(tiny_model, tmp_path, evaluate_here):
    folder, adapter = tiny_model("qwen2")[0], tmp_path / "adapter"
    model, words = stock_model(folder), hf.AutoTokenizer.from_pretrained(folder)
    words.add_tokens(["<|keep|>"], special_tokens=True)
    data = tiny.write_rows(tmp_path, [{"question": "Keep it?", "answer": "<|keep|>"}])
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    plain = PlainRaft.on(model, words, data)
    optimizer = torch.optim.Adam(plain.trained.values(), lr=0.02)
    for _ in range(8):
        optimizer.zero_grad()
        (-plain.logprobs(plain.rows[0], "Keep it?", "<|keep|>").sum()).backward()
        optimizer.step()
    model.save_pretrained(adapter)
    words.save_pretrained(adapter)
    _, [prediction] = evaluate_here("--no-startup-check", adapter=adapter, data=data, output=tmp_path / "eval")
    assert (prediction["output"], prediction["correct"], prediction["answer_tokens"]) == ("<|keep|>", True, 2)
