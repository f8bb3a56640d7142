"""Writes the model card, README.md, of an adapter, an export or a tuned model. Imports no torch.

A card gets published, so it holds no path of this machine and no training row. Users' text stands only in code.
"""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from raft_fast.batch.chat import template_kwargs
from raft_fast.batch.example import Example
from raft_fast.batch.task import TASK_NAME, Task
from raft_fast.config import TrainConfig
from raft_fast.evaluation.metrics import describe
from raft_fast.evaluation.replies import known_answers
from raft_fast.evaluation.trained_on import TrainedOn, read_trained_on
from raft_fast.serving.saved import SavedModel
from raft_fast.serving.servers import (
    BASE_URL,
    Server,
    adapter_servers,
    export_command,
    grammar_fields,
    whole_model_servers,
)
from raft_fast.store.outputs import Outputs
from raft_fast.store.recipes import as_public_yaml, is_local
from raft_fast.store.trained import answers_with_reasoning, evaluations_of, training_recipe

CARD_NAME = "README.md"

_FREE_REQUEST = """reply = client.chat.completions.create(**request, extra_body=options)
print(reply.choices[0].message.content)"""
_HELD_REQUEST = """answers = {answers!r}
grammar = {grammar!r}
held = {{"grammar": grammar, "ebnf": grammar, "structured_outputs": {{"grammar": grammar}}}}  # llama.cpp, SGLang, vLLM
try:
    reply = client.chat.completions.create(**request, extra_body=options | held)
except openai.UnprocessableEntityError:  # transformers serve takes no grammar
    reply = client.chat.completions.create(**request, extra_body=options)
answer = reply.choices[0].message.content.strip()
print(answer if answer in answers else None)"""
_SERVED_AND_RANKED = (
    "`raft-fast predict` ranks the possible answers, and takes the likeliest. A server takes the likeliest token at "
    "each step instead, so it gives no confidence, and some of its answers differ. For a SmolLM2-135M with 77 classes "
    "on llama.cpp, 6% of 308 answers differed with the grammar. Without it, as on `transformers serve` and Ollama, "
    "11% did, and nearly all of those were no class. To measure this model, leave `--decode free` out of the two "
    "`eval` commands below."
)


def _fence(text: str, shortest: int) -> str:
    """Returns more backticks than stand together anywhere in the text, which can then not close them."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(shortest, longest + 1)


def _block(text: str, language: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def _code(text: str) -> str:
    line = " ".join(text.split())
    fence = _fence(line, 1)
    return f"`{line}`" if fence == "`" else f"{fence} {line} {fence}"


def _public_name(model: str) -> str:
    """Returns a Hub name as it is, and a local folder's name without its path."""
    return Path(model).name if is_local(model) else model


def _front_matter(saved: SavedModel, base_model: str | None) -> str:
    fields: dict[str, Any] = {
        "library_name": "peft" if saved.lora else "transformers",
        "pipeline_tag": "image-text-to-text" if saved.image_processor else "text-generation",
        "tags": ["raft-fast"],
    }
    if base_model and not is_local(base_model):  # the Hub refuses any other value
        fields["base_model"] = base_model
    return f"---\n{yaml.safe_dump(fields)}---"


def _introduction(saved: SavedModel, base_model: str | None, trained_on: TrainedOn | None, name: str) -> list[str]:
    kind = "A LoRA adapter for" if saved.lora else "A fine-tuned model, based on"
    base = _code(_public_name(base_model)) if base_model else "a model that is not recorded"
    if base_model and is_local(base_model):
        base += " (a local folder)"
    text = f"{kind} {base}."
    if saved.recipe:
        text += f" It was trained with raft_fast, with the objective {_code(saved.recipe.objective)}."
    if trained_on:
        text += f" Training rows: {trained_on.rows:,}."
    if not saved.lora:
        text += f" Its weights are {saved.dtype}."
    return [f"# {_code(name)}", text]


def _example_row(task: Task, has_image: bool) -> Example:
    """Returns a row with capitals in place of what each row brings."""
    question = "YOUR QUESTION"
    if task.question:
        question = task.question if has_image else f"YOUR TEXT\n\n{task.question}"
    choices = task.choices
    if task.ranks and not (task.choices or task.classes):
        choices = "YOUR FIRST CHOICE", "YOUR SECOND CHOICE"
    return Example("", question, "", choices, classes=task.classes)


def _request(task: Task, row: Example, has_image: bool, reasoning: bool, model: str) -> str:
    """Returns a Python program that asks a server."""
    lines = ["import openai", ""]
    content = "text"
    if has_image:
        lines = ["from base64 import b64encode", "from pathlib import Path", "", *lines]
        lines.append('url = "data:image/jpeg;base64," + b64encode(Path("photo.jpg").read_bytes()).decode()')
        content = '[{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]'
    lines.append(f"text = {task.user_text(row, reasoning)!r}")
    lines.append("messages = [")
    if task.system:
        lines.append(f'    {{"role": "system", "content": {task.system!r}}},')
    lines.append(f'    {{"role": "user", "content": {content}}},')
    lines.append("]")
    lines.append(f'request = {{"model": {model!r}, "messages": messages, "temperature": 0}}')
    switches = template_kwargs(task, reasoning)  # llama.cpp turns thinking on unless it is told otherwise
    lines.append(f"options = { ({'chat_template_kwargs': switches} if switches else {})!r}")
    lines.append(f'client = openai.OpenAI(base_url="{BASE_URL}", api_key="none")')
    answers = known_answers(row, task.ranks)
    if answers:
        lines.append(_HELD_REQUEST.format(answers=list(answers), grammar=grammar_fields(answers)["grammar"]))
    else:
        lines.append(_FREE_REQUEST)
    return "\n".join(lines)


def _task_section(saved: SavedModel, task: Task, reasoning: bool, has_image: bool, model: str) -> list[str]:
    row = _example_row(task, has_image)
    parts = ["## Task", "Ask it as it was trained: with this prompt, this folder's chat template, and greedy decoding."]
    if task.system:
        parts += ["The system prompt:", _block(task.system, "text")]
    parts.append("The user's turn is the image, and then:" if has_image else "The user's turn:")
    parts.append(_block(task.user_text(row, reasoning), "text"))
    if task.rows == "mixed":
        parts.append("Other training rows had a question of their own, and were asked that without these choices.")
    if task.rows == "unknown":
        parts.append("No one question and list of choices is known for all its training rows.")
    if not row.candidates:
        parts.append("Any choices follow the question, each on a line of its own: `A. first`, `B. second`.")
    parts.append("It reasons, and then answers." if reasoning else "It replies with the answer alone.")
    if task.classes:
        parts += [f"Its {len(task.classes):,} classes:", _block("\n".join(task.classes), "text")]
    if saved.needs_scaled_images:
        parts.append(
            f"Training scaled larger images down to {task.max_image_tokens} tokens. This model's processor has no "
            "such limit, so scale an image before you send it. `raft-fast predict` does that, also with `--base-url`."
        )
    elif saved.image_processor:
        parts.append(f"The processor in this folder scales an image to at most {task.max_image_tokens} tokens.")
    parts.append("An example request to one of the servers below:")
    parts.append(_block(_request(task, row, has_image, reasoning, model), "python"))
    if task.ranks:
        parts.append(_SERVED_AND_RANKED)
    return parts


def _server_parts(servers: Sequence[Server]) -> list[str]:
    parts = []
    for server in servers:
        parts.append(f"**{server.title}.** {server.note}".strip())
        parts.append(_block("\n".join(server.commands), "sh"))
    return parts


def _checking_commands(saved: SavedModel, name: str, served: str) -> str:
    evaluate = ["raft-fast", "eval", "--adapter" if saved.lora else "--model", name, "--data", "test.jsonl"]
    evaluate += ["--decode", "free"]
    local = [*evaluate, "--output", "local", "--precision", saved.dtype]
    remote = [*evaluate, "--output", "served", "--base-url", BASE_URL]
    if saved.lora:
        remote += ["--model", served]
    if saved.lora and saved.recipe and saved.recipe.quantize != "none":
        local += ["--quantize", "none"]
    return f"{shlex.join(local)}\n{shlex.join(remote)}"


def _serving_section(saved: SavedModel, base_model: str | None, name: str, served: str) -> list[str]:
    parts = ["## Serving", f"The commands call this folder {_code(name)}."]
    if saved.lora:
        parts.append("Merge the adapter into its base model, and start one of the servers:")
        parts.append(_block(export_command(saved, name, served), "sh"))
    parts += _server_parts(whole_model_servers(saved, served))

    parts.append("To check that the server answers as the trained model does, compare these two `predictions.jsonl`:")
    parts.append(_block(_checking_commands(saved, name, served), "sh"))

    if saved.lora and saved.why_merge_first:
        parts.append(f"Always merge this adapter first: {saved.why_merge_first}.")
    elif saved.lora and base_model:
        parts.append("### Unmerged")
        parts.append(
            "To serve in 16 bits, leave the adapter unmerged, since rounding merged weights loses part of its change. "
            "The server would use the base model's chat template and image size, so these commands give training's."
        )
        parts += _server_parts(adapter_servers(saved, name, _public_name(base_model)))
    if saved.recipe and saved.recipe.quantize != "none":
        quantize = saved.recipe.quantize
        parts.append(f"It was trained on {quantize} weights and is served on the original ones, so answers may differ.")
    return parts


def _judged_by(matcher: str | None) -> str:
    return f", judged by {_code(Path(matcher).name)}" if matcher else ""


def _evaluation_section(
    trained_on: TrainedOn | None, matcher: str | None, evaluations: Sequence[dict[str, Any]]
) -> list[str]:
    lines = []
    if trained_on and trained_on.validation:
        lines.append(f"- The run's validation rows{_judged_by(matcher)}: {describe(trained_on.validation)}.")
    for metrics in evaluations:
        data = metrics["settings"]["data"]
        names = [_code(Path(path).name) for path in ([data] if isinstance(data, str) else data)]
        lines.append(f"- {', '.join(names)}{_judged_by(metrics['settings']['matcher'])}: {describe(metrics)}.")
    if not lines:
        return ["## Evaluation", "It had not been evaluated when this card was written."]
    return ["## Evaluation", "\n".join(lines), "The ranges are 95% confidence intervals."]


def _recipe_section(recipe: TrainConfig) -> list[str]:
    return ["## Recipe", _block(as_public_yaml(recipe).decode().strip(), "yaml")]


def card_text(
    folder: Path,
    recipe: TrainConfig | None,
    trained_on: TrainedOn | None,
    evaluations: Sequence[dict[str, Any]] = (),
    name: str | None = None,
    base_model: str | None = None,
) -> str:
    """Returns the card of the weights in `folder`.

    `recipe` and `trained_on` are the run's own, which a published folder lacks. `evaluations` are contents of
    metrics.json. `name` is what the commands call the folder.
    """
    saved = SavedModel.read(folder)
    task = Task.load(folder) or Task()
    reasoning = bool(recipe and answers_with_reasoning(recipe))
    name = name or ("adapter" if saved.lora else "model")
    served = "merged" if saved.lora else name
    base_model = base_model or saved.base_model
    has_image = trained_on.has_images if trained_on else bool(saved.image_processor)

    parts = [_front_matter(saved, base_model)]
    parts += _introduction(saved, base_model, trained_on, name)
    parts += _task_section(saved, task, reasoning, has_image, served)
    parts += _serving_section(saved, base_model, name, served)
    parts += _evaluation_section(trained_on, recipe.matcher if recipe else None, evaluations)
    if saved.recipe:
        parts += _recipe_section(saved.recipe)
    return "\n\n".join(parts) + "\n"


def add_evaluations_to_card(folder: Path, base_model: str) -> None:
    """Writes a run's card again with the evaluations in the run's folder, unless the user has edited it."""
    outputs = Outputs("train")
    if outputs.wrote(folder / CARD_NAME) and (folder / TASK_NAME).is_file():
        card = card_text(folder, training_recipe(folder), read_trained_on(folder), evaluations_of(folder, base_model))
        outputs.commit({folder / CARD_NAME: card.encode()})
