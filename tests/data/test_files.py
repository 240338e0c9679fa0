"""Files as people save them give the rows that were typed, or an error that names the place."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import random
import subprocess
import sys
import zipfile
from functools import partial
from itertools import islice
from pathlib import Path

import openpyxl
import pyarrow as pa
import pytest
from xopen import zstd

from hftrain.config.data import DataConfig
from hftrain.data.sources import read_records
from hftrain.errors import UserError
from hftrain.readers.files import read_file
from hftrain.readers.json_rows import Bookmark
from hftrain.readers.limits import MAX_NESTING
from hftrain.rows.file_options import file_options
from tests.data.saved import PAIRS, arrow, lines, objects, parquet, table, workbook

CASES = Path(__file__).parents[3] / "shared/cases/inputs"


TEXTS = {
    "csv": table(),
    "tabs": table(delimiter="\t"),
    "semicolons": table(delimiter=";"),
    "bars": table(delimiter="|"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "header case": table(header=(" Prompt ", "COMPLETION")),
    "title": 'Answers, "final, March\n,\n\n' + table(),
    "sep line": "sep=;\n" + table(delimiter=";"),
    "blank rows": table([(), *PAIRS[:2], ("", ""), *PAIRS[2:], ()]),
    "index column": table([(i, *pair) for i, pair in enumerate(PAIRS)], ("", "prompt", "completion")),
    "trailing separator": table([(*pair, "") for pair in PAIRS], ("prompt", "completion", "")),
    "many blank lines first": "\n" * 60 + table(),
    "preamble": "Exported,today\nBy,me\n\n" + table(),
    "joined": table(PAIRS[:2]) + table(PAIRS[2:]),
    "joined in another case": table(PAIRS[:2]) + table(PAIRS[2:], ("Prompt", " COMPLETION")),
    "underlined header": table([("------", "----------"), *PAIRS]),
    "title as wide as the table": "Support chats, all of them\n" + table(),
    "comments": "# exported 2024, by Ann, v2\n# do not edit, please\n" + table(),
    "title and many blank rows": "Title,\n" + ",\n" * 60 + table(),
    "like bzip2": "BZh9 chats\n" + table(),
    "json lines": lines(),
    "json array": json.dumps(objects(), ensure_ascii=False),
    "indented array": json.dumps(objects(), ensure_ascii=False, indent=2),
    "indented objects": "\n".join(json.dumps(row, indent=1) for row in objects()),
    "wrapped": json.dumps({"version": 1, "data": objects()}),
    "indented wrapper": json.dumps({"data": objects(), "more": {"a": [1]}}, indent=1),
    "wrapper whose last row is alone on a line": '{"samples": [' + ",\n".join(lines(PAIRS).splitlines()) + "\n]}",
    "wrapper with a row on each line": '{"data": [\n' + ",".join(lines().splitlines(keepends=True)) + "]}",
}


@pytest.mark.parametrize("kind", TEXTS)
def test_every_way_of_saving_gives_the_same_rows(pairs, kind):
    text = TEXTS[kind]
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"):
        assert pairs(text.encode(encoding), "a.csv") == PAIRS, encoding
    for ending in ("\r\n", "\r"):
        assert pairs(text.replace("\n", ending), "b.csv") == PAIRS
    for name in ("c.csv.gz", "c.jsonl", "c.txt", "c.xlsx", "c.tsv", "c"):
        assert pairs(text, name) == PAIRS, name
    for compress in (gzip.compress, bz2.compress, partial(bz2.compress, compresslevel=1), lzma.compress, zstd.compress):
        assert pairs(compress(text.encode()), "d.csv") == PAIRS


@pytest.mark.parametrize(
    ("encoding", "question", "answer"),
    [
        ("cp1252", "¿Cuántos años tiene el niño?", "Mañana cumplirá diez"),
        ("cp1252", "Où est le café ?", "C’est très près d’ici – à côté"),
        ("cp1252", "Price?", "£3"),
        ("cp1252", "Café?", "déjà vu, où, là"),
        *(("cp1252", "Say it", text) for text in ("Chi è? È Marco", "naïve", "Où est la gare?", "50¢", "Più tardi")),
        ("cp1250", "Kde je nádraží?", "Běžte rovně, pak doleva přes řeku"),
        ("cp1254", "İstasyon nerede?", "Düz gidin, sağa dönün, karşınızda"),
        ("cp1255", "מה בירת צרפת?", "בירת צרפת היא פריז"),
        ("cp949", "한국의 수도는 어디입니까", "한국의 수도는 서울입니다"),
        ("gbk", "中国的首都是哪里", "中国的首都是北京"),
        ("utf-8", "bad \ufffd one", "two \ufffd"),
        ("utf-8", "\x1b(B~{", "a\0é"),
        ("cp1252", "Não é verdade?", "As informações estão corretas"),
        ("cp1250", "Gdzie jest najbliższy urząd pocztowy?", "Proszę iść prosto, później skręcić w lewo, był tam"),
        ("cp1251", "Какая столица России?", "Столица России это Москва"),
        ("cp1253", "Ποια είναι η πρωτεύουσα της Ελλάδας;", "Η πρωτεύουσα είναι η Αθήνα"),
        ("cp932", "日本の首都はどこですか", "日本の首都は東京です"),
    ],
)
def test_code_pages(pairs, encoding, question, answer):
    assert pairs(table([(question, answer)]).encode(encoding), "a.csv") == [(question, answer)]


def test_a_code_page_that_shows_late_or_is_named(pairs):
    rows = [("q", "a" * 100_000)] * 12 + [("Größe?", "3 €")]
    assert pairs(table(rows).encode("cp1252"), "a.csv") == rows
    assert pairs(table([("ž", "ř")]).encode("cp1250"), "b.csv", encoding="cp1250") == [("ž", "ř")]


@pytest.mark.parametrize("at", [(1 << 20) - 1, 1 << 20, 3_000_000])
def test_utf8_that_shows_late_or_across_a_chunk(pairs, at):
    rows = [("q", "a" * (at - len("prompt,completion\nq,")) + "é")]
    assert pairs(table(rows), "a.csv") == rows


def test_a_guess_is_announced_and_a_mark_outranks_the_setting(pairs, told):
    pairs(table().encode("cp1252"), "a.csv")
    assert len(told) == 1 and "Größe" in told[0] and "data.encoding" in told[0]
    assert pairs(table().encode("utf-8-sig"), "b.csv", encoding="cp1250") == PAIRS
    assert len(told) == 1


def test_json_values_are_text_as_written(pairs):
    values = ["4", "1.50", "1e3", "true", '{"b": 1.0, "a": [2, null]}']
    assert pairs("".join(f'{{"prompt": "q", "completion": {value}}}\n' for value in values)) == [
        ("q", v) for v in values
    ]


def test_quotes_and_spaces_in_tables(pairs):
    stray = 'prompt\tcompletion\n"Hello is how\tyes\nA 12" pizza?\tlarge\n'
    assert pairs(stray, "a.tsv") == [('"Hello is how', "yes"), ('A 12" pizza?', "large")]
    assert pairs('prompt,completion\n"a,b\n', "a.csv", quotes=False) == [('"a', "b")]
    assert pairs('prompt, completion\na, "b, c"\n', "a.csv") == [("a", "b, c")]
    assert pairs("prompt,completion\n a ,  b\n", "a.csv") == [(" a ", "  b")]


def test_a_value_that_looks_like_a_column_name_is_not_a_header(pairs):
    columns = {"prompt": "left", "completion": "right"}
    assert pairs("left,right\nquestion,answer\n", "a.csv", columns=columns) == [("question", "answer")]


def test_workbooks_read_as_they_are_shown(pairs):
    cells = [(7, "000"), (1.5, "0.00"), 4, 0.1 + 0.2, (0.25, "0%"), datetime.date(2024, 1, 2), True, "None"]
    rows = [["A title"], [], [None, "Question", "Answer"], *([None, "q", cell] for cell in cells)]
    shown = ["007", "1.50", "4", "0.3", "25%", "2024-01-02", "TRUE", "None"]
    assert pairs(workbook(Notes=[["see next"]], Data=rows), "a.csv") == [("q", text) for text in shown]
    two = workbook(A=rows, B=[["prompt", "completion"], ["b", "c"]])
    with pytest.raises(UserError, match=r"data\.sheet"):
        pairs(two, "a.xlsx")
    assert pairs(two, "a.xlsx", sheet="B") == [("b", "c")]


def test_parquet_gains_no_keys(read, pairs):
    assert pairs(parquet(objects()), "a.parquet") == PAIRS
    tools = [[{"name": "f", "x": 1}], [{"name": "g", "y": 2}]]
    rows = [{"prompt": "q", "completion": "a", "tools": entry} for entry in tools]
    assert [record.tools for record in read(parquet(rows), "a.parquet")] == tools


def test_documents(read):
    prose = "# Notes\n\nA question, an answer.\n[1] See {this}.\n"
    for name in ("a.txt", "a.md"):
        assert [record.text for record in read(prose, name)] == [prose]
    assert [record.text for record in read("one\n\ntwo\n", "a.txt", format="lines")] == ["one", "two"]
    book = "a line of a long book\n" * 100_000
    pieces = [record.text for record in read(book, "a.txt")]
    assert len(pieces) == 3 and "".join(pieces) == book


def test_a_long_cell_and_an_array_longer_than_the_buffer(pairs):
    rows = [(f"q{i}", 'a"\n' * 100_000) for i in range(6)]
    assert pairs(table(rows), "a.csv") == pairs(json.dumps(objects(rows), indent=1)) == pairs(lines(rows)) == rows


GOOD = '{"prompt": "a", "completion": "b"}\n'
BROKEN = {
    "extra cell": ("a.csv", "prompt,completion\nhi,Hello, world\n", "line 2: it has 3 cells"),
    "missing cell": ("a.csv", 'Title\nprompt,completion\n"a\nb",c\nd\n', "line 5: it has 1 cells"),
    "open quote": ("a.csv", 'prompt,completion\na,b\n"c,d\ne,f\n', "line 3: a quote"),
    "paired stray quotes": ("a.tsv", "prompt\tcompletion\n" + '"a\nb"\tc\n"d\te\nf"\tg\n', "line 4: a quote joins"),
    "a tab after a line break": ("a.tsv", table([("q", "Ages:\nAnn\t3")], delimiter="\t").strip(), "data.quotes=true"),
    "header in another order": (
        "a.csv",
        table([("a", "b"), ("Completion", "prompt")]),
        "line 3: it repeats the header",
    ),
    "two columns of one name": ("a.csv", "prompt,Prompt,completion\na,b,c\n", "line 1: two columns"),
    "cut line": ("a.jsonl", GOOD + GOOD[:20], "line 2: it is not valid JSON"),
    "cut first line": ("a.jsonl", GOOD[:20] + "\n" + GOOD, "line 1: it is not valid JSON"),
    "cut array": ("a.json", f"[\n{GOOD},{GOOD}", "line 4: expected"),
    "doubled key": ("a.jsonl", GOOD + '{"prompt": "a", "prompt": "b"}', "line 2: the key 'prompt'"),
    "half an emoji": ("a.jsonl", GOOD + '{"text": "\\ud83d"}', "line 2: it has half"),
    "bad byte": ("a.jsonl", lines().encode() + b'{"text": "\xff"}', "line 6: it has bytes"),
    "not an object": ("a.jsonl", GOOD + "5", "line 2: a row must be"),
    "deep": (
        "a.jsonl",
        GOOD + '{"a":' * (MAX_NESTING + 1) + "1" + "}" * (MAX_NESTING + 1),
        "line 2: the row is nested",
    ),
    "very deep": ("a.json", '{"a":' * 100_000, "line 1: the row is nested"),
    "cut gzip": ("a.jsonl.gz", gzip.compress(lines().encode())[:-12], "Cannot read"),
    **{
        f"damaged {library.__name__}": (
            "a.jsonl",
            library.compress(lines().encode())[:12] + b"\xff" * 200,
            "Cannot read",
        )
        for library in (gzip, bz2, lzma, zstd)
    },
    "cut wrapper": ("a.json", f'{{"data": [\n{GOOD},{GOOD}', "line 4: it is not valid JSON"),
    "two Arrow columns of one name": ("a.arrow", arrow(pa.table([["a"], ["b"]], ["text", "text"])), "two columns"),
    "cut parquet": ("a.parquet", parquet(objects())[:-20], "Cannot read"),
    "cut workbook": ("a.xlsx", workbook(A=[["a"]])[:-40], "not a readable"),
    "old workbook": ("a.xls", b"\xd0\xcf\x11\xe0" + bytes(40), "Save it as .xlsx"),
    "web page": ("a", "<!DOCTYPE html><p>Sign in", "web page"),
}


@pytest.mark.parametrize("kind", BROKEN)
def test_broken_files_name_the_place_and_the_cause(read, kind):
    name, content, message = BROKEN[kind]
    with pytest.raises(UserError) as error:
        read(content, name)
    assert name in str(error.value) and message in str(error.value)


def test_skipping_is_opt_in(pairs):
    assert pairs(GOOD + "oops\n" + GOOD, skip_bad_rows=True) == [("a", "b")] * 2


def test_random_cells_survive_every_format(pairs):
    rng = random.Random(0)
    pieces = [*"ab,;|\t\"'\n\\{}[]é東 ", "None", "007", "prompt"]
    for _ in range(150):
        cell = lambda: "x" + "".join(rng.choices(pieces, k=rng.randint(0, 8)))  # noqa: E731
        rows = [(cell(), cell()) for _ in range(rng.randint(1, 4))]
        assert pairs(lines(rows)) == rows
        assert pairs(table(rows, delimiter=rng.choice(",;|")), "a.csv") == rows
        assert pairs(table(rows, delimiter="\t"), "a.tsv", quotes=True) == rows


def test_random_tab_separated_cells_are_right_or_refused(pairs):
    rng, refused = random.Random(0), 0
    for _ in range(400):
        cell = lambda: "x" + "".join(rng.choices(["a", "\t", "\n", '"', "\nb\t"], k=rng.randint(0, 2)))  # noqa: E731
        rows = [(cell(), cell()) for _ in range(rng.randint(1, 2))]
        try:
            assert pairs(table(rows, delimiter="\t"), "a.tsv") == rows
        except UserError as error:
            assert "data.quotes=true" in str(error)
            refused += 1
    assert 0 < refused < 200


def test_a_quoted_table_whose_sample_ends_inside_a_cell(pairs):
    with pytest.raises(UserError, match=r"line 2: .*data\.quotes=true"):
        pairs(table([("q", "def f():\n\t" + "x" * 1000)] * 300, delimiter="\t"), "a.tsv")


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
@pytest.mark.parametrize(("edge", "rule"), [("|", "---|---"), ("|", ":-|-:"), ("", "--- | ---")])
def test_a_markdown_table(pairs, name, edge, rule):
    rows = ["Prompt | Completion", rule, ' "a" b  | c \\| d ', " - | - "]
    assert pairs("".join(f"{edge}{row}{edge}\n" for row in rows), name) == [('"a" b', "c | d"), ("-", "-")]


def test_a_workbook_rounds_as_excel_does(pairs):
    cells = {(0.125, "0.00"): "0.13", (2.675, "0.00"): "2.68", (12.5, "0"): "13", (-12.5, "0"): "-13"}
    cells |= {(0.285, "0%"): "29%", (-7, "000"): "-007", (-0.001, "0.00"): "0.00", (1234.5, "#,##0"): "1,235"}
    rows = [["A title"], *[[]] * 60, ["prompt", "completion"], *(["q", cell] for cell in cells)]
    assert pairs(workbook(A=rows), "a.xlsx") == [("q", text) for text in cells.values()]


def test_an_error_in_a_cell_that_is_used_makes_a_bad_row(pairs):
    content = workbook(A=[["prompt", "completion", "check"], ["a", "b", "#REF!"], ["c", "#N/A"]])
    with pytest.raises(UserError, match="row 3: 'completion' has the error #N/A"):
        pairs(content, "a.xlsx")
    assert pairs(content, "a.xlsx", skip_bad_rows=True) == [("a", "b")]


def test_damaged_files_raise_only_user_errors(read):
    rng = random.Random(0)
    chat = {"messages": [{"role": "assistant", "weight": 0, "tool_calls": [{"name": "f", "arguments": "{}"}]}]}
    samples = [text.encode() for text in (*TEXTS.values(), json.dumps(chat), '{"input_ids": [1, 2], "labels": [1, 2]}')]
    samples += [gzip.compress(samples[0]), parquet(objects()), workbook(A=[["prompt", "completion"], ["a", "b"]])]
    refused = 0
    for _ in range(800):
        content = bytearray(rng.choice(samples))
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(content) + 1)
            content[at : at + rng.choice([0, 1, 5, 999])] = rng.choices(b'",\n{}[]\t\x00\xff\\1', k=rng.randint(0, 2))
        try:
            read(bytes(content), rng.choice(["a.csv", "a.json", "a.txt"]))
        except UserError:
            refused += 1
    assert 100 < refused < 800


@pytest.mark.skipif(not CASES.is_dir(), reason="needs the shared cases")
def test_the_shared_cases():
    for name, case in json.loads((CASES / "expected.json").read_text())["files"].items():
        records = read_records(DataConfig(train=str(CASES / name)))
        if "error_naming" in case:
            with pytest.raises(UserError, match=case["error_naming"]):
                list(records)
        else:
            turns = [turn["content"] for record in records for turn in record.messages if turn["role"] != "system"]
            assert turns == [text for pair in case["pairs"] for text in pair], name


def test_a_bad_file_is_refused_before_the_libraries_are_imported(tmp_path):
    (tmp_path / "a.csv").write_text("left,right\na,b\n")
    code = (
        "import sys; from hftrain.cli.main import main\n"
        "try: main(['inspect', 'model.name=x/y', 'data.train=a.csv'])\n"
        "finally: print({'torch', 'transformers', 'datasets'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "set()\n")
    assert "data.columns.prompt=left data.columns.completion=right" in done.stderr


def test_a_formula_with_no_saved_value_is_not_an_empty_cell(pairs):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in (["question", "input", "answer"], ["a", "=1+1", "b"]):
        book.active.append(row)
    book.save(file)
    with pytest.raises(UserError, match="cell B2: it is a formula"):
        pairs(file.getvalue(), "a.xlsx")

    # As Excel saves a formula whose value is the empty text.
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(saved := io.BytesIO(), "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b'<c r="B2"', b'<c r="B2" t="str"'))
    assert pairs(saved.getvalue(), "a.xlsx") == [("a", "b")]


@pytest.mark.parametrize("library", [gzip, bz2, lzma, zstd])
def test_a_compressed_file_is_read_on_from_a_bookmark(tmp_path, library):
    (path := tmp_path / "a.jsonl").write_bytes(library.compress(lines(PAIRS * 500).encode()))
    rows = read_file(path, file_options(DataConfig()), bookmark=(bookmark := Bookmark()))
    assert len(list(islice(rows, 2001))) == 2001
    rest = read_file(path, file_options(DataConfig()), bookmark=Bookmark(*bookmark.tell()))
    assert [values for _, values in rest] == objects(PAIRS * 500)[2001:]
