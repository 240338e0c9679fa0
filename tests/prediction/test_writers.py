import datetime
import io
import json
import math
import random
import subprocess
import sys
import tracemalloc
from decimal import Decimal

import openpyxl
import pandas as pd
import pytest
from pyarrow import parquet

from hftrain.config.data import ReadOptions
from hftrain.errors import UserError
from hftrain.prediction import writers
from hftrain.prediction.writers import check_output, write_rows
from hftrain.readers.files import read_file
from hftrain.readers.json_rows import Number
from hftrain.rows.file_options import file_options

FORMATS = ["jsonl", "csv", "tsv", "xlsx", "parquet"]
FORMULAS = ["=1+1", "+A1", "-A1+2", "@SUM(A1)", "\t=1", " =1", "＝1", "-1+2"]


@pytest.fixture
def notices(monkeypatch):
    said = []
    monkeypatch.setattr(writers.log, "warning", lambda message, *values: said.append(message % values))
    return said


def write(path, rows, columns=None):
    write_rows(iter(rows), columns or list({key: None for row in rows for key in row}), path, io.StringIO())
    return path


def read_back(path):
    return [values for _, values in read_file(path, file_options(ReadOptions()))]


def with_pandas(path):
    as_text = {"dtype": str, "keep_default_na": False}
    read = {
        ".jsonl": lambda: pd.read_json(path, lines=True, dtype=False),
        ".csv": lambda: pd.read_csv(path, **as_text),
        ".tsv": lambda: pd.read_csv(path, sep="\t", **as_text),
        ".xlsx": lambda: pd.read_excel(path, **as_text),
        ".parquet": lambda: pd.read_parquet(path),
    }
    return read[path.suffix.lower()]().to_dict("records")


@pytest.mark.parametrize("kind", [*FORMATS, "CSV", "Xlsx"])
def test_text_reads_back_as_it_was(tmp_path, kind):
    rng = random.Random(0)
    pieces = ["a", " ", ",", ";", "\t", "\n", '"', "'", "\\", "é", "学", "🙂", "|", "=", "<b>&", "\u2028"]
    texts = ["007", "1.50", "1e3", "NA", "null", "true", "#N/A!", "2024-01-02", "-5", "-", "  both  ", '"quoted"']
    texts += ["x" + "".join(rng.choices(pieces, k=rng.randrange(12))) for _ in range(200)]
    rows = [{"text": text, "größe": "007", "prediction": text} for text in texts]
    path = write(tmp_path / "new" / f"out.{kind}", rows)
    assert read_back(path) == rows == with_pandas(path)
    assert list(path.parent.iterdir()) == [path]


def test_json_lines_keep_spellings_and_missing_keys_and_are_flushed_as_they_come():
    class Pipe(io.StringIO):
        def flush(self):
            self.arrived = self.getvalue()

    def rows():
        yield {"a": Number("1.50"), "b": [Number("1e3"), {"c": 10**30}], "d": None}
        assert pipe.arrived == '{"a": 1.50, "b": [1e3, {"c": 1' + "0" * 30 + '}], "d": null}\n'
        yield {"a": Decimal("2.10"), "b": [datetime.datetime(2024, 1, 2, 3, 4), b"\xff\0", math.nan, True, "é"]}

    write_rows(rows(), ["a", "b", "d"], None, pipe := Pipe())
    assert pipe.arrived.splitlines()[1] == '{"a": 2.10, "b": ["2024-01-02T03:04:00", "/wA=", NaN, true, "é"]}'


@pytest.mark.parametrize("kind", ["csv", "tsv", "xlsx"])
def test_a_table_shows_every_value_in_full(tmp_path, kind):
    shown = [
        *((Number(text), text) for text in ("1.50", "-0.25", "1e3", "0.12345678901234567890")),
        *((number, str(number)) for number in (-5, 10**15 + 1, -(10**30), 0.25)),
        (Decimal("2.10"), "2.10"),
        (math.nan, "NaN"),
        (None, ""),
        (datetime.date(2024, 1, 2), "2024-01-02"),
        (b"\x01\x02", "AQI="),
        ([1, {"é": Number("1.0")}], '[1, {"é": 1.0}]'),
        ("a\x1b[0m\uffff _x000A_ _x000A\x01", "a\x1b[0m\uffff _x000A_ _x000A\x01"),
    ]
    path = write(tmp_path / f"out.{kind}", [*({"text": "a", "value": value} for value, _ in shown), {"text": "b"}])
    assert [row["value"] for row in read_back(path)] == [*(text for _, text in shown), ""]
    assert len(with_pandas(path)) == len(shown) + 1


@pytest.mark.parametrize("kind", ["csv", "tsv"])
def test_csv_has_no_formulas_and_says_so(tmp_path, kind, notices):
    numbers = ["-5", "+1.5e-3", "-0,5", "-5%"]
    path = write(tmp_path / f"out.{kind}", [{"=name": text} for text in FORMULAS + numbers])
    assert [row["'=name"] for row in with_pandas(path)] == ["'" + text for text in FORMULAS] + numbers
    assert len(notices) == 1 and "'=name'" in notices[0]
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")


def test_xlsx_cells_have_the_right_type(tmp_path):
    texts, numbers = [*FORMULAS, "007", "#N/A"], [-5, 0.1 + 0.2, 1e-9, Number("1.50")]
    path = write(tmp_path / "out.xlsx", [{"=name": value} for value in [*texts, *numbers, True, 10**15]])
    assert [(cell.value, cell.data_type) for (cell,) in openpyxl.load_workbook(path).active] == [
        *((text, "s") for text in ["=name", *texts]),
        *((number, "n") for number in numbers),
        (True, "b"),
        (str(10**15), "s"),
    ]


@pytest.mark.parametrize(("last", "message"), [("🙂" * 16_384, "Row 3, column 'text'"), ("a", "Row 4 does not fit")])
def test_xlsx_limits_name_the_row_and_keep_those_before(tmp_path, monkeypatch, last, message):
    monkeypatch.setattr(writers, "_XLSX_ROWS", 4)
    rows = [{"text": text} for text in ("a" * 32_767, "b", last, "c")]
    with pytest.raises(UserError, match=rf"{message}.*\.jsonl"):
        write(tmp_path / "out.xlsx", rows)
    assert with_pandas(tmp_path / "out.partial.xlsx") == rows[: 3 if last == "a" else 2]


@pytest.mark.parametrize(
    ("early", "late", "expected"),
    [
        (None, "007", None),
        (1, 2.5, None),
        (Number("1.50"), 2, None),
        ([], [0.5], None),
        ([{"role": "user", "n": None}], [{"role": "tool", "n": 1}], None),
        (Decimal("1.50"), Decimal("12345.678"), None),
        (datetime.date(2024, 1, 2), None, None),
        (b"\xff", b"", None),
        (7, "007", ["7", "007"]),
        (True, 1.5, ["true", "1.5"]),
        (2**60 + 1, 0.5, [str(2**60 + 1), "0.5"]),
        (1, 10**30, ["1", str(10**30)]),
        (0.5, Number("0.12345678901234567890"), ["0.5", "0.12345678901234567890"]),
        ("a", b"\xff", ["a", "/w=="]),
        ("ab", ["a", "b"], ["ab", '["a", "b"]']),
        ({"a": 1}, {"b": 2}, ['{"a": 1}', '{"b": 2}']),
        ({}, None, ["{}", None]),
    ],
)
@pytest.mark.parametrize("before", [1, 600])
def test_a_parquet_column_is_typed_if_every_row_fits_and_else_text(tmp_path, notices, early, late, expected, before):
    path = write(tmp_path / "out.parquet", [{"value": early}] * before + [{"value": late}])
    first, last = expected or (early, late)
    assert parquet.read_table(path)["value"].to_pylist() == [first] * before + [last]
    assert len(notices) == bool(expected)
    assert len(read_back(path)) == len(with_pandas(path)) == before + 1


@pytest.mark.parametrize("error", [KeyboardInterrupt, UserError])
@pytest.mark.parametrize("kind", FORMATS)
def test_a_stop_keeps_the_rows_so_far_and_those_of_an_earlier_try(tmp_path, notices, kind, error):
    def rows(count):
        yield from ({"text": f"row {number}"} for number in range(count))
        assert not path.exists()
        raise error

    path = tmp_path / f"out.{kind}"
    for count in (0, 3, 2):
        with pytest.raises(error):
            write(path, rows(count), ["text"])
    kept = {file.name: len(read_back(file)) for file in tmp_path.iterdir()}
    assert kept == {f"out.partial.{kind}": 3, f"out.partial-2.{kind}": 2}
    assert len(notices) == 2 and f"(3) are in {tmp_path}/out.partial.{kind}" in notices[0]


@pytest.mark.parametrize("kind", FORMATS)
def test_no_rows_give_a_file_without_rows(tmp_path, kind):
    assert with_pandas(write(tmp_path / f"out.{kind}", [], ["text", "prediction"])) == []


def test_a_file_that_appears_meanwhile_is_not_replaced(tmp_path):
    def rows():
        yield {"text": "a"}
        (tmp_path / "out.jsonl").write_text("theirs")

    with pytest.raises(UserError, match="exists"):
        write(tmp_path / "out.jsonl", rows(), ["text"])
    assert (tmp_path / "out.jsonl").read_text() == "theirs"
    assert json.loads((tmp_path / "out.partial.jsonl").read_text()) == {"text": "a"}


@pytest.mark.parametrize("kind", FORMATS)
def test_memory_does_not_grow_with_the_rows(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(writers, "_BATCH_BYTES", 1 << 16)
    write(tmp_path / f"imports.{kind}", [{"text": "a"}])
    tracemalloc.start()
    write(tmp_path / f"out.{kind}", ({"text": f"{number:10000}"} for number in range(1000)), ["text"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000, "the rows have 10 MB"


def test_a_bad_output_is_refused(tmp_path):
    (tmp_path / "full.csv").write_text("a")
    (tmp_path / "folder.csv").mkdir()
    refused = {
        "a.txt": r"\.parquet",
        "a.json": r"\.jsonl",
        "a": "must end",
        "full.csv": "exists",
        "folder.csv": "exists",
    }
    for name, message in (refused | {"full.csv/a.csv": "Cannot write", "a" * 250 + ".csv": "Cannot write"}).items():
        with pytest.raises(UserError, match=message):
            check_output(tmp_path / name)
    (tmp_path / "empty.NDJSON").touch()
    check_output(tmp_path / "empty.NDJSON")
    assert len(list(tmp_path.iterdir())) == 3


def test_the_check_needs_no_torch():
    script = "import sys, hftrain.prediction.writers; assert not {'torch', 'pyarrow', 'openpyxl'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
