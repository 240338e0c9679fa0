"""A chat as its template writes it, with the characters to be trained marked."""

import copy
import json
import re
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

from hftrain.chat.answer_spans import AnswerFinder, Found, last_turn, trained_turns
from hftrain.chat.escaping import Escaper, Escaping
from hftrain.chat.omissions import check_context, missing_names
from hftrain.chat.patterns import Patterns
from hftrain.chat.reasoning import is_still_thinking, opening_tag, untagged
from hftrain.chat.template import ChatTemplate, TemplateRefusal, Tools, slot
from hftrain.chat.tokens import Marked
from hftrain.chat.turned_off import with_marks, without_marks
from hftrain.readers.json_rows import Number, as_written
from hftrain.records import BadRow, Message, Record
from hftrain.rows.tools import listed_once, with_defaults, wrapped

_STAND_IN = re.compile(r"7\.\d+e-301")
Result = TypeVar("Result")


class ChatMasker:
    def __init__(self, tokenizer: Any, escaping: Escaping, counts: Counter[str], max_length: int | None = None) -> None:
        """Answers that start after `max_length` tokens need not be found."""
        self.template = ChatTemplate(tokenizer, counts)
        self.escape = Escaper(tokenizer, escaping, counts, self.template.sample)
        self.stops = {self.template.stop}
        """The tokens that have ended an answer so far."""
        self._counts, self._max_length, self._literal = counts, max_length, False
        self._patterns = Patterns(self.template, self.stops)
        self._variant = lru_cache(64)(self._make_variant)

    def of(self, record: Record) -> "ChatMasker":
        """The masker for this record's `chat_template_kwargs`. Those that the template never reads are unused."""
        if not (record.template_options or record.literal):
            return self
        options = {name: value for name, value in record.template_options.items() if self.template.reads(name)}
        for name in sorted(record.template_options.keys() - options.keys()):
            record.unused[f"{record.parts['options']}.{name}"] = [record.template_options[name]]
        return self._variant(as_written(self.escape(options)), record.literal)

    def prompt(self, messages: list[Message], tools: Tools = None) -> str:
        """The text that the model is given to answer, or to continue after a prefill, for `SpanTokenizer.plain`."""
        chat, tools = self._adapted([turn | {"weight": 0} for turn in messages], tools)
        chat, tools = self.escape([chat, tools])
        prefill = chat.pop()["content"] if chat[-1].get("prefill") else None

        def render(chat: list[Message], tools: Tools, respell: Callable[[str], str]) -> str:
            if prefill is None or is_still_thinking(prefill):
                text = self.template.render(chat, tools, prompt=True)
            else:  # As in training, after whatever the template writes before an answer.
                answer: Message = {"role": "assistant", "content": slot(0)}
                text = "".join(last_turn(self.template, [*chat, answer], tools)).rpartition(slot(0))[0]
            text = respell(text)
            self._counts.update(sorted(check_context(text, chat, tools) | missing_names(text, chat)))
            return text

        text = _with_tools(chat, tools, render)
        if prefill and (tag := opening_tag(prefill)) and text.rstrip().endswith(tag):
            text = text.rstrip().removesuffix(tag)
        return text + (prefill or "")

    def mark(self, messages: list[Message], tools: Tools = None, everything: bool = False) -> list[Marked]:
        """The chat with its answers marked: one text, or several if the template rewrites earlier answers.

        With `everything`, it is one text that is marked up to the end of its last answer.
        """
        if not (trained := trained_turns(messages)):
            return []
        if trained[0] == 0:
            raise BadRow("an answer has no prompt before it. Add a user turn, or give that message a weight of 0.")
        for index in trained:
            turn = messages[index]
            if not (turn["content"].strip() or "tool_calls" in turn or "reasoning_content" in turn):
                raise BadRow("the answer is empty.")
        if trained[-1] + 1 < len(messages):
            self._counts["turns_after_the_last_answer"] += 1
        messages = messages[: trained[-1] + 1]
        texts = self._mark(messages, tools, everything)
        if not any("off" in turn or "prefill" in turn or (everything and "weight" in turn) for turn in messages):
            return texts
        counts = self._counts.copy()  # The second rendering must not count the row again.
        try:
            for skip_space in (False, True):  # The marks must not change the text, as they may if it is trimmed.
                if not (chat := with_marks(messages, everything, skip_space)):
                    return texts
                cut = list(map(without_marks, self._mark(chat, tools, everything)))
                if [marked.text for marked in cut] == [marked.text for marked in texts]:
                    return cut
        finally:
            self._counts.clear()
            self._counts.update(counts)
        raise BadRow("the chat template rewrites the part of the answer that is not to be trained. Train all of it.")

    def _mark(self, messages: list[Message], tools: Tools, everything: bool) -> list[Marked]:
        messages, tools = self._adapted(messages, tools)
        simple = not tools and all(len(turn) == 2 + ("weight" in turn) for turn in messages)
        if not simple or any(self.escape.pattern.search(turn["content"]) for turn in messages):
            messages, tools = self.escape([messages, tools])
        if simple and (marked := self._patterns.mark(messages)):
            texts = [marked]
        else:
            if everything:  # Only the last text is wanted.
                messages = [*(turn | {"weight": 0} for turn in messages[:-1]), messages[-1]]
            found = _with_tools(messages, tools, self._find)
            texts = found.texts
            self.stops |= found.stops
            self._counts.update([*sorted(found.omitted), *["split_by_turn"] * (len(texts) > 1)])
        return [Marked(texts[-1].text, [(0, texts[-1].spans[-1][1])])] if everything else texts

    def _find(self, chat: list[Message], tools: Tools, respell: Callable[[str], str]) -> Found:
        return AnswerFinder(self.template, chat, tools, respell, self._is_long).find()

    def _adapted(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        if not self._literal:
            if (moved := untagged(messages, self.template.reasoning_sample)) != messages:
                self._counts["reasoning_retagged"] += 1
            messages = moved
        if tools and not self._literal:
            if len(once := listed_once(tools, messages)) < len(tools):
                self._counts["tools_listed_once"] += 1
            tools = [wrapped(tool) for tool in once] or None
            self._counts.update(["tools_wrapped"] if tools and tools != once else [])
        return self.template.adapt(messages), tools

    def _is_long(self, text: str) -> bool:
        if self._max_length is None or len(text) < self._max_length:
            return False
        tokenizer = self.template.tokenizer
        return len(tokenizer.encode(text, add_special_tokens=False, verbose=False)) > 2 * self._max_length

    def _make_variant(self, options: str, literal: bool) -> "ChatMasker":
        variant = copy.copy(self)
        variant._literal = literal
        if options != "{}":
            variant.template = self.template.with_options(json.loads(options))
            variant._patterns = Patterns(variant.template, self.stops)
        return variant


def _with_tools(
    messages: list[Message], tools: Tools, render: Callable[[list[Message], Tools, Callable[[str], str]], Result]
) -> Result:
    """Render with the tools and calls in the first form that the template takes."""
    spellings: dict[str, str] = {}

    def respell(text: str) -> str:
        return _STAND_IN.sub(lambda match: spellings.get(match[0], match[0]), text) if spellings else text

    chat, schemas = _stand_ins([messages, tools], spellings)
    try:
        return render(chat, schemas, respell)
    except TemplateRefusal as refusal:
        # Some templates want a call's arguments as JSON text, and some want every key of a schema.
        as_text = [_with_text_arguments(turn) for turn in chat]
        whole = [with_defaults(tool) for tool in schemas or []] or None
        for turns, listed in ((as_text, schemas), (chat, whole), (as_text, whole)):
            try:
                return render(turns, listed, respell)
            except TemplateRefusal:
                continue
        raise refusal from None


def _stand_ins(value: Any, spellings: dict[str, str]) -> Any:
    """A template would write 1.50 as 1.5. Swap each such number for a unique one, whose spelling is restored later."""
    if isinstance(value, Number) and value.text != repr(float(value)):
        stand_in = float(f"7.{len(spellings):06}1e-301")
        spellings[repr(stand_in)] = value.text
        return stand_in
    if isinstance(value, dict):
        return {key: _stand_ins(item, spellings) for key, item in value.items()}
    return [_stand_ins(item, spellings) for item in value] if isinstance(value, list) else value


def _with_text_arguments(turn: Message) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": as_written(call["function"]["arguments"])}}
        for call in turn.get("tool_calls", [])
    ]
    return turn | {"tool_calls": calls} if calls else turn
