"""The content of one turn: plain text, content parts as OpenAI and others write them, or data to be written as JSON."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from hftrain.records import ROLES, BadRow, MediaPart, Message, TextPart, ToolCall, is_message
from hftrain.rows.cells import as_list, as_text, snake_name, yes_or_no
from hftrain.rows.media import MEDIA_TYPES, TEXT_ONLY, read_media
from hftrain.rows.reading import Keys, Reading
from hftrain.rows.tools import to_call

# A part's kind is its `type`, or in Bedrock's and Gemini's layouts its key.
_KINDS = {
    **dict.fromkeys(("tool_use", "function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool_result", "function_response"), "result"),
    **dict.fromkeys(("thinking", "reasoning", "reasoning_content", "reasoning_text", "summary_text"), "reasoning"),
    **dict.fromkeys(MEDIA_TYPES, "media"),
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text"),
    **dict.fromkeys(("cache_point", "redacted_thinking"), "no text"),
}
# The keys by which trainers say whether a turn or a content part is trained.
SWITCHES = (
    *("weight", "loss", "train", "training", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "trainable"),
    *("train_on", "train_on_turn", "learn", "compute_loss", "calculate_loss", "train_weight", "sample_weight"),
)
# Keys that a content part with no `type` may have beside the one that says its kind.
_ANNOTATIONS = {*SWITCHES, "masked", "thought", "thought_signature", "cache_control", "video_metadata"}
_KEYS_OF_ALTERNATIVES = {"answer_start", "answer_starts", "aliases", "normalized_aliases"}


@dataclass
class Content:
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    off: list[tuple[int, int]] = field(default_factory=list)
    """The stretches of `text` that the row turns off."""
    parts: list[TextPart | MediaPart] = field(default_factory=list)

    def message(self, role: str) -> Message:
        """Its text and media as a turn."""
        message: Message = {"role": role, "content": self.text}
        if any(part["type"] != "text" for part in self.parts):
            message["parts"] = self.parts
        return message


class Ambiguous(BadRow):
    """A list or object that may or may not be meant as JSON. `remedy` is how to say that it is not."""

    def __init__(self, path: str, what: str, remedy: str) -> None:
        super().__init__(f"'{path}' {what}. {remedy} (or, to train on its JSON text, set data.literal=true).")


def is_turned_off(keys: Keys) -> bool:
    """Whether a turn or a part has a loss weight of zero, in any of its usual spellings."""
    off = False
    for name in filter(keys.__contains__, (*SWITCHES, "masked")):
        path, value = keys.take_named(name)
        if (switch := yes_or_no(value)) is None:
            raise BadRow(
                f"its {name} is {value!r:.40}. A weight is 1 (learn this answer) or 0 (context only). To train "
                f"without it, set data.ignore={path}."
            )
        if switch == (name == "masked"):
            keys.reading.switches.add(path)
            off = True
    return off


def is_content_part(value: Any) -> bool:
    """Whether an object is a content part, and not data that happens to have a `text` or a `type`."""
    if not isinstance(value, dict):
        return False
    names = {snake_name(key) for key, item in value.items() if item is not None}
    if "type" not in names:
        return len(names - _ANNOTATIONS) == 1 and names - _ANNOTATIONS <= _KINDS.keys()
    kind = _KINDS.get(name := snake_name(str(value.get("type"))))
    # A part of each kind has its payload under one of these keys.
    wanted = {"text": {"text", "content", name}, "reasoning": {"text", name}, "call": {"name", "function"}}
    return kind is not None and not names.isdisjoint(wanted.get(kind, names))


def read_content_parts(parts: list[Any], path: str, reading: Reading) -> Content:
    content = Content()
    length = 0
    for part in parts:
        with Keys({"text": part} if isinstance(part, str) else _object(part), path, reading) as keys:
            text, off = _read_part(keys, content), is_turned_off(keys)
        if off and not text:
            raise BadRow("only a text part can be turned off by itself. Give the whole message a weight of 0.")
        if off:
            content.off.append((length, length + len(text)))
        if text:
            content.parts.append({"type": "text", "text": text})
        length += len(text)
    content.text = "".join(part["text"] for part in content.parts if part["type"] == "text")
    return content


def _object(part: Any) -> dict[str, Any]:
    if not isinstance(part, dict):
        raise BadRow(f'{part!r:.40} is not a content part, such as {{"type": "text", "text": "Hi"}}.')
    return part


def _read_part(keys: Keys, content: Content) -> str:
    """Adds the part's reasoning, call, result or media to the content, and returns its text."""
    typed = "type" in keys
    name = snake_name(str(keys.take("type"))) if typed else next(filter(keys.__contains__, _KINDS), "unknown")
    kind = "reasoning" if yes_or_no(keys.take("thought")) else _KINDS.get(name)
    if kind is None:
        raise BadRow(
            f"it has a part of unknown type '{name}'. If the content is data, not parts, set data.literal=true."
        )
    if kind == "media" and not keys.reading.media:
        raise BadRow(f"it has a part of type '{name}', but {TEXT_ONLY}.")
    if not typed:
        keys.reading.notes.add("untyped_parts")
    if kind == "text":
        return as_text(keys.take(name, "text", "content")) or ""
    if kind == "reasoning":
        content.reasoning += reasoning_text(*keys.take_named(name, "text"), keys.reading)
    elif kind == "media":
        content.parts.append(read_media(name, keys))
    elif kind in ("call", "result"):
        path, inner = (keys.path, keys.take_rest()) if typed else keys.take_named(name)
        if kind == "call":
            content.calls.append(to_call(inner, path, keys.reading))
        else:
            content.results.append(read_result(_object(inner), path, keys.reading))
    return ""


def reasoning_text(path: str, value: Any, reading: Reading) -> str:
    if isinstance(value, dict):  # Bedrock nests it twice.
        with Keys(value, path, reading) as keys:
            return reasoning_text(*keys.take_named("reasoning_text", "text"), reading)
    if isinstance(value, list):
        content = read_content_parts(value, path, reading)
        if "parts" in content.message("assistant"):
            raise BadRow("its reasoning has a picture or a sound. Move that to the message's content.")
        return content.reasoning + content.text
    return as_text(value) or ""


def read_result(result: dict[str, Any], path: str, reading: Reading) -> Message:
    with Keys(result, path, reading) as keys:
        keys.take("type")
        name, call_id = keys.take("name"), keys.take("tool_use_id", "tool_call_id", "call_id", "id")
        message = result_content(*keys.take_named("content", "response", "output"), reading).message("tool")
    message["name"] = str(name) if name else None  # None is filled in from the call, once the whole chat is read.
    if call_id:
        message["tool_call_id"] = str(call_id)
    return message


def result_content(path: str, value: Any, reading: Reading) -> Content:
    """What a tool returned. Anything but content parts is its data, and is written as JSON."""
    items = value if isinstance(value, list) else []
    parts = [{"text": as_text(item["json"])} if _only(item, "json") else item for item in items]
    if not (parts and all(map(is_content_part, parts))):
        return Content(as_text(value) or "")
    content = read_content_parts(parts, path, reading)
    return Content(content.text, parts=content.parts)


def read_content(value: Any, path: str, reading: Reading) -> Content:
    """The content of a message, where a list of parts is what one expects."""
    if not isinstance(value, dict | list):
        return Content(as_text(value) or "")
    items = as_list(value)
    typed = bool(items) and all(isinstance(item, dict) and "type" in item for item in items)
    has_parts = any(map(is_content_part, items))
    if reading.literal:
        return read_content_parts(items, path, reading) if typed and has_parts else Content(as_text(value) or "")
    if isinstance(value, dict) and isinstance(value.get("parts"), list) and value.keys() <= {"parts", "content_type"}:
        return read_content_parts(value["parts"], f"{path}.parts", reading)  # ChatGPT's export.
    if (typed and has_parts) or (isinstance(value, list) and (typed or has_parts)):
        return read_content_parts(items, path, reading)
    if _only(value, "text") or is_plain_list(value) or holds_a_turn(value):
        raise Ambiguous(path, "is neither text nor content parts", "If it is the message's words, make it a string")
    reading.notes.add("written_as_json")
    return Content(as_text(value) or "")


def is_plain_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and not any(isinstance(item, dict | list) for item in value)


def is_alternatives(value: Any) -> bool:
    """Whether it holds several accepted answers to a question, as SQuAD and TriviaQA keep them."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and not _KEYS_OF_ALTERNATIVES.isdisjoint(map(snake_name, first))


def holds_a_turn(value: Any) -> bool:
    """Whether a chat's message or a typed text part is somewhere inside."""
    return any(
        (is_message(item) and str(item.get("role", item.get("from"))).lower() in ROLES)
        or (item.get("type") in ("text", "output_text") and item.keys() == {"type", "text"})
        for item in _objects(value)
    )


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _objects(item)


def _only(value: Any, key: str) -> bool:
    return isinstance(value, dict) and value.keys() == {key}
