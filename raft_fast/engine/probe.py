"""Finds which fast paths work for a model without a family file, and returns them as its `ModelSpec`.

Each is tried on the real weights, and compared with the plain padded batch. A wrong one stays off, and the log says so.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from raft_fast.batch.example import Example
from raft_fast.batch.images import ImageFile
from raft_fast.batch.tokenize import SequenceEncoder, TokenSequence
from raft_fast.config import Sharing
from raft_fast.engine.engine import Engine
from raft_fast.errors import UserError, error_line
from raft_fast.families.base import VisionFamily
from raft_fast.model.frozen import tolerance_of
from raft_fast.model.scoring import HeadSpec, ModelSpec
from raft_fast.model.shared_rows.model import PLAIN, PROBE_LOGITS
from raft_fast.model.shared_rows.padded import can_place_features

logger = logging.getLogger(__name__)

_SHARINGS = "none", "pair", "all"  # from the least to the most
_ANSWER = "The first one."
_TRACES = "There are two of them, and the first is the larger.", "There are two, so it is the last."


def _has_capacity(decoder: Any) -> bool:
    """Whether a router drops tokens once an expert is full. A short trial might never fill one."""
    for module in decoder.modules():
        for name, value in vars(module).items():
            if "capacity" in name and isinstance(value, int | float) and value > 0:
                return True
    return False


def _head_spec(backend: str, logits: Tensor) -> HeadSpec:
    """Works out the logit scale and the soft cap from the `logits` that the model made of `PROBE_LOGITS`."""
    small, middle, large = logits.flatten().tolist()
    scale = small / PROBE_LOGITS[0]
    expected_middle = scale * PROBE_LOGITS[1]
    cap = None
    if abs(large) < 0.5 * abs(scale) * PROBE_LOGITS[2]:
        cap = large
        expected_middle = cap * math.tanh(expected_middle / cap)
    if not math.isclose(middle, expected_middle, rel_tol=1e-4):
        raise ValueError("it does more to its logits than scale and cap them")
    return HeadSpec(backend, scale, cap)


class SharedRowsProbe:
    """Runs the engine's model on a few short prompts. All ranks come to the same spec."""

    def __init__(self, engine: Engine, encoder: SequenceEncoder, images: tuple[ImageFile, ...]) -> None:
        """Every prompt contains `images`."""
        self._engine = engine
        self._model = engine.model
        self._ranks = engine.ranks
        self._tolerance = tolerance_of(engine.model, engine.dtype)
        self._sequences = encoder.answers(Example("", "Which is it?", "", images=images), [_ANSWER])
        self._sequences += encoder.answers(Example("", "Which is it? Say why.", "", images=images), _TRACES)

    @torch.no_grad()
    def find_spec(self, sharing: Sharing, loss_backends: Sequence[str]) -> ModelSpec:
        """Returns the fastest spec that gives the plain batch's results, with at most that `sharing`."""
        try:
            spec = self._with_images(PLAIN)
            expected = self._run(spec, self._sequences)
        except (UserError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a model can object in any way
            name = self._model.family.name
            raise UserError(f"{name} is not supported: its own forward pass fails: {error_line(error)}") from error
        spec = self._with_fused_head(spec, loss_backends, expected)
        spec = self._with_sharing(spec, sharing, expected)
        logger.info("check passed: with sharing %s, shared rows give the plain padded batch's results", spec.sharing)
        return spec

    def _run(self, spec: ModelSpec, sequences: Sequence[TokenSequence]) -> Tensor:
        self._model.follow(spec)
        images = self._model.images
        batch = self._model.packer(sequences, images.cached() if images else ())
        return self._engine.forward(batch.to(self._ranks.device))

    def _fault(self, spec: ModelSpec, expected: Tensor) -> str | None:
        """Returns how the results under that spec depart from the `expected` log-probabilities, or None."""
        try:
            differences = (self._run(spec, self._sequences) - expected).abs().nan_to_num(torch.inf, torch.inf)
        except Exception as error:
            return self._ranks.on_any(error_line(error))
        fault = None
        if differences.mean() > self._tolerance.mean or differences.max() > self._tolerance.largest:
            fault = f"its results then differ by up to {differences.max():.1e} nats a token"
        return self._ranks.on_any(fault)

    def _with_images(self, spec: ModelSpec) -> ModelSpec:
        """Finds whether an image can be encoded once, and its features be placed in every sequence that shows it."""
        family = self._model.family
        sequence = self._sequences[0]
        if not sequence.images or not isinstance(family, VisionFamily):
            return spec
        from_pixels = replace(spec, places_features=False, idle=sequence)
        cannot_place = not can_place_features(self._model.stock, family, sequence)
        if not self._ranks.on_any(cannot_place):
            expected = self._run(from_pixels, self._sequences)
            if not self._fault(spec, expected):
                return spec
        logger.warning("images: falling back to no cache: this model injects images into later layers")
        return from_pixels

    def _probe_head(self, spec: ModelSpec, backend: str) -> HeadSpec:
        logits = []
        with self._model.stock.register_forward_hook(lambda module, inputs, output: logits.append(output.logits)):
            self._run(replace(spec, head=HeadSpec(backend)), self._sequences[:1])
        return _head_spec(backend, logits[0])

    def _with_fused_head(self, spec: ModelSpec, backends: Sequence[str], expected: Tensor) -> ModelSpec:
        """Finds the first of the fused loss's backends that gives the results of the model's own head."""
        fault: str | None = "its head is more than one matrix product"
        if self._model.head is None:
            backends = ()
        for backend in backends:
            fault = None
            try:
                fused = replace(spec, head=self._probe_head(spec, backend))
            except Exception as error:
                fault = error_line(error)
            fault = self._ranks.on_any(fault) or self._fault(fused, expected)
            if not fault:
                logger.info("loss: %s", backend)
                return fused
            logger.info("loss: dropped %s: %s", backend, fault)
        logger.warning("loss: falling back to the model's own head, with full logits for the scored tokens: %s", fault)
        return spec

    def _movement(self, spec: ModelSpec, position: int) -> float:
        """Changes the token at that position, and returns the relative change in the hidden states before it."""
        sequence = self._sequences[1]
        tokens = sequence.tokens.copy()
        tokens[position] = next(token for token in sequence.reply if token != tokens[position])
        states = []
        head = self._model.stock.get_output_embeddings()
        with head.register_forward_pre_hook(lambda module, inputs: states.append(inputs[0][0, :position].float())):
            self._run(spec, [sequence])
            self._run(spec, [replace(sequence, tokens=tokens)])
        if not states:  # the model does not call its head
            return 0.0
        return float((states[0] - states[1]).norm() / states[0].norm())

    def _most_sharing(self, spec: ModelSpec) -> tuple[Sharing, str]:
        """Returns the most sharing that this model allows, and the reason if that is not "all".

        This compares a pass with itself, so it finds what a tolerance wide enough for bf16's rounding would miss.
        """
        if _has_capacity(self._model.stock.get_decoder()):
            return "none", "its router has a capacity, so a token's result depends on the others in the batch"
        if self._model.stock.get_output_embeddings() is None:
            return "all", ""
        prompt_length = self._sequences[1].prompt_length
        in_prompt = self._movement(spec, prompt_length - 1)
        in_reply = self._movement(spec, prompt_length + 2)
        limit = self._tolerance.relative  # only an MoE's states move at all, by rounding
        if self._ranks.on_any(in_reply > limit):
            has_experts = any("expert" in name for name, _ in self._model.named_parameters())
            if has_experts and self._engine.dtype != torch.float32:  # rounding may have changed the routing
                return "none", "a token's result depends on the tokens after it"
            cause = "it is not causal, so it sees the tokens that it should predict"
            raise UserError(f"{self._model.family.name} is not supported: {cause}")
        if self._ranks.on_any(in_prompt > 3 * in_reply + limit / 10):
            return "pair", "it attends to its prompt in both directions"
        return "all", ""

    def _with_sharing(self, spec: ModelSpec, asked: Sharing, expected: Tensor) -> ModelSpec:
        """Returns the spec with the most sharing, up to `asked`, that leaves the results unchanged."""
        most, reason = self._most_sharing(spec)
        if most != "none":
            # Also where nothing is to be shared, since running on the tree's rows leaves out the padding.
            sharing = min(asked, most, key=_SHARINGS.index)
            in_blocks = replace(spec, sharing=sharing, shares_rows=True, shares_blocks=True)
            in_projections = replace(in_blocks, shares_blocks=False)
            fault = self._fault(in_blocks, expected)
            if not fault:
                spec = in_blocks
            elif not self._fault(in_projections, expected):
                logger.warning("sharing: falling back to the projections alone: its MLP mixes tokens")
                spec = in_projections
            else:
                reason = fault
        if spec.sharing != asked:
            logger.warning("sharing: falling back from %s to %s: %s", asked, spec.sharing, reason)
        return spec
