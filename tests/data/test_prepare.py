"""The cache, held-out rows, mixing, streaming, templates from the config, and `hftrain inspect`."""

import gzip
import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import datetime
from itertools import islice
from types import SimpleNamespace

import pytest
from transformers.utils import chat_template_utils

from hftrain.cli.main import main
from hftrain.config.schema import Config
from hftrain.console import log
from hftrain.data import cache
from hftrain.data.prepare import prepare_data
from hftrain.data.tokenizer import load_tokenizer
from hftrain.errors import UserError
from hftrain.readers import json_rows
from tests import tiny


@pytest.fixture
def prepare(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))

    def prepare(model=None, seed=0, output_dir="", **data):
        config = Config(model={"name": str(tiny_llama)} | (model or {}), data=data, seed=seed, output_dir=output_dir)
        config.method.columns = "chats"
        return prepare_data(config, load_tokenizer(config.model, config.tokenizer, needs_template=True), 512)

    return prepare


@pytest.fixture
def numbered(tmp_path):
    """A file whose answers are NAME0, NAME1..."""

    def numbered(name, count):
        rows = [{"prompt": "what", "completion": f"{name}{number}"} for number in range(count)]
        return str(tiny.write_jsonl(tmp_path / f"{name}.jsonl", rows))

    return numbered


@pytest.fixture
def builds(monkeypatch):
    calls, write = [], cache._write
    monkeypatch.setattr(cache, "_write", lambda *args: (calls.append(args[2]), write(*args)))
    return calls


def answers(data, examples):
    return [data.encoder.describe(example)["trained"][0].removesuffix("<|im_end|>") for example in examples]


def test_the_cache_follows_content_tokenizer_template_and_settings(prepare, numbered, builds, tmp_path):
    path = numbered("a", 5)
    first = prepare(train=path)
    assert prepare(train=path, output_dir="elsewhere", seed=1).fingerprint == first.fingerprint and len(builds) == 1
    examples = list(first.train)
    builds[0].write_bytes(builds[0].read_bytes()[:-50])
    assert list(prepare(train=path).train) == examples and len(builds) == 2
    prepare(train=path, max_length=100)
    prepare(train=path, system="one")
    prepare(train=path, model={"chat_template": tiny.CHATML + " "})
    prepare(train=path, model={"new_tokens": ["<x>"]})
    assert len(builds) == 6
    (tmp_path / "a.jsonl").write_text((tmp_path / "a.jsonl").read_text().replace("a4", "a9"))
    changed = prepare(train=path)
    assert changed.fingerprint != first.fingerprint and answers(changed, changed.train)[-1] == "a9"


def test_one_of_several_ranks_prepares(prepare, numbered, builds):
    path = numbered("a", 500)
    prepare(train=numbered("b", 1))
    with ThreadPoolExecutor(3) as ranks:
        results = list(ranks.map(lambda _: prepare(train=path), range(3)))
    assert len(builds) == 2 and {len(data.train) for data in results} == {500}


def test_bad_rows_are_named_or_counted(prepare, tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt,completion\na,b\nc,\nd,e,f\ng,h\n")
    with pytest.raises(UserError, match=r"a\.csv, line 3: the answer is empty"):
        prepare(train=str(path))
    for _ in ("built", "cached"):
        data = prepare(train=str(path), skip_bad_rows=True)
        assert answers(data, data.train) == ["b", "h"] and data.summary["counts"] == {"skipped_bad_rows": 2}


@pytest.mark.parametrize("streaming", [False, True])
def test_nothing_to_learn(prepare, numbered, streaming):
    with pytest.raises(UserError, match=r"Raise data\.max_length"):
        prepare(train=numbered("a", 3), max_length=4, streaming=streaming)
    with pytest.raises(UserError, match="has no rows"):
        prepare(train=numbered("b", 0), streaming=streaming)


def test_held_out_rows_are_seeded_and_kept_apart_by_source(prepare, numbered):
    paths = [numbered("a", 20), numbered("b", 10)]
    data, again, other = (prepare(train=paths, eval_fraction=0.2, seed=seed) for seed in (0, 0, 1))
    held = answers(data, data.eval["a"]) + answers(data, data.eval["b"])
    assert len(held) == 6 and len({*held, *answers(data, data.train)}) == 30 and len(data.train) == 24
    assert [record.prompt_and_reference()[1] for record in data.eval_records()] == held
    assert data.fingerprint == again.fingerprint != other.fingerprint


def test_mixing_by_weight(prepare, numbered):
    data = prepare(train=[{"path": numbered("a", 10), "weight": 3}, {"path": numbered("b", 30), "weight": 1}])
    epochs = [answers(data, (data.train[i] for i in data.train.epoch_indices(e, 0, True))) for e in range(3)]
    for epoch in epochs:
        assert {Counter(name[0] for name in epoch[at : at + 4])["a"] for at in range(0, 40, 4)} == {3}
    seen = Counter(name for epoch in epochs for name in epoch)
    assert len(seen) == 40 and {(name[0], count) for name, count in seen.items()} == {("a", 9), ("b", 1)}


def test_a_stream_resumes_at_every_example(prepare, numbered, tmp_path, builds):
    numbered("a", 7), numbered("aa", 3)
    sources = [{"path": f"{tmp_path}/a*.jsonl", "weight": 2}, numbered("b", 4)]
    data, resumed = (prepare(train=sources, streaming=True, shuffle_buffer=4) for _ in range(2))
    states, examples = [], []
    for _ in range(45):
        states.append(json.dumps(data.train.state_dict()))
        examples.append(next(data.train))
    from_a = [name for name in answers(data, examples) if name[0] == "a"]
    assert len(from_a) == 30 and len(set(from_a[:10])) == 10 and from_a[:10] != from_a[10:20] and not builds
    for at, state in enumerate(states[:35]):
        resumed.train.load_state_dict(json.loads(state))
        assert list(islice(resumed.train, 10)) == examples[at : at + 10]


def test_a_base_model_gets_a_template_for_chats_only(prepare, numbered, tmp_path):
    tiny.make_tokenizer(None).save_pretrained(tmp_path / "base")
    model = {"name": str(tmp_path / "base")}
    data = prepare(model, train=numbered("a", 1))
    assert data.encoder.describe(data.train[0])["text"] == "User:\nwhat\n\nAssistant:\na0<|im_end|>\n\n"
    assert (data.stop_token_ids, data.new_token_ids) == ([2], []) and data.encoder.tokenizer.chat_template
    assert prepare(model, train=numbered("a", 1), columns={"text": "prompt"}).encoder.tokenizer.chat_template is None


def test_a_templates_missing_control_tokens_are_added_and_listed(prepare, numbered):
    data = prepare(
        {"chat_template": tiny.CHATML.replace("im_end", "done"), "new_tokens": ["a0"]}, train=numbered("a", 1)
    )
    wanted, stop = data.encoder.tokenizer.convert_tokens_to_ids(["a0", "<|done|>"])
    assert (data.new_token_ids, data.stop_token_ids) == ([wanted, stop], [stop])
    assert [label for label in data.train[0]["labels"] if label != -100] == [wanted, stop]


def test_inspect(tiny_llama, tmp_path, capsys):
    (path := tmp_path / "a.csv").write_text("prompt,completion\nred,007\nred,007\nblue,\x1b[2J\n")
    overrides = [f"model.name={tiny_llama}", f"data.train={path}", f"data.eval={path}"]
    for extra in ([], ["data.streaming=true"]):
        main(["inspect", *overrides, "--json", *extra])
        rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
        assert [row["trained"] for row in rows] == [["007<|im_end|>"], ["007<|im_end|>"], ["\x1b[2J<|im_end|>"]]
        assert list(rows[0]) == ["input_ids", "labels", "text", "trained"]
        main(["inspect", *overrides, *extra])
        shown = capsys.readouterr().out
        assert "[[007<|im_end|>]]" in shown and "\x1b" not in shown and "shared prefixes" in shown
        assert "earlier training example: 1" in shown and "also trained on: 3 of 3" in shown


@pytest.fixture
def warnings(monkeypatch):
    lines = []
    monkeypatch.setattr(log, "warning", lambda message, *values: lines.append(message % values))
    return lines


@pytest.mark.parametrize(
    ("row", "columns", "warning"),
    [
        ({"question": "a", "choices": ["b"], "answer": "b"}, {}, r"'data.columns.prompt={question}\n\n{choices}'"),
        ({"instruction": "a", "input": "b", "output": "c"}, {"prompt": "instruction"}, "leaves out input"),
        ({"instruction": "a", "x": [{"input": "b"}], "output": "c"}, {"prompt": "{instruction} {x[0].input}"}, None),
        ({"instruction": "a", "input": "b", "output": "c"}, {}, None),
        ({"text": "a", "team": "b"}, {}, "data.columns.completion=team"),
        ({"text": "a", "team": "b"}, {"text": "text"}, None),
        ({"text": "a", "id": "b"}, {}, None),
    ],
)
def test_columns_that_seem_forgotten_are_named(prepare, tmp_path, warnings, row, columns, warning):
    prepare(train=str(tiny.write_jsonl(tmp_path / "rows.jsonl", [row])), columns=columns)
    assert [warning in line for line in warnings] == ([True] if warning else [])


@pytest.mark.parametrize("column", ["label", "answer"])
def test_a_null_answer_does_not_make_a_document(prepare, tmp_path, column):
    path = str(tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": "a", column: "b"}, {"text": "a", column: None}]))
    with pytest.raises(UserError, match="line 2: the answer is empty"):
        prepare(train=path)
    documents = prepare(train={"path": path, "columns": {"text": "text"}})
    assert len(documents.train) == 2 and not documents.summary["counts"]


def test_a_stream_reports_rows_lost_after_its_first_block(prepare, tmp_path, warnings):
    rows = [{"prompt": "what", "completion": answer} for answer in ("a", "b", "", "c")]
    path = str(tiny.write_jsonl(tmp_path / "rows.jsonl", rows))
    list(islice(prepare(train=path, streaming=True, shuffle_buffer=2, skip_bad_rows=True).train, 9))
    assert warnings == [f"{path}, so far: 1 row skipped as bad (data.skip_bad_rows)."]


def test_a_subset_is_a_subfolder(prepare, tmp_path, numbered):
    for subset in ("en", "fr"):
        (tmp_path / "copy" / subset).mkdir(parents=True)
        numbered(f"copy/{subset}/train", 2)
    assert len(prepare(train=str(tmp_path / "copy"), subset="en").train) == 2


@pytest.mark.parametrize(("encoding", "pack"), [("utf-8-sig", bytes), ("utf-16", bytes), ("utf-8", gzip.compress)])
def test_a_stream_resumes_in_json_lines_without_parsing_earlier_rows(prepare, tmp_path, monkeypatch, encoding, pack):
    (folder := tmp_path / "parts").mkdir()
    for name, rows in (("a", range(14)), ("c", range(14, 30))):
        text = "".join(f'{{"prompt": "é", "completion": "{number}"}}\r\n\r\n' for number in rows)
        (folder / f"{name}.jsonl").write_bytes(pack(text.encode(encoding)))
    (folder / "b.csv").write_text("prompt,completion\n" + "".join(f"what,{number}\n" for number in range(30, 36)))
    stream, resumed = (prepare(train=str(folder), streaming=True, shuffle_buffer=4).train for _ in range(2))
    states, examples = zip(*((json.dumps(stream.state_dict()), next(stream)) for _ in range(90)), strict=True)
    for at in range(50):
        resumed.load_state_dict(json.loads(states[at]))
        assert tuple(islice(resumed, 40)) == examples[at : at + 40]

    parsed, parse = [], json_rows.parse
    monkeypatch.setattr(json_rows, "parse", lambda text: parsed.append(text) or parse(text))
    resumed.load_state_dict(json.loads(states[34]))
    assert next(resumed) == examples[34] and len(parsed) == 4


@pytest.mark.parametrize("suffix", [".arrow", ".stats", ".json"])
def test_a_cache_with_a_flipped_bit_is_rebuilt(prepare, numbered, builds, warnings, suffix):
    path, rng = numbered("a", 5), random.Random(0)
    first = prepare(train=path)
    examples, file = list(first.train), builds[0].with_suffix(suffix)
    for count in range(2, 8):
        content = bytearray(file.read_bytes())
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        file.unlink()  # The first result still maps the file.
        file.write_bytes(content)
        again = prepare(train=path)
        assert (list(again.train), again.summary, len(builds)) == (examples, first.summary, count)
    assert all("damaged" in line for line in warnings) and len(warnings) == 6


def test_nodes_whose_locks_are_their_own_may_write_one_entry_at_once(prepare, numbered, builds, monkeypatch):
    path, measure, other = numbered("a", 5), cache.measure, []

    def let_another_node_overtake(*args):
        if len(builds) == 1:
            other.extend([prepare(train=path), builds[0].stat().st_ino])
        return measure(*args)

    monkeypatch.setattr(cache.locks, "holding", lambda path: nullcontext())
    monkeypatch.setattr(cache, "measure", let_another_node_overtake)
    data = prepare(train=path)
    assert answers(data, data.train) == answers(data, other[0].train) == ["a0", "a1", "a2", "a3", "a4"]
    assert builds[0].stat().st_ino == other[1], "the file that the other node is reading was replaced"
    prepare(train=path)
    assert len(builds) == 2 and not list(builds[0].parent.glob("*.partial"))


def test_a_date_in_the_template_changes_neither_fingerprint(inspect, monkeypatch):
    words = ["model.chat_template={{ strftime_now('%Y') }}" + tiny.CHATML, "data.eval_fraction=0.3"]
    first = inspect(tiny.chat_rows(6), *words)
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime(1999, 1, 1)))
    later = inspect(tiny.chat_rows(6), *words, "data.ignore=nothing")  # This misses the cache.
    assert later.text.startswith("1999") and first.data.fingerprint == later.data.fingerprint
    assert first.data.summary["eval_fingerprint"] == later.data.summary["eval_fingerprint"]
