"""The pictures of a chat: find a row's column of them, and put each in its place among the messages' parts."""

import re
from collections.abc import Iterator
from typing import Any

from hftrain.records import BadRow, MediaPart, Message, TextPart, parts_of
from hftrain.rows.cells import is_empty, plain_name, quoted_items, structure_in
from hftrain.rows.columns import ALIASES, find_parts
from hftrain.rows.hints import override
from hftrain.rows.media import holds_media, is_media
from hftrain.rows.media_cells import media_in
from hftrain.rows.purpose import Purpose
from hftrain.rows.reading import Reading

MARK = "<image>"
# LLaVA's rows have a line break between a mark and the words. A chat template writes its own.
_MARK = re.compile(rf"{MARK}\n?|\n{MARK}\Z")
_COLUMNS = re.compile(r"(image|img|picture|photo|screenshot)s?(_?(path|file|url|bytes)s?)?")
_FILE_COLUMNS = ("file_name", "file_names", "filename", "file", "path")
_CAPTIONS = ("caption", *ALIASES["completion"], "label", "description", "text")


def find_parts_with_picture(row: dict[str, Any], named: dict[str, str], purpose: Purpose) -> dict[str, str] | None:
    """As `find_parts`, with the `image`. Beside a picture, a lone text or label is what the model should say of it."""
    named = dict(named)
    column = named.pop("image", None) or _picture_column(row)
    rest = {name: value for name, value in row.items() if name != column}
    specs = find_parts(rest, named, purpose)
    if column is None:
        return specs
    if specs and "text" in specs:
        is_prompt = "label" in specs or "text" in named or purpose.rows_are_written_out
        renamed = {"text": "prompt" if is_prompt else "completion", "text_pair": "context", "label": "completion"}
        specs = {renamed.get(part, part): spec for part, spec in specs.items()}
    if specs is None and named.keys() - {"system", "completion", "label"}:
        return None
    specs = specs or {part.replace("label", "completion"): spec for part, spec in named.items()}
    if specs.keys().isdisjoint({"messages", "completion", "chosen", "input_ids"}):
        free = {plain_name(name): name for name in rest if rest[name] is not None and name not in specs.values()}
        if answer := specs.pop("label", None) or next((free[name] for name in _CAPTIONS if name in free), None):
            specs["completion"] = answer
    return {"image": column} | specs


def _picture_column(row: dict[str, Any]) -> str | None:
    filled = {name: value for name, value in row.items() if value is not None}
    found = [name for name in filled if _COLUMNS.fullmatch(plain_name(name))]
    found = found or [name for name in filled if plain_name(name) in _FILE_COLUMNS and holds_media(filled[name])]
    found = [name for name in found if is_empty(row[name]) or is_media(name, row[name])]
    if len(found) > 1:
        choices = " or ".join(override("image", name) for name in found)
        raise BadRow(f"more than one column could hold the pictures. Set {choices}.")
    return found[0] if found else None


def with_pictures(messages: list[Message], cell: Any, column: str | None, reading: Reading) -> list[Message]:
    """The chat, in which each picture is a part whose `source` is a `MediaFile`.

    The column's pictures take the places of the marks and the empty image parts, or else open the first user turn.
    """
    listed = _listed(cell)
    if listed and not any(turn["role"] == "user" for turn in messages):
        at = sum(turn["role"] == "system" for turn in messages[:1])
        messages = [*messages[:at], {"role": "user", "content": ""}, *messages[at:]]
    if column is not None and not reading.literal:
        messages = [turn if turn["role"] == "assistant" else _with_parts(turn, _unmarked(turn)) for turn in messages]
    elif not reading.literal and any(MARK in turn["content"] or "</img>" in turn["content"] for turn in messages):
        reading.notes.add("mark_without_picture")
    images = [part for turn in messages for part in parts_of(turn) if part["type"] == "image"]
    places = [part for part in images if not part["source"]]
    if listed and images and not places:
        if listed != [part["source"] for part in images]:  # Some exports have each picture in both.
            raise BadRow(
                f"its messages have pictures, and '{column}' has others. Mark their places with {MARK}, or set "
                f"data.ignore={column}."
            )
    elif listed and not places:
        at = next(at for at, turn in enumerate(messages) if turn["role"] == "user")
        empty: list[TextPart | MediaPart] = [{"type": "image", "source": ""} for _ in listed]
        messages = [*messages[:at], _with_parts(messages[at], empty + parts_of(messages[at])), *messages[at + 1 :]]
    elif (order := [part.get("index", at) for at, part in enumerate(places)]) and {*order} == {*range(len(listed))}:
        listed = [listed[at] for at in order]
    elif places or listed:
        raise BadRow(
            _miscounted(len(places), len(listed), column)
            if len(places) != len(listed)
            else f"its image parts have the indices {order}. Count them from 0."
        )
    waiting = iter(listed)
    return [_with_files(turn, waiting, column or "image", reading) if "parts" in turn else turn for turn in messages]


def _listed(cell: Any) -> list[Any]:
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        cell = quoted_items(cell) or structure_in(cell) or ([] if cell.strip() == "[]" else cell)
    if is_empty(cell) or cell != cell or (isinstance(cell, str) and not cell.strip()):
        return []
    return cell if isinstance(cell, list) else [cell]


def _unmarked(turn: Message) -> list[TextPart | MediaPart]:
    """The turn's parts, with an empty image part for each mark."""
    parts: list[TextPart | MediaPart] = []
    for part in parts_of(turn):
        if part["type"] != "text":
            parts.append(part)
            continue
        for number, text in enumerate(_MARK.split(part["text"])):
            if number:
                parts.append({"type": "image", "source": ""})
            if text:
                parts.append({"type": "text", "text": text})
    return parts


def _with_parts(turn: Message, parts: list[TextPart | MediaPart]) -> Message:
    if all(part["type"] == "text" for part in parts):
        return turn
    return turn | {"content": "".join(part["text"] for part in parts if part["type"] == "text"), "parts": parts}


def _with_files(turn: Message, waiting: Iterator[Any], column: str, reading: Reading) -> Message:
    parts: list[TextPart | MediaPart] = []
    for part in turn["parts"]:
        if part["type"] == "audio":
            raise BadRow("a message has a sound, but this method takes only text and pictures (see method=transcribe).")
        if part["type"] == "image":
            if turn["role"] == "assistant":
                raise BadRow("an answer has a picture, but the model writes only text. Move it to the user's turn.")
            file = media_in(part["source"] or next(waiting), "image", column, reading.locate)
            part = {"type": "image", "source": file}
        parts.append(part)
    return turn | {"parts": parts}


def _miscounted(places: int, pictures: int, column: str | None) -> str:
    count = f"{places} {'place' if places == 1 else 'places'}"
    wanted = f"its chat has {count} for a picture ({MARK}, or an empty image part)"
    if column is None:
        return f"{wanted}, but the row has none. List them under 'images', or set {override('image', 'COLUMN')}."
    return f"{wanted}, but '{column}' has {pictures}. Give one for each (or, if {MARK} is text, set data.literal=true)."
