from dataclasses import replace

import pytest
import torch

from benchmarks.step_workloads import SHAPES, Shape, save_family, workload
from raft_fast.config import TrainConfig
from raft_fast.engine.memory.footprint import Footprint, Lengths
from raft_fast.engine.memory.plan import Hardware
from raft_fast.engine.memory.planner import Planner
from raft_fast.errors import UserError
from raft_fast.model.fast_path import Kernels
from raft_fast.model.load import random_model
from reference import tiny
from tests.model.test_parity import IMAGES, build
from tests.model.test_shared_rows import Run


@pytest.fixture(scope="module")
def estimate(tmp_path_factory):
    """For Qwen2.5-VL-7B on GPUs with bfloat16."""
    folder = tmp_path_factory.mktemp("7b")
    family = save_family("7b", folder)
    planners = {}
    for name, shape in (SHAPES | {"long": Shape(None, 200, 4, 4000)}).items():
        work = workload(family, None, shape, 2, folder)
        planners[name] = Planner(work.config, work.encoder, work.examples)

    def of(shape, gigabytes, n_ranks=1, **settings):
        hardware = Hardware("cuda", n_ranks, gigabytes * 1e9, torch.bfloat16)
        return planners[shape].estimate(TrainConfig(**settings), hardware)

    return of


@pytest.fixture
def plan_for(estimate):
    def plan(*hardware, **settings):
        found = estimate("cub", *hardware, **settings)
        return found.memory_plan, found.fits

    return plan


@pytest.mark.parametrize(
    ("shape", "free_gb", "settings", "recomputed", "peak_gb"),
    [
        ("cub", 84.3, {}, 0, 45.81),
        ("cub", 24.6, {}, 0, 22.66),
        ("cub", 24.6, {"n_ranks": 2}, 0, 19.94),
        ("large", 24.6, {}, 0, 23.65),
        ("cub", 24.6, {"quantize": "fp8"}, 0, 22.71),
        ("cub", 11.8, {"quantize": "nf4"}, 0, 10.65),
        ("cub", 11.8, {"quantize": "nf4", "train_vision": True}, 0, 10.84),
        ("large", 11.8, {"quantize": "nf4", "checkpointed_layers": 16}, 16, 11.02),
        ("long", 24.6, {"checkpointed_layers": 25}, 25, 22.85),
    ],
)
def test_the_plan_lies_just_above_the_allocators_peak(estimate, shape, free_gb, settings, recomputed, peak_gb):
    """The peaks are `benchmarks.memory`'s, with torch's CUDA allocator on a simulated GPU."""
    found = estimate(shape, free_gb, **settings)
    assert found.fits and found.memory_plan.checkpointed_layers == recomputed
    assert 1.0 <= found.expected_gb / peak_gb <= 1.1


def test_several_ranks_keep_a_wider_margin(estimate):
    alone, together = (estimate("cub", 40, count, batch_size=64, micro_batch_tokens=1500) for count in (1, 2))
    assert together.expected_gb > alone.expected_gb + 1.5


@pytest.mark.parametrize(
    ("gigabytes", "n_ranks", "settings", "is_sharded", "is_recomputed", "fits"),
    [
        (80, 1, {}, False, False, True),
        (80, 8, {}, False, False, True),
        (40, 1, {}, False, False, True),
        (24, 8, {}, False, False, True),
        (19, 1, {}, False, True, True),
        (16, 8, {}, True, False, True),
        (7, 8, {}, True, True, True),
        (16, 1, {}, False, True, False),
        (16, 1, {"offload": "all"}, True, False, True),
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
        fewer = {"checkpointed_layers": plan.checkpointed_layers - 1}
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


@pytest.mark.parametrize(
    ("dtype", "kernels"),
    [(torch.float32, Kernels()), (torch.bfloat16, Kernels()), (torch.bfloat16, Kernels("blocks", layers="torch"))],
)
@pytest.mark.parametrize("family", [*tiny.TEXT_FAMILIES, "qwen3_vl", "granite"])
def test_the_estimate_bounds_what_the_backward_pass_keeps(tiny_model, tmp_path, family, dtype, kernels):
    data = tiny.write_rows(tmp_path, tiny.rows(IMAGES[0]))
    if family == "granite":  # with shared rows
        run = Run(tiny_model(family), data, dtype=dtype)
        model, batch = run.model, run.batch
    else:
        kernels = replace(kernels, attention="sdpa") if family == "gemma2" else kernels  # which has a soft cap
        model, batch, _ = build(tiny_model(family), data, dtype, kernels)
    weights, kept = {value.untyped_storage().data_ptr() for value in model.parameters()}, {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), model.patches.applied():
        model(batch)
    counted = sum(tensor.untyped_storage().nbytes() for address, tensor in kept.items() if address not in weights)
    stock = random_model(model.family, model.family.config, dtype, torch.device("meta"))
    n_tokens = len(batch.tokens)
    lengths = Lengths(n_tokens, n_tokens, max(batch.key_lengths), len(batch.key_rows) / n_tokens, 0)
    footprint = Footprint(stock, model.family, TrainConfig(), dtype, model.kernels, lengths)
    assert counted < n_tokens * footprint.token_bytes(checkpointed=0) < 4 * counted
