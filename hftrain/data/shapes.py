"""Recognise which column plays which part, and turn a row into a Record."""

import re
import shlex
from collections.abc import Callable
from functools import cache
from operator import itemgetter
from typing import Any

from hftrain.config.data import Columns, ReadOptions
from hftrain.data.messages import as_text, chat_in, from_json_cell, is_chat, to_messages, to_tools
from hftrain.data.records import IGNORE, BadRow, Message, Record
from hftrain.errors import did_you_mean

_ALIASES = {
    "messages": ("messages", "conversations", "conversation", "chat"),
    "system": ("system", "system_prompt"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "user"),
    "context": ("input", "context"),
    "completion": ("completion", "output", "response", "answer", "solution", "target", "assistant"),
    "reasoning": ("reasoning", "reasoning_content"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "text": ("text", "sentence", "sentence1", "premise", "content", "document"),
    "text_pair": ("text_pair", "sentence2", "hypothesis"),
    "label": ("label",),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "mask": ("completion_mask", "assistant_masks", "loss_mask"),
    "attention_mask": ("attention_mask",),
}
# The parts that make each shape, and those it may also have. The first shape that a row has wins.
_SHAPES = [
    (("input_ids",), ("labels", "mask", "attention_mask")),
    (("chosen", "rejected"), ("prompt", "context", "messages", "system", "tools")),
    (("messages",), ("system", "tools", "label", "completion")),
    (("prompt", "completion"), ("context", "history", "reasoning", "system", "tools", "label")),
    (("text",), ("text_pair", "label", "system")),
    (("prompt",), ("context", "system", "tools", "label")),
]
# Names that are too common to be the label, unless the text has no other column.
_LONE_LABELS = ("category", "intent", "class", "sentiment")
# Columns without which a prompt is usually incomplete.
_PROMPT_DETAILS = ("input", "context", "passage", "choices", "options")
_ID = re.compile(r"(.*_)?(id|idx|index)|unnamed:_0")
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}\"':]+)\}")
Getter = Callable[[dict[str, Any]], Any]


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def known_names(columns: Columns) -> set[str]:
    """The names that mark a table's header."""
    chosen = [spec for _, spec in columns if spec]
    chosen += [field for spec in chosen for field in _FIELD.findall(spec) if field]
    return {plain_name(name) for names in (*_ALIASES.values(), chosen) for name in names}


def column_hint(columns: dict[str, Any]) -> str:
    """The columns that a row has, and an override that uses them."""
    names = _leaves(columns)[:30]
    if missing := [name for name in columns if columns[name] is None and plain_name(name) in known_names(Columns())]:
        return f"Its '{missing[0]}' is null."
    likely = [name for name in names if not _ID.fullmatch(plain_name(name))]
    usual_names = _ALIASES["prompt"], (*_ALIASES["completion"], "ground_truth")
    first, last = (
        next((name for name in names if plain_name(name.rpartition(".")[2]) in usual), guess)
        for usual, guess in zip(usual_names, likely[:2] if len(likely) > 1 else ["COLUMN"] * 2, strict=True)
    )
    details = [name for name in _prompt_details(columns) if name not in (first, last)]
    overrides = f"{prompt_override(first[:40], details)} {shlex.quote(f'data.columns.completion={last[:40]}')}"
    return (
        f"The columns are: {', '.join(name[:40] for name in names)}. Say which is which, as in {overrides} "
        "(or data.columns.messages=, or data.columns.text=)."
    )


def prompt_override(prompt: str, details: list[str]) -> str:
    """The override, quoted for a shell, that puts more columns after the prompt."""
    if details:
        prompt = r"\n\n".join(spec if _FIELD.search(spec) else f"{{{spec}}}" for spec in (prompt, *details))
    return shlex.quote(f"data.columns.prompt={prompt}")


def unused_columns(parts: dict[str, str], row: dict[str, Any]) -> list[str]:
    """The columns that play no part, but probably should: all beside a text, and a prompt's details."""
    used = {_path(field) for spec in parts.values() for field in (spec, *_FIELD.findall(spec))}
    if parts.keys() == {"text"}:
        return [name for name in row if _path(name) not in used and not _ID.fullmatch(plain_name(name))]
    details = _prompt_details(row) if "prompt" in parts else []
    return [name for name in details if not any(_path(name)[: len(path)] == path for path in used if path)]


def _prompt_details(row: dict[str, Any]) -> list[str]:
    return [name for name in _leaves(row) if set(_path(name)) & set(_PROMPT_DETAILS)]


def _path(name: str) -> tuple[str, ...]:
    return tuple(map(plain_name, _steps(name)))


class Shaper:
    """Turns the rows of one source into records. Rows with the same columns are recognised once."""

    def __init__(self, options: ReadOptions) -> None:
        self._chosen = {part: spec for part, spec in options.columns if spec}
        self._system = options.system
        self._getters: dict[tuple[object, ...], dict[str, Getter]] = {}

    def parts(self, row: dict[str, Any]) -> dict[str, str]:
        """The column, field or format string for each part of this row."""
        taken = {plain_name(field) for spec in self._chosen.values() for field in (spec, *_FIELD.findall(spec))}
        free = {
            plain_name(key): key for key, value in row.items() if plain_name(key) not in taken and value is not None
        }
        found = {part: [free[name] for name in names if name in free] for part, names in _ALIASES.items()}
        if "prompt" in self._chosen:
            found["context"] = []
        elif not found["prompt"]:
            answered = "completion" in self._chosen or found["completion"]
            found["prompt"], found["context"] = found["context"] or (found["text"] if answered else []), []
        if found["text"] and not found["label"] and not (found["prompt"] or found["messages"] or found["chosen"]):
            found["label"] = _implied_label(row, found["text"][0]) if not found["input_ids"] else []
        found |= {part: [spec] for part, spec in self._chosen.items()}
        for needed, optional in _SHAPES:
            if all(found[part] for part in needed) and self._chosen.keys() - {"system"} <= {*needed, *optional}:
                for part in needed:
                    if len(found[part]) > 1 and plain_name(found[part][0]) != part:
                        choices = " or ".join(f"data.columns.{part}={name}" for name in found[part])
                        raise BadRow(f"more than one column could be the {part}. Set {choices}.")
                return {part: found[part][0] for part in (*needed, *optional) if found[part]}
        raise BadRow(f"it is not evident what to train on. {column_hint(row)}")

    def record(self, place: str, row: dict[str, Any]) -> Record:
        key = (*row, *[value is None for value in row.values()])
        if key not in self._getters:
            self._getters[key] = {part: _getter(part, spec, row) for part, spec in self.parts(row).items()}
        values = {part: get(row) for part, get in self._getters[key].items()}
        record = Record(place, label=as_text(values.get("label")), columns=row)
        if "input_ids" in values:
            record.input_ids, record.labels = _tokens(values)
        elif "text" in values:
            record.text, record.text_pair = as_text(values["text"]) or "", as_text(values.get("text_pair"))
            record.label = (record.label or "") if "label" in values else None
            record.system = as_text(values.get("system")) or self._system
            record.is_document = "text" in self._chosen and "label" not in self._chosen
        else:
            record.messages = _chat(values, record, "completion" in self._chosen)
            record.tools = to_tools(values.get("tools"))
            system = as_text(values.get("system")) or self._system
            if system and not (record.messages and record.messages[0]["role"] == "system"):
                record.messages.insert(0, {"role": "system", "content": system})
        return record


def _implied_label(row: dict[str, Any], text: str) -> list[str]:
    """A text's label under another name, or its null label or answer, which must not turn the row into a document."""
    others = {plain_name(name): name for name in row if name != text and not _ID.fullmatch(plain_name(name))}
    if others.keys() & {*_ALIASES["prompt"], *_ALIASES["messages"]}:
        return []
    names = ("label", *_ALIASES["completion"], *(_LONE_LABELS if len(others) == 1 else ()))
    return [others[name] for name in names if name in others]


def _chat(values: dict[str, Any], record: Record, completion_is_named: bool) -> list[Message]:
    messages = []
    if "messages" in values:
        messages = to_messages(values["messages"])
        if messages[-1]["role"] == "assistant":  # The chat has its answer, so the column is only a reference.
            if completion_is_named:
                raise BadRow("the chat ends with an answer, and data.columns.completion names another. Keep one.")
            values.pop("completion", None)
    elif "prompt" in values:
        messages = _history(values.get("history")) + _turns(values["prompt"], "user")
        if (context := as_text(values.get("context"))) and context.strip():
            messages[-1]["content"] += "\n\n" + context
        if not messages[-1]["content"].strip():
            raise BadRow("the prompt is empty.")
    if "chosen" in values:
        chosen, rejected = _turns(values["chosen"], "assistant"), _turns(values["rejected"], "assistant")
        if chosen[0]["role"] != "assistant":  # Each is a whole chat, and what they share is the prompt.
            shared = 0
            while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
                shared += 1
            messages, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        record.chosen, record.rejected = chosen, rejected
    elif "completion" not in values:
        return messages
    for message in messages:
        if message["role"] == "assistant":
            message["weight"] = 0
    if "completion" in values:
        messages += _turns(values["completion"], "assistant")
        if reasoning := as_text(values.get("reasoning")):
            messages[-1]["reasoning_content"] = reasoning
    return messages


def _turns(value: Any, role: str) -> list[Message]:
    return chat_in(value) or [{"role": role, "content": as_text(value) or ""}]


def _history(value: Any) -> list[Message]:
    """The earlier turns of an Alpaca row, as pairs of question and answer."""
    pairs = from_json_cell(value, "history") or []
    if is_chat(pairs):
        return to_messages(pairs)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow("history must be a list of [question, answer] pairs.")
    return [turn for question, answer in pairs for turn in _turns(question, "user") + _turns(answer, "assistant")]


def _tokens(values: dict[str, Any]) -> tuple[list[int], list[int]]:
    lists = {part: from_json_cell(value, part) for part, value in values.items() if part != "label"}
    ids = lists["input_ids"]
    for part, numbers in lists.items():
        if not isinstance(numbers, list) or not all(isinstance(n, int) and abs(n) < 2**31 for n in numbers):
            raise BadRow(f"{part} must be a list of whole numbers.")
        if len(numbers) != len(ids):
            raise BadRow(f"{part} has {len(numbers)} items, but input_ids has {len(ids)}.")
    ids, labels = [int(token) for token in ids], [int(label) for label in lists.get("labels", ids)]
    if min(ids, default=0) < 0 or any(label < 0 and label != IGNORE for label in labels):
        raise BadRow(f"a token id is negative. Only labels may be, and only {IGNORE}.")
    if "mask" in lists:
        labels = [label if keep else IGNORE for label, keep in zip(labels, lists["mask"], strict=True)]
    real = [index for index, keep in enumerate(lists.get("attention_mask", [1] * len(ids))) if keep]
    return [ids[index] for index in real], [labels[index] for index in real]


def _getter(part: str, spec: str, row: dict[str, Any]) -> Getter:
    if spec in row:
        return itemgetter(spec)
    if not any(_FIELD.findall(spec)):
        return lambda row: _look_up(part, spec, row)
    layout = spec.replace("\\n", "\n")  # A shell passes \n as two characters.

    def fill(row: dict[str, Any]) -> str:
        return _FIELD.sub(lambda m: (as_text(_look_up(part, m[1], row)) or "") if m[1] else m[0][0], layout)

    return fill


def _look_up(part: str, path: str, row: dict[str, Any]) -> Any:
    value: Any = row
    for step in [path] if path in row else _steps(path):
        if isinstance(value, str) and value[:1] in ("[", "{"):
            value = from_json_cell(value, path)
        if isinstance(value, list) and re.fullmatch(r"-?\d+", step) and -len(value) <= int(step) < len(value):
            value = value[int(step)]
        elif isinstance(value, dict) and (keys := [key for key in value if plain_name(key) == plain_name(step)]):
            value = value[step if step in value else keys[0]]
        else:
            names = _leaves(row)[:30]
            hint = did_you_mean(path, names)
            raise BadRow(f"data.columns.{part} names '{path}', but the columns are: {', '.join(names)}.{hint}")
    return value


@cache
def _steps(path: str) -> list[str]:
    return re.findall(r"[^.\[\]]+", path) or [path]


def _leaves(value: Any, path: str = "") -> list[str]:
    if isinstance(value, dict) and value:
        return [leaf for key, item in value.items() for leaf in _leaves(item, f"{path}.{key}" if path else key)]
    if isinstance(value, list) and value and isinstance(value[0], dict) and not is_chat(value):
        return _leaves(value[0], f"{path}.0")
    return [path]
