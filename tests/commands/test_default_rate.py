"""The learning rate of a run that sets none, and the warning of a run that has learnt little."""

import pytest

from raft_fast.commands.settings import default_rate, with_run_defaults
from raft_fast.commands.train import _warn_if_little_was_learnt
from raft_fast.config import TrainConfig


def test_it_falls_with_the_width_and_is_the_papers_from_its_7b_on():
    rates = [default_rate(TrainConfig(), width) for width in (64, 576, 960, 2048, 3072, 3584, 8192)]
    assert rates == sorted(rates, reverse=True)
    assert rates[0] == rates[1] > 1e-3
    assert rates[-3] > rates[-2] == rates[-1] == 1e-4


@pytest.mark.parametrize("settings", [{"adapter": "a"}, {"full_fine_tuning": True}, {"objective": "dpo"}, {"lr": 1e-4}])
def test_all_other_training_keeps_the_papers(settings):
    assert with_run_defaults(TrainConfig(**settings), 576, {}).lr == 1e-4


@pytest.mark.parametrize(("began_with", "rate"), [(1e-4, 1e-4), (0.5, default_rate(TrainConfig(), 576))])
def test_a_run_keeps_the_earlier_default_but_no_rate_whose_flag_was_dropped(began_with, rate):
    assert with_run_defaults(TrainConfig(), 576, {"lr": began_with}).lr == rate


@pytest.mark.parametrize(
    ("losses", "n_classes", "warns"),
    [([30, 28], 0, True), ([30, 9], 0, False), ([30, 9], 77, True), ([30, 1], 77, False), ([0.01, 0.01], 77, False)],
)
def test_a_run_that_has_learnt_little_says_so(losses, n_classes, warns, caplog):
    _warn_if_little_was_learnt(TrainConfig(lr=1e-4), [{"sft_loss": loss} for loss in losses], n_classes)
    assert ("Raise --epochs (it had 2 steps), or change --lr (0.0001)" in caplog.text) == warns
