"""CSV, TSV and Excel tables. Every cell is text, as it was typed."""

import csv
import datetime
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO, Any

from hftrain.config.data import ReadOptions
from hftrain.data.decoding import TOO_LONG, UNDECODED, bounded_lines, is_undecoded
from hftrain.data.limits import MAX_ROW_CHARACTERS
from hftrain.data.records import Row, RowError
from hftrain.data.shapes import known_names, plain_name
from hftrain.errors import UserError

csv.field_size_limit(MAX_ROW_CHARACTERS)
_SAMPLE_ROWS = 50


@dataclass
class Layout:
    delimiter: str
    header: int
    """The index of the line that names the columns. What is above it is a title."""
    known: int
    """How many of the names are ones that hftrain or the config knows."""
    width: int
    regular: float
    """The share of the sampled rows that are as wide as the header."""


def find_layout(head: str, options: ReadOptions) -> Layout:
    """The delimiter and header that explain the start of the file best."""
    lines = head.split("\n", _SAMPLE_ROWS)[:_SAMPLE_ROWS]
    layouts = []
    for delimiter in options.delimiter or ",\t;|":
        # Line by line, so that a stray quote in a title cannot swallow the header.
        rows = [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in lines]
        header, known = _find_header(rows, options)
        below = [row for row in _sample(lines[header + 1 :], delimiter) if any(row)]
        regular = sum(len(row) == len(rows[header]) for row in below) / max(len(below), 1)
        layouts.append(Layout(delimiter, header, known, len(rows[header]), regular))
    return max(layouts, key=lambda layout: (layout.known, layout.width > 1, layout.regular, -layout.header))


def read_delimited(file: IO[str], name: str, head: str, options: ReadOptions) -> Iterator[Row | RowError]:
    layout = find_layout(head, options)
    return _under_header(_split_lines(file, name, head, layout, options.quotes))


def read_workbook(file: IO[bytes], name: str, options: ReadOptions) -> Iterator[Row | RowError]:
    import openpyxl

    try:
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        formulas = openpyxl.load_workbook(file, read_only=True)
        sheets = {}
        for sheet in book.worksheets:
            if sheet.title == options.sheet or (options.sheet is None and sheet.sheet_state == "visible"):
                rows = _sheet_rows(sheet, formulas[sheet.title], name)
                if any(map(any, sample := list(islice(rows, _SAMPLE_ROWS)))):
                    sheets[sheet.title] = (*_find_header(sample, options), chain(sample, rows))
        titles = [title for title, (_, known, _) in sheets.items() if known] or list(sheets)
        if len(titles) != 1:
            raise UserError(
                f"{name}: name the sheet to read with data.sheet=NAME. It has: {', '.join(book.sheetnames)}."
            )
        header, _, cells = sheets[titles[0]]
        numbered = ((f"{name}, sheet {titles[0]}, row {number}", row) for number, row in enumerate(cells, 1))
        yield from _under_header(islice(numbered, header, None), ragged=True)
    except UserError:
        raise
    except Exception as error:  # openpyxl lets through whatever its zip and XML readers raise.
        raise UserError(
            f"{name} is not a readable .xlsx workbook ({error}). If it is an archive, unpack it."
        ) from error


def _sheet_rows(values: Any, formulas: Any, name: str) -> Iterator[list[str]]:
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # Some programs record a wrong size, which would hide rows.
    for row, written in zip(values.iter_rows(), formulas.iter_rows(), strict=True):
        for cell, source in zip(row, written, strict=True):
            if source.data_type == "f" and cell.value is None and cell.data_type == "n":
                raise UserError(
                    f"{name}, sheet {values.title}, cell {cell.coordinate}: it is a formula with no saved value. Open "
                    "and save the workbook in a spreadsheet program; if the cell is text that starts with =, use CSV."
                )
        yield [_cell_text(cell) for cell in row]


def _find_header(rows: list[list[str]], options: ReadOptions) -> tuple[int, int]:
    """The index of the header among the first rows, and the number of known names in it."""
    names = known_names(options.columns)
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    known = [len({plain_name(cell) for cell in row if len(cell) < 200} & names) for row in rows]
    for index, count in enumerate(known):
        if count >= 2:
            return index, count
    for index, count in enumerate(known):
        # One known word may be a value, so it counts only where nothing above it is as wide.
        if count and max(filled[:index], default=0) < max(filled[index], 2):
            return index, count
    usual = Counter(count for count in filled if count).most_common(1) or [(0, 0)]
    return next(index for index, count in enumerate(filled) if count >= min(usual[0][0], 2)), 0


def _sample(lines: list[str], delimiter: str) -> list[list[str]]:
    return list(csv.reader(io.StringIO("\n".join(lines)), delimiter=delimiter))


def _quotes_are_text(lines: list[str], layout: Layout) -> bool:
    """Many programs write tab-separated files with no quoting, and then a cell may start with a quote."""
    lines = [line for line in lines if line]
    if layout.delimiter != "\t" or any(line.count("\t") != layout.width - 1 for line in lines):
        return False
    cells = (cell for line in lines for cell in line.split("\t"))
    return any(cell.startswith('"') and not re.fullmatch(r'"(?:[^"]|"")*+"', cell) for cell in cells)


def _split_lines(
    file: IO[str], name: str, head: str, layout: Layout, quotes: bool | None
) -> Iterator[tuple[str, list[str]]]:
    sample = head.split("\n")[layout.header : -1] or head.split("\n")[layout.header :]
    literal = _quotes_are_text(sample, layout) if quotes is None else not quotes
    spaced = [cell[:1] in " " for row in _sample(sample[:2], layout.delimiter) for cell in row[1:]]
    reader = csv.reader(
        islice(bounded_lines(file, name), layout.header, None),
        delimiter=layout.delimiter,
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        skipinitialspace=all(spaced) or (spaced[:1] == [True] and f'{layout.delimiter} "' in head),
        strict=True,
    )
    remedy = 'Close it and double each " inside the cell, or set data.quotes=false if quotes are plain text here.'
    while True:
        place = f"{name}, line {layout.header + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            # Not a row to skip: the quote may have swallowed any number of rows.
            cause = TOO_LONG if "field limit" in str(error) else f"a quote is not closed properly. {remedy}"
            raise UserError(f"{place}: {cause}") from None
        if cells is None:
            return
        if layout.delimiter == "\t" and quotes is None and _spans_whole_rows(cells):
            raise UserError(f"{place}: a quote joins lines that look like rows. Set data.quotes to true or false.")
        yield place, cells


def _spans_whole_rows(cells: list[str]) -> bool:
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and len(cells) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)


def _under_header(rows: Iterable[tuple[str, list[str]]], ragged: bool = False) -> Iterator[Row | RowError]:
    header: list[str] = []
    for place, cells in rows:
        joined = "".join(cells)
        if not joined.strip():
            continue
        if not header:
            header, first = _column_names(place, cells), cells
        elif cells == first:  # Files that were joined repeat their header.
            continue
        elif is_undecoded(joined):
            yield RowError(place, UNDECODED)
        elif len(joined) > MAX_ROW_CHARACTERS:
            yield RowError(place, TOO_LONG)
        elif "".join(cells[len(header) :]).strip() or (len(cells) < len(header) and not ragged):
            remedy = "Name the column." if ragged else 'Put "quotes" around a cell that has a separator or line break.'
            yield RowError(place, f"it has {len(cells)} cells, but the header has {len(header)}. {remedy}")
        else:
            padded = chain(cells, [""] * len(header))
            yield place, {column: cell for column, cell in zip(header, padded, strict=False) if column}


def _column_names(place: str, cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    if is_undecoded("".join(names)):
        raise UserError(f"{place}: {UNDECODED}")
    for name, count in Counter(map(plain_name, filter(None, names))).items():
        if count > 1:
            raise UserError(f"{place}: two columns are named '{name}'. The first row must name each column once.")
    return names


def _cell_text(cell: Any) -> str:
    """What the spreadsheet shows, for the number formats that people type into; dates are ISO 8601."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return value.replace("_x000D_", "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        return str(value)
    if shown := re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%?)", cell.number_format):
        grouped, digits, decimals, percent = shown.groups("")
        width = len(digits) + len(decimals) + bool(decimals)
        return f"{value * (100 if percent else 1):0{width}{',' if grouped else ''}.{len(decimals)}f}{percent}"
    return f"{value:.15g}" if isinstance(value, float) else str(value)
