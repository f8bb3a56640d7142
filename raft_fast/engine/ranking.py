"""Ranks each prompt's known answers: all searches go on together, and each round is scored as one packed tree."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from raft_fast.batch.balance import micro_batches, prefix_order, size_of
from raft_fast.batch.tokenize import TokenSequence
from raft_fast.batch.tree import KeptKeys, PackedBatch, batch_of_segments, pack
from raft_fast.batch.trie import Node, Ranking, Search, Tokens
from raft_fast.engine.engine import Engine, free_bytes_beside
from raft_fast.engine.memory.plan import explaining_out_of_memory
from raft_fast.errors import UserError
from raft_fast.model.decoding import NOT_FINITE
from raft_fast.model.generate import cached_token_bytes
from raft_fast.model.packed import PackedModel

_KEPT_SHARE = 0.5  # of the free memory, for keys and values
_PROMPTS_SHARE = 0.25  # of that, for the prompts' own
_MOST_PASSES = 4  # for the prompts of one tree. Each pass copies all keys, so a larger tree would be slower
# So many gathered keys, or targets, take about the memory of one token that is run.
_KEYS_A_TOKEN = 16
_TARGETS_A_TOKEN = 4


class _Opening(NamedTuple):
    """A node of one prompt's trie, whose children are to be scored."""

    number: int  # of the prompt
    node: Node
    logprob: float  # of the node's prefix

    @property
    def chain(self) -> Tokens:
        """The tokens between the node's prefix and its children's last tokens."""
        return self.node.stem[len(self.node.prefix) :]

    @property
    def n_new_tokens(self) -> int:
        """The prefix's last token is run too."""
        return len(self.chain) + 1

    @property
    def targets(self) -> list[int]:
        return [*self.chain, *(child.prefix[-1] for child in self.node.children)]


class _GrowingTree:
    """A packed tree that keeps its keys and values, so that a round runs only its new tokens."""

    def __init__(self, engine: Engine, prompts: Sequence[TokenSequence], most_tokens: int) -> None:
        self._engine = engine
        self._prompts = prompts
        self._room = most_tokens
        self._kept = KeptKeys()
        self._paths: dict[tuple[int, Node], np.ndarray] = {}  # the rows before a node's last token

    def has_room(self, openings: Sequence[_Opening]) -> bool:
        """Whether the tree can take these nodes. Once it could not, it lacks their rows, and takes no more."""
        self._room -= sum(opening.n_new_tokens for opening in openings)
        return self._room >= 0

    def _parts(self, openings: Sequence[_Opening]) -> Iterator[Sequence[_Opening]]:
        """Splits a round into passes that fit the memory plan."""
        budget = self._engine.plan.micro_batch_tokens
        start = 0
        total = 0.0
        for index, opening in enumerate(openings):
            n_keys = len(self._prompts[opening.number].tokens) + len(opening.node.stem)
            n_targets = len(opening.node.children)
            cost = max(opening.n_new_tokens, n_keys / _KEYS_A_TOKEN, n_targets / _TARGETS_A_TOKEN)
            if total + cost > budget and index > start:
                yield openings[start:index]
                start = index
                total = 0.0
            total += cost
        yield openings[start:]

    def open(self, openings: Sequence[_Opening]) -> Iterator[tuple[_Opening, list[float]]]:
        """Yields each opening with the log-probabilities of its children's prefixes."""
        for part in self._parts(openings):
            if part[0].node.prefix:
                yield from self._run(part, self._pack_nodes(part))
                continue
            sequences = [self._prompts[number].followed_by(node.children[0].prefix) for number, node, _ in part]
            sizes = [size_of([sequence], self._engine.sharing) for sequence in sequences]
            for members in micro_batches(sizes, prefix_order(sizes), self._engine.plan.micro_batch_tokens):
                roots = [part[member] for member in members]
                yield from self._run(roots, self._pack_roots([sequences[member] for member in members]))

    def _pack_roots(self, sequences: Sequence[TokenSequence]) -> tuple[PackedBatch, list[np.ndarray]]:
        """Returns the batch of the prompts and their roots' stems, and the rows of each among all the tree's."""
        # With all tokens taken for a reply, a sequence's predictors are its whole path.
        batch = pack([replace(sequence, prompt_length=1) for sequence in sequences], self._engine.sharing)
        n_kept = self._kept.n_tokens
        paths = np.split(batch.predictor_rows.numpy() + n_kept, batch.cu_seqlens[1:-1].numpy())
        return replace(batch, key_rows=batch.key_rows + n_kept), paths

    def _pack_nodes(self, openings: Sequence[_Opening]) -> tuple[PackedBatch, list[np.ndarray]]:
        """The same for nodes further down: each runs its prefix's last token and its chain."""
        tokens = []
        positions = []
        paths = []
        end = self._kept.n_tokens
        for number, node, _ in openings:
            depths = np.arange(len(node.prefix), len(node.stem) + 1)
            tokens.append(np.array(node.stem[len(node.prefix) - 1 :]))
            positions.append(self._prompts[number].positions[..., -1:] + depths)
            paths.append(np.concatenate([self._paths[number, node], np.arange(end, end + len(depths))]))
            end += len(depths)
        return batch_of_segments(tokens, positions, paths), paths

    def _run(
        self, openings: Sequence[_Opening], packed: tuple[PackedBatch, list[np.ndarray]]
    ) -> Iterator[tuple[_Opening, list[float]]]:
        batch, paths = packed
        predictors = []
        targets = []
        for opening, path in zip(openings, paths, strict=True):
            rows = path[-opening.n_new_tokens :] - self._kept.n_tokens
            predictors += [*rows[:-1], *[rows[-1]] * len(opening.node.children)]
            targets += opening.targets
            for child in opening.node.children:
                self._paths[opening.number, child] = path
        batch = replace(batch, predictor_rows=torch.tensor(predictors), targets=torch.tensor(targets), kept=self._kept)
        with explaining_out_of_memory(self._engine.plan.advice):
            [(_, logprobs)] = self._engine.forward_each([batch])
        self._kept.n_tokens += len(batch.tokens)

        lengths = [len(opening.chain) + len(opening.node.children) for opening in openings]
        for opening, own in zip(openings, logprobs.cpu().double().split(lengths), strict=True):
            n_chain = len(opening.chain)
            yield opening, (opening.logprob + own[:n_chain].sum() + own[n_chain:]).tolist()


def _open_anew(
    engine: Engine, prompts: Sequence[TokenSequence], openings: Sequence[_Opening]
) -> Iterator[tuple[_Opening, list[float]]]:
    """As `_GrowingTree.open`, for any model: the prompts run again in each round."""
    groups = []
    for number, node, _ in openings:
        groups.append([prompts[number].followed_by(child.prefix) for child in node.children])
    return zip(openings, engine.score(groups), strict=True)


def _search(
    engine: Engine, prompts: Sequence[TokenSequence], roots: Sequence[Node], tree: _GrowingTree | None
) -> list[Ranking]:
    searches = [Search(root) for root in roots]
    while True:
        openings = []
        for number, search in enumerate(searches):
            openings += [_Opening(number, *reached) for reached in search.next_nodes()]
        if not engine.most(len(openings)):
            return [search.result() for search in searches]
        if tree and tree.has_room(openings):
            opened = tree.open(openings)
        else:
            opened = _open_anew(engine, prompts, openings)
        for opening, logprobs in opened:
            if not all(map(math.isfinite, logprobs)):
                raise UserError(NOT_FINITE)
            searches[opening.number].add(opening.node.children, logprobs)


@torch.no_grad()
def rank(engine: Engine, prompts: Sequence[TokenSequence], roots: Sequence[Node]) -> list[Ranking]:
    """Returns, for each prompt, the likeliest of the answers under its root. All ranks call it, with their own."""
    model = engine.model
    lengths = [len(prompt.tokens) + root.longest for prompt, root in zip(prompts, roots, strict=True)]
    keeps_keys = isinstance(model, PackedModel) and not engine.plan.is_sharded
    if not keeps_keys or not prompts or max(lengths) > model.family.longrope_limit:  # longrope would change the keys
        return _search(engine, prompts, roots, None)

    most_tokens = _KEPT_SHARE * free_bytes_beside(model.stock) / cached_token_bytes(model.stock, model.family)
    budget = min(_PROMPTS_SHARE * most_tokens, _MOST_PASSES * engine.plan.micro_batch_tokens)
    sizes = [size_of([prompt.followed_by([0])], engine.sharing) for prompt in prompts]
    rankings: dict[int, Ranking] = {}
    for members in micro_batches(sizes, prefix_order(sizes), max(1, int(budget))):
        own_prompts = [prompts[member] for member in members]
        own_roots = [roots[member] for member in members]
        tree = _GrowingTree(engine, own_prompts, int(most_tokens - budget))
        rankings |= dict(zip(members, _search(engine, own_prompts, own_roots, tree), strict=True))
    return [rankings[number] for number in range(len(prompts))]
