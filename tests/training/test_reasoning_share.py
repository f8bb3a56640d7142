import pytest
import torch

from raft_fast.training import reasoning_share
from reference import tiny
from reference.trainer import INSTRUCTION, PlainRaft
from tests.launching import read_lines
from tests.training.victims import outcome


@pytest.fixture
def settings(tiny_model, tmp_path):
    model, adapter = tiny_model("qwen2")
    paths = {"model": str(model), "adapter": adapter, "data": tiny.write_rows(tmp_path, tiny.rows([[], []]))}
    return paths | {"output": tmp_path / "run", "precision": "float32", "batch_size": 2, "startup_check": False}


@pytest.mark.parametrize(("objective", "beta"), [("raft", 1e-3), ("orpo", 0.5)])
def test_the_share_is_that_of_an_identity_layer_before_the_head(settings, train_here, objective, beta):
    train_here(**settings, objective=objective, beta=beta, steps=1, micro_batch_tokens=1)
    plain, identity = PlainRaft(settings["model"], settings["adapter"], settings["data"]), torch.eye(64)
    plain.model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0] @ identity.requires_grad_().T)
    imitation, reasoning, _ = plain.terms()
    if objective == "orpo":
        traces = [plain.logprobs(row, row["question"] + INSTRUCTION, row["positives"][0]) for row in plain.rows]
        imitation = -torch.cat(traces).mean()
    term, whole = (
        torch.autograd.grad(loss, identity, retain_graph=True)[0].norm()
        for loss in (beta * reasoning, imitation + beta * reasoning)
    )
    [first] = read_lines(settings["output"] / "metrics.jsonl")
    assert first["reasoning_share"] == pytest.approx((term / whole).item(), rel=1e-4)


def test_measuring_changes_no_bit_and_a_small_share_gets_a_warning(settings, train_here, monkeypatch, caplog):
    def train(name, **changes):
        caplog.clear()
        train_here(**settings | {"output": settings["output"] / name, "steps": 7, "adapter": None} | changes)
        return read_lines(settings["output"] / name / "metrics.jsonl")

    metrics = train("measured", lora_dropout=0.1)
    assert [line["step"] for line in metrics if "reasoning_share" in line] == [1, 5, 7]
    median = sorted(line["reasoning_share"] for line in metrics if "reasoning_share" in line)[1]
    assert median < 0.01 and f"warning: the reasoning term made {100 * median:.3g}%" in caplog.text
    assert train("large", beta=10)[0]["reasoning_share"] > 0.01
    assert "warning: the reasoning term" not in caplog.text

    monkeypatch.setattr(reasoning_share, "is_due", lambda *_: False)
    assert [line["grad_norm"] for line in train("unmeasured", lora_dropout=0.1)] == [m["grad_norm"] for m in metrics]
    ours, theirs = (outcome(settings["output"] / name) for name in ("measured", "unmeasured"))
    assert ours["adapter/adapter_model.safetensors"] == theirs["adapter/adapter_model.safetensors"]
