"""Finds a prompt's likeliest answers among known ones, without scoring them all.

The answers' tokens form a trie. No answer is likelier than a node above it, so a search that opens the likeliest nodes
first can stop early, and is still exact.
"""

import functools
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

TOP = 5  # answers that are ranked exactly
_UNSCORED_SHARE = 0.01  # the answers that are not scored to their end hold at most this share of the probability
_NARROW_ROUNDS = 6  # each later round opens twice as many nodes, so that an unsure model needs few rounds too

Tokens = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Node:
    """The answers that start with `prefix`. Opening it runs their common `stem`, and scores each token after that."""

    prefix: Tokens
    answers: dict[Tokens, str]

    @property
    def is_leaf(self) -> bool:
        return self.prefix in self.answers

    @functools.cached_property
    def longest(self) -> int:
        return max(map(len, self.answers))

    @functools.cached_property
    def stem(self) -> Tokens:
        beginnings = [tokens[:-1] for tokens in self.answers]  # a last token predicts nothing
        return tuple(os.path.commonprefix(beginnings))  # noqa: RUF071 (not paths)

    @functools.cached_property
    def children(self) -> list["Node"]:
        length = len(self.stem) + 1
        groups: dict[tuple[Tokens, bool], dict[Tokens, str]] = defaultdict(dict)
        for tokens, answer in self.answers.items():
            ends_here = len(tokens) == length
            groups[tokens[:length], ends_here][tokens] = answer
        return [Node(prefix, answers) for (prefix, _), answers in groups.items()]


class Reached(NamedTuple):
    node: Node
    logprob: float  # of its prefix


@dataclass(frozen=True)
class Ranking:
    """The `top` answers, likeliest first. The arrays start with an entry for each, and go on with groups of others."""

    top: list[str]
    n_tokens: int  # of the likeliest
    logprobs: np.ndarray  # of one answer of the entry. A group's answers share their node's probability evenly
    counts: np.ndarray  # the answers in the entry

    def probabilities(self, temperature: float = 1.0) -> list[float]:
        """Returns the `top` answers' shares of a softmax over all the answers."""
        weights = np.exp((self.logprobs - self.logprobs[0]) / temperature)
        return (weights[: len(self.top)] / (weights @ self.counts)).tolist()


class Search:
    """One prompt's search. Its course does not depend on the other prompts in a batch."""

    def __init__(self, root: Node) -> None:
        self._reached = [Reached(root, 0.0)]  # leaves, and nodes that are not opened yet; the likeliest first
        self._n_rounds = 0

    def next_nodes(self) -> list[Reached]:
        """Returns the nodes to open in the next round, or none once the `TOP` answers are certain."""
        width = TOP << max(0, self._n_rounds - _NARROW_ROUNDS)
        self._n_rounds += 1
        is_leaf = np.array([node.is_leaf for node, _ in self._reached])
        if is_leaf[:TOP].all():
            logprobs = np.array([logprob for _, logprob in self._reached])
            weights = np.exp(logprobs - logprobs[0])
            from_here_on = np.cumsum((weights * ~is_leaf)[::-1])[::-1]
            is_wanted = from_here_on > _UNSCORED_SHARE * weights[is_leaf].sum()
        else:
            is_wanted = np.cumsum(is_leaf) < TOP
            is_wanted[width:] = False
        places = np.flatnonzero(is_wanted & ~is_leaf)[:width]
        return [self._reached.pop(place) for place in reversed(places)]

    def add(self, nodes: Sequence[Node], logprobs: Sequence[float]) -> None:
        """Takes the children of a node that was opened, with their prefixes' log-probabilities."""
        self._reached += map(Reached, nodes, logprobs)
        self._reached.sort(key=lambda reached: -reached.logprob)

    def result(self) -> Ranking:
        top = [node.answers[node.prefix] for node, _ in self._reached[:TOP]]
        counts = np.array([len(node.answers) for node, _ in self._reached])
        logprobs = np.array([logprob for _, logprob in self._reached])
        return Ranking(top, len(self._reached[0].node.prefix), logprobs - np.log(counts), counts)
