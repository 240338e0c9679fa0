"""Examples of different lengths as one tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hftrain.records import IGNORE, Example


def pad(rows: Sequence[Sequence[int]], value: int = 0) -> Tensor:
    """On the right, so that every token has the position that it has alone."""
    width = max(map(len, rows))
    return torch.tensor([[*row, *[value] * (width - len(row))] for row in rows])


def pad_inputs(rows: Sequence[Sequence[int]], pad_token_id: int = 0) -> dict[str, Tensor]:
    return {"input_ids": pad(rows, pad_token_id), "attention_mask": pad([[1] * len(row) for row in rows])}


def pad_examples(examples: Sequence[Example], pad_token_id: int) -> dict[str, Tensor]:
    """A model's inputs, and `labels` from each example's `label` or `labels`, where it has them."""
    inputs = pad_inputs([example["input_ids"] for example in examples], pad_token_id)
    if any(example.get("token_type_ids") for example in examples):
        inputs["token_type_ids"] = pad([each["token_type_ids"] or [0] * len(each["input_ids"]) for each in examples])
    if name := next((name for name in ("label", "labels") if name in examples[0]), None):
        labels = [example[name] for example in examples]
        inputs["labels"] = pad(labels, IGNORE) if isinstance(labels[0], list) else torch.tensor(labels)
    return inputs
