"""Recognise which column plays which part, and turn a row into a Record."""

import re
from collections.abc import Callable
from functools import cache
from operator import itemgetter
from typing import Any

from hftrain.config.data import Columns, ReadOptions
from hftrain.data.messages import as_text, from_json_cell, is_chat, to_messages, to_tools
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
    (("messages",), ("system", "tools", "label")),
    (("prompt", "completion"), ("context", "history", "reasoning", "system", "tools", "label")),
    (("text",), ("text_pair", "label")),
    (("prompt",), ("context", "system", "tools", "label")),
]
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
    likely = [name for name in names if not re.fullmatch(r"(.*_)?(id|idx|index)", plain_name(name))]
    first, last = (
        next((name for name in names if plain_name(name.rpartition(".")[2]) in _ALIASES[part]), guess)
        for part, guess in zip(("prompt", "completion"), likely[:2] if len(likely) > 1 else ["COLUMN"] * 2, strict=True)
    )
    overrides = " ".join(
        f"'{word}'" if " " in word else word
        for word in (f"data.columns.prompt={first[:40]}", f"data.columns.completion={last[:40]}")
    )
    return (
        f"The columns are: {', '.join(name[:40] for name in names)}. Say which is which, as in {overrides} "
        "(or data.columns.messages=, or data.columns.text=)."
    )


class Shaper:
    """Turns the rows of one source into records. Rows with the same columns are recognised once."""

    def __init__(self, options: ReadOptions) -> None:
        self._chosen = {part: spec for part, spec in options.columns if spec}
        self._system = options.system
        self._getters: dict[tuple[str, ...], dict[str, Getter]] = {}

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
        key = tuple([name for name, value in row.items() if value is not None])
        if key not in self._getters:
            self._getters[key] = {part: _getter(part, spec, row) for part, spec in self.parts(row).items()}
        values = {part: get(row) for part, get in self._getters[key].items()}
        record = Record(place, label=as_text(values.get("label")), columns=row)
        if "input_ids" in values:
            record.input_ids, record.labels = _tokens(values)
        elif "text" in values:
            record.text, record.text_pair = as_text(values["text"]) or "", as_text(values.get("text_pair"))
        else:
            record.messages = _chat(values, record)
            record.tools = to_tools(values.get("tools"))
            system = as_text(values.get("system")) or self._system
            if system and not (record.messages and record.messages[0]["role"] == "system"):
                record.messages.insert(0, {"role": "system", "content": system})
        return record


def _chat(values: dict[str, Any], record: Record) -> list[Message]:
    messages = []
    if "messages" in values:
        messages = to_messages(values["messages"])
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
    if isinstance(value, str):
        if not (value.startswith("[") and re.match(r'\[\s*\{\s*"(role|from)"\s*:', value)):
            return [{"role": role, "content": value}]
        value = from_json_cell(value, "the chat")
    if is_chat(value) or is_chat([value]):
        return to_messages(value if isinstance(value, list) else [value])
    return [{"role": role, "content": as_text(value) or ""}]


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
