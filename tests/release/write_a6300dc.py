"""Wrote `a6300dc/` with the code of that release. The files are kept as written: never write them with later code.

git worktree add --detach ../release a6300dc
PYTHONPATH=../release:../release/kernels python tests/release/write_a6300dc.py
"""

import json
import os
import re
import shutil
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest import mock

import surface
from commands_of_a6300dc import COMPARE, EVAL, PREDICT, PREPARE, REPORT, SAMPLE, TRAIN
from raft_fast.training.run_folder import RunFolder

import raft_fast
from raft_fast.cli import COMMANDS, run_command

HERE = Path(__file__).resolve().parent
ROOT = Path("/tmp/raft-fast-release")  # the files hold absolute paths, so they are written in a neutral place


class Teacher(BaseHTTPRequestHandler):
    """Says 4, unless the prompt has a hint."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        hinted = re.search(r"\b[45]\b", json.dumps(request["messages"]).rpartition("B. 5")[2])
        text = (
            f"<think>I count the legs one by one, front and back.</think><answer>{hinted[0] if hinted else 4}</answer>"
        )
        choices = [{"message": {"content": text}, "finish_reason": "stop"}] * request.get("n", 1)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": choices, "usage": {"prompt_tokens": 9}}).encode())


def run(command, status=0):
    name, *flags = command.split()
    assert run_command(name, flags) == status, command


def run_until(command, folder, step):
    append = RunFolder.append_metrics

    def stopping(self, metrics):
        append(self, metrics)
        if self.path.match(folder) and metrics["step"] == step:
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(RunFolder, "append_metrics", stopping):
        run(command, status=143)


def write_lines(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_inputs():
    rows = []
    for index in range(9):
        answer, wrong = ("even", "odd") if index % 2 == 0 else ("odd", "even")
        row = {"question": f"What is {index}?", "choices": ["even", "odd"], "answer": answer}
        rows.append(row | {"positives": [f"So it is {answer}."], "negatives": [f"So it is {wrong}."]})
    del rows[4]["negatives"]  # `train` left such a row out by default, and `compare` kept it
    write_lines("train.jsonl", rows[:5])
    write_lines("test.jsonl", rows[5:])
    write_lines("questions.jsonl", [{"question": "How many legs?", "choices": ["4", "5"], "answer": "4"}])
    choices = {"label": ["A", "B"], "text": ["even", "odd"]}
    published = [
        {"id": str(index), "question": f"{index}?", "choices": choices, "answerKey": "A"} for index in range(4)
    ]
    Path("published").mkdir()
    write_lines("published/train_rand_split.jsonl", published[:2])
    write_lines("published/dev_rand_split.jsonl", published[2:])


def losses(run_folder):
    return [line["loss"] for line in RunFolder(Path(run_folder)).history()]


def main():
    release = Path(raft_fast.__file__).parents[1]
    assert not (release / "raft_fast/outputs.py").exists(), "PYTHONPATH must name a checkout of the release"
    ROOT.mkdir()
    os.chdir(ROOT)
    shutil.copytree(HERE / "v0.1.0/model", "model")
    shutil.copy(release / "launch/recipes/paper.yaml", "paper.yaml")
    write_inputs()
    Path("flags.json").write_text(json.dumps({name: surface.flags(name) for name in COMMANDS}) + "\n")

    run(PREPARE)
    with HTTPServer(("127.0.0.1", 0), Teacher) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        run(f"{SAMPLE} --base-url http://127.0.0.1:{server.server_port}/v1")
        server.shutdown()

    unbroken = {}
    for name, command in TRAIN.items():
        run(f"{command} --output unbroken/{name}")
        unbroken[name] = losses(f"unbroken/{name}")
        run_until(f"{command} --output {name}", name, step=2)
    run(f"{COMPARE} --output unbroken/comparison")
    unbroken["comparison"] = json.loads(Path("unbroken/comparison/comparison.json").read_bytes())["results"]
    unbroken["runs"] = {name: losses(f"unbroken/comparison/runs/{name}/seed-1") for name in ("sft", "raft-0.5")}
    run_until(f"{COMPARE} --output comparison", "sft/seed-1", step=1)
    Path("unbroken.json").write_text(json.dumps(unbroken, indent=1) + "\n")
    for command in (PREDICT, EVAL, REPORT):
        run(command)

    for name in ("unbroken", "model"):
        shutil.rmtree(name)
    Path("paper.yaml").unlink()
    shutil.move(ROOT, HERE / "a6300dc")


if __name__ == "__main__":
    main()
