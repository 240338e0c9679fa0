"""Write rows as JSON Lines, CSV, TSV, xlsx or Parquet, in flat memory. Nothing here imports torch."""

import base64
import csv
import datetime
import io
import math
import os
import pickle
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, TextIO

from hftrain.console import log
from hftrain.errors import UserError
from hftrain.readers.json_rows import Number, as_written
from hftrain.readers.options import TypedCell
from hftrain.runs.folder import sync

Rows = Iterable[dict[str, Any]]
Batches = Callable[[int], Iterator[list[Any]]]
"""Gives all rows from the start, in lists of up to this many."""

_BATCH_BYTES = 1 << 22
_FORMULA_START = re.compile(r"[\t\r]|\s*[-=+@－＝＋＠]")
_SIGNED_NUMBER = re.compile(r" *[-+][\d.,]*(\d[eE][-+]?\d+)?%?", re.ASCII)
_XLSX_ROWS, _XLSX_COLUMNS, _XLSX_CHARACTERS, _XLSX_DIGITS = 1_048_576, 16_384, 32_767, 15
_OTHER_FORMAT = "Give --output a name that ends in .csv, .jsonl or .parquet."


def check_output(path: Path) -> None:
    """Refuse a file that could not be written, or would replace one with content. Creates its folder."""
    if path.suffix.lower() not in _WRITERS:
        raise UserError(f"--output {path}: the name must end in one of {', '.join(_WRITERS)}, which picks the format.")
    try:
        if path.exists() and (not path.is_file() or path.stat().st_size):
            raise UserError(f"--output {path} exists. Remove it, or choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        (trial := _partial_path(path)).touch()
        trial.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another place with --output.") from error


def write_rows(rows: Rows, columns: list[str], path: Path | None, stdout: TextIO) -> None:
    """`path` appears only when it is whole. After an error or Ctrl-C, the rows so far are in NAME.partial.EXT."""
    if path is None:
        for row in rows:
            stdout.write(json_line(row))
            stdout.flush()
        return
    check_output(path)
    unfinished, written = _partial_path(path), 0

    def counted() -> Rows:
        nonlocal written
        known = set(columns)
        for row in rows:
            if not known.issuperset(row):
                raise ValueError(f"Row {written + 1:,} has keys that are no column: {row.keys() - known}")
            yield row
            written += 1

    try:
        _WRITERS[path.suffix.lower()](counted(), columns, unfinished)
        sync(unfinished)
        check_output(path)  # Another program may have written it meanwhile.
        unfinished.replace(path)
    except BaseException:
        if not written:
            unfinished.unlink(missing_ok=True)
        elif unfinished.exists():
            log.warning("%s was not finished. The rows so far (%s) are in %s.", path, f"{written:,}", unfinished)
        raise


def _partial_path(path: Path) -> Path:
    """A name that is not in use, so that the rows of an earlier try are kept."""
    names = chain(["partial"], (f"partial-{number}" for number in count(2)))
    return next(free for name in names if not (free := path.with_suffix(f".{name}{path.suffix}")).exists())


def _for_json(value: Any) -> Any:
    """With Parquet's own types as JSON's: dates in ISO 8601, bytes in Base64, and decimals with all their digits."""
    if isinstance(value, dict):
        return {str(key): _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_for_json(item) for item in value]
    if isinstance(value, Decimal):
        return Number(f"{value:f}")
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return value if isinstance(value, str | int | float | None) else str(value)


def _as_text(value: Any) -> str | None:
    """Text as it is, and any other value as JSON."""
    value = _for_json(value)
    return value if isinstance(value, str | None) else as_written(value)


def json_line(row: dict[str, Any]) -> str:
    return as_written(_for_json(row)) + "\n"


def _looks_like_formula(text: str) -> bool:
    return bool(_FORMULA_START.match(text)) and not _SIGNED_NUMBER.fullmatch(text)


def _write_lines(lines: Iterable[str], path: Path) -> None:
    whole = 0
    try:
        with path.open("wb") as file:
            for line in lines:
                file.write(line.encode())
                file.flush()
                whole = file.tell()
    finally:
        os.truncate(path, whole)  # A full disk may have cut the last line.


def _writejson_lines(rows: Rows, columns: list[str], path: Path) -> None:
    _write_lines(map(json_line, rows), path)


def _write_delimited(delimiter: str, rows: Rows, columns: list[str], path: Path) -> None:
    guarded: set[str] = set()

    def cell(column: str, value: Any) -> str | None:
        text = _as_text(value)
        if not text or isinstance(value, float) or not _looks_like_formula(text):
            return text
        if column not in guarded:
            guarded.add(column)
            notice = "Column '%s': text that a spreadsheet would run as a formula gets a ' in front. %s"
            log.warning(notice, column, "In .xlsx, .jsonl and .parquet it stays as it is.")
        return "'" + text

    def line(row: dict[str, Any]) -> str:
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerow(cell(name, row.get(name)) for name in columns)
        return text.getvalue()

    header = "\ufeff" + line({name: name for name in columns})  # Without this mark, Excel does not read UTF-8.
    _write_lines(chain([header], map(line, rows)), path)


def _write_at_the_end(write: Callable[[Batches, Path], None], rows: Iterable[Any], path: Path) -> None:
    """For a format that is valid only once it is closed. The rows wait in a temporary file until they end or fail."""
    with tempfile.TemporaryFile(dir=path.parent) as waiting:
        end = 0

        def batches(size: int) -> Iterator[list[Any]]:
            waiting.seek(0)
            while (start := waiting.tell()) < end:
                batch: list[Any] = []
                while len(batch) < size and waiting.tell() < min(end, start + _BATCH_BYTES):
                    batch.append(pickle.load(waiting))
                yield batch

        try:
            for row in rows:
                end += waiting.write(pickle.dumps(row))
            write(batches, path)
        except BaseException:
            try:
                write(batches, path)
            except BaseException:
                path.unlink(missing_ok=True)
                raise
            raise


def _write_xlsx(rows: Rows, columns: list[str], path: Path) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    # Excel writes what XML cannot hold as _x001B_, so text that looks like that needs its `_` escaped too.
    carriage_return = "" if openpyxl.LXML else r"\r"  # Only lxml writes it so that XML keeps it.
    special = re.compile(rf"[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff{carriage_return}]|_(?=x[0-9A-Fa-f]{{4}})")

    def checked(number: int, row: dict[str, Any]) -> list[Any]:
        """It is checked as it comes, so that no more rows are predicted in vain."""
        if number >= _XLSX_ROWS:
            raise UserError(f"Row {number:,} does not fit: an xlsx sheet ends there. {_OTHER_FORMAT}")
        values = [_for_json(row.get(name)) for name in columns]
        for at, value in enumerate(values):
            if value is not None and not (isinstance(value, TypedCell) or _is_xlsx_number(value)):
                values[at] = text = special.sub(lambda found: f"_x{ord(found[0]):04X}_", _as_text(value) or "")
                if len(text.encode("utf-16-le")) > 2 * _XLSX_CHARACTERS:
                    raise UserError(
                        f"Row {number:,}, column '{columns[at]}': an xlsx cell holds at most {_XLSX_CHARACTERS:,} "
                        f"characters. {_OTHER_FORMAT}"
                    )
        return values

    def cell(sheet: Any, value: Any) -> Any:
        if isinstance(value, TypedCell):
            made = WriteOnlyCell(sheet, value.value)
            made.number_format = value.number_format
            return made
        if not isinstance(value, str | float):
            return value
        # The type is set here, since openpyxl would take `=1` for a formula, and round a float to 16 digits.
        made = WriteOnlyCell(sheet, _as_text(value))
        made.data_type = "s" if isinstance(value, str) else "n"
        if isinstance(value, Number):
            made.number_format = "0." + "0" * len(value.text.partition(".")[2])
        elif isinstance(value, str) and _looks_like_formula(value):
            made.quotePrefix = True  # It stays text also when the cell is edited.
        return made

    def write(batches: Batches, path: Path) -> None:
        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet("predictions")
        for values in chain([header], chain.from_iterable(batches(256))):
            sheet.append([cell(sheet, value) for value in values])
        book.save(path)

    if len(columns) > _XLSX_COLUMNS:
        raise UserError(f"An xlsx sheet holds {_XLSX_COLUMNS:,} columns, not {len(columns):,}. {_OTHER_FORMAT}")
    header = checked(0, {name: name for name in columns})
    _write_at_the_end(write, (checked(number, row) for number, row in enumerate(rows, 1)), path)


def _is_xlsx_number(value: Any) -> bool:
    """Whether a number cell keeps this value, and shows it as it was spelt. Truth values have cells of their own."""
    if isinstance(value, Number):
        return bool(re.fullmatch(r"-?\d+\.\d+", value.text)) and sum(map(str.isdigit, value.text)) <= _XLSX_DIGITS
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int) and abs(value) < 10**_XLSX_DIGITS


def _write_parquet(rows: Rows, columns: list[str], path: Path) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    def widened(kind: pa.DataType | None, values: list[Any]) -> pa.DataType | None:
        """The type that also holds these values unchanged, if there is one."""
        if kind is None:
            return None
        try:
            schemas = [pa.schema({"values": each}) for each in (kind, pa.array(values).type)]
            kind = pa.unify_schemas(schemas, promote_options="permissive").types[0]
            return kind if _is_unchanged(values, pa.array(values, kind).to_pylist()) else None
        except (pa.ArrowException, ArithmeticError, TypeError, ValueError):
            return None

    def write(batches: Batches, path: Path) -> None:
        kinds = dict.fromkeys(columns, pa.null())
        for batch in chain(batches(256), batches(256)):  # Twice, since early rows must fit the type of the late ones.
            kinds = {name: widened(kind, [row.get(name) for row in batch]) for name, kind in kinds.items()}
        # Parquet cannot store an object with no keys.
        as_text = [name for name, kind in kinds.items() if kind is None or "struct<>" in str(kind)]
        for name in as_text:
            log.warning("Column '%s' fits no one Parquet type, so its values are written as text, or as JSON.", name)
        schema = pa.schema(kinds | dict.fromkeys(as_text, pa.string()))
        with parquet.ParquetWriter(path, schema) as writer:
            for batch in batches(16_384):
                converted = [row | {name: _as_text(row.get(name)) for name in as_text} for row in batch]
                writer.write_table(pa.Table.from_pylist(converted, schema))

    _write_at_the_end(write, rows, path)


def _is_unchanged(value: Any, stored: Any) -> bool:
    """Arrow turns true into 1.0 beside a float, rounds long numbers, and gives each object the keys of all."""
    if isinstance(value, dict):
        return value.keys() == stored.keys() and all(_is_unchanged(item, stored[key]) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_unchanged, value, stored))
    if isinstance(value, Number):
        return Decimal(value.text) == Decimal(str(stored))
    are_nan = value != value and stored != stored
    return are_nan or (value == stored and isinstance(value, bool) == isinstance(stored, bool))


# Each leaves a valid file or none, however its rows end.
_WRITERS: dict[str, Callable[[Rows, list[str], Path], None]] = {
    ".jsonl": _writejson_lines,
    ".ndjson": _writejson_lines,
    ".csv": partial(_write_delimited, ","),
    ".tsv": partial(_write_delimited, "\t"),
    ".xlsx": _write_xlsx,
    ".parquet": _write_parquet,
}
