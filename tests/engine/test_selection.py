"""Choosing the kernels. On a CPU, a GPU's candidates are stand-ins, or run in Triton's interpreter."""

import logging
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from raft_fast.commands.inputs import read_inputs
from raft_fast.config import Execution, TrainConfig
from raft_fast.engine.ranks import Ranks
from raft_fast.engine.selection import choose_kernels, find_candidates, repays_compiling
from raft_fast.engine.self_check import Trial
from raft_fast.errors import UserError
from raft_fast.model import attention, fast_path
from raft_fast.model.fast_path import Kernels
from raft_kernels import mlp, rms_norm
from reference import tiny
from tests.launching import read_lines
from tests.model.test_attention import MODULES, documented_flash_attn, family_with, use_stand_ins
from tests.training import victims

LAYERS = {"layers": ["triton", "liger", "stock"]}


@pytest.fixture(autouse=True)
def log_choices(caplog):
    caplog.set_level(logging.INFO, "raft_fast")


def ranks_with(*others, device="cpu"):
    """Each of the other ranks is a function from this rank's value to its own."""

    class StandIn(Ranks):
        def gather(self, value):
            return [value, *(other(value) for other in others)]

    return StandIn(0, 1 + len(others), torch.device(device))


def attention_candidates(monkeypatch, capability, modules, family, dtype=torch.bfloat16, **settings):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    for name, module in MODULES.items():
        monkeypatch.setitem(sys.modules, module, modules.get(name))
    family.why_not_packed = None
    config = Execution(layer_kernels="stock", loss_backend="torch", **settings)
    return find_candidates(config, family, dtype, ranks_with(device="cuda"))["attention"]


ALL = dict.fromkeys(MODULES, SimpleNamespace(flash_attn_varlen_func=documented_flash_attn))
EARLY_CUTE = {"flash_attn_4": SimpleNamespace(flash_attn_varlen_func=lambda q, k, v, cu_seqlens_q, cu_seqlens_k: 0)}


@pytest.mark.parametrize(
    ("capability", "dtype", "installed", "family", "expected", "reason"),
    [
        ((9, 0), torch.bfloat16, ALL, family_with(False), "flash_attn_3", ""),
        ((10, 0), torch.bfloat16, ALL, family_with(True), "flash_attn_4", "not written for this GPU"),
        ((10, 0), torch.bfloat16, ALL, family_with(True, 256), "flash_attn", "soft cap at this head size"),
        ((10, 0), torch.bfloat16, ALL | EARLY_CUTE, family_with(False), "flash_attn", "an early form"),
        ((10, 0), torch.bfloat16, ALL | {"flash_attn_4": object()}, family_with(False), "flash_attn", "AttributeError"),
        ((8, 0), torch.bfloat16, ALL, family_with(True), "flash_attn", "not written for this GPU"),
        (
            (9, 0),
            torch.bfloat16,
            {"flash_attn": ALL["flash_attn"]},
            family_with(False),
            "flash_attn",
            "does not import",
        ),
        ((9, 0), torch.bfloat16, {}, family_with(False), "torch_varlen", "does not import"),
        ((9, 0), torch.bfloat16, {}, family_with(True), "sdpa", "soft cap"),
        ((9, 0), torch.float32, ALL, family_with(False), "sdpa", "float32"),
        ((7, 5), torch.bfloat16, ALL, family_with(False), "sdpa", "8.0"),
    ],
)
def test_a_fallback_says_why(capability, dtype, installed, family, expected, reason, monkeypatch, caplog):
    assert attention_candidates(monkeypatch, capability, installed, family, dtype)[0] == expected
    assert reason in caplog.text if reason else "falling back" not in caplog.text


def test_a_back_end_that_was_asked_for_is_never_replaced(monkeypatch):
    with pytest.raises(UserError, match=r"--attention torch_varlen cannot run: .*8\.0"):
        attention_candidates(monkeypatch, (7, 5), ALL, family_with(False), attention="torch_varlen")


def test_a_gpu_without_a_c_compiler_is_an_error_unless_triton_is_left_out(monkeypatch):
    def no_compiler():
        raise RuntimeError("Failed to find C compiler")

    driver = SimpleNamespace(active=SimpleNamespace(get_current_device=no_compiler))
    monkeypatch.setattr("triton.runtime.driver", driver)
    family = family_with(False)
    assert attention_candidates(monkeypatch, (9, 0), {}, family)[0] == "torch_varlen"
    with pytest.raises(UserError, match=r"Failed to find C compiler.*gcc.*--layer-kernels stock --loss-backend torch"):
        find_candidates(Execution(layer_kernels="stock"), family, torch.bfloat16, ranks_with(device="cuda"))


class MadeUpTrial:
    """The named candidates for the layers raise."""

    sharing, dtype, quantize = "all", torch.float32, "none"

    def __init__(self, **errors):
        self.errors = errors

    def check(self, kernels):
        if kernels.layers in self.errors:
            raise self.errors[kernels.layers]
        return "all is well"


@pytest.mark.parametrize(
    ("errors", "expected", "reason"),
    [
        ({"liger": UserError("never tried")}, "triton", None),
        ({"triton": RuntimeError("no\nPTX")}, "liger", "RuntimeError: no PTX"),
        ({"triton": KeyError(), "liger": UserError("it differs")}, "stock", "it differs"),
    ],
)
def test_the_first_that_passes_runs_and_each_before_it_gets_a_warning(errors, expected, reason, caplog):
    assert choose_kernels(LAYERS, MadeUpTrial(**errors), ranks_with()).layers == expected
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert len(warnings) == LAYERS["layers"].index(expected)
    assert reason is None or warnings[-1].endswith(f"which fails its check: {reason}")


def test_what_another_rank_finds_counts_here():
    theirs = iter(["it differs there", None])
    assert choose_kernels(LAYERS, MadeUpTrial(), ranks_with(lambda value: next(theirs))).layers == "liger"


def test_running_out_of_memory_is_not_blamed_on_a_kernel():
    with pytest.raises(torch.OutOfMemoryError):
        choose_kernels(LAYERS, MadeUpTrial(triton=torch.OutOfMemoryError()), ranks_with())


@pytest.fixture
def settings(tiny_model, tmp_path):
    data = tiny.write_rows(tmp_path, tiny.rows([[], ["c.png"]]))
    paths = {"model": str(tiny_model("qwen2_5_vl")[0]), "data": data, "output": tmp_path / "out"}
    return paths | {"steps": 2, "batch_size": 2, "precision": "float32"}


@pytest.mark.parametrize(
    ("changed", "compiler", "expected"),
    [
        ({}, sys.executable, "torch"),
        ({"steps": 10**9}, sys.executable, "compiled"),
        ({"steps": 10**9}, "no-such-compiler", "torch"),
        ({"steps": 10**9, "compile": False}, sys.executable, "torch"),
        ({"steps": 10**9, "layer_kernels": "stock"}, sys.executable, "stock"),
    ],
)
def test_a_cpu_compiles_only_a_long_run_and_with_a_compiler(settings, monkeypatch, changed, compiler, expected):
    monkeypatch.setenv("CXX", compiler)
    config, ranks = TrainConfig(**settings | changed), ranks_with()
    inputs = read_inputs(config)
    may_compile = repays_compiling(config, inputs.encoder, inputs.training, ranks)
    assert find_candidates(config, inputs.encoder.family, torch.float32, ranks, may_compile)["layers"][0] == expected


def with_bfloat16():
    return mock.patch.dict("os.environ", ONEDNN_MAX_CPU_ISA="ALL")


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_bf16"), reason="this CPU has no native bfloat16")
def test_a_cpu_with_bfloat16_takes_its_own_path_unasked_and_follows_float32(settings, train_here, tmp_path):
    """In a process of its own, since the suite hides bfloat16 from oneDNN."""
    settings["lr"] = 1e-4  # at a higher rate, the first update makes the two runs drift apart
    train_here(**settings | {"output": tmp_path / "float32"})
    del settings["precision"]
    status, log = victims.run(settings, around=with_bfloat16, check=True)
    assert status == 0 and "torch.bfloat16" in log and "attention: blocks" in log and "layers: torch" in log, log
    steps = [read_lines(tmp_path / name / "metrics.jsonl") for name in ("out", "float32")]
    for ours, exact in zip(*steps, strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((exact["loss"], exact["grad_norm"]), rel=0.02)


@pytest.fixture
def wrong_mlp(monkeypatch):
    def wrong(*given, right=mlp.swiglu_backward):
        grad_low_rank, grad_inner = right(*given)
        return grad_low_rank, 1.1 * grad_inner

    monkeypatch.setattr(mlp, "swiglu_backward", wrong)


def test_a_named_kernel_that_disagrees_is_an_error(settings, train_here, wrong_mlp):
    with pytest.raises(UserError, match=r"with --layer-kernels triton: its gradients differ.*--layer-kernels stock"):
        train_here(**settings, layer_kernels="triton")


def test_a_run_goes_on_without_a_wrong_kernel(settings, train_here, wrong_mlp, monkeypatch, caplog):
    paths = fast_path.FAST_PATHS["layers"]
    monkeypatch.setitem(paths, "triton", paths["triton"]._replace(why_unavailable=lambda *_: None))
    train_here(**settings)
    assert "layers: falling back from triton, which fails its check: its gradients differ" in caplog.text
    assert "layers: triton" not in caplog.text and (settings["output"] / "adapter").exists()


def test_the_check_runs_on_a_smaller_vocabulary_than_the_prompts(settings, monkeypatch):
    monkeypatch.setattr("raft_fast.engine.self_check._VOCABULARY", 64)
    config = TrainConfig(**settings)
    inputs = read_inputs(config)
    trial = Trial(inputs.encoder, inputs.training, config, torch.device("cpu"))
    assert trial._probe.tokens.max() >= 64 == len(trial._model.get_output_embeddings().weight)
    assert "and an image" in trial.check(Kernels())


@pytest.mark.parametrize("fault", ["ignores the norm's weight", "gives NaN, as the stock layers do"])
def test_the_check_finds_a_kernel_that(settings, monkeypatch, fault):
    config = TrainConfig(**settings)
    inputs = read_inputs(config)
    trial = Trial(inputs.encoder, inputs.training[:1], config, torch.device("cpu"))
    is_nan, right = "NaN" in fault, rms_norm.rms_norm
    if is_nan:
        trial._stock_errors += torch.inf
    wrong = torch.nan if is_nan else 1.0
    monkeypatch.setattr(rms_norm, "rms_norm", lambda x, weight, *rest: right(x, torch.full_like(weight, wrong), *rest))
    with pytest.raises(UserError, match="gradients differ"):
        trial.check(Kernels(layers="triton"))


@pytest.mark.parametrize(("fault", "train_vision"), [("forward", False), ("backward", True), ("backward", False)])
def test_the_check_has_an_image_and_covers_a_tower_that_trains(settings, ranks, monkeypatch, fault, train_vision):
    def wrong_over_a_whole_image(backend, module, query, *states, **given):
        output = right(backend, module, query, *states, **given)[0]
        if given["max_length_q"] == query.shape[2]:
            output = 3 * output - (2 * output.detach() if fault == "backward" else 0)
        return output, None

    use_stand_ins(monkeypatch)
    right = attention.vision_attention
    monkeypatch.setattr(fast_path, "vision_attention", wrong_over_a_whole_image)
    config = TrainConfig(**settings, train_vision=train_vision)
    inputs = read_inputs(config)
    trial = Trial(inputs.encoder, inputs.training, config, torch.device("cpu"))
    if fault == "forward" or train_vision:
        with pytest.raises(UserError, match="gradients differ"):
            trial.check(Kernels("torch_varlen"))
    else:
        assert "and an image" in trial.check(Kernels("torch_varlen"))
