"""Rows as files of each format."""

import csv
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet

PAIRS = [
    ("Empty return?", "None"),
    ("Sodium; symbol, please", "NA"),
    ("Agent\nnumber", "007"),
    ('Größe "groß"?', "1.50"),
    ("Café | date", "2024-01-02"),
]


def table(rows=PAIRS, header=("prompt", "completion"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def objects(rows=PAIRS):
    return [{"prompt": prompt, "completion": completion} for prompt, completion in rows]


def lines(rows=PAIRS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in objects(rows))


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append([cell[0] if isinstance(cell, tuple) else cell for cell in row])
            for column, cell in enumerate(row, 1):
                if isinstance(cell, tuple):
                    sheet.cell(sheet.max_row, column).number_format = cell[1]
    book.save(file := io.BytesIO())
    return file.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def arrow(rows):
    with pa.ipc.new_file(file := io.BytesIO(), rows.schema) as writer:
        writer.write_table(rows)
    return file.getvalue()
