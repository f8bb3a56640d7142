"""Recognises the files that were written before folders had a manifest, by the marks that each command left then.

These formats are frozen, so every name and key is written out here.
"""

import json
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml

from raft_fast.store.files import checksum

_RUN_FILES = {
    "predictions": "step-*.jsonl",
    "profile": "rank-*.json.gz",
    "tensorboard": "events.out.tfevents.*",
}
_RUN_LOGS = "metrics.jsonl", "validation_metrics.jsonl"
# Release 0.1.0 kept no listing beside saved weights. These are the names that it and its libraries gave.
_SAVED_FILES = (
    *("recipe.yaml", "README.md", "*config.json", "adapter_model.safetensors", "model*.safetensors*"),
    *("chat_template.*", "tokenizer.*", "vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("*metrics.jsonl", "checkpoint.json", "reference.json", "weights.safetensors", "optimizer.safetensors"),
)
_PREDICTION_FIELDS = ["id", "source", "prediction", "output", "output_tokens", "cut_off"]
_SPLITS = "train.jsonl", "validation.jsonl", "test.jsonl"
_PLOT_MARK = b"raft-fast report"
_REPORT_HEADING = "# Results\n\nA cell with several seeds is their mean ± standard deviation. ".encode()
_TABLE_HEADING = "metric,method,data,seeds,mean,standard_deviation\r\n".encode("utf-8-sig")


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
        return ["config.yaml", "unfinished.json", *_RUN_LOGS]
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
    if _record(folder / "metrics.json", "settings", "training"):
        names += ["metrics.json", "predictions.jsonl"]
    if _PLOT_MARK in _read(folder / "confusion.png"):
        names.append("confusion.png")
    return names


def _holds_predictions(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return path.stat().st_size > 0 and all(list(json.loads(line)) == _PREDICTION_FIELDS for line in file)
    except (OSError, ValueError, TypeError):
        return False


def _predict(folder: Path) -> list[str]:
    candidates = [path for path in folder.iterdir() if path.suffix.lower() == ".jsonl" and path.is_file()]
    return [path.name for path in candidates if _holds_predictions(path)]


def _holds_sampled_rows(path: Path, summary: dict[str, Any]) -> bool:
    if "output_checksums" in summary:
        return checksum(path) in summary["output_checksums"]
    lines = _read(path).splitlines()  # release 0.1.0 recorded only their number
    return len(lines) == summary["rows"]["total"] and all(line.startswith(b'{"id": ') for line in lines)


def _sample(folder: Path) -> list[str]:
    names = []
    for journal in folder.glob("*.completions"):
        if not journal.is_file():
            continue
        with journal.open("rb") as file:
            if file.readline().startswith(b'{"format_version"'):
                names.append(journal.name)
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


_BY_COMMAND: dict[str, Callable[[Path], list[str]]] = {
    "train": _train,
    "eval": _eval,
    "predict": _predict,
    "sample": _sample,
    "prepare": _prepare,
    "report": _report,
    "compare": _compare,
}


def written_before_manifests(folder: Path, command: str) -> dict[str, bool]:
    """Returns {name: whether it is a log that grows} of the files that `command` left in `folder`. Writes nothing."""
    if command not in _BY_COMMAND or not folder.is_dir():
        return {}
    written = {}
    for name in _BY_COMMAND[command](folder.resolve()):
        if (folder / name).is_file():
            written[name] = name in _RUN_LOGS or name.endswith(".completions")
    return written
