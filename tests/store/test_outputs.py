"""The manifest: what a command may replace, also after a kill."""

import errno
import shutil
from pathlib import Path

import pytest

from raft_fast.cli import run_command
from raft_fast.errors import UserError
from raft_fast.store.outputs import MANIFEST_NAME, Outputs

OURS = Outputs("predict")


def test_only_an_unchanged_file_of_the_same_command_is_replaced(tmp_path):
    path = tmp_path / "new" / "a.jsonl"
    OURS.commit({path: b"1"})
    OURS.commit({path: b"2"})
    with pytest.raises(UserError, match=r"`raft-fast sample` did not write .*a\.jsonl"):
        Outputs("sample").commit({path: b"3"})
    with pytest.raises(UserError, match=r"a\.jsonl is an input"):
        OURS.check_replaceable(path.parent, inputs=[path])
    assert OURS.wrote(shutil.copytree(path.parent, tmp_path / "copy") / "a.jsonl")

    path.write_bytes(b"4")
    for change in (
        lambda: OURS.commit({path: b"5"}),
        lambda: OURS.remove(path.parent),
        lambda: OURS.append(path, b"\n"),
    ):
        with pytest.raises(UserError, match=r"a\.jsonl has changed since"):
            change()
    assert path.read_bytes() == b"4"
    assert sorted(each.name for each in path.parent.iterdir()) == [MANIFEST_NAME, "a.jsonl"]


def test_a_link_is_the_users_even_if_it_points_to_our_content(tmp_path):
    OURS.commit({(path := tmp_path / "a"): b"1"})
    path.symlink_to(path.rename(tmp_path / "b"))
    assert OURS.foreign_files(path) == [path]


@pytest.mark.parametrize("is_renamed", [False, True])
def test_a_kill_leaves_a_file_that_is_still_ours(tmp_path, monkeypatch, is_renamed):
    OURS.commit({(path := tmp_path / "a"): b"old"})
    with (tmp_path / MANIFEST_NAME).open("ab") as manifest:
        manifest.write(b'{"command": "pred')  # an earlier kill
    replace = Path.replace

    def killed(source, target):
        if is_renamed:
            replace(source, target)
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", killed)
    with pytest.raises(KeyboardInterrupt):
        OURS.commit({path: b"new"})
    assert path.read_bytes() == (b"new" if is_renamed else b"old")
    assert OURS.wrote(path)


def test_a_log_is_known_by_its_first_line(tmp_path):
    for line in (b"1\n", b"2\n", b"cut sho"):
        OURS.append(log := tmp_path / "log", line)
    assert OURS.wrote(log)
    log.write_bytes(b"mine\n")
    assert not OURS.wrote(log)


def test_a_new_folder_appears_whole_and_one_that_exists_keeps_its_place_and_its_other_files(tmp_path):
    saved = tmp_path / "saved"

    def save(content):
        with OURS.filling(saved) as staging:
            (staging / "inner").mkdir()
            (staging / "inner/weights").write_text(content)
            assert saved.exists() == (content != "1")

    save("1")
    (saved / "inner/notes").write_text("mine")
    inode = saved.stat().st_ino  # a mount point cannot be renamed
    save("2")
    assert [(saved / "inner" / name).read_text() for name in ("weights", "notes")] == ["2", "mine"]
    assert saved.stat().st_ino == inode and OURS.foreign_files(saved) == [saved / "inner/notes"]
    (saved / "inner/weights").write_text("mine")
    with pytest.raises(UserError, match="weights has changed since"):
        save("3")


def test_a_failed_write_changes_none_of_a_commands_files(tmp_path, monkeypatch):
    paths = [tmp_path / name for name in "abc"]
    OURS.commit(dict.fromkeys(paths, b"old"))
    write_bytes = Path.write_bytes

    def filling_the_disk(path, content):
        if content == b"large":
            raise OSError(errno.ENOSPC, "No space left on device")
        write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", filling_the_disk)
    with pytest.raises(UserError, match=r"cannot write .*c: No space"):
        OURS.commit(dict(zip(paths, [b"new", None, b"large"], strict=True)))
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir() if path.name != MANIFEST_NAME} == dict.fromkeys(
        "abc", b"old"
    )


def test_at_no_moment_does_an_old_file_stand_beside_a_new_one_or_the_last_without_the_others(tmp_path, monkeypatch):
    paths = [tmp_path / name for name in "abc"]
    OURS.commit(dict.fromkeys(paths, b"old"))
    seen = []

    def watching(move):
        def watched(source, target):
            move(source, target)
            seen.append([path.read_text() for path in paths if path.exists()])

        return watched

    for name in ("rename", "replace"):
        monkeypatch.setattr(Path, name, watching(getattr(Path, name)))
    OURS.commit(dict.fromkeys(paths, b"new"))
    assert seen == [["old"] * 2, ["old"], ["new"], ["new"] * 2, ["new"] * 3]


def test_a_disk_that_fills_after_the_training_split_leaves_the_old_splits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.csv").write_text("question,answer\n" + "".join(f"What is {n} + 1?,{n + 1}\n" for n in range(20)))
    command = ["--data", "rows.csv", "--test", "10", "--output", "splits", "--overwrite"]
    assert run_command("prepare", command) == 0
    before = {path: path.read_bytes() for path in Path("splits").iterdir()}
    write_bytes = Path.write_bytes

    def filling_the_disk(path, content):
        if "test.jsonl" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", filling_the_disk)
    assert run_command("prepare", [*command, "--seed", "1"]) == 1
    assert {path: path.read_bytes() for path in Path("splits").iterdir()} == before
