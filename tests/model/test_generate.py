"""Batched generation, against transformers' own `generate` on one prompt at a time."""

from dataclasses import replace

import pytest
import torch

from raft_fast.batch.task import Task
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.data.reading import read_examples
from raft_fast.errors import UserError
from raft_fast.families import load_family
from raft_fast.families.base import VisionFamily
from raft_fast.model import decoding
from raft_fast.model.generate import Generator
from raft_fast.model.vision import ImageFeatures
from reference import tiny
from reference.trainer import PlainRaft
from tests.model.test_shared_rows import IN_EVERY_ROW, MIXED, VISION_MODELS, folders_of

TEXT_MODELS = ["llama", "mistral", "gemma2", "gpt2"]
ORDER = [0, 1, 0, 2, 3, 1, 0]  # of the rows that are asked


class Case:
    """A tiny model with an adapter, which stops at one token in seven, so that replies differ in length."""

    def __init__(self, tiny_model, folder, name, free_bytes=1e12):
        images = [[]] * 4
        if name in VISION_MODELS + tiny.VISION_FAMILIES:
            images = IN_EVERY_ROW if name in ("mllama", "paligemma") else MIXED
        folders, data = folders_of(tiny_model, name, folder), tiny.write_rows(folder, tiny.rows(images))
        self.plain = PlainRaft(*folders, data)
        self.model = self.plain.model.get_base_model().eval()
        self.family = load_family(str(folders[0]), 1280)
        self.model.generation_config.eos_token_id = list(range(2, self.family.text_config.vocab_size, 7))
        self.encoder = SequenceEncoder(self.family, Task())
        self.prompts = list(map(self.encoder.prompt, read_examples(data)))
        places_features = isinstance(self.family, VisionFamily) and name != "mllama"
        self.images = ImageFeatures(self.family, 0) if places_features else None
        self.generator = Generator(self.model, self.family, lambda: free_bytes, self.images)
        self.shapes = []  # of the tokens in each forward pass
        self.model.get_input_embeddings().register_forward_pre_hook(lambda _, given: self.shapes.append(given[0].shape))

    def generate(self, order=ORDER, size=None, limit=8, temperature=0.0):
        """Returns each reply's tokens, without the stop token."""
        self.shapes.clear()
        settings = replace(self.encoder.decoding(limit, temperature), read=list)
        prompts = [self.prompts[row] for row in order]
        replies = dict(self.generator.generate(prompts, settings, size))
        return [replies[index].text for index in range(len(order))]

    def stock(self, limit=8):
        replies, stops = [], [self.encoder.stop_token, *self.model.generation_config.eos_token_id]
        for row in self.plain.rows:
            inputs = self.plain.inputs(row, row["question"])
            width = inputs["input_ids"].shape[1]
            n_new = min(limit, self.family.context_length - width)
            reply = self.model.generate(**inputs, max_new_tokens=n_new, do_sample=False, eos_token_id=stops)[0, width:]
            replies.append([token for token in reply.tolist() if token not in stops])
        return [replies[row] for row in ORDER]


@pytest.mark.parametrize("name", [*TEXT_MODELS, "qwen2_5_vl", "qwen3_vl", "smolvlm", *VISION_MODELS])
def test_greedy_replies_are_the_stock_ones(tiny_model, tmp_path, caplog, monkeypatch, name):
    monkeypatch.setattr(decoding, "SPARE_TOKENS", 2)  # so that the cache must grow again
    case = Case(tiny_model, tmp_path, name)
    assert case.generate() == case.stock()
    assert "generation: falling back" not in caplog.text


def test_each_prompt_runs_once_and_finished_rows_leave(tiny_model, tmp_path):
    case = Case(tiny_model, tmp_path, "qwen2_5_vl")
    replies = case.generate(temperature=1.0, size=8)
    prompts, *steps = case.shapes
    assert prompts == (4, max(len(prompt.tokens) for prompt in case.prompts))
    assert [rows for rows, _ in steps] == [sum(len(reply) >= n for reply in replies) for n in range(1, len(steps) + 1)]
    assert steps[-1][0] < steps[0][0]


def test_the_replies_to_one_prompt_stay_in_one_batch(tiny_model, tmp_path):
    case = Case(tiny_model, tmp_path, "llama")
    case.generate([0, 1, 2] * 3, size=4, temperature=1.0)
    assert [rows for rows, width in case.shapes if width > 1] == [1, 1, 1]


def test_the_batch_follows_free_memory_and_sampled_replies_do_not(tiny_model, tmp_path):
    found = {}
    for free_bytes in (0, 1e6, 1e12):
        case = Case(tiny_model, tmp_path, "llama", free_bytes)
        found[free_bytes] = case.generate([0] * 40, limit=4, temperature=1.0), max(rows for rows, _ in case.shapes)
    (replies, fewest), (middle_replies, some), (last_replies, most) = found.values()
    assert fewest == 1 < some < 20 and most > 30
    assert replies == middle_replies == last_replies and len(set(map(tuple, replies))) > 20


def test_running_out_of_memory_halves_the_batch(tiny_model, tmp_path, caplog):
    case = Case(tiny_model, tmp_path, "qwen2_5_vl")
    expected, most_rows = case.generate(temperature=1.0), 2

    def run_out(_, given):
        if len(given[0]) > most_rows:
            raise torch.OutOfMemoryError

    case.model.lm_head.register_forward_pre_hook(run_out)
    assert case.generate(temperature=1.0, size=8) == expected
    assert "out of memory with 7 replies at once; going on with 3" in caplog.text
    most_rows = 0
    with pytest.raises(torch.OutOfMemoryError):
        case.generate()


def test_a_prompt_near_the_end_of_the_context_does_not_cut_the_others_short(tiny_model, tmp_path):
    case = Case(tiny_model, tmp_path, "gpt2")
    case.model.generation_config.eos_token_id = [2]
    case.family.context_length = max(len(prompt.tokens) for prompt in case.prompts) + 2
    replies = case.generate(size=8)
    assert replies == case.stock() and {2, 8} <= set(map(len, replies))


def ignore_the_mask(model):
    model.model.register_forward_pre_hook(
        lambda _, given, named: (given, named | {"attention_mask": None}), with_kwargs=True
    )


def keep_a_state_outside_the_cache(model):
    """As RecurrentGemma does."""
    state = {}

    def add_state(_, given, hidden):
        if hidden.shape[1] > 1:
            state["prompt"] = hidden[:, -1:]
        return hidden + state["prompt"]

    model.model.norm.register_forward_hook(add_state)


@pytest.mark.parametrize(
    ("change", "message"),
    [(ignore_the_mask, "prompts of one length at a time"), (keep_a_state_outside_the_cache, "prompt for each reply")],
)
def test_what_a_model_cannot_do_is_left_out_with_one_warning(tiny_model, tmp_path, caplog, change, message):
    case = Case(tiny_model, tmp_path, "granite")
    change(case.model)
    assert case.generate(size=8) == case.generate() == case.stock()
    assert caplog.text.count("falling back") == 1 and message in caplog.text


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_logits_that_are_not_finite_are_an_error(tiny_model, tmp_path, temperature):
    case = Case(tiny_model, tmp_path, "llama")
    case.model.lm_head.register_forward_hook(lambda *call: call[2] * torch.nan)
    with pytest.raises(UserError, match="not finite"):
        case.generate(temperature=temperature)
