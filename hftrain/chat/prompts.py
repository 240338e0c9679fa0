"""From a record to the tokens of its prompt, as in training, and from a reply's tokens back to text."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from hftrain.chat.calls import ToolCalls, calls_in
from hftrain.chat.escaping import Escaper
from hftrain.chat.masks import ChatMasker
from hftrain.chat.tokens import SpanTokenizer, decode, own_prefix
from hftrain.readers.json_rows import as_written
from hftrain.records import BadRow, Message, Record, for_template, pictures_in


@dataclass
class Question:
    record: Record
    messages: list[Message]
    ids: list[int]
    reference: str | None
    """The answer's text, without its tool calls."""
    answer: Message | None = None
    """The answer's turn, if it has tool calls."""

    @property
    def text(self) -> str:
        """The prompt for a reader: without the system prompt, and with roles only if there are several turns."""
        turns = [turn for turn in self.messages if turn["role"] != "system"]
        return _shown(turns[0]) if len(turns) == 1 else "\n\n".join(f"{t['role']}: {_shown(t)}" for t in turns)


def _shown(turn: Message) -> str:
    return "\n".join(filter(None, [turn["content"], *(f"Call: {as_written(call)}" for call in calls_in(turn))]))


@dataclass
class Prompts:
    tokenizer: Any
    tokenize: SpanTokenizer
    masker: ChatMasker | None
    """None without a chat template: a prompt is then text for the model to continue."""
    escape: Escaper
    system: str | None = None
    processor: Any = None
    """For a vision-language model: what turns the pictures of a prompt into the model's inputs."""
    shows_special_tokens: ClassVar[bool] = True
    """In a reply."""

    def encode(self, messages: list[Message], record: Record | None = None) -> list[int]:
        """`record` gives the tools and the template's options."""
        if self.masker is None:
            if pictures_in(messages):
                raise BadRow("it has a picture, but the model has no chat template. Set model.chat_template.")
            return self.continuing("".join(for_template(turn)["content"] for turn in messages))
        record = record or Record()
        return self.tokenize.plain([self.masker.of(record).prompt(messages, record.tools)])[0]

    def continuing(self, text: str) -> list[int]:
        return own_prefix(self.tokenizer) + self.tokenize.plain([self.escape(text)])[0]

    def question(self, record: Record) -> Question:
        """A record of plain text is taken for the user's turn."""
        messages, reference = record.prompt_and_reference()
        if not (messages or record.text):
            raise BadRow("it has no prompt. Name its column with data.columns.prompt=.")
        messages = messages or [{"role": "user", "content": "\n\n".join(filter(None, [record.text, record.text_pair]))}]
        if (system := record.system or self.system) and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        answer = record.last_turn if calls_in(record.last_turn) else None
        return Question(record, messages, self.encode(messages, record), reference, answer)

    @cached_property
    def calls(self) -> ToolCalls:
        return ToolCalls(self.tokenizer)

    def written(self, question: Question) -> str:
        """An answer that has tool calls, as a model that has learnt it replies. BadRow if the template refuses it."""
        assert question.answer
        return self.calls.written(question.messages, question.answer, question.record).strip()

    def whole_reference(self, question: Question) -> str | None:
        """The reference with its tool calls: as the template writes them or, if it cannot, as JSON."""
        if not question.answer:
            return question.reference
        try:
            return self.written(question)
        except BadRow:
            return _shown(question.answer)

    def decode(self, ids: list[int]) -> str:
        """Special tokens stay, since answers may hold them."""
        return decode(self.tokenizer, ids).strip()

    def start_ids(self, model: Any) -> list[int]:
        """What an encoder-decoder's reply follows. Any other model's follows its prompt."""
        return []

    def stop_ids(self, model: Any, trained: Iterable[int] = ()) -> set[int]:
        """What ends the trained answers, the template's answers, or the model's own."""
        own = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        template = self.tokenizer.convert_tokens_to_ids(self.masker.template.stop) if self.masker else None
        known = [*trained, *(own if isinstance(own, list) else [own]), template, self.tokenizer.eos_token_id]
        return {token for token in known if token is not None}
