"""The bundled example: a generated toy task, and a recipe small enough for two CPU cores.

Each picture is a badge, one coloured shape, and its colour decides which of four guilds wears it. The prompt does not
give the rule. The traces come from a template, not from a teacher: a wrong one names the wrong guild.
The task shows that training works. It says nothing of how RAFT compares with SFT.
"""

import io
import random
from pathlib import Path

from raft_fast.config import TrainConfig
from raft_fast.store.files import json_lines
from raft_fast.store.outputs import Outputs

RECIPE = TrainConfig(
    model="HuggingFaceTB/SmolVLM-256M-Instruct",
    output=Path("runs/demo"),
    steps=36,
    batch_size=4,
    lr=1e-3,
    lora_alpha=16,
    beta=1.0,  # the run is too short for the paper's 0.001 to show
    max_image_tokens=64,
)

_OUTPUTS = Outputs("train")
_GUILDS = {"red": "Fire", "green": "Forest", "blue": "Sea", "yellow": "Sun"}
_INKS = {"red": (215, 35, 35), "green": (35, 160, 60), "blue": (35, 75, 215), "yellow": (240, 215, 30)}
_SIDES = {"circle": 60, "square": 4, "triangle": 3}
_SIZE = 128


def _badge(colour: str, shape: str, rng: random.Random) -> bytes:
    from PIL import Image, ImageDraw  # not at the top, where --help would wait for it

    image = Image.new("RGB", (_SIZE, _SIZE), (rng.randint(215, 255),) * 3)
    radius = rng.randint(34, 52)
    x, y = (rng.randint(radius, _SIZE - radius) for _ in range(2))
    ink = tuple(channel + rng.randint(-15, 15) for channel in _INKS[colour])
    ImageDraw.Draw(image).regular_polygon((x, y, radius), _SIDES[shape], rotation=rng.randint(-10, 10), fill=ink)
    png = io.BytesIO()
    image.save(png, "PNG")
    return png.getvalue()


def _write_split(folder: Path, split: str, count: int) -> Path:
    rng = random.Random(split)
    rows = []
    for index in range(count):
        colour, shape = list(_GUILDS)[index % len(_GUILDS)], list(_SIDES)[index % len(_SIDES)]
        name = f"{split}-{index}"
        _OUTPUTS.commit({folder / f"{name}.png": _badge(colour, shape, rng)})
        traces = {guild: f"A {colour} {shape}, so the {guild}." for guild in _GUILDS.values()}
        row = {
            "id": name,
            "images": [f"{name}.png"],
            "question": "Which guild wears this badge?",
            "choices": sorted(_GUILDS.values()),
            "answer": _GUILDS[colour],
            "positives": [traces.pop(_GUILDS[colour])],
            "negatives": list(traces.values()),
        }
        rows.append(row)
    _OUTPUTS.commit({folder / f"{split}.jsonl": json_lines(rows)})
    return folder / f"{split}.jsonl"


def with_demo_data(config: TrainConfig) -> TrainConfig:
    """Draws the badges into the run's folder, and points the configuration at them. All ranks draw the same."""
    folder = config.output / "badges"
    data, held_out = _write_split(folder, "train", 12), _write_split(folder, "held-out", 20)
    return config.model_copy(update={"data": (data,), "eval_data": config.eval_data or held_out})
