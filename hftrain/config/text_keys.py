"""Which keys hold text. Hydra and YAML would read `1.10`, `007` or `no` there as a number or a truth value."""

import re
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel

from hftrain.config.roles import Key
from hftrain.config.schema import Config

# The schema does not know the arguments of a target or of TrainingArguments. These are text by their name.
_ALSO_TEXT = re.compile(r"args\.(run_name|project)|trainer\.(student|teacher)|.*[._]revision")
# These take text, but as a quantity or a choice: `1e3` seconds are 1000.
_NOT_TEXT = ("time_limit", "checkpoints.every", "evaluation.metrics")


def is_only_text(key: Key) -> bool:
    """Whether the key takes nothing but text, so that even `[INST]` is no list."""
    return _types_at(key) - {NoneType} == {str}


def needs_spelling(key: Key, parsed: Any, typed: str) -> bool:
    """Whether a value that was read as a number or truth value must be given to the key as it was typed."""
    types = _types_at(key)
    if str not in types or not isinstance(parsed, int | float):
        return False
    if bool in types:  # The key takes a truth value or text, and the schema would take 1 for true.
        return not isinstance(parsed, bool)
    # A number that reads back as it was typed stays one, because sweeps' folder names depend on that.
    return not (re.fullmatch(r"-?[\d.]+", typed) and str(parsed) == typed)


@cache
def _types_at(key: Key) -> frozenset[Any]:
    """The types that the schema allows for this key, with those of a list's entries."""
    dotted = ".".join(key)
    if dotted in _NOT_TEXT:
        return frozenset()
    if _ALSO_TEXT.fullmatch(dotted):
        return frozenset({str})
    types: set[Any] = {Config}
    for name in key:
        types = {member for section in types for member in _members(_type_of(name, section))}
    return frozenset(types)


def _type_of(name: str, section: Any) -> Any:
    if get_origin(section) is dict:
        return get_args(section)[1]
    fields = section.model_fields if isinstance(section, type) and issubclass(section, BaseModel) else {}
    return next((field.annotation for own, field in fields.items() if name == (field.alias or own)), NoneType)


def _members(annotation: Any) -> set[Any]:
    origin, inside = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _members(inside[0])
    if origin in (Union, UnionType, list):
        return {member for item in inside for member in _members(item)} | ({list} if origin is list else set())
    return {annotation}
