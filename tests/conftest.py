import functools
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any is imported

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """family -> the folders of a tiny model and of a random adapter for it."""
    from tests import plain, tiny

    @functools.cache
    def saved(family):
        model = tiny.save_model(family, tmp_path_factory.mktemp(family))
        return model, plain.save_random_adapter(model, tmp_path_factory.mktemp(f"{family}-adapter"))

    return saved


@pytest.fixture(scope="session")
def real_inputs():
    """A folder with Qwen's tokenizer files, which their licence keeps out of this repository."""
    if not (folder := os.environ.get("RAFT_FAST_TEST_INPUTS")):
        pytest.skip("set RAFT_FAST_TEST_INPUTS to a folder that holds qwen2_5_vl_processor/ and qwen3_tokenizer/")
    return Path(folder)
