"""A stored result is good for the same content, wherever its files are, and for no other."""

import os
import shutil

import pytest

from raft_fast.commands.comparison.settings import CompareConfig
from raft_fast.commands.predict import PredictConfig
from raft_fast.config import Affects, TrainConfig
from raft_fast.store import files
from raft_fast.store.fingerprints import changes, fingerprint, of_adapter, of_model
from raft_fast.store.migration import upgraded
from tests.launching import ROOT

STORED = ROOT / "tests/release/v0.1.0"


def of(folder):
    paths = {"adapter": folder / "adapter", "chat_template": folder / "template.jinja"}
    config = TrainConfig(model=str(folder / "model"), matcher=f"{folder}/match.py:same", **paths)
    return fingerprint(config, config.affecting(Affects.MODEL | Affects.VERDICTS))


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(STORED / "model", tmp_path / "here/model")
    shutil.copytree(STORED / "finished/adapter", tmp_path / "here/adapter")
    for name in ("template.jinja", "match.py"):
        (tmp_path / "here" / name).write_text("text")
    return tmp_path / "here"


def change_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("model/model.safetensors", "--model"),
        ("model/config.json", "--model"),
        ("model/tokenizer.json", "--model"),
        ("model/chat_template.jinja", "--model"),
        ("adapter/adapter_model.safetensors", "--adapter"),
        ("adapter/adapter_config.json", "--adapter"),
        ("template.jinja", "--chat-template"),
        ("match.py", "--matcher"),
    ],
)
def test_a_changed_file_is_named_by_its_flag(folder, name, flag):
    stored = of(folder)
    change_last_byte(folder / name)
    [line] = changes(stored, of(folder))
    assert line.startswith(f"{flag} ") and "other content" in line


def test_files_may_move_unless_only_their_names_were_stored(folder):
    stored = of(folder)
    by_name = {name: value for name, value in stored.items() if not name.endswith("_checksum")}
    assert changes(by_name, of(folder)) == []
    moved = folder.rename(folder.with_name("there"))
    (moved / "model/README.md").write_text("notes")
    assert changes(stored, of(moved)) == []
    assert [line.split()[0] for line in changes(by_name, of(moved))] == ["--model", "--chat-template", "--matcher"]


def test_only_the_code_that_a_model_runs_counts(folder):
    model = folder / "model"
    stored = of(folder)
    for script in ("model/try_it.py", "adapter/try_it.py", "model/parts.py"):
        (folder / script).write_text("print()")
    (model / "modeling.py").write_text("from .parts import Layer")
    assert changes(stored, of(folder)) == []

    (model / "config.json").write_text('{"auto_map": {"AutoModel": "modeling.Model"}}')
    for script, n_changes in (("try_it.py", 0), ("parts.py", 1), ("modeling.py", 1)):
        stored = of(folder)
        (model / script).write_text("print(1)")
        assert len(changes(stored, of(folder))) == n_changes


def test_a_stored_checksum_that_covered_every_script_is_still_good(folder):
    model, adapter = str(folder / "model"), folder / "adapter"
    for script in ("model/try_it.py", "adapter/try_it.py"):
        (folder / script).write_text("print()")
    then = {"model_checksum": of_model(model, "every script"), "adapter_checksum": of_adapter(adapter, "every script")}
    assert len(changes(of(folder) | then, of(folder))) == 2
    assert changes(of(folder) | upgraded(then, model, adapter), of(folder)) == []


@pytest.mark.parametrize("kind", [TrainConfig, CompareConfig, PredictConfig])
def test_every_setting_declares_one_thing_that_it_affects(kind):
    assert sorted(name for part in Affects for name in kind.affecting(part)) == sorted(kind.model_fields)
    assert {"output", "overwrite", "attention", "generation_batch_size"} <= set(kind.affecting(Affects.NOTHING))
    assert {"data", "columns"} <= set(kind.affecting(Affects.ROWS))


def test_a_hub_name_has_the_checksum_of_its_folder_and_its_weights_are_not_read(tmp_path, monkeypatch):
    snapshot = shutil.copytree(STORED / "model", tmp_path / "models--a--b/snapshots" / ("0" * 40))
    (tmp_path / "models--a--b/refs").mkdir()
    (tmp_path / "models--a--b/refs/main").write_text(snapshot.name)
    blob = tmp_path / "models--a--b/blobs" / files.checksum(snapshot / "model.safetensors")
    blob.parent.mkdir()
    blob.touch()
    (snapshot / "model.safetensors").unlink()
    (snapshot / "model.safetensors").symlink_to(f"../../blobs/{blob.name}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert of_model("a/b") == of_model(str(STORED / "model"))


def test_each_shard_counts_and_a_large_one_is_read_again_only_once_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(files, "_LARGE_FILE", 4)
    read, checksum = [], files.checksum
    monkeypatch.setattr(files, "checksum", lambda path: read.append(path.name) or checksum(path))
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "one", "b": "two"}}')
    for name in ("one", "two"):
        (tmp_path / name).write_text("weights")
        os.utime(tmp_path / name, (0, 0))
    first = of_model(str(tmp_path))
    assert of_model(str(tmp_path)) == first and sorted(read) == ["one", "two"]
    change_last_byte(tmp_path / "two")
    assert of_model(str(tmp_path)) != first and read[2:] == ["two"]
