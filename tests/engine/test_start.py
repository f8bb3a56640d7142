"""What a start finds in the machine and the process, and what it says."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from raft_fast.engine.ranks import _cores_for_this_thread, own_device
from raft_fast.engine.resident import ResidentModel
from raft_fast.errors import UserError
from raft_fast.model.packed import PackedModel
from reference import tiny
from tests.launching import ROOT


def test_a_gpu_that_cuda_cannot_start_on_is_an_error(monkeypatch):
    monkeypatch.delenv("DS_ACCELERATOR", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(UserError, match=r"Update NVIDIA's driver.*CUDA_VISIBLE_DEVICES"):
        own_device()
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    assert own_device().type == "cpu"


@pytest.mark.parametrize(("tokens_off", "passes"), [(slice(1), True), (slice(None), False)])
def test_one_tokens_rounding_is_not_held_to_the_limit_for_a_mean(
    tiny_model, tmp_path, evaluate_here, monkeypatch, tokens_off, passes
):
    """In bf16 a right model is half a nat off on a token now and then. A row may have hardly any other."""
    forward = PackedModel.forward

    def half_a_nat_off(model, batch):
        logprobs = forward(model, batch)
        if not torch.is_grad_enabled():  # on the real weights
            logprobs[tokens_off] -= 0.5
        return logprobs

    monkeypatch.setattr(PackedModel, "forward", half_a_nat_off)
    data = tiny.write_rows(tmp_path, [{"question": "Which?", "answer": "A"}])
    settings = {"model": tiny_model("llama")[0], "data": data, "output": tmp_path / "out", "precision": "bfloat16"}
    if passes:
        assert len(evaluate_here("--no-generate", **settings)[1]) == 1
    else:
        with pytest.raises(UserError, match="differs from the model's own forward pass by 5"):
            evaluate_here("--no-generate", **settings)


def test_an_adapter_makes_bitsandbytes_neither_download_nor_log(tiny_model):
    pytest.importorskip("kernels")
    program = f"""
import kernels, torch
from raft_fast.config import TuningConfig
from raft_fast.families import load_family
from raft_fast.model import load
kernels.get_kernel = lambda *arguments, **keywords: print("downloading")
load.adapt(load.load_stock_model(load_family({str(tiny_model("llama")[0])!r}, 4), torch.float32), None, TuningConfig())
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True, cwd=ROOT)
    assert "downloading" not in ended.stdout and "gemm_4bit" not in ended.stderr


@pytest.mark.gpu
def test_what_earlier_work_has_left_on_the_gpu_counts_as_free():
    def free_bytes():
        resident = ResidentModel()
        resident.switch_to(("some weights",), torch.device("cuda"))
        return resident.free_bytes

    before = free_bytes()
    cycle = [torch.empty(2**30, dtype=torch.uint8, device="cuda")]
    cycle.append(cycle)
    del cycle
    assert free_bytes() == pytest.approx(before, abs=2**26)


def test_on_a_cpu_only_the_calling_thread_gets_the_cores():
    def threads_of_another():
        with ThreadPoolExecutor(1) as other:
            return other.submit(torch.get_num_threads).result()

    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with _cores_for_this_thread(torch.device("cpu")):
            assert (torch.get_num_threads(), threads_of_another()) == (3, 1)
        assert threads_of_another() == 3
    finally:
        torch.set_num_threads(before)
