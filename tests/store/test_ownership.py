"""No command removes or replaces a file that it did not write."""

import os
import shutil

import pytest

import raft_fast
from raft_fast.config import TrainConfig
from raft_fast.errors import UserError
from raft_fast.store.recipes import read_recipe
from raft_fast.store.run_folder import RunFolder
from raft_fast.training import loop
from reference import tiny
from tests.launching import ROOT
from tests.release.stored import copy_of

USERS_FILES = ["model/config.json", "checkpoints/step-1/notes.txt", "checkpoints/a.pt", "predictions/mine.jsonl"]
USERS_FILES += ["adapter/notes.txt", "adapter/old/README.md", "tensorboard/notes.txt", "config.yaml"]


@pytest.fixture(scope="module")
def settings(tiny_model, tmp_path_factory):
    data = tiny.write_rows(tmp_path_factory.mktemp("rows"), tiny.rows([[], []]))
    brief = {"steps": 1, "batch_size": 2, "save_every": 1, "generate": False, "startup_check": False}
    return {"model": str(tiny_model("llama")[0]), "data": data, "eval_data": data} | brief


@pytest.fixture(scope="module")
def finished(settings, train_here, tmp_path_factory):
    train_here(**settings, output=(folder := tmp_path_factory.mktemp("finished")))
    return folder


def put(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("lr: 0.1")
    return path


@pytest.mark.parametrize("holds", ["nothing else", "a run", "a released run"])
@pytest.mark.parametrize("name", USERS_FILES)
def test_overwrite_refuses_a_folder_with_a_file_of_the_users(finished, tmp_path, name, holds):
    folder = RunFolder(tmp_path / "run")
    config = TrainConfig(output=folder.path, overwrite=True)
    if holds != "nothing else":
        shutil.copytree(finished if holds == "a run" else ROOT / "tests/release/v0.1.0/finished", folder.path)
    folder.check_free(config)
    put(folder.path / name)
    with pytest.raises(
        UserError, match="did not write|has changed" if name == "config.yaml" else f"did not write .*{name};"
    ):
        folder.check_free(config)


def test_what_the_user_adds_during_a_run_outlasts_rotation_and_a_new_best(settings, train_here, tmp_path, monkeypatch):
    mine, take_step = [put(tmp_path / "notes.txt")], loop.take_step

    def adding(engine, inputs, *rest):
        if inputs.step == 2:
            mine.extend(put(tmp_path / folder / "notes/a.txt") for folder in ("checkpoints/step-1", "best"))
        return take_step(engine, inputs, *rest)

    monkeypatch.setattr(loop, "take_step", adding)
    train_here(**settings | {"steps": 4}, output=tmp_path, eval_every=1, best_by="log_likelihood", keep_checkpoints=1)
    assert [path.read_text() for path in mine] == ["lr: 0.1"] * 3
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-1", "step-4"]


def test_eval_replaces_only_its_own_files_and_never_its_input(settings, evaluate_here, tmp_path):
    def evaluate(data=settings["data"]):
        return evaluate_here("--no-generate", "--overwrite", model=settings["model"], data=data, output=tmp_path)[0]

    for name in ("predictions.jsonl", "metrics.json"):
        mine = put(tmp_path / name)
        with pytest.raises(UserError, match=f"did not write .*{name}"):
            evaluate()
        mine.unlink()
    first = evaluate()["data_checksum"]
    with pytest.raises(UserError, match=r"predictions\.jsonl is an input"):
        evaluate(tmp_path / "predictions.jsonl")
    assert evaluate(shutil.copy(settings["data"], tmp_path / "moved.jsonl"))["data_checksum"] == first
    assert evaluate(tiny.write_rows(tmp_path, tiny.rows([[]])))["data_checksum"] != first


def test_overwrite_deletes_the_evaluations_of_the_replaced_weights_wherever_the_run_was_and_no_others(
    settings,
    finished,
    train_here,
    evaluate_here,
    server,
    tmp_path,
):
    old = shutil.copytree(finished, tmp_path / "old")
    rows = {"data": settings["data"]}
    for name in ("adapter", "checkpoints/step-1"):
        evaluate_here("--no-generate", "--no-startup-check", **rows, adapter=old / name, output=old / f"of-{name[:5]}")
    server.behaviour = lambda body, number: {"choices": [{"message": {"content": "red"}}]}
    raft_fast.evaluate(**rows, adapter=old / "adapter", model="teacher", base_url=server.url, output=old / "teacher")
    moved = old.rename(tmp_path / "moved")
    mine = put(moved / ".download.partial")
    train_here(**settings, output=moved, overwrite=True, seed=1)
    assert [path.parent.name for path in moved.glob("*/metrics.json")] == ["teacher"]
    assert mine.exists()


def test_an_evaluation_without_a_fingerprint_goes_with_the_run_whose_recipe_it_holds(tmp_path):
    root = copy_of("v0.1.0", tmp_path)
    for name in ("finished", "unfinished"):
        folder = RunFolder((root / name).rename(root / f"{name}-moved"))
        evaluation = shutil.copytree(root / "evaluation", folder.path / "test")
        folder.begin(TrainConfig(output=folder.path), identity={})
        assert (evaluation / "metrics.json").exists() == (name == "unfinished")


def test_a_folder_that_cannot_be_read_is_named(settings, train_here, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.R_OK)  # root could read it whatever its mode
    with pytest.raises(UserError, match="the folder cannot be read"):
        train_here(**settings, output=tmp_path)


@pytest.mark.parametrize(
    "name", ["adapter/README.md", "checkpoints/step-1/weights.safetensors", "metrics.jsonl", "predictions/step-0.jsonl"]
)
def test_overwrite_refuses_a_file_of_the_users_in_the_place_of_ours(finished, tmp_path, name):
    folder = RunFolder(shutil.copytree(finished, tmp_path / "run"))
    put(folder.path / name)
    with pytest.raises(UserError, match=f"{name} has changed since"):
        folder.check_free(TrainConfig(output=folder.path, overwrite=True))


def test_an_edited_config_can_be_run_and_stays_as_the_user_left_it(finished, train_here, tmp_path):
    recipe = shutil.copytree(finished, tmp_path / "run") / "config.yaml"
    edited = recipe.read_text().replace(str(finished), str(recipe.parent)).replace("steps: 1\n", "steps: 2  # mine\n")
    recipe.write_text(edited)
    settings = dict(read_recipe(recipe)) | {"overwrite": True}
    with pytest.raises(UserError, match=r"config\.yaml has changed since"):
        train_here(**settings | {"lr": 0.5})
    train_here(**settings)
    assert len(RunFolder(recipe.parent).history()) == 2 and recipe.read_text() == edited
