"""A JSON file that is a single object may be one row, hold a list of rows, or be a table saved by columns."""

import re
from typing import Any

from hftrain.config.data import Columns
from hftrain.readers.notices import listed, warn_once
from hftrain.records import BadRow, is_chat, is_message
from hftrain.rows.cells import plain_name
from hftrain.rows.columns import ALIASES
from hftrain.rows.fields import named_fields, path_of

WRAPPERS = ("data", "rows", "examples", "records", "items", "train")
MAX_WRAPPER_DEPTH = 3
_ROW_PARTS = ("messages", "prompt", "context", "completion", "text", "chosen", "input_ids")
_ROW_KEYS = {"contents", "paragraphs", *(name for part in _ROW_PARTS for name in ALIASES[part])}
# One row has a flat list under these names, so a column of them is a list of lists.
_LIST_KEYS = {*ALIASES["messages"], "contents", "input_ids"}


def is_object_row(item: Any) -> bool:
    return isinstance(item, dict) and not is_message(item)


def is_row(item: Any, key: str) -> bool:
    """Whether an item of the list under this key can be a row."""
    return is_object_row(item) or is_chat(item) or (isinstance(item, str) and plain_name(key) in WRAPPERS)


def path_to_rows(value: dict[str, Any], columns: Columns) -> tuple[str, ...]:
    """The keys that lead to the object's list of rows. There are none if the object is a row itself."""
    paths = _lists_of_rows(value, {path[0] for path in _configured_paths(columns)}, MAX_WRAPPER_DEPTH)
    if len(paths) > 1:
        raise BadRow(
            f"the rows may be under any of {listed(['.'.join(path) for path in paths])}. Rename the one to read to "
            "'data'. If the file is a single row, name its fields in data.columns."
        )
    return paths[0] if paths else ()


def _lists_of_rows(value: dict[str, Any], configured: set[str], depth: int) -> list[tuple[str, ...]]:
    lists = {key: items for key, items in value.items() if isinstance(items, list) and items}
    if usual := [key for key in WRAPPERS if key in lists and all(map(is_object_row, lists[key]))]:
        return [(usual[0],)]
    if any(plain_name(key) in configured or _marks_a_row(key, inner) for key, inner in value.items()):
        return []
    found = [key for key, items in lists.items() if any(is_row(item, key) for item in items[:10])]
    # One item beside other keys is part of a row, as in {"task": ..., "instances": [{...}]}.
    found = [key for key in found if len(lists[key]) > 1 or len(value) == 1 or plain_name(key) in WRAPPERS]
    if found or depth == 1:
        return [(key,) for key in [key for key in found if plain_name(key) in WRAPPERS] or found]
    objects = {key: inner for key, inner in value.items() if isinstance(inner, dict)}
    return [(key, *path) for key, inner in objects.items() for path in _lists_of_rows(inner, configured, depth - 1)]


def _marks_a_row(key: str, value: Any) -> bool:
    if is_chat(value) or (isinstance(value, dict) and any(map(is_chat, value.values()))):
        return True
    first = value[0] if isinstance(value, list) and value else None
    inner = first if isinstance(first, dict) else {}
    # Pairs under `conversation` may be the turns of one chat. Under `content` they are rows.
    holds_pairs = plain_name(key) not in _LIST_KEYS and len(_row_keys(inner)) > 1
    return plain_name(key) in _ROW_KEYS and not (holds_pairs or any(map(is_chat, [first, *inner.values()])))


def _row_keys(value: dict[str, Any]) -> set[str]:
    return _ROW_KEYS.intersection(map(plain_name, value))


def table_rows(value: dict[str, Any], columns: Columns, name: str) -> list[dict[str, Any]]:
    """The rows of a table as pandas or `to_dict` saves it: by columns, by index, or split. Otherwise none."""
    if not value or any(path[1:2] and path[1].isdecimal() for path in _configured_paths(columns)):
        return []  # A field such as `turns.0` says that the lists belong to one row.
    parts = [*value.values()]
    if {"columns", "data"} <= value.keys() <= {"columns", "index", "data"}:
        names, rows = value["columns"], value["data"]
        if isinstance(rows, list) and _are_equally_long([names, *rows]) and len(set(map(str, names))) == len(names):
            return [dict(zip(map(str, names), row, strict=True)) for row in rows]
    if _are_equally_long(parts) and _are_columns(value):
        return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    if not all(isinstance(part, dict) and part for part in parts):
        return []
    if all(part.keys() == parts[0].keys() for part in parts):
        if _is_index(parts[0]):
            return [{column: cells[label] for column, cells in value.items()} for label in parts[0]]
        if len(parts) > 1 and len(parts[0]) > 1 and _row_keys(value):
            warn_once(f'{name} is read as one row. If pandas wrote it, save it with orient="records".')
    return parts if _is_index(value) and not _row_keys(value) else []


def _are_equally_long(lists: list[Any]) -> bool:
    return all(isinstance(items, list) and len(items) == len(lists[0]) > 0 for items in lists)


def _are_columns(lists: dict[str, list[Any]]) -> bool:
    """Whether each list has a value for each row, and is not one row's chat, token ids or content blocks."""
    for key, items in lists.items():
        if is_chat(items) or (plain_name(key) in _LIST_KEYS and not isinstance(items[0], list)):
            return False
        if is_row(items[0], key) and not _row_keys(lists):
            return False  # A list of rows, perhaps beside others that happen to be as long.
    return any(isinstance(items[0], str | list) for items in lists.values())


def _is_index(labels: dict[str, Any]) -> bool:
    return all(re.search(r"\d", label) for label in labels)


def _configured_paths(columns: Columns) -> list[tuple[str, ...]]:
    fields = [field for _, spec in columns if spec for field in named_fields(spec)]
    return [path for field in fields for path in (path_of(field), (plain_name(field),))]
