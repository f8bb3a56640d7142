"""The one writer of results. It commits a command's files together, and never replaces a file of the user's.

Every folder that a command writes to has a manifest, with a JSON line for each file that was written there: the
command, the file's name and its checksum. A line is added before its file appears and is never taken back, so a kill
cannot leave a file of ours unrecorded, and several commands may write to one folder at once.
"""

import functools
import glob
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Literal

from raft_fast.errors import UserError
from raft_fast.store import files
from raft_fast.store.migration import RUN_LOGS, written_before_manifests

MANIFEST_NAME = ".raft-fast-manifest"  # hidden and without a suffix, so that no loader or server picks it up
_LONGEST_FIRST_LINE = 2**20  # bytes that are compared

# What identifies a file: all its bytes; a growing log's first line; or only its name, which may be a glob pattern.
Covers = Literal["file", "first line", "name"]


@dataclass(frozen=True)
class _Entry:
    command: str
    name: str
    covers: Covers
    sha256: str

    def names(self, path: Path) -> bool:
        if self.covers == "name":
            return fnmatch(path.name, self.name)
        return path.name == self.name


def _checksum(path: Path, covers: Covers) -> str:
    if covers == "name":
        return ""
    if covers == "file":
        return files.cached_checksum(path)
    with path.open("rb") as file:
        return hashlib.sha256(file.readline(_LONGEST_FIRST_LINE)).hexdigest()


def _read_manifest(folder: Path) -> list[_Entry]:
    if not (folder / MANIFEST_NAME).is_file():
        return []
    entries = []
    for line in (folder / MANIFEST_NAME).read_bytes().splitlines():
        with suppress(ValueError, TypeError):  # a line that a kill or a full disk cut short
            entries.append(_Entry(**json.loads(line)))
    return entries


def _add_to_manifest(folder: Path, entries: Iterable[_Entry]) -> None:
    lines = "".join(json.dumps(asdict(entry)) + "\n" for entry in entries)
    with (folder / MANIFEST_NAME).open("a+b") as manifest:
        if manifest.tell():
            manifest.seek(-1, os.SEEK_END)
            if manifest.read(1) != b"\n":
                lines = "\n" + lines
        manifest.write(lines.encode())
    files.sync(folder / MANIFEST_NAME)


def files_under(path: Path) -> list[Path]:
    """Returns the files at or below `path`, without manifests and what a killed writer left. A link is a file."""
    if not os.path.lexists(path):
        return []
    if path.is_symlink() or not path.is_dir():
        return [path]
    found = []
    for child in sorted(path.iterdir()):
        if child.name != MANIFEST_NAME and not files.is_leftover(child):
            found += files_under(child)
    return found


def refuse_inputs(outputs: Sequence[Path], inputs: Iterable[Path]) -> None:
    """Raises a UserError if one of a command's inputs is, or lies within, one of the paths that it would replace."""
    for source in filter(os.path.exists, inputs):
        for path in filter(os.path.exists, outputs):
            if path.samefile(source) or source.resolve().is_relative_to(path.resolve()):
                raise UserError(f"{source} is an input of this command; choose another --output")


@dataclass(frozen=True)
class Outputs:
    """The files of one command, such as `Outputs("eval")`. A file is foreign unless it is as that command wrote it.

    Every method that writes or removes raises a UserError before it would touch a foreign file.
    """

    command: str

    def knows(self, path: Path) -> bool:
        """Returns whether this command wrote a file of that name, which may have changed since."""
        return path.is_file() and any(entry.names(path) for entry in self._entries(path.parent))

    def wrote(self, path: Path) -> bool:
        """Returns whether this command wrote that file, and it is unchanged."""
        return _is_recorded(path, self._entries(path.parent))

    def foreign_files(self, *paths: Path) -> list[Path]:
        """Returns the foreign files at or below these paths."""
        entries_in = functools.cache(self._entries)
        foreign = []
        for path in paths:
            foreign += [file for file in files_under(path) if not _is_recorded(file, entries_in(file.parent))]
        return foreign

    def check_replaceable(self, *paths: Path, inputs: Iterable[Path] = ()) -> None:
        """Raises a UserError if any of these files or folders holds one of `inputs`, or a foreign file."""
        refuse_inputs(paths, inputs)
        self.refuse(self.foreign_files(*paths))

    def refuse(self, foreign: list[Path]) -> None:
        """Raises a UserError that names the first of these foreign files, if there are any."""
        if not foreign:
            return
        if self.knows(foreign[0]):
            problem = f"{foreign[0]} has changed since `raft-fast {self.command}` wrote it"
        else:
            problem = f"`raft-fast {self.command}` did not write {foreign[0]}"
        more = f" (and {len(foreign) - 1} more)" if len(foreign) > 1 else ""
        raise UserError(f"{problem}; move that away{more}, or choose another --output")

    def commit(self, contents: Mapping[Path, bytes | None], covers: Covers = "file") -> None:
        """Writes these files together, and removes those whose content is None. If a write fails, none changes."""
        with ExitStack() as stack:
            staged: dict[Path, Path | None] = dict.fromkeys(contents)
            for path, content in contents.items():
                if content is not None:
                    with files.writing(path):
                        hidden = stack.enter_context(files.temporary(path))
                        hidden.write_bytes(content)
                    staged[path] = hidden
            self._put_in_place(staged, covers)

    @contextmanager
    def filling(self, folder: Path) -> Iterator[Path]:
        """Yields an empty folder for a library to save into, and then commits its files as those of `folder`.

        A new `folder` appears whole or not at all. One that exists, such as a mount point, keeps its other files.
        """
        is_new = not folder.exists()
        with files.writing(folder), files.temporary(folder if is_new else folder / "new") as staging:
            staging.mkdir()
            yield staging
            if is_new:
                self.record_folder(staging)
                files.sync(*staging.rglob("*"), staging)
                staging.rename(folder)
                files.sync(folder.parent)
            else:
                self._put_in_place({folder / path.relative_to(staging): path for path in files_under(staging)})

    def append(self, path: Path, lines: bytes) -> None:
        """Adds whole lines to a log, and creates it if need be."""
        if not os.path.lexists(path):
            self.commit({path: lines}, covers="first line")
            return
        self.check_replaceable(path)
        with files.writing(path), path.open("ab") as file:
            file.write(lines)

    def reserve(self, folder: Path, pattern: str) -> None:
        """Records files that a library is about to write in `folder`. They are known by that glob pattern alone."""
        with files.writing(folder):
            self._record(folder, _Entry(self.command, pattern, "name", ""))

    def remove(self, *paths: Path) -> None:
        """Removes these files, or folders, where they exist."""
        self.commit(dict.fromkeys(paths))

    def record_folder(self, folder: Path) -> None:
        """Records all that is now in a folder that this command has just made and filled."""
        by_folder = defaultdict(list)
        for path in files_under(folder):
            by_folder[path.parent].append(self._entry(path.name, path, "file"))
        for parent, entries in by_folder.items():
            _add_to_manifest(parent, entries)

    def _put_in_place(self, staged: Mapping[Path, Path | None], covers: Covers = "file") -> None:
        """Takes {path: the temporary file that replaces it, or None to remove it}.

        The old files are removed last to first, and the new ones appear first to last. So not even a kill leaves an
        old file beside a new one, or the last file without the others.
        """
        changed = {path: new for path, new in staged.items() if not _is_same(path, new)}
        self.check_replaceable(*changed)
        for path, new in staged.items():
            with files.writing(path):
                if new:
                    files.sync(new)
                    self._record(path.parent, self._entry(path.name, new, covers))
                elif path in changed:
                    self._record(path.parent)  # an old folder's other files may be recognised by this one

        first = next(iter(changed), None)
        for path, new in reversed(changed.items()):
            is_replaced_in_one_step = path == first and new is not None
            if path.exists() and not is_replaced_in_one_step:
                with files.writing(path):
                    files.remove_whole(path)
        for path, new in changed.items():
            if new:
                with files.writing(path):
                    new.replace(path)
                    files.sync(path.parent)

    def _entry(self, name: str, content: Path, covers: Covers) -> _Entry:
        return _Entry(self.command, name, covers, _checksum(content, covers))

    def _recorded(self, folder: Path) -> list[_Entry]:
        return [entry for entry in _read_manifest(folder) if entry.command == self.command]

    def _entries(self, folder: Path) -> list[_Entry]:
        """Returns the manifest's entries. A folder from before manifests has one for each file that is recognised."""
        entries = self._recorded(folder)
        if entries:
            return entries
        names = written_before_manifests(folder, self.command)
        return [_Entry(self.command, glob.escape(name), "name", "") for name in names]

    def _record(self, folder: Path, *entries: _Entry) -> None:
        """Adds the entries. The first write to a folder from before manifests also records what was there."""
        folder.mkdir(parents=True, exist_ok=True)
        known = self._recorded(folder)
        new = []
        if not known:
            for name in written_before_manifests(folder, self.command):
                new.append(self._entry(name, folder / name, "first line" if name in RUN_LOGS else "file"))
        new += [entry for entry in entries if entry not in known]
        if new:
            _add_to_manifest(folder, new)


def _is_recorded(path: Path, entries: list[_Entry]) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    entries = [entry for entry in entries if entry.names(path)]
    checksums = {covers: _checksum(path, covers) for covers in {entry.covers for entry in entries}}
    return any(entry.sha256 == checksums[entry.covers] for entry in entries)


def _is_same(path: Path, new: Path | None) -> bool:
    if new is None:
        return not os.path.lexists(path)
    return path.is_file() and files.cached_checksum(path) == files.cached_checksum(new)
