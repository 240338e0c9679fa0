"""Find the answers in a rendered chat.

An answer is what the model must write after the template's generation prompt, up to and with its stop token. It is
found by comparing renderings of the chat's beginnings, never by searching for its text, which a user may repeat.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from hftrain.config.schema import Config
from hftrain.data.json_rows import Number, as_written
from hftrain.data.records import BadRow, Message
from hftrain.data.template import REMEDY, ChatTemplate, TemplateRefusal, Tools, slot
from hftrain.data.tokens import BREAK, Marked, any_of, shared_length

_THINK_TAG = re.compile(r"</?think>")
_EDGE = "\0"
# A chat's rendering in order: the template's own text, a message's index, or None at each edge of an answer.
Pattern = list[str | int | None]


class Escaper:
    """Keeps special-token strings in users' text from becoming special tokens."""

    def __init__(self, config: Config, tokenizer: Any, counts: Counter[str], template_text: str = "") -> None:
        added = tokenizer.added_tokens_decoder.values()
        tokens = {token.content for token in added if token.special or token.content in template_text}
        # Users write these on purpose.
        tokens -= {*config.model.new_tokens, "<think>", "</think>"}
        escaped = (token for token in tokens if len(token.strip()) > 1 and config.data.special_tokens == "text")
        self.pattern, self._counts = any_of(escaped), counts

    def __call__(self, value: Any) -> Any:
        escaped = self._escape(value)
        if escaped != value:
            self._counts["special_tokens_as_text"] += 1
        return escaped

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.pattern.sub(lambda match: match[0][0] + BREAK + match[0][1:], value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return [self._escape(item) for item in value] if isinstance(value, list) else value


class ChatMasker:
    def __init__(self, config: Config, tokenizer: Any, counts: Counter[str]) -> None:
        self.template = ChatTemplate(tokenizer, counts)
        self.escape = Escaper(config, tokenizer, counts, self.template.sample)
        self.stops = {self.template.stop}
        """The tokens that have ended an answer so far."""
        self._counts = counts
        self._patterns: dict[tuple[tuple[str, int], ...], tuple[Pattern, str, str] | None] = {}

    def prompt(self, messages: list[Message], tools: Tools = None) -> str:
        """The text that the model is given to answer, for `SpanTokenizer.plain`."""
        messages, tools = self.escape([self.template.adapt(messages), tools])
        text = self.template.render(_without_weights(messages), tools, prompt=True)
        _check_context(text, messages, tools)
        return text

    def mark(self, messages: list[Message], tools: Tools = None) -> list[Marked]:
        """The chat with its answers marked: one text, or several if the template rewrites earlier answers."""
        trained = [i for i, turn in enumerate(messages) if turn["role"] == "assistant" and turn.get("weight", 1)]
        if not trained:
            return []
        if trained[0] == 0:
            raise BadRow("an answer has no prompt before it. Add a user turn, or give that message a weight of 0.")
        for index in trained:
            turn = messages[index]
            if not (turn["content"].strip() or "tool_calls" in turn or "reasoning_content" in turn):
                raise BadRow("the answer is empty.")
        messages = self.template.adapt(messages[: trained[-1] + 1])
        simple = not tools and all(len(turn) == 2 + ("weight" in turn) for turn in messages)
        if not simple or any(self.escape.pattern.search(turn["content"]) for turn in messages):
            messages, tools = self.escape([messages, tools])
        if simple and (marked := self._by_pattern(messages)):
            return [marked]
        texts = self._with_tools(messages, tools) if not simple else self._by_prefixes(messages, None)
        if len(texts) > 1:
            self._counts["split_by_turn"] += 1
        return texts

    def _by_pattern(self, messages: list[Message]) -> Marked | None:
        """One rendering is enough when it is the probe chat's rendering with this chat's content in the slots."""
        key = tuple([(turn["role"], turn.get("weight", 1)) for turn in messages])
        if key not in self._patterns:
            self._patterns[key] = self._learn_pattern(messages)
        if (learnt := self._patterns[key]) is None:
            return None
        pattern, ending, rendered_ending = learnt
        rendered = self.template.render(_without_weights(messages))
        for trim in (str, str.strip):
            text, edges = "", []
            for piece in pattern:
                if piece is None:
                    edges.append(len(text))
                else:
                    text += piece if isinstance(piece, str) else trim(messages[piece]["content"])
            if rendered == text.removesuffix(ending) + rendered_ending:
                return Marked(text, list(zip(edges[::2], edges[1::2], strict=True)))
        return None

    def _learn_pattern(self, messages: list[Message]) -> tuple[Pattern, str, str] | None:
        probe = [turn | {"content": slot(index)} for index, turn in enumerate(messages)]
        try:
            marked = _merge(self._by_prefixes(probe, None))
        except BadRow:
            return None
        if marked is None:
            return None
        text = marked.text
        for edge in sorted((edge for span in marked.spans for edge in span), reverse=True):
            text = text[:edge] + _EDGE + text[edge:]
        pattern: Pattern = []
        for piece in filter(None, re.split(rf"({_EDGE}|hftrain\d+slot)", text)):
            index = re.fullmatch(r"hftrain(\d+)slot", piece)
            pattern.append(int(index[1]) if index else None if piece == _EDGE else piece)
        # The two endings differ where a stop token had to be added.
        texts = (marked.text, self.template.render(_without_weights(probe)))
        ending, rendered_ending = (text.rpartition(slot(len(probe) - 1))[2] for text in texts)
        return pattern, ending, rendered_ending

    def _with_tools(self, messages: list[Message], tools: Tools) -> list[Marked]:
        spellings: dict[str, str] = {}
        messages, tools = _stand_ins([messages, tools], spellings)
        try:
            return self._by_prefixes(messages, tools, spellings)
        except TemplateRefusal:  # Some templates want a call's arguments as JSON text.
            return self._by_prefixes([_with_text_arguments(turn) for turn in messages], tools, spellings)

    def _by_prefixes(self, chat: list[Message], tools: Tools, spellings: dict[str, str] | None = None) -> list[Marked]:
        messages = _without_weights(chat)
        texts: list[Marked] = []
        for index, turn in enumerate(chat):
            if turn["role"] != "assistant" or not turn.get("weight", 1):
                continue
            parts = self._last_turn(messages[: index + 1], tools)
            for stand_in, spelling in (spellings or {}).items():
                parts = [part.replace(stand_in, spelling) for part in parts]
            context, answer, _ = parts
            _check_context(context, messages[:index], tools)
            _check_answer(answer, turn)
            self.stops.add(self.template.last_control(answer) or self.template.stop)
            continues = texts and context.startswith(texts[-1].text[: texts[-1].spans[-1][1]])
            earlier = texts.pop().spans if continues else []
            texts.append(Marked("".join(parts), [*earlier, (len(context), len(context) + len(answer))]))
        return texts

    def _last_turn(self, messages: list[Message], tools: Tools) -> list[str]:
        """The rendered chat in three parts: before its last answer, that answer, and after it."""
        template, history = self.template, messages[:-1]
        prompt = template.render(history, tools, prompt=True)
        text, trailer = template.close(messages, tools)
        if text.startswith(prompt):
            return [prompt, text[len(prompt) :], trailer]
        lead = template.render([*history, {"role": "assistant", "content": slot(0)}], tools).rpartition(slot(0))[0]
        start = shared_length(prompt, text, lead)
        if start >= len(prompt[: shared_length(prompt, template.render(history, tools))].rstrip()):
            # The generation prompt ends with something that a written answer lacks, such as <think>.
            start = next((m.start() for m in template.control.finditer(text) if m.start() < start < m.end()), start)
            return [text[:start], text[start:], trailer]
        # The answer made the template rewrite the turns before it. The model will see them as the prompt has them.
        if text.startswith(lead) and lead.endswith(template.opening) and prompt.endswith(template.opening):
            return [prompt, text[len(lead) :], trailer]
        raise BadRow(f"the chat template rewrites the prompt once it is answered. {REMEDY}")


def _merge(texts: list[Marked]) -> Marked | None:
    """One text for a probe chat, if the template changes only what it writes before earlier answers.

    Qwen3, for one, puts an empty reasoning block before the last answer alone.
    """
    merged = texts[-1]
    for earlier in texts[:-1]:
        for start, end in earlier.spans:
            answer = re.search(r"hftrain\d+slot.*", earlier.text[start:end], re.DOTALL)[0]  # type: ignore[index]
            if (found := merged.text.find(answer)) < 0:
                return None
            merged.spans.append((found, found + len(answer)))
    merged.spans.sort()
    return merged


def _without_weights(messages: list[Message]) -> list[Message]:
    return [{k: v for k, v in turn.items() if k != "weight"} if "weight" in turn else turn for turn in messages]


def _stand_ins(value: Any, spellings: dict[str, str]) -> Any:
    """A template would write 1.50 as 1.5, so such a number is rendered as another and put back afterwards."""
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


def _has(text: str, content: str) -> bool:
    content = content.strip()
    return content in text or json.dumps(content, ensure_ascii=False)[1:-1] in text or _words(content) in _words(text)


def _words(text: str) -> str:
    """The text without its spacing and without /no_think and the like, which templates take as switches."""
    return re.sub(r"\s+|/(no_?)?think\b", "", text)


def _check_context(text: str, messages: list[Message], tools: Tools) -> None:
    for turn in messages:
        if turn["role"] != "assistant" and not _has(text, turn["content"]):
            raise BadRow(f"the chat template leaves out a {turn['role']} message. {REMEDY}")
    for tool in tools or []:
        function = tool["function"] if isinstance(tool.get("function"), dict) else tool
        if not _has(text, str(function.get("name", ""))):
            raise BadRow(f"the chat template leaves out the tools. {REMEDY}")


def _check_answer(text: str, turn: Message) -> None:
    for what, content in _answer_parts(turn):
        if not _has(text, content):
            raise BadRow(f"the chat template leaves out {what}. {REMEDY}")


def _answer_parts(turn: Message) -> Iterator[tuple[str, str]]:
    yield from (("some of the answer or its reasoning", part) for part in _THINK_TAG.split(turn["content"]))
    yield "the reasoning", turn.get("reasoning_content", "")
    for call in turn.get("tool_calls", []):
        yield "a tool call", call["function"]["name"]
        if isinstance(arguments := call["function"]["arguments"], dict):
            yield from (("a tool call's arguments", key) for key in arguments)
