"""One greedy reply to each prompt from a served model, for `eval` and `predict`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from raft_fast.batch.example import Example
from raft_fast.batch.images import ImageFile
from raft_fast.data.rows import BadRow
from raft_fast.errors import raise_problems
from raft_fast.teacher.bodies import exact_image_url
from raft_fast.teacher.dialect import Generation
from raft_fast.teacher.prompts import MOST_FAILED_ROUNDS, ConnectionSettings, Reply, Request
from raft_fast.teacher.server import ServerTeacher


def own_size(image: ImageFile) -> tuple[int, int]:
    return image.width, image.height


@dataclass(frozen=True)
class ServedModel:
    connection: ConnectionSettings
    name: str
    max_new_tokens: int
    image_size: Callable[[ImageFile], tuple[int, int]] = own_size  # the width and height to send an image at
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # left out if the server refuses the field

    def image_url(self, image: ImageFile) -> str:
        return exact_image_url(image, self.image_size(image))


def ask_served(
    model: ServedModel,
    prompts: Sequence[Example],
    on_reply: Callable[[int, Reply], object],
    has_answered_before: bool = False,
) -> list[BadRow]:
    """Calls `on_reply` once for each prompt, as its reply arrives, with its index and a reply of one completion.

    Returns the prompts that the server refused. Those for which it keeps failing are raised, after all the others.
    `has_answered_before` says that an earlier run got replies, which shows that the model's name is right.
    """
    missing = {}
    for index, prompt in enumerate(prompts):
        missing[str(index)] = Request(str(index), prompt, count=1, n_stored=0)
    failures = {}

    def receive(request: Request, reply: Reply) -> None:
        if reply.completions:
            del missing[request.key]
            on_reply(int(request.key), reply)
        else:
            failures[request.key] = reply

    generation = Generation(model.name, "--model", model.max_new_tokens, template_kwargs=model.template_kwargs)
    server = ServerTeacher(model.connection, generation, model.image_url, has_answered_before)
    for _ in range(MOST_FAILED_ROUNDS):
        if missing:
            server.answer(list(missing.values()), receive)
    bad = [BadRow(request.prompt.source, failures[key].failure) for key, request in missing.items()]
    if not all(failures[key].is_refusal for key in missing):
        raise_problems([f"the server failed for {len(missing)} rows; the same command asks again", *map(str, bad)])
    return bad
