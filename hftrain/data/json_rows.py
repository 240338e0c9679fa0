"""JSON Lines, JSON arrays and runs of JSON objects, with numbers kept as they were written."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from hftrain.data.decoding import UNDECODED, bounded_lines, is_undecoded
from hftrain.data.limits import (
    MAX_BLANK_CHARACTERS,
    MAX_BLANK_LINES,
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    MAX_SKIPPED_CHARACTERS,
    TOO_BLANK,
    TOO_DEEP,
    TOO_LONG,
)
from hftrain.data.notices import listed, warn_once
from hftrain.data.records import BadRow, Row, RowError, is_message
from hftrain.errors import UserError

_WRAPPERS = ("data", "rows", "examples", "records", "items", "train")
_MAX_VALUES_BEFORE_ROWS = 200_000
_NOT_WRAPPED = f'{TOO_LONG} If it is a list of rows, start the file with [ or with {{"data": [.'
_OPEN_WRAPPER = re.compile(rf'"({"|".join(_WRAPPERS)})"\s*:\s*\[?$')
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
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise BadRow(f"the key '{key}' appears twice in one object. Keep one.")
    return values


_DECODER = json.JSONDecoder(parse_float=Number, object_pairs_hook=_object, strict=False)


def parse(text: str) -> Any:
    if len(text) > MAX_ROW_CHARACTERS:
        raise BadRow(TOO_LONG)
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise BadRow(f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}).") from None
    except ValueError as error:
        raise BadRow(f"it is not valid JSON ({error}).") from None
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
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
    lines = [line.rstrip() for line in head.lstrip("\n").split("\n", 50) if line.strip()][:2]
    whole = [line.startswith("{") and line.endswith("}") for line in lines]
    opens_list = lines[0].lstrip().startswith("[") or _OPEN_WRAPPER.search(lines[0][-100:])
    if len(lines) == 2 and any(whole) and not opens_list:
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

    def __init__(self, file: IO[str], name: str, line: int = 1) -> None:
        self.file, self.name = file, name
        self.buffer, self.at, self.line = "", 0, line

    def rows(self) -> Iterator[Row | RowError]:
        if self._peek() == "{":
            yield from self._first_object()
        while start := self._peek():
            if start == "[" and not is_message(self._first_item()):
                yield from map(self._row, self._items())
            else:
                yield self._row(self._place())

    def _first_object(self) -> Iterator[Row | RowError]:
        """A row, or the rows of a file such as {"version": 1, "data": [...]}."""
        place, line = self._place(), self.line
        if self._decode(place, MAX_ROW_CHARACTERS) is None:
            yield from self._wrapped(_WRAPPERS)
            return
        value, text = self._take(place)
        key = next((key for key in _WRAPPERS if _are_rows(value.get(key))), None)
        if key and not self._peek():
            self._tell_unused(key, [other for other in value if other != key])
            yield from _Values(io.StringIO(text), self.name, line)._wrapped((key,))
        else:
            yield _checked_row(place, value, text)

    def _wrapped(self, wrappers: tuple[str, ...]) -> Iterator[Row | RowError]:
        """The rows under the first of these keys that has any. The object's other values are passed over."""
        place, found, others, passed = self._place(), None, [], 0
        self._peek()
        for _ in self._members("}"):
            key = self._key()
            has_rows = self._peek() == "[" and _are_rows([self._first_item()])
            if has_rows and not found and key in wrappers:
                found = key
                yield from map(self._row, self._items())
                continue
            others.append(key)
            # A list of objects, such as another split, need not fit in memory.
            for value_place in self._items() if has_rows else [self._place()]:
                self._take(value_place)
                passed += 1
                if not found and passed > _MAX_VALUES_BEFORE_ROWS:
                    raise UserError(f"{place}: {_NOT_WRAPPED}")
        if not found:
            yield RowError(place, _NOT_WRAPPED)
        elif self._peek():
            raise UserError(f"{place}: {TOO_LONG}")
        else:
            self._tell_unused(found, others)

    def _key(self) -> str:
        key, _ = self._take(self._place())
        if not isinstance(key, str) or self._peek() != ":":
            raise UserError(f"{self._place()}: it is not valid JSON (expected a key and ':').")
        self._advance(self.at + 1)
        return key

    def _tell_unused(self, key: str, others: list[str]) -> None:
        if others:
            hint = " data.system gives every row a system prompt." if "system" in others else ""
            warn_once(f"{self.name}: the rows are those under '{key}'. Not used: {listed(others)}.{hint}")

    def _first_item(self) -> Any:
        """The first item of the array that starts here, if it can be read."""
        if len(self.buffer) - self.at < _CHUNK:
            self._fill(_CHUNK)
        offset = _SPACE.match(self.buffer, self.at + 1).end() - self.at  # type: ignore[union-attr]
        try:
            found = self._decode("", MAX_SKIPPED_CHARACTERS, offset)
        except UserError:
            return None
        return found and found[0]

    def _items(self) -> Iterator[str]:
        """The place of each item of the array that starts here. The caller takes the item."""
        return (f"{self._place()} (item {number})" for number in self._members("]"))

    def _members(self, closing: str) -> Iterator[int]:
        self._advance(self.at + 1)
        number = 0
        while self._peek() != closing:
            number += 1
            yield number
            if self._peek() == ",":
                self._advance(self.at + 1)
            elif self._peek() != closing:
                raise UserError(f"{self._place()}: expected ',' or '{closing}'. Is the file cut off?")
        self._advance(self.at + 1)

    def _row(self, place: str) -> Row | RowError:
        return _checked_row(place, *self._take(place))

    def _take(self, place: str) -> tuple[Any, str]:
        """The value that starts here, and its text."""
        if (found := self._decode(place, MAX_SKIPPED_CHARACTERS)) is None:
            raise UserError(f"{place}: {TOO_LONG}")
        value, end = found
        text = self.buffer[self.at : end]
        self._advance(end)
        return value, text

    def _decode(self, place: str, limit: int, offset: int = 0) -> tuple[Any, int] | None:
        """The value that starts here and where it ends, without moving on. None if it is longer than the limit."""
        while True:
            size, failure = len(self.buffer) - self.at, None
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.at + offset)
            except json.JSONDecodeError as error:
                failure, end = error, len(self.buffer) if error.msg.startswith("Unterminated") else error.pos
            except (BadRow, ValueError) as cause:
                raise UserError(f"{place}: {cause}") from None
            except RecursionError:
                raise UserError(f"{place}: {TOO_DEEP}") from None
            if end - self.at > limit:
                return None
            # Near the buffer's end, the value may only be cut short. Doubling keeps the time linear.
            if end > len(self.buffer) - 16 and self._fill(max(_CHUNK, min(size, limit + 32 - size))):
                continue
            if failure is None:
                return value, end
            line = self.line + self.buffer.count("\n", self.at, failure.pos)
            raise UserError(f"{self.name}, line {line}: it is not valid JSON ({failure.msg.removesuffix(' at')}).")

    def _place(self) -> str:
        return f"{self.name}, line {self.line}"

    def _peek(self) -> str:
        line, blank = self.line, 0
        while True:
            end = _SPACE.match(self.buffer, self.at).end()  # type: ignore[union-attr]
            blank += end - self.at
            self._advance(end)
            if blank > MAX_BLANK_CHARACTERS or self.line - line > MAX_BLANK_LINES:
                raise UserError(f"{self.name}, line {line}: {TOO_BLANK}")
            if self.at < len(self.buffer) or not self._fill(_CHUNK):
                return self.buffer[self.at : self.at + 1]

    def _advance(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.at, to)
        self.at = to

    def _fill(self, characters: int) -> bool:
        more = self.file.read(characters)
        if more:
            self.buffer, self.at = self.buffer[self.at :] + more, 0
        return bool(more)


def _checked_row(place: str, value: Any, text: str) -> Row | RowError:
    try:
        _check(value, text)
        return place, _as_row(value)
    except BadRow as cause:
        return RowError(place, cause)


def _as_row(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return {"messages": value}
    raise BadRow('a row must be a JSON object, such as {"prompt": "...", "completion": "..."}.')


def _are_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(i, dict) and not is_message(i) for i in value)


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
            raise BadRow(TOO_DEEP)
    if _SURROGATE_ESCAPE.search(text) and is_undecoded(as_written(value)):
        raise BadRow("it has half of a surrogate pair, such as an emoji that was cut in two. Remove it.")
