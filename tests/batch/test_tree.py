from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raft_fast.batch.images import ImageFile
from raft_fast.batch.tokenize import LEFT_OUT, TokenSequence
from raft_fast.batch.tree import pack, packed_length

PLACEHOLDER = 999


def sequence(prompt, reply, is_trace=False, image=None):
    tokens = np.array([*prompt[:1], *([PLACEHOLDER] * 2 if image else []), *prompt[1:], *reply], np.int64)
    images = ((ImageFile(Path(image), image, 8, 8),), (np.array([1, 2]),)) if image else ()
    return TokenSequence(tokens, np.arange(len(tokens)), len(tokens) - len(reply), is_trace, *images)


# So few distinct tokens make prefixes, duplicates and nested sequences common.
tokens = st.lists(st.sampled_from([1, 256]), min_size=1, max_size=4)
sequences = st.builds(sequence, tokens, tokens, st.booleans(), st.sampled_from([None, "a", "b"]))
sharings = st.sampled_from(["all", "pair", "none"])


def labels(item):
    return [item.images[0].digest if token == PLACEHOLDER else token for token in item.tokens.tolist()]


def distinct_prefixes(items, sharing):
    return {
        ({"all": 0, "pair": item.is_trace, "none": index}[sharing], *labels(item)[:length])
        for index, item in enumerate(items)
        for length in range(1, len(item.tokens))
    }


@given(st.lists(sequences, min_size=1, max_size=12), sharings)
def test_each_prefix_runs_once_and_each_target_sees_exactly_its_own(items, sharing):
    items = [items[0], LEFT_OUT, *items[1:]]
    batch = pack(items, sharing)
    assert len(batch.tokens) == len(distinct_prefixes(items, sharing))

    packed_labels = batch.tokens.tolist()
    for row, feature in zip(batch.image_rows.tolist(), batch.feature_rows.tolist(), strict=True):
        packed_labels[row] = batch.images[feature // 2].digest
    visible = []
    for path, n_queries in zip(batch.key_rows.split(batch.key_lengths), batch.query_lengths, strict=True):
        visible += [path[: len(path) - n_queries + 1 + query].tolist() for query in range(n_queries)]
    assert [rows[-1] for rows in visible] == list(range(len(batch.tokens)))
    assert batch.positions.tolist() == [len(rows) - 1 for rows in visible]

    for item, start, end in zip(items, batch.cu_seqlens[:-1], batch.cu_seqlens[1:], strict=True):
        assert batch.targets[start:end].tolist() == item.reply.tolist()
        for offset, row in enumerate(batch.predictor_rows[start:end]):
            assert [packed_labels[seen] for seen in visible[row]] == labels(item)[: item.prompt_length + offset]


@given(st.lists(st.lists(sequences, min_size=1, max_size=3), max_size=6), sharings)
def test_groups_are_sized_without_packing_them(groups, sharing):
    items = [item for group in groups for item in group]
    assert packed_length(items, sharing) == len(distinct_prefixes(items, sharing))


@pytest.mark.parametrize(("sharing", "expected"), [("all", 739), ("pair", 1039), ("none", 1349)])
def test_tokens_at_the_cub_lengths(sharing, expected):
    prompt = list(range(300))
    traces = [sequence(prompt + [301] * 10, [token] * 210, True) for token in (302, 303)]
    assert len(pack([sequence(prompt, [300] * 12), *traces], sharing).tokens) == expected
