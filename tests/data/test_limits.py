"""A file past a limit is refused with its place, in every format, and a large ordinary one is read."""

import gzip
import io
import json
import zipfile

import pyarrow as pa
import pytest
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from hftrain.errors import UserError
from hftrain.readers import workbook_survey
from hftrain.readers.limits import MAX_BLANK_LINES, MAX_ROW_CHARACTERS, MAX_SKIPPED_CHARACTERS
from tests.data.saved import arrow, lines, objects, parquet, table, workbook

HUGE = "a" * (MAX_ROW_CHARACTERS + 2)
PIECE = "a" * 30_000
COUNT = MAX_ROW_CHARACTERS // len(PIECE) + 1
GOOD = {"prompt": "q", "completion": "a"}
ROWS = {
    "one string": [GOOD, GOOD | {"completion": HUGE}, GOOD],
    "many columns": [GOOD | {f"c{n}": text for n in range(COUNT)} for text in ("", PIECE, "")],
    "nested": [GOOD | {"more": [{"text": text}] * COUNT} for text in ("", PIECE, "")],
}
WRITERS = {
    "jsonl": (lambda rows: "\n".join(map(json.dumps, rows)), "line 2"),
    "json": (json.dumps, "item 2"),
    "wrapped": (lambda rows: json.dumps({"data": rows}), "item 2"),
    "csv": (lambda rows: table([row.values() for row in rows], rows[0]), "line 3"),
    "parquet": (parquet, "row 2"),
    "arrow": (lambda rows: arrow(pa.Table.from_pylist(rows)), "row 2"),
}


@pytest.mark.parametrize("shape", ROWS)
@pytest.mark.parametrize("kind", WRITERS)
def test_a_long_row_is_refused_or_skipped(pairs, kind, shape):
    write, place = WRITERS[kind]
    content = write(ROWS[shape])
    with pytest.raises(UserError, match=f"{place}.*limit of 4,000,000 characters. Split"):
        pairs(content, "a.csv")
    assert pairs(content, "a.csv", skip_bad_rows=True) == [("q", "a")] * 2


def test_a_long_first_row_can_be_skipped_too(pairs):
    assert pairs(lines([("q", HUGE), ("q", "a")]), skip_bad_rows=True) == [("q", "a")]


def test_the_limit_counts_characters_and_not_bytes(read):
    text = "é" * (MAX_ROW_CHARACTERS - 20)
    for content in (parquet([{"text": text, "picture": bytes(MAX_ROW_CHARACTERS)}]), f"text\n{text}\n"):
        assert [record.columns["text"] for record in read(content, "a.csv", columns={"text": "text"})] == [text]


def test_a_text_needs_line_breaks(read):
    with pytest.raises(UserError, match=r"line 2: .*needs line breaks"):
        read("a\n" + HUGE, "a.txt")


def test_a_table_row_of_endless_lines(read):
    with pytest.raises(UserError, match="line 2: the row is longer"):
        read("text,label\n" + f'"{PIECE}\n",' * (MAX_SKIPPED_CHARACTERS // len(PIECE) + 1), "a.csv")


def edited(content, old, new):
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(file := io.BytesIO(), "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old.encode(), new.encode()))
    return file.getvalue()


def shared(content, strings):
    """With a table of shared strings, as Excel saves a workbook."""
    part = f'<Override PartName="/xl/strings.xml" ContentType="{SHARED_STRINGS}"/>'
    file = io.BytesIO(edited(content, "</Types>", part + "</Types>"))
    with zipfile.ZipFile(file, "a") as book:
        items = "".join(f"<si><t>{text}</t></si>" for text in strings)
        book.writestr("xl/strings.xml", f'<sst xmlns="{SHEET_MAIN_NS}">{items}</sst>')
    return file.getvalue()


@pytest.mark.parametrize("inline", [False, True])
def test_a_huge_cell_in_a_workbook(read, inline):
    content = workbook(A=[["text", "label"], ["a", "b"], ["c", 12345]])
    if inline:
        content = edited(content, 't="n"><v>12345</v>', f't="inlineStr"><is><t>{HUGE}</t></is>')
    else:
        content = shared(edited(content, 't="n"><v>12345</v>', 't="s"><v>1</v>'), ["x", HUGE])
    with pytest.raises(UserError, match="sheet A, cell B3: the row is longer"):
        read(content, "a.xlsx")


@pytest.mark.slow
def test_a_stray_cell_far_away_is_refused_and_an_empty_one_is_not(read):
    content = workbook(A=[["text"], ["a"]])
    far = '<row r="1048576"><c r="XFD1048576">{}</c></row></sheetData>'
    assert [record.text for record in read(edited(content, "</sheetData>", far.format("")), "a.xlsx")] == ["a"]
    with pytest.raises(UserError, match=r"column XFD and row 1048576\. Delete"):
        read(edited(content, "</sheetData>", far.format("<v>1</v>")), "a.xlsx")


@pytest.mark.parametrize("empty", ["<row/>" * 1000, "<row>" + "<c/>" * 1000 + "</row>"], ids=["rows", "cells"])
def test_endless_empty_rows_in_a_workbook(read, monkeypatch, empty):
    monkeypatch.setattr(workbook_survey, "MAX_BLANK_LINES", 5000)
    monkeypatch.setattr(workbook_survey, "_MAX_EMPTY_CELLS", 20_000)
    content = workbook(A=[["text"], ["a"]])
    assert len(read(edited(content, "</sheetData>", empty * 4 + "</sheetData>"), "a.xlsx")) == 1
    with pytest.raises(UserError, match="it has millions of empty rows or cells"):
        read(edited(content, "</sheetData>", empty * 21 + "</sheetData>"), "a.xlsx")


@pytest.mark.parametrize(
    ("name", "start", "place"),
    [("a.txt", "", "line 1"), ("a.jsonl", lines(), "line 6"), ("a.json", "[" + json.dumps(GOOD) + ",", "line 1")],
    ids=["text", "lines", "array"],
)
def test_endless_blank_lines(read, name, start, place):
    with pytest.raises(UserError, match=f"{place}: the blank stretch"):
        read(gzip.compress((start + "\n" * 2 * MAX_BLANK_LINES).encode(), 1), name)


def test_rows_after_a_long_blank_start_are_read(pairs):
    for content in (lines([("q", "a")] * 2), table([("q", "a")] * 2)):
        assert pairs((" " * 99 + "\n") * 3000 + content, "a.csv") == [("q", "a")] * 2


@pytest.mark.parametrize("indent", [None, 1])
def test_a_large_wrapped_list_is_streamed(pairs, told, indent):
    rows = [(f"q{number}", PIECE) for number in range(MAX_SKIPPED_CHARACTERS // len(PIECE) + 1)]
    content = {"version": 1.5, "test": objects(rows), "data": objects(rows), "notes": {"by": ["me"]}}
    assert pairs(json.dumps(content, indent=indent), "a.json") == rows
    assert len(told) == 1 and "'version', 'test', 'notes'" in told[0]
