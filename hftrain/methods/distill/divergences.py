"""How far a student's predictions are from a teacher's, with only a few tokens' logits in memory at a time."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

Divergence = Literal["forward_kl", "reverse_kl", "jsd"]


def divergence(kind: Divergence, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """For each row of logits. The square of the temperature keeps the gradient's size whatever that is."""
    size = min(student.shape[1], teacher.shape[1])  # Either may pad the vocabulary with rows that no token has.
    own, taught = (
        (each[:, :size] if temperature == 1 else each[:, :size] / temperature).log_softmax(1)
        for each in (student, teacher)
    )
    if kind == "jsd":
        mixed = torch.logaddexp(own, taught) - math.log(2)
        return (_kl(taught, mixed) + _kl(own, mixed)) * temperature**2 / 2
    return (_kl(taught, own) if kind == "forward_kl" else _kl(own, taught)) * temperature**2


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return torch.linalg.vecdot(first.exp(), first - second)


def in_chunks(losses: Callable[[Tensor, slice], Tensor], hidden: Tensor, weights: list[Tensor], size: int) -> Tensor:
    """`losses` of each stretch of the hidden states. They must all be weighed alike. `weights` are the head's."""
    if not torch.is_grad_enabled():
        return torch.cat([losses(hidden[part], part) for part in _parts(len(hidden), size)])
    return _InChunks.apply(losses, size, hidden, *(weight for weight in weights if weight.requires_grad))


def _parts(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, max(count, 1), size)]


class _InChunks(torch.autograd.Function):
    """Finds the gradients during forward, while a chunk's logits are at hand, so that none is computed twice."""

    @staticmethod
    def forward(ctx: Any, losses: Any, size: int, hidden: Tensor, *weights: Tensor) -> Tensor:
        found: list[Tensor] = []
        of_hidden = []
        of_weights: list[Tensor] = []
        for part in _parts(len(hidden), size):
            with torch.enable_grad():
                own = losses(states := hidden[part].detach().requires_grad_(), part)
                first, *others = torch.autograd.grad(own.sum(), [states, *weights], materialize_grads=True)
            of_weights = [total.add_(each) for total, each in zip(of_weights, others, strict=True)] if found else others
            found.append(own.detach())
            of_hidden.append(first)
        ctx.gradients = [torch.cat(of_hidden), *of_weights]
        return torch.cat(found)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, *(each.mul_(upstream[:1].sum()) for each in gradients)
