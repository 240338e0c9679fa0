"""A table's header is found, its cells keep their white space, and whatever is left out of a file is named."""

import io
import json
import random

import openpyxl
import pytest

from hftrain.config.data import ReadOptions
from hftrain.errors import UserError
from hftrain.readers.files import read_file
from hftrain.rows.file_options import file_options
from tests.data.saved import table, workbook


@pytest.fixture
def rows(tmp_path):
    """Write a file, and return its rows before they are shaped."""

    def rows(content, name="a.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        found = list(read_file(tmp_path / name, file_options(ReadOptions(**options))))
        for row in found:
            if isinstance(row, UserError):
                raise row
        return [values for _, values in found]

    return rows


def saved(cells):
    """The same cells in each table format."""
    return [*(table(cells[1:], cells[0], delimiter=delimiter) for delimiter in ",\t;"), workbook(A=cells)]


def cells_of(text):
    return [line.split(",") if line else [] for line in text.split("/")]


@pytest.mark.parametrize(
    ("title", "body"),
    [
        ("", "text,speaker,act/Where do you live?,agent,ask/In Oslo,user,answer/Since when?,agent,ask"),
        ("", "text,speaker,act/Where?,agent,ask//In Oslo,user,answer/When?,agent,ask"),
        ("", "text,speaker/Hello,agent/user,answer"),
        ("", "text,speaker/Hello,agent/user;answer|text,agent/Bye,agent"),
        ("", "text/Hello/answer/Bye"),
        ("", "text,Is it spam?/Buy it now,yes/See you soon,no"),
        ("", "text,2023,2024/a b,1,2"),
        ("Chat/", "prompt,completion/a,b"),
        ("Q&A", "prompt,completion/a,b"),
        ("Document/", "text,speaker/a,b"),
        ("All our reviews", "text/a/b"),
        ("Reviews/", "text/a/b"),
        ("Exported,today", "prompt,completion,note/a,b,c"),
        ("Support,March", "prompt,completion/a,b"),
        ("Source:,Zendesk/By:,me", "id,prompt,completion/1,a,b"),
        ("Chats,March 2024,v2", "id,prompt,completion/1,a,b"),
        ("Exported,today/By,me/", "prompt,completion/a,b"),
    ],
)
def test_the_header_is_the_first_row_below_any_title(rows, told, title, body):
    names, *values = filter(None, cells_of(body))
    for number, content in enumerate(saved(cells_of(f"{title}/{body}" if title else body)), 1):
        assert rows(content, f"{number}.csv") == [dict(zip(names, row, strict=True)) for row in values]
        assert sum(title[:4] in message for message in told) == (number if title else 0)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("What is 2+2?,four/And 2+3?,five", "1: this looks like data"),
        ("good,yes/bad,no/fine,yes", "1: this looks like data"),
        ("Where do you live?,question/In Oslo,answer", "1: this looks like data"),
        ("Where do you live?,user,question/In Oslo,assistant,answer", "1: this looks like data"),
        ("left,right/a,b/question,answer/c,d", "3: this may name the columns"),
        (",left,right/0,question,answer/1,a,b", "2: this may name the columns"),
        ("text/Hello there/user,answer/a,b", "3: this may name the columns"),
        ("review/fine/content/poor", "3: this may name the columns"),
        ("Input,Output/Question,Answer/a,b", "2: this may name the columns"),
        ("Input,,Output/Context,Question,Answer/a,b,c", "2: this may name the columns"),
        ("Document,a.pdf//prompt,completion/a,b", "3: this may name the columns"),
    ],
)
def test_a_missing_or_doubtful_header_is_refused(rows, body, message):
    for content in saved(cells_of(body)):
        with pytest.raises(UserError, match=rf"{message}.*data\.columns"):
            rows(content)


def test_the_config_settles_which_row_is_the_header(rows):
    named = {"prompt": "prompt", "completion": "completion"}
    assert rows("Exported,today\nprompt,completion\na,b\n", columns=named) == [{"prompt": "a", "completion": "b"}]
    assert rows("text\nuser, answer\n", columns={"text": "text"}) == [{"text": "user, answer"}]
    assert rows("review\ncontent\n", columns={"text": "review"}) == [{"review": "content"}]
    assert rows("Reviews\ntext\na\n", columns={"text": "text"}) == [{"text": "a"}]
    assert rows("How was it?,x\nGood.,y\n", columns={"text": "How was it?"}) == [{"How was it?": "Good.", "x": "y"}]


def test_random_values_are_never_the_header_and_keep_their_white_space(rows):
    rng = random.Random(0)
    words = ["user", "answer", "text", "question", "label", "a b", "x"]
    for trial in range(60):
        names = rng.choice([["text"], ["text", "note"], ["kind", "text", "note"], ["prompt", "completion"]])
        pads = ["", "", " ", "    ", "\t"]
        values = [[rng.choice(pads) + rng.choice(words) + rng.choice(pads) for _ in names] for _ in range(4)]
        for row in values:
            row[names.index("text" if "text" in names else "prompt")] += " and more"
        expected = [dict(zip(names, row, strict=True)) for row in values]
        for content in saved([names, *values])[: 3 if trial % 10 else 4]:
            assert rows(content) == expected, content


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("text\n    return x\n    yield y\n", [["    return x"], ["    yield y"]]),
        ("text\n\treturn x, y\n\tyield y\n", [["\treturn x, y"], ["\tyield y"]]),
        ("text\n" + "a\n" * 60 + "  b,\n", [["a"]] * 60 + [["  b,"]]),
        ("text,\n    return x,\n", [["    return x"]]),
        ('prompt, completion\n  a,     b\nc, "  d, e"\n', [["  a", "    b"], ["c", "  d, e"]]),
        ('prompt, input, output\n"a""", "", x\nb, ,   y\n', [['a"', "", "x"], ["b", "", "  y"]]),
        ("prompt,   completion\nlong one, b\nc,        d\n", [["long one", "b"], ["c", "d"]]),
        ("prompt, completion\na,      b\n", [["a", "b"]]),
        (workbook(A=[["text"], ["_x0009_a_x000D_\nb "]]), [["\ta\nb "]]),
    ],
    ids=range(9),
)
def test_indentation_is_kept_and_padding_is_not(rows, content, expected):
    assert [list(row.values()) for row in rows(content)] == expected


def merged():
    book = openpyxl.load_workbook(io.BytesIO(workbook(A=[["text", "label"], ["a", "yes"], ["b"]])))
    book["A"].merge_cells("B2:B3")
    book.save(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("text,,label\na,,b\nc,lost,d\n", ["column 2", "lost"]),
        ("text,label\na,b\ntext,label\nc,d\n", ["line 3 repeats the header"]),
        (workbook(Notes=[["see next"]], Data=[["text"], ["a"]]), ["'Notes'", "data.sheet"]),
        ("cat,gato\ndog,perro\n", ["line 1 is taken for the names"]),
        ("prompt,completion\na,b\nanswer,question\n", ["line 3 looks like another header"]),
        (merged(), ["B2:B3"]),
        (json.dumps({"system": "Be kind.", "train": [{"a": 1}], "test": [{"a": 2}]}), ["'test'", "data.system"]),
    ],
    ids=[
        "unnamed column",
        "repeated header",
        "other sheet",
        "first row",
        "other names",
        "merged cells",
        "keys beside the rows",
    ],
)
def test_what_is_left_out_is_named_once(rows, told, content, words):
    assert rows(content) == rows(content)
    assert len(told) == 1 and all(word in told[0] for word in words)
