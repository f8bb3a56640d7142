import pytest
import torch

from benchmarks import balance
from benchmarks.counts import count, count_layer
from benchmarks.step_workloads import SHAPES, save_family, workload
from raft_fast.model.load import random_model


def test_the_counts_agree_with_arithmetic(tmp_path):
    family = save_family("tiny", tmp_path)
    stock = random_model(family, family.config, torch.bfloat16, torch.device("meta"))
    work = workload(family, stock, SHAPES["cub"], 1, tmp_path)
    tokens, flops, peak = count(work, "tree")
    assert tokens == 742
    assert 1 < flops / work.useful_flops(slice(3)) < 1.3  # at this width, LoRA is no small part
    assert 0 < peak < count(work, "padded")[2]
    assert 20.3e12 < balance.flops(work.groups[0]) < 21e12  # the 7B's linear layers, and a little attention


def test_a_layers_traffic_and_activations_agree_with_arithmetic(tmp_path):
    family = save_family("7b", tmp_path)
    family.text_config.num_hidden_layers = 1
    work = workload(
        family, random_model(family, family.config, torch.bfloat16, torch.device("meta")), SHAPES["text"], 1, tmp_path
    )
    (moved, saved, _), (our_moved, our_saved, operators) = (count_layer(work, name) for name in ("liger", "triton"))
    swiglu, activation = 8 * 2 * 18_944, 2 * 18_944  # three passes forward and five backward, in bf16
    assert swiglu < our_moved < 750e3 < swiglu + 3 * 4 * activation < moved  # unfused, each LoRA makes four passes
    assert saved - our_saved == pytest.approx(activation, rel=0.02)
    assert 14 + 6 < operators < 70  # the frozen products and our kernels, with LoRA's products around them
    in_fp8 = count_layer(work, "triton", "fp8")
    assert our_moved + 3 * 1.5 * activation < in_fp8.moved < 950e3  # the MLP's three tensors are read, and written
    assert in_fp8.saved == our_saved
