"""Put a row's columns together as one chat: its system prompt, history, prompt and answers."""

import re
from itertools import cycle
from typing import Any

from hftrain.records import BadRow, Message, Record
from hftrain.rows.cells import from_json_cell, is_empty, snake_name
from hftrain.rows.messages import to_messages
from hftrain.rows.preferences import read_pair, without_candidates
from hftrain.rows.row_parts import RowParts, read_answer
from hftrain.rows.transcripts import read_transcript
from hftrain.rows.turns import answered, as_context, is_prefilled, repeats, shared_turns

_ENDS_WITH_ASSISTANT = re.compile(r"(\n|### ?)assistant:\s*\Z", re.IGNORECASE)


def read_chat(row: RowParts, record: Record) -> list[Message]:
    """The record's messages. A preference's two answers are set on the record."""
    messages = _opening(row)
    if pair := read_pair(row, messages):
        messages, record.chosen, record.rejected = pair
    elif "completion" in row.values:
        messages = answered(as_context(messages), read_answer(row, "completion", is_prefilled(messages)))
    row.leave("reasoning")
    return _with_history(row, messages)


def with_system(row: RowParts, messages: list[Message], default: str | None) -> list[Message]:
    system = row.text("system")
    if not (messages and messages[0]["role"] == "system"):
        system = system or default
        return [{"role": "system", "content": system}, *messages] if system else messages
    if system and system.strip() not in messages[0]["content"]:
        row.leave("system")
    return messages


def _opening(row: RowParts) -> list[Message]:
    """The chat or the prompt. If it ends with the start of an answer, that turn is marked as a prefill."""
    values = row.values
    if "messages" in values:
        messages = to_messages(without_candidates(row), row.specs["messages"], row.reading)
        if not _is_only_history(row, messages):
            if messages[-1]["role"] == "assistant" and not is_prefilled(messages):
                _settle_two_answers(row, messages)
            for part in ("prompt", "context"):
                if part in values and not repeats(row.turns(part, "user"), messages):
                    row.leave(part)
            return messages
        row.reading.notes.add("chat_as_history")
        return messages + _prompt(row)
    return _prompt(row) if "prompt" in values else []


def _is_only_history(row: RowParts, chat: list[Message]) -> bool:
    """Whether the row's prompt and its answers are a further exchange, which the chat does not have yet."""
    prompt, answer = row.values.get("prompt"), row.values.get("completion", row.values.get("chosen"))
    if not (isinstance(prompt, str) and isinstance(answer, str)) or chat[-1]["role"] not in ("system", "assistant"):
        return False
    is_asked = any(prompt.strip() in turn["content"] for turn in chat if turn["role"] != "assistant")
    return not is_asked and answer.strip() != chat[-1]["content"].strip()


def _prompt(row: RowParts) -> list[Message]:
    prompt = row.values["prompt"]
    # A dialogue to be continued ends with "Assistant:". One to be summarised or judged does not, and stays text.
    is_transcript = isinstance(prompt, str) and (
        prompt.startswith("\n\nHuman: ") or _ENDS_WITH_ASSISTANT.search(prompt[-40:])
    )
    messages = (is_transcript and read_transcript(prompt, row.reading)) or row.turns("prompt", "user")
    if (context := row.text("context")) and context.strip():
        asked = next((turn for turn in reversed(messages) if turn["role"] != "assistant"), messages[-1])
        asked["content"] += "\n\n" + context
        asked.get("parts", []).append({"type": "text", "text": "\n\n" + context})
    if messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1] and not row.reading.literal:
        row.reading.notes.add("prefill")
        messages[-1]["prefill"] = len(messages[-1]["content"])
    elif messages[-1]["role"] != "tool" and not messages[-1]["content"].strip() and not _has_picture(row, messages[-1]):
        raise BadRow("the prompt is empty.")
    return messages


def _has_picture(row: RowParts, turn: Message) -> bool:
    return "parts" in turn or not is_empty(row.values.get("image"))


def _settle_two_answers(row: RowParts, messages: list[Message]) -> None:
    """When the chat ends with an answer and a column holds another, keep one and account for the other."""
    if "chosen" in row.values:
        last = messages.pop()
        if not any(repeats([last], row.turns(side, "assistant")) for side in ("chosen", "rejected")):
            row.reading.leave(f"the last answer of {row.specs['messages']}", last["content"])
    elif "completion" in row.values:
        short = "completion" in row.named or snake_name(row.specs["completion"]) == "answer"
        if row.purpose.answer_is_a_reference and short and not is_empty(row.values["completion"]):
            messages.pop()
            row.reading.notes.add("reference_from_column")
            row.reading.switches.add(row.specs["completion"])
        elif "completion" in row.named:
            raise BadRow("the chat ends with an answer, and data.columns.completion names another. Keep one.")
        else:
            row.leave("completion")


def _with_history(row: RowParts, messages: list[Message]) -> list[Message]:
    """The earlier turns of an Alpaca row, as a chat or as pairs of question and answer."""
    if is_empty(value := row.values.get("history")):
        return messages
    path = row.specs["history"]
    history = isinstance(value, str) and read_transcript(value, row.reading)
    try:
        entries: Any = history or from_json_cell(value, path)
    except BadRow:
        entries = None
    if isinstance(entries, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in entries):
        roles = cycle(["user", "assistant"])
        entries = [{"role": next(roles), "content": text} for pair in entries for text in pair]
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise BadRow(
            f"{path} must be a list of [question, answer] pairs or of messages. To train without it, set "
            f"data.ignore={snake_name(path)}"
        )
    history = as_context(to_messages(entries, path, row.reading))
    start = int(bool(messages) and messages[0]["role"] == "system")
    earlier = [turn for turn in history if turn["role"] != "system"]
    if "prompt" not in row.values and shared_turns(earlier, messages[start:]) == len(earlier) > 0:
        return messages  # The chat has them already.
    if history[-1]["role"] == "user" and history[-1:] == messages[start : start + 1]:  # It ends with the prompt.
        history.pop()
    return messages[:start] + history + messages[start:]
