"""The columns that a task declares mark a header or a row, as hftrain's own names do."""

import json

import pytest

from hftrain.config.data import ReadOptions
from hftrain.config.schema import Column
from hftrain.readers.files import read_file
from hftrain.rows.file_options import file_options
from hftrain.rows.purpose import Purpose
from tests.data.saved import workbook

TASK = Purpose(own_columns={name: Column() for name in {"review", "stars", "choices", "tokens", "tags", "items"}})
TABLE = [["Shop export"], ["Review", "Stars"], ["Fine", "4"]]


@pytest.fixture
def rows(tmp_path):
    def rows(content, name):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        found = read_file(tmp_path / name, file_options(ReadOptions(), TASK))
        return [str(row) if isinstance(row, Exception) else row[1] for row in found]

    return rows


def test_a_header_under_a_title(rows, told):
    wanted = [{"Review": "Fine", "Stars": "4"}]
    assert rows("Shop export;March 2024\nReview;Stars\nFine;4\n", "a.csv") == wanted
    assert rows("Review,Stars\nFine,4\n", "a.txt") == wanted
    assert rows(workbook(Notes=[["Ask", "Kim"], ["by", "May"]], Shop=TABLE), "a.xlsx") == wanted
    assert not any("is taken for the names" in message for message in told)


def test_an_error_in_a_workbook(rows):
    bad, good = rows(workbook(A=[["review", "stars", "note"], ["a", "#N/A", "b"], ["c", "1", "#N/A"]]), "a.xlsx")
    assert "'stars' has the error #N/A" in bad and good["review"] == "c"


@pytest.mark.parametrize(
    "row",
    [
        {"review": "Fine", "choices": [{"id": 1}, {"id": 2}]},
        {"choices": [{"text": "a", "answer": 1}, {"text": "b", "answer": 0}]},
        {"review": "Fine", "items": [{"id": 1}, {"id": 2}]},
        {"tokens": ["Kim", "sings"], "tags": ["PER", "O"]},
    ],
)
def test_a_json_row_stays_one(rows, row):
    assert rows(json.dumps(row, indent=1), "a.json") == [row]


def test_json_rows_in_a_wrapper_or_by_columns(rows):
    wanted = [{"review": "a", "choices": ["x"]}, {"review": "b", "choices": ["y"]}]
    assert rows(json.dumps({"version": 1, "reviews": wanted}), "a.json") == wanted
    assert rows(json.dumps({"review": ["a", "b"], "choices": [["x"], ["y"]]}), "b.json") == wanted
    assert rows(json.dumps({"review": {"0": "a", "1": "b"}, "choices": {"0": ["x"], "1": ["y"]}}), "c.json") == wanted
