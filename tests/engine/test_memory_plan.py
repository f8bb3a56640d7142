import pytest
import torch

from benchmarks.step_workloads import save_family
from raft_fast.config import TrainConfig
from raft_fast.engine.memory.footprint import Footprint
from raft_fast.engine.memory.plan import choose_plan
from raft_fast.errors import UserError
from raft_fast.model.load import random_model
from reference import tiny
from tests.model.test_parity import IMAGES, build
from tests.model.test_shared_rows import Run


@pytest.fixture(scope="module")
def plan_for(tmp_path_factory):
    """Qwen2.5-VL-7B, on the CUB shape."""
    family = save_family("7b", tmp_path_factory.mktemp("7b"))
    model = random_model(family, family.config, torch.bfloat16, torch.device("meta"))

    def plan(gigabytes, n_ranks=1, **settings):
        config = TrainConfig(**settings)
        chosen, expected = choose_plan(
            config, Footprint(model, family, config), gigabytes * 1e9, n_ranks, 32, 742, 8192
        )
        return chosen, expected <= gigabytes * 1e9

    return plan


@pytest.mark.parametrize(
    ("gigabytes", "n_ranks", "settings", "is_sharded", "is_recomputed", "fits"),
    [
        (80, 1, {}, False, False, True),
        (80, 8, {}, False, False, True),
        (40, 1, {}, False, False, True),
        (24, 8, {}, False, True, True),
        (16, 8, {}, True, True, True),
        (16, 1, {}, False, True, False),
        (16, 1, {"offload": "all"}, True, True, True),
        (16, 8, {"zero_stage": 2}, False, True, False),
        (80, 8, {"full_fine_tuning": True}, True, False, True),
        (80, 1, {"full_fine_tuning": True}, True, True, False),
        (80, 1, {"full_fine_tuning": True, "offload": "optimizer"}, True, False, True),
    ],
)
def test_a_plan_gives_up_no_more_speed_than_memory_requires(
    plan_for, gigabytes, n_ranks, settings, is_sharded, is_recomputed, fits
):
    plan, does_fit = plan_for(gigabytes, n_ranks, **settings)
    assert (plan.is_sharded, plan.checkpointed_layers > 0, does_fit) == (is_sharded, is_recomputed, fits)
    if fits and is_recomputed:
        fewer = {"checkpointed_layers": plan.checkpointed_layers - 1, "micro_batch_tokens": 2048}
        assert not plan_for(
            gigabytes, n_ranks, **settings | fewer | ({} if is_sharded else {"shard_weights": "never"})
        )[1]


def test_what_the_user_sets_stays(plan_for):
    plan, _ = plan_for(80, 8, micro_batch_tokens=100, checkpointed_layers=3, shard_weights="always")
    assert (plan.micro_batch_tokens, plan.checkpointed_layers, plan.is_sharded, plan.kept_parameters) == (
        100,
        3,
        True,
        0,
    )
    with pytest.raises(UserError, match="--offload all shards the weights, and --zero-stage 2 keeps them whole"):
        plan_for(80, offload="all", zero_stage=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", [*tiny.TEXT_FAMILIES, "qwen3_vl", "granite"])
def test_the_estimate_bounds_what_the_backward_pass_keeps(tiny_model, tmp_path, family, dtype):
    data = tiny.write_rows(tmp_path, tiny.rows(IMAGES[0]))
    if family == "granite":  # with shared rows
        run = Run(tiny_model(family), data, dtype=dtype)
        model, batch = run.model, run.batch
    else:
        model, batch, _ = build(tiny_model(family), data, dtype)
    weights, kept = {value.untyped_storage().data_ptr() for value in model.parameters()}, {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), model.patches.applied():
        model(batch)
    counted = sum(tensor.untyped_storage().nbytes() for address, tensor in kept.items() if address not in weights)
    stock = random_model(model.family, model.family.config, dtype, torch.device("meta"))
    estimate = len(batch.tokens) * Footprint(stock, model.family, TrainConfig()).token_bytes(checkpointed=0)
    assert counted < estimate < 4 * counted
