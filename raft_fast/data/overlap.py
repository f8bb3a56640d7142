"""Defines when two rows are the same row, and which rows must stay in one split."""

import hashlib
import json
from collections.abc import Sequence

from raft_fast.batch.example import Example, Turn

_Conversation = tuple[Turn, ...]


def folded(text: str) -> str:
    return " ".join(text.casefold().split())


def _folded_turns(turns: Sequence[Turn]) -> _Conversation:
    return tuple(turn._replace(text=folded(turn.text)) for turn in turns)


def prompt_key(row: Example) -> str:
    """Returns a digest of the row's whole prompt. Two rows are the same row if their keys are equal.

    The order of the choices is ignored, and so are case and spacing in the turns. Images count by their bytes.
    `trained_on.json` stores these keys, so they must not change.
    """
    images = [image.digest for image in row.images]
    parts = [folded(row.question), sorted(row.choices), images, _folded_turns(row.history)]
    if row.system:
        parts.append(folded(row.system))
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def without_prompts_of(rows: Sequence[Example], others: Sequence[Example]) -> list[Example]:
    """Returns the rows that are not the same row as any of `others`."""
    prompts = set(map(prompt_key, others))
    return [row for row in rows if prompt_key(row) not in prompts]


def _conversation_links(rows: Sequence[Example]) -> list[tuple[int, int]]:
    """Returns the pairs (later, earlier) of row indices where the later row's history begins with the earlier row."""
    by_prompt: dict[_Conversation, set[int]] = {}
    for index, row in enumerate(rows):
        if not row.images:  # otherwise its images link it
            for question in (row.question, row.question_with_choices):
                by_prompt.setdefault(_folded_turns(row.turns(question)), set()).add(index)
    links = []
    for index, row in enumerate(rows):
        turns = _folded_turns(row.turns(row.question))
        for length in range(1, len(turns)):
            links += [(index, earlier) for earlier in by_prompt.get(turns[:length], ())]
    return links


def group_numbers(rows: Sequence[Example]) -> list[int]:
    """Returns each row's group, numbered from 0 in order of appearance.

    Two rows are linked if they are the same row, share an image, or are turns of one conversation.
    A group is all rows that a chain of links connects.
    """
    from scipy.sparse import coo_array  # here, since --help would wait for it
    from scipy.sparse.csgraph import connected_components

    if not rows:
        return []
    links = _conversation_links(rows)
    first_row: dict[str, int] = {}
    for index, row in enumerate(rows):
        for key in (prompt_key(row), *(image.digest for image in row.images)):
            links.append((index, first_row.setdefault(key, index)))
    graph = coo_array(([True] * len(links), tuple(zip(*links, strict=True))), shape=(len(rows), len(rows)))
    _, components = connected_components(graph, directed=False)
    numbers: dict[int, int] = {}
    return [numbers.setdefault(component, len(numbers)) for component in components.tolist()]


def describe_overlap(training: Sequence[Example], held_out: Sequence[Example]) -> str | None:
    """Returns a sentence on the held-out rows that repeat a training prompt or image, or None if none does."""
    if not held_out:
        return None
    prompts = {prompt_key(row): row for row in training}
    images = {image: row for row in training for image in row.images}
    same_prompt, same_image = [], []
    for row in held_out:
        seen_images = [image for image in row.images if image in images]
        if prompt_key(row) in prompts:
            same_prompt.append((row, prompts[prompt_key(row)]))
        elif seen_images:
            same_image.append((row, images[seen_images[0]]))
    findings = []
    for what, pairs in (("ask the same as", same_prompt), ("share an image with", same_image)):
        if pairs:
            row, twin = pairs[0]
            count = f"{len(pairs):,} of {len(held_out):,} held-out rows"
            findings.append(f"{count} {what} a training row, such as {row.source} and {twin.source}")
    return "; ".join(findings) or None
