"""How a chat template writes tool calls, learnt from the answers that it writes for dummy ones."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from hftrain.chat.literals import read_json, read_literal
from hftrain.chat.template import slot
from hftrain.chat.tokens import shared_length
from hftrain.records import Function

NAME, OTHER_NAME, KEY, OTHER_KEY, VALUE, OTHER_VALUE, _CONTENT = map(slot, range(1, 8))
CALL_ID = "hftrainid"  # Mistral's templates want nine letters or digits.
TEXTS = {KEY: VALUE, OTHER_KEY: OTHER_VALUE}
_NUMBERS = {KEY: 70707, OTHER_KEY: 80808}
Write = Callable[[str, list[Function]], str | None]
"""The answer with this text and these calls, without its stop token. None if the template refuses it."""


@dataclass(frozen=True)
class CallFormat:
    """The template's own text around the parts of a call. It may hold a probe's names and ids, which stand for any."""

    style: Literal["object", "named", "pairs"]
    """An object with the name and the arguments; a name and then an object; or a name and then keys and values."""
    opening: str
    between: str | None
    """From the end of one call's last value or object to the next call. None if an answer takes only one."""
    closing: str
    is_json: bool = True
    """Objects are strict JSON."""
    name_key: str = ""
    arguments_key: str = ""
    after_name: str = ""

    # The rest is for pairs.
    after_key: str = ""
    after_text_key: str = ""
    """It differs from `after_key` where the template says that a value is text."""
    after_value: str = ""
    """Up to the next key."""
    empty_between: str | None = None
    """This and `empty_closing` follow the name of a call that has no arguments."""
    empty_closing: str = ""
    quote: str = ""
    escapes: bool = False
    """Whether the quotes and backslashes in a text are escaped."""


def call(name: str, arguments: Any) -> Function:
    return {"name": name, "arguments": arguments}


def possible_formats(write: Write) -> Iterator[CallFormat]:
    """The formats that the probes suggest, likeliest first. Each is yet to be tried."""
    if (one := write("", [call(NAME, TEXTS)])) is None:
        return
    for learn in (_as_object, _as_named, _as_pairs):
        with contextlib.suppress(ValueError):  # A part of a probe is not where this style has it.
            yield learn(write, one)


def _as_object(write: Write, one: str) -> CallFormat:
    def find(text: str, name: str = NAME) -> tuple[int, int, dict[str, Any]]:
        return _find_object(text, lambda found: name in found.values() and len(found) > 1)

    start, end, found = find(one)
    name_key = next(key for key, value in found.items() if value == NAME)
    if not (keys := [key for key, value in found.items() if KEY in str(value)]):
        raise ValueError("no arguments")
    two = write("", [call(NAME, TEXTS), call(OTHER_NAME, TEXTS)])
    between = two and two[find(two)[1] : find(two, OTHER_NAME)[0]]
    opening = _opening(write, one, lambda text: find(text)[0])
    return CallFormat("object", opening, between, one[end:], _is_json(one, start), name_key, keys[0])


def _as_named(write: Write, one: str) -> CallFormat:
    def find(text: str) -> tuple[int, int, dict[str, Any]]:
        return _find_object(text, lambda found: found == TEXTS)

    start, end, _ = find(one)
    two = write("", [call(NAME, TEXTS), call(OTHER_NAME, TEXTS)])
    between = two and two[find(two)[1] : two.rindex(OTHER_NAME)]
    opening, after_name = _opening(write, one, _name_start), one[_name_start(one) + len(NAME) : start]
    return CallFormat("named", opening, between, one[end:], _is_json(one, start), after_name=after_name)


def _as_pairs(write: Write, one: str) -> CallFormat:
    first, last = map(str, _NUMBERS.values())
    numbers, empty = write("", [call(NAME, _NUMBERS)]) or "", write("", [call(NAME, {})]) or ""
    two = write("", [call(NAME, _NUMBERS), call(OTHER_NAME, {})])
    empty_first = write("", [call(NAME, {}), call(OTHER_NAME, {})])
    found = CallFormat(
        "pairs",
        _opening(write, one, _name_start),
        two and _piece(two, last, OTHER_NAME),
        _piece(numbers, last),
        after_name=_piece(numbers, NAME, KEY),
        after_key=_piece(numbers, KEY, first),
        after_text_key=_piece(one, KEY, VALUE),
        after_value=_piece(numbers, first, OTHER_KEY),
        empty_between=empty_first and _piece(empty_first, NAME, OTHER_NAME),
        empty_closing=_piece(empty, NAME),
    )
    if found.after_text_key == found.after_key or not found.after_text_key.startswith(found.after_key):
        return found
    awkward = "a\\b'c\"d"
    escapes = awkward not in (write("", [call(NAME, {KEY: awkward})]) or "")
    quote = found.after_text_key.removeprefix(found.after_key)
    return replace(found, after_text_key=found.after_key, quote=quote, escapes=escapes)


def _opening(write: Write, one: str, start_of: Callable[[str], int]) -> str:
    """What comes before the first call both with and without text, so no empty reasoning block is part of it."""
    texts = filter(None, [one, write(_CONTENT, [call(NAME, TEXTS)])])
    heads = [re.split(f"</think>|{NAME}|{_CONTENT}", text[: start_of(text)])[-1][::-1] for text in texts]
    return heads[0][: shared_length(*heads)][::-1]


def _name_start(text: str) -> int:
    """Some templates write the name twice."""
    return text.rindex(NAME, 0, text.index(KEY))


def _piece(text: str, after: str, before: str | None = None) -> str:
    end = text.rindex(before) if before else len(text)
    return text[text.rindex(after, 0, end) + len(after) : end]


def _find_object(text: str, is_wanted: Callable[[dict[str, Any]], bool]) -> tuple[int, int, dict[str, Any]]:
    for brace in re.finditer(r"\{", text):
        with contextlib.suppress(ValueError):
            found, end = read_literal(text, brace.start())
            if is_wanted(found):
                return brace.start(), end, found
    raise ValueError("no such object")


def _is_json(text: str, at: int) -> bool:
    with contextlib.suppress(ValueError):
        return bool(read_json(text, at))
    return False
