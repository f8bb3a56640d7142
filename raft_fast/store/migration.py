"""Reads what earlier releases stored. Everything is recognised by its content, never by a file's time.

These formats are frozen, so every name and key is written out here.
"""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml

from raft_fast.batch.example import Example
from raft_fast.store import fingerprints
from raft_fast.store.files import checksum
from raft_fast.store.fingerprints import Fingerprint, digest
from raft_fast.store.journal import Journal, Record

_RUN_FILES = {
    "predictions": "step-*.jsonl",
    "profile": "rank-*.json.gz",
    "tensorboard": "events.out.tfevents.*",
}
RUN_LOGS = "metrics.jsonl", "validation_metrics.jsonl"
# Release 0.1.0 kept no listing beside saved weights. These are the names that it and its libraries gave.
_SAVED_FILES = (
    *("recipe.yaml", "README.md", "*config.json", "adapter_model.safetensors", "model*.safetensors*"),
    *("chat_template.*", "tokenizer.*", "vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("*metrics.jsonl", "checkpoint.json", "reference.json", "weights.safetensors", "optimizer.safetensors"),
)
_SPLITS = "train.jsonl", "validation.jsonl", "test.jsonl"
_PLOT_MARK = b"raft-fast report"
_REPORT_HEADING = "# Results\n\nA cell with several seeds is their mean ± standard deviation. ".encode()
_TABLE_HEADING = "metric,method,data,seeds,mean,standard_deviation\r\n".encode("utf-8-sig")
# The settings and checksums in the keys of release e53ae9d's unfinished evaluations.
_IN_EVERY_KEY = "model", "trust_remote_code", "instruction", "instruction_position", "max_image_tokens"
_IN_SERVED_KEYS = *_IN_EVERY_KEY, "max_new_tokens", "reasoning", "base_url", "extra_body", "adapter_checksum"
_IN_LOCAL_KEYS = *_IN_SERVED_KEYS, "adapter", "chat_template", "chat_template_checksum", "quantize", "generate"


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _record(path: Path, *keys: str) -> dict[str, Any]:
    """Returns the JSON or YAML object in that file if it has a format version and those keys, or else {}."""
    parse = yaml.safe_load if path.suffix == ".yaml" else json.loads
    try:
        record = parse(_read(path))
    except (ValueError, yaml.YAMLError):
        return {}
    if isinstance(record, dict) and {"format_version", *keys} <= record.keys():
        return record
    return {}


def _is_run(folder: Path) -> bool:
    return bool(_record(folder / "config.yaml", "simpo_gamma", "keep_checkpoints"))


def _saved_weights(saved: Path, folder: Path) -> list[str]:
    """Returns the names in `folder`, which is at or below the adapter, model or checkpoint `saved`."""
    try:
        listed = [saved / name for name in json.loads(_read(saved / ".files"))]
        return [path.name for path in listed if path.parent == folder]
    except (ValueError, TypeError):
        pass
    if folder not in (saved, saved / "best"):
        return []
    if not any((saved / name).is_file() for name in ("recipe.yaml", "checkpoint.json", "reference.json")):
        return []
    names = [path.name for path in folder.iterdir()]
    return [name for name in names if any(fnmatch(name, pattern) for pattern in _SAVED_FILES)]


def _train(folder: Path) -> list[str]:
    if _is_run(folder):
        return ["config.yaml", "unfinished.json", *RUN_LOGS]
    if folder.name in _RUN_FILES and _is_run(folder.parent):
        return [path.name for path in folder.glob(_RUN_FILES[folder.name])]
    for saved in (folder, folder.parent, folder.parent.parent):
        is_result = saved.name in ("adapter", "model", "best") and _is_run(saved.parent)
        is_checkpoint = saved.match("checkpoints/*step-*") and _is_run(saved.parent.parent)
        if is_result or is_checkpoint:
            return _saved_weights(saved, folder)
    return []


def _eval(folder: Path) -> list[str]:
    names = []
    metrics = _record(folder / "metrics.json", "settings", "training")
    if metrics:
        names.append("metrics.json")
    if metrics and "fingerprint" not in metrics:  # or else it is a copy without its manifest, and may be edited
        names.append("predictions.jsonl")
    if _PLOT_MARK in _read(folder / "confusion.png"):
        names.append("confusion.png")
    return names


def _holds_sampled_rows(path: Path, summary: dict[str, Any]) -> bool:
    if "output_checksums" in summary:
        return checksum(path) in summary["output_checksums"]
    lines = _read(path).splitlines()  # release 0.1.0 recorded only their number
    return len(lines) == summary["rows"]["total"] and all(line.startswith(b'{"id": ') for line in lines)


def _sample(folder: Path) -> list[str]:
    names = []
    for path in folder.glob("*.summary.json"):
        summary = _record(path, "teacher", "rows", "completions")
        if not summary:
            continue
        names.append(path.name)
        rows = folder / path.name.removesuffix(".summary.json")
        has_journal = (folder / f"{rows.name}.completions").exists()
        if has_journal and rows.is_file() and _holds_sampled_rows(rows, summary):
            names.append(rows.name)
    return names


def _splits(folder: Path, checksums: list[str]) -> list[str]:
    return [
        name for name in _SPLITS if checksums and (folder / name).is_file() and checksum(folder / name) in checksums
    ]


def _prepare(folder: Path) -> list[str]:
    return _splits(folder, _read(folder / ".prepared").decode(errors="replace").split())


def _tables_and_plots(folder: Path, page: bytes) -> list[str]:
    """`page` is report.md if that is ours, and else empty. A plot of release 0.1.0 has no mark, but is shown there."""
    names = ["report.md"] if page else []
    if _read(folder / "results.csv").startswith(_TABLE_HEADING):
        names.append("results.csv")
    for plot in folder.glob("*.png"):
        if plot.name == "confusion.png":  # an evaluation's, with the same mark
            continue
        if f"]({plot.name})".encode() in page or _PLOT_MARK in _read(plot):
            names.append(plot.name)
    return names


def _report(folder: Path) -> list[str]:
    page = _read(folder / "report.md")
    return _tables_and_plots(folder, page if page.startswith(_REPORT_HEADING) else b"")


def _compare(folder: Path) -> list[str]:
    keys = "settings", "finished", "files"
    if folder.name == "rows":
        record = _record(folder.parent / "comparison.json", *keys)
        if record:
            return _splits(folder, record["files"])
    if not _record(folder / "comparison.json", *keys):
        return []
    page = _read(folder / "report.md")
    has_verdict = page.find(_REPORT_HEADING) > 0
    return ["comparison.json", *_tables_and_plots(folder, page if has_verdict else b"")]


# `predict` left no mark that tells its file from an edited copy, so its old files count as the user's.
_BY_COMMAND: dict[str, Callable[[Path], list[str]]] = {
    "train": _train,
    "eval": _eval,
    "sample": _sample,
    "prepare": _prepare,
    "report": _report,
    "compare": _compare,
}


def written_before_manifests(folder: Path, command: str) -> list[str]:
    """Returns the names of the files that `command` left in `folder` before there were manifests. Writes nothing."""
    if command not in _BY_COMMAND or not folder.is_dir():
        return []
    return [name for name in _BY_COMMAND[command](folder.resolve()) if (folder / name).is_file()]


def stored_precision(precision: str) -> str:
    """Returns what a stored precision means. Only earlier releases stored "auto", which on a CPU was float32."""
    if precision != "auto":
        return precision
    from raft_fast.engine.ranks import own_device

    if own_device().type == "cpu":
        return "float32"
    return fingerprints.auto_precision()


def upgraded(stored: Mapping[str, Any], model: str, adapter: Path | None = None) -> Fingerprint:
    """Returns a stored fingerprint as this release would have taken it. `model` and `adapter` are today's."""
    found = dict(stored)
    if "precision" in stored:
        found["precision"] = stored_precision(stored["precision"])
    # Release e53ae9d counted every script in a folder as part of the model.
    if any(Path(model).glob("*.py")) and stored.get("model_checksum") == fingerprints.of_model(model, "every script"):
        found["model_checksum"] = fingerprints.of_model(model)
    if adapter and stored.get("adapter_checksum") == fingerprints.of_adapter(adapter, "every script"):
        found["adapter_checksum"] = fingerprints.of_adapter(adapter)
    return found


def replies_of_e53ae9d(
    journal: Journal, now: Fingerprint, adapter: Path | None, rows: Sequence[Example], likelihoods: bool
) -> dict[Example, Record]:
    """Returns the `reply` and `precision` of each row that an unfinished `eval` or `predict` of that release answered.

    `now` is today's fingerprint of the command. That release's keys also held the model's path and all other rows.
    """
    if all("format_version" in records[0] for records in journal.records.values()):
        return {}
    is_served = "base_url" in now
    source = {name: now[name] for name in (_IN_SERVED_KEYS if is_served else _IN_LOCAL_KEYS) if name in now}
    if not is_served:
        source["model_checksum"] = fingerprints.of_model(now["model"], "every script")
    if adapter and not is_served:
        source["adapter_checksum"] = fingerprints.of_adapter(adapter, "every script")
    commands = [source | {"data": fingerprints.of_rows(rows), "likelihoods": likelihoods}]
    if not likelihoods:
        commands.append(source | {"matcher": None})  # `predict`

    found = {}
    for command, precision in itertools.product(commands, {"auto", now["precision"]}):
        prefix = digest([1, command if is_served else command | {"precision": precision}])
        for row in rows:
            for record in journal.records.get(digest([prefix, fingerprints.of_rows([row])]), ()):
                found[row] = record | {"precision": precision if is_served else stored_precision(precision)}
    return found
