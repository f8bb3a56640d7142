"""A teacher that runs in this process, on every GPU there is."""

import random
from collections.abc import Sequence
from typing import Any

import torch

from raft_fast.batch.task import Task
from raft_fast.batch.tokenize import SequenceEncoder, TokenSequence
from raft_fast.errors import CannotGoOn, UserError
from raft_fast.families import load_family
from raft_fast.families.base import Family, VisionFamily
from raft_fast.model.generate import features_of, generate
from raft_fast.model.load import load_stock_model, resolve_precision
from raft_fast.model.vision import ImageFeatures, can_place_features
from raft_fast.teacher.prompts import Completion, LocalSettings, Receive, Reply, Request

_IMAGE_CACHE_BYTES = 2**31


def teacher_tokens(config: LocalSettings) -> tuple[Family, SequenceEncoder]:
    """Returns the teacher's family and encoder. Loads no weights."""
    try:
        family = load_family(config.teacher, config.max_image_tokens, config.trust_remote_code, flag="--teacher")
        return family, SequenceEncoder(family, Task())
    except UserError as error:
        raise CannotGoOn(f"{error}\nFor a model on a server, pass --base-url") from None


class LocalTeacher:
    def __init__(self, config: LocalSettings) -> None:
        family, self._encoder = teacher_tokens(config)
        self._config, self._family = config, family
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        placement: dict[str, Any] = {"device_map": "auto"} if device.type == "cuda" else {}
        dtype = resolve_precision(config.precision, device)
        self._model = load_stock_model(family, dtype, config.quantize, **placement).eval()
        self._images = ImageFeatures(family, _IMAGE_CACHE_BYTES) if isinstance(family, VisionFamily) else None
        self._has_seen_an_image = False

    def _features(self, prompts: Sequence[TokenSequence]) -> torch.Tensor | None:
        """Returns None for a model that must be shown the pixels themselves."""
        shown = next((prompt for prompt in prompts if prompt.images), None)
        if shown and self._images and not self._has_seen_an_image:
            self._has_seen_an_image = True
            if not can_place_features(self._model, self._images.family, shown):
                self._images = None
        return features_of(self._model, self._images, prompts)

    def answer(self, requests: Sequence[Request], receive: Receive) -> None:
        config = self._config
        decoding = self._encoder.decoding(config.max_tokens, config.temperature, config.top_p)
        wanted = [(request, request.n_stored + index) for request in requests for index in range(request.count)]
        size = config.batch_size or 32
        for start in range(0, len(wanted), size):
            batch = wanted[start : start + size]
            # Seeded by what is being asked, so that a resumed run does not draw its first samples again.
            torch.manual_seed(random.Random(f"{config.seed} {batch[0][0].key} {batch[0][1]}").getrandbits(63))
            prompts = {request: self._encoder.prompt(request.prompt) for request in {request for request, _ in batch}}
            asked = [prompts[request] for request, _ in batch]
            replies = generate(self._model, self._family, asked, self._features(asked), decoding)
            for (request, _), reply in zip(batch, replies, strict=True):
                completion = Completion(reply.text, "finished" if reply.is_finished else "cut_off")
                receive(request, Reply([completion], len(prompts[request].tokens), reply.n_tokens))
