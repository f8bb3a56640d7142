"""`RAFTTrainer` against the plain reference and against the engine."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from peft import PeftModel, prepare_model_for_kbit_training
from safetensors.torch import load_file

from examples import with_images
from raft_fast import RAFTCollator, RAFTTrainer, UserError, train
from raft_fast.model.frozen import dequantized
from raft_fast.store.recipes import read_recipe
from reference import tiny
from reference.loss import relative_error
from reference.trainer import PlainRaft, stock_model
from tests.warm_ranks import launch_warm

IMAGES = [["a.png"], ["a.png", "c.png"], [], ["b.png"], ["c.png"]]
BETA, LR = 30.0, 1.0
ONE_SGD_STEP = {
    "optim": "sgd",
    "learning_rate": LR,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "max_steps": 1,
}


def trainer_of(folders, rows, settings=(), dtype=torch.float32, **arguments):
    """Five rows in batches of 2, 2 and 1 make one step."""
    model = stock_model(folders[0], dtype)
    model = PeftModel.from_pretrained(model, folders[1], is_trainable=True) if folders[1] else model
    defaults = {"use_cpu": True, "save_strategy": "no", "logging_steps": 1}
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "per_device_eval_batch_size": 2}
    args = hf.TrainingArguments("out", **defaults | sizes | arguments)
    processor = hf.AutoProcessor.from_pretrained(folders[0])
    return RAFTTrainer(model, args, None, rows, rows, processor, beta=BETA, **dict(settings))


def plain_step(folders, data, dtype=torch.float32):
    """Returns the trained weights, with their gradients."""
    plain = PlainRaft(*folders, data, dtype)
    sft, reasoning, _ = plain.terms()
    (sft + BETA * reasoning).backward()
    return plain.trained


def error_of_step(before, after):
    ours = torch.cat([(value - after[name].cpu()).flatten() / LR for name, value in before.items()])
    return relative_error(ours, torch.cat([value.grad.flatten() for value in before.values()]))


@pytest.mark.parametrize(
    ("family", "has_adapter", "average", "arguments"),
    [
        ("qwen2_5_vl", True, "example", {"gradient_checkpointing": True}),
        ("gemma3", True, "token", {"gradient_checkpointing": True}),
        ("llava", False, "example", {}),
    ],
)
def test_an_accumulated_step_is_the_plain_one(tiny_model, tmp_path, family, has_adapter, average, arguments):
    folders, rows = (tiny_model(family)[0], has_adapter and tiny_model(family)[1]), tiny.rows(IMAGES)
    plain = PlainRaft(*folders, tiny.write_rows(tmp_path, rows))
    sft, reasoning, rda = plain.terms(sft_average=average)
    (sft + BETA * reasoning).backward()
    trainer = trainer_of(folders, rows, {"sft_average": average}, **ONE_SGD_STEP, **arguments)
    predicted = trainer.predict(rows[:2]).metrics
    before = trainer.evaluate()
    trainer.train()

    after = dict(trainer.model.named_parameters())
    moved = {name: value for name, value in plain.trained.items() if value.grad is not None}
    assert error_of_step(moved, after) < 1e-4
    logged = next(line for line in trainer.state.log_history if "loss" in line)
    expected = {"loss": (sft + BETA * reasoning).item(), "sft_loss": sft.item(), "reasoning_loss": reasoning.item()}
    assert {name: logged[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert logged["rda"] == before["eval_rda"] == rda
    assert {name: before[f"eval_{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert predicted["test_sft_loss"] != pytest.approx(sft.item(), rel=1e-4)
    assert not [
        module for module in trainer.model.modules() if "forward" in vars(module) and module is not trainer.model
    ]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks are CPU processes")
def test_five_rows_on_two_ranks_count_once_each(tiny_model, tmp_path):
    folders, data = tiny_model("qwen2_5_vl"), tiny.write_rows(tmp_path, tiny.rows(IMAGES))
    status, output = launch_warm(2, Path(__file__).with_name("under_ddp.py"), *folders, data)
    assert status == 0, output[-6000:]
    sft, reasoning, rda = PlainRaft(*folders, data).terms()
    expected = {"loss": (sft + BETA * reasoning).item(), "sft_loss": sft.item(), "rda": rda}
    for rank in range(2):
        parameters, evaluated, streamed, logged = torch.load(tmp_path / f"rank-{rank}.pt")
        assert error_of_step(plain_step(folders, data), parameters) < 1e-4
        for metrics, prefix in ((evaluated, "eval_"), (streamed, "eval_"), (logged, "")):
            assert {name: metrics[prefix + name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])  # packed, and with shared rows
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bf16_errs_at_most_twice_as_much_as_the_plain_passes_in_bf16(tiny_model, tmp_path, family, device):
    folders, rows = tiny_model(family), tiny.rows(IMAGES)
    exact, rounded = (
        plain_step(folders, tiny.write_rows(tmp_path, rows), each) for each in (torch.float32, torch.bfloat16)
    )
    trainer = trainer_of(folders, rows, dtype=torch.bfloat16, use_cpu=device == "cpu", **ONE_SGD_STEP)
    trainer.train()
    assert trainer.model.device.type == device
    limit = 2 * error_of_step(exact, {name: value - LR * value.grad for name, value in rounded.items()})
    assert error_of_step(exact, dict(trainer.model.named_parameters())) < limit < 0.5


def test_it_draws_the_engines_pairs_and_trains_its_adapter(tiny_model, tmp_path):
    folders, rows = tiny_model("qwen2_5_vl"), tiny.rows(IMAGES)
    for row in rows[:2]:
        row["negatives"] += [f"It is {n} doors." for n in range(5)]
    arguments = {"max_steps": 2, "learning_rate": 1e-3, "warmup_steps": 0, "lr_scheduler_type": "cosine", "seed": 3}
    data = tiny.write_rows(tmp_path, rows)
    (trainer := trainer_of(folders, rows, **arguments)).train()
    trainer.save_model("saved")
    settings = {"beta": BETA, "steps": 2, "batch_size": 5, "lr": 1e-3, "warmup_ratio": 0, "seed": 3}
    train(model=folders[0], adapter=folders[1], data=data, output=tmp_path / "run", **settings)

    engine_losses = [json.loads(line)["loss"] for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [line["loss"] for line in trainer.state.log_history[:2]] == pytest.approx(engine_losses, rel=1e-4)
    start, ours, theirs = (
        torch.cat([value.flatten() for _, value in sorted(load_file(folder / "adapter_model.safetensors").items())])
        for folder in (folders[1], tmp_path / "saved", tmp_path / "run/adapter")
    )
    assert relative_error(ours - start, theirs - start) < 1e-3  # AdamW magnifies the rounding of the smallest gradients


def test_mixed_precision_on_float32_weights_stays_close(tiny_model, tmp_path):
    folders, rows = tiny_model("qwen2_5_vl"), tiny.rows(IMAGES)
    sft, reasoning, _ = PlainRaft(*folders, tiny.write_rows(tmp_path, rows)).terms()
    loss = trainer_of(folders, rows, **ONE_SGD_STEP, bf16=True).train().training_loss
    assert 1e-5 < abs(loss / (sft + BETA * reasoning).item() - 1) < 2e-2


def test_a_4_bit_model_that_peft_has_prepared_errs_at_most_twice_as_much_as_its_stock_layers(tiny_model, tmp_path):
    pytest.importorskip("bitsandbytes")
    (folder, adapter), rows = tiny_model("llama"), tiny.rows([[]] * 2)
    nf4 = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    stock = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, quantization_config=nf4)
    model = PeftModel.from_pretrained(prepare_model_for_kbit_training(stock), adapter, is_trainable=True)
    plain = PlainRaft(folder, adapter, tiny.write_rows(tmp_path, rows))

    def with_gradients(copied):
        plain.model = copied.train()
        sft, reasoning, _ = plain.terms()
        (sft + BETA * reasoning).backward()
        return {name: value for name, value in copied.named_parameters() if value.grad is not None}

    exact = with_gradients(dequantized(model))
    stock_step = {name: value - LR * value.grad for name, value in with_gradients(model).items()}
    for module in model.modules():
        module.support_avx512bf16_for_cpu = True  # as bitsandbytes sets it on such a CPU
    args = hf.TrainingArguments("out", use_cpu=True, **ONE_SGD_STEP)
    RAFTTrainer(model, args, None, rows, None, plain.processor, beta=BETA).train()
    assert error_of_step(exact, dict(model.named_parameters())) < 2 * error_of_step(exact, stock_step) < 0.2
    assert read_recipe(Path("out/checkpoint-1/recipe.yaml")).quantize == "nf4"


def test_an_image_is_never_dropped(tiny_model, tmp_path):
    folder, rows = tiny_model("qwen2_5_vl")[0], tiny.rows(IMAGES)
    tiny.write_rows(tmp_path, rows)
    with pytest.raises(UserError, match="the batch:1: the row has images"):
        RAFTCollator(stock_model(folder), hf.AutoTokenizer.from_pretrained(folder))(rows)
    assert len(RAFTCollator(stock_model(folder), hf.AutoProcessor.from_pretrained(folder))(rows)["packed"].images) == 3


def test_a_hook_on_the_head_is_honoured(tiny_model, tmp_path):
    folders, rows = tiny_model("llama"), tiny.rows([[]] * 2)
    plain = PlainRaft(*folders, tiny.write_rows(tmp_path, rows))
    plain.model.get_output_embeddings().register_forward_hook(lambda *call: call[2] / 3)
    args = hf.TrainingArguments("out", use_cpu=True)
    metrics = RAFTTrainer(plain.model, args, eval_dataset=rows, processing_class=plain.processor).evaluate()
    assert metrics["eval_sft_loss"] == pytest.approx(plain.terms()[0].item(), rel=1e-4)


def test_the_example_with_images_learns(tiny_model):
    trainer = with_images.train(tiny_model("llava")[0], output_dir="out", max_steps=4, use_cpu=True)
    assert trainer.state.log_history[3]["loss"] < trainer.state.log_history[0]["loss"]


def test_hub_kernels_are_not_fetched_for_a_model_that_was_loaded_with_them(tiny_model, tmp_path, monkeypatch):
    folder, adapter = tiny_model("llama")
    model = PeftModel.from_pretrained(stock_model(folder), adapter, is_trainable=True)
    model.get_base_model()._use_kernels = True
    monkeypatch.setattr(hf.PreTrainedModel, "set_use_kernels", lambda *_, **__: pytest.fail("they would be fetched"))
    args = hf.TrainingArguments(tmp_path, use_cpu=True, max_steps=1, save_strategy="no")
    trainer = RAFTTrainer(model, args, None, tiny.rows([[]]), None, hf.AutoProcessor.from_pretrained(folder))
    assert trainer.train().global_step == 1
