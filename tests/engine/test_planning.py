from dataclasses import replace

import pytest
import torch

from benchmarks.step_workloads import SHAPES, save_family, workload
from raft_fast.batch.task import Task
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.cli import parse
from raft_fast.config import TrainConfig
from raft_fast.data.reading import read_examples
from raft_fast.engine.memory.plan import Hardware
from raft_fast.engine.memory.planner import Planner, dry_run
from reference import tiny
from tests.model.test_parity import build


@pytest.fixture(scope="module")
def cub(tmp_path_factory):
    """Qwen2.5-VL-7B, on the CUB shape."""
    folder = tmp_path_factory.mktemp("7b")
    return workload(save_family("7b", folder), None, SHAPES["cub"], 1, folder)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--memory-gb 12", ("--quantize nf4", "--offload all", "4 GPUs")),
        ("--memory-gb 14 --compile", ("--quantize nf4", "--offload all", "2 GPUs")),
        ("--memory-gb 12 --quantize nf4 --gpus 8 --checkpointed-layers 0", ("--checkpointed-layers 28",)),
        (
            "--memory-gb 80 --full-fine-tuning",
            ("--offload optimizer", "--offload all", "--no-full-fine-tuning", "4 GPUs"),
        ),
    ],
)
def test_each_way_that_a_dry_run_names_makes_it_fit(cub, flags, expected):
    def plan(flags):
        return dry_run(parse("train", f"--data a --dry-run {flags}".split()), cub.encoder, cub.examples)

    found = plan(flags)
    assert not found.fits and found.ways_to_fit == expected
    for way in expected:
        fitting = plan(f"{flags} --gpus {way.split()[0]}" if way.endswith("GPUs") else f"{flags} {way}")
        assert fitting.fits and not (fitting.memory_plan.is_quantized and fitting.memory_plan.is_sharded)


def test_the_plan_counts_the_masks_of_long_traces_unless_flash_attention_runs(tmp_path):
    folder = tiny.save_model("qwen2", tmp_path / "model", max_position_embeddings=4096)
    data = tiny.write_rows(tmp_path, [tiny.rows([[]])[0] | {"positives": ["q" * 3000], "negatives": ["z" * 3000]}])
    model, batch, _ = build((folder, None), data)
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(batch)
    config, cpu = TrainConfig(batch_size=1), Hardware("cpu", 1, 1e10, torch.float32)
    planner = Planner(config, SequenceEncoder(model.family, Task.of(config)), read_examples(data))
    assert sum(kept.values()) < 1e9 * planner.estimate(config, cpu).expected_gb < 4 * sum(kept.values())
    old, new = (replace(cpu, kind="cuda", auto_dtype=dtype) for dtype in (torch.float16, torch.bfloat16))
    assert (
        planner.estimate(config, old).expected_gb - planner.estimate(config, new).expected_gb > 0.07
    )  # 2 layers of masks


def test_a_narrower_model_runs_larger_micro_batches_as_far_as_memory_allows(cub, tmp_path):
    def tokens(work, gigabytes, kind="cuda"):
        hardware = Hardware(kind, 1, gigabytes * 1e9, torch.bfloat16)
        estimate = Planner(work.config, work.encoder, work.examples).estimate(work.config, hardware)
        assert estimate.fits
        return estimate.memory_plan.micro_batch_tokens

    small = workload(save_family("small", tmp_path), None, SHAPES["cub"], 1, tmp_path)
    assert (tokens(cub, 500), tokens(small, 500), tokens(small, 500, "cpu")) == (8192, 131_072, 2048)
    assert 8192 < tokens(small, 24) < tokens(small, 48) < 131_072
    assert tokens(small, 48) / tokens(small, 24) == pytest.approx(2, rel=0.05)  # its weights take next to nothing


def test_the_plan_keeps_fp8s_transposes_only_where_they_fit(cub):
    def plan(gigabytes, quantize):
        flags = f"--data a --dry-run --memory-gb {gigabytes} --quantize {quantize} --micro-batch-tokens 2048"
        return dry_run(parse("train", flags.split()), cub.encoder, cub.examples)

    plain, roomy, tight = plan(80, "none"), plan(80, "fp8"), plan(16, "fp8")
    assert roomy.memory_plan.keeps_transposes and roomy.expected_gb == pytest.approx(plain.expected_gb, rel=0.01)
    assert tight.fits and not tight.memory_plan.keeps_transposes and not plan(16, "none").fits
