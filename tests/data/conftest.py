import pytest

from hftrain.config.data import DataConfig
from hftrain.data.sources import read_records


@pytest.fixture
def read(tmp_path):
    """Write a file, and return its records."""

    def read(content, name="data.jsonl", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_records(DataConfig(train=str(path), **options)))

    return read


@pytest.fixture
def pairs(read):
    """Write a file, and return the content of each row's turns."""
    return lambda *args, **options: [tuple(turn["content"] for turn in r.messages) for r in read(*args, **options)]
