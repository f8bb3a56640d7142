import pytest

from raft_fast.config import TrainConfig
from raft_fast.training.inputs import read_inputs
from raft_fast.training.ranks import join_ranks
from raft_fast.training.run import train


@pytest.fixture(scope="session")
def train_here():
    """Trains in the test's own process, as the only rank."""
    with join_ranks() as ranks:

        def run(**settings):
            config = TrainConfig(**settings)
            train(config, read_inputs(config), ranks)

        yield run
