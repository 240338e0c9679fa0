"""Put a value from the command line into Hydra's grammar, so that text needs no second layer of quotes."""

import re
from collections.abc import Iterator
from typing import Any

from antlr4 import CommonTokenStream, InputStream
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from hydra.grammar.gen.OverrideLexer import OverrideLexer
from hydra.grammar.gen.OverrideParser import OverrideParser

from hftrain.config.roles import Key, Role, role_of
from hftrain.config.text_keys import is_only_text, needs_spelling
from hftrain.config.urls import is_url

_PROSE_KEYS = re.compile(r"data\.((train|eval)\.)?(system|sheet|columns\.\w+)|model\.chat_template")
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_BARE_WORD = re.compile(rf"""{_QUOTED}|\$\{{[^}}]*\}}|\w+:(?!//)|(?P<word>[^\s,\[\]{{}}'"]+)""")
_SWEEP_FUNCTION = re.compile(r"(choice|range|interval|tag|sort|shuffle|glob|int|float)\(")


def key_of(dotted: str) -> Key:
    return tuple(part for part in dotted.lstrip("+~").split(".") if not part.isdigit())


def parse_value(value: str) -> Override | None:
    """The value as Hydra reads it, or None if its grammar rejects it, as it does most prose and format strings."""
    try:
        return OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        return None


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def hydra_value(key: Key, value: str, sweep: bool) -> str:
    """The value with the quotes that Hydra needs to read it as it was meant. `sweep` is for --multirun."""
    is_prose, parsed = bool(_PROSE_KEYS.fullmatch(".".join(key))), parse_value(value)
    is_one_url = is_url(value) and not re.search(r",\s*['\"]?\w+://", value)
    if value.isspace() or (is_one_url and (not parsed or parsed.is_sweep_override())):
        return quote(value)
    if parsed is None:
        return _repaired(key, value, sweep, is_prose)
    if parsed.is_sweep_override():
        # `seed=1,2` stays a sweep, so that Hydra asks for --multirun.
        lacks_multirun = "," in value and " " not in value and not is_prose and key[-1] != "ignore"
        return _with_spellings(key, value) if sweep or lacks_multirun else quote(value)
    read = parsed.value()
    if read is None or re.fullmatch(_QUOTED, value.strip(), re.DOTALL):
        return value
    if isinstance(read, list | dict) and is_only_text(key):
        return quote(value)
    if is_prose:
        # Hydra drops the spaces at both ends, and a backslash before a bracket. Only `\,` and `\=` are meant for it.
        unescaped = re.sub(r"\\([,=])", r"\1", value)
        return quote(unescaped if read == unescaped.strip() else value)
    if read == value.strip() != value and role_of(key, read) is Role.ARGUMENT:
        return quote(value)
    return _with_spellings(key, value)


def _repaired(key: Key, value: str, sweep: bool, is_prose: bool) -> str:
    """For a value that Hydra rejects. A list or sweep gets quotes around the words that need them; the rest is text."""
    is_list = value[:1] + value[-1:] == "[]" and not is_prose
    is_source = value[:1] + value[-1:] == "{}" and key in (("data", "train"), ("data", "eval"))
    is_sweep = sweep and "," in value and " " not in value and not is_prose
    if is_list or is_source or is_sweep:
        words = _BARE_WORD.sub(_quoted_if_unreadable, value)
        if parse_value(words) and not _SWEEP_FUNCTION.match(value):
            return _with_spellings(key, words)
    # A broken list or sweep should be reported, not taken for text.
    is_broken = is_list or (sweep and (_SWEEP_FUNCTION.match(value) or re.match(rf"({_QUOTED}),", value)))
    return value if is_broken else quote(value)


def _quoted_if_unreadable(found: re.Match[str]) -> str:
    return quote(found[0]) if found["word"] and not parse_value(found[0]) else found[0]


def _with_spellings(key: Key, value: str) -> str:
    """Quotes around each number or truth value that stands for text, also within lists, sources and sweeps."""
    lexer = OverrideLexer(InputStream(value))
    lexer.mode(OverrideLexer.VALUE_MODE)
    tree = OverrideParser(CommonTokenStream(lexer)).value() if value else None
    for inner_key, node in reversed(list(_single_values(tree, key))):
        typed = node.getText().strip()
        if (parsed := parse_value(typed)) and needs_spelling(inner_key, parsed.value(), typed):
            value = value[: node.start.start] + quote(typed) + value[node.stop.stop + 1 :]
    return value


def _single_values(node: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    if isinstance(node, OverrideParser.PrimitiveContext):
        yield key, node
    elif isinstance(node, OverrideParser.DictKeyValuePairContext):
        yield from _single_values(node.element(), (*key, node.dictKey().getText().strip()))
    elif not isinstance(node, OverrideParser.FunctionContext) or node.getText().startswith(("choice", "shuffle")):
        for child in getattr(node, "children", None) or []:
            yield from _single_values(child, key)
