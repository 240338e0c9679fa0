"""Prompts and answers as separate lists of tokens: the very tokens that `method=sft` would train on."""

from os.path import commonprefix
from typing import Any

import pyarrow as pa

from hftrain.chat.tokens import Tokens
from hftrain.data.encoder import IDS, Encoder
from hftrain.records import IGNORE, BadRow, Example, Message, Record
from hftrain.rows.hints import column_hint


class AnswerEncoder(Encoder):
    def settings(self) -> Any:
        return None

    def needs(self, record: Record, what: str, *parts: str) -> BadRow:
        return BadRow(
            f"method={self.config.method.name} needs {what}. {column_hint(record.columns, parts, record.parts)}"
        )

    def is_turned_off(self, *answers: list[Message]) -> bool:
        if off := any(not turn.get("weight", 1) for answer in answers for turn in answer):
            self.counts["dropped_turned_off"] += 1
        return off

    def note_stops(self) -> None:
        self.stop_token_ids.update(self.tokenizer.convert_tokens_to_ids(list(self.masker.stops)))

    def chat_tokens(self, record: Record, prompt: list[Message], answer: list[Message]) -> Tokens:
        if [turn["role"] for turn in answer] != ["assistant"]:
            raise BadRow("an answer must be a single assistant turn. Put the earlier turns in the prompt.")
        if answer[0].get("off"):
            raise BadRow(f"method={self.config.method.name} weighs whole answers, but this one has a part turned off.")
        history = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]
        (tokens,) = self.tokenize(self.masker.of(record).mark([*history, answer[0] | {"weight": 1}], record.tools))
        if isinstance(tokens, BadRow):
            raise tokens
        self.note_stops()
        return tokens

    def prompt_and_answers(self, record: Record, prompt: list[Message], *answers: list[Message]) -> list[list[int]]:
        """The prompt, then each answer up to and with its stop token. Nothing, if the row is dropped."""
        sequences, starts = [], []
        for answer in answers:
            ids, labels = self.chat_tokens(record, prompt, answer)
            trained = [at for at, label in enumerate(labels) if label != IGNORE]
            sequences.append(ids[: trained[-1] + 1])
            starts.append(trained[0])
        start = min(*starts, len(commonprefix(sequences)))  # noqa: RUF071
        if (outcome := self.apply_overflow(max(map(len, sequences)), prompt=start)) == "drop":
            return []
        if outcome == "cut":
            self.counts["lost_stop_token"] += 1
        return [sequences[0][:start], *(ids[start : self.max_length] for ids in sequences)]

    def describe(self, example: Example) -> dict[str, Any]:
        ids, labels = self.sequences(example)[0]
        return super().describe(example) | {"input_ids": ids, "labels": labels}


def answered(prompt_ids: list[int], answer_ids: list[int]) -> Tokens:
    return prompt_ids + answer_ids, [IGNORE] * len(prompt_ids) + answer_ids


class PairEncoder(AnswerEncoder):
    schema = pa.schema({"prompt_ids": IDS, "chosen_ids": IDS, "rejected_ids": IDS})

    def encode(self, record: Record) -> list[Example]:
        if not (record.chosen and record.rejected):
            raise self.needs(record, "a prompt, a chosen and a rejected answer", "prompt", "chosen", "rejected")
        if self.is_turned_off(record.chosen, record.rejected):
            return []
        record.leave_parts("label")
        parts = self.pair(record, record.messages or [], record.chosen, record.rejected)
        if parts and parts[-1] == parts[-2]:
            self.counts["dropped_because_the_two_answers_are_the_same"] += 1
            return []
        return [dict(zip(self.schema.names, parts, strict=True))] if parts else []

    def pair(self, record: Record, prompt: list[Message], *answers: list[Message]) -> list[list[int]]:
        """The columns of the example."""
        return self.prompt_and_answers(record, prompt, *answers)

    def sequences(self, example: Example) -> list[Tokens]:
        return [answered(example["prompt_ids"], example[side]) for side in ("chosen_ids", "rejected_ids")]

    def claim(self, example: Example) -> tuple[Any, Any]:
        both = [ids for ids, _ in self.sequences(example)]
        return sorted(both), both[0]
