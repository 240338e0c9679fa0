"""Put a row's columns together as one chat: its system prompt, history, prompt and answers."""

import re
from typing import Any

from hftrain.data.cells import as_number, as_text, from_json_cell, is_empty, snake_name, structure_in
from hftrain.data.content import (
    Ambiguous,
    Content,
    holds_a_turn,
    is_alternatives,
    is_part,
    is_plain_list,
    read_parts,
)
from hftrain.data.hints import override, with_details, words_inside
from hftrain.data.messages import as_messages, chat_in, continued, to_messages
from hftrain.data.purpose import ANSWERS, Purpose
from hftrain.data.reading import Keys, Reading
from hftrain.data.records import BadRow, Message, Record, is_chat
from hftrain.data.transcripts import read_transcript

_CUE = re.compile(r"(\n|### ?)assistant:\s*\Z", re.IGNORECASE)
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
        if (
            is_parts or holds_a_turn(inner) or is_alternatives(inner) or from_pandas
        ) and part not in self.purpose.may_be_json:
            return inner
        self.reading.notes.update(["list_as_json"] if is_plain_list(inner) else [])
        return value

    def _content(self, part: str, value: Any) -> Content:
        """A list or an object in a column: content parts, data to be written as JSON, or too unclear to tell."""
        path, reading = self.specs[part], self.reading
        if isinstance(value, dict) and (
            {"array", "sampling_rate"} <= value.keys() or isinstance(value.get("bytes"), bytes)
        ):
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


def read_chat(row: RowParts, record: Record) -> list[Message]:
    """The record's messages. A preference's two answers are set on the record."""
    messages = _opening(row)
    if pair := _pair(row, messages):
        messages, record.chosen, record.rejected = pair
    elif "completion" in row.values:
        messages = _answered(_as_context(messages), _answer(row, "completion", _is_prefilled(messages)))
    row.leave("reasoning")
    return _with_history(row, messages)


def with_system(row: RowParts, messages: list[Message], default: str | None) -> list[Message]:
    system = row.text("system")
    if not (messages and messages[0]["role"] == "system"):
        return [{"role": "system", "content": system or default}, *messages] if system or default else messages
    if system and system.strip() not in messages[0]["content"]:
        row.leave("system")
    return messages


def _opening(row: RowParts) -> list[Message]:
    """The chat or the prompt. If it ends with the start of an answer, that turn is marked as a prefill."""
    values = row.values
    if "messages" in values:
        messages = to_messages(_without_candidates(row), row.specs["messages"], row.reading)
        if not _is_only_history(row, messages):
            if messages[-1]["role"] == "assistant" and not _is_prefilled(messages):
                _settle_two_answers(row, messages)
            for part in ("prompt", "context"):
                if part in values and not _repeats(row.turns(part, "user"), messages):
                    row.leave(part)
            return messages
        row.reading.notes.add("chat_as_history")
        return messages + _prompt(row)
    return _prompt(row) if "prompt" in values else []


def _is_only_history(row: RowParts, chat: list[Message]) -> bool:
    """Whether the row's prompt and its answers are a further exchange, which the chat does not have yet."""
    answers = [part for part in ("completion", "chosen") if part in row.values]
    if "prompt" not in row.values or not answers or chat[-1]["role"] not in ("system", "assistant"):
        return False
    said = [as_text(row.values[part]) or "" for part in ("prompt", *answers)]
    if not all(isinstance(row.values[part], str) for part in ("prompt", *answers)) or not said[0].strip():
        return False
    asked = [turn["content"] for turn in chat if turn["role"] != "assistant"]
    return not any(said[0].strip() in text for text in asked) and said[1].strip() != chat[-1]["content"].strip()


def _prompt(row: RowParts) -> list[Message]:
    prompt = row.values["prompt"]
    # A dialogue that is there to be summarised or judged does not end with a cue for the assistant.
    cued = isinstance(prompt, str) and (prompt.startswith("\n\nHuman: ") or _CUE.search(prompt[-40:]))
    messages = (cued and read_transcript(prompt, row.reading)) or row.turns("prompt", "user")
    if (context := row.text("context")) and context.strip():
        asked = next((turn for turn in reversed(messages) if turn["role"] != "assistant"), messages[-1])
        asked["content"] += "\n\n" + context
    if messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1] and not row.reading.literal:
        row.reading.notes.add("prefill")
        messages[-1]["prefill"] = len(messages[-1]["content"])
    elif not messages[-1]["content"].strip() and messages[-1]["role"] != "tool":
        raise BadRow("the prompt is empty.")
    return messages


def _settle_two_answers(row: RowParts, messages: list[Message]) -> None:
    """The chat ends with an answer, and a column may hold another."""
    if "chosen" in row.values:
        last = messages.pop()
        if not any(_repeats([last], row.turns(side, "assistant")) for side in ("chosen", "rejected")):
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


def _answer(row: RowParts, part: str, continues: bool) -> list[Message]:
    value = row.values[part]
    if "transcript" in row.reading.notes and isinstance(value, str) and not continues:
        row.values[part] = _ANSWER_LABEL.sub("", value, 1)
    turns = row.turns(part, "assistant")
    reasoning = row.text("reasoning") if part == "completion" and "reasoning_content" not in turns[-1] else None
    if reasoning and not _REASONING_SWITCH.fullmatch(reasoning):  # Some data sets say there whether the model reasons.
        turns[-1]["reasoning_content"] = reasoning
        del row.values["reasoning"]
    return turns


def _answered(prompt: list[Message], answer: list[Message]) -> list[Message]:
    if _is_prefilled(prompt) and answer[0]["role"] == "assistant":
        return [*prompt[:-1], continued(prompt[-1], answer[0]), *answer[1:]]
    return prompt + answer


def _as_context(messages: list[Message]) -> list[Message]:
    return [{"weight": 0} | turn if turn["role"] == "assistant" else turn for turn in messages]


def _pair(row: RowParts, prompt: list[Message]) -> tuple[list[Message], list[Message], list[Message]] | None:
    """The prompt, the chosen answer and the rejected one, if the row has a preference."""
    values = row.values
    if "candidates" in values:
        _choose_between_candidates(row)
    if "chosen" not in values and ("label" in values or is_empty(values.get("rejected"))):
        row.leave("rejected")
    if "rejected" not in values:
        return None
    rejected = _side(row, "rejected", prompt)
    if "chosen" in values or "completion" in values:
        chosen = _side(row, "chosen" if "chosen" in values else "completion", prompt)
    elif prompt[-1]["role"] == "assistant":  # ms-swift keeps the chosen answer in the chat.
        prompt, chosen = prompt[:-1], prompt[-1:]
    else:
        raise BadRow("it has a rejected answer but no chosen one. Name that with data.columns.chosen=.")
    if chosen[0]["role"] != "assistant" or rejected[0]["role"] != "assistant":
        # A side is a whole chat, and what the two share is the prompt.
        wholes = [side if side[0]["role"] != "assistant" else prompt + side for side in (chosen, rejected)]
        shared = 0
        while shared < min(map(len, wholes)) - 1 and _said(wholes[0][shared]) == _said(wholes[1][shared]):
            shared += 1
        own = [turn for turn in prompt[:1] if turn["role"] == "system" != wholes[0][0]["role"]]
        if not _repeats(prompt[len(own) :], wholes[0]):
            for part in ("messages", "prompt", "context"):
                row.leave(part)
        prompt, chosen, rejected = own + wholes[0][:shared], wholes[0][shared:], wholes[1][shared:]
    elif _is_prefilled(prompt):
        prompt, chosen, rejected = prompt[:-1], _answered(prompt[-1:], chosen), _answered(prompt[-1:], rejected)
    return _as_context(prompt) if values.keys() & {"chosen", "completion"} else prompt, chosen, rejected


def _side(row: RowParts, part: str, prompt: list[Message]) -> list[Message]:
    value = row.values[part]
    turns = read_transcript(value, Reading(row.reading.literal)) if isinstance(value, str) else None
    # After a prompt of its own, a dialogue is what the prompt asks the model to write.
    if not turns or not _repeats([turn for turn in prompt if turn["role"] != "system"], turns):
        return _answer(row, part, _is_prefilled(prompt))
    if turns[-1]["role"] != "assistant":
        raise BadRow(f"the last answer in '{row.specs[part]}' is empty.")
    row.reading.notes.add("transcript")
    return turns


def _without_candidates(row: RowParts) -> Any:
    """Bedrock puts the two answers of a preference into the chat's last turn."""
    chat = row.values["messages"]
    if isinstance(chat, str) and "candidates" in chat and chat.startswith("["):
        chat = from_json_cell(chat, "the chat")
    if not (isinstance(chat, list) and chat and isinstance(chat[-1], dict) and chat[-1].get("candidates")):
        return chat
    with Keys(chat[-1], row.specs["messages"], row.reading) as keys:
        keys.take("role")
        row.specs = dict(row.specs)
        row.specs["candidates"], row.values["candidates"] = keys.take_named("candidates")
    return chat[:-1]


def _choose_between_candidates(row: RowParts) -> None:
    path = row.specs["candidates"]
    candidates = from_json_cell(row.values["candidates"], path)
    ranked = []
    for candidate in candidates if isinstance(candidates, list) else []:
        with Keys(candidate if isinstance(candidate, dict) else {}, path, row.reading) as keys:
            verdict = keys.take("preference_label", "score")
            rank = {"preferred": 1, "non-preferred": 0}.get(str(verdict).lower(), as_number(verdict))
            ranked.append((rank, keys.take("completion") or {"role": "assistant", "content": keys.take("content")}))
    if len(ranked) != 2 or len({rank for rank, _ in ranked} - {None}) != 2:
        raise BadRow(f"'{path}' must hold two answers, one preferred to the other.")
    row.values["rejected"], row.values["chosen"] = (answer for _, answer in sorted(ranked, key=lambda c: c[0] or 0))
    row.specs = row.specs | {"chosen": path, "rejected": path}


def _with_history(row: RowParts, messages: list[Message]) -> list[Message]:
    """The earlier turns of an Alpaca row, as a chat or as pairs of question and answer."""
    if is_empty(value := row.values.get("history")):
        return messages
    path = row.specs["history"]
    history = isinstance(value, str) and read_transcript(value, row.reading)
    try:
        entries = history or from_json_cell(value, path)
    except BadRow:
        entries = None
    if isinstance(entries, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in entries):
        entries = [
            {"role": r, "content": text}
            for pair in entries
            for r, text in zip(("user", "assistant"), pair, strict=True)
        ]
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise BadRow(
            f"{path} must be a list of [question, answer] pairs or of messages. To train without it, set "
            f"data.ignore={snake_name(path)}"
        )
    history = _as_context(to_messages(entries, path, row.reading))
    start = int(bool(messages) and messages[0]["role"] == "system")
    earlier = [turn for turn in history if turn["role"] != "system"]
    if "prompt" not in row.values and list(map(_said, earlier)) == list(map(_said, messages[start:][: len(earlier)])):
        return messages  # The chat has them already.
    if history[-1]["role"] == "user" and history[-1:] == messages[start : start + 1]:  # It ends with the prompt.
        history.pop()
    return messages[:start] + history + messages[start:]


def _is_prefilled(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1].get("prefill") == len(messages[-1]["content"])


def _said(turn: Message) -> Message:
    return {key: value for key, value in turn.items() if key != "weight"}


def _repeats(turns: list[Message], chat: list[Message]) -> bool:
    said = {turn["content"].strip() for turn in chat}
    return all(turn["content"].strip() in said for turn in turns)


def _are_parts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_part, value))
