import json

import pytest
from PIL import Image

from raft_fast.config import DataConfig
from raft_fast.data.reading import read_examples


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Writes bytes, text or a list of rows beside the images pics/a.png and pics/b.png, and reads that file."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "pics").mkdir()
    Image.effect_noise((40, 30), 50).save(tmp_path / "pics" / "a.png")
    Image.new("RGB", (20, 10)).save(tmp_path / "pics" / "b.png")

    def read(content, name="rows.jsonl", **settings):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_examples(tmp_path / name, DataConfig(**settings))

    return read
