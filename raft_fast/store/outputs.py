"""Answers "did we write this?", so that no command replaces or removes a file of the user's.

Every folder that a command writes to has a manifest, with a JSON line for each file that was written there: the
command, the file's name and its checksum. A line is added before its file appears and is never taken back, so a kill
cannot leave a file of ours unrecorded, and several commands may write to one folder at once.
"""

import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Literal

from raft_fast.errors import UserError
from raft_fast.store import files
from raft_fast.store.migration import written_before_manifests

MANIFEST_NAME = ".raft-fast-manifest"  # hidden and without a suffix, so that no loader or server picks it up
_LONGEST_FIRST_LINE = 2**20  # bytes that are compared

# The whole file; the first line of a file that grows; or only the name, which may then be a glob pattern.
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


def _files_under(path: Path) -> list[Path]:
    """Returns the files at or below `path`, without manifests and what a killed writer left. A link is a file."""
    if path.name == MANIFEST_NAME or files.is_leftover(path) or not os.path.lexists(path):
        return []
    if path.is_symlink() or not path.is_dir():
        return [path]
    found = []
    for child in sorted(path.iterdir()):
        found += _files_under(child)
    return found


@dataclass(frozen=True)
class Outputs:
    """The files of one command, such as `Outputs("eval")`. Another command's files count as the user's.

    `wrote`, `foreign_files` and `check_replaceable` write nothing. The other methods refuse to touch a foreign file.
    """

    command: str

    def wrote(self, path: Path) -> bool:
        """Returns whether this command wrote that file, and it is unchanged."""
        return _files_under(path) == [path] and not self.foreign_files(path)

    def foreign_files(self, path: Path, by_name: bool = False) -> list[Path]:
        """Returns the files at or below `path` that this command did not write, or that have changed since.

        With `by_name`, a changed file does not count.
        """
        by_folder: dict[Path, list[Path]] = {}
        for file in _files_under(path):
            by_folder.setdefault(file.parent, []).append(file)
        foreign = []
        for folder, found in by_folder.items():
            foreign += self._foreign_in(folder, found, by_name)
        return foreign

    def check_replaceable(self, *paths: Path, inputs: Iterable[Path] = ()) -> None:
        """Raises a UserError if any of these files or folders holds one of `inputs`, or a foreign file."""
        for source in filter(os.path.exists, inputs):
            for path in filter(os.path.exists, paths):
                if path.samefile(source) or source.resolve().is_relative_to(path.resolve()):
                    raise UserError(f"{source} is an input of this command; choose another --output")
        foreign = []
        for path in paths:
            foreign += self.foreign_files(path)
        self.refuse(foreign)

    def refuse(self, foreign: list[Path]) -> None:
        """Raises a UserError that names the first of these foreign files, if there are any."""
        if not foreign:
            return
        if self.foreign_files(foreign[0], by_name=True):
            problem = f"`raft-fast {self.command}` did not write {foreign[0]}"
        else:
            problem = f"{foreign[0]} has changed since `raft-fast {self.command}` wrote it"
        more = f" (and {len(foreign) - 1} more)" if len(foreign) > 1 else ""
        raise UserError(f"{problem}; move that away{more}, or choose another --output")

    def write(self, path: Path, content: bytes) -> None:
        with self.replacing(path) as partial:
            partial.write_bytes(content)

    def write_json_lines(self, path: Path, rows: Iterable[Any]) -> None:
        self.write(path, files.json_lines(rows))

    @contextmanager
    def replacing(self, path: Path, grows: bool = False) -> Iterator[Path]:
        """Yields a temporary file beside `path` to write. It then takes the place of `path`, whole or not at all.

        A file that `grows` is known by its first line, which must be written here.
        """
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")
        with files.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                yield partial
                if not files.same_content(path, partial):
                    self.check_replaceable(path)
                covers: Covers = "first line" if grows else "file"
                self._record(path.parent, _Entry(self.command, path.name, covers, _checksum(partial, covers)))
                files.sync(partial)
                partial.replace(path)
            finally:
                files.remove(partial)

    def append(self, path: Path, lines: bytes) -> None:
        """Adds whole lines to a log, and creates it if need be."""
        if not os.path.lexists(path):
            with self.replacing(path, grows=True) as partial:
                partial.write_bytes(lines)
            return
        self.check_replaceable(path)
        with files.writing(path), path.open("ab") as file:
            file.write(lines)

    def reserve(self, folder: Path, pattern: str) -> None:
        """Records files that a library is about to write in `folder`. They are known by that glob pattern alone."""
        with files.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._record(folder, _Entry(self.command, pattern, "name", ""))

    def remove(self, *paths: Path) -> None:
        """Removes these files, or folders, where they exist."""
        self.check_replaceable(*paths)
        for path in filter(os.path.lexists, paths):
            with files.writing(path):
                self._record(path.parent)  # the migration may know the other files by this one
                files.remove_whole(path)

    @contextmanager
    def replacing_folder(self, folder: Path) -> Iterator[Path]:
        """Yields an empty folder to fill. It then takes the place of `folder`, whole or not at all."""
        with files.appearing_whole(folder) as partial:
            yield partial
            self.check_replaceable(folder)
            self.record_folder(partial)

    def record_folder(self, folder: Path) -> None:
        """Records all that is now in a folder that this command has just made and filled."""
        by_folder: dict[Path, list[_Entry]] = {}
        for child in sorted(folder.iterdir()):
            for path in _files_under(child):
                entry = _Entry(self.command, path.name, "file", _checksum(path, "file"))
                by_folder.setdefault(path.parent, []).append(entry)
        for parent, entries in by_folder.items():
            _add_to_manifest(parent, entries)

    def _entries(self, folder: Path) -> list[_Entry]:
        return [entry for entry in _read_manifest(folder) if entry.command == self.command]

    def _foreign_in(self, folder: Path, found: list[Path], by_name: bool) -> list[Path]:
        entries = self._entries(folder)
        earlier = {} if entries else written_before_manifests(folder, self.command)
        foreign = []
        for path in found:
            is_ours = path.name in earlier or _is_recorded(path, entries, by_name)
            if path.is_symlink() or not is_ours:
                foreign.append(path)
        return foreign

    def _record(self, folder: Path, *entries: _Entry) -> None:
        """Adds the entries. The first write to a folder from before manifests also records what was there."""
        known = self._entries(folder)
        new = []
        if not known:
            for name, grows in written_before_manifests(folder, self.command).items():
                covers: Covers = "first line" if grows else "file"
                new.append(_Entry(self.command, name, covers, _checksum(folder / name, covers)))
        new += [entry for entry in entries if entry not in known]
        if new:
            _add_to_manifest(folder, new)


def _is_recorded(path: Path, entries: list[_Entry], by_name: bool) -> bool:
    candidates = [entry for entry in entries if entry.names(path)]
    if by_name or not candidates:
        return bool(candidates)
    if not path.is_file():
        return False
    checksums = {covers: _checksum(path, covers) for covers in {entry.covers for entry in candidates}}
    return any(entry.sha256 == checksums[entry.covers] for entry in candidates)
