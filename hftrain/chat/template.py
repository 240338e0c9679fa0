"""What a chat template does, learnt by rendering dummy chats (probes) with it. There is no table of models."""

import contextlib
import re
from collections import Counter
from itertools import product
from typing import Any

from hftrain.chat.tokens import any_of, shared_length
from hftrain.errors import UserError
from hftrain.records import BadRow, Message, ToolCall, for_template, parts_of, pictures_in

REMEDY = "Give a template that supports it with model.chat_template."
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# apply_chat_template would take these for itself, or they would replace the chat.
_RESERVED = (
    *("messages", "conversation", "tools", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict", "tokenizer_kwargs"),
    "return_assistant_tokens_mask",
)
Tools = list[dict[str, Any]] | None


class TemplateRefusal(BadRow):
    """The template raised an error."""


def slot(index: int) -> str:
    """The dummy content of a probe's turn, which no template writes or changes."""
    return f"hftrain{index}slot"


def probe_chat(*roles: str) -> list[Message]:
    return [{"role": role, "content": slot(index)} for index, role in enumerate(roles)]


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, counts: Counter[str] | None = None, options: dict[str, Any] | None = None
    ) -> None:
        if not tokenizer.chat_template:
            raise UserError("The data has chats, but the tokenizer has no chat template. Set model.chat_template.")
        self.tokenizer, self._options = tokenizer, options or {}
        self._reasoning_key = _REASONING_KEYS[0]
        self.counts = Counter() if counts is None else counts
        # Control tokens are those added to the vocabulary, such as <|im_end|>.
        self.control = any_of(token for token in tokenizer.get_added_vocab() if token.strip())
        self._takes_parts = False
        if not self._shows(probe_chat("user", "assistant")):  # It may want a list of content parts, and no string.
            self._takes_parts = True
            self._takes_parts = self._shows(probe_chat("user", "assistant"))
        try:
            self._find_stop()
        except BadRow as cause:
            raise UserError(
                f"The chat template cannot be used: {str(cause).removesuffix(' ' + REMEDY)} Set model.chat_template."
            ) from None
        self._takes_system = self._shows(probe_chat("system", "user", "assistant"))
        self.reasoning_sample = self._find_reasoning()
        """A chat with reasoning as the template writes it, or None if it has no place for any."""

    def reads(self, name: str) -> bool:
        """Whether the template has a variable of this name."""
        return re.search(rf"\b{re.escape(name)}\b", str(self.tokenizer.chat_template)) is not None

    def with_options(self, options: dict[str, Any]) -> "ChatTemplate":
        if reserved := [name for name in options if name in _RESERVED]:
            raise BadRow(
                f"chat_template_kwargs cannot set '{reserved[0]}'. Remove it, or set "
                f"data.ignore=chat_template_kwargs.{reserved[0]}"
            )
        try:
            return ChatTemplate(self.tokenizer, self.counts, options)
        except UserError as error:
            raise BadRow(f"with its chat_template_kwargs: {error}") from None

    def samples(self) -> str:
        """Text with the control tokens for tools and reasoning, as far as the template takes them."""
        parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": []}
        schema = {"name": "f", "description": "f", "parameters": parameters}
        chat = probe_chat("user", "assistant", "tool", "assistant")
        chat[2] |= {"name": "f", "tool_call_id": "call12345"}
        texts = [self.reasoning_sample or ""]
        for arguments, content, turns in product(({"a": "b"}, '{"a": "b"}'), ("", slot(1)), (2, 4)):
            call: ToolCall = {"id": "call12345", "type": "function", "function": {"name": "f", "arguments": arguments}}
            chat[1] |= {"content": content, "tool_calls": [call]}
            for tools in ([{"type": "function", "function": schema}], None):
                with contextlib.suppress(BadRow):
                    texts.append(self.render(chat[:turns], tools))
        return "".join(texts)

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        turns = [self._in_own_format(turn) if len(turn) > 2 or self._takes_parts else turn for turn in messages]
        try:
            return self.tokenizer.apply_chat_template(
                turns, tools, tokenize=False, add_generation_prompt=prompt, **self._options
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise TemplateRefusal(f"the chat template refuses it ({str(error).rstrip('.')}). {REMEDY}") from None

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Move what the template would refuse or leave out to where it is kept."""
        if not self._takes_system and [turn["role"] for turn in messages[:2]] == ["system", "user"]:
            self.counts["system_in_user_turn"] += 1
            content = "\n\n".join(filter(None, [for_template(turn)["content"] for turn in messages[:2]]))
            joined = messages[1] | {"content": content}
            if pictures_in(messages[:2]):
                joined["parts"] = [*parts_of(messages[0]), {"type": "text", "text": "\n\n"}, *parts_of(messages[1])]
            messages = [joined, *messages[2:]]
        if not self.reasoning_sample and any("reasoning_content" in turn for turn in messages):
            self.counts["reasoning_in_answer"] += 1
            messages = [turn.copy() for turn in messages]
            for turn in messages:
                if reasoning := turn.pop("reasoning_content", None):
                    turn["content"] = f"<think>\n{reasoning}\n</think>\n\n{turn['content']}"
        return messages

    def close(self, messages: list[Message], tools: Tools) -> tuple[str, str]:
        """The chat up to and with the token that ends its last answer, and what the template writes after that."""
        text = self.render(messages, tools)
        body = text.removesuffix(self._trailer)
        if self._stop_is_written:
            body = body.rstrip()
            if self.last_control(body) is None:
                raise BadRow(f"the chat template ends this answer with no stop token. {REMEDY}")
            return body, text[len(body) :]
        # Some templates end an answer only by starting the next turn.
        if self._stop_is_next_turn and messages[-1].get("tool_calls"):
            longer = self.render([*messages, {"role": "tool", "content": slot(0)}], tools)
            if longer.startswith(body) and (match := self.control.match(longer, len(body))):
                return body + match[0], ""
        return body + self.stop, ""

    def last_control(self, text: str) -> str | None:
        """The control token that the text ends with."""
        matches = self.control.findall(text[-200:])
        return matches[-1] if matches and text.endswith(matches[-1]) else None

    def _in_own_format(self, message: Message) -> dict[str, Any]:
        """With the template's own key for reasoning, and with content parts if it has pictures or takes no string."""
        keys = for_template(message).items()
        turn: dict[str, Any] = {
            self._reasoning_key if key == "reasoning_content" else key: value for key, value in keys
        }
        if parts := turn.pop("parts", None):
            return turn | {"content": [part if part["type"] == "text" else {"type": "image"} for part in parts]}
        return turn | {"content": [{"type": "text", "text": turn["content"]}]} if self._takes_parts else turn

    def _shows(self, messages: list[Message]) -> bool:
        """Whether the template takes this chat, and writes each turn's content as text."""
        try:
            text = self.render(messages)
        except BadRow:
            return False
        return all(turn["content"] in text for turn in messages) and "'type': 'text'" not in text

    def _find_reasoning(self) -> str | None:
        thought = probe_chat("user", "assistant")
        thought[1]["reasoning_content"] = slot(2)
        for self._reasoning_key in _REASONING_KEYS:
            if self._shows(thought) and slot(2) in (text := self.render(thought)):
                return text
        self._reasoning_key = _REASONING_KEYS[0]
        return None

    def _find_stop(self) -> None:
        """Learn which token ends an answer, and what the template writes after it (the trailer)."""
        chat = probe_chat("user", "assistant", "user")
        prompt, answered = self.render(chat[:1], prompt=True), self.render(chat[:2])
        if slot(0) not in answered or slot(1) not in answered:
            raise BadRow("it does not write the content of the messages.")
        try:
            continued = self.render(chat, prompt=True)
        except BadRow:  # A template for single turns.
            continued = answered
        self.sample = answered + continued
        """Text with the template's usual control tokens."""
        self.opening = prompt.partition(slot(0))[2]
        """What comes between a user's words and the answer."""
        ending = answered.partition(slot(1))[2]
        between = continued.partition(slot(1))[2].partition(slot(2))[0]
        written = list(self.control.finditer(ending))
        self._stop_is_written, self._stop_is_next_turn = bool(written), False
        if written:
            # Of several closing tokens, the stop is the last that ends earlier answers too, or the first EOS.
            always = [match for match in written if match.end() <= shared_length(ending, between)]
            eos = [match for match in always if match[0] == self.tokenizer.eos_token]
            opens_next_answer = ending == self.opening
            stop = written[0] if opens_next_answer or not always else (eos or always[-1:])[0]
            self.stop, self._trailer = stop[0], ending[stop.end() :]
        elif not ending and (opening := self.control.match(between)):
            self.stop, self._trailer, self._stop_is_next_turn = opening[0], "", True
        elif self.tokenizer.eos_token:
            self.stop, self._trailer = self.tokenizer.eos_token, re.search(r"\s*\Z", ending)[0]  # type: ignore[index]
        else:
            raise BadRow("it ends answers with no control token, and the tokenizer has no EOS.")
