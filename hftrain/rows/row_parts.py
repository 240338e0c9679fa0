"""One part of a row, such as its prompt, as text or as turns. A list or object that may not be data is refused."""

import re
from dataclasses import dataclass
from typing import Any

from hftrain.records import BadRow, Message, is_chat
from hftrain.rows.cells import as_text, structure_in
from hftrain.rows.content import (
    Ambiguous,
    Content,
    holds_a_turn,
    is_alternatives,
    is_content_part,
    is_plain_list,
    read_content_parts,
)
from hftrain.rows.hints import override, with_details, words_inside
from hftrain.rows.media import is_decoded
from hftrain.rows.messages import as_messages, chat_in
from hftrain.rows.purpose import ANSWERS, Purpose
from hftrain.rows.reading import Keys, Reading

_REASONING_SWITCH = re.compile(r"on|off|true|false|yes|no|none|low|medium|high", re.IGNORECASE)
_ANSWER_LABEL = re.compile(r"\A\s*((### ?)?assistant:\s*)?", re.IGNORECASE)


@dataclass(slots=True)
class RowParts:
    values: dict[str, Any]
    """The value of each part of one row."""
    specs: dict[str, str]
    """The column, field or format string that each came from."""
    named: dict[str, str]
    """Those of `specs` that `data.columns` gives."""
    reading: Reading
    purpose: Purpose

    def leave(self, part: str) -> None:
        if part in self.values:
            self.reading.leave(self.specs[part], self.values.pop(part))

    def text(self, part: str) -> str | None:
        value = self._value(part)
        if not isinstance(value, dict | list):
            return as_text(value)
        content = self._content(part, value)
        if content.calls or content.results or content.off or "parts" in content.message(part):
            raise BadRow(f"'{self.specs[part]}' must be plain text, with no tool calls, weights or pictures.")
        return content.reasoning + content.text

    def turns(self, part: str, role: str) -> list[Message]:
        value = self._value(part)
        if chat := chat_in(value, self.specs[part], self.reading):
            return chat
        if not isinstance(value, dict | list):
            return [{"role": role, "content": as_text(value) or ""}]
        return as_messages(role, self._content(part, value))

    def _value(self, part: str) -> Any:
        """The part's value. A table's cell is parsed if it spells messages, content parts or a list of answers."""
        value = self.values.get(part)
        if not (self.reading.in_table and isinstance(value, str)) or self.reading.literal or part == "text":
            return value
        if (inner := structure_in(value)) is None:
            return value
        has_content_parts = _are_content_parts(inner.get("parts") if isinstance(inner, dict) else inner)
        from_pandas = is_plain_list(inner) and value.startswith("['") and part not in self.named
        needs_parsing = has_content_parts or from_pandas or holds_a_turn(inner) or is_alternatives(inner)
        if needs_parsing and part not in self.purpose.may_be_json:
            return inner
        self.reading.notes.update(["list_as_json"] if is_plain_list(inner) else [])
        return value

    def _content(self, part: str, value: Any) -> Content:
        """A list or an object in a column: content parts, data to be written as JSON, or too unclear to tell."""
        path, reading = self.specs[part], self.reading
        if is_decoded(value):
            raise BadRow(f"'{path}' holds an image or audio, but the {part} must be text.")
        if reading.literal:
            return Content(as_text(value) or "")
        if isinstance(value, dict) and _are_content_parts(value.get("parts")):
            with Keys(value, path, reading) as keys:
                keys.take("role")
                return read_content_parts(keys.take("parts"), f"{path}.parts", reading)
        if _are_content_parts(value) and (part not in ANSWERS or all(item.get("type") for item in value)):
            return read_content_parts(value, path, reading)
        if part == "system" and (chat := chat_in(value, path, reading)):
            media = [each for turn in chat for each in turn.get("parts", [])]
            return Content("\n\n".join(turn["content"] for turn in chat), parts=media)
        if part not in self.purpose.may_be_json and (doubt := self._doubt(part, value)):
            raise Ambiguous(path, *doubt)
        reading.notes.add("list_as_json" if is_plain_list(value) else "written_as_json")
        return Content(as_text(value) or "")

    def _doubt(self, part: str, value: Any) -> tuple[str, str] | None:
        """Why a list or object may not be meant as JSON text, and the setting that would read it otherwise."""
        path, field = self.specs[part], words_inside(self.specs[part], value)
        choice = override(part, field)
        if part == "context":
            choice = override("prompt", with_details(self.specs["prompt"], [field]))
        if is_chat(value):
            return "holds a chat", f"To train on it as one, set {override('messages', path)}"
        if _are_content_parts(value) or holds_a_turn(value):
            return "holds messages or content parts", f"To train on their words, set {choice}"
        if is_alternatives(value) or (is_plain_list(value) and part not in self.named):
            what = "may be several accepted answers" if part in ANSWERS else "is a list"
            return what, f"To train on the first alone, set {choice}"
        return None


def read_answer(row: RowParts, part: str, after_prefill: bool) -> list[Message]:
    """The turns of the completion, or of the chosen or rejected answer."""
    value = row.values[part]
    if "transcript" in row.reading.notes and isinstance(value, str) and not after_prefill:
        row.values[part] = _ANSWER_LABEL.sub("", value, 1)
    turns = row.turns(part, "assistant")
    reasoning = row.text("reasoning") if part == "completion" and "reasoning_content" not in turns[-1] else None
    if reasoning and not _REASONING_SWITCH.fullmatch(reasoning):  # Some data sets say there whether the model reasons.
        turns[-1]["reasoning_content"] = reasoning
        del row.values["reasoning"]
    return turns


def _are_content_parts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_content_part, value))
