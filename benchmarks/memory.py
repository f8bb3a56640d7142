"""The memory plan beside the peak of torch's allocator, for short trainings on a GPU, one after another.

    python -m benchmarks.memory --model Qwen/Qwen2.5-VL-7B-Instruct cub "cub --quantize nf4" "long --batch-size 8"

A case is a shape of rows, and then any flags of `train`, in which ROWS stands for the file of those rows.
"""

import argparse
import json
import logging
import logging.handlers
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks import step_workloads
from benchmarks.step_workloads import Shape
from raft_fast.cli import parse
from raft_fast.commands import train
from raft_fast.engine.launcher import is_first_rank

SHAPES = step_workloads.SHAPES | {"long": Shape(None, 200, 4, 4000)}
_WORDS = ["the", "a", "bird", "wing", "tail", "red", "white", "short", "has", "with", "and", "not"]  # a token each
_TEMPLATE_TOKENS = 24
_TOKEN_PIXELS = 28
_N_ROWS = 32


def save_rows(shape: Shape, folder: Path) -> Path:
    """Saves rows that have about that shape with Qwen's tokenizer, and returns their file."""
    rng = np.random.default_rng(0)

    def text(n_tokens: int) -> str:
        return " ".join(rng.choice(_WORDS, n_tokens))

    lines = []
    for index in range(_N_ROWS):
        row = {
            "question": text(shape.text - _TEMPLATE_TOKENS),
            "answer": text(shape.answer - 1),
            "positives": [text(shape.trace - 1)],
            "negatives": [text(shape.trace - 1)],
        }
        if shape.image:
            rows, columns = shape.image
            image = Image.new("RGB", (_TOKEN_PIXELS * columns, _TOKEN_PIXELS * rows), (8 * index, 0, 0))
            image.save(folder / f"{index}.png")
            row["images"] = [f"{index}.png"]
        lines.append(json.dumps(row))
    (folder / "rows.jsonl").write_text("\n".join(lines))
    return folder / "rows.jsonl"


def measure(model: str, case: str, folder: Path) -> str:
    """Trains for two steps, and returns the case's row of the table."""
    shape, *flags = case.split()
    rows = str(save_rows(SHAPES[shape], folder))
    flags = [flag.replace("ROWS", rows) for flag in flags]
    config = parse("train", [f"--model={model}", f"--data={rows}", "--steps=2", f"--output={folder / 'run'}", *flags])

    log = logging.handlers.BufferingHandler(capacity=1000)
    logging.getLogger("raft_fast").handlers = [log]
    torch.cuda.reset_peak_memory_stats()
    train.run(config, show_progress=False)
    allocated = torch.cuda.max_memory_allocated() / 1e9
    reserved = torch.cuda.max_memory_reserved() / 1e9

    [plan] = [record.args for record in log.buffer if record.getMessage().startswith("plan:")]
    summary, planned, _ = plan  # type: ignore[misc]
    repeats = sum("ran out of memory" in record.getMessage() for record in log.buffer)
    figures = f"{planned:.2f} | {allocated:.2f} | {reserved:.2f} | {planned / allocated:.2f}"  # type: ignore[operator]
    return f"| {case} | {figures} | {repeats} | {summary} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--local_rank", help="set by deepspeed")
    parser.add_argument("cases", nargs="+", help=f"each starts with one of: {', '.join(SHAPES)}")
    options = parser.parse_args()
    logging.getLogger("raft_fast").setLevel(logging.INFO)
    if is_first_rank():
        print("| Case | Planned GB | Allocated | Reserved | Planned over allocated | Steps taken again | Plan |")
        print("| --- " * 7 + "|")
    for case in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            row = measure(options.model, case, Path(folder))
        if is_first_rank():
            print(row, flush=True)


if __name__ == "__main__":
    main()
