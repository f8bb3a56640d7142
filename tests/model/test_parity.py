"""The whole fast path against three stock forward passes and Eq. 10 written out."""

import functools
from dataclasses import replace
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
import torch
import transformers

from raft_fast.batch.sampling import draw_traces
from raft_fast.batch.task import Task
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.batch.tree import load_pixels, pack
from raft_fast.config import AttentionBackend, TrainConfig
from raft_fast.data.reading import read_examples
from raft_fast.families import load_family, packed_families
from raft_fast.model.fast_path import Kernels, layers_of, recompute
from raft_fast.model.load import adapt, load_stock_model
from raft_fast.model.packed import PackedModel
from raft_fast.objectives import Scores, batch_loss
from reference import tiny
from reference.loss import DEVICE, relative_error
from reference.trainer import PlainRaft, save_random_adapter
from tests.model.test_attention import skip_unless_it_runs, use_stand_ins

IMAGES = {
    0: [[], [], [], []],
    1: [["a.png"], ["a.png"], [], ["b.png"]],
    2: [["a.png", "c.png"], ["c.png", "a.png"], ["a.png", "c.png"], ["a.png", "b.png"]],
}
# These differ from another family in their layers or their processor's class, so one kind of batch is enough.
RELATIVES = {"phi3": 0, "qwen3_vl_moe": 2, "smolvlm2": 2}
MAIN_FAMILIES = [each for each in tiny.TEXT_FAMILIES + tiny.VISION_FAMILIES if each not in RELATIVES]
CASES = [(f, n) for f in MAIN_FAMILIES for n in (IMAGES if f in tiny.VISION_FAMILIES else [0])] + [*RELATIVES.items()]
N_LINEARS = {"phi3": 4, "qwen3_vl_moe": 4}  # in a layer, where it is not 7


def batch_and_objective(model, data, **settings):
    examples = read_examples(data)
    config = TrainConfig(batch_size=len(examples), **settings)
    encoder = SequenceEncoder(model.family, Task.of(config))
    sequences = [sequence for example in examples for sequence in encoder.drawn(draw_traces(example, 0))]
    batch = pack(sequences, config.sharing)
    batch = replace(batch, pixels=model.images and load_pixels(model.family, batch.images))

    def objective(logprobs, cu_seqlens):
        return batch_loss(
            Scores(logprobs, cu_seqlens, logprobs.new_zeros(len(examples), 3), model.kernels.loss), config, 0
        )

    return batch, objective


def build(folders, data, dtype=torch.float32, kernels=None, device="cpu", checkpointed=0, **settings):
    config = TrainConfig(model=str(folders[0]), adapter=folders[1], **settings)
    family = load_family(config.model, config.max_image_tokens)
    adapted = adapt(load_stock_model(family, dtype, config.quantize), config.adapter, config)
    model = PackedModel(adapted, family, kernels or Kernels(), 2**20)
    recompute(layers_of(model.stock.get_decoder())[:checkpointed], model.patches)
    batch, objective = batch_and_objective(model, data, **settings)
    return model.to(device).train(), batch.to(device), objective


def step_of(model, batch, objective):
    model.zero_grad()
    loss, _ = objective(model(batch), batch.cu_seqlens)
    loss.backward()
    return loss, {name: value.grad for name, value in model.adapted.named_parameters() if value.requires_grad}


def fast_step(*arguments, **options):
    return step_of(*build(*arguments, **options))


_plain_terms = {}  # by model, rows and dtype: the SFT term and the reasoning term, each with its gradients


def plain_step(folders, data, beta, dtype=torch.float32):
    key = folders, data.read_text(), dtype
    if key not in _plain_terms:
        plain = PlainRaft(*folders, data, dtype)
        _plain_terms[key] = []
        for term in plain.terms()[:2]:
            gradients = torch.autograd.grad(term, list(plain.trained.values()))
            _plain_terms[key].append((term.detach(), dict(zip(plain.trained, gradients, strict=True))))
    (sft, of_sft), (reasoning, of_reasoning) = _plain_terms[key]
    return sft + beta * reasoning, {name: of_sft[name] + beta * of_reasoning[name] for name in of_sft}


def assert_same_step(fast, plain, n_trained=2 * 7 * 2):  # layers, linear layers in each, matrices
    assert relative_error(fast[0], plain[0]) < 1e-4
    assert fast[1].keys() == plain[1].keys()
    assert len(fast[1]) == n_trained
    for name, gradient in plain[1].items():
        assert relative_error(fast[1][name], gradient) < 1e-4, name


@pytest.mark.parametrize(("family", "n_images"), CASES)
def test_loss_and_every_gradient_match_at_each_level_of_sharing(tiny_model, tmp_path, family, n_images):
    """At the paper's beta the reasoning term is under the tolerance, so a large one shows it too."""
    data, folders = tiny.write_rows(tmp_path, tiny.rows(IMAGES[n_images])), tiny_model(family)
    model, _, _ = build(folders, data)
    for beta, checkpointed in ((1e-3, 0), (30.0, 1)):
        recompute(layers_of(model.stock.get_decoder())[:checkpointed], model.patches)
        for sharing in ("all", "pair", "none"):
            fast = step_of(model, *batch_and_objective(model, data, beta=beta, sharing=sharing))
            assert_same_step(fast, plain_step(folders, data, beta), 2 * N_LINEARS.get(family, 7) * 2)


@pytest.mark.parametrize("family", [*MAIN_FAMILIES, *N_LINEARS])
def test_the_triton_kernels_give_the_same_step(tiny_model, tmp_path, family):
    """Each kernel that the family can take has run."""
    data, folders = tiny.write_rows(tmp_path, tiny.rows(IMAGES[int("vl" in family)][:3])), tiny_model(family)
    kernels = Kernels(loss={"qwen2_5_vl": "triton", "gemma2": "cublas"}.get(family, "torch"), layers="triton")
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with profile, torch.backends.cudnn.flags(enabled=False):  # cuDNN convolves float32 in TF32
        fast = fast_step(folders, data, device=DEVICE, beta=30.0, kernels=kernels, checkpointed=int(family == "llama"))
    assert_same_step(fast, plain_step(folders, data, 30.0), 2 * N_LINEARS.get(family, 7) * 2)
    used = {event.name() for event in profile.profiler.kineto_results.events()} & {"_LoraMLP", "_RMSNorm", "_Rotate"}
    assert len(used) == (2 if family in ("gemma2", "qwen3_vl_moe") else 3)  # their MLPs are of other kinds


@pytest.mark.parametrize("family", [*MAIN_FAMILIES, *N_LINEARS])
def test_a_cpus_kernels_give_the_same_step(tiny_model, tmp_path, family):
    data, folders = tiny.write_rows(tmp_path, tiny.rows(IMAGES[int("vl" in family)])), tiny_model(family)
    kernels = Kernels("sdpa" if family == "gemma2" else "blocks", layers="torch")
    fast = fast_step(folders, data, beta=30.0, kernels=kernels, checkpointed=int(family == "llama"))
    assert_same_step(fast, plain_step(folders, data, 30.0), 2 * N_LINEARS.get(family, 7) * 2)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "smolvlm"])
def test_blocks_serve_a_frozen_tower_too(tiny_model, tmp_path, monkeypatch, family):
    data, folders = tiny.write_rows(tmp_path, tiny.rows(IMAGES[2])), tiny_model(family)
    plain = plain_step(folders, data, 30.0)
    monkeypatch.setattr("raft_fast.model.block_attention._BLOCK_PATCHES", 3)
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")
    assert_same_step(fast_step(folders, data, beta=30.0, kernels=Kernels("blocks")), plain)


def test_qwen2_5_vl_with_its_real_processor(tmp_path, real_inputs):
    processor = transformers.AutoProcessor.from_pretrained(real_inputs / "qwen2_5_vl_processor")
    model = tiny.save_model("qwen2_5_vl", tmp_path / "model", processor)
    folders = model, save_random_adapter(model, tmp_path / "adapter")
    data = tiny.write_rows(tmp_path, tiny.rows(IMAGES[2]))
    assert_same_step(fast_step(folders, data, beta=30.0), plain_step(folders, data, 30.0))


def test_every_packed_family_has_this_test(tiny_model):
    tested = {transformers.AutoConfig.from_pretrained(tiny_model(family)[0]).model_type for family, _ in CASES}
    assert tested == packed_families().keys()


def fill_the_interpreters_gaps(monkeypatch, kernels):
    """It has no libdevice, and it leaves a float argument a Python float."""
    import triton.language as tl
    from triton.runtime import interpreter

    def convert(value, stock=interpreter._implicit_cvt):
        if not isinstance(value, float):
            return stock(value)
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)

    monkeypatch.setattr(interpreter, "_implicit_cvt", convert)
    monkeypatch.setattr(kernels.rms_norm, "rsqrt", lambda values: tl.rsqrt(values))


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "qwen2_5_vl"])
@pytest.mark.slow
def test_ligers_kernels_give_the_same_step(tiny_model, tmp_path, monkeypatch, family):
    """On a CPU they run in Triton's interpreter, which is slow, so there is one short row."""
    kernels, calls = pytest.importorskip("liger_kernel.ops"), []
    if torch.device(DEVICE).type == "cpu":
        fill_the_interpreters_gaps(monkeypatch, kernels)
    for name in ("LigerRMSNormFunction", "LigerSiLUMulFunction", "LigerRopeFunction"):
        function = getattr(kernels, name)
        spy = lambda *arguments, name=name, apply=function.apply: calls.append(name) or apply(*arguments)  # noqa: E731
        monkeypatch.setattr(kernels, name, SimpleNamespace(apply=spy))
    data, folders = tiny.write_rows(tmp_path, tiny.rows([["a.png"] * ("vl" in family)])), tiny_model(family)
    with torch.backends.cudnn.flags(enabled=False):
        fast = fast_step(folders, data, device=DEVICE, beta=30.0, kernels=Kernels(layers="liger"))
    used = set(calls)
    calls.clear()
    assert_same_step(fast, plain_step(folders, data, 30.0))
    assert len(used) == (2 if family == "gemma2" else 3)  # its MLP is not SwiGLU
    assert not calls


@pytest.mark.parametrize("family", tiny.VISION_FAMILIES[:3])
def test_flash_attention_serves_the_tower_too(tiny_model, tmp_path, monkeypatch, family):
    use_stand_ins(monkeypatch)
    data, folders = tiny.write_rows(tmp_path, tiny.rows(IMAGES[2])), tiny_model(family)
    plain = plain_step(folders, data, 30.0)
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")
    assert_same_step(fast_step(folders, data, beta=30.0, kernels=Kernels("torch_varlen")), plain)


def test_compiled_layers_give_the_same_step_and_compile_once(tiny_model, tmp_path, monkeypatch):
    if torch.device(DEVICE).type == "cpu":  # the same graphs and guards, without minutes of compiling C++
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    folders, options = tiny_model("qwen2_5_vl"), {"kernels": Kernels(layers="compiled"), "device": DEVICE, "beta": 30.0}
    torch.compiler.reset()
    graphs = []
    for index, images in enumerate([IMAGES[1], IMAGES[0][:1], IMAGES[2] * 3]):
        data = tiny.write_rows(tmp_path, tiny.rows(images))
        with torch.backends.cudnn.flags(enabled=False):
            assert_same_step(fast_step(folders, data, checkpointed=index, **options), plain_step(folders, data, 30.0))
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert graphs[0] > 0 and graphs == graphs[:1] * 3


@pytest.mark.parametrize("family", [each for each in tiny.TEXT_FAMILIES + tiny.VISION_FAMILIES if "moe" not in each])
def test_a_micro_batch_never_reads_a_value_back_to_the_host(tiny_model, tmp_path, family):
    """Meta tensors have no values, so whatever would make the host wait for a GPU is an error on them."""
    data = tiny.write_rows(tmp_path, tiny.rows(IMAGES[2 if family in tiny.VISION_FAMILIES else 0]))
    model, batch, objective = build(tiny_model(family), data, checkpointed=1)
    if model.images:
        with torch.no_grad():
            model.eval()(batch)
    batch = replace(batch, pixels=None).to(torch.device("meta"))
    objective(model.to("meta").train()(batch), batch.cu_seqlens)[0].backward()
    assert all(value.grad.is_meta for value in model.parameters() if value.requires_grad)


@pytest.mark.parametrize("family", tiny.VISION_FAMILIES[:3])
def test_qwens_patch_embedding_runs_as_a_product(tiny_model, tmp_path, monkeypatch, family):
    data, folders = tiny.write_rows(tmp_path, tiny.rows(IMAGES[1][:1])), tiny_model(family)
    plain = plain_step(folders, data, 30.0)
    monkeypatch.delattr(torch.nn.functional, "conv3d")
    assert_same_step(fast_step(folders, data, beta=30.0), plain)


@pytest.mark.parametrize("family", ["mistral", "gemma2", "qwen2_5_vl"])
@pytest.mark.parametrize(
    ("device", "attention"),
    [("cpu", "sdpa"), ("cpu", "blocks")]
    + [pytest.param("cuda", name, marks=pytest.mark.gpu) for name in get_args(AttentionBackend)[1:]],
)
def test_bf16_errs_at_most_twice_as_much_as_the_plain_passes_in_bf16(tiny_model, tmp_path, family, device, attention):
    skip_unless_it_runs(attention, device, has_softcap=family == "gemma2")
    data, folders = tiny.write_rows(tmp_path, tiny.rows(IMAGES[2 if "vl" in family else 0])), tiny_model(family)
    exact = plain_step(folders, data, 1.0)[1]
    kernels = Kernels(attention, *(("cublas", "triton") if device == "cuda" else ("torch", "torch")))
    fast = fast_step(folders, data, torch.bfloat16, kernels, device, beta=1.0)[1]
    rounded = plain_step(folders, data, 1.0, torch.bfloat16)[1]

    def error(gradients):
        return relative_error(*(torch.cat([each[name].flatten() for name in exact]) for each in (gradients, exact)))

    assert error(fast) < 2 * error(rounded) < 0.5
