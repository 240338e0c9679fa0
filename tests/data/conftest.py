from types import SimpleNamespace

import pytest

from hftrain.config.compose import load_config
from hftrain.config.data import DataConfig
from hftrain.console import log
from hftrain.data.prepare import prepare_data
from hftrain.data.sources import read_records
from hftrain.data.tokenizer import load_tokenizer
from tests import tiny
from tests.data.rows import TOOL_TEMPLATE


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


@pytest.fixture(scope="session")
def tool_model(tmp_path_factory):
    """A tokenizer whose plain template writes tools and calls, beside a tiny model's config."""
    folder = tmp_path_factory.mktemp("tool-model")
    tiny.make_tokenizer(TOOL_TEMPLATE).save_pretrained(folder)
    tiny.make_model().config.save_pretrained(folder)
    return folder


@pytest.fixture
def inspect(tool_model, tmp_path, monkeypatch):
    """Write rows, and prepare them as a run would. The result has the examples, and what was said."""
    said = []
    for level in ("info", "warning"):
        monkeypatch.setattr(log, level, lambda message, *values: said.append(message % values))

    def inspect(rows, *overrides, name="rows.jsonl"):
        path = tmp_path / name
        path.write_text(rows) if isinstance(rows, str) else tiny.write_jsonl(path, rows)
        said.clear()
        config = load_config([f"model.name={tool_model}", f"data.train={path}", *overrides])
        data = prepare_data(config, load_tokenizer(config.model, config.tokenizer, needs_template=True), None)
        in_order = data.train.one_pass() if config.data.streaming else data.train
        examples = [data.encoder.describe(example) for example in in_order]
        return SimpleNamespace(
            data=data,
            examples=examples,
            trained=[span.removesuffix("<|im_end|>") for example in examples for span in example["trained"]],
            text="\n".join(example["text"] for example in examples),
            counts=data.summary["counts"],
            unused=data.summary["sources"][0]["unused"],
            said="\n".join(said),
        )

    return inspect


@pytest.fixture
def told(monkeypatch):
    """The warnings that are logged."""
    messages = []
    monkeypatch.setattr(log, "warning", lambda message, *args: messages.append(message % args))
    return messages
