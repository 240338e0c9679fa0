"""The one shape that every row becomes, whatever file and layout it came from."""

from dataclasses import dataclass, field
from typing import Any

from hftrain.errors import UserError

IGNORE = -100

# `role` and `content` (a string); where the row has them, `reasoning_content`, `tool_calls`, `tool_call_id` and
# `name`; and `weight: 0` on an assistant turn that is not to be learnt.
Message = dict[str, Any]
# What a record becomes: token ids, and whatever else its method trains on.
Example = dict[str, Any]
_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "model", "bot", "ai", "chatgpt", "function_call"),
    "tool": ("tool", "function", "observation", "ipython", "function_response"),
}
ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}


def is_message(value: Any) -> bool:
    """Whether an object is a chat's turn, and not data that happens to have a `role` or a `from`."""
    if not isinstance(value, dict):
        return False
    turn = {str(key).strip().lower(): item for key, item in value.items()}
    speaker = str(turn.get("role", turn.get("from"))).strip().lower()
    said = turn.keys() & {"content", "value", "text", "parts", "tool_calls", "function_call"}
    return {"role", "content"} <= turn.keys() or (speaker in ROLES and bool(said))


class BadRow(Exception):
    """What is wrong with a row, raised by code that does not know where the row is."""


class RowError(UserError):
    """A row that cannot be used. Readers yield it rather than raise it, so that the row can be skipped."""

    def __init__(self, place: str, cause: object) -> None:
        super().__init__(f"{place}: {cause}")


# A row's place, such as "chats.jsonl, line 7", and its values.
Row = tuple[str, dict[str, Any]]


@dataclass(slots=True)
class Record:
    place: str = ""
    messages: list[Message] | None = None
    """A chat. It ends with the user's turn if the row has no answer, or if it has `chosen` and `rejected`."""
    tools: list[dict[str, Any]] | None = None
    chosen: list[Message] | None = None
    rejected: list[Message] | None = None
    text: str | None = None
    text_pair: str | None = None
    label: str | None = None
    """As written; JSON's true and false are "true" and "false"."""
    system: str | None = None
    """The system prompt for a text whose label is its answer. A chat has its own among its messages."""
    is_document: bool = False
    """The config names the text and no label, so a label is not the text's answer."""
    input_ids: list[int] | None = None
    labels: list[int] | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    """The whole row as it was read."""

    def prompt_and_reference(self) -> tuple[list[Message], str | None]:
        """The turns before the last answer, and that answer's text. The turns are empty if the row is no chat."""
        if self.messages is None:
            if self.text is None or self.label is None:
                return [], None
            system = [{"role": "system", "content": self.system}] if self.system else []
            text = "\n\n".join(filter(None, [self.text, self.text_pair]))
            return [*system, {"role": "user", "content": text}], self.label
        turns = [{k: v for k, v in turn.items() if k != "weight"} for turn in self.messages + (self.chosen or [])]
        if turns and turns[-1]["role"] == "assistant":
            return turns[:-1], turns[-1]["content"]
        return turns, None

    def characters(self) -> int:
        """A rough size, by which batches are bounded."""
        turns = (self.messages or []) + (self.chosen or []) + (self.rejected or [])
        return len(self.text or self.input_ids or "") + sum(len(turn["content"]) for turn in turns)
