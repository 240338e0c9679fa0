"""From a record to the tokens of its prompt, as in training, and from a reply's tokens back to text."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from hftrain.chat.escaping import Escaping
from hftrain.chat.masks import ChatMasker
from hftrain.chat.tokens import SpanTokenizer, decode, own_prefix
from hftrain.config.schema import Config
from hftrain.records import BadRow, Message, Record, RowError


@dataclass
class Question:
    record: Record
    messages: list[Message]
    ids: list[int]
    reference: str | None

    @property
    def text(self) -> str:
        """The prompt for a reader: without the system prompt, and with roles only if there are several turns."""
        turns = [turn for turn in self.messages if turn["role"] != "system"]
        return turns[0]["content"] if len(turns) == 1 else "\n\n".join(f"{t['role']}: {t['content']}" for t in turns)


class Prompts:
    def __init__(self, config: Config, tokenizer: Any, as_chat: bool = True) -> None:
        """Without `as_chat`, a prompt is text for the model to continue."""
        self.tokenizer, self.system = tokenizer, config.data.system
        self.tokenize = SpanTokenizer(tokenizer)
        self.masker = (
            ChatMasker(
                tokenizer, Escaping(config.data.special_tokens == "text", tuple(config.model.new_tokens)), Counter()
            )
            if as_chat and tokenizer.chat_template
            else None
        )

    def encode(self, messages: list[Message], record: Record | None = None) -> list[int]:
        """`record` gives the tools and the template's options."""
        if self.masker is None:
            text = "".join(turn["content"] for turn in messages)
            return own_prefix(self.tokenizer) + self.tokenize.plain([text])[0]
        record = record or Record()
        return self.tokenize.plain([self.masker.of(record).prompt(messages, record.tools)])[0]

    def question(self, record: Record) -> Question:
        """A record of plain text is taken for the user's turn."""
        messages, reference = record.prompt_and_reference()
        if not (messages or record.text):
            raise RowError(record.place, "it has no prompt. Name its column with data.columns.prompt=.")
        messages = messages or [{"role": "user", "content": record.text or ""}]
        if self.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        try:
            return Question(record, messages, self.encode(messages, record), reference)
        except BadRow as cause:
            raise RowError(record.place, cause) from None

    def decode(self, ids: list[int]) -> str:
        """Special tokens stay, since answers may hold them."""
        return decode(self.tokenizer, ids).strip()

    def stop_ids(self, model: Any, trained: Iterable[int] = ()) -> set[int]:
        """What ends the trained answers, the template's answers, or the model's own."""
        own = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        template = self.tokenizer.convert_tokens_to_ids(self.masker.template.stop) if self.masker else None
        known = [*trained, *(own if isinstance(own, list) else [own]), template, self.tokenizer.eos_token_id]
        return {token for token in known if token is not None}
