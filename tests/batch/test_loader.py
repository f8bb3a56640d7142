import multiprocessing
import os
import signal

import pytest
import torch

from raft_fast.batch.loader import Loader, prefetch
from raft_fast.batch.tree import Packer
from raft_fast.commands.inputs import ModelFit
from raft_fast.config import TrainConfig
from raft_fast.data.reading import read_examples
from raft_fast.errors import UserError
from reference import tiny
from tests.model.test_parity import build

CPU = torch.device("cpu")


def test_workers_keep_the_order_outlast_a_signal_and_end_with_the_run():
    def prepare(item):
        os.kill(os.getpid(), signal.SIGTERM)
        return item, os.getpid()

    results = prefetch(prepare, range(100), 2, CPU)
    items, workers = zip(*(next(results) for _ in range(6)), strict=True)
    assert items == tuple(range(6)) and len(set(workers) - {os.getpid()}) == 2
    results.close()
    assert not set(workers) & {child.pid for child in multiprocessing.active_children()}


def test_a_workers_error_arrives_as_it_was_raised():
    def prepare(item):
        raise UserError("image a.png cannot be read")

    with pytest.raises(UserError, match=r"^image a\.png cannot be read$"):
        list(prefetch(prepare, [0], 1, CPU))


@pytest.mark.parametrize(("n_ranks", "workers"), [(1, 0), (4, 0), (4, 2)])
def test_a_rank_tokenises_its_own_share_and_the_ranks_cover_each_step(
    tiny_model, tmp_path, monkeypatch, n_ranks, workers
):
    examples = read_examples(tiny.write_rows(tmp_path, tiny.rows([[]] * 12)))
    config, steps = TrainConfig(model=str(tiny_model("llama")[0]), batch_size=12), range(3, 11)
    encoder = ModelFit(config).encoder
    loaders = [Loader(encoder, examples, config, Packer("all"), 500, rank, n_ranks) for rank in range(n_ranks)]
    measured = {step: [loader.measure(step) for loader in loaders] for step in steps}
    answers = sum(len(encoder.answers(row, [row.answer])[0].reply) for row in examples)
    tokenised, sequences = [], Loader.sequences
    monkeypatch.setattr(Loader, "sequences", lambda *arguments: tokenised.append(1) or sequences(*arguments))
    sources = {step: [] for step in steps}
    for loader in loaders:
        remaining = iter(steps)

        def gather(value, rank=loader.rank, remaining=remaining):
            if value == () or value == workers:
                return [value] * n_ranks
            sizes = measured[next(remaining)]
            assert value == sizes[rank]
            return sizes

        for inputs in loader.stream(steps, gather, workers, CPU):
            sources[inputs.step] += [source for batch in inputs.micro_batches for source in batch.sources]
            assert inputs.n_imitated_tokens == answers
    assert all(sorted(each) == sorted(row.source for row in examples) for each in sources.values())
    if not workers:  # over all ranks: once to measure, if there are others, and once to pack
        assert len(tokenised) == len(steps) * 12 * min(n_ranks, 2)


@pytest.mark.gpu
def test_a_batch_arrives_pinned(tiny_model, tmp_path):
    _, batch, _ = build(tiny_model("qwen2_5_vl"), tiny.write_rows(tmp_path, tiny.rows([["a.png"]])))
    [pinned] = prefetch(lambda _: batch, [0], 1, torch.device("cuda"))
    assert pinned.tokens.is_pinned() and pinned.pixels.inputs["pixel_values"].is_pinned()
