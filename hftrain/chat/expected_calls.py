"""Compare a reply's tool calls with the reference's, for the metric and for the reward."""

import json
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any

from hftrain.chat.call_format import CallFormat
from hftrain.chat.call_parser import CallParser
from hftrain.chat.calls import calls_in, read_calls, text_keys
from hftrain.chat.prompts import Prompts, Question
from hftrain.chat.reasoning import after_reasoning
from hftrain.records import Function

_parser = lru_cache(8)(CallParser)


@dataclass
class ExpectedCalls:
    """All that it takes to judge the replies to one prompt. A GRPO example holds it as JSON."""

    calls: list[Function]
    written: str
    """The reference as it is trained."""
    text_keys: list[tuple[str, str]]
    form: CallFormat | None
    has_special_tokens: bool
    """In the format, so that a reply must be decoded with them."""

    @classmethod
    def of(cls, question: Question, prompts: Prompts) -> "ExpectedCalls":
        """Raises BadRow if the template cannot write the calls."""
        calls, reader = calls_in(question.answer), prompts.calls
        written = prompts.written(question) if calls else question.reference or ""
        form = reader.parser.form if reader.parser else None
        return cls(calls, written, text_keys(question.record.tools, calls), form, reader.has_special_tokens)

    def to_json(self) -> str:
        return json.dumps(vars(self) | {"form": self.form and asdict(self.form)}, default=str)

    @classmethod
    def from_json(cls, text: str) -> "ExpectedCalls":
        values = json.loads(text)
        return cls(**values | {"form": values["form"] and CallFormat(**values["form"])})

    def score(self, reply: str, tokenizer: Any = None) -> float:
        """1 if the reply makes these calls, in any order, and begins no other. The text around them does not count."""
        # Some formats are ambiguous, as where an argument holds a closing tag. The trained answer is always right.
        if reply.strip() == self.written.strip():
            return 1.0
        if not (self.form or getattr(tokenizer, "response_template", None)):
            return float(after_reasoning(reply).strip() == after_reasoning(self.written).strip())
        made = read_calls(reply, _parser(self.form) if self.form else None, self.text_keys, tokenizer).shown
        return float(made is not None and _counted(made) == _counted(self.calls))


def _counted(calls: Sequence[Function]) -> Counter[Hashable]:
    return Counter((call["name"], _comparable(call["arguments"])) for call in calls)


def _comparable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _comparable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_comparable, value))
    if isinstance(value, bool):  # Python takes True for 1.
        return bool, value
    return Decimal(repr(float(value))) if isinstance(value, float) else value
