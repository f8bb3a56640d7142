"""Runs that are killed, damaged or changed, and then started again."""

import json
import shutil
import signal
from functools import partial

import pytest
from safetensors.torch import load_file

from raft_fast.store.run_folder import OUTPUTS
from reference import tiny
from tests.launching import read_lines
from tests.training import faults
from tests.training.faults import Fault, kill
from tests.training.victims import messages, outcome, recipe, run

# Each strikes the run that resumes from the one before.
KILLS = {
    "before the folder says whose it is": Fault(r"rename \.unfinished", kill),
    "before it holds its recipe": Fault(r"rename \.config", kill),
    "before the first checkpoint": Fault("write metrics", kill, nth=2),
    "with the first checkpoint all but in place": Fault(r"rename checkpoints/\.step-2", kill),
    "in mid-file": Fault(r"make checkpoints/\.step-3\.", faults.die_in_mid_file),
    "in validation": Fault("write predictions/step", kill),
    "while the folder is wound back": Fault("truncate validation_metrics", kill),
    "while an old checkpoint is removed": Fault(r"remove .*\.json$", kill, nth=2),
    "between the old best and the new": Fault(r"rename best/\.new.*/adapter_model", kill),
    "in a late epoch, with a best newer than the checkpoint": Fault("write metrics", kill),
    "after the last step": Fault(r"make checkpoints/\.step-8", kill),
    "while the adapter is written": Fault(r"write \.adapter\..*partial/\.raft-fast-manifest", kill),
}


@pytest.fixture(scope="module")
def settings(tiny_model, tmp_path_factory):
    return recipe(tiny_model, tmp_path_factory.mktemp("resuming")) | {"best_by": "log_likelihood"}


@pytest.fixture(scope="module")
def unbroken(settings):
    status, output = run(settings)
    assert status == 0, output
    return outcome(settings["output"])


@pytest.fixture(scope="module")
def killed_once(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed") / "run"
    assert run(settings | {"output": folder}, Fault("write metrics", kill, nth=6))[0] == -signal.SIGKILL
    return folder


@pytest.fixture
def killed(settings, killed_once, tmp_path):
    """The settings of a run that died after step 5, with checkpoints of steps 3 and 4."""
    return settings | {"output": shutil.copytree(killed_once, tmp_path / "run")}


def finish(settings, **options):
    status, output = run(settings, **options)
    assert status == 0, output
    return output


def test_a_run_killed_again_and_again_ends_bit_for_bit_as_an_unbroken_one(settings, unbroken, tmp_path):
    settings = settings | {"output": tmp_path / "run"}
    for moment, fault in KILLS.items():
        status, output = run(settings, fault)
        assert status in (-signal.SIGKILL, -signal.SIGXFSZ), f"{moment}: {output}"
        assert "damaged" not in output
    assert "after step 8 of 8" in finish(settings)
    assert outcome(settings["output"]) == unbroken
    assert [line["step"] for line in unbroken["metrics.jsonl"]] == list(range(1, 9))
    assert [line["step"] for line in unbroken["validation_metrics.jsonl"]] == [0, 3, 6, 8]


def test_dpo_with_images_keeps_its_reference_over_a_kill(tiny_model, tmp_path):
    settings = recipe(tiny_model, tmp_path, "qwen2_5_vl") | {"objective": "dpo", "steps": 4, "eval_every": 0}
    settings |= {"adapter": tiny_model("qwen2_5_vl")[1]}
    finish(unbroken := settings | {"output": tmp_path / "unbroken"})
    assert "scoring" in run(settings, Fault("write metrics", kill, nth=4))[1]
    output = finish(settings)
    assert "after step 2 of 4" in output and "scoring" not in output
    assert outcome(settings["output"]) == outcome(unbroken["output"])


def test_full_fine_tuning_resumes_and_its_checkpoints_leave_the_frozen_tower_out(tiny_model, tmp_path):
    settings = recipe(tiny_model, tmp_path, "qwen2_5_vl") | {"steps": 3, "eval_every": 0, "lora_dropout": 0}
    full = {"switches": ["--full-fine-tuning"]}
    finish(unbroken := settings | {"output": tmp_path / "unbroken"}, **full)
    run(settings, Fault("write metrics", kill, nth=3), **full)
    assert "after step 2 of 3" in finish(settings, **full)
    assert outcome(folder := settings["output"]) == outcome(unbroken["output"])
    assert (folder / "checkpoints/step-2/task.json").read_bytes() == (folder / "model/task.json").read_bytes()
    assert any("visual" in name for name in load_file(folder / "model/model.safetensors"))
    assert not any("visual" in name for path in folder.glob("checkpoints/*/*.safetensors") for name in load_file(path))


def test_a_run_goes_from_one_rank_to_two_and_back(settings, tmp_path):
    """Without dropout, which differs from rank to rank. With one example a step, a rank has none."""
    settings = settings | {"lora_dropout": 0, "batch_size": 1, "steps": 6, "lr": 1e-3, "eval_every": 0}
    finish(unbroken := settings | {"output": tmp_path / "unbroken"})
    settings |= {"output": tmp_path / "run"}
    run(settings, Fault("write metrics", kill, nth=3))
    assert "on 2 cpu rank" in run(settings, Fault(r"make checkpoints/\.step-6", kill), n_ranks=2)[1]
    assert "after step 4 of 6" in finish(settings)
    ours, theirs = (load_file(each["output"] / "adapter/adapter_model.safetensors") for each in (settings, unbroken))
    assert max((ours[name] - theirs[name]).abs().max() for name in theirs) < settings["lr"] / 100
    ours, theirs = (
        [line["loss"] for line in read_lines(each["output"] / "metrics.jsonl")] for each in (settings, unbroken)
    )
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_checkpoints_are_rotated_and_hold_no_frozen_weight_and_no_pickle(settings, unbroken):
    checkpoints = settings["output"] / "checkpoints"
    assert sorted(path.name for path in checkpoints.iterdir()) == ["step-6", "step-8"]
    assert json.loads((checkpoints / "step-8/checkpoint.json").read_text())["format_version"] == 1
    for path in filter(lambda path: path.is_file(), checkpoints.rglob("*")):
        if path.suffix == ".safetensors":
            assert all("lora_" in name for name in load_file(path))
        else:
            assert path.read_text()
    assert unbroken["checkpoints/step-8/adapter_model.safetensors"] == unbroken["adapter/adapter_model.safetensors"]


def test_without_a_flag_the_clock_brings_checkpoints(settings, tmp_path):
    settings = {name: settings[name] for name in ("model", "data", "steps", "batch_size")} | {"output": tmp_path}
    run(settings, Fault("write metrics", kill, nth=2))
    assert not (tmp_path / "checkpoints").exists()
    run(settings, Fault("write metrics", kill, nth=2), around=faults.minutes_passing_at_once)
    assert (tmp_path / "checkpoints/step-1").is_dir()


def test_tensorboard_shows_each_step_once(settings, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    settings = settings | {"output": tmp_path, "log_to": "tensorboard", "steps": 4, "eval_every": 0}
    run(settings, Fault(r"make checkpoints/\.step-4", partial(faults.limit_file_size, 20_000)))
    [first] = (tmp_path / "tensorboard").glob("events*")
    first.rename(first.with_name("events.out.tfevents.0"))  # they are read by name, which holds only whole seconds
    assert "after step 2 of 4" in finish(settings)
    board = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == [1, 2, 3, 4]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("optimizer.safetensors", flip_a_bit, "wrong checksum of optimizer.safetensors"),
        ("weights.safetensors", lambda path: path.unlink(), "weights.safetensors: No such file"),
        ("checkpoint.json", lambda path: path.write_bytes(bytes(99)), "checkpoint.json cannot be read"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_used(killed, unbroken, name, damage, cause):
    checkpoints = killed["output"] / "checkpoints"
    damage(checkpoints / "step-4" / name)
    output = finish(killed)
    assert f"step-4 is damaged: {cause}" in output and "after step 3 of 8" in output
    shutil.rmtree(checkpoints / "damaged-step-4")
    assert outcome(killed["output"]) == unbroken


def test_a_run_without_a_checkpoint_that_it_can_read_is_refused(killed):
    manifests = sorted(killed["output"].glob("checkpoints/*/checkpoint.json"))
    manifests[1].write_text('{"format_version": 2}')
    assert "has format 2, and this release reads 1" in messages(run(killed)[1])[0]
    for manifest in manifests:
        manifest.write_text("")
    status, output = run(killed)
    assert status == 1 and "every checkpoint" in messages(output)[0] and "--overwrite" in output


def test_moved_data_a_torn_line_and_overwrite_do_not_hinder_resuming(killed, unbroken, tmp_path):
    moved = shutil.copy(killed["data"], tmp_path / "moved.jsonl")
    with (killed["output"] / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    changed = {"data": moved, "eval_data": moved, "label": "mine", "micro_batch_tokens": 9999}
    assert "after step 4 of 8" in finish(killed | changed, switches=["--overwrite"])
    assert outcome(killed["output"]) == unbroken


def test_a_setting_that_is_newer_than_the_run_counts_as_its_default(killed):
    record = json.loads((path := killed["output"] / "unfinished.json").read_text())
    del record["settings"]["weight_decay"]
    OUTPUTS.commit({path: json.dumps(record).encode()})
    assert "--weight-decay was 0.0, and is now 0.5" in run(killed | {"weight_decay": 0.5})[1]
    assert "after step 4 of 8" in finish(killed)


def test_changed_settings_and_data_are_named_and_refused(killed, tmp_path):
    rows = read_lines(killed["data"])
    rows[4]["negatives"][1] = "No!"
    changed = killed | {"data": tiny.write_rows(tmp_path, rows), "lr": 0.02, "seed": 1}
    before = outcome(killed["output"])
    status, output = run(changed)
    assert status == 1 and len(messages(output)) == 1
    named = [line.split()[0] for line in output.splitlines() if ", and is now " in line]
    assert sorted(named) == ["--data", "--lr", "--seed"] and "--lr was 0.01, and is now 0.02" in output
    assert outcome(killed["output"]) == before
    finish(changed | {"steps": 1}, switches=["--overwrite"])
    assert [path.name for path in killed["output"].glob("checkpoints/*")] == ["step-1"]


def test_a_changed_image_or_starting_adapter_is_refused(tiny_model, tmp_path):
    adapter = shutil.copytree(tiny_model("qwen2_5_vl")[1], tmp_path / "start")
    settings = recipe(tiny_model, tmp_path, "qwen2_5_vl") | {"adapter": adapter}
    run(settings, Fault("write metrics", kill, nth=3))
    tiny.save_image(tmp_path / "a.png", 112, 56, seed=9)
    flip_a_bit(adapter / "adapter_model.safetensors")
    status, output = run(settings)
    assert status == 1 and all(f"\n  --{name} " in output for name in ("data", "eval-data", "adapter"))


def test_a_kill_just_after_the_adapter_leaves_a_finished_run(killed, unbroken):
    assert run(killed, Fault("remove unfinished.json", kill))[0] == -signal.SIGKILL
    assert "already holds a run" in messages(run(killed)[1])[0]
    assert outcome(killed["output"]) == unbroken | {"unfinished.json": None}


@pytest.mark.parametrize("name", ["metrics.jsonl", "checkpoints", "model"])
def test_files_that_no_unfinished_run_claims_are_left_alone(settings, tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert run(settings | {"output": tmp_path})[0] == 1
    assert (tmp_path / name).read_text() == "mine"


def test_a_full_disk_leaves_the_checkpoint_before(settings, unbroken, tmp_path):
    settings = settings | {"output": (folder := tmp_path / "run")}
    fault = Fault(r"make checkpoints/\.step-4", partial(faults.fill_disk, folder, 50_000))
    status, output = run(settings, fault, around=partial(faults.small_disk, folder))
    if status == faults.NOT_PERMITTED:
        pytest.skip("may not mount a tmpfs here")
    assert status == 1
    assert messages(output) == [f"error: cannot write {folder}/checkpoints/step-4: No space left on device"]
    assert f"{folder}/checkpoints/step-3 is intact" in output
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["step-2", "step-3"]
    finish(settings)
    assert outcome(folder) == unbroken


def test_a_model_that_has_moved_resumes_and_one_that_has_changed_is_refused(killed, unbroken, tmp_path):
    killed |= {"model": shutil.copytree(killed["model"], tmp_path / "moved")}
    flip_a_bit(weights := killed["model"] / "model.safetensors")
    status, output = run(killed)
    assert status == 1 and f"--model {killed['model']} has other content" in output
    flip_a_bit(weights)
    assert "after step 4 of 8" in finish(killed)
    assert outcome(killed["output"]) == unbroken
