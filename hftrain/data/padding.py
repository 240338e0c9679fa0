"""Examples of different lengths as one tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor


def pad(rows: Sequence[Sequence[int]], value: int = 0) -> Tensor:
    """On the right, so that every token has the position that it has alone."""
    width = max(map(len, rows))
    return torch.tensor([[*row, *[value] * (width - len(row))] for row in rows])


def pad_inputs(rows: Sequence[Sequence[int]], pad_token_id: int = 0) -> dict[str, Tensor]:
    return {"input_ids": pad(rows, pad_token_id), "attention_mask": pad([[1] * len(row) for row in rows])}
