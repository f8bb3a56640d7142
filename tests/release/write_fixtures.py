"""Wrote `v0.1.0/` with the code of that release. The files are kept as written: never write them with later code.

git worktree add --detach ../release 65cfce4
PYTHONPATH=../release:../release/kernels python tests/release/write_fixtures.py
"""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import surface

import raft_fast
from reference import tiny

FIXTURES = Path(__file__).resolve().parent / "v0.1.0"
ROOT = Path("/tmp/raft-fast-release")  # the files hold absolute paths, so they are written in a neutral place

TRAIN = (
    "train --model model --data rows.jsonl --eval-data rows.jsonl --steps 4 --batch-size 2 --lr 1e-3 --beta 0.5 "
    "--lora-rank 2 --lora-targets q_proj down_proj --max-new-tokens 4 --precision float32 --instruction Think."
)
STOP_AFTER_STEP_2 = """
import signal
from raft_fast.training.run_folder import RunFolder
append = RunFolder.append_metrics
RunFolder.append_metrics = lambda self, row: (append(self, row), row["step"] == 2 and signal.raise_signal(15))
"""
QUESTIONS = [
    {"question": "Où est 2 + 2?", "answer": "4", "system": "Be brief.", "history": [["1 + 1?", "2"]]},
    {"question": "How many?", "answer": "4", "choices": ["4", "5"], "images": ["a.png"]},
]


class Teacher(BaseHTTPRequestHandler):
    def do_POST(self):
        count = json.loads(self.rfile.read(int(self.headers["Content-Length"]))).get("n", 1)
        texts = [f"<think>Try {index}.</think><answer>{4 + index % 2}</answer>" for index in range(count)]
        choices = [{"message": {"content": text}, "finish_reason": "stop"} for text in texts]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": choices, "usage": {"prompt_tokens": 9}}).encode())


def run(arguments, before="", status=0):
    program = f"{before}\nimport sys; from raft_fast.cli import main; sys.exit(main())"
    paths = os.pathsep.join(str(Path(path).resolve()) for path in os.environ["PYTHONPATH"].split(os.pathsep))
    command = [sys.executable, "-c", program, *arguments.split()]
    assert subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": paths}).returncode == status


def write_json(name, value):
    (ROOT / name).write_text(json.dumps(value, indent=1) + "\n")


def main():
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=raft_fast.__path__[0], text=True)
    assert commit.startswith("65cfce4"), "PYTHONPATH must name a checkout of the release"
    ROOT.mkdir()
    write_json("kernels.json", surface.kernel_signatures())

    tiny.save_model("llama", ROOT / "model", hidden_size=32, num_attention_heads=2, num_key_value_heads=1)
    rows = tiny.rows([[]] * 4)
    rows[0] |= {"choices": [rows[0]["answer"], "a café"], "history": [["Ready?", "Yes."]]}
    for name, lines in (("rows.jsonl", rows), ("questions.jsonl", QUESTIONS)):
        (ROOT / name).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in lines), "utf-8")
    tiny.save_image(ROOT / "a.png", 8, 8, seed=0)

    run(f"{TRAIN} --output finished --save-every 99")
    run(f"{TRAIN} --output unfinished", STOP_AFTER_STEP_2, status=143)
    run("eval --adapter finished/adapter --data rows.jsonl --output evaluation --max-new-tokens 4 --precision float32")
    with HTTPServer(("127.0.0.1", 0), Teacher) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        run(f"sample --data questions.jsonl --output traces.jsonl --teacher sage --k 4 --base-url {url}")
        server.shutdown()
    shutil.rmtree(ROOT / "finished" / "checkpoints", ignore_errors=True)
    shutil.move(ROOT, FIXTURES)


if __name__ == "__main__":
    main()
