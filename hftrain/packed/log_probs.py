"""The log-probabilities of chosen tokens, on the packed pass. A prefix that the texts share is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hftrain.packed.forward import Forward
from hftrain.packed.head import LogitTransform
from hftrain.packed.layouts import FILLER, PackedRow, pack_row, to_items
from hftrain.packed.packing import Limits, pack
from hftrain.records import Example


@dataclass
class Scorer:
    forward: Forward
    limits: Limits

    @classmethod
    def of(cls, forward: Forward, limits: Limits, temperature: float) -> "Scorer | None":
        """None if the model cannot be packed, or has an unusual head."""
        if not (forward.kernel and (own := forward.transform)):
            return None
        transform = LogitTransform(own.scale / temperature, own.cap and own.cap / temperature)
        return cls(replace(forward, transform=transform), replace(limits, trunks_predict=False))

    def on(self, module: Any) -> "Scorer":
        """For another model of the same family and size."""
        return replace(self, forward=replace(self.forward, module=module))

    def rows(self, examples: Sequence[Example]) -> list[PackedRow]:
        """Each example's targets are all in one of them. With no target, a filler gives every weight a gradient."""
        return pack(to_items(examples, self.limits.rope_boundary), self.limits) or [pack_row([FILLER])]

    def of_row(self, model: nn.Module, row: PackedRow) -> Tensor:
        """For each of its targets. Hold `forward.attention()`, and give the rows in their order."""
        if row.trunk and not row.trunk.states:
            self.forward.losses(model, row.trunk, summed=False)
        return -self.forward.losses(model, row, summed=False)

    @torch.no_grad()
    def __call__(self, model: nn.Module, examples: Sequence[Example]) -> list[Tensor]:
        """For each example, those of its labelled tokens."""
        found = [torch.zeros(0, device=self.forward.device)] * len(examples)
        rows = self.rows(examples)
        with self.forward.attention():
            while rows:  # Popping lets go of a finished trunk.
                for owner, values in by_owner(row := rows.pop(0), self.of_row(model, row)):
                    found[owner] = values
        return found


def by_owner(row: PackedRow, values: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each example in the row, with the values of its targets."""
    starts = np.flatnonzero(np.diff(row.owners, prepend=-1))
    return zip(row.owners[starts].tolist(), values.tensor_split(starts[1:].tolist()), strict=False)
