"""A task of one's own, with its own columns and kind of model: choose the right answer to a question."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from hftrain.task import IDS, IGNORE, BadRow, Encoder, Example, ExampleTrainer, ModelKind, Record


class MultipleChoice(ModelKind):
    """The model reads the question with each choice, and gives each of these pairs one score."""

    auto_class = "AutoModelForMultipleChoice"
    description = "a text encoder, such as BERT"
    new_head = True

    def sample_inputs(self, ids: Tensor) -> dict[str, Any]:
        return {"input_ids": ids[None]}

    def usage(self, model_config: dict[str, Any], has_chat_template: bool, system: str | None) -> str:
        return (
            'question, choices = "What do bees make?", ["milk", "honey"]\n'
            'pairs = tokenizer([question] * len(choices), choices, padding=True, return_tensors="pt")\n'
            "print(choices[model(**{name: value[None] for name, value in pairs.items()}).logits.argmax()])"
        )


class ChoiceEncoder(Encoder):
    schema = pa.schema({"pairs": pa.list_(pa.struct({"input_ids": IDS, "token_type_ids": IDS})), "label": pa.int32()})
    prediction_columns = ("prediction", "score")

    def inputs(self, record: Record) -> list[Example]:
        if len(choices := _choices(record)) < 2:
            raise BadRow("it needs at least two choices.")
        pairs = [pair for choice in choices for pair in self.tokenize_text(record.values["question"], choice)]
        return [{"pairs": pairs}] if len(pairs) == len(choices) else []

    def encode(self, record: Record) -> list[Example]:
        if (answer := record.values["answer"]) not in _choices(record):
            raise BadRow(f"its answer, {answer!r}, is not one of its choices.")
        return [inputs | {"label": _choices(record).index(answer)} for inputs in self.inputs(record)]

    def sequences(self, example: Example) -> list[tuple[list[int], list[int]]]:
        return [(pair["input_ids"], [IGNORE] * len(pair["input_ids"])) for pair in example["pairs"]]

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        """A question with fewer choices than the others repeats its first. `labels` is (the answer, the count)."""
        most = max(len(example["pairs"]) for example in examples)
        pairs = [pair for each in examples for pair in (each["pairs"] + each["pairs"][:1] * most)[:most]]
        batch = {name: value.unflatten(0, (-1, most)) for name, value in super().collate(pairs).items()}
        if "label" in examples[0]:
            batch["labels"] = torch.tensor([(example["label"], len(example["pairs"])) for example in examples])
        return batch

    def predict(self, record: Record, inputs: list[Example], outputs: list[dict[str, Any]]) -> dict[str, Any]:
        choices = _choices(record)
        chance, best = outputs[0]["logits"][: len(choices)].float().softmax(0).max(0)
        return {"prediction": choices[best], "score": chance.item()}


class ChoiceTrainer(ExampleTrainer):
    def losses(self, outputs: Any, labels: Tensor) -> Tensor:
        logits, (answers, counts) = outputs["logits"].float(), labels.T
        repeated = torch.arange(logits.shape[1], device=logits.device) >= counts[:, None]
        return functional.cross_entropy(logits.masked_fill(repeated, -torch.inf), answers, reduction="none")

    def measures(self, labels: list[list[int]], guesses: list[list[float]]) -> dict[str, float]:
        pairs = zip(labels, guesses, strict=True)
        return {"accuracy": fmean(logits.index(max(logits[:count])) == answer for (answer, count), logits in pairs)}


def _choices(record: Record) -> list[str]:
    return [str(choice) for choice in record.values["choices"]]
