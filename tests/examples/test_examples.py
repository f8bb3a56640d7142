import os
from pathlib import Path
from unittest import mock

import pytest
import torch

from examples import plain_loop, transformers_trainer
from tests.examples.expected import (
    AS_PLAIN_SGD,
    HEADS,
    LR,
    STEPS,
    assert_trained_as_by_the_naive_loss,
    model_with,
    trained_parameters,
)
from tests.warm_ranks import launch_warm

pytestmark = pytest.mark.parametrize("head", HEADS)


@pytest.fixture(autouse=True)
def own_environment():
    """accelerate takes an earlier test's LOCAL_RANK for a launcher, and then sets variables that mislead later ones."""
    with mock.patch.dict(os.environ):
        os.environ.pop("LOCAL_RANK", None)
        yield


def test_the_plain_loop(head):
    model = model_with(head)
    plain_loop.train(model, torch.optim.SGD(model.parameters(), lr=LR), STEPS)
    assert_trained_as_by_the_naive_loss(head, trained_parameters(model))


@pytest.mark.parametrize("library", ["transformers", "trl"])
def test_a_trainer_with_gradient_accumulation(library, head, tmp_path):
    example = transformers_trainer if library == "transformers" else pytest.importorskip("examples.trl_trainer")
    model = model_with(head)
    example.train(model, output_dir=tmp_path, per_device_train_batch_size=4, **AS_PLAIN_SGD)
    assert_trained_as_by_the_naive_loss(head, trained_parameters(model))


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    status, output = launch_warm(2, Path(__file__).with_name("on_two_ranks.py"), folder)
    assert status == 0, output[-6000:]
    return torch.load(folder / "parameters.pt")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks are CPU processes")
@pytest.mark.parametrize("parallelism", ["ddp", "zero3", "fsdp2"])
@pytest.mark.slow
def test_two_ranks(two_ranks, parallelism, head):
    assert_trained_as_by_the_naive_loss(head, two_ranks[parallelism, head])
