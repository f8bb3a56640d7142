"""The manifest: what a command may replace, also after a kill."""

import shutil
from pathlib import Path

import pytest

from raft_fast.errors import UserError
from raft_fast.store.outputs import MANIFEST_NAME, Outputs

OURS = Outputs("predict")


def test_only_an_unchanged_file_of_the_same_command_is_replaced(tmp_path):
    path = tmp_path / "new" / "a.jsonl"
    OURS.write(path, b"1")
    OURS.write(path, b"2")
    with pytest.raises(UserError, match=r"`raft-fast sample` did not write .*a\.jsonl"):
        Outputs("sample").write(path, b"3")
    with pytest.raises(UserError, match=r"a\.jsonl is an input"):
        OURS.check_replaceable(path.parent, inputs=[path])
    assert OURS.wrote(shutil.copytree(path.parent, tmp_path / "copy") / "a.jsonl")

    path.write_bytes(b"4")
    for change in (lambda: OURS.write(path, b"5"), lambda: OURS.remove(path.parent), lambda: OURS.append(path, b"\n")):
        with pytest.raises(UserError, match=r"a\.jsonl has changed since"):
            change()
    assert path.read_bytes() == b"4"
    assert sorted(each.name for each in path.parent.iterdir()) == [MANIFEST_NAME, "a.jsonl"]


def test_a_link_is_the_users_even_if_it_points_to_our_content(tmp_path):
    OURS.write(path := tmp_path / "a", b"1")
    path.symlink_to(path.rename(tmp_path / "b"))
    assert OURS.foreign_files(path) == [path]


@pytest.mark.parametrize("is_renamed", [False, True])
def test_a_kill_leaves_a_file_that_is_still_ours(tmp_path, monkeypatch, is_renamed):
    OURS.write(path := tmp_path / "a", b"old")
    with (tmp_path / MANIFEST_NAME).open("ab") as manifest:
        manifest.write(b'{"command": "pred')  # an earlier kill
    replace = Path.replace

    def killed(source, target):
        if is_renamed:
            replace(source, target)
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", killed)
    with pytest.raises(KeyboardInterrupt):
        OURS.write(path, b"new")
    assert path.read_bytes() == (b"new" if is_renamed else b"old")
    assert OURS.wrote(path)


def test_a_log_is_known_by_its_first_line(tmp_path):
    for line in (b"1\n", b"2\n", b"cut sho"):
        OURS.append(log := tmp_path / "log", line)
    assert OURS.wrote(log)
    log.write_bytes(b"mine\n")
    assert not OURS.wrote(log)


def test_a_folder_is_replaced_only_while_it_holds_nothing_else(tmp_path):
    def save(content):
        with OURS.replacing_folder(tmp_path / "saved") as partial:
            (partial / "inner").mkdir()
            (partial / "inner/weights").write_text(content)

    save("1")
    save("2")
    (tmp_path / "saved/inner/notes").touch()
    with pytest.raises(UserError, match=r"did not write .*notes"):
        save("3")
    assert (tmp_path / "saved/inner/weights").read_text() == "2"
