"""How the next token is chosen from its logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper


@dataclass(frozen=True)
class Cuts:
    """The unlikely tokens that are never drawn, as transformers defines each setting."""

    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    vocabulary: int | None = None
    """No token from this id on is drawn either."""

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits[:, : self.vocabulary]
        for kind, value, off in (
            (TopKLogitsWarper, self.top_k, 0),
            (TopPLogitsWarper, self.top_p, 1),
            (MinPLogitsWarper, self.min_p, 0),
        ):
            logits = logits if value in (None, off) else kind(value)(None, logits)  # type: ignore[arg-type, assignment]
        return logits


def choose(logits: Tensor, temperature: float, cuts: Cuts, randoms: Sequence[torch.Generator]) -> Tensor:
    """Each row takes one number from its generator, which is on the CPU. Rows may share one."""
    if not temperature:
        return logits.argmax(-1)
    chances = cuts(logits.float() / temperature).softmax(-1)
    totals = chances.cumsum(-1)  # `multinomial` would draw a number for every token, which takes a CPU far longer.
    if not totals[:, -1].isfinite().all():
        raise RuntimeError("The model's probabilities are not finite.")
    drawn = 1 - torch.stack([torch.rand(1, generator=random) for random in randoms])
    drawn = drawn.to(totals.device) * totals[:, -1:]
    return torch.searchsorted(totals, drawn)[:, 0]
