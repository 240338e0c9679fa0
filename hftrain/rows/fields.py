"""Nested fields such as `instances.0.output`, and format strings such as `Q: {title}`."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from operator import itemgetter
from typing import Any

from hftrain.config.column_lists import listed
from hftrain.errors import did_you_mean
from hftrain.records import BadRow, is_chat
from hftrain.rows.cells import as_text, from_json_cell, plain_name

FIELD = re.compile(r"\{\{|\}\}|\{([^{}\"':]+)\}")
Getter = Callable[[dict[str, Any]], Any]
Path = tuple[str, ...]


def is_format(spec: str) -> bool:
    """With a picture's mark, even a text that names no field is one, such as `<image>What is this?`."""
    return any(FIELD.findall(spec)) or "<image>" in spec


def named_fields(spec: str) -> list[str]:
    """What a value of `data.columns` may refer to."""
    return [spec, *(filter(None, FIELD.findall(spec)) if is_format(spec) else listed(spec))]


def getter(part: str, spec: str, row: dict[str, Any]) -> Getter:
    if spec in row:
        return itemgetter(spec)
    if not is_format(spec):
        return lambda row: _look_up(part, spec, row)
    layout = spec.replace("\\n", "\n")  # A shell passes \n as two characters.

    def fill(row: dict[str, Any]) -> str:
        return FIELD.sub(lambda m: (as_text(_look_up(part, m[1], row)) or "") if m[1] else m[0][0], layout)

    return fill


def paths(specs: Iterable[str], row: dict[str, Any]) -> set[Path]:
    """The places in a row that these columns, fields and format strings read."""
    names = [name for spec in specs for name in ([spec] if spec in row else named_fields(spec)[is_format(spec) :])]
    return {(plain_name(name),) if name in row else path_of(name) for name in names}


def path_of(name: str) -> Path:
    return tuple(map(plain_name, _steps(name)))


def remainder(name: str, value: Any, used: set[Path]) -> Iterator[tuple[str, Any]]:
    """What is left of a value once the fields at these paths inside it are taken."""
    if () in used:
        return
    value = from_json_cell(value, name) if used and isinstance(value, str) and value[:1] in ("[", "{") else value
    if used and isinstance(value, dict):
        for key, item in value.items():
            yield from remainder(f"{name}.{key}", item, inside(used, plain_name(key)))
    elif used and isinstance(value, list):
        within = [inside(used, str(at)) | inside(used, str(at - len(value))) for at in range(len(value))]
        for at in filter(within.__getitem__, range(len(value))):
            yield from remainder(f"{name}.{at}", value[at], within[at])
        yield f"the other items of {name}", [item for item, used in zip(value, within, strict=True) if not used]
    else:
        yield name, value


def inside(used: set[Path], step: str) -> set[Path]:
    """The rest of each path that starts with this key or index."""
    return {path[1:] for path in used if path[:1] == (step,)}


def leaves(value: Any, path: str = "") -> dict[str, Any]:
    """Each field that could be named, with its value. Of a list of objects, only the first is opened."""
    if isinstance(value, dict) and value:
        inner = (leaves(item, f"{path}.{key}" if path else key) for key, item in value.items())
        return {name: leaf for found in inner for name, leaf in found.items()}
    if isinstance(value, list) and value and isinstance(value[0], dict) and not is_chat(value):
        return leaves(value[0], f"{path}.0")
    return {path: value}


def _look_up(part: str, path: str, row: dict[str, Any]) -> Any:
    value: Any = row
    for step in [path] if path in row else _steps(path):
        if isinstance(value, str) and value[:1] in ("[", "{"):
            value = from_json_cell(value, path)
        if isinstance(value, list) and re.fullmatch(r"-?\d+", step):
            if not -len(value) <= int(step) < len(value):
                raise BadRow(f"it has no {path} for the {part}: that list has {len(value)} items.")
            value = value[int(step)]
        elif isinstance(value, dict) and (keys := [key for key in value if plain_name(key) == plain_name(step)]):
            value = value[step if step in value else keys[0]]
        else:
            names = list(leaves(row))[:30]
            hint = did_you_mean(path, names)
            if len(listed(path)) > 1:
                hint = " It takes one column here. Several labels need method=regress or method=multilabel."
            raise BadRow(f"data.columns.{part} names '{path}', but the columns are: {', '.join(names)}.{hint}")
    return value


@cache
def _steps(path: str) -> list[str]:
    return re.findall(r"[^.\[\]]+", path) or [path]
