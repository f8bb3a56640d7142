import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from raft_fast.cli import run_command
from raft_fast.commands.eval import read_eval_inputs
from raft_fast.commands.inputs import read_inputs
from raft_fast.config import DataPaths, TrainConfig
from raft_fast.errors import UserError
from raft_fast.evaluation.settings import EvalConfig
from reference import tiny
from tests.launching import ROOT, flags

ROW = {"question": "?", "answer": "x", "positives": ["yy"], "negatives": ["zzz"]}


def test_the_dry_run_counts_and_shows(tiny_model, tmp_path, capsys):
    data = tiny.write_rows(tmp_path, [ROW | {"images": ["a.png"]}, {"question": "Why  so?", "answer": "x"}])
    held_out = [{"question": "why so?"}, {"question": "New?"}, {"question": "Other?", "images": ["a.png"]}]
    test = tiny.write_rows(tmp_path, [row | {"answer": "x"} for row in held_out], "test.jsonl")
    settings = {"data": data, "eval_data": test, "model": tiny_model("qwen2_5_vl")[0], "steps": 3, "batch_size": 2}
    assert run_command("check", flags(settings | {"instruction": "!"})) == 0
    shown = capsys.readouterr().out
    assert "2 rows, 1 with images" in shown and "usable pairs: 1 rows" in shown
    assert "6.00 of the rows with a pair, 3.00 of all rows" in shown
    assert re.search(
        r"1 of 3 held-out rows ask the same .*test.jsonl:1 and .*rows.jsonl:2; 1 of 3 .* share an image", shown
    )
    assert "<|image_pad|>x8<|vision_end|>?<|im_end|>\n<|im_start|>assistant\n[[x<|im_end|>]]" in shown
    assert "?\n!<|im_end|>\n<|im_start|>assistant\n[[zzz<|im_end|>]]" in shown
    assert re.search(r"wrong trace( +4){4}\n", shown)

    lengths = [int(length) for length in re.findall(r": (\d+) tokens, \d+ scored", shown)]
    tokenizer = tiny.tokenizer(tiny.QWEN_SPECIALS)
    to_question = lengths[0] - len(tokenizer.encode("<|im_end|>\n<|im_start|>assistant\nx<|im_end|>"))
    separately = sum(lengths) - 3  # a last token is not run
    assert f"sharing: {separately - to_question - (lengths[1] - 3)} tokens run in place of {separately}," in shown


def test_json_rows_are_alone_on_stdout_and_need_no_heavy_library(tmp_path):
    data = tiny.write_rows(tmp_path, [{"prompt": "Où?", "completion": 0, "image": "a.png", "note": 1}])
    program = (
        "import sys; from raft_fast.cli import main; assert main() == 0;"
        "assert not {'torch', 'datasets', 'pyarrow', 'pandas'} & sys.modules.keys()"
    )
    command = [sys.executable, "-c", program, "check", "--data", data, "--json"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, check=True)
    assert json.loads(result.stdout) == {"id": "row-1", "question": "Où?", "answer": "0", "images": ["a.png"]}
    assert b"not used: 'note'" in result.stderr


def test_the_dry_run_lists_every_bad_row(tmp_path, capsys):
    data = tiny.write_rows(tmp_path, [ROW, *[{"question": "?"}] * 70])
    assert run_command("check", ["--data", str(data)]) == 1
    assert capsys.readouterr().err.count("'answer' is missing") == 70


def test_overlong_rows_are_reported_and_skipped_with_the_others(tiny_model, tmp_path):
    long_trace, long_question = ROW | {"negatives": ["z" * 600]}, ROW | {"question": "z" * 600}
    data = tiny.write_rows(tmp_path, [long_trace, {"question": "?"}, ROW])
    test = tiny.write_rows(tmp_path, [ROW, long_question], "test.jsonl")
    settings = {"model": str(tiny_model("llama")[0]), "output": tmp_path / "run"}
    training = settings | {"data": data, "eval_data": test}
    with pytest.raises(UserError, match=r"(?s)rows.jsonl:1: .*context of 512.*rows.jsonl:2: 'answer'.*test.jsonl:2: "):
        read_inputs(TrainConfig(**training))
    with pytest.raises(UserError, match=r"test\.jsonl:2: .*context of 512"):
        read_eval_inputs(EvalConfig(**settings, data=test))

    inputs = read_inputs(TrainConfig(**training, skip_bad_rows=True))
    assert [[row.id for row in rows] for rows in (inputs.training, inputs.held_out)] == [["row-3"], ["row-1"]]
    sft = read_inputs(TrainConfig(**training, skip_bad_rows=True, objective="sft"))
    assert [row.id for row in sft.training] == ["row-1", "row-3"]  # its traces are never run


def test_a_model_that_does_not_load_is_no_bad_row(tmp_path):
    data = tiny.write_rows(tmp_path, [ROW, ROW])
    with pytest.raises(UserError, match=r"^cannot load the model"):
        read_inputs(TrainConfig(data=data, model=str(tmp_path), output=tmp_path / "run", skip_bad_rows=True))


@pytest.mark.parametrize("between", [[], ["--data"]])
def test_several_files_are_read_and_a_row_is_shown_whole(tmp_path, capsys, between):
    row = {"system": "Be.", "context": "Rain.", "images": ["a.png"], "negatives": ["Hm. <answer>x</answer>"]}
    first, second = (str(tiny.write_rows(tmp_path, [ROW | row], name)) for name in ("a.jsonl", "b.jsonl"))
    assert run_command("check", ["--data", first, *between, second]) == 0
    shown = capsys.readouterr().out
    assert f"{first}, {second}: 2 rows" in shown and "a.jsonl:1, have traces whose final answer" in shown
    assert (
        f"--- system\nBe.\n--- user\n[image {tmp_path}/a.png]\nRain.\n\n?\n--- answer\nx\n--- right trace\nyy" in shown
    )


def test_data_paths_are_stored_as_they_are_written():
    paths = TypeAdapter(DataPaths)
    for written in ("a.csv", ["a.csv", "b.csv"]):
        assert paths.dump_python(paths.validate_python(written), mode="json") == written
    assert paths.validate_python(Path("a.csv")) == (Path("a.csv"),)


def test_the_chat_template_of_training_is_taken(tiny_model, tmp_path, capsys):
    template = tmp_path / "mine.jinja"
    template.write_text("Mine: " + tiny.CHATML)
    settings = {"data": tiny.write_rows(tmp_path, [ROW]), "model": tiny_model("qwen2")[0], "chat_template": template}
    assert run_command("check", flags(settings)) == 0
    assert "Mine: <|im_start|>user" in capsys.readouterr().out


@pytest.mark.parametrize("has_model", [False, True])
def test_a_text_is_shown_after_the_question_that_all_rows_share(tiny_model, tmp_path, capsys, has_model):
    data = tiny.write_rows(tmp_path, [{"text": "It is late.", "label": "delay"}])
    model = ["--model", str(tiny_model("llama")[0])] if has_model else []
    assert run_command("check", ["--data", str(data), "--question", "Why?", *model]) == 0
    assert "Why?\n\nIt is late." in capsys.readouterr().out
