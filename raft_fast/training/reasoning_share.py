"""How much of a step's gradient comes from the reasoning term.

Splitting the trained weights' gradient would take a second backward pass. At the head's input, each scored token has a
row of its own, so the one backward pass can be split there. With h_t that row and d_t the loss's gradient there,

    G = sum_t d_t h_t^T    [H, H]

is the weight gradient of a linear layer, put before the head as the identity. Tokens that agree add up in it, and those
of z+ and z- cancel, as in any weight's gradient. The share is |G of the reasoning term| / |G|.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from raft_fast.config import ObjectiveConfig
from raft_fast.engine.engine import Engine
from raft_fast.objectives import OBJECTIVES, Scores, loss_terms

INTERVAL = 5  # steps


def is_due(step: int, config: ObjectiveConfig) -> bool:
    objective = OBJECTIVES[config.objective]
    if not (objective.imitates and objective.prefers):
        return False
    return step in (1, config.steps) or step % INTERVAL == 0


class ShareMeter:
    """Measures the share during one step's forward and backward passes, and changes nothing in them."""

    def __init__(self, engine: Engine, config: ObjectiveConfig, n_imitated_tokens: int) -> None:
        self._ranks = engine.ranks
        self._config = config
        self._n_imitated_tokens = n_imitated_tokens
        width = engine.model.stock.get_output_embeddings().in_features
        self._gradients = torch.zeros(2, width, width, device=engine.ranks.device)  # the term's G, and the whole
        self._hidden: list[Tensor] = []

    def see_head(self, head: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        """A forward pre-hook on the head, which keeps its input."""
        self._hidden.append(arguments[0])

    def _reasoning_parts(self, scores: Scores) -> Tensor:
        """Returns [N] the fraction of each token's gradient that is the reasoning term's. In RAFT it is 0 or 1."""
        logprobs = scores.logprobs.detach().requires_grad_()
        imitation, preference = loss_terms(replace(scores, logprobs=logprobs), self._config, self._n_imitated_tokens)
        [imitating] = torch.autograd.grad(imitation, logprobs, retain_graph=True)
        [reasoning] = torch.autograd.grad(self._config.objective_beta * preference, logprobs)
        return (reasoning / (imitating + reasoning)).nan_to_num(0.0, 0.0, 0.0)

    def add_in_backward(self, scores: Scores) -> None:
        """Call this after a micro-batch's forward pass, and before its backward pass."""
        seen = self._hidden
        self._hidden = []
        if seen and len(scores.logprobs):
            seen[0].register_hook(partial(self._add, seen[0].detach(), self._reasoning_parts(scores)))

    def _add(self, hidden: Tensor, parts: Tensor, gradient: Tensor) -> None:
        hidden = hidden.float()
        gradient = gradient.float().T
        self._gradients[0].addmm_(gradient * parts, hidden)
        self._gradients[1].addmm_(gradient, hidden)

    def share(self) -> float | None:
        """Returns the share over all ranks, which must all call this; or None if the fused loss did not run."""
        reasoning, whole = torch.linalg.matrix_norm(self._ranks.sum(self._gradients).double()).tolist()
        return reasoning / whole if whole else None


@contextmanager
def measuring(engine: Engine, config: ObjectiveConfig, step: int, n_imitated: int) -> Iterator[ShareMeter | None]:
    """Yields a meter if the share is due at that step, and the model has a head that reads the scored rows."""
    head = engine.model.head
    if head is None or not is_due(step, config):
        yield None
        return
    meter = ShareMeter(engine, config, n_imitated)
    with head.register_forward_pre_hook(meter.see_head):
        yield meter
