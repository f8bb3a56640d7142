"""Ranking against scoring each answer alone with the stock model."""

import itertools
import math
import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raft_fast.batch.task import Task
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.batch.trie import Node, Ranking, Search
from raft_fast.config import InferenceConfig
from raft_fast.data.reading import read_examples
from raft_fast.engine import ranking
from raft_fast.engine.start import start
from raft_fast.evaluation.calibration import fit_temperature
from raft_fast.families import load_family
from raft_fast.model.fast_path import FAST_PATHS
from reference import tiny
from reference.trainer import PlainRaft, save_random_adapter
from tests.model.test_attention import use_stand_ins

NAMES = ["card", "card fee", "card fees", "card lost", "car", "cash", "cash fee", "pin", "top up", "top up fee"]


def next_logprobs(prefix, seed, sharpness):
    logits = sharpness * np.random.default_rng([seed, len(prefix), *prefix]).normal(size=5)
    return logits - np.logaddexp.reduce(logits)


def logprob_of(tokens, *model):
    return sum(next_logprobs(tokens[:index], *model)[token] for index, token in enumerate(tokens))


def searched(answers, *model):
    search = Search(Node((), {tokens: str(tokens) for tokens in answers}))
    opened = []
    while nodes := search.next_nodes():
        opened.append(len(nodes))
        for node, _ in nodes:
            search.add(node.children, [logprob_of(child.prefix, *model) for child in node.children])
    return search.result(), opened


@given(
    st.sets(st.lists(st.integers(1, 4), max_size=4).map(lambda name: (*name, 0)), min_size=1, max_size=40),
    st.integers(0, 99),
    st.sampled_from([0.1, 1, 5]),
)
def test_the_search_finds_what_scoring_every_answer_does(answers, seed, sharpness):
    result, _ = searched(answers, seed, sharpness)
    scored = sorted(((logprob_of(tokens, seed, sharpness), str(tokens)) for tokens in answers), reverse=True)
    total = sum(math.exp(logprob) for logprob, _ in scored)
    assert result.top == [name for _, name in scored[:5]]
    assert result.probabilities() == pytest.approx([math.exp(logprob) / total for logprob, _ in scored[:5]], rel=0.0101)
    assert result.counts.sum() == len(answers)


def test_a_sure_model_opens_few_nodes_and_an_unsure_one_takes_few_rounds():
    answers = [(*name, 0) for name in itertools.product(range(1, 5), repeat=5)]
    assert sum(searched(answers, 0, 8)[1]) < len(answers) / 5
    assert len(searched(answers, 0, 0.1)[1]) < 20


@pytest.mark.parametrize(
    ("family", "settings", "has_room"),
    [
        ("qwen2", {}, True),
        ("qwen2", {"micro_batch_tokens": 16, "sharing": "none"}, True),
        ("qwen2", {}, False),
        ("mistral", {"attention": "blocks", "layer_kernels": "torch"}, True),
        ("mistral", {"attention": "torch_varlen"}, True),
        ("qwen2", {"head": "adapted"}, True),
        ("gemma2", {}, True),
        ("qwen2_5_vl", {"attention": "blocks"}, True),
        ("qwen3_vl", {"layer_kernels": "torch"}, True),
        ("smolvlm", {}, True),
        ("gpt2", {}, True),
        ("paligemma", {}, True),
    ],
)
def test_it_equals_scoring_each_answer_alone(family, settings, has_room, tiny_model, tmp_path, ranks, monkeypatch):
    model, adapter = tiny_model(family)
    if settings.get("head"):
        adapter, settings = save_random_adapter(model, tmp_path / "adapter", ".*(q_proj|lm_head)"), {}
    if settings.get("attention") == "torch_varlen":
        use_stand_ins(monkeypatch)
        monkeypatch.setitem(FAST_PATHS["attention"], "torch_varlen", FAST_PATHS["attention"]["sdpa"])  # runs anywhere
    loaded = load_family(str(model), InferenceConfig().max_image_tokens)
    images = [["a.png"], ["b.png"], ["a.png"]] if loaded.processor else [[]] * 3
    rows = tiny.rows(images)
    data = tiny.write_rows(tmp_path, rows)
    examples = read_examples(data)
    encoder = SequenceEncoder(loaded, Task())
    config = InferenceConfig(model=str(model), adapter=adapter, precision="float32", startup_check=False, **settings)
    if not has_room:  # after the first rounds
        rooms = iter([True, True])
        monkeypatch.setattr(ranking._GrowingTree, "has_room", lambda *_: next(rooms, False))
    names = [NAMES, NAMES, NAMES[3:0:-1]]
    roots = [encoder.trie(example, own) for example, own in zip(examples, names, strict=True)]
    with closing(start(config, encoder, examples, ranks)) as engine:
        results = ranking.rank(engine, [encoder.prompt(example) for example in examples], roots)

    plain = PlainRaft(model, adapter, data)
    for row, own, result in zip(rows, names, results, strict=True):
        with torch.no_grad():
            scores = {name: plain.logprobs(row, row["question"], name).sum().item() for name in own}
        assert result.top == sorted(scores, key=scores.get, reverse=True)[:5]
        assert result.logprobs[: len(result.top)] == pytest.approx([scores[name] for name in result.top], rel=1e-5)


def test_the_fitted_temperature_is_the_one_that_made_the_answers():
    generator = random.Random(0)
    rankings = []
    for _ in range(2000):
        logits = np.sort([generator.gauss(0, 6) for _ in range(5)])[::-1]
        rankings.append(Ranking(list("abcde"), 2, logits, np.ones(5)))
    is_right = [generator.random() < each.probabilities(3.0)[0] for each in rankings]
    assert fit_temperature(rankings, is_right) == pytest.approx(3.0, rel=0.1)


def test_a_few_right_answers_do_not_make_it_certain():
    sure = Ranking(["a", "b"], 2, np.array([0.0, -12.0]), np.ones(2))
    temperature = fit_temperature([sure, replace(sure), replace(sure)], [True] * 3)
    assert sure.probabilities(temperature)[0] == pytest.approx(0.8, abs=1e-3)
