"""A method's own columns reach its encoder as their declared types."""

import pytest

from hftrain.config.data import ReadOptions
from hftrain.config.schema import Column
from hftrain.records import BadRow
from hftrain.rows.purpose import Purpose
from hftrain.rows.shapes import Shaper

PICTURE = {"type": "image", "url": "a.png"}


def value_of(value, **column):
    shaper = Shaper(ReadOptions(), Purpose(own_columns={"my_value": Column(**column)}))
    return shaper.record("", {"My Value": value}).values["my_value"]


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        *[("text", "007", "007"), ("text", 7, "7"), ("any", {"a": 1}, {"a": 1})],
        *[("number", "3,5", 3.5), ("number", "0,125", 0.125), ("number", 0, 0.0), ("number", " -1e3 ", -1000.0)],
        *[("list", '["a", 1]', ["a", 1]), ("list", "['a']", ["a"]), ("list", [], [])],
    ],
)
def test_values(kind, value, expected):
    assert value_of(value, type=kind) == expected


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        *[("text", ["a"], "must be text"), ("text", " ", "is empty"), ("list", "a, b", "must be a list")],
        *[("number", "1,234", "thousands or decimals"), ("number", "1e999", "a number"), ("number", "n/a", "a number")],
        ("chat", "Hello", "a list of messages"),
    ],
)
def test_wrong_values_are_refused(kind, value, message):
    with pytest.raises(BadRow, match=message):
        value_of(value, type=kind)


def test_an_optional_value_may_be_empty():
    assert [value_of(value, type="number", optional=True) for value in (None, "", float("nan"))] == [None] * 3


def test_a_chat_keeps_its_pictures():
    (turn,) = value_of([{"role": "user", "content": [PICTURE, {"type": "text", "text": "What?"}]}], type="chat")
    assert turn["content"] == "What?"
    assert turn["parts"] == [{"type": "image", "source": "a.png"}, {"type": "text", "text": "What?"}]
