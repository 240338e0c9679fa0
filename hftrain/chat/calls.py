"""One tokenizer's tool calls: write an answer that has some as it is trained, and read those of a reply."""

import contextlib
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from hftrain.chat.call_format import CALL_ID, KEY, NAME, OTHER_KEY, OTHER_NAME, TEXTS, call, possible_formats
from hftrain.chat.call_parser import CallParser, Parsed, TextKeys, checked_call
from hftrain.chat.escaping import Escaping
from hftrain.chat.masks import ChatMasker
from hftrain.chat.template import Tools, probe_chat
from hftrain.chat.tokens import BREAK, any_of
from hftrain.records import BadRow, Function, Message, Record, ToolCall
from hftrain.rows.tools import function_of

UNREADABLE = "hftrain cannot read tool calls as this model's chat template writes them"


class ToolCalls:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    @cached_property
    def _masker(self) -> ChatMasker:
        """Its own, so that what it renders is not counted among the changes to the user's rows."""
        return ChatMasker(self.tokenizer, Escaping(), Counter())

    @cached_property
    def parser(self) -> CallParser | None:
        """None if the template writes no calls, or writes them in a way that cannot be read back."""
        if not self.tokenizer.chat_template:
            return None
        calls = [call(NAME, TEXTS), call(OTHER_NAME, {KEY: 1, OTHER_KEY: "a b"})]
        trials = [(text, some) for some in (calls[:1], calls[1:], calls) if (text := self._probe("", some))]
        for form in possible_formats(self._probe):
            parser = CallParser(form)
            if all(parser.parse(text).shown == some for text, some in trials):
                return parser
        return None

    @property
    def can_read(self) -> bool:
        return bool(self.parser or getattr(self.tokenizer, "response_template", None))

    @cached_property
    def has_special_tokens(self) -> bool:
        """Whether some of the format is lost from a text that is decoded without special tokens."""
        markers = [str(value) for value in vars(self.parser.form).values()] if self.parser else []
        return any(self._special.search(marker) for marker in markers)

    def without_special_tokens(self, text: str) -> str:
        return self._special.sub("", text)

    @cached_property
    def _special(self) -> re.Pattern[str]:
        return any_of(token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)

    def read(self, reply: str, tools: Tools, expected: Sequence[Function] = ()) -> Parsed:
        """`reply` has its special tokens. The tools and the `expected` calls tell which arguments are text."""
        return read_calls(reply, self.parser, text_keys(tools, expected), self.tokenizer)

    def written(self, prompt: list[Message], answer: Message, record: Record) -> str:
        """The answer as it is trained, without its stop token. Raises BadRow if the template refuses it."""
        if not self.tokenizer.chat_template:
            raise BadRow("it has tool calls, but the model has no chat template. Set model.chat_template.")
        history = [turn | {"weight": 0} for turn in prompt if "prefill" not in turn]
        whole = answer | {"weight": 1}
        whole.pop("off", None)
        masker = self._masker.of(record)
        marked = masker.mark([*history, whole], record.tools)[-1]
        text = marked.text[slice(*marked.spans[-1])]
        return text.removesuffix(masker.template.last_control(text) or masker.template.stop).replace(BREAK, "")

    def _probe(self, content: str, calls: list[Function]) -> str | None:
        properties = {key: {"type": "string", "description": "a"} for key in TEXTS}
        schema = {"description": "a", "parameters": {"type": "object", "properties": properties, "required": []}}
        made: list[ToolCall] = [{"id": CALL_ID, "type": "function", "function": each} for each in calls]
        answer: Message = {"role": "assistant", "content": content, "tool_calls": made}
        for tools in ([{"name": name, **schema} for name in (NAME, OTHER_NAME)], None):
            with contextlib.suppress(BadRow):
                return self.written(probe_chat("user"), answer, Record(tools=tools))
        return None


def read_calls(reply: str, parser: CallParser | None, keys: TextKeys, tokenizer: Any = None) -> Parsed:
    """A model may write calls otherwise than its chat template. Its tokenizer's `response_template` then says how."""
    parsed = parser.parse(reply, keys) if parser else Parsed(text=reply)
    if parsed.shown or not getattr(tokenizer, "response_template", None):
        return parsed
    with contextlib.suppress(Exception):  # It raises whatever its parts do, at a reply that is not in its format.
        message = tokenizer.parse_response(reply, prefix="")
        functions = [function_of(each) for each in message.get("tool_calls") or []]
        # It takes a call that was cut short for a whole one, so it cannot mend what the template's format finds broken.
        if functions and not parsed.is_broken:
            calls = [checked_call(each["name"], each["arguments"]) for each in functions]
            return Parsed(calls, message.get("content") or "")
    return parsed


def calls_in(turn: Message | None) -> list[Function]:
    return [each["function"] for each in turn.get("tool_calls", [])] if turn else []


def uses_tools(record: Record) -> bool:
    return bool(record.tools) or any(map(calls_in, (record.messages or []) + (record.chosen or [])))


def text_keys(tools: Tools, expected: Sequence[Function] = ()) -> list[tuple[str, str]]:
    """The arguments that are text: by the expected calls, and otherwise by the tools' schemas."""
    is_text = {}
    for function in map(function_of, tools or []):
        parameters = function.get("parameters")
        properties = parameters.get("properties", parameters) if isinstance(parameters, dict) else None
        for key, schema in properties.items() if isinstance(properties, dict) else ():
            kind = schema.get("type") if isinstance(schema, dict) else None
            is_text[str(function.get("name")), key] = str(kind).lower() in ("string", "str")
    for each in expected:
        for key, value in each["arguments"].items() if isinstance(each["arguments"], dict) else ():
            is_text[each["name"], key] = isinstance(value, str)
    return [key for key, found in is_text.items() if found]
