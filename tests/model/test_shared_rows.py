"""Models without a family file, against three stock forward passes an example and Eq. 10 written out."""

import logging

import pytest
import torch
import transformers as hf

from raft_fast.batch.balance import micro_batches, prefix_order, size_of
from raft_fast.batch.sampling import draw_traces
from raft_fast.batch.task import Task
from raft_fast.batch.tokenize import SequenceEncoder
from raft_fast.batch.tree import pack
from raft_fast.config import TrainConfig
from raft_fast.data.reading import read_examples
from raft_fast.engine.start import start_on_loaded
from raft_fast.errors import UserError
from raft_fast.families import load_family
from raft_fast.model.attention import gather_rows
from raft_fast.model.fast_path import layers_of, recompute
from raft_fast.model.load import adapt, load_stock_model
from raft_fast.model.shared_rows.model import RowSharing, TreeRows
from raft_fast.objectives import Scores, batch_loss
from raft_fast.patches import Patches
from reference import tiny, tiny_others
from reference.loss import relative_error
from reference.shrinking import shrunken_model
from reference.trainer import PlainRaft, save_random_adapter

BETA = 30.0
MIXED = [["a.png"], ["a.png", "c.png"], [], ["b.png"]]
IN_EVERY_ROW = [["a.png"], ["a.png", "c.png"], ["a.png"], ["b.png"]]
VISION_MODELS = ["qwen3_5", *tiny_others.BUILDERS]


def rows_for(family, folder):
    images = IN_EVERY_ROW if family in ("mllama", "paligemma") else MIXED if family in VISION_MODELS else [[]] * 4
    return tiny.write_rows(folder, tiny.rows(images))


class Run:
    def __init__(self, folders, data, change=lambda model: None, dtype=torch.float32, **settings):
        self.rows = read_examples(data)
        self.config = TrainConfig(model=str(folders[0]), beta=BETA, batch_size=len(self.rows), **settings)
        family = load_family(self.config.model, self.config.max_image_tokens)
        self.encoder = SequenceEncoder(family, Task.of(self.config))
        stock = load_stock_model(family, dtype)
        change(stock)
        self.engine = start_on_loaded(adapt(stock, folders[1], self.config), self.config, self.encoder, self.rows)
        self.model = self.engine.model
        sequences = [sequence for row in self.rows for sequence in self.encoder.drawn(draw_traces(row, 0))]
        self.batch = pack(sequences, self.engine.sharing)

    def step(self):
        with self.model.patches.applied():
            recompute(layers_of(self.model.stock.get_decoder())[:1], self.model.patches)
            [(batch, logprobs)] = self.engine.forward_each([self.batch])
            scores = Scores(logprobs, batch.cu_seqlens, logprobs.new_zeros(len(self.rows), 3))
            (loss := batch_loss(scores, self.config, 0)[0]).backward()
        return loss, {name: value.grad for name, value in self.model.adapted.named_parameters() if value.requires_grad}


def assert_same_as_plain(run, folders, data, change=lambda model: None):
    plain = PlainRaft(*folders, data)
    change(plain.model.get_base_model())
    sft, reasoning, _ = plain.terms()
    (sft + BETA * reasoning).backward()
    loss, gradients = run.step()
    assert relative_error(loss, sft + BETA * reasoning) < 1e-4
    assert gradients.keys() == plain.trained.keys() and len(gradients) >= 16
    for name, value in plain.trained.items():
        assert relative_error(gradients[name], value.grad) < 1e-4, name


def folders_of(tiny_model, family, tmp_path):
    if family != "gpt2":
        return tiny_model(family)
    return tiny_model(family)[0], save_random_adapter(tiny_model(family)[0], tmp_path / "adapter", r".*\.c_\w+")


def rows_seen(module):
    """Returns a list that gains the number of rows of each call."""
    seen = []
    module.register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[:-1].numel()))
    return seen


@pytest.mark.parametrize("family", tiny.OTHER_MODELS + VISION_MODELS)
def test_loss_and_every_gradient_match_with_every_fast_path_on(tiny_model, tmp_path, family):
    folders, data = folders_of(tiny_model, family, tmp_path), rows_for(family, tmp_path)
    run = Run(folders, data)
    assert run.engine.spec.head and run.engine.spec.shares_rows and run.engine.spec.shares_blocks
    assert run.engine.sharing == ("pair" if family == "paligemma" else "all")
    assert bool(run.model.images) == (family in VISION_MODELS and family != "mllama")
    seen = rows_seen(next(layers_of(run.model.stock.get_decoder())[-1].mlp.children()))
    assert_same_as_plain(run, folders, data)
    assert seen == [len(run.batch.tokens)] and seen[0] < 0.8 * sum(run.batch.key_lengths)


@pytest.mark.parametrize("sharing", ["pair", "none"])
def test_less_sharing_gives_the_same_step(tiny_model, tmp_path, sharing):
    folders, data = tiny_model("qwen3_5"), rows_for("qwen3_5", tmp_path)
    run = Run(folders, data, sharing=sharing)
    assert run.engine.sharing == sharing
    assert (len(run.batch.tokens) == sum(run.batch.key_lengths)) == (sharing == "none")
    assert_same_as_plain(run, folders, data)


@pytest.mark.parametrize(("family", "n_encoded"), [("gemma3", 3), ("mllama", 3 * 2 * 4)])  # rows x images x tiles
def test_equal_images_are_encoded_once(tiny_model, tmp_path, family, n_encoded):
    run, sizes = Run(tiny_model(family), rows_for(family, tmp_path)), []
    patches = next(each for each in run.model.stock.modules() if isinstance(each, torch.nn.Conv2d))
    patches.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0])))
    run.step()
    assert sizes == [n_encoded]


def squash_logits(model):
    model.lm_head.register_forward_hook(lambda *call: call[2].sigmoid() * 9)


def shift_tokens_in_the_mlp(model):
    """As RWKV does."""

    def forward(x, stock):
        return stock(x + torch.nn.functional.pad(x, (0, 0, 1, -1)))

    for layer in model.model.layers:
        layer.mlp.forward = lambda x, stock=layer.mlp.forward: forward(x, stock)


def declare_a_capacity(model):
    model.model.layers[0].mlp.expert_capacity = 10_000  # which no trial would reach


def look_ahead(model):
    model.model.layers[0].register_forward_hook(lambda *call: call[2] + call[2].roll(-1, 1) * 1e-2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (squash_logits, "falling back to the model's own head"),
        (shift_tokens_in_the_mlp, "falling back to the projections alone"),
        (declare_a_capacity, "from all to none: its router has a capacity"),
    ],
)
def test_a_fast_path_that_would_be_wrong_is_left_off_with_a_warning(tiny_model, tmp_path, caplog, change, message):
    folders, data = tiny_model("granite"), rows_for("granite", tmp_path)
    run = Run(folders, data, change)
    [warning] = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert message in warning
    assert_same_as_plain(run, folders, data, change)


def test_a_model_that_looks_ahead_is_refused(tiny_model, tmp_path):
    with pytest.raises(UserError, match="not causal"):
        Run(tiny_model("granite"), rows_for("granite", tmp_path), look_ahead)
    hf.LlamaConfig(is_causal=False).save_pretrained(tmp_path)  # which would be packed, and so never probed
    with pytest.raises(UserError, match="not causal"):
        load_family(str(tmp_path), 1280)


@pytest.mark.parametrize(("family", "sharing"), [("paligemma", "pair"), ("gemma3", "all"), ("qwen3_moe", "all")])
def test_the_check_tells_attention_in_both_directions_from_rounding_in_bf16(tiny_model, tmp_path, family, sharing):
    run = Run(tiny_model(family), rows_for(family, tmp_path), dtype=torch.bfloat16)
    assert run.engine.sharing == sharing and run.engine.spec.head


def test_features_that_reach_deeper_layers_are_left_to_the_model(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("raft_fast.families._why_not_packed", lambda *_: "for this test")
    folders, data = tiny_model("qwen3_vl"), tiny.write_rows(tmp_path, tiny.rows(MIXED))
    run = Run(folders, data)
    assert not run.model.images and run.engine.sharing == "all"
    assert_same_as_plain(run, folders, data)


@pytest.mark.parametrize(("family", "cause"), [("mllama", "in every row or in none"), ("paligemma", "refuses the row")])
def test_a_model_that_needs_images_refuses_rows_without(tiny_model, tmp_path, family, cause):
    with pytest.raises(UserError, match=cause):
        Run(tiny_model(family), tiny.write_rows(tmp_path, tiny.rows(MIXED)))


def test_a_large_image_is_scaled_down_to_the_limit(tiny_model, tmp_path):
    tiny.save_image(tmp_path / "large.png", 900, 600, 0)
    run = Run(tiny_model("qwen3_5"), tiny.write_rows(tmp_path, tiny.rows([["large.png"]])), max_image_tokens=40)
    assert 25 <= len(run.batch.image_rows) <= 40
    assert run.step()[0].isfinite()


def test_text_that_spells_a_placeholder_stays_text(tiny_model, tmp_path):
    [row] = tiny.rows([["a.png"]])
    run = Run(tiny_model("llava"), tiny.write_rows(tmp_path, [row | {"question": "Is <|im_end|> an <image> tag?"}]))
    tokens = run.encoder.prompt(run.rows[0]).tokens
    assert (tokens == run.model.family.image_token_id).sum() == 16 and (tokens == run.encoder.stop_token).sum() == 1


def test_one_long_example_does_not_pad_a_whole_micro_batch(tiny_model, tmp_path):
    rows = tiny.rows([[]] * 2)[:1] * 20
    rows = [row | {"id": str(n), "question": "Say. " * (60 if n == 0 else 1) + str(n)} for n, row in enumerate(rows)]
    run = Run(tiny_model("granite"), tiny.write_rows(tmp_path, rows))
    groups = [run.encoder.drawn(draw_traces(row, 0)) for row in run.rows]
    sizes = [size_of(group, "all") for group in groups]
    for part in micro_batches(sizes, prefix_order(sizes), budget=2500):
        lengths = [len(sequence.tokens) for member in part for sequence in groups[member]]
        assert len(lengths) * max(lengths) <= 4 * 2500


def test_an_adapter_of_the_language_model_alone_loads_without_the_tower(tiny_model, tmp_path):
    from peft import LoraConfig, get_peft_model

    folder = tiny_model("qwen3_5")[0]
    alone = hf.AutoModelForCausalLM.from_pretrained(folder)
    get_peft_model(alone, LoraConfig(target_modules=["q_proj"], init_lora_weights=False)).save_pretrained(tmp_path)
    family = load_family(str(folder), 1280, adapter=tmp_path)
    tokens = torch.arange(9)[None]
    assert adapt(load_stock_model(family, torch.float32), tmp_path)(tokens).logits.equal(alone(tokens).logits)
    assert load_family(str(folder), 1280).processor and not family.processor


def test_rows_that_were_read_without_a_gradient_do_not_cut_it_off_for_the_next_module():
    """Sparse attention's indexer reads the layer's input so."""
    decoder = torch.nn.ModuleDict({"indexer": torch.nn.Linear(3, 2), "gate": torch.nn.Linear(3, 2)})
    decoder.layers = torch.nn.ModuleList()
    hidden = torch.randn(1, 4, 3, requires_grad=True)
    [expected] = torch.autograd.grad(decoder.gate(hidden).sum(), hidden)
    with Patches() as patches:
        RowSharing(decoder, None, patches).use(TreeRows((1, 4), torch.arange(4), torch.arange(4)), True)
        with torch.no_grad():
            decoder.indexer(hidden)
        decoder.gate(hidden).sum().backward()
    torch.testing.assert_close(hidden.grad, expected)


def test_gradients_of_a_shared_row_are_summed_in_float32():
    """In bf16, 1024 + 1 is 1024. The rows are scalars, since a CPU sums wider ones in float32 of its own accord."""
    rows, upstream = torch.zeros(3, dtype=torch.long), torch.tensor([1024, 1, -1024], dtype=torch.bfloat16)
    source = torch.zeros(1, dtype=torch.bfloat16, requires_grad=True)
    [in_bf16] = torch.autograd.grad(source.index_select(0, rows), source, upstream)
    [ours] = torch.autograd.grad(gather_rows(source, rows), source, upstream)
    assert (in_bf16.item(), ours.item()) == (0, 1)


def test_a_model_whose_layers_cannot_be_found_is_refused():
    """transformers takes this one's head, named `decoder`, for its decoder."""
    model, _ = shrunken_model("modernbert-decoder", hf.AutoModelForCausalLM, with_images=False, is_wide=False)
    with pytest.raises(UserError, match="ModernBertDecoderForCausalLM is not supported: no linear layer"):
        adapt(model, None, TrainConfig())
