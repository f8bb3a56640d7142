"""`--quantize fp8`, against a plain model whose products are emulated."""

import json
import shutil
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.step_workloads import SHAPES, save_family, workload
from raft_fast.batch.tree import pack
from raft_fast.commands.export import ExportConfig, export
from raft_fast.engine.self_check import check_fp8_products
from raft_fast.errors import UserError
from raft_fast.families import load_family
from raft_fast.model import quantization
from raft_fast.model.fast_path import Kernels, layers_of, recompute
from raft_fast.model.frozen import FP8Linear, fp8_weights, keep_transposes, to_fp8
from raft_fast.model.load import adapt, load_stock_model, random_model
from raft_fast.model.packed import PackedModel
from raft_fast.training import loop
from raft_kernels import fp8, frozen
from reference import tiny
from reference.fp8 import emulate
from reference.loss import relative_error
from reference.trainer import PlainRaft, stock_model
from tests.launching import read_lines
from tests.model.test_parity import build, fast_step

ON_CPU = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU multiplies FP8 only for bf16")


def rows_to_try(folder, images=()):
    """Yields data files of one row each.

    float32's last bit can move a value to the next FP8 number, and that spreads through the model. Most short rows
    are spared it, so a right product agrees with the emulation to float32's precision on one of them.
    """
    for number in range(8):
        row = {
            "id": f"r{number}",
            "question": f"Is it {number}?",
            "answer": "red",
            "positives": ["It is red"],
            "negatives": ["a food"],
        }
        yield tiny.write_rows(folder, [tiny.rows([list(images)])[0] | row | {"system": None}])


def flat(gradients, names):
    return torch.cat([gradients[name].flatten().cpu() for name in names])


def plain_gradients(plain, beta):
    sft, reasoning, _ = plain.terms()
    return dict(zip(plain.trained, torch.autograd.grad(sft + beta * reasoning, plain.trained.values()), strict=True))


@ON_CPU
@pytest.mark.parametrize(
    ("family", "layers"),
    [("qwen2_5_vl", "stock"), ("qwen2_5_vl", "triton"), ("gemma2", "triton"), ("phi3", "triton"), ("qwen3", "torch")],
)
def test_the_gradient_is_the_emulations(tiny_model, tmp_path, family, layers):
    folders = tiny_model(family)
    options = {"kernels": Kernels(layers=layers), "checkpointed": 1, "sharing": "none", "quantize": "fp8"}

    def error(data):
        plain = PlainRaft(*folders, data)
        emulate(plain.model, joins_products=layers != "stock")
        emulated, ours = plain_gradients(plain, 30.0), fast_step(folders, data, beta=30.0, **options)[1]
        return relative_error(flat(ours, emulated), flat(emulated, emulated))

    assert any(error(data) < 1e-4 for data in rows_to_try(tmp_path, ["a.png"] * ("vl" in family)))


def gradient_on_traces(folders, data, **options):
    """The gradient of the input embeddings of the traces' own tokens, which only the reasoning term reaches."""
    model, batch, objective = build(folders, data, beta=1e-3, **options)
    embeddings = []
    model.stock.get_input_embeddings().register_forward_hook(lambda *call: embeddings.append(call[2].requires_grad_()))
    objective(model(batch), batch.cu_seqlens)[0].backward()
    sequences = batch.predictor_rows.split(batch.cu_seqlens.diff().tolist())
    rows = torch.cat([own[1:] for index, own in enumerate(sequences) if index % 3])
    answers = torch.cat(sequences[::3])
    return embeddings[0].grad[rows].flatten().double().cpu(), float(embeddings[0].grad[answers].norm(dim=1).max())


def with_one_scale_a_tensor(x):
    scales = fp8.scale_of(x.abs().amax()).repeat(len(x), 1)
    return fp8.FP8Rows((x / scales).to(fp8.E4M3), scales)


@ON_CPU
@pytest.mark.parametrize("sharing", ["all", "none"])
def test_the_reasoning_term_survives_beside_the_sft_term(tiny_model, tmp_path, monkeypatch, sharing):
    rows = [row | {key: [row[key][0] * 12] for key in ("positives", "negatives")} for row in tiny.rows([[]])]
    data, folders = tiny.write_rows(tmp_path, rows), tiny_model("qwen2")
    exact, answers = gradient_on_traces(folders, data, sharing=sharing)
    assert exact.view(-1, 64).norm(dim=1).median() < 1e-4 * answers

    def cosine(**options):
        ours, _ = gradient_on_traces(folders, data, sharing=sharing, quantize="fp8", **options)
        return torch.cosine_similarity(ours, exact, dim=0, eps=1e-30)

    assert cosine() > 0.75 and cosine(kernels=Kernels(layers="triton")) > 0.75
    monkeypatch.setattr(fp8, "quantize_rows", with_one_scale_a_tensor)
    assert cosine() < 0.5


@pytest.fixture(scope="module")
def cub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("7b")
    family = save_family("7b", folder)
    family.text_config.num_hidden_layers = 2
    family.config.vision_config.depth = 1
    return workload(family, None, SHAPES["cub"], 1, folder)


@pytest.mark.parametrize(
    ("layers", "tuning", "keeps"),
    [
        ("triton", {}, True),
        ("triton", {"lora_rank": 33}, False),
        ("triton", {"lora_dropout": 0.1}, True),
        ("triton", {"lora_targets": ("q_proj", "v_proj")}, True),
        ("stock", {}, False),
    ],
)
def test_at_the_7bs_widths_every_product_has_a_layout_that_a_gpu_takes(cub, monkeypatch, layers, tuning, keeps):
    """Meta tensors enforce a GPU's rules for strides, widths and scales. Those for a bias are checked here."""
    from triton.runtime.jit import KernelInterface

    def checked(left, right, *scales, bias=None, out_dtype, scaled_mm=torch._scaled_mm, **options):
        assert out_dtype == torch.bfloat16 and (bias is None or bias.dtype == out_dtype)
        assert left.is_contiguous() and right.T.is_contiguous() and all(scale.is_contiguous() for scale in scales)
        products.append(options.get("use_fast_accum", False))
        return scaled_mm(left, right, *scales, bias=bias, out_dtype=out_dtype, **options)

    products, meta = [], torch.device("meta")
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: lambda *arguments, **keywords: None)
    monkeypatch.setattr(torch, "_scaled_mm", checked)
    stock = quantization.quantize_to_fp8(random_model(cub.family, cub.family.config, torch.bfloat16, meta), cub.family)
    keep_transposes(stock, keeps)
    model = PackedModel(adapt(stock, None, cub.config.model_copy(update=tuning)), cub.family, Kernels(layers=layers))
    batch = replace(pack(cub.groups[0], "all"), images=()).to(meta)
    logprobs = model.train()(batch)
    n_forward = 4 if layers == "triton" and "lora_dropout" not in tuning else 7
    assert products == [True] * 2 * n_forward
    logprobs.sum().backward()
    assert products.count(False) == 2 * n_forward - (1 if n_forward == 4 else 3)  # the embeddings need no gradient
    recompute(layers_of(stock.get_decoder()), model.patches)
    model(batch).sum().backward()
    assert all(value.grad.is_meta for value in model.parameters() if value.requires_grad)


@ON_CPU
def test_an_adapter_trains_resumes_is_evaluated_in_fp8_and_merges_into_the_original(
    tiny_model, tmp_path, train_here, evaluate_here, monkeypatch
):
    (model, _), run, take_step = tiny_model("qwen2"), tmp_path / "run", loop.take_step
    data = tiny.write_rows(tmp_path, tiny.rows([[], []]))
    settings = {"model": str(model), "data": data, "steps": 3, "batch_size": 2, "lr": 1e-2, "quantize": "fp8"}
    settings |= {"lora_rank": 5, "lora_dropout": 0.1, "checkpointed_layers": 1, "micro_batch_tokens": 1}
    train_here(**settings, output=tmp_path / "whole")
    with monkeypatch.context() as patches, pytest.raises(ZeroDivisionError):
        patches.setattr(loop, "take_step", lambda *given: take_step(*given) if given[1].step < 3 else 1 / 0)
        train_here(**settings, output=run, save_every=1, startup_check=False)
    train_here(**settings, output=run, save_every=1, startup_check=False)
    whole, resumed = (load_file(each / "adapter/adapter_model.safetensors") for each in (tmp_path / "whole", run))
    assert all(value.dtype == torch.float32 and value.equal(resumed[name]) for name, value in whole.items())

    data = tiny.write_rows(tmp_path, [json.loads(each.read_text()) for each in rows_to_try(tmp_path)])
    _, predictions = evaluate_here(adapter=run / "adapter", data=data, output=run / "test", max_new_tokens=3)
    plain = PlainRaft(model, run / "adapter", data)
    plain.model.eval()
    unquantised = plain.terms()[0].item()
    emulate(plain.model)
    assert any(
        ours["answer_logprob"] == pytest.approx(plain.logprobs(row, row["question"], "red").sum().item(), rel=1e-5)
        and ours["output"] == plain.generate(row, row["question"], 3)[0]
        for ours, row in zip(predictions, plain.rows, strict=True)
    )

    export(ExportConfig(adapter=run / "adapter", output=tmp_path / "merged"))
    assert PlainRaft(tmp_path / "merged", None, data).terms()[0].item() == pytest.approx(unquantised, rel=1e-4)


@ON_CPU
def test_shared_rows_train_in_fp8(tiny_model, tmp_path, train_here, caplog):
    (model, adapter), run = tiny_model("granite"), tmp_path / "run"

    def agrees(data):
        settings = {"model": str(model), "adapter": adapter, "data": data, "steps": 1, "batch_size": 1}
        train_here(**settings, output=run, overwrite=True, quantize="fp8")
        [step], plain = read_lines(run / "metrics.jsonl"), PlainRaft(model, adapter, data)
        emulate(plain.model)
        # A shared token's two gradients are rounded together here, and apart in the plain passes.
        norm = pytest.approx(flat(plain_gradients(plain, 1e-3), plain.trained).norm().item(), rel=0.05)
        return step["sft_loss"] == pytest.approx(plain.terms()[0].item(), rel=1e-5) and step["grad_norm"] == norm

    assert any(map(agrees, rows_to_try(tmp_path)))
    assert "falling back" not in caplog.text


@pytest.mark.gpu
def test_on_a_gpu_fp8_passes_its_check_and_trains(tiny_model, tmp_path, train_here):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    (model, adapter), data = tiny_model("qwen2_5_vl"), tiny.write_rows(tmp_path, tiny.rows([["a.png"], []]))
    settings = {"model": str(model), "adapter": adapter, "data": data, "steps": 1, "batch_size": 2}
    train_here(**settings, output=tmp_path, quantize="fp8", layer_kernels="triton")
    [step] = read_lines(tmp_path / "metrics.jsonl")
    assert step["sft_loss"] == pytest.approx(PlainRaft(model, adapter, data).terms()[0].item(), rel=0.1)


@ON_CPU
@pytest.mark.parametrize("fault", ["one scale", "no transpose"])
def test_the_check_before_the_first_step_finds_a_wrong_product(tiny_model, tmp_path, train_here, monkeypatch, fault):
    if fault == "one scale":
        monkeypatch.setattr(fp8, "quantize_rows", with_one_scale_a_tensor)
    else:
        monkeypatch.setattr(
            frozen.FP8Weight, "_column_major", lambda weight: weight.values.view(-1, weight.out_features).T
        )
    data = tiny.write_rows(tmp_path, tiny.rows([[]]))
    finding = "nearest FP8 values" if fault == "one scale" else "FP8 products differ from a plain emulation"
    with pytest.raises(UserError, match=f"{finding}.*--quantize none"):
        train_here(model=str(tiny_model("qwen2")[0]), data=data, output=tmp_path, quantize="fp8")


@pytest.mark.parametrize(("nudge", "passes"), [(1 + 2**-10, True), (1 - 2**-10, True), (1 - 2**-3, False)])
def test_the_check_allows_either_neighbour_at_a_tie_and_nowhere_else(monkeypatch, nudge, passes):
    """Ada's quantiser rounds twice. In these rows all values but the largest are ties."""

    def nudged(x):
        scales = fp8.quantize_rows(x).scales
        return fp8.FP8Rows((x / scales * nudge).to(fp8.E4M3), scales)

    [layer] = to_fp8([torch.nn.Linear(32, 32)], torch.device("cpu"))
    layer.frozen.quantize_rows = layer.joined.quantize_rows = nudged
    ties = torch.tensor([448.0, *[272.0, 304.0] * 15, 272.0])
    monkeypatch.setattr(torch, "randn", lambda n_rows, width, device: ties.expand(n_rows, width))
    with nullcontext() if passes else pytest.raises(UserError, match="nearest FP8 values"):
        check_fp8_products(layer, torch.float32)


def test_only_the_language_models_layers_are_quantised_and_a_cast_leaves_them_alone(tiny_model):
    family = load_family(str(tiny_model("qwen2_5_vl")[0]), 1280)
    model = load_stock_model(family, torch.float32, "fp8")
    names = [name for name, module in model.named_modules() if isinstance(module, FP8Linear)]
    assert len(names) == 14 and all("language_model.layers" in name for name in names)
    assert len({weight.values.untyped_storage().data_ptr() for weight in fp8_weights(model)}) == 8
    tokens = torch.arange(9, 20)[None]
    before = model(tokens).logits
    assert model.double().float()(tokens).logits.equal(before)


def test_layers_that_mambas_kernels_read_keep_their_precision():
    config = AutoConfig.for_model("mamba", hidden_size=32, time_step_rank=16, num_hidden_layers=1, vocab_size=16)
    family = SimpleNamespace(config=config, text_config=config)
    model = quantization.quantize_to_fp8(AutoModelForCausalLM.from_config(config), family)
    names = [name for name, each in model.named_modules() if isinstance(each, FP8Linear)]
    assert names == ["backbone.layers.0.mixer.in_proj"]


def test_what_cannot_work_is_refused_by_name(tiny_model, tmp_path, monkeypatch):
    folder = tiny_model("llama")[0]
    family = load_family(str(folder), 1280)
    with pytest.raises(UserError, match="--shard does not work with --quantize fp8"):
        load_stock_model(family, torch.float32, "fp8", is_sharded=True)
    for name, options in {"DoRA": {"use_dora": True}, "pissa": {"init_lora_weights": "pissa"}}.items():
        get_peft_model(stock_model(folder), LoraConfig(**options)).save_pretrained(tmp_path / name)
        with pytest.raises(UserError, match=f"{name}.* does not work with --quantize fp8"):
            adapt(load_stock_model(family, torch.float32, "fp8"), tmp_path / name)

    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100")
    for capability, dtype, cause in [((8, 0), torch.bfloat16, "A100 has no FP8"), ((9, 0), torch.float32, "bfloat16")]:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device, value=capability: value)
        with pytest.raises(UserError, match=cause):
            load_stock_model(family, dtype, "fp8", device_map={"": "cuda"})

    family.config.hidden_size = 72
    with pytest.raises(UserError, match="whose widths 16 divides"):
        load_stock_model(family, torch.float32, "fp8")
    weights = {"weights": {"type": "float", "num_bits": 8}}
    for stored in [
        {"quant_method": "fbgemm_fp8"},
        {"quant_method": "compressed-tensors", "config_groups": {0: weights}},
    ]:
        family.config.quantization_config = stored
        with pytest.raises(UserError, match="Give the unquantised model that it was made from, with --quantize fp8"):
            load_stock_model(family, torch.float32)


@ON_CPU
@pytest.mark.parametrize("quantize", ["none", "fp8"])
def test_a_checkpoint_in_block_scaled_fp8_trains_as_its_plain_weights_do(tiny_model, tmp_path, quantize):
    model, adapter = tiny_model("qwen2")
    stored, plain = (shutil.copytree(model, tmp_path / name) for name in ("stored", "plain"))
    weights = load_file(model / "model.safetensors")
    packed = dict(weights)
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        scales = torch.rand(len(weights[name]) // 16, weights[name].shape[1] // 16) / 200 + 0.005
        whole = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
        packed |= {name: (weights[name] / whole).to(fp8.E4M3), f"{name}_scale_inv": scales}
        weights[name] = packed[name].float() * whole
    save_file(packed, stored / "model.safetensors")
    save_file(weights, plain / "model.safetensors")
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [16, 16],
    }
    (stored / "config.json").write_text(json.dumps(config))

    data = tiny.write_rows(tmp_path, tiny.rows([[]]))
    ours, theirs = (fast_step((each, adapter), data, quantize=quantize) for each in (stored, plain))
    assert ours[0].equal(theirs[0]) and flat(ours[1], ours[1]).equal(flat(theirs[1], ours[1]))
