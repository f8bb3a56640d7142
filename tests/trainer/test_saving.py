"""What `RAFTTrainer` saves is what the commands need."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import transformers as hf
from PIL import Image

from raft_fast import UserError, evaluate
from raft_fast.batch.task import Task
from raft_fast.cli import run_command
from raft_fast.store.recipes import read_recipe
from reference import tiny
from tests.launching import read_lines
from tests.trainer.test_transformers_trainer import ONE_SGD_STEP, trainer_of


def test_the_commands_take_an_adapter_or_a_checkpoint_with_no_other_flag(tiny_model, tmp_path):
    for seed, name in enumerate(("red", "blue")):
        (tmp_path / "photos" / name).mkdir(parents=True)
        tiny.save_image(tmp_path / "photos" / name / "1.png", 300, 200, seed)
    settings = {"objective": "sft", "question": "Which colour?", "max_image_tokens": 4}
    trainer = trainer_of(tiny_model("qwen2_5_vl"), "photos", settings, save_strategy="steps", **ONE_SGD_STEP)
    trainer.train()
    trainer.save_model("saved")
    loss = trainer.evaluate()["eval_sft_loss"]
    trained = trainer.data_collator.encoder.prompt(trainer.train_dataset[0])

    for folder in map(Path, ("saved", "out/checkpoint-1")):
        task = Task.load(folder)
        assert (task.question, task.choices) == ("Which colour?", ("blue", "red"))
        processor = hf.AutoProcessor.from_pretrained(folder)
        inputs = processor(text=[processor.image_token], images=[Image.open("photos/red/1.png")])
        assert len(inputs["input_ids"][0]) == len(trained.image_slots[0]) <= 4
        assert "Which colour?" in (folder / "README.md").read_text()
        recipe = read_recipe(folder / "recipe.yaml")
        assert (recipe.lr, recipe.batch_size, recipe.steps, recipe.train_vision) == (1, 6, 1, False)

    evaluate(adapter="out/checkpoint-1", data="photos", output="scores", generate=False)
    logprobs = [row["answer_logprob"] for row in read_lines(tmp_path / "scores/predictions.jsonl")]
    assert -sum(logprobs) / 2 == pytest.approx(loss, rel=1e-4)
    assert run_command("export", ["--adapter", "saved", "--output", "merged"]) == 0
    assert Task.load(Path("merged")).choices == ("blue", "red")


def test_saving_twice_works_and_replaces_no_file_of_the_users(tiny_model):
    trainer = trainer_of(tiny_model("llama"), tiny.rows([[]] * 2))
    trainer.save_model("saved")
    card = Path("saved/README.md").read_text()
    trainer.save_model("saved")
    assert Path("saved/README.md").read_text() == card

    Path("saved/README.md").write_text("My notes.")
    trainer.save_model("saved")
    assert "My notes." in Path("saved/README.md").read_text()
    Path("saved/recipe.yaml").write_text("mine: 1")
    with pytest.raises(UserError, match=r"recipe\.yaml has changed"):
        trainer.save_model("saved")
    assert Path("saved/recipe.yaml").read_text() == "mine: 1"


def test_what_goes_to_the_hub_holds_no_path_and_no_record_of_the_rows(tiny_model, tmp_path, monkeypatch):
    data = tiny.write_rows(tmp_path, tiny.rows([[]] * 2))
    trainer = trainer_of(tiny_model("llama"), data, {"startup_check": False})
    trainer.save_model()
    assert Path("out/trained_on.json").exists()
    hub = mock.Mock()
    monkeypatch.setattr("transformers.trainer.hf_api", lambda: hub)
    trainer.save_model("out/final")
    with pytest.raises(UserError, match="final holds local paths"):
        trainer.push_to_hub()
    hub.upload_folder.assert_not_called()
    trainer.save_model("out/final")
    trainer.push_to_hub()
    pushed = Path(hub.upload_folder.call_args.kwargs["folder_path"])
    assert {"task.json", "recipe.yaml", "adapter_config.json"} < {path.name for path in pushed.iterdir()}
    assert not (pushed / "trained_on.json").exists() and not (pushed / "training_args.bin").exists()
    for path in filter(Path.is_file, pushed.rglob("*")):
        assert bytes(tmp_path.parent) not in path.read_bytes(), path


def test_a_resumed_run_goes_on_as_its_checkpoint_was_trained(tiny_model):
    rows = tiny.rows([[]] * 5)
    rows[0]["negatives"] += [f"It is {n} doors." for n in range(5)]

    def trained(checkpoint):
        arguments = {"max_steps": 5, "gradient_accumulation_steps": 1, "save_strategy": "steps", "save_steps": 4}
        trainer = trainer_of(tiny_model("llama"), rows, {"startup_check": False}, learning_rate=1e-2, **arguments)
        trainer.train(checkpoint)
        return trainer

    whole = trained(None)
    shutil.copytree("out/checkpoint-4", "older")
    assert trained("older").state.log_history[4] == pytest.approx(whole.state.log_history[4])

    for name in ("task.json", "recipe.yaml"):  # earlier releases saved neither, and left out rows without a pair
        Path("older", name).unlink()
    resumed = trained("older")
    assert len(resumed.train_dataset) == 4
    assert Task.load(Path("out/checkpoint-5")).template.framing == "prompt"
