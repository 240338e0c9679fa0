"""From a record to the tokens of its prompt, as in training, and from a reply's tokens back to text."""

from dataclasses import dataclass
from typing import Any

from hftrain.config.schema import Config
from hftrain.data.records import Message, Record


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
    def __init__(self, config: Config, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def encode(self, messages: list[Message], tools: Any = None) -> list[int]:
        return self.tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, return_dict=False)

    def question(self, record: Record) -> Question:
        messages, reference = record.prompt_and_reference()
        return Question(record, messages, self.encode(messages, record.tools), reference)

    def decode(self, ids: list[int]) -> str:
        """Special tokens stay, since answers may hold them."""
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip()


def stop_ids(model: Any, tokenizer: Any, trained: list[int] | None = None) -> set[int]:
    own = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return {*(trained or []), *(own if isinstance(own, list) else [own]), tokenizer.eos_token_id} - {None}
