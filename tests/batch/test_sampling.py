from collections import Counter

from raft_fast.batch.example import Example
from raft_fast.batch.sampling import global_batch, with_swapped_pairs
from raft_fast.config import TrainConfig

EXAMPLES = [Example(str(index), "?", "!", positives=("p", "q"), negatives=("m", "n", "o")) for index in range(7)]


def stream(steps, size, **settings):
    config = TrainConfig(batch_size=size, **settings)
    return [draw for step in range(1, steps + 1) for draw in global_batch(EXAMPLES, step, config)]


def test_each_epoch_has_every_example_once_in_a_new_order():
    ids = [draw.example.id for draw in stream(7, 3)]
    epochs = [tuple(ids[start : start + 7]) for start in (0, 7, 14)]
    assert all(sorted(epoch) == list("0123456") for epoch in epochs)
    assert len(set(epochs)) == 3


def test_the_stream_depends_on_the_seed_and_not_on_the_batch_size():
    assert stream(10, 3) == stream(1, 30) != stream(1, 30, seed=1)


def test_pairs_are_drawn_uniformly_unless_fixed():
    counts = Counter((draw.positive, draw.negatives) for draw in stream(1, 4200) if draw.example.id == "0")
    assert len(counts) == 6
    assert all(70 < count < 130 for count in counts.values())
    assert len(set(stream(1, 70, pairs="fixed"))) == 7


def test_several_negatives_are_drawn_without_replacement_as_far_as_there_are_any():
    assert {len(set(draw.negatives)) for draw in stream(1, 70, negatives=2)} == {2}
    assert {tuple(sorted(draw.negatives)) for draw in stream(1, 70, negatives=5)} == {("m", "n", "o")}


def test_noise_swaps_its_share_of_the_rows():
    swapped = [row for row in with_swapped_pairs(EXAMPLES, 0.3, seed=0) if row not in EXAMPLES]
    assert [(row.positives, row.negatives) for row in swapped] == [(("m", "n", "o"), ("p", "q"))] * 2
