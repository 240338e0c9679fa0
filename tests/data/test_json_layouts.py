"""A JSON file of one object gives the rows that it holds, and a single row stays one."""

import json

import pandas as pd
import pytest

from hftrain.config.data import ReadOptions
from hftrain.errors import UserError
from hftrain.readers.files import read_file
from hftrain.readers.limits import MAX_ROW_CHARACTERS
from hftrain.rows.file_options import file_options
from tests.data.saved import PAIRS, lines, objects


def chat(prompt, completion):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]


WRAPPERS = {
    "any key": lambda rows: {"name": "set", "labels": ["a"], "samples": objects(rows), "by": {"me": 1}},
    "another case": lambda rows: {"Data": objects(rows), "authors": [{"name": "Ann"}]},
    "a known name": lambda rows: {"content": objects(rows)},
    "nested": lambda rows: {"data": {"test": objects(rows[:1]), "train": objects(rows)}},
    "lists of messages": lambda rows: {"data": [chat(*row) for row in rows]},
    "chats": lambda rows: {"conversations": [{"messages": chat(*row)} for row in rows]},
}
LARGE = [(f"q{number}", "a" * (MAX_ROW_CHARACTERS // 10)) for number in range(11)]


@pytest.mark.parametrize("rows", [PAIRS, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_list_of_rows_under_a_key(pairs, kind, rows):
    assert pairs(json.dumps(WRAPPERS[kind](rows)), "a.json") == rows


@pytest.mark.parametrize("rows", [PAIRS, LARGE], ids=["small", "large"])
def test_texts_nulls_and_several_lists(read, pairs, rows):
    texts = [text for _, text in rows]
    assert [record.text for record in read(json.dumps({"data": texts}))] == texts
    with_null = json.dumps({"data": [*objects(rows), None]})
    assert pairs(with_null, skip_bad_rows=True) == rows
    with pytest.raises(UserError, match=rf"item {len(rows) + 1}\): a row must be"):
        read(with_null)
    with pytest.raises(UserError, match=r"any of 'old', 'new'\. Rename"):
        read(json.dumps({"old": objects(rows), "new": objects()}), skip_bad_rows=True)


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
def test_what_pandas_saves(pairs, orient):
    frame = pd.DataFrame(objects(), index=[7, 3, 11, 0, 2])
    assert pairs(frame.to_json(orient=orient), "a.json") == PAIRS


def test_columns(read, pairs):
    assert pairs(json.dumps(pd.DataFrame(objects()).to_dict("list"))) == PAIRS
    assert pairs(pd.DataFrame({"messages": [chat(*row) for row in PAIRS]}).to_json()) == PAIRS
    assert pairs(pd.DataFrame(objects([("a", "b")])).to_json(), literal=True) == [('{"0": "a"}', '{"0": "b"}')]
    with pytest.raises(UserError, match='orient="records"'):
        read(pd.DataFrame(objects(LARGE)).to_json())


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"instruction": "q", "instances": [{"input": "a", "output": "b"}] * 2}, {}),
        ({"task": "q", "instances": [{"input": "a", "output": "b"}]}, {}),
        ({"prompt": "q", "completion": [{"question": "a", "answer": "b"}]}, {}),
        ({"prompt": {"name": "a", "city": "b"}, "completion": {"name": "A", "city": "B"}}, {}),
        ({"prompt": [{"text": "a"}], "completion": [{"text": "b"}]}, {}),
        ({"dialog": chat("a", "b"), "tools": [{"name": "f"}, {"name": "g"}]}, {}),
        ({"body": {"messages": chat("a", "b")}, "files": [{"name": "f"}]}, {}),
        ({"title": "t", "paragraphs": [{"context": "c", "qas": []}]}, {}),
        ({"input_ids": [1, 2], "labels": [1, 2], "tokens": ["a", "b"]}, {}),
        ({"turns": ["a", "b"]}, {"prompt": "turns.0", "completion": "turns.1"}),
        ({"story": "a", "comments": [{"by": "b"}]}, {"text": "story"}),
    ],
)
def test_a_single_row_stays_one(tmp_path, row, columns):
    (tmp_path / "a.json").write_text(json.dumps(row, indent=1))
    assert [values for _, values in read_file(tmp_path / "a.json", file_options(ReadOptions(columns=columns)))] == [row]


def test_rows_that_were_encoded_twice(read):
    texts = lines().splitlines()
    for content in ("\n".join(map(json.dumps, texts)), json.dumps(texts), json.dumps({"data": texts})):
        with pytest.raises(UserError, match=r"line 1.*encoded twice.*data\.literal=true"):
            read(content)
        assert [record.text for record in read(content, literal=True)] == texts
    assert [record.text for record in read(json.dumps(['{"a" is a key', "[1]"]))] == ['{"a" is a key', "[1]"]


def test_a_first_line_that_is_cut_at_a_list_is_one_bad_row(pairs):
    assert pairs('{"messages": [\n' + lines(), skip_bad_rows=True) == PAIRS
