"""Measure a workbook's XML in bounded memory first, since openpyxl would load a cell of any size."""

from dataclasses import dataclass, field
from typing import IO
from xml.parsers import expat

from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import column_index_from_string, get_column_letter, range_boundaries
from openpyxl.xml.constants import SHARED_STRINGS

from hftrain.errors import UserError
from hftrain.readers.limits import MAX_BLANK_LINES, MAX_ROW_CHARACTERS, MAX_SKIPPED_CHARACTERS, TOO_LONG
from hftrain.readers.notices import warn_once

_CHUNK = 1 << 20
# Every cell up to the last row and column is visited, so a stray value far away costs as much as a full sheet.
_MAX_EMPTY_CELLS = 5_000_000
_EMPTY_CELLS_FOR_EACH_FILLED = 100


class _TooLong(Exception):
    """A row or a shared string is over the limit."""


@dataclass
class Survey:
    """Where a sheet's values are, and what in it cannot be read as it is shown."""

    place: str
    cells: int = 0
    first_row: int = 0
    last_row: int = 0
    last_column: int = 0
    unsaved_formula: str = ""
    merged: list[str] = field(default_factory=list)

    def allowed_cells(self) -> int:
        return max(_MAX_EMPTY_CELLS, _EMPTY_CELLS_FOR_EACH_FILLED * self.cells)

    def check(self) -> None:
        if self.unsaved_formula:
            raise UserError(
                f"{self.place}, cell {self.unsaved_formula}: it is a formula with no saved value. Open and save the "
                "workbook in a spreadsheet program; if the cell is text that starts with =, use CSV."
            )
        if self.last_row * self.last_column > self.allowed_cells() or self.last_row > MAX_BLANK_LINES + self.cells:
            raise UserError(
                f"{self.place}: its {self.cells:,} values are spread up to column {get_column_letter(self.last_column)}"
                f" and row {self.last_row}. Delete the stray cells, or copy the table to a new sheet."
            )
        for cells in self.merged:
            _, top, _, bottom = range_boundaries(cells)
            if top != bottom and top != self.first_row:
                warn_once(f"{self.place}: only the first row of merged cells, such as {cells}, has their value.")
                break


def survey_sheets(file: IO[bytes], name: str) -> dict[str, Survey]:
    book = ExcelReader(file, read_only=True, keep_links=False)
    book.read_manifest()
    book.read_workbook()
    strings, long_string = _Scan("si"), None
    try:
        if entry := book.package.find(SHARED_STRINGS):
            strings.run(book.archive.open(entry.PartName[1:]))
    except _TooLong:
        long_string = str(strings.items - 1)
    surveys = {}
    for sheet, link in book.parser.find_sheets():
        scan = _SheetScan(Survey(f"{name}, sheet {sheet.name}"), long_string)
        try:
            if link.target in book.valid_files:
                scan.run(book.archive.open(link.target))
        except _TooLong:
            raise UserError(f"{scan.survey.place}, cell {scan.cell()}: {TOO_LONG}") from None
        surveys[sheet.name] = scan.survey
    if long_string is not None:
        raise UserError(f"{name}, shared string {long_string}: {TOO_LONG}")
    return surveys


class _Scan:
    """Parses one XML file, and stops at the first item (a row, or a shared string) that is too long."""

    def __init__(self, item: str) -> None:
        self.item, self.items, self.characters = item, 0, 0
        self.tag = ""  # In xlsx, `c` is a cell, `t` text, `v` a value, `f` a formula and `si` a shared string.

    def run(self, xml: IO[bytes]) -> None:
        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler, parser.CharacterDataHandler = self.start, self.text
        parser.EndElementHandler = self.end
        items = item_bytes = 0
        while chunk := xml.read(_CHUNK):
            parser.Parse(chunk)
            items, item_bytes = self.items, (item_bytes + len(chunk) if items == self.items else 0)
            if item_bytes > 2 * MAX_SKIPPED_CHARACTERS:  # Tags and white space, which `text` does not count.
                raise _TooLong

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        self.tag = tag.rpartition(":")[2]
        if self.tag == self.item:
            self.items, self.characters = self.items + 1, 0

    def text(self, text: str) -> None:
        if self.tag in ("t", "v", "f"):
            self.characters += len(text)
            if self.characters > MAX_ROW_CHARACTERS:
                raise _TooLong

    def end(self, tag: str) -> None:
        self.tag = ""


class _SheetScan(_Scan):
    def __init__(self, survey: Survey, long_string: str | None) -> None:
        """`long_string` is the index of a shared string that is too long, so that its cell can be named."""
        super().__init__("row")
        self.survey, self.long_string = survey, long_string
        self.row, self.column, self.tags = 0, 0, 0
        self.kind, self.value, self.is_formula = "n", "", False

    def cell(self) -> str:
        return f"{get_column_letter(min(max(self.column, 1), 16_384))}{self.row}"

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        super().start(tag, attributes)
        self.tags += 1
        if self.items > MAX_BLANK_LINES + 2 * self.survey.cells or self.tags > self.survey.allowed_cells():
            raise UserError(
                f"{self.survey.place}: it has millions of empty rows or cells. Copy the table to a new workbook."
            )
        if self.tag == "c":
            letters = attributes.get("r", "").rstrip("0123456789")
            self.column = column_index_from_string(letters) if letters else self.column + 1
            self.kind, self.value, self.is_formula = attributes.get("t", "n"), "", False
        elif self.tag == "row":
            self.row, self.column = int(float(attributes.get("r", self.row + 1))), 0
        elif self.tag == "f":
            self.is_formula = True
        elif self.tag in ("mergeCell", "hyperlink"):  # They follow the last row, and may be as many as the rows.
            self.items += 1
            self.survey.merged += [attributes["ref"]] if self.tag == "mergeCell" else []

    def text(self, text: str) -> None:
        super().text(text)
        if self.tag in ("t", "v"):
            self.value += text

    def end(self, tag: str) -> None:
        self.tag = ""
        if (self.value or self.is_formula) and tag.rpartition(":")[2] == "c":
            survey = self.survey
            if self.kind == "s" and self.value == self.long_string:
                raise _TooLong
            if not self.value and self.kind == "n":
                survey.unsaved_formula = survey.unsaved_formula or self.cell()
            survey.cells += 1
            survey.first_row = survey.first_row or self.row
            survey.last_row, survey.last_column = max(survey.last_row, self.row), max(survey.last_column, self.column)
