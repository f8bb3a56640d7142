"""Each objective, through a whole run, against its equation written out on stock forward passes."""

import math

import pytest
import torch
from peft import PeftModel

from raft_fast.config import TrainConfig
from raft_fast.objectives import OBJECTIVES, Objective, Scores, batch_loss
from raft_kernels import token_logprobs
from reference import tiny
from reference.loss import relative_error
from reference.trainer import INSTRUCTION, PlainRaft, stock_model
from tests.launching import read_lines

LR, STEPS = 3e-3, 3


def log_odds(logprobs):
    likelihood = logprobs.mean().exp()
    return torch.log(likelihood / (1 - likelihood))


def log_sigmoid(x):
    return torch.log(1 / (1 + torch.exp(-x)))


def mean(values):
    values = list(values)
    return sum(values) / len(values)


# Each takes the batch: for every row, the token log-probabilities of y, z+ and each z-, now and at the start.
def raft(rows, start):
    return -mean(y.sum() + 5 * mean(log_sigmoid(log_odds(z) - log_odds(w)) for w in wrong) for y, z, *wrong in rows)


def raft_without_negative(rows, start):
    return -mean(y.sum() + 5 * log_sigmoid(log_odds(z)) for y, z, _ in rows)


def raft_without_positive(rows, start):
    return -mean(y.sum() + 5e3 * log_sigmoid(-log_odds(w)) for y, _, w in rows)


def raft_swapped(rows, start):
    return raft([(y, w, z) for y, z, w in rows], start)


def cot(rows, start):
    return -mean(z.sum() for _, z, _ in rows)


def dpo(rows, start):
    def gain(now, then):
        return now.sum() - then.sum()

    return -mean(
        mean(log_sigmoid(0.1 * (gain(z, z0) - gain(w, w0))) for w, w0 in zip(wrong, wrong0, strict=True))
        for (_, z, *wrong), (_, z0, *wrong0) in zip(rows, start, strict=True)
    )


def simpo(rows, start):
    return -mean(log_sigmoid(2 * z.mean() - 2 * w.mean() - 1) for _, z, w in rows)


def orpo(rows, start):
    likelihood = torch.cat([z for _, z, _ in rows]).mean()
    return -likelihood - 0.1 * mean(log_sigmoid(log_odds(z) - log_odds(w)) for _, z, w in rows)


CASES = {
    "sft": (lambda rows, start: -mean(y.sum() for y, *_ in rows), {"objective": "sft"}),
    "cot": (cot, {"objective": "cot"}),
    "dpo": (dpo, {"objective": "dpo"}),
    "dpo, several negatives": (dpo, {"objective": "dpo", "negatives": 3, "micro_batch_tokens": 1}),
    "simpo": (simpo, {"objective": "simpo"}),
    "orpo": (orpo, {"objective": "orpo", "micro_batch_tokens": 1}),
    "raft, several negatives": (raft, {"beta": 5, "negatives": 3}),
    "raft without z-": (raft_without_negative, {"beta": 5, "without": "negative"}),
    "raft without z+": (raft_without_positive, {"beta": 5e3, "without": "positive"}),
    "raft, swapped": (raft_swapped, {"beta": 5, "swap_pairs": 1}),
    "raft, no instruction": (raft, {"beta": 5, "instruction": ""}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_run_from_an_earlier_adapter_follows_the_equation(name, tiny_model, tmp_path, train_here):
    equation, settings = CASES[name]
    rows = [row for row in tiny.rows([["a.png"], [], [], ["c.png"]]) if "positives" in row]
    for index, row in enumerate(rows if "negatives" in settings else ()):
        row["negatives"] += ["It is the answer.", "So it is red."][:index]
    (model, adapter), data = tiny_model("qwen2_5_vl"), tiny.write_rows(tmp_path, rows)
    paths = {"model": str(model), "adapter": adapter, "data": data, "output": tmp_path / "out"}
    recipe = {"steps": STEPS, "batch_size": 3, "lr": LR, "max_grad_norm": 0}
    train_here(**paths, **settings, **recipe, precision="float32", startup_check=False)

    plain = PlainRaft(model, adapter, data)
    instruction = "" if "instruction" in settings else INSTRUCTION

    def batch():
        return [
            [plain.logprobs(row, row["question"], row["answer"])]
            + [plain.logprobs(row, row["question"] + instruction, z) for z in row["positives"] + row["negatives"]]
            for row in rows
        ]

    with torch.no_grad():
        start, first = batch(), [value.clone() for value in plain.trained.values()]
    optimizer = torch.optim.AdamW(plain.trained.values(), weight_decay=0)
    for metrics, rate in zip(read_lines(tmp_path / "out/metrics.jsonl"), [LR, LR, LR / 2], strict=True):
        loss = equation(batch(), start)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.trained.values(), math.inf)
        assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
    saved = dict(PeftModel.from_pretrained(stock_model(model), tmp_path / "out/adapter").named_parameters())
    moved = [
        torch.cat([(end[key] - value).flatten() for key, value in zip(plain.trained, first, strict=True)])
        for end in (saved, plain.trained)
    ]
    assert relative_error(*moved) < 1e-3


@pytest.mark.parametrize("objective", ["dpo", "simpo", "orpo"])
def test_the_preference_losses_have_ligers_values_and_gradients(objective):
    liger = pytest.importorskip("liger_kernel.chunked_loss")
    torch.manual_seed(0)
    hidden, earlier = torch.randn(2, 4, 6, 8).unbind()  # two chosen rows, then two rejected
    weight, targets = torch.randn(20, 8), torch.randint(20, (4, 6))
    targets[0, 4:] = targets[3, 2:] = -100
    hidden.requires_grad_()
    if objective == "dpo":
        loss = liger.LigerFusedLinearDPOLoss(beta=0.1, compiled=False)
        expected = loss(weight, hidden, targets, ref_input=earlier, ref_weight=weight)[0]
    elif objective == "simpo":
        loss = liger.LigerFusedLinearSimPOLoss(beta=2.0, gamma=1.0, compute_nll_loss=False, compiled=False)
        expected = loss(weight, hidden, targets)[0]
    else:
        expected = liger.LigerFusedLinearORPOLoss(beta=0.1, compiled=False)(weight, hidden, targets)[0]

    order = [0, 2, 1, 3]
    logprobs = token_logprobs(hidden, weight, targets)[order][targets[order] != -100]
    reference = torch.nn.functional.pad(token_logprobs(earlier, weight, targets).sum(1)[order].view(2, 2), (1, 0))
    cu_seqlens = torch.tensor([0, 0, 4, 6, 0, 6, 2]).cumsum(0)
    actual, _ = batch_loss(Scores(logprobs, cu_seqlens, reference), TrainConfig(objective=objective, batch_size=2), 10)
    assert relative_error(actual, expected) < 1e-5
    assert relative_error(*(torch.autograd.grad(value, hidden)[0] for value in (actual, expected))) < 1e-5


def test_an_objective_that_imitates_the_answer_gets_its_reference_too(tiny_model, tmp_path, train_here, monkeypatch):
    seen = []

    def prefers(scores, config):
        seen.append((scores.sums.detach(), scores.reference_sums))
        return scores.bradley_terry(scores.sums - scores.reference_sums)

    monkeypatch.setitem(OBJECTIVES, "dpo", Objective("Anchored", "answer", prefers, beta=1, needs_reference=True))
    paths = {"model": str(tiny_model("llama")[0]), "data": tiny.write_rows(tmp_path, tiny.rows([[]] * 3))}
    train_here(**paths, output=tmp_path / "out", objective="dpo", unpaired="keep", steps=1, batch_size=3)
    (sums, reference), _ = seen  # the second call measures reasoning_share
    assert (sums[:, 0] < 0).all() and relative_error(reference, sums) < 1e-5
