"""The one shape that every row becomes, whatever file and layout it came from."""

from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, Required, TypedDict, cast

from hftrain.errors import UserError

IGNORE = -100  # The label of a token that has no loss.


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class MediaPart(TypedDict):
    type: Literal["image", "audio"]
    source: "str | bytes | MediaFile"
    """A path, URL or data URL, or a file's bytes; for a vision-language model, the file. Nothing has been decoded."""
    index: NotRequired[int]
    """While a row is read: which picture of its column an empty part stands for."""


@dataclass(frozen=True)
class MediaFile:
    """The value of an `image` or `audio` column. It has a path or bytes, and has not been decoded."""

    name: str
    """Without its folder. Bytes may have none."""
    path: str | None = None
    data: bytes | None = field(default=None, repr=False)


class Function(TypedDict):
    name: str
    arguments: Any


class ToolCall(TypedDict):
    id: NotRequired[str]
    type: Literal["function"]
    function: Function


class Message(TypedDict, total=False):
    """One turn of a chat, with the keys that chat templates read. The last three are never given to a template."""

    role: Required[str]
    """system, user, assistant or tool."""
    content: Required[str]
    """All of its text."""
    parts: list[TextPart | MediaPart]
    """Its content parts in order: text, pictures and sounds. A message that is all text has no such key."""
    reasoning_content: str
    tool_calls: list[ToolCall]
    tool_call_id: str
    name: str | None
    weight: int
    """0 for an answer that is context, and not trained."""
    off: list[tuple[int, int]]
    """The start and end of each stretch of `content` that is not trained."""
    prefill: int
    """How many characters at the start of `content` belong to the prompt."""


NOT_FOR_TEMPLATES = ("weight", "off", "prefill")
# The weight of a turn that the row turns off. `data.train_on=everything` skips it, but trains a weight of 0 (context).
TURNED_OFF = False
# What a record becomes: token ids, and whatever else its method trains on.
Example = dict[str, Any]
_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "model", "bot", "ai", "chatgpt", "chatbot", "function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response", "tool_result"),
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


def is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    # In OpenAI's Responses layout, an answer may start with a call or with reasoning, which have no role.
    is_item = isinstance(first, dict) and any(
        first.get("type") == kind and key in first
        for kind, key in (("function_call", "call_id"), ("reasoning", "summary"))
    )
    return is_item or is_message(first)


def parts_of(turn: Message) -> list[TextPart | MediaPart]:
    """A message's content parts, whether or not it has media."""
    if "parts" in turn:
        return turn["parts"]
    return [{"type": "text", "text": turn["content"]}] if turn["content"] else []


def pictures_in(messages: list[Message]) -> list[MediaFile]:
    """Those that were read for a vision-language model, in order."""
    sources = (part.get("source") for turn in messages for part in turn.get("parts", ()))
    return [source for source in sources if isinstance(source, MediaFile)]


def for_template(turn: Message) -> Message:
    """A copy with only what a template should see."""
    if "parts" in turn and not pictures_in([turn]):
        raise BadRow("a message has a picture or a sound, but the chat template is given text only.")
    return cast(Message, {key: value for key, value in turn.items() if key not in NOT_FOR_TEMPLATES})


class BadRow(Exception):
    """What is wrong with a row, raised by code that does not know where the row is."""


class RowError(UserError):
    """A row that cannot be used. Readers yield it rather than raise it, so that the row can be skipped."""

    def __init__(self, place: str, cause: object, values: dict[str, Any] | None = None) -> None:
        super().__init__(f"{place}: {cause}")
        self.values = values
        """The row, if it could be read."""


# A row's place, such as "chats.jsonl, line 7", and its values.
Row = tuple[str, dict[str, Any]]


@dataclass(slots=True)
class Record:
    """A row in standard form. Its "parts" are the keys of `data.columns` and the like: prompt, text, label."""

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
    values: dict[str, Any] = field(default_factory=dict)
    """The method's own columns, by their names in `method.columns`, each as its declared type."""
    columns: dict[str, Any] = field(default_factory=dict)
    """The whole row as it was read. A column that an encoder reads here counts as used."""
    parts: dict[str, str] = field(default_factory=dict)
    """The column, field or format string that each part came from. Not to be confused with a message's `parts`."""
    unused: dict[str, list[Any]] = field(default_factory=dict)
    """The values that nothing has read, by column or key."""
    notes: set[str] = field(default_factory=set)
    """What was done to the row while it was read, as keys of `reasons.REASONS`."""
    switches: set[str] = field(default_factory=set)
    """The columns and keys, such as `weight`, that have kept the row or some of it from being trained."""
    template_options: dict[str, Any] = field(default_factory=dict)
    """The row's `chat_template_kwargs`."""
    literal: bool = False
    """The source has `data.literal` set."""
    named: frozenset[str] = frozenset()
    """The parts that `data.columns` names."""

    @property
    def has_answer(self) -> bool:
        return bool(self.chosen) or any(turn["role"] == "assistant" for turn in self.messages or [])

    @property
    def last_turn(self) -> Message:
        """The end of the chat, or of its chosen answer. It is empty if the row is no chat."""
        turns = self.chosen or self.messages
        return turns[-1] if turns else {"role": "", "content": ""}

    def leave_parts(self, *parts: str) -> None:
        """Count these parts of the row as unused. An encoder calls it for those that its method does not read."""
        for part in parts:
            value = self.label if part == "label" else self.columns.copy().get(self.parts.get(part, ""), part)
            if part in self.parts and value not in (None, "", [], {}):
                self.unused.setdefault(self.parts[part], []).append(value)

    def leave_all_but_words(self) -> None:
        """Count all but each turn's content as unused, for an encoder that has no chat template."""
        self.leave_parts("tools", "functions", "options")
        for turn in (self.messages or []) + (self.chosen or []) + (self.rejected or []):
            for key, value in turn.items():
                if key not in ("role", "content", *NOT_FOR_TEMPLATES):
                    self.unused.setdefault(f"a message's {key}", []).append(value)

    def prompt_and_reference(self) -> tuple[list[Message], str | None]:
        """The turns before the last answer, and that answer's text. The turns are empty if the row is no chat."""
        if self.messages is None:
            if self.text is None or self.label is None:
                return [], None
            system: list[Message] = [{"role": "system", "content": self.system}] if self.system else []
            text = "\n\n".join(filter(None, [self.text, self.text_pair]))
            return [*system, {"role": "user", "content": text}], self.label
        chat = self.messages + (self.chosen or [])
        turns = [for_template(turn) for turn in chat]
        if not turns or turns[-1]["role"] != "assistant":
            return turns, None
        answer, given = turns.pop()["content"], chat[-1].get("prefill", 0)
        if given:
            return [*turns, {"role": "assistant", "content": answer[:given], "prefill": given}], answer[given:] or None
        return turns, answer

    def characters(self) -> int:
        """A rough size, by which batches are bounded."""
        turns = (self.messages or []) + (self.chosen or []) + (self.rejected or [])
        size = len(self.text or self.input_ids or str(self.values or "")) + sum(len(turn["content"]) for turn in turns)
        return size + sum(len(file.data or b"") for file in self.media_files())

    def media_files(self) -> list[MediaFile]:
        own = [value for value in self.values.values() if isinstance(value, MediaFile)]
        return own + pictures_in(self.messages or [])
