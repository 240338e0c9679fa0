"""Find the row of a table that names its columns, and put the cells below it under those names."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from typing import TypeVar

from hftrain.errors import UserError
from hftrain.readers.decoding import UNDECODED, is_undecoded
from hftrain.readers.limits import MAX_ROW_CHARACTERS, TOO_LONG
from hftrain.readers.notices import excerpt, warn_once
from hftrain.readers.options import ColumnNames, plain_name
from hftrain.records import Row, RowError

SAMPLE_ROWS = 50
MAX_SAMPLE_ROWS = 10_000  # With the blank ones.
_LONGEST_NAME = 200
_CAPTION = re.compile(r"^#|:$|\w \d{4}\b")
_RULE = re.compile(r"[\s:]*(---|===)[-=+:\s]*")
_T = TypeVar("_T")
_NO_HEADER = (
    "this looks like data, and not like the names of the columns. Add a first line that names them, such as "
    "prompt,completion or text,label. If these are the names, say which is which in data.columns."
)
_TWO_HEADERS = (
    "this may name the columns, but so may {}. Delete what is above the header, or name its columns in data.columns."
)


@dataclass
class TableRow:
    """One of a table's first rows, as a candidate for its header."""

    index: int
    cells: list[str]
    """The cells that are not empty."""
    width: int = 0
    """The number of columns up to the last of those cells."""
    known: int = 0
    """How many cells are column names that hftrain, the task or `data.columns` knows."""
    configured: int = 0
    """How many are named in `data.columns`."""
    doubt: str = ""
    """Why the row, though chosen, cannot be trusted to be the header."""


def first_rows(rows: Iterable[_T], is_blank: Callable[[_T], object]) -> list[_T]:
    """The rows in which to look for the header. Blank ones do not count."""
    sample, filled = [], 0
    for row in islice(rows, MAX_SAMPLE_ROWS):
        sample.append(row)
        if (filled := filled + (not is_blank(row))) == SAMPLE_ROWS:
            break
    return sample


def find_header(table: list[list[str]], names: ColumnNames) -> TableRow:
    """The header among a table's first rows: the first row, unless it is a title."""
    known = names.usual | names.configured
    rows = []
    for index, cells in enumerate(table):
        if filled := {column: cell.strip() for column, cell in enumerate(cells, 1) if cell.strip()}:
            words = {plain_name(cell) for cell in filled.values() if len(cell) < _LONGEST_NAME}
            counts = len(words & known), len(words & names.configured)
            rows.append(TableRow(index, [*filled.values()], max(filled), *counts))
    if not rows:
        return TableRow(0, [])
    best, rival = _choose(rows)
    if rival:
        return replace(rival, doubt=_TWO_HEADERS.format(excerpt(", ".join(best.cells))))
    is_data = not best.configured and _looks_like_data(table[best.index], table[best.index + 1 :], known)
    return replace(best, doubt=_NO_HEADER) if is_data else best


def _choose(rows: list[TableRow]) -> tuple[TableRow, TableRow | None]:
    """The likeliest header, and a later row that is just as likely. One known name, such as `user`, may be a value."""
    usual = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    best, rival = next(row for row in rows if len(row.cells) >= min(usual, 2)), None
    best = rows[0] if rows[0].known else best
    for at, row in enumerate(rows[1:], 1):
        above, after_gap = rows[:at], row.index - rows[at - 1].index > 1
        is_configured = row.known >= 2 and row.configured > max(other.configured for other in above)
        is_wider = row.known > 0 and after_gap and len(row.cells) > len(best.cells) == 1
        is_likelier = row.known > best.known or is_wider
        if is_configured or (is_likelier and best.known < 2 and _are_titles(above, row, rows[at + 1 :])):
            best, rival = row, None
        elif row.known > best.known and not rival and _is_rival(best, row, after_gap):
            rival = row
    below = next((row for row in rows if row.index > best.index), None)
    is_second_header = below and best.known and not best.configured and _has_only_names(below)
    if below and is_second_header and {*map(plain_name, below.cells)} != {*map(plain_name, best.cells)}:
        return best, below
    return best, rival


def _has_only_names(row: TableRow) -> bool:
    return row.known == len(row.cells) > 1


def _are_titles(above: list[TableRow], header: TableRow, below: list[TableRow]) -> bool:
    """Whether the rows above a candidate for the header are plainly a title, and not a table."""
    after_gap = header.index - above[-1].index > 1
    if len(header.cells) > 1 and all(len(row.cells) == 1 and not row.configured for row in above):
        # A known name at the top may instead head a single column, whose cells have commas in them.
        return not above[0].known or (after_gap and len(above) == 1)
    if any(row.known and (len(row.cells) > 1 or len(header.cells) == 1) for row in above):
        return False
    # A title may be as wide as the table. Several rows that do not start like one may be a table of their own.
    is_caption = len(above) <= 5 and any(map(_CAPTION.search, above[0].cells))
    if (len(above) == 1 and _has_only_names(header)) or (is_caption and header.known >= 2):
        return True
    # A blank row sets a title apart, unless the table has blank rows between all of its rows.
    is_set_apart = after_gap and (not below or below[0].index == header.index + 1)
    if len(header.cells) == 1:
        are_phrases = len(above) <= 3 and all(" " in row.cells[0] for row in above)
        return all(len(row.cells) == 1 for row in above + below[:1]) and (
            is_set_apart or are_phrases or header.configured > 0
        )
    width = header.width if header.known >= 2 else min(header.width, max((row.width for row in below), default=0))
    return all(row.width < width for row in above) or (is_set_apart and header.known >= 2)


def _is_rival(best: TableRow, row: TableRow, after_gap: bool) -> bool:
    """Whether a row below the likeliest header looks so much like one that the user has to choose."""
    if best.configured or best.known >= 2:
        return False
    if best.known:
        return (after_gap and row.known == len(row.cells)) or len(best.cells) == 1
    return row.known >= 2 or len(row.cells) == len(best.cells) == 1


def _looks_like_data(first: list[str], below: list[list[str]], known: frozenset[str]) -> bool:
    """Whether a table has no header. Its first row then reads like the others."""
    rest = [row for row in below if row != first]
    columns = [
        (cell.strip(), [row[at].strip() for row in rest if at < len(row)]) for at, cell in enumerate(first) if cell
    ]
    familiar = [(cell, values) for cell, values in columns if plain_name(cell) in known]
    has_sentence = any(re.search(r" .*[.?!]$|( .*){4}|[。？！]", cell[:_LONGEST_NAME]) for cell, _ in columns)
    if not familiar:
        return has_sentence or any(cell in values and not cell.isdigit() for cell, values in columns)
    if len(familiar) == len(columns):
        return False
    # The known names are values if they recur, or if they stand among other single words, beside a sentence.
    return all(
        cell in values or (has_sentence and any(values) and all(re.fullmatch(r"[\w-]*", value) for value in values))
        for cell, values in familiar
    )


def named_rows(
    rows: Iterable[tuple[str, list[str]]], header: TableRow, known: ColumnNames, ragged: bool = False
) -> Iterator[Row | RowError]:
    """The rows below the header, from each row's place and cells. Rows of a `ragged` table may end early."""
    rows = iter(rows)
    titles = [text for _, cells in islice(rows, header.index) if (text := " ".join(cells).strip())]
    top, first = next(((place, cells) for place, cells in rows if any(map(str.strip, cells))), ("", []))
    if not first:
        return
    if header.doubt:
        raise UserError(f"{top}: {header.doubt}")
    names = _column_names(top, first)
    if titles:
        more = f" and {len(titles) - 1} more" if len(titles) > 1 else ""
        warn_once(f"{top} names the columns. The title above it is left out: {excerpt(titles[0])}{more}.")
    if not header.known:
        warn_once(f"{top} is taken for the names of the columns. If it is data, add a line of names above it.")
    unnamed = [column for column, name in enumerate(names) if not name]
    plain = _plain_names(first)
    # For speed, a row is compared with the header only if its first letters are those of a column name.
    starts = {name.strip().casefold()[:4] for name in ("", *first, *known.usual)}
    notices: dict[str, str] = {}  # Where each was first due, so that it is given once.
    is_below_header = True

    def tell(place: str, notice: str) -> None:
        warn_once(f"{notices.setdefault(notice, place)} {notice}")

    for place, cells in rows:
        words = _plain_names(cells) if cells and cells[0].strip()[:4].casefold()[:4] in starts else []
        was_below_header, is_below_header = is_below_header, words == plain
        if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
            yield RowError(place, TOO_LONG)
        elif not (joined := "".join(cells)) or joined.isspace():
            continue
        elif cells == first or words == plain:  # Files that were joined repeat their header.
            tell(place, "repeats the header. Such rows are left out.")
        elif words and sorted(words) == sorted(plain):
            # Not a row to skip: the rows below it would be read under the wrong names.
            raise UserError(f"{place}: it repeats the header in another order. Start a file of its own with this row.")
        elif was_below_header and len(names) > 1 and all(map(_RULE.fullmatch, filter(None, cells))):
            tell(place, "underlines the header. Such rows are left out.")
        elif is_undecoded(joined):
            yield RowError(place, UNDECODED)
        elif "".join(cells[len(names) :]).strip() or (len(cells) < len(names) and not ragged):
            remedy = "Name the column." if ragged else 'Put "quotes" around a cell that has a separator or line break.'
            yield RowError(place, f"it has {len(cells)} cells, but the header has {len(names)}. {remedy}")
        else:
            if len(words) == header.known == len(names) > 1 and len(known.usual.intersection(words)) == len(words):
                tell(place, "looks like another header, but is read as data. If it is one, start a new file with it.")
            for column in [column for column in unnamed if "".join(cells[column : column + 1]).strip()]:
                unnamed.remove(column)
                warn_once(f"{top}: column {column + 1} has no name, so it is left out: {excerpt(cells[column])}, ...")
            yield place, {name: cell for name, cell in zip_longest(names, cells, fillvalue="") if name}


def _plain_names(cells: list[str]) -> list[str]:
    names = [plain_name(cell[:_LONGEST_NAME]) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _column_names(place: str, cells: list[str]) -> list[str]:
    if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
        raise UserError(f"{place}: {TOO_LONG}")
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    if is_undecoded("".join(names)):
        raise UserError(f"{place}: {UNDECODED}")
    for name, count in Counter(map(plain_name, filter(None, names))).items():
        if count > 1:
            raise UserError(f"{place}: two columns are named '{name}'. The first row must name each column once.")
    return names
