"""The train command: its length in epochs, its result, its dry run, and what it says."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from raft_fast import cli
from raft_fast.commands import train
from raft_fast.commands.inputs import read_inputs
from raft_fast.config import TrainConfig
from raft_fast.errors import UserError
from raft_fast.model import load
from raft_fast.store.recipes import read_recipe
from raft_fast.training import loop
from reference import tiny
from tests.launching import read_lines, write_recipe


@pytest.fixture
def settings(tiny_model, tmp_path):
    data = tiny.write_rows(tmp_path, tiny.rows([["a.png"], ["b.png"], [], ["c.png"]]))
    paths = {"model": str(tiny_model("qwen2_5_vl")[0]), "data": data, "output": tmp_path / "run"}
    return paths | {"batch_size": 2, "precision": "float32", "startup_check": False}


@pytest.mark.parametrize(("epochs", "rows", "size", "steps"), [(1, 10, 4, 3), (1.1, 100, 10, 11), (1e-12, 3, 2, 1)])
def test_epochs_are_rounded_up_to_steps(epochs, rows, size, steps):
    assert TrainConfig(epochs=epochs, batch_size=size).in_steps(rows).steps == steps


def test_a_flag_for_the_length_overrides_the_recipes_and_two_are_refused(tmp_path):
    def steps(recipe, *flags):
        return cli.parse("train", [str(recipe), *flags]).in_steps(64).steps

    write_recipe(TrainConfig(data=tmp_path, epochs=3), by_epochs := tmp_path / "epochs.yaml")
    write_recipe(TrainConfig(data=tmp_path, steps=7), by_steps := tmp_path / "steps.yaml")
    assert [steps(by_epochs), steps(by_epochs, "--steps=9"), steps(by_steps, "--epochs", "2")] == [6, 9, 4]
    with pytest.raises(UserError, match="--steps and --epochs both"):
        steps(by_steps, "--steps", "2", "--epochs", "2")
    by_steps.write_text("data: a\nsteps: 2\nepochs: 2")
    with pytest.raises(UserError, match="steps and epochs both"):
        steps(by_steps)


def test_a_run_in_epochs_resumes_and_returns_all_its_results(settings, ranks, monkeypatch, capsys):
    config = TrainConfig(**settings, epochs=3, save_every=2, eval_data=settings["data"], generate=False)
    with monkeypatch.context() as patches, pytest.raises(ZeroDivisionError):
        take_step = loop.take_step
        patches.setattr(loop, "take_step", lambda *given: take_step(*given) if given[1].step < 4 else 1 / 0)
        train.run(config)
    assert "encoding: 100%" in (shown := capsys.readouterr().err) and "3/3" in shown
    with pytest.raises(UserError, match="--steps was 6, and is now 8"):
        train.run(config.model_copy(update={"epochs": 4}))
    result = train.run(config, show_progress=False)
    assert "encoding" not in capsys.readouterr().err
    assert (result.folder, result.saved, result.plan) == (config.output, config.output / "adapter", None)
    assert list(result.metrics) == read_lines(config.output / "metrics.jsonl")
    assert [[line["step"] for line in each] for each in (result.metrics, result.validation_metrics)] == [
        [1, 2, 3, 4, 5, 6],
        [0, 6],
    ]
    assert read_recipe(config.output / "config.yaml").steps == 6


def test_a_process_trains_twice_outside_its_main_thread_and_frees_each_model(settings, ranks, monkeypatch):
    models, stock = [], load.load_stock_model

    def noting(*arguments, **options):
        models.append(weakref.ref(model := stock(*arguments, **options)))
        return model

    monkeypatch.setattr(load, "load_stock_model", noting)
    for change in ({}, {"overwrite": True, "full_fine_tuning": True, "zero_stage": 2}):
        with ThreadPoolExecutor() as pool:
            result = pool.submit(train.run, TrainConfig(**settings | change, steps=1)).result()
        assert len(result.metrics) == 1 and models[-1]() is None
    assert result.saved == settings["output"] / "model"


def test_classes_that_lose_every_row_are_named_with_the_remedies(settings, tmp_path, caplog):
    pair = {"positives": ["So."], "negatives": ["No."]}
    rows = [{"question": "Which?", "answer": "pear"} | pair] * 9 + [{"question": "Which?", "answer": "melon"}]
    rows = [row | {"id": str(index), "system": f"{index}"} for index, row in enumerate(rows)]
    settings |= {"data": tiny.write_rows(tmp_path, rows)}
    read_inputs(TrainConfig(**settings))
    assert "melon" not in caplog.text
    read_inputs(TrainConfig(**settings, unpaired="drop"))
    [warning] = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert all(text in warning for text in ("'melon'", "sample --fill-pairs", "--unpaired keep"))
    assert "pear" not in warning


def test_a_dry_run_needs_no_weights_writes_nothing_and_plans_as_the_run_does(settings, tmp_path, ranks, caplog):
    model = tiny.save_model("qwen2_5_vl", tmp_path / "model")
    (model / "model.safetensors").unlink()
    caplog.set_level("INFO", "raft_fast")
    result = train.run(TrainConfig(**settings | {"model": str(model)}, dry_run=True))
    assert result.plan.fits and result.saved is None and not settings["output"].exists()
    train.run(TrainConfig(**settings, steps=1))
    dry, real = (record.message for record in caplog.records if record.message.startswith("plan:"))
    assert dry == real or torch.cuda.is_available()  # whose free memory changes
    with pytest.raises(UserError, match="--gpus is for --dry-run"):
        train.run(TrainConfig(**settings, gpus=2))
