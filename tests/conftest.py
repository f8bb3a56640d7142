import functools
import gc
import json
import logging
import os
import re
from pathlib import Path

import pytest
import torch
from hypothesis import settings

gc.set_threshold(200_000)  # new objects between collections. Python's 700 suits a far smaller heap
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any is imported
    from tests.interpreter import speed_up_the_interpreter

    speed_up_the_interpreter()
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # so that --precision auto is float32 on every CPU, in child processes too
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # or inductor starts a process to try each of the CPU's instruction sets

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@functools.cache
def group_of(path):
    """A file's tests share a worker and its fixtures. So do all files that launch runs, for their one fork server."""
    return "launches" if re.search("victims|launch_warm|launch\\(", path.read_text()) else path.stem


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    has_gpu = torch.cuda.is_available()
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item.path)))
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def shortcuts():
    from tests.shortcuts import take_shortcuts

    take_shortcuts()


@pytest.fixture(autouse=True)
def forget_the_commands_logging():
    """A command's handler writes to the output of the test that ran it, which is closed afterwards."""
    yield
    logger = logging.getLogger("raft_fast")
    logger.handlers.clear()
    logger.setLevel(logging.NOTSET)
    logger.propagate = True


@pytest.fixture(autouse=True)
def spare_the_garbage_collector():
    """DeepSpeed collects garbage several times as it starts, and would walk all that the libraries hold."""
    gc.collect()  # walks only what the last test made. Frozen, such garbage would add up until a fork fails
    gc.freeze()


@pytest.fixture(autouse=True)
def restore_the_stock_linear(monkeypatch):
    """A sharded run leaves DeepSpeed's in its place, which would slow every later test and serve in its reference."""
    monkeypatch.setattr(torch.nn.functional, "linear", torch._C._nn.linear)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """family -> the folders of a tiny model and of a random adapter for it."""
    from reference import tiny, tiny_others, trainer

    @functools.cache
    def saved(family):
        model = (tiny_others if family in tiny_others.BUILDERS else tiny).save_model(
            family, tmp_path_factory.mktemp(family)
        )
        return model, trainer.save_random_adapter(model, tmp_path_factory.mktemp(f"{family}-adapter"))

    return saved


@pytest.fixture(scope="session")
def real_inputs():
    """A folder with Qwen's tokenizer files, which their licence keeps out of this repository."""
    if not (folder := os.environ.get("RAFT_FAST_TEST_INPUTS")):
        pytest.skip("set RAFT_FAST_TEST_INPUTS to a folder that holds qwen2_5_vl_processor/ and qwen3_tokenizer/")
    return Path(folder)


@pytest.fixture(scope="session")
def ranks():
    from raft_fast.engine.ranks import join_ranks

    with join_ranks() as joined:
        yield joined


@pytest.fixture(scope="session")
def train_here(ranks):
    """Trains in the test's own process, as the only rank."""
    from raft_fast.commands.inputs import read_inputs
    from raft_fast.commands.train import train
    from raft_fast.config import TrainConfig

    def run(**settings):
        config = TrainConfig(**settings)
        train(config, read_inputs(config), ranks)

    return run


@pytest.fixture(scope="session")
def evaluate_here(ranks):
    """Takes flags, and returns the metrics and the predictions."""
    from raft_fast.cli import parse
    from raft_fast.commands.eval import evaluate, read_eval_inputs
    from tests.launching import flags, read_lines

    def run(*switches, **settings):
        config = parse("eval", [*flags({"precision": "float32"} | settings), *switches])
        evaluate(config, read_eval_inputs(config), ranks)
        return json.loads((config.output / "metrics.json").read_text()), read_lines(config.output / "predictions.jsonl")

    return run
