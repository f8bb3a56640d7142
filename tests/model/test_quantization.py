"""4-bit weights, against a plain model whose weights have been rounded through NF4."""

import re
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from raft_fast.commands.export import ExportConfig, export
from raft_fast.errors import UserError
from raft_fast.families import load_family
from raft_fast.model import quantization
from raft_fast.model.decoder import TritonOps, replace_layers
from raft_fast.model.frozen import dequantized
from raft_fast.model.load import adapt, load_stock_model
from raft_fast.model.lora import JoinedMatrices, fuse_lora
from raft_fast.patches import Patches
from reference import tiny
from reference.loss import relative_error
from reference.trainer import PlainRaft, stock_model
from tests.launching import read_lines
from tests.model.test_layers import ONE_SEQUENCE

RECIPE = {"steps": 2, "lr": 1e-3, "beta": 5.0}


@pytest.fixture
def bnb():
    return pytest.importorskip("bitsandbytes.functional")


def rounded_copy(model, folder, dtype=torch.float32):
    """An ordinary checkpoint, with the values that the language model's projections have in 4 bits."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    folder = shutil.copytree(model, folder / "rounded")
    weights = {name: value.to(dtype).float() for name, value in load_file(folder / "model.safetensors").items()}
    for name in weights:
        if re.search(r"layers\.\d+\..*_proj\.weight", name) and "vis" not in name:
            weights[name] = dequantize_4bit(*quantize_4bit(weights[name], quant_type="nf4"))
    save_file(weights, folder / "model.safetensors")
    return folder


def assert_follows(output, plain):
    for ours, theirs in zip(read_lines(output / "metrics.jsonl"), plain.train(**RECIPE), strict=True):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4)


def loaded(folder, dtype=torch.float32):
    family = load_family(str(folder), 1280)
    return load_stock_model(family, dtype, "nf4"), family


def test_an_adapter_trains_in_4_bits_is_evaluated_so_and_merges_into_the_original(
    bnb, tiny_model, tmp_path, train_here, evaluate_here
):
    (model, adapter), run = tiny_model("qwen2_5_vl"), tmp_path / "run"
    data = tiny.write_rows(tmp_path, tiny.rows([["a.png"], []]))
    settings = {"model": str(model), "adapter": adapter, "data": data, "output": run, "precision": "float32"}
    train_here(**settings | RECIPE, batch_size=2, quantize="nf4")
    assert_follows(run, plain := PlainRaft(rounded_copy(model, tmp_path), adapter, data))

    metrics, predictions = evaluate_here(adapter=run / "adapter", data=data, output=run / "test", max_new_tokens=3)
    assert metrics["sft_loss"] == pytest.approx(plain.terms()[0].item(), rel=1e-4)
    assert [row["output"] for row in predictions] == [plain.generate(row, row["question"], 3)[0] for row in plain.rows]

    export(ExportConfig(adapter=run / "adapter", output=tmp_path / "merged"))
    merged, original = PlainRaft(tmp_path / "merged", None, data), PlainRaft(model, run / "adapter", data)
    assert merged.terms()[0].item() == pytest.approx(original.terms()[0].item(), rel=1e-4)
    assert merged.terms()[0].item() != pytest.approx(metrics["sft_loss"], rel=1e-3)


def test_a_quantised_checkpoint_trains_in_the_runs_precision_and_not_its_own(bnb, tiny_model, tmp_path, train_here):
    model, adapter = tiny_model("qwen2")
    stored = shutil.copytree(model, tmp_path / "stored")
    options = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    AutoModelForCausalLM.from_pretrained(model, dtype="bfloat16", quantization_config=options).save_pretrained(stored)
    data, run = tiny.write_rows(tmp_path, tiny.rows([[], []])), tmp_path / "run"
    settings = {"model": str(stored), "adapter": adapter, "data": data, "precision": "float32", "batch_size": 2}
    train_here(**settings | RECIPE, output=run, checkpointed_layers=1)
    assert_follows(run, PlainRaft(rounded_copy(model, tmp_path, torch.bfloat16), adapter, data))
    with pytest.raises(UserError, match="--offload all does not work with the quantised weights of"):
        train_here(**settings, output=tmp_path / "other", offload="all")
    with pytest.raises(UserError, match="give --model the original"):
        export(ExportConfig(adapter=run / "adapter", output=tmp_path / "merged"))
    export(ExportConfig(adapter=run / "adapter", output=tmp_path / "merged", model=str(model)))


@pytest.mark.parametrize("with_triton", [False, True])
def test_the_fused_layers_match_the_plain_ones_and_keep_no_dequantised_weight(
    bnb, tiny_model, tmp_path, monkeypatch, with_triton
):
    folder, adapter = tiny_model("qwen2")
    ours, plain = (adapt(each, adapter) for each in (loaded(folder)[0], stock_model(rounded_copy(folder, tmp_path))))
    fuse_lora(ours.get_decoder(), Patches())
    if with_triton:
        replace_layers(ours.get_decoder(), load_family(str(folder), 1280), TritonOps(0.0), JoinedMatrices(), Patches())
    made, dequantize = [], bnb.dequantize_4bit

    def noting(*arguments):
        weight = dequantize(*arguments)
        made.append(weakref.ref(weight.untyped_storage()))
        assert sum(each() is not None for each in made) == 1
        return weight

    monkeypatch.setattr(bnb, "dequantize_4bit", noting)
    results = []
    for model in (ours, plain):
        leaves = [value.requires_grad_() for name, value in model.named_parameters() if "lora_" in name]
        packed = {"packed_batch": ONE_SEQUENCE, "attention_backend": "sdpa"}
        hidden = model.get_decoder()(torch.arange(11)[None], use_cache=False, **packed).last_hidden_state
        assert not any(each() is not None for each in made)
        results.append([hidden, *torch.autograd.grad(hidden.sin().sum(), leaves)])
    assert len(made) == 14 + 11  # the first q, k and v have no input that needs a gradient
    assert max(map(relative_error, *results)) < 2e-5


@pytest.mark.parametrize("name", ["qwen2_5_vl", "gpt2"])
def test_quantising_in_place_equals_loading_and_the_twin_computes_the_same(bnb, tmp_path, name):
    folder = tiny.save_model(name, tmp_path)
    real, family = loaded(folder)
    ours = quantization.quantize_like_loaded(load_stock_model(family, torch.float32), "nf4", family)
    assert real.state_dict().keys() == ours.state_dict().keys()
    assert all(torch.equal(value.cpu(), ours.state_dict()[key].cpu()) for key, value in real.state_dict().items())
    twin, tokens = dequantized(ours), torch.arange(9, 20)[None]
    assert {value.dtype for value in twin.parameters()} == {torch.float32}
    assert torch.uint8 in {value.dtype for value in ours.parameters()}
    assert relative_error(twin(tokens).logits, ours(tokens).logits) < 1e-5


@pytest.mark.parametrize(
    ("change", "flag"),
    [
        ({"full_fine_tuning": True}, "--full-fine-tuning"),
        ({"shard_weights": "always"}, "--shard-weights always"),
        ({"offload": "all"}, "--offload all"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_read(tmp_path, train_here, change, flag):
    with pytest.raises(UserError, match=f"{flag} does not work with the 4-bit weights of --quantize nf4"):
        train_here(data=tmp_path / "absent.jsonl", output=tmp_path, quantize="nf4", **change)


def test_loading_refuses_by_name_and_warns_of_experts(bnb, tmp_path, monkeypatch, caplog):
    family = load_family(str(tiny.save_model("qwen3_moe", tmp_path, num_experts=16)), 1280)
    with pytest.raises(UserError, match="--shard does not work with --quantize nf4"):
        load_stock_model(family, torch.float32, "nf4", is_sharded=True)
    monkeypatch.setattr(quantization, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install bitsandbytes"):
        load_stock_model(family, torch.float32, "nf4")
    monkeypatch.undo()
    load_stock_model(family, torch.float32, "nf4")
    assert "reaches 20% of the layers' weights" in caplog.text
    family.config.quantization_config = {"quant_method": "awq"}
    with pytest.raises(UserError, match="already quantised in another way"):
        load_stock_model(family, torch.float32, "nf4")
