"""Read one file as rows. Its content says what it is; its extension only settles what the content leaves open."""

import json
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from hftrain.config.data import ReadOptions
from hftrain.data.decoding import TOO_LONG, UNDECODED, bounded_lines, is_undecoded, open_bytes, open_text
from hftrain.data.json_rows import Bookmark, read_json
from hftrain.data.limits import MAX_ROW_CHARACTERS
from hftrain.data.records import Row, RowError
from hftrain.data.tables import find_layout, read_delimited, read_workbook
from hftrain.errors import UserError

DOCUMENT_SUFFIXES = {".txt", ".text", ".md", ".markdown", ".rst"}
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".psv"}
ROW_SUFFIXES = _JSON_SUFFIXES | _TABLE_SUFFIXES | {".xlsx", ".xlsm", ".parquet", ".arrow"}
_UNSUPPORTED = {
    b"\xd0\xcf\x11\xe0": "an old .xls or a password-protected workbook. Save it as .xlsx or CSV",
    b"%PDF": "a PDF. Extract its text first",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it first",
    b"version https://git-lfs": "a Git LFS pointer. Run 'git lfs pull' to get the data",
}
_DOCUMENT_CHARACTERS = 1_000_000


def suffix(name: str) -> str:
    return Path(re.sub(r"\.(gz|bz2|xz)$", "", name.lower())).suffix


def read_file(
    path: Path, options: ReadOptions, name: str | None = None, bookmark: Bookmark | None = None
) -> Iterator[Row | RowError]:
    name = name or str(path)
    try:
        with open_bytes(path) as file:
            start = file.read(32)
            file.seek(0)
            for magic, what in _UNSUPPORTED.items():
                if start.startswith(magic):
                    raise UserError(f"{name} is {what}.")
            if start.startswith(b"PK\x03\x04"):
                yield from read_workbook(file, name, options)
            elif start.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
                yield from _read_arrow(file, name, start)
            else:
                yield from _read_text(path, name, options, bookmark or Bookmark())
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"Cannot read {name}: {error}. Check that the file is whole and readable.") from error


def _read_text(path: Path, name: str, options: ReadOptions, bookmark: Bookmark) -> Iterator[Row | RowError]:
    with open_text(path, options.encoding) as file:
        head = file.read(1 << 18)
    if head[:1000].count("\0") > 3:
        raise UserError(f"{name} is not text, JSON, CSV, xlsx, Parquet or Arrow. If it is text, set data.encoding.")
    if not head.strip():
        return
    kind = options.format or _kind(name, head, options)
    with open_text(path, options.encoding) as file:
        if kind == "json":
            yield from read_json(file, name, head, bookmark)
        elif kind == "table":
            yield from read_delimited(file, name, head, options)
        else:
            yield from _read_documents(file, name, by_line=kind == "lines")


def _kind(name: str, head: str, options: ReadOptions) -> str:
    ending = suffix(name)
    if re.match(r'\s*(\[\s*)*\{\s*"', head):
        return "json"
    if ending in _TABLE_SUFFIXES or options.delimiter:
        return "table"
    if ending in DOCUMENT_SUFFIXES - {".txt"}:
        return "text"
    layout = find_layout(head, options)
    if layout.known >= 2 and (layout.regular > 0.5 or layout.header == 0):
        return "table"
    if ending in _JSON_SUFFIXES:
        return "json"
    if re.match(r"\s*<(!doctype html|html)", head, re.IGNORECASE):
        raise UserError(
            f"{name} is a web page, not data. Link to the raw file, or set data.format=text to train on it."
        )
    # Tabs on every line make a table even when its names are unknown: as a document it would be a silent misread.
    tabbed = layout.delimiter == "\t" and layout.width > 1 and layout.regular == 1 and head[0] != "\t"
    return "table" if tabbed or (ending in ROW_SUFFIXES) else "text"


def _read_documents(file: IO[str], name: str, by_line: bool) -> Iterator[Row | RowError]:
    """A file is one document. A huge one is divided at line ends, which bounds the tokenizer's memory."""
    lines: list[str] = []
    size, first = 0, 1
    for number, line in enumerate(bounded_lines(file, name), 1):
        if is_undecoded(line):
            yield RowError(f"{name}, line {number}", UNDECODED)
        elif by_line:
            if line.strip():
                yield f"{name}, line {number}", {"text": line.removesuffix("\n")}
        else:
            lines.append(line)
            size += len(line)
            if size > _DOCUMENT_CHARACTERS:
                yield f"{name}, line {first}", {"text": "".join(lines)}
                lines, size, first = [], 0, number + 1
    if lines:
        yield f"{name}, line {first}", {"text": "".join(lines)}


def _read_arrow(file: IO[bytes], name: str, start: bytes) -> Iterator[Row | RowError]:
    import pyarrow as pa
    import pyarrow.parquet

    try:
        if start.startswith(b"PAR1"):
            parquet = pyarrow.parquet.ParquetFile(file)
            schema, batches = parquet.schema_arrow, parquet.iter_batches(256, use_threads=False)
        elif start.startswith(b"ARROW1"):
            table = pa.ipc.open_file(file)
            schema, batches = table.schema, map(table.get_batch, range(table.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
            schema = batches.schema
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        classes = {key: dict(enumerate(kind["names"])) for key, kind in features.items() if _is_class_label(kind)}
        number = 0
        for batch in batches:
            for values in batch.to_pylist():
                number += 1
                values |= {key: names.get(values[key]) for key, names in classes.items() if key in values}
                if any(isinstance(value, str) and len(value) > MAX_ROW_CHARACTERS for value in values.values()):
                    yield RowError(f"{name}, row {number}", TOO_LONG)
                else:
                    yield f"{name}, row {number}", {key: _without_nulls(value) for key, value in values.items()}
    except (pa.ArrowException, ValueError) as error:
        raise UserError(f"Cannot read {name}: {error}") from error


def _is_class_label(feature: Any) -> bool:
    return isinstance(feature, dict) and feature.get("_type") == "ClassLabel"


def _without_nulls(value: Any) -> Any:
    """Arrow gives every nested object the keys of all of them, with nulls that the user never wrote."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value
