"""Bring OpenAI and ShareGPT chats to the one message layout that chat templates take."""

import ast
import contextlib
import math
import re
from typing import Any

from hftrain.data.json_rows import as_written, parse
from hftrain.data.records import ROLES, BadRow, Message, is_message

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "loss", "train", "training")
_PYTHON_CELL_CHARACTERS = 1_000_000  # Python's parser needs far more memory than the text.
_CHAT_CELL = re.compile(r"""\[\s*\{\s*["']""")
_SPEAKER = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""")


def as_text(value: Any) -> str | None:
    """A value as it was typed. Objects and lists are their JSON."""
    if value is None or isinstance(value, str):
        return value
    if type(value) is float and math.isnan(value):  # How pandas writes a missing value.
        return None
    if isinstance(value, bytes):
        raise BadRow("a column holds bytes, not text. Choose another with data.columns.")
    return as_written(value) if isinstance(value, dict | list | int | float) else str(value)


def from_json_cell(value: Any, what: str) -> Any:
    """A table can hold a list or an object only as text: JSON, or Python's notation as pandas writes it."""
    if not isinstance(value, str):
        return value
    try:
        return parse(value) if value.strip() else None
    except BadRow as cause:
        if value.startswith(("[{'", "{'", "[['")) and len(value) < _PYTHON_CELL_CHARACTERS:
            with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
                return parse(as_written(ast.literal_eval(value)))
        raise BadRow(f"{what} must be a list or an object, or its JSON text, but {cause}") from None


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0])


def chat_in(value: Any) -> list[Message] | None:
    """The turns that a prompt or an answer holds, as a list or as a table's cell, or None if it is ordinary content."""
    if isinstance(value, str):
        if not (value.startswith("[") and _CHAT_CELL.match(value)):
            return None
        try:
            value = from_json_cell(value, "the chat")
        except BadRow:
            if _SPEAKER.search(value):
                raise
            return None
    turns = value if isinstance(value, list) else [value]
    return to_messages(turns) if is_chat(turns) else None


def to_messages(value: Any) -> list[Message]:
    value = from_json_cell(value, "the chat")
    if not isinstance(value, list) or not value:
        raise BadRow('the chat must be a list of messages, such as [{"role": "user", "content": "Hi"}].')
    messages = []
    for number, turn in enumerate(value, 1):
        try:
            messages.append(_to_message(turn))
        except BadRow as cause:
            raise BadRow(f"message {number}: {cause}") from None
    return messages


def to_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = from_json_cell(value, "tools")
    if not tools:
        return None
    tools = [from_json_cell(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("tools must be a list of JSON schemas.")
    return tools


def _to_message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise BadRow('it must be an object with "role" and "content".')
    role = turn.get("role")
    if len(turn) == 2 and isinstance(role, str) and ROLES.get(role) == role and isinstance(turn.get("content"), str):
        return {"role": role, "content": turn["content"]}

    turn = {key.strip().lower(): value for key, value in turn.items() if value is not None}
    speaker = str(turn.get("role", turn.get("from", ""))).strip().lower()
    if speaker not in ROLES:
        raise BadRow(f"the role '{speaker}' is unknown. Use system, user, assistant or tool.")
    content = next((turn[key] for key in ("content", "value", "text") if key in turn), None)
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        content, calls = "", content
    reasoning = next((as_text(turn[key]) for key in _REASONING_KEYS if turn.get(key)), None)
    if isinstance(content, list) and content and all(isinstance(part, dict) and "type" in part for part in content):
        content, thought = _join_parts(content)
        reasoning = reasoning or thought
    if content is None and not calls:
        raise BadRow(f"it has no content. Its keys are: {', '.join(turn)}.")

    message: Message = {"role": ROLES[speaker], "content": as_text(content) or ""}
    message |= {key: str(turn[key]) for key in ("name", "tool_call_id") if key in turn}
    if message["role"] != "assistant":
        return message
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls := from_json_cell(calls, "tool_calls"):
        message["tool_calls"] = [_to_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    weight = next((turn[key] for key in _WEIGHT_KEYS if key in turn), 1)
    if weight in (0, "0"):
        message["weight"] = 0
    elif weight not in (1, "1"):
        raise BadRow(f"its weight is {weight}. A weight is 1 (learn this answer) or 0 (context only).")
    return message


def _join_parts(parts: list[dict[str, Any]]) -> tuple[str, str]:
    """The text and the reasoning in a list of content parts."""
    text, reasoning = [], []
    for part in parts:
        if part["type"] in ("text", "input_text", "output_text") and "text" in part:
            text.append(as_text(part["text"]) or "")
        elif part["type"] in ("thinking", "reasoning"):
            reasoning.append(as_text(part.get(part["type"], part.get("text"))) or "")
        else:
            raise BadRow(f"it has a part of type '{part['type']}'. hftrain trains on text only.")
    return "".join(text), "".join(reasoning)


def _to_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow('a tool call must have "name" and "arguments".')
    # OpenAI stores the arguments as JSON text, which templates would quote a second time.
    arguments = from_json_cell(function.get("arguments", function.get("parameters")), "a tool call's arguments")
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}
