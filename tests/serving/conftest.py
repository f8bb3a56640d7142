import pytest

from raft_fast.cli import run_command
from reference import tiny
from tests.launching import flags
from tests.teacher.conftest import server  # noqa: F401

QUESTION = "Which ````` colour?\n\n# <img src=x> [a](b)\nJSON\n'\"$(no)"


@pytest.fixture(scope="session")
def classifier(tiny_model, train_here, evaluate_here, tmp_path_factory):
    """A folder with photos, a run that was trained and evaluated on them, and its export.

    The photos are larger than training allowed. The test rows hold one training photo, and a class that it lacks.
    """
    folder = tmp_path_factory.mktemp("classifier")
    seeds = {"train/red/a": 0, "train/tan/b": 1, "test/red/a": 0, "test/tan/c": 2, "test/blue/d": 3, "test/blue/e": 4}
    for name, seed in seeds.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        tiny.save_image(folder / f"{name}.png", 112, 84, seed)
    settings = {"model": str(tiny_model("qwen2_5_vl")[0]), "data": folder / "train", "question": QUESTION}
    settings |= {"eval_data": folder / "train", "objective": "sft", "steps": 2, "batch_size": 2, "max_new_tokens": 2}
    train_here(**settings, output=folder / "run", max_image_tokens=4, startup_check=False)
    evaluate_here(
        "--no-startup-check",
        adapter=folder / "run/adapter",
        data=folder / "test",
        output=folder / "run/test",
        decode="free",
    )
    (folder / "train").rename(folder / "moved")
    assert run_command("export", flags({"adapter": folder / "run/adapter", "output": folder / "merged"})) == 0
    return folder
