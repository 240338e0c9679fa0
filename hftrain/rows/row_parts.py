"""One part of a row, such as its prompt, as text or as turns. A structure is never taken for JSON by accident."""

import re
from typing import Any

from hftrain.records import BadRow, Message, is_chat
from hftrain.rows.cells import as_text, structure_in
from hftrain.rows.content import (
    Ambiguous,
    Content,
    holds_a_turn,
    is_alternatives,
    is_part,
    is_plain_list,
    read_parts,
)
from hftrain.rows.hints import override, with_details, words_inside
from hftrain.rows.media import is_decoded
from hftrain.rows.messages import as_messages, chat_in
from hftrain.rows.purpose import ANSWERS, Purpose
from hftrain.rows.reading import Keys, Reading

_REASONING_SWITCH = re.compile(r"on|off|true|false|yes|no|none|low|medium|high", re.IGNORECASE)
_ANSWER_LABEL = re.compile(r"\A\s*((### ?)?assistant:\s*)?", re.IGNORECASE)


class RowParts:
    """The value of each part of one row, with the column that it came from."""

    def __init__(
        self, values: dict[str, Any], specs: dict[str, str], named: dict[str, str], reading: Reading, purpose: Purpose
    ) -> None:
        self.values, self.specs, self.named = values, specs, named
        self.reading, self.purpose = reading, purpose

    def leave(self, part: str) -> None:
        if part in self.values:
            self.reading.leave(self.specs[part], self.values.pop(part))

    def text(self, part: str) -> str | None:
        value = self._value(part)
        if not isinstance(value, dict | list):
            return as_text(value)
        content = self._content(part, value)
        if content.calls or content.results or content.off:
            raise BadRow(f"'{self.specs[part]}' must be plain text, with no tool calls or weights.")
        return content.reasoning + content.text

    def turns(self, part: str, role: str) -> list[Message]:
        value = self._value(part)
        if chat := chat_in(value, self.specs[part], self.reading):
            return chat
        if not isinstance(value, dict | list):
            return [{"role": role, "content": as_text(value) or ""}]
        return as_messages(role, self._content(part, value))

    def _value(self, part: str) -> Any:
        """A table holds structures as text. Those that are more than data are read as they would be from JSON."""
        value = self.values.get(part)
        if not (self.reading.in_table and isinstance(value, str)) or self.reading.literal or part == "text":
            return value
        if (inner := structure_in(value)) is None:
            return value
        is_parts = _are_parts(inner.get("parts") if isinstance(inner, dict) else inner)
        from_pandas = is_plain_list(inner) and value.startswith("['") and part not in self.named
        is_more_than_data = is_parts or from_pandas or holds_a_turn(inner) or is_alternatives(inner)
        if is_more_than_data and part not in self.purpose.may_be_json:
            return inner
        self.reading.notes.update(["list_as_json"] if is_plain_list(inner) else [])
        return value

    def _content(self, part: str, value: Any) -> Content:
        """A list or an object in a column: content parts, data to be written as JSON, or too unclear to tell."""
        path, reading = self.specs[part], self.reading
        if is_decoded(value):
            raise BadRow(f"'{path}' holds an image or audio, and hftrain trains on text only.")
        if reading.literal:
            return Content(as_text(value) or "")
        if isinstance(value, dict) and _are_parts(value.get("parts")):
            with Keys(value, path, reading) as keys:
                keys.take("role")
                return read_parts(keys.take("parts"), f"{path}.parts", reading)
        if _are_parts(value) and (part not in ANSWERS or all(item.get("type") for item in value)):
            return read_parts(value, path, reading)
        if part == "system" and (chat := chat_in(value, path, reading)):
            return Content("\n\n".join(turn["content"] for turn in chat))
        if part not in self.purpose.may_be_json and (doubt := self._doubt(part, value)):
            raise Ambiguous(path, *doubt)
        reading.notes.add("list_as_json" if is_plain_list(value) else "written_as_json")
        return Content(as_text(value) or "")

    def _doubt(self, part: str, value: Any) -> tuple[str, str] | None:
        """What a structure may be other than data, and how to use it as that."""
        path, field = self.specs[part], words_inside(self.specs[part], value)
        choice = override(part, field)
        if part == "context":
            choice = override("prompt", with_details(self.specs["prompt"], [field]))
        if is_chat(value):
            return "holds a chat", f"To train on it as one, set {override('messages', path)}"
        if _are_parts(value) or holds_a_turn(value):
            return "holds messages or content parts", f"To train on their words, set {choice}"
        if is_alternatives(value) or (is_plain_list(value) and part not in self.named):
            what = "may be several accepted answers" if part in ANSWERS else "is a list"
            return what, f"To train on the first alone, set {choice}"
        return None


def read_answer(row: RowParts, part: str, continues: bool) -> list[Message]:
    value = row.values[part]
    if "transcript" in row.reading.notes and isinstance(value, str) and not continues:
        row.values[part] = _ANSWER_LABEL.sub("", value, 1)
    turns = row.turns(part, "assistant")
    reasoning = row.text("reasoning") if part == "completion" and "reasoning_content" not in turns[-1] else None
    if reasoning and not _REASONING_SWITCH.fullmatch(reasoning):  # Some data sets say there whether the model reasons.
        turns[-1]["reasoning_content"] = reasoning
        del row.values["reasoning"]
    return turns


def _are_parts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_part, value))
