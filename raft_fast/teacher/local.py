"""A teacher that runs in this process, on every GPU there is."""

import random
from collections.abc import Sequence
from functools import partial
from typing import Any

from raft_fast.batch.task import Task
from raft_fast.batch.tokenize import SequenceEncoder, TokenSequence
from raft_fast.engine.engine import free_bytes_beside
from raft_fast.engine.memory.plan import explaining_out_of_memory
from raft_fast.engine.ranks import own_device
from raft_fast.errors import CannotGoOn, UserError
from raft_fast.families import load_family
from raft_fast.families.base import Family, VisionFamily
from raft_fast.model.generate import Generator
from raft_fast.model.load import cudnn_switches, load_stock_model, resolve_precision
from raft_fast.model.shared_rows.padded import can_place_features
from raft_fast.model.vision import ImageFeatures
from raft_fast.teacher.prompts import Completion, LocalSettings, Receive, Reply, Request

_IMAGE_CACHE_BYTES = 2**31
_REQUESTS_AT_ONCE = 1024  # are tokenised, and sorted by length
_ADVICE = "a lower --max-tokens or --max-image-tokens; --quantize nf4; a smaller teacher, or one on a server"


def teacher_tokens(config: LocalSettings) -> tuple[Family, SequenceEncoder]:
    """Returns the teacher's family and encoder. Loads no weights."""
    try:
        family = load_family(config.teacher, config.max_image_tokens, config.trust_remote_code, flag="--teacher")
        return family, SequenceEncoder(family, Task())
    except UserError as error:
        raise CannotGoOn(f"{error}\nFor a model on a server, pass --base-url") from None


def _load_model(config: LocalSettings, family: Family) -> Any:
    device = own_device()
    dtype = resolve_precision(config.precision, device)
    if device.type == "cuda":
        return load_stock_model(family, dtype, config.quantize, device_map="auto")
    return load_stock_model(family, dtype, config.quantize)


class LocalTeacher:
    def __init__(self, config: LocalSettings, model: Any = None) -> None:
        """Loads the teacher's `model`, unless it is given."""
        self._config = config
        family, self._encoder = teacher_tokens(config)
        self._model = _load_model(config, family) if model is None else model
        self._model.eval()
        self._generator = Generator(self._model, family, partial(free_bytes_beside, self._model))
        self._has_seen_image = False

    def answer(self, requests: Sequence[Request], receive: Receive) -> None:
        with cudnn_switches(), explaining_out_of_memory(_ADVICE):
            for start in range(0, len(requests), _REQUESTS_AT_ONCE):
                self._answer(requests[start : start + _REQUESTS_AT_ONCE], receive)

    def _answer(self, requests: Sequence[Request], receive: Receive) -> None:
        config = self._config
        askers = []
        prompts = []
        seeds = []
        for request in requests:
            prompt = self._encoder.prompt(request.prompt, is_trace=True)
            if prompt.images and not self._has_seen_image:
                self._start_image_cache(prompt)
            # A prompt's n-th completion has a seed of its own, so a resumed run draws what an unbroken one would.
            for number in range(request.n_stored, request.n_stored + request.count):
                askers.append(request)
                prompts.append(prompt)
                seeds.append(random.Random(f"{config.seed} {request.key} {number}").getrandbits(64))

        decoding = self._encoder.decoding(config.max_tokens, config.temperature, config.top_p, is_trace=True)
        for index, reply in self._generator.generate(prompts, decoding, config.batch_size, seeds):
            completion = Completion(reply.text, "finished" if reply.is_finished else "cut_off")
            receive(askers[index], Reply([completion], len(prompts[index].tokens), reply.n_tokens))

    def _start_image_cache(self, prompt: TokenSequence) -> None:
        """Probes the model with its first image. One that must be shown the pixels gets no cache."""
        self._has_seen_image = True
        family = self._encoder.family
        if isinstance(family, VisionFamily) and can_place_features(self._model, family, prompt):
            self._generator.images = ImageFeatures(family, _IMAGE_CACHE_BYTES)
