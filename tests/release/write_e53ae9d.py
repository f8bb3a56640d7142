"""Wrote `e53ae9d/` with the code of that release. The files are kept as written: never write them with later code.

git worktree add --detach ../release e53ae9d
PYTHONPATH=../release:../release/kernels python tests/release/write_e53ae9d.py
"""

import json
import os
import shutil
import threading
from http.server import HTTPServer
from pathlib import Path
from unittest import mock

import surface
from commands_of_e53ae9d import COMPARE, EVAL, PREDICT, PREPARE, REPORT, SAMPLE, SERVED, TRAIN
from write_a6300dc import HERE, ROOT, Teacher, losses, run, run_until, write_lines

from raft_fast.cli import COMMANDS


def run_until_two_replies(command):
    from raft_fast.evaluation.journal import Journal  # only that release has it

    add = Journal.add

    def interrupted(self, rows, replies):
        add(self, rows[:2], replies[:2])
        if len(self._replies) == 2:
            raise KeyboardInterrupt

    with mock.patch.object(Journal, "add", interrupted):
        run(command, status=130)


def write_inputs():
    rows = []
    for index in range(14):
        answer, wrong = ("even", "odd") if index % 2 == 0 else ("odd", "even")
        row = {"question": f"What is {index}?", "choices": ["even", "odd"], "answer": answer}
        rows.append(row | {"positives": [f"So it is {answer}."], "negatives": [f"So it is {wrong}."]})
    write_lines("train.jsonl", rows[:10])
    write_lines("test.jsonl", rows[10:])
    Path("labels.csv").write_text("text,label\n" + "".join(f"{row['question']},{row['answer']}\n" for row in rows[:6]))


def main():
    ROOT.mkdir()
    os.chdir(ROOT)
    shutil.copytree(HERE / "v0.1.0/model", "model")
    write_inputs()
    Path("flags.json").write_text(json.dumps({name: surface.flags(name) for name in COMMANDS}) + "\n")
    run(PREPARE)
    run(SAMPLE)

    unbroken = {}
    for name, command in TRAIN.items():
        run(f"{command} --output unbroken/{name}")
        unbroken[name] = losses(f"unbroken/{name}")
        run_until(f"{command} --output {name}", name, step=2)
    run(f"{COMPARE} --output unbroken/comparison")
    unbroken["comparison"] = json.loads(Path("unbroken/comparison/comparison.json").read_bytes())["results"]
    unbroken["sft"] = losses("unbroken/comparison/runs/sft/seed-0")
    run_until(f"{COMPARE} --output comparison", "sft/seed-0", step=1)

    run(f"{TRAIN['labels']} --output finished")
    run(f"{EVAL} --output evaluation")
    run(f"{PREDICT} --output predictions.jsonl")
    run(REPORT)
    run_until_two_replies(f"{EVAL} --output half-evaluated")
    run_until_two_replies(f"{PREDICT} --output half-predicted.jsonl")
    with HTTPServer(("127.0.0.1", 0), Teacher) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        unbroken["base_url"] = f"http://127.0.0.1:{server.server_port}/v1"
        run_until_two_replies(f"{SERVED} --base-url {unbroken['base_url']}")
        server.shutdown()
    Path("unbroken.json").write_text(json.dumps(unbroken, indent=1) + "\n")

    for name in ("unbroken", "model"):
        shutil.rmtree(name)
    shutil.move(ROOT, HERE / "e53ae9d")


if __name__ == "__main__":
    main()
