import json
import shutil
from collections import Counter

import pytest
import torch
import transformers as hf

from raft_fast.cli import run_command
from reference import tiny
from reference.trainer import PlainRaft
from tests.launching import flags, read_lines


def completions(output):
    return [
        completion
        for line in read_lines(output.with_suffix(".jsonl.completions"))
        for completion in line["completions"]
    ]


def test_samples_follow_the_models_distribution_whatever_its_own_settings_say(tiny_model, tmp_path):
    """With top_k = 1, as Qwen2.5-VL has it, or with transformers' default of 50, rarer tokens would never come."""
    model = shutil.copytree(tiny_model("qwen2_5_vl")[0], tmp_path / "model")
    (model / "generation_config.json").write_text(
        json.dumps({"do_sample": True, "top_k": 1, "repetition_penalty": 9.0})
    )
    row = {"question": "What is it?", "answer": "red", "images": ["a.png"]}
    (tmp_path / "template").write_text("{question}")
    settings = {"data": tiny.write_rows(tmp_path, [row]), "teacher": model, "output": tmp_path / "out.jsonl"}
    settings |= {"template": tmp_path / "template", "max_tokens": 1, "temperature": 2, "batch_size": 200}
    for k in (200, 1200):  # the second run must not repeat the first
        assert run_command("sample", flags(settings | {"k": k, "precision": "float32"})) == 0
    texts = [completion["text"] for completion in completions(settings["output"])]
    assert len(texts) == 1200 and texts[:200] != texts[200:400]

    plain = PlainRaft(model, tiny_model("qwen2_5_vl")[1], settings["data"])
    with plain.model.disable_adapter(), torch.no_grad():
        probabilities = (plain.model(**plain.inputs(row, row["question"])).logits[0, -1] / 2).softmax(0)
    expected = Counter()
    for token, probability in enumerate(probabilities.tolist()):
        expected[plain.processor.decode([token], skip_special_tokens=True).strip()] += probability * 1200
    found = Counter(texts)
    chi_squared = sum((found[text] - count) ** 2 / count for text, count in expected.items())
    assert chi_squared < len(expected) + 4 * (2 * len(expected)) ** 0.5


def test_completions_do_not_depend_on_the_batch_size_or_on_a_resume(tiny_model, tmp_path):
    settings = {"data": tiny.write_rows(tmp_path, tiny.rows([[], []])), "teacher": tiny_model("qwen2")[0]}
    settings |= {"max_tokens": 6, "precision": "float32"}
    whole, resumed = tmp_path / "whole.jsonl", tmp_path / "resumed.jsonl"
    assert run_command("sample", flags(settings | {"output": whole, "k": 5})) == 0
    for k, batch_size in ((2, 3), (5, 2)):
        assert run_command("sample", flags(settings | {"output": resumed, "k": k, "batch_size": batch_size})) == 0
    texts = [sorted(completion["text"] for completion in completions(output)) for output in (whole, resumed)]
    assert texts[0] == texts[1] and len(set(texts[0])) == 10


def test_a_text_model_outside_the_fast_path_can_teach(tmp_path):
    tokenizer = tiny.tokenizer()
    hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=1)).save_pretrained(
        tmp_path
    )
    tokenizer.save_pretrained(tmp_path)
    settings = {
        "data": tiny.write_rows(tmp_path, tiny.rows([[], []])),
        "teacher": tmp_path,
        "output": tmp_path / "o.jsonl",
    }
    assert run_command("sample", flags(settings | {"k": 3, "max_tokens": 5, "batch_size": 4})) == 0
    assert len({completion["text"] for completion in completions(settings["output"])}) == 6


def test_a_vision_model_without_a_family_file_teaches_from_its_images(tiny_model, tmp_path):
    folders, data = tiny_model("llava"), tiny.write_rows(tmp_path, tiny.rows([["a.png"], ["b.png", "c.png"]]))
    (tmp_path / "template").write_text("{question}")
    settings = {"data": data, "teacher": folders[0], "output": tmp_path / "o.jsonl", "template": tmp_path / "template"}
    assert (
        run_command("sample", flags(settings | {"k": 1, "max_tokens": 6, "top_p": 1e-6, "precision": "float32"})) == 0
    )
    plain = PlainRaft(*folders, data)
    with plain.model.disable_adapter():
        expected = [plain.generate(row, row["question"], 6)[0] for row in plain.rows]
    assert sorted(completion["text"] for completion in completions(settings["output"])) == sorted(expected)


@pytest.mark.parametrize(
    ("teacher", "message"), [("llama", "rows.jsonl:1: the row has images"), (None, "pass --base-url")]
)
def test_a_teacher_that_cannot_do_the_job_says_why(tiny_model, tmp_path, capsys, teacher, message):
    settings = {"data": tiny.write_rows(tmp_path, tiny.rows([["a.png"]])), "output": tmp_path / "o.jsonl"}
    assert run_command("sample", flags(settings | {"teacher": tiny_model(teacher)[0] if teacher else tmp_path})) == 1
    assert message in capsys.readouterr().err
