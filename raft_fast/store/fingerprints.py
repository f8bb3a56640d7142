"""A fingerprint holds all that a stored result depends on. The result is still good if its fingerprint is the same.

Rows, images, weights, the chat template and the matcher count by their content, so their files may move.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from raft_fast.batch.images import ImageFile
from raft_fast.config import ModelConfig, TrainConfig
from raft_fast.errors import loading
from raft_fast.store.files import cached_checksum, checksum
from raft_fast.store.recipes import portable_settings

if TYPE_CHECKING:
    from raft_fast.batch.example import Example

Fingerprint = dict[str, Any]
Scripts = Literal["own code", "every script"]  # which Python files in a model's folder count

# Beside the weights, the files that decide what a model or an adapter computes.
_CONFIG_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", "task.json"),
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "processor_config.json", "preprocessor_config.json"),
)
_VOCABULARY_FILES = "tokenizer.model", "vocab.json", "merges.txt"  # read only where there is no tokenizer.json
_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"  # each may be sharded, with an index
_NOT_CONTENT = "source", "task_question", "classes", "labels"  # of an Example


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _row_content(value: Any) -> Any:
    """Leaves out empty fields, so that a release can add one and still resume what an earlier one began."""
    if isinstance(value, ImageFile):
        return value.digest
    return {name: content for name, content in vars(value).items() if content and name not in _NOT_CONTENT}


def of_rows(examples: Sequence[Example]) -> str:
    """Returns a text that is the same for the same rows and images."""
    sha256 = hashlib.sha256()
    for example in examples:
        sha256.update(json.dumps(example, default=_row_content).encode())
    return f"{len(examples)} rows with checksum {sha256.hexdigest()[:16]}"


class _ModelFiles:
    """The files of a model in a folder or on the Hub. No weights are downloaded."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._folder = Path(name)
        self._commit = None
        if not self._folder.is_dir():
            from huggingface_hub import hf_hub_download

            self._folder = Path(hf_hub_download(name, "config.json")).parent
            self._commit = self._folder.name

    def _small_file(self, name: str) -> Path | None:
        if self._commit:
            from transformers.utils import cached_file

            optional = {
                "_raise_exceptions_for_missing_entries": False,
                "_raise_exceptions_for_connection_errors": False,
            }
            cached_file(self._name, name, revision=self._commit, **optional)
        path = self._folder / name
        return path if path.is_file() else None

    def _weights_checksum(self, name: str) -> str | None:
        path = self._folder / name
        if path.is_file():
            blob = path.readlink() if path.is_symlink() else path
            if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
                return blob.name  # the Hub's cache names a large file by its SHA-256
            return cached_checksum(path)
        if not self._commit:
            return None
        from huggingface_hub import get_hf_file_metadata, hf_hub_url, is_offline_mode
        from huggingface_hub.errors import EntryNotFoundError

        if is_offline_mode():
            return None
        try:
            return get_hf_file_metadata(hf_hub_url(self._name, name, revision=self._commit)).etag
        except EntryNotFoundError:
            return None

    def weights(self) -> dict[str, str | None]:
        """Returns {name: SHA-256} of the files that transformers would load."""
        for name in _WEIGHT_FILES:
            index = None if (self._folder / name).is_file() else self._small_file(f"{name}.index.json")
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index else [name]
            with ThreadPoolExecutor() as pool:
                checksums = dict(zip(names, pool.map(self._weights_checksum, names), strict=True))
            if any(checksums.values()):
                return checksums
        return {}

    def _own_code(self) -> list[Path]:
        """Returns the Python files that an `auto_map` in the configuration names, and those that they import."""
        configuration = b"".join(path.read_bytes() for path in self._folder.glob("*config.json"))
        code = []
        for script in self._folder.glob("*.py"):
            if f'"{script.stem}.'.encode() in configuration and b'"auto_map"' in configuration:
                from transformers.dynamic_module_utils import get_relative_import_files

                code += [script, *map(Path, get_relative_import_files(script))]
        return code

    def configuration(self, scripts: Scripts) -> dict[str, str]:
        """Returns {name: SHA-256} of the configuration, the tokenizer, the template, and a local model's code."""
        names = list(_CONFIG_FILES)
        if not self._small_file("tokenizer.json"):
            names += _VOCABULARY_FILES
        paths = [path for path in map(self._small_file, names) if path]
        if not self._commit:
            paths += self._own_code() if scripts == "own code" else self._folder.glob("*.py")
        return {path.name: checksum(path) for path in paths}


def of_model(name: str, scripts: Scripts = "own code") -> str:
    """Returns a checksum of a model's weights, configuration, tokenizer and template, by its folder or Hub name."""
    with loading(f"the model {name}"):
        model = _ModelFiles(name)
        return digest(model.configuration(scripts) | model.weights())


def of_adapter(folder: Path, scripts: Scripts = "own code") -> str:
    """Returns a checksum of an adapter's weights, configuration, tokenizer, template and task."""
    weights = cached_checksum(folder / "adapter_model.safetensors")
    return digest([weights, _ModelFiles(str(folder)).configuration(scripts)])


def of_adapter_weights(folder: Path) -> str:
    return cached_checksum(folder / "adapter_model.safetensors")[:16]


def _of_matcher(matcher: str) -> str:
    """Covers the function's file, and not the modules that it imports."""
    file, _, function = matcher.rpartition(":")
    if not Path(file).is_file():
        return matcher
    return digest([checksum(Path(file)), function])


def fingerprint(config: ModelConfig, names: Iterable[str]) -> Fingerprint:
    """Returns those settings as JSON values, with a `NAME_checksum` for each one that names a file."""
    settings = portable_settings(config)
    found = {name: settings[name] for name in names}
    if "model" in found:
        found["model_checksum"] = of_model(config.model)
    if config.adapter and "adapter" in found:
        found["adapter"] = f"weights with checksum {of_adapter_weights(config.adapter)}"
        found["adapter_checksum"] = of_adapter(config.adapter)
    if found.get("chat_template"):
        found["chat_template_checksum"] = checksum(Path(found["chat_template"]))[:16]
    if found.get("matcher"):
        found["matcher_checksum"] = _of_matcher(found["matcher"])
    return found


def without_paths(found: Mapping[str, Any]) -> Fingerprint:
    """Returns the fingerprint without the names of the files whose checksums it has."""
    return {name: value for name, value in found.items() if f"{name}_checksum" not in found}


def auto_precision() -> str:
    """Returns the precision that "auto" stands for on this machine. Imports torch."""
    from raft_fast.engine.ranks import own_device
    from raft_fast.model.load import resolve_precision

    return str(resolve_precision("auto", own_device())).removeprefix("torch.")


def changes(stored: Mapping[str, Any], now: Fingerprint) -> list[str]:
    """Returns a line for each entry of `now` that differs from the stored fingerprint. With none, the result is good.

    Earlier releases stored no checksum of the model, the template or the matcher. Those are then compared by name.
    """
    defaults = TrainConfig().model_dump(mode="json")  # for settings that are newer than the stored result
    lines = []
    for name, value in now.items():
        if name.endswith("_checksum"):
            continue
        flag = "--" + name.replace("_", "-")
        then = stored.get(name, defaults.get(name))
        key = f"{name}_checksum"
        if key in stored and key in now:
            if stored[key] != now[key]:
                lines.append(f"{flag} {value} has other content: its checksum was {stored[key]}, and is now {now[key]}")
        elif then != value:
            lines.append(f"{flag} was {then!r}, and is now {value!r}")
    return lines
