"""JSON Lines, JSON arrays and runs of JSON objects, with numbers kept as they were written."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from hftrain.data.decoding import TOO_LONG, UNDECODED, bounded_lines, is_undecoded
from hftrain.data.limits import MAX_NESTING, MAX_ROW_CHARACTERS
from hftrain.data.records import BadRow, Row, RowError, is_message
from hftrain.errors import UserError

_WRAPPERS = ("data", "rows", "examples", "records", "items", "train")
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels."
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_CHUNK = 1 << 20
_SPACE = re.compile(r"\s*")


class Number(float):
    """A float that remembers its spelling, such as 1.50."""

    text: str

    def __new__(cls, text: str) -> "Number":
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


@dataclass
class Bookmark:
    """Where to start in a JSON Lines file, and then how far it has been read. Other formats leave it alone."""

    position: int = 0
    line: int = 0
    file: IO[str] | None = None

    def tell(self) -> tuple[int, int]:
        return (self.file.tell(), self.line) if self.file and not self.file.closed else (0, 0)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        keys = [key for key, _ in pairs]
        raise BadRow(f"the key '{max(values, key=keys.count)}' appears twice in one object. Keep one.")
    return values


_DECODER = json.JSONDecoder(parse_float=Number, object_pairs_hook=_object, strict=False)


def parse(text: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise BadRow(f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}).") from None
    except ValueError as error:
        raise BadRow(f"it is not valid JSON ({error}).") from None
    except RecursionError:
        raise BadRow(_TOO_DEEP) from None
    _check(value, text)
    return value


def as_written(value: Any) -> str:
    """The JSON text of a value, with its keys in order and its numbers as they were spelt."""
    if isinstance(value, Number):
        return value.text
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_written(key)}: {as_written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_written, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)


def read_json(file: IO[str], name: str, head: str, bookmark: Bookmark) -> Iterator[Row | RowError]:
    # The second line decides too, so that a broken first line is one bad row and not a broken file.
    lines = [line for line in head.split("\n", 50) if line.strip()][:2]
    whole = [line.startswith("{") and line.rstrip().endswith("}") for line in lines]
    if len(lines) == 2 and any(whole) and not lines[0].lstrip().startswith("["):
        return _read_lines(file, name, bookmark)
    return _Values(file, name).rows()


def _read_lines(file: IO[str], name: str, bookmark: Bookmark) -> Iterator[Row | RowError]:
    file.seek(bookmark.position)
    bookmark.file = file
    for line in bounded_lines(file, name, bookmark.line + 1):
        bookmark.line += 1
        if line := line.strip():
            place = f"{name}, line {bookmark.line}"
            try:
                yield place, _as_row(parse(line.removesuffix(",")))
            except BadRow as cause:
                yield RowError(place, cause)


class _Values:
    """Reads the values of a JSON file one at a time, so that a large array is never in memory at once."""

    def __init__(self, file: IO[str], name: str) -> None:
        self.file, self.name = file, name
        self.buffer, self.at, self.line = "", 0, 1

    def rows(self) -> Iterator[Row | RowError]:
        alone = True
        while start := self._peek():
            if start == "[" and not self._at_chat():
                yield from self._array()
                continue
            row = self._row(f"{self.name}, line {self.line}")
            alone = alone and not self._peek()
            if isinstance(row, RowError) or not alone or not (wrapped := _wrapped_rows(row[1])):
                yield row
            else:
                yield from ((f"{self.name}, item {number}", values) for number, values in enumerate(wrapped, 1))

    def _at_chat(self) -> bool:
        """Whether the array that starts here is one chat, and not a list of rows."""
        if len(self.buffer) - self.at < _CHUNK:
            self._fill()
        first = _SPACE.match(self.buffer, self.at + 1).end()  # type: ignore[union-attr]
        try:
            return is_message(_DECODER.raw_decode(self.buffer, first)[0])
        except (BadRow, ValueError, RecursionError):
            return False

    def _array(self) -> Iterator[Row | RowError]:
        self._advance(self.at + 1)
        number = 0
        while self._peek() != "]":
            number += 1
            yield self._row(f"{self.name}, line {self.line} (item {number})")
            if self._peek() == ",":
                self._advance(self.at + 1)
            elif self._peek() != "]":
                raise UserError(f"{self.name}, line {self.line}: expected ',' or ']'. Is the file cut off?")
        self._advance(self.at + 1)

    def _row(self, place: str) -> Row | RowError:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.at)
                break
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                if cut_short and len(self.buffer) - self.at > MAX_ROW_CHARACTERS:
                    raise UserError(f"{place}: {TOO_LONG}") from None
                if not (cut_short and self._fill()):
                    line = self.line + self.buffer.count("\n", self.at, error.pos)
                    cause = error.msg.removesuffix(" at")
                    raise UserError(f"{self.name}, line {line}: it is not valid JSON ({cause}).") from None
            except (BadRow, ValueError) as cause:
                raise UserError(f"{place}: {cause}") from None
            except RecursionError:
                raise UserError(f"{place}: {_TOO_DEEP}") from None
        text = self.buffer[self.at : end]
        self._advance(end)
        try:
            _check(value, text)
            return place, _as_row(value)
        except BadRow as cause:
            return RowError(place, cause)

    def _peek(self) -> str:
        while True:
            self._advance(_SPACE.match(self.buffer, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.buffer) or not self._fill():
                return self.buffer[self.at : self.at + 1]

    def _advance(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.at, to)
        self.at = to

    def _fill(self) -> bool:
        more = self.file.read(_CHUNK)
        if more:
            self.buffer, self.at = self.buffer[self.at :] + more, 0
        return bool(more)


def _as_row(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return {"messages": value}
    raise BadRow('a row must be a JSON object, such as {"prompt": "...", "completion": "..."}.')


def _wrapped_rows(values: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of a file such as {"version": 1, "data": [...]}."""
    for key in _WRAPPERS:
        rows = values.get(key)
        if isinstance(rows, list) and all(isinstance(row, dict) and "role" not in row for row in rows):
            return rows
    return []


def _check(value: Any, text: str) -> None:
    if len(text) > MAX_ROW_CHARACTERS:
        raise BadRow(TOO_LONG)
    if is_undecoded(text):
        raise BadRow(UNDECODED)
    if text.count("{") + text.count("[") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            inner = (
                item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
            )
            level = [child for children in inner for child in children if isinstance(child, dict | list)]
        if level:
            raise BadRow(_TOO_DEEP)
    if _SURROGATE_ESCAPE.search(text) and is_undecoded(as_written(value)):
        raise BadRow("it has half of a surrogate pair, such as an emoji that was cut in two. Remove it.")
