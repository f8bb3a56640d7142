"""Engines that share one loaded model, against engines that each load their own."""

from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from raft_fast.batch.task import Task
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.commands.inputs import read_inputs
from raft_fast.commands.train import train
from raft_fast.config import InferenceConfig, TrainConfig
from raft_fast.data.reading import read_examples
from raft_fast.engine import start as starting
from raft_fast.engine.resident import ResidentModel
from raft_fast.families import load_family
from raft_fast.model import load
from raft_fast.model.vision import ImageFeatures
from reference import tiny


@pytest.fixture
def calls(monkeypatch):
    """Counts the loads, the choices of kernels, and how often each image is encoded."""
    counts = Counter()

    def count(owner, name, keys):
        function = getattr(owner, name)

        def counted(*arguments, **keywords):
            counts.update(keys(*arguments))
            return function(*arguments, **keywords)

        monkeypatch.setattr(owner, name, counted)

    count(load, "load_stock_model", lambda *_: ["loads"])
    count(starting, "checked_kernels", lambda *_: ["choices"])
    count(ImageFeatures, "run_encoder", lambda _, model, pixels, device: [each.path.name for each in pixels.images])
    return counts


@pytest.fixture
def data(tmp_path):
    return tiny.write_rows(tmp_path, tiny.rows([["a.png"], ["a.png", "c.png"], [], ["b.png"]]))


def trained(folder, data, output, ranks, resident, **settings):
    config = TrainConfig(model=str(folder), data=data, output=output, steps=2, batch_size=2, lr=1e-2, **settings)
    return train(config, read_inputs(config), ranks, resident=resident).saved


def scores(folder, data, ranks, resident, adapter=None, **settings):
    config = InferenceConfig(model=str(folder), adapter=adapter, **settings)
    encoder = SequenceEncoder(load_family(config.model, config.max_image_tokens, adapter=adapter), Task.of(config))
    rows = read_examples(data)
    engine = starting.start(config, encoder, rows, ranks, resident)
    values = engine.score([encoder.answers(row, [row.answer]) for row in rows])
    engine.close()
    return torch.tensor(values)


def state_of(model):
    """Each module's class and attributes, its hooks, and each weight."""
    modules = {name: (type(each), sorted(vars(each)), len(each._forward_hooks)) for name, each in model.named_modules()}
    weights = {name: value.tolist() for name, value in model.state_dict().items()}
    return modules, weights, model.get_decoder().config._attn_implementation


@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava"])
def test_runs_on_one_load_give_what_each_gives_alone(tiny_model, data, tmp_path, ranks, calls, family):
    folder, resident = tiny_model(family)[0], ResidentModel()
    untrained = scores(folder, data, ranks, resident)
    before = state_of(resident.stock)
    trained(folder, data, tmp_path / "first", ranks, resident, seed=1, objective="sft")
    after_first_run = calls.copy()
    adapter = trained(folder, data, tmp_path / "second", ranks, resident, seed=2, checkpointed_layers=1)
    evaluated = scores(folder, data, ranks, resident, adapter, startup_check=False)
    assert calls["loads"] == 1 and calls["choices"] <= 3
    if family == "qwen2_5_vl":
        assert [calls[name] for name in ("b.png", "c.png")] == [1, 1]
        assert calls["a.png"] == after_first_run["a.png"]
    assert state_of(resident.stock) == before
    assert scores(folder, data, ranks, resident).equal(untrained)

    alone = trained(folder, data, tmp_path / "alone", ranks, None, seed=2, checkpointed_layers=1)
    torch.testing.assert_close(*(load_file(each / "adapter_model.safetensors") for each in (adapter, alone)))
    torch.testing.assert_close(evaluated, scores(folder, data, ranks, None, alone, startup_check=False))
    assert not evaluated.allclose(untrained, atol=1e-2)


def test_features_of_another_image_size_or_of_an_adapted_encoder_are_not_shared(tiny_model, data, tmp_path, ranks):
    folder, resident = tiny_model("qwen2_5_vl")[0], ResidentModel()
    untrained = scores(folder, data, ranks, resident)
    adapter = trained(folder, data, tmp_path / "run", ranks, resident, train_vision=True, startup_check=False)
    for settings in ({"adapter": adapter}, {"max_image_tokens": 4}):
        alone = scores(folder, data, ranks, None, **settings)
        torch.testing.assert_close(scores(folder, data, ranks, resident, **settings), alone)
    assert scores(folder, data, ranks, resident).equal(untrained)


def test_what_changes_the_weights_gets_a_load_of_its_own(tiny_model, tmp_path, ranks, calls):
    folder, resident = tiny_model("qwen2")[0], ResidentModel()
    data = tiny.write_rows(tmp_path, tiny.rows([[], []]))
    stock = load.load_stock_model(load_family(str(folder), 64), torch.float32)
    stock.resize_token_embeddings(stock.config.vocab_size + 3, mean_resizing=False)
    adapted = get_peft_model(stock, LoraConfig(target_modules=["q_proj"]))
    adapted.save_pretrained(tmp_path / "resized", save_embedding_layers=True)
    calls.clear()

    untrained = scores(folder, data, ranks, resident)
    assert not scores(folder, data, ranks, resident, tmp_path / "resized").equal(untrained)
    assert scores(folder, data, ranks, resident).equal(untrained)
    trained(folder, data, tmp_path / "run", ranks, resident, full_fine_tuning=True, zero_stage=2, startup_check=False)
    assert scores(folder, data, ranks, resident).equal(untrained)
    assert calls["loads"] == 5


def test_the_plan_counts_the_loaded_weights_as_free(tiny_model, tmp_path, ranks, monkeypatch):
    folder, resident, planned = tiny_model("qwen2")[0], ResidentModel(), []
    data = tiny.write_rows(tmp_path, tiny.rows([[], []]))
    free, plan_training = iter([8e9, 1e9]), starting.plan_training
    monkeypatch.setattr("raft_fast.engine.resident.device_bytes", lambda device: next(free))
    monkeypatch.setattr(starting, "plan_training", lambda *all: planned.append(all[-1]) or plan_training(*all))
    scores(folder, data, ranks, resident)
    trained(folder, data, tmp_path / "run", ranks, resident, startup_check=False)
    assert planned == [8e9]
