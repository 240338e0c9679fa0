"""Check a rendered chat for what its template left out. A missing turn or call is an error; a detail is counted."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from hftrain.chat.template import REMEDY, Tools
from hftrain.records import BadRow, Message, ToolCall, parts_of
from hftrain.rows.tools import function_of

_THINK_TAG = re.compile(r"</?think>")
_NEARBY = 2000


class Rendering:
    """A text to be searched for one content after another, each from where the last was found."""

    def __init__(self, text: str) -> None:
        self.text, self._at = text, 0

    def has(self, content: str) -> bool:
        content = content.strip()
        spellings = (content, json.dumps(content, ensure_ascii=False)[1:-1])
        for start, end in ((self._at, self._at + 2 * len(content) + _NEARBY), (self._at, None), (0, None)):
            for spelling in spellings:
                if (found := self.text.find(spelling, start, end)) >= 0:
                    self._at = found
                    return True
        return _words(content) in self._words

    @cached_property
    def _words(self) -> str:
        return _words(self.text)


def check_context(text: str, messages: list[Message], tools: Tools) -> set[str]:
    """Returns the details that are missing, as keys of `reasons.REASONS`."""
    rendering, missing = Rendering(text), set()
    for turn in messages:
        texts = [part["text"] for part in parts_of(turn) if part["type"] == "text"]
        if turn["role"] != "assistant" and not all(map(rendering.has, texts)):
            raise BadRow(f"the chat template leaves out a {turn['role']} message. {REMEDY}")
        if turn["role"] == "assistant" and not turn.get("weight", 1):
            thought, _, said = turn["content"].rpartition("</think>")
            if not rendering.has(said):
                missing.add("template_omits_earlier_answer")
            if not all(map(rendering.has, [*_THINK_TAG.split(thought), turn.get("reasoning_content", "")])):
                missing.add("template_omits_earlier_reasoning")
    _check_calls(text, [call for turn in messages for call in turn.get("tool_calls", [])])
    for function in map(function_of, tools or []):
        if not rendering.has(str(function.get("name", ""))):
            raise BadRow(f"the chat template leaves out the tools. {REMEDY}")
        if not all(word in text for word in _telltale_words(function, with_keys=False)):
            missing.add("template_omits_schema")
    return missing


def check_answer(text: str, turn: Message) -> None:
    rendering = Rendering(text)
    if not all(map(rendering.has, _THINK_TAG.split(turn["content"]))):
        raise BadRow(f"the chat template leaves out some of the answer or its reasoning. {REMEDY}")
    if not rendering.has(turn.get("reasoning_content", "")):
        raise BadRow(f"the chat template leaves out the reasoning. {REMEDY}")
    _check_calls(text, turn.get("tool_calls", []))


def _check_calls(text: str, calls: list[ToolCall]) -> None:
    for name, count in Counter(call["function"]["name"] for call in calls).items():
        if text.count(name) < count:
            raise BadRow(f"the chat template leaves out {'one of the calls' if count > 1 else 'a tool call'}. {REMEDY}")
    rendering = Rendering(text)
    if not all(rendering.has(word) for call in calls for word in _telltale_words(call["function"]["arguments"], True)):
        raise BadRow(f"the chat template leaves out a tool call or its arguments. {REMEDY}")


def missing_names(text: str, messages: list[Message]) -> set[str]:
    """Which of the speakers' names and the calls' ids are missing, as keys of `reasons.REASONS`."""
    names = {turn["name"] for turn in messages if "name" in turn}
    ids = [call["id"] for turn in messages for call in turn.get("tool_calls", []) if "id" in call]
    ids += [turn["tool_call_id"] for turn in messages if "tool_call_id" in turn]
    labels = {"template_omits_names": names, "template_omits_ids": ids}
    return {reason for reason, values in labels.items() if not all(map(Rendering(text).has, map(str, values)))}


def _telltale_words(value: Any, with_keys: bool) -> Iterator[str]:
    """The longest word of each string in a structure. It can be searched for however a template quotes strings."""
    if isinstance(value, str):
        if value not in ("function", "object", "string", "integer", "number", "boolean", "array"):
            yield max(re.findall(r"[A-Za-z0-9]+", value), key=len, default="")
    elif isinstance(value, dict | list):
        for item in [*(value if with_keys else ()), *value.values()] if isinstance(value, dict) else value:
            yield from _telltale_words(item, with_keys)


def _words(text: str) -> str:
    """The text without its spacing and without /no_think and the like, which templates take as switches."""
    return re.sub(r"\s+|/(no_?)?think\b", "", text)
