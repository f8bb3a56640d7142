import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raft_fast.batch.balance import assign_to_ranks, prefix_order, size_of, tokens_together
from raft_fast.batch.tree import pack, packed_length
from tests.batch.test_tree import sequence, sequences, sharings


def sizes_of(groups, sharing):
    return [size_of(group, sharing) for group in groups]


def tokens_run(groups, members, sharing="all"):
    return len(pack([item for member in members for item in groups[member]], sharing).tokens)


@given(
    st.lists(st.lists(sequences, min_size=1, max_size=3), min_size=1, max_size=12),
    st.integers(1, 4),
    st.integers(1, 60),
    st.booleans(),
    sharings,
)
def test_each_group_is_assigned_once_and_within_the_budget(groups, n_ranks, budget, in_lockstep, sharing):
    assigned = assign_to_ranks(sizes_of(groups, sharing), n_ranks, budget, in_lockstep)
    parts = [part for share in assigned for part in share]
    assert len(assigned) == n_ranks
    assert sorted(member for part in parts for member in part) == list(range(len(groups)))
    assert all(len(part) < 2 or tokens_run(groups, part, sharing) <= budget for part in parts)
    assert len({len(share) for share in assigned}) == 1 if in_lockstep else all(parts)


long_prompts = st.lists(st.sampled_from([[1] * 7, [2] * 9]), min_size=1, max_size=3).map(lambda runs: sum(runs, []))  # noqa: RUF017
long_sequences = st.builds(sequence, long_prompts, st.just([3]), st.booleans(), st.sampled_from([None, "a", "b"]))


@given(st.lists(st.lists(long_sequences, min_size=1, max_size=2), min_size=2, max_size=8), sharings)
def test_sizes_never_promise_more_sharing_than_packing_finds(groups, sharing):
    sizes, items = sizes_of(groups, sharing), [item for group in groups for item in group]
    assert tokens_together(sizes, prefix_order(sizes)) >= packed_length(items, sharing)


def skewed_groups(count, n_prefixes, prefix_length):
    """A system prompt, one of some prefixes, and traces whose lengths are skewed as real ones are."""
    rng = np.random.default_rng(0)
    groups = []
    for index in range(count):
        prompt = [1] * 30 + [10 + index % n_prefixes] * prefix_length + [5000 + index] * 20
        groups.append([sequence(prompt, [token] * int(rng.lognormal(4.7, 0.45)), True) for token in (2, 3)])
    return groups


@pytest.mark.parametrize(("n_ranks", "count"), [(8, 32), (64, 256)])
def test_ranks_get_equal_work(n_ranks, count):
    groups = skewed_groups(count, count, 40)
    loads = [tokens_run(groups, part) for [part] in assign_to_ranks(sizes_of(groups, "all"), n_ranks, 8192, False)]
    in_turn = [tokens_run(groups, range(rank, count, n_ranks)) for rank in range(n_ranks)]
    assert np.mean(loads) / max(loads) > 0.97 > 0.9 > np.mean(in_turn) / max(in_turn)


@pytest.mark.parametrize(("n_prefixes", "most_copies"), [(16, 16), (8, 8), (2, 9)])
def test_groups_that_share_a_long_prefix_stay_together_unless_ranks_would_idle(n_prefixes, most_copies):
    groups = skewed_groups(32, n_prefixes, 1280)
    assigned = assign_to_ranks(sizes_of(groups, "all"), 8, 8192, False)
    assert sum(len({member % n_prefixes for member in part}) for [part] in assigned) <= most_copies
