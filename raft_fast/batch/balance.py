"""Assigns examples to ranks and micro-batches: evenly by tokens, with those that share a prefix together."""

import math
import os
import zlib
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from raft_fast.batch.tokenize import TokenSequence
from raft_fast.batch.tree import packed_length, tree_of
from raft_fast.config import Sharing

Members = list[int]  # indices of examples, in prefix order

_BLOCK = 8  # tokens of a prompt that one checksum stands for
_WORTH_SHARING = 0.1  # two examples are kept together if they share this fraction of the second's tokens
MOST_PADDING = 4  # a padded batch may hold this many times the budget
# Limits on a group's cost to try, as fractions of an even part. Large groups share more, and small ones balance better.
_GROUP_LIMITS = (1.0, 0.5, 0.25)


class Size(NamedTuple):
    """All that the assignment needs of an example's sequences. It is small enough to send to every rank."""

    n_tokens: int  # once packed
    prefix: tuple[int, ...]  # a checksum for each whole block of the first prompt
    reply_lengths: tuple[int, ...]
    # For a model that runs its sequences padded: their number, and the length of the longest.
    n_padded: int = 0
    padded_length: int = 0


def size_of(sequences: Sequence[TokenSequence], sharing: Sharing) -> Size:
    """Returns the size of one example, given its sequences."""
    prefix: tuple[int, ...] = ()
    reply_lengths: list[int] = []
    padded_lengths = []
    for sequence in sequences:
        if sharing != "none" and len(sequence.reply) and not any(reply_lengths):
            prefix = _prompt_checksums(sequence, sharing)
        reply_lengths.append(len(sequence.reply))
        if sequence.inputs is not None:
            padded_lengths.append(len(sequence.tokens))
    n_tokens = packed_length(sequences, sharing)
    return Size(n_tokens, prefix, tuple(reply_lengths), len(padded_lengths), max(padded_lengths, default=0))


def _prompt_checksums(sequence: TokenSequence, sharing: Sharing) -> tuple[int, ...]:
    """Returns a checksum for each whole block of the prompt. It covers the tokens, their tree and their images."""
    keys = 2 * sequence.tokens[: sequence.prompt_length] + tree_of(sequence, sharing)
    for image, slots in zip(sequence.images, sequence.image_slots, strict=True):
        keys[slots] -= 2 * zlib.crc32(image.digest.encode())
    n_blocks = len(keys) // _BLOCK
    blocks = keys[: n_blocks * _BLOCK].reshape(n_blocks, _BLOCK)
    return tuple(map(zlib.crc32, blocks))


def prefix_order(sizes: Sequence[Size]) -> Members:
    """Returns all the examples, with those that begin alike as neighbours."""
    return sorted(range(len(sizes)), key=lambda member: sizes[member].prefix)


def _shared_tokens(first: Size, second: Size) -> int:
    n_blocks = len(os.path.commonprefix([first.prefix, second.prefix]))  # noqa: RUF071 (not paths)
    return _BLOCK * n_blocks


def tokens_together(sizes: Sequence[Size], members: Members) -> int:
    """Returns an upper bound on the members' packed tokens: sharing among them counts in whole blocks of the prompt."""
    packed = 0
    n_padded = 0
    padded_length = 0
    for member in members:
        size = sizes[member]
        packed += size.n_tokens
        n_padded += size.n_padded
        padded_length = max(padded_length, size.padded_length)
    for first, second in pairwise(members):
        packed -= _shared_tokens(sizes[first], sizes[second])
    return max(packed, n_padded * padded_length // MOST_PADDING)


def _partition(costs: np.ndarray, n_parts: int) -> tuple[np.ndarray, float]:
    """Spreads items evenly over parts. Returns each item's part, and the load of the heaviest part."""
    n_items = len(costs)
    parts = np.zeros(n_items, int)
    loads = np.zeros(n_parts)
    for item in np.argsort(-costs, kind="stable"):  # the largest first, each into the lightest part
        parts[item] = loads.argmin()
        loads[parts[item]] += costs[item]

    # Then swap items while that lightens the heaviest part. Each part gets an empty item, so a move is a swap too.
    costs = np.append(costs, np.zeros(n_parts))
    parts = np.append(parts, np.arange(n_parts))
    while True:
        heaviest = loads.argmax()
        candidates = np.flatnonzero(parts[:n_items] == heaviest)
        moved = costs[candidates, None] - costs  # [candidates, all items] the load that each swap moves
        gain = np.minimum(moved, loads[heaviest] - loads[parts] - moved)  # how far the heavier of the two parts falls
        if gain.max(initial=0) <= 0:
            return parts[:n_items], loads[heaviest]
        row, other = np.unravel_index(gain.argmax(), gain.shape)
        loads[heaviest] -= moved[row, other]
        loads[parts[other]] += moved[row, other]
        parts[candidates[row]] = parts[other]
        if other < n_items:
            parts[other] = heaviest


def _group(costs: np.ndarray, savings: np.ndarray, limit: float) -> tuple[list[int], np.ndarray]:
    """Joins each example to the group before it, if that saves tokens and the group's cost stays within `limit`.

    Returns each example's group, and each group's cost.
    """
    group_of: list[int] = []
    group_costs: list[int] = []
    for cost, saving in zip(costs, savings, strict=True):
        if saving and group_costs[-1] + cost - saving <= limit:
            group_costs[-1] += cost - saving
        else:
            group_costs.append(cost)
        group_of.append(len(group_costs) - 1)
    return group_of, np.array(group_costs)


def _costs_and_savings(sizes: Sequence[Size], members: Members) -> tuple[np.ndarray, np.ndarray]:
    """Returns each member's tokens, and how many of them are saved if it runs with the member before it."""
    alone = np.array([sizes[member].n_tokens for member in members])
    shared = np.array([_shared_tokens(sizes[first], sizes[second]) for first, second in pairwise(members)])
    common = shared.min()  # such as a system prompt, which every part runs once wherever the examples go
    savings = np.append(0, shared - common)
    savings[savings < _WORTH_SHARING * alone] = 0
    return alone - common, savings


def _group_limits(costs: np.ndarray, savings: np.ndarray, n_parts: int) -> list[float]:
    """Returns the limits on a group's cost that are worth trying. At 0, no examples are grouped."""
    limits = [0.0]
    if not savings.any():
        return limits

    def gives_one_group_a_part(limit: int) -> bool:
        _, group_costs = _group(costs, savings, limit)
        return len(group_costs) <= n_parts

    total = int((costs - savings).sum())
    limits.append(bisect_left(range(total), True, key=gives_one_group_a_part))  # the smallest limit that does
    for fraction in _GROUP_LIMITS:
        limits.append(fraction * total / n_parts)
    return limits


def split(sizes: Sequence[Size], members: Members, n_parts: int) -> list[Members]:
    """Returns `n_parts` lists of members, as even in tokens as can be found."""
    if n_parts == 1:
        return [members]
    if len(members) <= n_parts:
        return [members[index : index + 1] for index in range(n_parts)]

    costs, savings = _costs_and_savings(sizes, members)
    best_load = math.inf
    for limit in _group_limits(costs, savings, n_parts):
        group_of, group_costs = _group(costs, savings, limit)
        part_of_group, load = _partition(group_costs, n_parts)
        if load < best_load:
            best_load = load
            part_of_member = part_of_group[group_of]

    parts: list[Members] = [[] for _ in range(n_parts)]
    for member, part in zip(members, part_of_member, strict=True):
        parts[part].append(member)
    return parts


def micro_batches(sizes: Sequence[Size], members: Members, budget: int, at_least: int = 1) -> list[Members]:
    """Returns the fewest even parts of at most `budget` tokens, largest first. An example is never split."""

    def is_too_large(part: Members) -> bool:
        return len(part) > 1 and tokens_together(sizes, part) > budget

    n_parts = math.ceil(tokens_together(sizes, members) / budget)
    n_parts = max(at_least, min(n_parts, len(members)))
    parts = split(sizes, members, n_parts)
    while any(map(is_too_large, parts)):
        n_parts += 1
        parts = split(sizes, members, n_parts)
    parts = [part for part in parts if part]
    return sorted(parts, key=lambda part: tokens_together(sizes, part), reverse=True)


def assign_to_ranks(sizes: Sequence[Size], n_ranks: int, budget: int, ranks_in_lockstep: bool) -> list[list[Members]]:
    """Returns each rank's micro-batches. Ranks in lockstep wait for each other after every one, so get equally many."""
    shares = split(sizes, prefix_order(sizes), n_ranks)
    assigned = [micro_batches(sizes, share, budget) for share in shares]
    if not ranks_in_lockstep:
        return assigned

    # Cut every share as finely as the one with the most micro-batches. That can raise the most, so repeat.
    count = 0
    while count < max(map(len, assigned)):
        count = max(map(len, assigned))
        assigned = [micro_batches(sizes, share, budget, at_least=count) for share in shares]
    for parts in assigned:
        while len(parts) < count:
            parts.append([])
    return assigned
