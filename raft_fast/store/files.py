"""What the writer is built from: checksums, temporary files, syncing and locks."""

import csv
import errno
import hashlib
import io
import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from raft_fast.errors import UserError

logger = logging.getLogger(__name__)

# A spreadsheet takes a cell that starts like this for a formula. In some countries it splits cells at semicolons.
# A number alone, such as the label -1, is none.
_FORMULA_START = re.compile(r'(?:^(?![+-][0-9.]+\Z)|(?<=[;\t\r\n]))(?=[\s"]*[=+@-])')
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(/\w[\w.-]*)?(:[\w.-]+)?")
_FILE_NAME = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|parquet|arrow|xls[xmb]?|ods|gz|bz2|xz|zip)(:|$)", re.IGNORECASE)
_LARGE_FILE = 2**26  # bytes
# The names that `temporary` gives, and those that earlier releases gave inside a run's folders.
_TEMPORARY_NAME = re.compile(r"\.(.*\.)?[0-9a-f]{32}\.partial|\.step-\d+(\.jsonl)?\.(partial|replaced)")


def cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "raft-fast"


def is_hub_name(path: Path) -> bool:
    """Returns whether it is OWNER/NAME[/SUBSET][:SPLIT], and does not look like a mistyped path."""
    name = path.as_posix()
    return bool(_HUB_NAME.fullmatch(name)) and not _FILE_NAME.search(name) and not Path(path.parts[0]).exists()


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached_checksum(path: Path) -> str:
    """Returns the SHA-256. A large file is read only once, unless the file system says that it has changed."""
    status = path.stat()
    if status.st_size < _LARGE_FILE:
        return checksum(path)
    note = cache_root() / "checksums" / f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    with suppress(OSError):
        return note.read_text()
    digest = checksum(path)
    with suppress(UserError):  # the cache may be read-only
        write_whole(note, digest.encode())
    return digest


def check_writable(flag: str, folder: Path) -> None:
    """Raises a UserError, which names the flag, unless the folder can be created or written to."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UserError(f"{flag} {folder}: {existing} is not a folder that can be written to")
    if existing == folder and not os.access(folder, os.R_OK):
        raise UserError(f"{flag} {folder}: the folder cannot be read")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failed write, as to a full disk, into a message."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers pass on Rust's errors, and the latter gives them no class of their own.
        from_rust = re.search(r"\(os error (\d+)\)", str(error))
        if not (from_rust or isinstance(error, OSError)):
            raise
        reason = getattr(error, "strerror", None) or error
        if from_rust:
            reason = os.strerror(int(from_rust[1]))
        raise UserError(f"cannot write {path}: {reason}") from None


def sync(*paths: Path) -> None:
    """Waits until these files, or these folders' lists of names, would survive a loss of power."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
                raise
        finally:
            os.close(descriptor)


def remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


@contextmanager
def temporary(path: Path) -> Iterator[Path]:
    """Yields an unused hidden name beside `path`. Whatever has that name at the end is removed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    hidden = path.with_name(f".{path.name[:40]}.{uuid.uuid4().hex}.partial")
    try:
        yield hidden
    finally:
        remove(hidden)


def is_leftover(path: Path) -> bool:
    """Returns whether it is one of our temporary files or folders, which a killed process leaves behind."""
    return bool(_TEMPORARY_NAME.fullmatch(path.name))


def remove_leftovers(*folders: Path) -> None:
    for folder in folders:
        remove(*filter(is_leftover, folder.glob(".*")))


def remove_whole(path: Path) -> None:
    """Removes a file or a folder. A kill never leaves part of the folder under its name."""
    with temporary(path) as hidden:
        path.rename(hidden)


def write_whole(path: Path, content: bytes) -> None:
    """Writes a file atomically, whoever wrote the one before. It is for caches; results go through `Outputs`."""
    with writing(path), temporary(path) as hidden:
        hidden.write_bytes(content)
        hidden.replace(path)


def json_lines(rows: Iterable[Any]) -> bytes:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def csv_file(rows: Iterable[Iterable[object]]) -> bytes:
    """Returns a table that a spreadsheet opens as it is: no text in it runs as a formula."""
    text = io.StringIO()
    writer = csv.writer(text)
    for row in rows:
        writer.writerow(_FORMULA_START.sub("'", cell) if isinstance(cell, str) else cell for cell in row)
    return text.getvalue().encode("utf-8-sig")


def json_file(content: Any) -> bytes:
    return f"{json.dumps(content, indent=2)}\n".encode()


def write_json_lines(path: Path, rows: Iterable[Any]) -> None:
    write_whole(path, json_lines(rows))


@contextmanager
def locked(folder: Path, name: str = "") -> Iterator[None]:
    """Locks the folder, or only the output `name` in it. Raises a UserError if another command holds that lock.

    The lock ends with this process, since forked workers drop it.
    """
    from filelock import FileLock, Timeout  # here, since --help would wait for it

    path = folder / (f".{name}.lock" if name else ".lock")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        path.open("a").close()
    lock = FileLock(path, blocking=False, fallback_to_soft=False)  # a soft lock could outlive a killed run
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"{folder / name} is in use by another run; stop it, or choose another --output") from None
    except OSError as error:
        logger.warning("warning: cannot lock %s against other runs: %s", folder, error.strerror)
    try:
        yield
    finally:
        with suppress(OSError):
            if path.stat().st_size == 0:  # a file with content is not ours
                path.unlink()
        lock.release()
