"""Copies of the files that each release wrote."""

import hashlib
import json
import shutil
from pathlib import Path

HERE = Path(__file__).parent
WRITTEN_IN = "/tmp/raft-fast-release"


def read(path):
    return json.loads(path.read_bytes())


def _rewrite(path, content):
    """Also changes the file's checksum in its folder's manifest."""
    old, new = (hashlib.sha256(each).hexdigest() for each in (path.read_bytes(), content))
    path.write_bytes(content)
    manifest = path.with_name(".raft-fast-manifest")
    if manifest.exists():
        manifest.write_text(manifest.read_text().replace(old, new))


def copy_of(release, folder):
    """As if they had been written there. A checkpoint has checksums, and stays as it is."""
    root = shutil.copytree(HERE / release, folder.resolve() / "release")
    shutil.copytree(HERE / "v0.1.0/model", root / "model", dirs_exist_ok=True)  # every release trained this one
    for path in root.rglob("*"):
        if path.suffix in (".json", ".yaml") and "checkpoints" not in path.relative_to(root).parts:
            _rewrite(path, path.read_bytes().replace(WRITTEN_IN.encode(), bytes(root)))
    return root


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
