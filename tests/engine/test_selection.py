"""The GPU chooses the kernels. On a CPU, its candidates are stand-ins, or run in Triton's interpreter."""

import json
import logging
import sys
from types import SimpleNamespace

import pytest
import torch

from raft_fast.commands.inputs import read_inputs
from raft_fast.config import Execution, TrainConfig
from raft_fast.engine import selection
from raft_fast.engine.selection import choose_kernels, find_candidates
from raft_fast.engine.self_check import Trial
from raft_fast.errors import UserError
from raft_fast.model import attention, decoder, fast_path
from raft_fast.model.fast_path import FastPath, Kernels
from raft_fast.training import loop
from raft_kernels import mlp
from reference import tiny
from tests.model.test_attention import MODULES, documented_flash_attn, family_with, use_stand_ins

LAYERS = {"layers": ["triton", "liger", "stock"]}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "raft_fast")


def ranks_with(*others, device="cpu"):
    """Each of the other ranks is a function from this rank's value to its own."""
    gather = lambda value: [value, *(other(value) for other in others)]  # noqa: E731
    return SimpleNamespace(rank=0, device=torch.device(device), gather=gather, on_first=lambda function: function())


def attention_candidates(monkeypatch, capability, modules, family, dtype=torch.bfloat16, **settings):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    for name, module in MODULES.items():
        monkeypatch.setitem(sys.modules, module, modules.get(name))
    family.why_not_packed = None
    config = Execution(layer_kernels="stock", **settings)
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


class MadeUpTrial:
    """Each candidate for the layers takes so many milliseconds, or raises."""

    batch, workload, sharing, dtype, quantize = True, "made up", "all", torch.float32, "none"

    def __init__(self, **outcomes):
        self.outcomes, self.timed = outcomes, []

    def check(self, kernels):
        if isinstance(outcome := self.outcomes[kernels.layers], Exception):
            raise outcome
        return "all is well"

    def milliseconds(self, kernels):
        self.timed.append(kernels.layers)
        return self.outcomes[kernels.layers]


@pytest.mark.parametrize(
    ("outcomes", "expected", "line"),
    [
        ({"triton": 5, "liger": 4, "stock": 9}, "liger", "dropped triton: it takes 5.0 ms, and liger 4.0 ms"),
        ({"triton": 5, "liger": 4.99, "stock": 9}, "triton", "dropped stock: it takes 9.0 ms"),
        ({"triton": RuntimeError("no\nPTX"), "liger": 9, "stock": 8}, "stock", "dropped triton: RuntimeError: no PTX"),
        ({"triton": 1, "liger": UserError("it differs"), "stock": 8}, "triton", "dropped liger: it differs"),
    ],
)
def test_the_fastest_that_passes_wins_and_each_other_gets_a_line(outcomes, expected, line, caplog):
    assert choose_kernels(LAYERS, MadeUpTrial(**outcomes), {}, ranks_with()).layers == expected
    assert f"layers: {line}" in caplog.text and caplog.text.count("dropped") == 2


@pytest.mark.parametrize("theirs", [("it differs there", 0), (None, 20)])
def test_what_another_rank_finds_counts_here(theirs):
    ranks = ranks_with(lambda value: theirs if value == (None, 1) else value)
    assert choose_kernels(LAYERS, MadeUpTrial(triton=1, liger=2, stock=3), {}, ranks).layers == "liger"


def test_a_choice_is_timed_once_but_always_checked(tmp_path):
    def choose(kept=(), **outcomes):
        trial = MadeUpTrial(**{"triton": 1, "liger": 2, "stock": 3} | outcomes)
        return choose_kernels(LAYERS, trial, dict(kept), ranks_with()).layers, len(trial.timed)

    assert choose(triton=9) == ("liger", 3)
    assert choose() == ("liger", 0)
    assert choose(kept={"layers": "stock"}) == ("stock", 0)
    assert choose(liger=RuntimeError("broken since")) == ("triton", 0)
    [cache] = tmp_path.glob("cache/raft-fast/kernels/*.json")
    cache.write_text("[1")
    assert choose() == ("triton", 3)


def test_when_time_is_up_the_first_that_passes_runs_and_nothing_is_cached(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(selection, "MOST_SECONDS", -1)
    assert choose_kernels(LAYERS, MadeUpTrial(triton=KeyError(), liger=9, stock=1), {}, ranks_with()).layers == "liger"
    assert "dropped stock: there was no time left" in caplog.text and not list(tmp_path.rglob("*.json"))


@pytest.fixture
def settings(tiny_model, tmp_path):
    data = tiny.write_rows(tmp_path, tiny.rows([[], ["c.png"]]))
    paths = {"model": str(tiny_model("qwen2_5_vl")[0]), "data": data, "output": tmp_path / "out"}
    return paths | {"steps": 2, "batch_size": 2, "precision": "float32"}


@pytest.fixture
def wrong_mlp(monkeypatch):
    def wrong(*given, right=mlp.swiglu_backward):
        grad_low_rank, grad_inner = right(*given)
        return grad_low_rank, 1.1 * grad_inner

    monkeypatch.setattr(mlp, "swiglu_backward", wrong)


def test_a_named_kernel_that_disagrees_is_an_error(settings, train_here, wrong_mlp):
    with pytest.raises(UserError, match=r"with --layer-kernels triton: its gradients differ.*--layer-kernels stock"):
        train_here(**settings, layer_kernels="triton")


def test_a_run_drops_a_wrong_kernel_times_the_others_and_keeps_its_choice_over_a_resume(
    settings, train_here, wrong_mlp, monkeypatch, caplog
):
    def use_slow_layers(model, family, patches, matrices):
        stock = model.get_decoder().norm.forward
        patches.set(model.get_decoder().norm, "forward", lambda x: clock.append(1) or stock(x))

    clock, take_step, paths = [], loop.take_step, fast_path.FAST_PATHS["layers"]
    monkeypatch.setattr("raft_fast.engine.self_check.time", SimpleNamespace(perf_counter=lambda: len(clock)))
    monkeypatch.setitem(paths, "triton", paths["triton"]._replace(why_unavailable=lambda *_: None))
    monkeypatch.setitem(paths, "liger", FastPath(lambda *_: None, use_slow_layers))
    monkeypatch.setattr(loop, "take_step", lambda *given: take_step(*given) if given[1].step == 1 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train_here(**settings, save_every=1)
    assert "layers: dropped triton: its gradients differ" in caplog.text
    assert "layers: dropped liger: it takes 1000.0 ms, and stock 0.0 ms" in caplog.text
    assert json.loads((settings["output"] / "unfinished.json").read_text())["kernels"]["layers"] == "stock"

    monkeypatch.setenv("XDG_CACHE_HOME", str(settings["output"].with_name("another cache")))
    monkeypatch.setattr(loop, "take_step", take_step)
    monkeypatch.delattr(Trial, "milliseconds")
    caplog.clear()
    train_here(**settings, save_every=1)
    assert "layers: stock (the run began with stock)" in caplog.text and "dropped" not in caplog.text


@pytest.mark.parametrize("fault", ["ignores the norm's weight", "gives NaN, as the stock layers do"])
def test_the_check_finds_a_kernel_that(settings, monkeypatch, fault):
    config = TrainConfig(**settings)
    inputs = read_inputs(config)
    trial = Trial(inputs.encoder, inputs.training[:1], config, torch.device("cpu"), timed=0)
    is_nan, right = "NaN" in fault, decoder.rms_norm
    if is_nan:
        trial._stock_errors += torch.inf
    wrong = torch.nan if is_nan else 1.0
    monkeypatch.setattr(decoder, "rms_norm", lambda x, weight, *rest: right(x, torch.full_like(weight, wrong), *rest))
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
    trial = Trial(inputs.encoder, inputs.training, config, torch.device("cpu"), timed=0)
    if fault == "forward" or train_vision:
        with pytest.raises(UserError, match="gradients differ"):
            trial.check(Kernels("torch_varlen"))
    else:
        assert "and an image" in trial.check(Kernels("torch_varlen"))
