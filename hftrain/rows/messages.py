"""Bring the chats of OpenAI, Anthropic, Bedrock, Gemini, ShareGPT and ms-swift to the layout that templates take."""

import re
from typing import Any, Literal

from hftrain.records import ROLES, TURNED_OFF, BadRow, Message, is_chat
from hftrain.rows.cells import as_list, as_text, from_json_cell, snake_name, yes_or_no
from hftrain.rows.content import (
    SWITCHES,
    Content,
    is_turned_off,
    read_content,
    read_content_parts,
    read_result,
    reasoning_text,
    result_content,
)
from hftrain.rows.reading import Keys, Reading
from hftrain.rows.tools import to_call
from hftrain.rows.transcripts import read_transcript
from hftrain.rows.turns import continued, is_prefilled, joined

_CHAT_CELL = re.compile(r"""\[\s*\{\s*["']""")
_SPEAKER = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""")
# The keys of an object that holds a whole exchange, as ms-swift and XTuner write it.
_EXCHANGE = {
    "system": ("system",),
    "user": ("human", "user", "input", "question", "query"),
    "assistant": ("assistant", "gpt", "bot", "output", "answer", "response"),
}
# Some layouts give an answer's reasoning and each of its calls an entry of its own, to be joined to the answer.
_Fragment = Literal["reasoning", "call", None]


def chat_in(value: Any, path: str, reading: Reading) -> list[Message] | None:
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
    turns = as_list(value)
    return to_messages(turns, path, reading) if is_chat(turns) else None


def to_messages(value: Any, path: str, reading: Reading) -> list[Message]:
    if isinstance(value, str) and (turns := read_transcript(value, reading)):
        return turns
    value = from_json_cell(value, "the chat")
    if not isinstance(value, list) or not value:
        raise BadRow('the chat must be a list of messages, such as [{"role": "user", "content": "Hi"}].')
    messages: list[Message] = []
    last: _Fragment = None
    for number, turn in enumerate(value, 1):
        role = turn.get("role") if isinstance(turn, dict) and len(turn) == 2 else None
        # Most turns are already as templates want them, and take this faster way.
        follows_plain_turn = not messages or (len(messages[-1]) == 2 and not last)
        if role in ("system", "user", "assistant") and isinstance(turn.get("content"), str) and follows_plain_turn:
            messages.append({"role": role, "content": turn["content"]})
        else:
            try:
                last = _add(messages, last, turn, path, reading)
            except BadRow as cause:
                raise BadRow(f"message {number}: {cause}") from None
    if any(len(message) > 2 for message in messages):
        _name_results(messages)
    return messages


def as_messages(role: str, content: Content) -> list[Message]:
    """A turn for each tool result in the content, then the turn that has the rest of it."""
    message = content.message(role)
    if role != "assistant" and (content.calls or content.reasoning):
        raise BadRow(f"a {role} turn has {'a tool call' if content.calls else 'reasoning'}. Only an answer may.")
    if role == "assistant" and content.results:
        raise BadRow("an answer holds a tool's result. Give the result a turn of its own.")
    if content.reasoning:
        message["reasoning_content"] = content.reasoning
    if content.calls:
        message["tool_calls"] = content.calls
    if content.off:
        message["off"] = content.off
    return content.results + ([message] if content.text or content.parts or not content.results else [])


def _add(messages: list[Message], last: _Fragment, turn: Any, path: str, reading: Reading) -> _Fragment:
    """Add an entry to the chat, and say which fragment of an answer it was. `last` says that of the entry before."""
    if not isinstance(turn, dict):
        raise BadRow('it must be an object with "role" and "content".')
    with Keys(turn, path, reading) as keys:
        speaker = keys.take("role", "from", "author", "speaker")
        speaker = str(speaker.get("role") if isinstance(speaker, dict) else speaker or "").strip().lower()
        fragment: _Fragment = "call" if speaker == "tool_call" else None
        if speaker or "parts" in keys:
            new = _turn_with_role(speaker or "user", keys)  # Gemini may leave out a lone user's role.
        elif "type" in keys:
            new, fragment = _responses_item(keys)
        else:
            new = _exchange(keys)
    before = messages[-1] if messages and messages[-1]["role"] == new[0]["role"] == "assistant" else None
    if before and is_prefilled(messages):
        messages[-1] = continued(before, new.pop(0))
    elif before and (last == "reasoning" or fragment == "call"):
        if last != "reasoning" and before.get("weight", 1) != new[0].get("weight", 1):
            raise BadRow("one answer's text and calls have different weights. Give them the same.")
        messages[-1] = joined(before, new.pop(0))
    messages += new
    return fragment


def _turn_with_role(speaker: str, keys: Keys) -> list[Message]:
    if speaker not in ROLES:
        raise BadRow(f"the role '{speaker}' is unknown. Use system, user, assistant or tool.")
    role, reading, has_parts = ROLES[speaker], keys.reading, "parts" in keys and "content" not in keys
    path, value = keys.take_named("content", "parts", "value", "text", "message", "refusal")
    calls = [keys.take_named(name) for name in ("tool_calls", "function_call") if name in keys]
    if speaker in ("function_call", "tool_call"):
        content, calls = Content(), [(path, value), *calls]
    elif has_parts:
        content = read_content_parts(as_list(value), path, reading)
    elif role == "tool" and not _holds_results(value):
        content = result_content(path, value, reading)
    else:
        content = read_content(None if calls and value == [] else value, path, reading)
    for name, listed in calls:
        content.calls += [to_call(call, name, reading) for call in as_list(from_json_cell(listed, "tool_calls") or [])]
    if value is None and not content.calls:
        raise BadRow(f"it has no content. Its other keys are: {', '.join(keys.take_rest()) or 'none'}.")
    if role == "assistant":
        thoughts = [keys.take_named(name) for name in ("reasoning_content", "reasoning", "thinking") if name in keys]
        for name, thought in thoughts:
            if (text := reasoning_text(name, thought, reading)) and content.reasoning not in ("", text):
                reading.leave(name, thought)
            content.reasoning = content.reasoning or text
        name, detail = keys.take_named("train_detail", "training_detail", "train_details", "training_details")
        if stretches := _untrained_stretches(name, detail, content.text):
            content.off += stretches
            reading.switches.add(name)

    messages = as_messages(role, content)
    message = messages[-1]
    if "name" in keys:
        message["name"] = str(keys.take("name"))
    if "tool_call_id" in keys:
        message["tool_call_id"] = str(keys.take("tool_call_id"))
    has_weight = any(name in keys for name in SWITCHES)
    if is_turned_off(keys):
        message["weight"] = TURNED_OFF
    elif has_weight and role != "assistant":
        reading.notes.add("weight_on_a_prompt")
    if role == "assistant" and yes_or_no(keys.take("prefix", "partial")):
        message["prefill"] = len(message["content"])
    if "type" in keys and (kind := keys.take_named("type"))[1] != "message":
        reading.leave(*kind)
    return messages


def _holds_results(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value and isinstance(value[0], dict) else {}
    return first.get("type") == "tool_result" or "tool_result" in map(snake_name, first)


def _responses_item(keys: Keys) -> tuple[list[Message], _Fragment]:
    """An item of OpenAI's Responses layout, in which calls, their results and reasoning have no role."""
    kind = keys.take("type")
    if kind == "function_call_output":
        return [read_result(keys.take_rest(), keys.path, keys.reading)], None
    message: Message = {"role": "assistant", "content": ""}
    if is_turned_off(keys):
        message["weight"] = TURNED_OFF
    if kind == "function_call":
        return [message | {"tool_calls": [to_call(keys.take_rest(), keys.path, keys.reading)]}], "call"
    if kind == "reasoning":
        text = reasoning_text(*keys.take_named("content"), keys.reading)
        text = text or reasoning_text(*keys.take_named("summary"), keys.reading)
        return [message | {"reasoning_content": text} if text else message], "reasoning"
    raise BadRow(f"it has no role, and its type '{kind}' is unknown. Give it a role: user, assistant or tool.")


def _exchange(keys: Keys) -> list[Message]:
    said = {role: keys.take_named(*names) for role, names in _EXCHANGE.items()}
    if said["user"][1] is None and said["assistant"][1] is None:
        raise BadRow("it has no role. Use system, user, assistant or tool.")
    contents = {role: read_content(value, path, keys.reading) for role, (path, value) in said.items() if as_text(value)}
    messages = [message for role, content in contents.items() for message in as_messages(role, content)]
    if not messages:
        raise BadRow("it has no content.")
    if is_turned_off(keys):
        messages[-1]["weight"] = TURNED_OFF
    return messages


def _untrained_stretches(path: str, detail: Any, text: str) -> list[tuple[int, int]]:
    """From Axolotl's `train_detail`, in which `end_offset` is inclusive and only what is marked `train` is learnt."""
    if not (entries := from_json_cell(detail, path)):
        return []
    marked = []
    for entry in as_list(entries):
        entry = entry if isinstance(entry, dict) else {}
        begin, last, train = entry.get("begin_offset"), entry.get("end_offset"), yes_or_no(entry.get("train"))
        if not (type(begin) is type(last) is int and 0 <= begin <= last and begin < len(text)) or train is None:
            raise BadRow(
                f"each entry of train_detail needs a begin_offset and an end_offset within the answer's {len(text)} "
                f"characters, and train: true or false. To train without it, set data.ignore={path}."
            )
        marked.append((begin, min(last + 1, len(text)), train))
    off, reached = [(begin, end) for begin, end, train in marked if not train], 0
    for begin, end, _ in [*sorted(marked), (len(text), 0, True)]:
        off += [(reached, begin)] if begin > reached else []
        reached = max(reached, end)
    return off


def _name_results(messages: list[Message]) -> None:
    """Give each tool result the name of its call, which many templates write."""
    names: dict[str, str] = {}
    for message in messages:
        names |= {str(call["id"]): call["function"]["name"] for call in message.get("tool_calls", []) if "id" in call}
        if message.get("name", "") is None:
            del message["name"]
            if (known := message.get("tool_call_id")) in names:
                message["name"] = names[known]
