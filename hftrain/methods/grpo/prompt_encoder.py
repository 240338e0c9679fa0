"""Prompts for the methods that sample their own answers."""

import json
from functools import cached_property
from typing import Any

import pyarrow as pa

from hftrain.chat.calls import UNREADABLE, calls_in
from hftrain.chat.expected_calls import ExpectedCalls
from hftrain.chat.prompts import Question
from hftrain.chat.template import REMEDY
from hftrain.data.answers import AnswerEncoder
from hftrain.data.encoder import IDS
from hftrain.errors import UserError
from hftrain.records import BadRow, Example, Record

_FOR_REWARDS = ("messages", "tools")
_CALL_REWARD = ("hftrain.methods.rewards.tool_calls", "hftrain.evaluation.rewards.tool_calls")


class _WithCalls(str):
    """A reference with its tool calls, as a completion that makes them reads."""

    words: str | None
    """The reference without them."""


class PromptEncoder(AnswerEncoder):
    """A prompt, with its row for the rewards. A prompt is never cut: one that is too long is dropped."""

    schema = pa.schema({"input_ids": IDS} | dict.fromkeys(("reference", "columns", *_FOR_REWARDS), pa.string()))
    passes_columns_on = True

    def describe(self, example: Example) -> dict[str, Any]:
        return super().describe({key: value for key, value in example.items() if key not in _FOR_REWARDS})

    def settings(self) -> Any:
        return "tool_calls" if self._judges_calls else None

    def example_identity(self, example: Example) -> Example:
        """The first release had no `messages`, and left the calls out of a reference. Its runs must resume."""
        reference, example = example.get("reference"), {key: example[key] for key in example if key not in _FOR_REWARDS}
        return example | {"reference": reference.words} if isinstance(reference, _WithCalls) else example

    def encode(self, record: Record) -> list[Example]:
        prompt, reference = record.prompt_and_reference()
        if prompt:
            record.leave_parts(*(["label"] if record.messages else []))
            ids = self.prompter.encode(prompt, record)
        elif record.text and record.text.strip():  # A text to continue.
            ids = self.prompter.continuing(record.text)
        else:
            raise self.needs(record, "a prompt, and whatever its rewards read", "prompt", "completion")
        question = Question(record, prompt, ids, reference, record.last_turn if calls_in(record.last_turn) else None)
        # Where answers have no text, the rewards get a column named `reference` in its place.
        if question.answer and "reference" not in record.columns:
            whole = self.prompter.whole_reference(question) or ""
            reference = _WithCalls(self.prompter.calls.without_special_tokens(whole))
            reference.words = question.reference
        chat = {"messages": json.dumps(prompt, default=str), "tools": json.dumps(record.tools, default=str)}
        examples = self.prompt_example(record, ids, reference, **chat)
        if self._judges_calls:
            columns = json.dumps(record.columns | {"expected_calls": self._expected_calls(question)}, default=str)
            return [example | {"columns": columns} for example in examples]
        return examples

    @cached_property
    def _judges_calls(self) -> bool:
        rewards = self.config.trainer.options.get("rewards")
        entries = rewards.values() if isinstance(rewards, dict) else ()
        return any(isinstance(entry, dict) and entry.get("_target_") in _CALL_REWARD for entry in entries)

    def _expected_calls(self, question: Question) -> str:
        if not self.prompter.calls.parser:
            raise UserError(f"The tool_calls reward cannot be used: {UNREADABLE}, if it writes any. {REMEDY}")
        if question.reference is None:
            raise self.needs(question.record, "an answer for the tool_calls reward, with calls or without", "messages")
        if "expected_calls" in question.record.columns:
            raise BadRow("the tool_calls reward needs the name 'expected_calls' for itself. Rename that column.")
        return ExpectedCalls.of(question, self.prompter).to_json()

    def prompt_example(self, record: Record, ids: list[int], reference: str | None, **more: str) -> list[Example]:
        self.note_stops()
        if self.apply_overflow(len(ids), prompt=len(ids)) == "drop":
            return []
        return [{"input_ids": ids, "reference": reference, "columns": json.dumps(record.columns, default=str), **more}]

    def claim(self, example: Example) -> tuple[Any, Any] | None:
        return (example["input_ids"], str(example["reference"])) if example["reference"] else None
