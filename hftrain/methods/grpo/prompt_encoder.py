"""Prompts for the methods that sample their own answers."""

import json

import pyarrow as pa

from hftrain.data.answers import AnswerEncoder
from hftrain.data.encoder import IDS
from hftrain.records import Example, Record


class PromptEncoder(AnswerEncoder):
    """A prompt, with its row for the rewards. A prompt is never cut: one that is too long is dropped."""

    schema = pa.schema({"input_ids": IDS, "reference": pa.string(), "columns": pa.string()})
    passes_columns_on = True

    def encode(self, record: Record) -> list[Example]:
        prompt, reference = record.prompt_and_reference()
        if prompt:
            record.leave_parts(*(["label"] if record.messages else []))
            ids = self.prompter.encode(prompt, record)
        elif record.text and record.text.strip():  # A text to continue.
            ids = self.prompter.continuing(record.text)
        else:
            raise self.needs(record, "a prompt, and whatever its rewards read", "prompt", "completion")
        return self.prompt_example(record, ids, reference)

    def prompt_example(self, record: Record, ids: list[int], reference: str | None, **more: str) -> list[Example]:
        self.note_stops()
        if self.apply_overflow(len(ids), prompt=len(ids)) == "drop":
            return []
        return [{"input_ids": ids, "reference": reference, "columns": json.dumps(record.columns, default=str), **more}]
