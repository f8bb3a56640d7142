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
_WORTH_SHARING = 0.1  # of an example's tokens
_MOST_PADDING = 4  # a padded batch may hold this many times the budget
_LARGEST_PIECES = 1.0, 0.5, 0.25  # of a part's fair share: large pieces share more, and small ones balance better


class Size(NamedTuple):
    """All that the assignment needs of an example's sequences. It is small enough to send to every rank."""

    n_tokens: int  # once packed
    prefix: tuple[int, ...]  # a checksum for each whole block of the first prompt
    reply_lengths: tuple[int, ...]
    padded: tuple[int, int] = (0, 0)  # its sequences and their longest, for a model that runs them padded


def size_of(sequences: Sequence[TokenSequence], sharing: Sharing) -> Size:
    prefix: tuple[int, ...] = ()
    if sharing != "none" and (first := next((each for each in sequences if len(each.reply)), None)):
        keys = 2 * first.tokens[: first.prompt_length] + tree_of(first, sharing)
        for image, slots in zip(first.images, first.image_slots, strict=True):
            keys[slots] -= 2 * zlib.crc32(image.digest.encode())
        prefix = tuple(map(zlib.crc32, keys[: len(keys) - len(keys) % _BLOCK].reshape(-1, _BLOCK)))
    lengths = [len(each.tokens) for each in sequences if each.inputs is not None]
    padded = len(lengths), max(lengths, default=0)
    return Size(packed_length(sequences, sharing), prefix, tuple(len(each.reply) for each in sequences), padded)


def prefix_order(sizes: Sequence[Size]) -> Members:
    """Returns all the examples, with those that begin alike as neighbours."""
    return sorted(range(len(sizes)), key=lambda member: sizes[member].prefix)


def _shared(first: Size, second: Size) -> int:
    return _BLOCK * len(os.path.commonprefix([first.prefix, second.prefix]))  # noqa: RUF071 (not paths)


def tokens_together(sizes: Sequence[Size], members: Members) -> int:
    """Returns an upper bound on the members' packed tokens: sharing among them counts in whole blocks of the prompt."""
    own = [sizes[member] for member in members]
    padded = sum(size.padded[0] for size in own) * max((size.padded[1] for size in own), default=0)
    packed = sum(size.n_tokens for size in own) - sum(_shared(*pair) for pair in pairwise(own))
    return max(packed, padded // _MOST_PADDING)


def _even(costs: np.ndarray, n_parts: int) -> tuple[np.ndarray, float]:
    """Returns each item's part and the heaviest part's load: largest first, then moves and swaps."""
    parts, loads = np.zeros(len(costs), int), np.zeros(n_parts)
    for item in np.argsort(-costs, kind="stable"):
        parts[item] = loads.argmin()
        loads[parts[item]] += costs[item]
    costs, parts = np.append(costs, np.zeros(n_parts)), np.append(parts, np.arange(n_parts))  # to move is to swap for 0
    while True:
        heaviest = loads.argmax()
        own = np.flatnonzero(parts[:-n_parts] == heaviest)
        shift = costs[own, None] - costs
        relief = np.minimum(shift, loads[heaviest] - loads[parts] - shift)
        if relief.max(initial=0) <= 0:
            return parts[:-n_parts], loads[heaviest]
        row, other = np.unravel_index(relief.argmax(), relief.shape)
        loads[heaviest] -= shift[row, other]
        loads[parts[other]] += shift[row, other]
        parts[own[row]] = parts[other]
        if other < len(costs) - n_parts:
            parts[other] = heaviest


def _pieces(costs: np.ndarray, savings: np.ndarray, largest: float) -> tuple[list[int], np.ndarray]:
    """Returns each example's piece, and the pieces' costs. One joins the one before it if that saves something."""
    piece_of: list[int] = []
    totals: list[int] = []
    for cost, saving in zip(costs, savings, strict=True):
        if saving and totals[-1] + cost - saving <= largest:
            totals[-1] += cost - saving
        else:
            totals.append(cost)
        piece_of.append(len(totals) - 1)
    return piece_of, np.array(totals)


def split(sizes: Sequence[Size], members: Members, n_parts: int) -> list[Members]:
    """Returns `n_parts` lists of members, as even as can be found."""
    if n_parts == 1:
        return [members]
    if len(members) <= n_parts:
        return [members[index : index + 1] for index in range(n_parts)]
    alone = np.array([sizes[member].n_tokens for member in members])
    shared = np.array([_shared(sizes[first], sizes[second]) for first, second in pairwise(members)])
    common = shared.min()  # such as a system prompt, which every part runs once wherever the examples go
    savings = np.append(0, shared - common)
    savings[savings < _WORTH_SHARING * alone] = 0
    costs = alone - common

    limits = [0.0]
    if savings.any():
        total = int((costs - savings).sum())
        one_each = bisect_left(range(total), True, key=lambda limit: len(_pieces(costs, savings, limit)[1]) <= n_parts)
        limits += [one_each, *(share * total / n_parts for share in _LARGEST_PIECES)]
    options = []
    for limit in limits:
        piece_of, piece_costs = _pieces(costs, savings, limit)
        parts, load = _even(piece_costs, n_parts)
        options.append((load, parts[piece_of]))
    _, best = min(options, key=lambda option: option[0])
    return [[members[index] for index in np.flatnonzero(best == part)] for part in range(n_parts)]


def micro_batches(sizes: Sequence[Size], members: Members, budget: int, at_least: int = 1) -> list[Members]:
    """Returns the fewest even parts of at most `budget` tokens, largest first. An example is never split."""
    count = max(at_least, min(math.ceil(tokens_together(sizes, members) / budget), len(members)))
    parts = split(sizes, members, count)
    while any(len(part) > 1 and tokens_together(sizes, part) > budget for part in parts):
        parts = split(sizes, members, len(parts) + 1)
    return sorted(filter(None, parts), key=lambda part: tokens_together(sizes, part), reverse=True)


def assign_to_ranks(sizes: Sequence[Size], n_ranks: int, budget: int, ranks_in_lockstep: bool) -> list[list[Members]]:
    """Returns each rank's micro-batches. Ranks in lockstep wait for each other after every one, so get equally many."""
    shares = split(sizes, prefix_order(sizes), n_ranks)
    assigned = [micro_batches(sizes, share, budget) for share in shares]
    while ranks_in_lockstep and (most := max(map(len, assigned))):
        assigned = [micro_batches(sizes, share, budget, most) for share in shares]
        if max(map(len, assigned)) <= most:
            return [parts + [[]] * (most - len(parts)) for parts in assigned]
    return assigned
