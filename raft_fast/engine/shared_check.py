"""Finds which of the fast paths are right for a model without a family file, and switches those on.

Each is tried on the real weights against the plain padded batch. One that is wrong stays off, and the log says so.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from raft_fast.batch.example import Example
from raft_fast.batch.tokenize import SequenceEncoder, TokenSequence
from raft_fast.batch.tree import PackedBatch, load_pixels, pack
from raft_fast.config import Sharing
from raft_fast.errors import UserError
from raft_fast.families.base import VisionFamily
from raft_fast.model.fast_path import Kernels
from raft_fast.model.shared_rows import SharedRowsModel
from raft_fast.model.vision import can_place_features

logger = logging.getLogger(__name__)

# The largest mean and single differences, in nats a token, that are put down to rounding.
TOLERANCES = {torch.float32: (1e-3, 1e-2), torch.float16: (0.03, 0.5), torch.bfloat16: (0.15, 2.0)}
# How far a hidden state may move when a later token changes. Only an MoE's should at all, by rounding.
_MOST_MOVEMENT = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_REPLIES = "The first one.", "There are two of them, and the first is the larger.", "There are two, so it is the last."


def error_line(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"


def _has_capacity(model: SharedRowsModel) -> bool:
    """Whether a router drops tokens once an expert is full. A short trial might never fill one."""
    settings = (item for module in model.stock.get_decoder().modules() for item in vars(module).items())
    return any("capacity" in name and isinstance(value, int | float) and value > 0 for name, value in settings)


class SharedCheck:
    def __init__(
        self,
        model: SharedRowsModel,
        forward: Callable[[PackedBatch], Tensor],
        gather: Callable[[object], list],
        encoder: SequenceEncoder,
        rows: Sequence[Example],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """`forward` runs the model. `gather` returns every rank's value, since all must come to the same choices."""
        self._model, self._forward, self._gather, self._dtype, self._device = model, forward, gather, dtype, device
        images = max((row.images for row in rows), key=len)
        self._has_rows_without_images = not all(row.images for row in rows)
        self._sequences = [
            *encoder.answers(Example("", "Which is it?", "", images=images), _REPLIES[:1]),
            *encoder.answers(Example("", "Which is it? Say why.", "", images=images), _REPLIES[1:]),
        ]

    def _run(self, sequences: Sequence[TokenSequence], sharing: Sharing) -> Tensor:
        batch, images = pack(sequences, sharing), self._model.images
        pixels = load_pixels(images.family, images.missing(batch.images)) if images else None
        return self._forward(replace(batch, pixels=pixels).to(self._device))

    def _anywhere(self, fault: str | None) -> str | None:
        return next(filter(None, self._gather(fault)), None)

    def _fault(self, sharing: Sharing = "none") -> str | None:
        """Returns how the model, as it is now set, departs from the plain batch; or None."""
        try:
            differences = (self._run(self._sequences, sharing) - self._plain).abs().nan_to_num(torch.inf, torch.inf)
        except Exception as error:  # a model can object in any way
            return self._anywhere(error_line(error))
        mean, largest = float(differences.mean()), float(differences.max())
        is_close = mean <= TOLERANCES[self._dtype][0] and largest <= TOLERANCES[self._dtype][1]
        return self._anywhere(None if is_close else f"its results then differ by up to {largest:.1e} nats a token")

    def _movement(self, position: int) -> float:
        """Returns how far the last hidden states before that position move, when the token there changes."""
        sequence, head = self._sequences[1], self._model.stock.get_output_embeddings()
        tokens, states = sequence.tokens.copy(), []
        tokens[position] = next(token for token in sequence.reply if token != tokens[position])
        with head.register_forward_pre_hook(lambda _, given: states.append(given[0][0, :position].float())):
            for each in (sequence, replace(sequence, tokens=tokens)):
                self._run([each], "none")
        return float((states[0] - states[1]).norm() / states[0].norm()) if states else 0.0

    def _most_sharing(self) -> tuple[Sharing, str]:
        """Returns what the model's way of mixing tokens allows, and why no more.

        This compares a pass with itself, so it finds what a limit wide enough for bf16's rounding would miss.
        """
        if _has_capacity(self._model):
            return "none", "its router has a capacity, so a token's result depends on the others in the batch"
        if self._model.stock.get_output_embeddings() is None:
            return "all", ""
        in_prompt, in_reply = (self._movement(self._sequences[1].prompt_length + shift) for shift in (-1, 2))
        if self._anywhere("moves" if in_reply > _MOST_MOVEMENT[self._dtype] else None):
            return "none", "a token's result depends on the tokens after it"
        if self._anywhere("moves" if in_prompt > 3 * in_reply + _MOST_MOVEMENT[self._dtype] / 10 else None):
            return "pair", "it attends to its prompt in both directions"
        return "all", ""

    def _choose_images(self, is_sharded: bool) -> None:
        model, family, sequence = self._model, self._model.family, self._sequences[0]
        if not sequence.images or not isinstance(family, VisionFamily):
            return
        images, model.images = model.images, None
        can_place = not self._anywhere(None if can_place_features(model.stock, family, sequence) else "cannot")
        if can_place:
            self._plain = self._run(self._sequences, "none")
            model.images = images
        if not can_place or self._fault():
            model.images, family.places_features, model.idle = None, False, sequence
            logger.warning("images: falling back to encoding them anew in each batch: they reach its deeper layers")
            if self._has_rows_without_images and (is_sharded or family.attends_to_images):
                raise UserError(f"{family.name} needs an image in every row or in none, and the data has both")

    def _choose_head(self, backends: Sequence[str]) -> None:
        model, fault = self._model, "its head is more than one matrix product"
        model.fuses_head = True
        for backend in backends if model.head else ():
            model.kernels = Kernels(loss=backend)
            if not (fault := self._fault()):  # type: ignore[assignment]
                logger.info("loss: %s", backend)
                return
            logger.info("loss: dropped %s: %s", backend, fault)
        model.fuses_head = False
        logger.warning("loss: falling back to the model's own head, with full logits for the scored tokens: %s", fault)

    def _choose_sharing(self, asked: Sharing) -> Sharing:
        model, (most, reason) = self._model, self._most_sharing()
        sharing = min(asked, most, key=["none", "pair", "all"].index)
        if most != "none":
            model.shares_rows = True  # with nothing shared too, since it also leaves out the padding
            if fault := self._fault(sharing):
                model.sharing.left_alone |= model.sharing.blocks
                if self._fault(sharing):
                    model.shares_rows, sharing, reason = False, "none", fault
                else:
                    logger.warning("sharing: falling back to the projections alone: its MLP mixes tokens")
        if sharing != asked:
            logger.warning("sharing: falling back from %s to %s: %s", asked, sharing, reason)
        return sharing

    @torch.no_grad()
    def switch_on(self, sharing: Sharing, loss_backends: Sequence[str], is_sharded: bool) -> Sharing:
        """Sets the model to the fastest way that is right, and returns how much of `sharing` that leaves."""
        try:
            self._choose_images(is_sharded)
            self._plain = self._run(self._sequences, "none")
        except (UserError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            name = self._model.family.name
            raise UserError(f"{name} is not supported: its own forward pass fails: {error_line(error)}") from error
        self._choose_head(loss_backends)
        sharing = self._choose_sharing(sharing)
        logger.info("check passed: with sharing %s, the shared rows give the plain padded batch's results", sharing)
        return sharing
