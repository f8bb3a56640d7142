"""The commands that serve a model with its trained prompt, image size and precision, and how to hold its answers."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raft_fast.serving.saved import SavedModel

BASE_URL = "http://localhost:8000/v1"
ADAPTER_NAME = "raft"  # of an unmerged adapter on the server

_VLLM_LORA_RANKS = 8, 16, 32, 64, 128, 256, 320, 512  # --max-lora-rank takes no others
_GGUF_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
# Otherwise these two take the repetition penalty of the model's generation_config.json.
_VLLM = "vllm serve {} --generation-config vllm"
_SGLANG = "python -m sglang.launch_server --model-path {} --port 8000 --sampling-defaults openai"


@dataclass(frozen=True)
class Server:
    title: str
    commands: list[str]
    note: str = ""


def grammar_fields(answers: Sequence[str]) -> dict[str, Any]:
    """Returns a request's fields that allow only these replies: llama.cpp's, SGLang's and vLLM's.

    A JSON schema would make the model write quotes that it never learnt. Some templates put a space before a reply.
    """
    literals = [json.dumps(answer, ensure_ascii=False) for answer in answers]
    grammar = f'root ::= " "? ({" | ".join(literals)})'
    return {"grammar": grammar, "ebnf": grammar, "structured_outputs": {"grammar": grammar}}


def _trust(saved: SavedModel) -> str:
    return " --trust-remote-code" if saved.recipe and saved.recipe.trust_remote_code else ""


def export_command(saved: SavedModel, adapter: str, output: str) -> str:
    return shlex.join(["raft-fast", "export", "--adapter", adapter, "--output", output]) + _trust(saved)


def _llama_cpp(saved: SavedModel, folder: str) -> Server:
    kind = _GGUF_TYPES.get(saved.dtype, "auto")
    convert = f"python convert_hf_to_gguf.py {shlex.quote(folder)} --outtype {kind}"
    commands = [f"{convert} --outfile model.gguf"]
    serve = "llama-server --model model.gguf --port 8000"
    note = "`convert_hf_to_gguf.py` is in llama.cpp's source."
    if saved.dtype == "float32":  # its cache and its flash attention are float16
        serve += " --cache-type-k f32 --cache-type-v f32 --flash-attn off"
    if saved.image_processor:
        commands.append(f"{convert} --mmproj --outfile mmproj.gguf")
        serve += " --mmproj mmproj.gguf"
        note += " llama.cpp resizes images with its own code, so some answers may differ."
    if saved.cuts_tiles and not saved.image_processor["do_image_splitting"]:
        commands.append("gguf-set-metadata --force mmproj.gguf clip.vision.preproc_image_size 0")
        note += " It would show each image twice, as a tile and as an overview; a size of 0 leaves the tile out."
        note += " It still puts a blank line before the image, which training did not. Prefer `transformers serve`."
    if saved.limits_pixels:
        side = saved.image_processor["patch_size"] * saved.image_processor["merge_size"]
        serve += f" --image-min-tokens {max(1, saved.image_options['min_pixels'] // side**2)}"
        serve += f" --image-max-tokens {saved.image_options['max_pixels'] // side**2}"
    return Server("llama.cpp", [*commands, serve], note)


def whole_model_servers(saved: SavedModel, folder: str) -> list[Server]:
    """Returns the ways to serve an export or a fully tuned model. Its own processor holds the image size."""
    path = shlex.quote(folder)
    options = f" --dtype {saved.dtype}{_trust(saved)}"
    rounds = ""
    if saved.dtype == "float32":
        rounds = "Without `--dtype float32` it rounds the weights, and with them part of what training changed."
    servers = [
        Server("transformers", [f"transformers serve {path}{options}"], "It needs `transformers[serving]`."),
        Server("vLLM", [_VLLM.format(path) + options], rounds),
    ]
    if not saved.cuts_tiles:  # SGLang has no SmolVLM
        command = _SGLANG.format(path) + options
        if saved.dtype == "float32":  # its default attention kernels are written for 16 bits
            command += " --attention-backend torch_native"
        servers.append(Server("SGLang", [command], rounds))
    servers.append(_llama_cpp(saved, folder))
    return servers


def adapter_servers(saved: SavedModel, adapter: str, base_model: str) -> list[Server]:
    """Returns the ways to serve an adapter unmerged. They replace the base model's template and image size."""
    dtype = "float16" if saved.recipe and saved.recipe.precision == "float16" else "bfloat16"
    options = f" --dtype {dtype}{_trust(saved)} --enable-lora"
    if saved.has_chat_template:
        options += " --chat-template " + shlex.quote(f"{adapter}/chat_template.jinja")
    named = shlex.quote(f"{ADAPTER_NAME}={adapter}")
    rank = max([saved.lora["r"], *(saved.lora.get("rank_pattern") or {}).values()])
    most_rank = min([each for each in _VLLM_LORA_RANKS if each >= rank], default=rank)

    vllm = _VLLM.format(shlex.quote(base_model)) + f"{options} --lora-modules {named} --max-lora-rank {most_rank}"
    sglang = _SGLANG.format(shlex.quote(base_model)) + f"{options} --lora-paths {named} --served-model-name base"
    if saved.image_options:
        vllm += " --mm-processor-kwargs " + shlex.quote(json.dumps(saved.image_options))
        sglang += " --mm-process-config " + shlex.quote(json.dumps({"image": saved.image_options}))
    servers = [Server("vLLM", [vllm], f"Ask for the model `{ADAPTER_NAME}`.")]
    if not saved.cuts_tiles:  # SGLang has no SmolVLM
        servers.append(Server("SGLang", [sglang], f"Ask for the model `base:{ADAPTER_NAME}`."))
    return servers


def serving_commands(folder: Path) -> list[str]:
    """Returns the shell commands that export an adapter and serve the result, or that serve a whole model."""
    saved = SavedModel.read(folder)
    if not saved.lora:
        return whole_model_servers(saved, str(folder))[0].commands
    return [export_command(saved, str(folder), "merged"), *whole_model_servers(saved, "merged")[0].commands]
