"""Read a value as chat templates write arguments: in JSON, in Python, or in a mix of the two."""

import ast
import re
import warnings
from typing import Any

from hftrain.readers.json_rows import DECODER
from hftrain.records import BadRow

_WORDS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_WORD = re.compile(rf"({'|'.join(_WORDS)})\b")
_STRING = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""", re.DOTALL)
_BARE_KEY = re.compile(r"[^:,{}\[\]\n]+(?=:)")
_SPACE = re.compile(r"\s*")


def after_space(text: str, at: int) -> int:
    return _SPACE.match(text, at).end()  # type: ignore[union-attr]


def read_json(text: str, at: int) -> tuple[Any, int]:
    """The value that starts there, and its end. Raises ValueError if there is none."""
    try:
        return DECODER.raw_decode(text, after_space(text, at))
    except BadRow as cause:
        raise ValueError(cause) from None


def read_literal(text: str, at: int, quote: str = "") -> tuple[Any, int]:
    """As `read_json`, but it also takes Python's spellings, bare keys, and text between two of a template's `quote`."""
    at = after_space(text, at)
    if len(quote) > 1 and text.startswith(quote, at):
        end = text.index(quote, at + len(quote))
        return text[at + len(quote) : end], end + len(quote)
    if text.startswith(("[", "{"), at):
        return _read_items(text, at, quote)
    if match := _WORD.match(text, at):
        return _WORDS[match[0]], match.end()
    try:
        return read_json(text, at)
    except ValueError:
        if not (match := _STRING.match(text, at)):
            raise
    try:
        with warnings.catch_warnings(action="ignore"):  # Of escapes that Python does not know.
            return ast.literal_eval(match[0].replace("\n", "\\n")), match.end()
    except SyntaxError as error:
        raise ValueError(error) from None


def _read_items(text: str, at: int, quote: str) -> tuple[Any, int]:
    closing = "]" if text[at] == "[" else "}"
    keys, values, at = [], [], after_space(text, at + 1)
    while not text.startswith(closing, at):
        if closing == "}":
            bare = not text.startswith(("'", '"', quote or '"'), at) and _BARE_KEY.match(text, at)
            key, at = (bare[0].strip(), bare.end()) if bare else read_literal(text, at, quote)
            if not isinstance(key, str) or key in keys or not text.startswith(":", at := after_space(text, at)):
                raise ValueError("no key")
            keys.append(key)
            at += 1
        value, at = read_literal(text, at, quote)
        values.append(value)
        if text.startswith(",", at := after_space(text, at)):
            at = after_space(text, at + 1)
        elif not text.startswith(closing, at):
            raise ValueError("no comma")
    return values if closing == "]" else dict(zip(keys, values, strict=True)), at + 1
