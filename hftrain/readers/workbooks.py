"""Excel workbooks. Every cell is text, as it is shown."""

import datetime
import decimal
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import IO, Any

import openpyxl

from hftrain.errors import UserError
from hftrain.readers.headers import find_header, first_rows, named_rows
from hftrain.readers.notices import listed, warn_once
from hftrain.readers.options import FileOptions, TypedCell, plain_name
from hftrain.readers.workbook_survey import Survey, survey_sheets
from hftrain.records import Row, RowError

# How Excel writes a control character, such as a tab, and the `_` of text that only looks like this.
_ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f]|005F|FFF[EF])_")


class _Error(str):
    """What a formula that failed shows, such as #N/A."""


def read_workbook(file: IO[bytes], name: str, options: FileOptions) -> Iterator[Row | RowError]:
    try:
        surveys = survey_sheets(file, name)
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        filled = [sheet for sheet in book.worksheets if surveys[sheet.title].cells]
        tables = {}
        for sheet in filled:
            if sheet.title == options.sheet or (options.sheet is None and sheet.sheet_state == "visible"):
                rows = _sheet_rows(sheet, surveys[sheet.title], _typed if options.keeps_cell_types else _cell_text)
                sample = first_rows(rows, lambda row: not row[1])
                header = find_header([cells for _, cells in sample], options.names)
                tables[sheet.title] = header, chain(sample, rows)
        titles = [title for title, (header, _) in tables.items() if header.known] or list(tables)
        if len(titles) != 1:
            raise UserError(
                f"{name}: name the sheet to read with data.sheet=NAME. It has: {', '.join(book.sheetnames)}."
            )
        (title,) = titles
        surveys[title].check()
        if options.sheet is None and (others := [sheet.title for sheet in filled if sheet.title != title]):
            warn_once(f"{name}: the sheet '{title}' is read, and not {listed(others)}. data.sheet chooses one.")
        header, rows = tables[title]
        named = named_rows(rows, header, options.names, ragged=True)
        yield from (_without_errors(row, options.names.used) for row in named)
    except UserError:
        raise
    except Exception as error:  # openpyxl lets through whatever its zip and XML readers raise.
        raise UserError(
            f"{name} is not a readable .xlsx workbook ({error}). If it is an archive, unpack it."
        ) from error


def _without_errors(row: Row | RowError, used: frozenset[str]) -> Row | RowError:
    if not isinstance(row, RowError):
        for column, text in row[1].items():
            if isinstance(text, _Error) and plain_name(column) in used:
                return RowError(row[0], f"'{column}' has the error {text}. Correct the formula, or type the value.")
    return row


def _sheet_rows(sheet: Any, survey: Survey, read: Callable[[Any], str]) -> Iterator[tuple[str, list[str]]]:
    # The size that a sheet records may be too small, which would hide rows, or span a million empty ones.
    rows = sheet.iter_rows(min_row=survey.first_row, max_row=survey.last_row, min_col=1, max_col=survey.last_column)
    for number, row in enumerate(rows, survey.first_row):
        cells = list(map(read, row))
        while cells and not cells[-1]:
            cells.pop()
        yield f"{survey.place}, row {number}", cells


def _typed(cell: Any) -> str:
    if cell.value is None or isinstance(cell.value, str):
        return _cell_text(cell)
    typed = TypedCell(_cell_text(cell))
    typed.value, typed.number_format = cell.value, cell.number_format
    return typed


def _cell_text(cell: Any) -> str:
    """What the spreadsheet shows, for the number formats that people type into; dates are ISO 8601."""
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return _Error(value)
    if isinstance(value, str):
        value = _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value.replace("_x000D_\r\n", "\n"))
        return value.replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        return str(value)
    if shown := re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%?)", cell.number_format):
        return _formatted(value, *shown.groups(""))
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _formatted(value: float, grouped: str, digits: str, decimals: str, percent: str) -> str:
    """Excel keeps 15 digits, rounds a half away from zero, and pads the number without its sign."""
    number = decimal.Decimal(f"{value:.15g}" if isinstance(value, float) else value) * (100 if percent else 1)
    width = len(digits) + len(decimals) + bool(decimals)
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        text = f"{abs(number):0{width}{',' if grouped else ''}.{len(decimals)}f}"
    return f"{'-' if number < 0 and text.strip('0.,') else ''}{text}{percent}"
