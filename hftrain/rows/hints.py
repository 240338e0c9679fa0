"""Suggest values for `data.columns`. A suggestion will be pasted, so a guess is made only where it is safe."""

import re
import shlex
from typing import Any

from hftrain.records import is_chat
from hftrain.rows.cells import is_empty, plain_name, structure_in
from hftrain.rows.columns import ALIASES, ID, LONE_LABELS
from hftrain.rows.content import is_plain_list
from hftrain.rows.fields import is_format, leaves, path_of, paths
from hftrain.rows.media import TEXT_ONLY, is_media

# Columns without which a prompt is usually incomplete.
_PROMPT_DETAILS = {"input", "context", "passage", "choices", "options", "documents", "instructions"}
_USUAL_NAMES = {
    "prompt": (*ALIASES["prompt"], "q", "ask", "task", "request", "message", "source_text", "src"),
    "completion": (*ALIASES["completion"], "answers", "ground_truth", "reply", "summary", "translation", "tgt"),
    "chosen": (*ALIASES["chosen"], "good", "better", "preferred", "accepted", "good_answer", "winner"),
    "rejected": (*ALIASES["rejected"], "bad", "worse", "dispreferred", "bad_answer", "loser"),
    "text": (*ALIASES["text"], "body", "review", "message", "comment", "tweet", "utterance"),
    "label": (*ALIASES["label"], *LONE_LABELS, "labels", "topic"),
}
_WORDS_OF_AN_OBJECT = ("text", "value", "content")
_AFFIXES = re.compile(r"^(the|user|gold)_|_(text|body|str)$")
_PLACEHOLDER = "COLUMN"
_TAG_COLUMNS = ("tags", "ner_tags", "ner", "label", "labels", "entities", "ents", "spans", "annotations")


def column_hint(
    row: dict[str, Any], needs: tuple[str, ...], known: dict[str, str] | None = None, picture: str | None = None
) -> str:
    """The columns that a row has, and overrides that give the parts it needs.

    `known` is `data.columns` so far, and `picture` a column that has been read as the row's pictures.
    """
    row = {name: structure_in(value) or value for name, value in row.items()}
    fields = dict(list(leaves(row).items())[:30])
    usual = {name for names in ALIASES.values() for name in names}
    if missing := [name for name in row if row[name] is None and plain_name(name) in usual]:
        return f"Its '{missing[0]}' is null."
    listing = f"The columns are: {', '.join(name[:40] for name in fields)}."
    if media := [name for name, value in row.items() if is_media(name, value) and name != picture]:
        return f"{listing} '{media[0]}' holds a picture or a sound, and {TEXT_ONLY}."
    fields = {name: value for name, value in fields.items() if name.partition(".")[0] != picture}
    chats = [name for name, value in fields.items() if is_chat(value) and len(value) > 1]
    if len(chats) == 1 and "completion" in needs and not known:
        return f"{listing} Say which is the chat, as in {override('messages', chats[0])}"
    mapping = _guess(row, fields, needs, known or {})
    overrides = " ".join(override(part, spec) for part, spec in mapping.items())
    others = " (or data.columns.messages=, or data.columns.text=)" if needs == ("prompt", "completion") else ""
    return f"{listing} Say which is which, as in {overrides}{others}"


def tagged_column(row: dict[str, Any]) -> str | None:
    """The column with the entities, if the row is a text with spans or has a tag for each of its tokens."""
    names = {plain_name(name): name for name in row if isinstance(name, str)}
    if names.keys().isdisjoint({"text", "data", "tokens", "words"}):
        return None
    words = structure_in(row.get(names.get("tokens", names.get("words", ""))))
    for name in (names[usual] for usual in _TAG_COLUMNS if usual in names):
        items = structure_in(row[name])
        if isinstance(items, list) and items and (_is_span(items[0]) or _are_tags(items, words, name)):
            return name
    return None


def _is_span(item: Any) -> bool:
    if isinstance(item, dict):
        has_offsets = not item.keys().isdisjoint({"start", "start_offset"})
        return (has_offsets and not item.keys().isdisjoint({"label", "labels"})) or "'type': 'labels'" in str(item)
    return isinstance(item, list) and [type(part) for part in item] == [int, int, str]


def _are_tags(items: list[Any], words: Any, name: str) -> bool:
    is_for_each_word = isinstance(words, list) and len(words) == len(items) and isinstance(words[0], str)
    return is_for_each_word and (plain_name(name) == "ner_tags" or "O" in items)


def override(part: str, spec: str) -> str:
    return shlex.quote(f"data.columns.{part}={spec}")


def with_details(prompt: str, details: list[str]) -> str:
    """The format string that puts more columns after the prompt."""
    specs = (spec if is_format(spec) else f"{{{spec}}}" for spec in (prompt, *details))
    return r"\n\n".join(specs) if details else prompt


def missing_details(row: dict[str, Any], used: list[str]) -> list[str]:
    """The fields that probably belong in the prompt, and that none of these columns or format strings reads."""
    taken = paths(used, row)
    details = filter(_is_detail, leaves(row))
    return [name for name in details if not any(path_of(name)[: len(path)] == path for path in taken)]


def _is_detail(field: str) -> bool:
    return not _PROMPT_DETAILS.isdisjoint(path_of(field))


def words_inside(path: str, value: Any) -> str:
    """The field that most likely holds the words of a list or object, such as `answers.text.0`."""
    fields = leaves(value, path)
    name = next((name for name in fields if path_of(name)[-1] in _WORDS_OF_AN_OBJECT), None)
    if isinstance(value, str) and "array([" in value:  # What pandas writes for NumPy's lists cannot be read back.
        return _PLACEHOLDER
    name = name or (next(iter(fields)) if len(fields) == 1 else f"{path}.FIELD")
    return f"{name}.0" if is_plain_list(fields.get(name)) else name


def _guess(
    row: dict[str, Any], fields: dict[str, Any], needs: tuple[str, ...], known: dict[str, str]
) -> dict[str, str]:
    mapping = {part: spec for part, spec in known.items() if part in needs}
    for part in needs:
        if part not in mapping and (found := _by_name(part, row, fields, list(mapping.values()))):
            mapping[part] = found
    wanted = [part for part in needs if part not in mapping]
    taken = {path[0] for path in paths(mapping.values(), row)}
    spare = [name for name in row if plain_name(name) not in taken and not ID.fullmatch(plain_name(name))]
    spare = [name for name in spare if not _is_detail(name)]
    words = {name: len(str(row[name]).split()) for name in spare}
    if wanted == ["prompt", "completion"] and len(spare) == 2:  # A table of two columns reads from left to right.
        mapping |= {part: _field(part, name, row[name]) for part, name in zip(wanted, spare, strict=True)}
    elif {*wanted} <= {"text", "label"} and len(spare) == len(wanted) and "text" in needs:
        kinds = {"text" if count > 2 else "label": name for name, count in words.items()}
        mapping |= kinds if kinds.keys() == {*wanted} else {}
    if "prompt" in mapping:
        mapping["prompt"] = with_details(mapping["prompt"], missing_details(row, list(mapping.values())))
    return {part: mapping.get(part, _PLACEHOLDER) for part in needs}


def _field(part: str, column: str, value: Any) -> str:
    """The column itself, or the words inside it. A list of labels must not lose all but its first."""
    is_whole = part == "label" or is_chat(value) or (field := words_inside(column, value)).endswith(".FIELD")
    return column if is_whole else field


def _by_name(part: str, row: dict[str, Any], fields: dict[str, Any], taken: list[str]) -> str | None:
    columns = [name for name in row if name not in taken and not is_empty(row[name])]
    for usual in _USUAL_NAMES[part]:
        if column := next((name for name in columns if plain_name(name) == usual), None):
            return _field(part, column, row[column])
    alike = [name for name in columns if _AFFIXES.sub("", plain_name(name)) in _USUAL_NAMES[part]]
    if len(alike) == 1:
        return _field(part, alike[0], row[alike[0]])
    nested = [name for name, value in fields.items() if name not in taken and isinstance(value, str | int | float)]
    nested = [name for name in nested if path_of(name)[-1] in _USUAL_NAMES[part]]
    return nested[0] if len(nested) == 1 else None
