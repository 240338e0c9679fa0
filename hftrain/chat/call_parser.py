"""Read the tool calls in a reply, by the format of its chat template."""

import contextlib
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from hftrain.chat.call_format import CALL_ID, NAME, OTHER_NAME, CallFormat, call
from hftrain.chat.literals import after_space, read_json, read_literal
from hftrain.chat.reasoning import after_reasoning
from hftrain.records import Function

TextKeys = Collection[Sequence[str]]
"""The function and the key of each argument that is text. Some formats write the text "3" just as the number 3."""
# White space is matched possessively, or a reply of many spaces would take cubic time.
_ANY_NAME = r'[^\n"<>(){}\[\]]{1,200}?'
_PLAIN_NAME = r"[\w.:/-]{1,200}?"
_KEY = r'[^\n"<>]{1,200}?'
_WILD = {NAME: _ANY_NAME, OTHER_NAME: _ANY_NAME, CALL_ID: r"[\w.:-]{0,200}"}
_PIECES = re.compile("|".join([*_WILD, r"\d+", r"\S"]))
_TAG = re.compile(r"<.+>|\[\w+\]")


@dataclass
class Parsed:
    calls: list[Function] = field(default_factory=list)
    text: str = ""
    """What the reply says beside its calls and its reasoning."""
    is_broken: bool = False
    """It began a call that cannot be read."""

    @property
    def shown(self) -> list[Function] | None:
        return None if self.is_broken else self.calls


def _loosely(marker: str | None) -> str:
    """A pattern for the template's text with any spacing, names, ids and call numbers."""
    if marker is None:
        return "(?!)"
    pieces = _PIECES.findall(marker)
    return r"\s*+".join(_WILD.get(piece) or (r"\d+" if piece.isdecimal() else re.escape(piece)) for piece in pieces)


class CallParser:
    def __init__(self, form: CallFormat) -> None:
        self.form, self._is_tagged = form, bool(_TAG.search(form.opening))
        self._read_object = read_json if form.is_json else read_literal
        name = _ANY_NAME if self._is_tagged else _PLAIN_NAME  # Only a tag shows where a name with spaces begins.
        after_key = f"{_loosely(form.after_text_key)}|{_loosely(form.after_key)}"
        follows = {
            "object": "",
            "named": rf"{_loosely(form.after_name)}\s*+\{{",
            "pairs": "|".join(map(_loosely, (form.after_name, form.empty_between, form.empty_closing))),
        }[form.style]
        head = r"\s*+(?=\{)" if form.style == "object" else rf"\s*+{name}(?=\s*+(?:{follows}))"

        def ends(more: str | None, between: str | None, closing: str) -> re.Pattern[str]:
            """What may follow a value: another key, another call, or the end of the calls."""
            last = _loosely(closing) or (r"\Z" if form.style == "pairs" else "")
            key = rf"{_loosely(more)}(?=\s*+{_KEY}\s*+(?:{after_key}))"
            return re.compile(rf"(?P<call>{_loosely(between)}(?={head}))|(?P<end>{last})|(?P<key>{key})")

        self._head = re.compile(head)
        self._opening = re.compile(_loosely(form.opening) + ("" if self._is_tagged else f"(?={head})"))
        self._after_name = re.compile(rf"\s*+{_loosely(form.after_name)}")
        self._key = re.compile(
            rf"\s*+({_KEY})\s*+(?:(?P<text>{_loosely(form.after_text_key)})|{_loosely(form.after_key)})"
        )
        self._after_value = ends(form.after_value if form.style == "pairs" else None, form.between, form.closing)
        self._before_keys = ends(form.after_name, form.empty_between, form.empty_closing)

    def parse(self, reply: str, text_keys: TextKeys = ()) -> Parsed:
        text, parsed = after_reasoning(reply), Parsed()
        said = at = 0
        while at < len(text) and (opening := self._opening.search(text, at)):
            try:
                calls, at = self._read_calls(text, opening.end(), text_keys)
            except (ValueError, RecursionError):
                at = max(opening.end(), opening.start() + 1)
                # With no opening of its own, a call is told from other JSON by its first key.
                is_call = re.match(rf'\s*+\{{\s*+"{re.escape(self.form.name_key)}"', text[opening.end() :])
                parsed.is_broken |= bool(self.form.opening.strip() or (is_call and self._names_arguments(text)))
                continue
            parsed.calls += calls
            parsed.text += text[said : opening.start()]
            said = at
        parsed.text = (parsed.text + text[said:]).strip()
        return parsed

    def _names_arguments(self, text: str) -> bool:
        return f'"{self.form.arguments_key}"' in text

    def _read_calls(self, text: str, at: int, text_keys: TextKeys) -> tuple[list[Function], int]:
        calls = []
        name: Any
        arguments: Any
        while True:
            head = _expect(self._head, text, at)
            name, at = head[0].strip(), head.end()
            if self.form.style == "pairs":
                arguments, end = self._read_pairs(text, at, {key for owner, key in text_keys if owner == name})
            else:
                arguments, at = self._read_object(text, _expect(self._after_name, text, at).end())
                end = _expect(self._after_value, text, at)
            if self.form.style == "object":
                name, arguments = arguments.get(self.form.name_key), arguments.get(self.form.arguments_key)
            calls.append(checked_call(name, arguments))
            if end.lastgroup == "end":
                return calls, end.end()
            at = end.end()

    def _read_pairs(self, text: str, at: int, text_keys: set[str]) -> tuple[dict[str, Any], re.Match[str]]:
        form, end = self.form, _expect(self._before_keys, text, at)
        arguments: dict[str, Any] = {}
        while end.lastgroup == "key":
            key = _expect(self._key, text, end.end())
            if (name := key[1].strip()) in arguments:
                raise ValueError("a key is given twice")
            if form.quote:
                arguments[name], end = self._read_quoted(text, key.end())
                continue
            if not (found := self._after_value.search(text, key.end())):
                raise ValueError("a value has no end")
            # Of the white space around a text, only the template's own goes.
            before = form.after_key[len(form.after_key.rstrip()) :]
            after = form.after_value[: -len(form.after_value.lstrip())]
            value, end = text[key.end() : found.start()].removeprefix(before).removesuffix(after), found
            is_text = name in text_keys if form.after_text_key == form.after_key else key["text"] is not None
            arguments[name] = value if is_text else _guessed(value)
        return arguments, end

    def _read_quoted(self, text: str, at: int) -> tuple[Any, re.Match[str]]:
        quote, at = self.form.quote, after_space(text, at)
        if self.form.escapes or not text.startswith(quote, at):
            value, at = read_literal(text, at, quote)
            return value, _expect(self._after_value, text, at)
        start = at = at + len(quote)
        while True:  # The text may hold the quote itself.
            at = text.index(quote, at) + len(quote)
            if end := self._after_value.match(text, after_space(text, at)):
                return text[start : at - len(quote)], end


def checked_call(name: Any, arguments: Any) -> Function:
    """Raises ValueError for what is no call, or cannot be written to a file as JSON."""
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not (isinstance(name, str) and name and isinstance(arguments, dict | list)):
        raise ValueError("no call")
    json.dumps([name, arguments], allow_nan=False, ensure_ascii=False).encode()
    return call(name, arguments)


def _expect(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if not (match := pattern.match(text, after_space(text, at))):
        raise ValueError("not the template's format")
    return match


def _guessed(text: str) -> Any:
    """A value without quotes is text, unless all of it is a number, a truth value, null, a list or an object."""
    with contextlib.suppress(ValueError):
        value, end = read_literal(text, 0)
        if not (text[end:].strip() or isinstance(value, str)):
            json.dumps(value, allow_nan=False)
            return value
    return text
