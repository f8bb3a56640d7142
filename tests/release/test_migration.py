"""Folders from before the manifest: each command knows its own files there, and no others."""

import pytest

from raft_fast.errors import UserError
from raft_fast.store.outputs import MANIFEST_NAME, Outputs
from tests.release.stored import contents, copy_of

COMMANDS = "train", "eval", "predict", "sample", "prepare", "report", "compare", "export"
# release: {pattern: the command that wrote those files}. A later line overrides an earlier one.
WRITERS = {
    "v0.1.0": {"*finished/**/*": "train", "evaluation/*": "eval", "traces.jsonl": "sample", "*.summary.json": "sample"},
    "a6300dc": {
        "nf4/**/*": "train",
        "float16/**/*": "train",
        "comparison/**/*": "compare",
        "comparison/runs/**/*": "train",
        "comparison/runs/**/test/*": "eval",
        "evaluation/*": "eval",
        "traces.jsonl": "sample",
        "*.summary.json": "sample",
        "splits/*.jsonl": "prepare",
        "report/*": "report",
    },
}


def writers(root):
    found = {}
    for command in COMMANDS:
        for path in contents(root).keys() - set(Outputs(command).foreign_files(root)):
            if path.name != MANIFEST_NAME:
                assert found.setdefault(path, command) == command
    return found


@pytest.mark.parametrize("release", WRITERS)
def test_every_stored_file_has_its_one_writer_before_and_after_the_manifest_is_written(release, tmp_path):
    root = copy_of(release, tmp_path)
    expected = {}
    for pattern, command in WRITERS[release].items():
        expected |= {path: command for path in root.glob(pattern) if path.is_file() and path.name != ".lock"}
    folders = {path.parent: command for path, command in expected.items()}
    for folder in folders:
        for name in ("notes.jsonl", "photo.png"):
            (folder / name).write_text('{"id": "mine"}\n')

    before = contents(root)
    assert writers(root) == expected
    assert contents(root) == before

    for path, command in list(expected.items()):
        Outputs(command).commit({(new := path.with_name(f"new-{command}")): b""})
        expected[new] = command
    assert writers(root) == expected
    for path in expected:
        path.write_text("mine now")
    assert writers(root) == {}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("sample", "traces.jsonl"),
        ("prepare", "splits/train.jsonl"),
        ("compare", "comparison/rows/test.jsonl"),
        ("eval", "evaluation/confusion.png"),
        ("report", "report/report.md"),
        ("report", "report/results.csv"),
        ("train", "nf4/config.yaml"),
    ],
)
def test_a_users_file_in_the_place_of_a_stored_one_is_refused_and_nothing_is_written(command, name, tmp_path):
    root = copy_of("a6300dc", tmp_path)
    (root / name).write_text('{"id": "mine"}\n')
    before = contents(root)
    with pytest.raises(UserError, match="did not write"):
        Outputs(command).commit({root / name: b"new"})
    assert contents(root) == before


def test_a_plot_without_a_mark_is_ours_if_our_report_showed_it(tmp_path):
    """Release 0.1.0 did not mark its plots."""
    report = copy_of("a6300dc", tmp_path) / "report"
    (report / "output_length.png").write_bytes(b"\x89PNG")
    Outputs("report").commit({report / "report.md": b"a later report"})
    assert Outputs("report").wrote(report / "output_length.png")
