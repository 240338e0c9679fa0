"""Cross-entropy at the supervised positions only, without ever holding all of their logits."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

_CHUNK_ELEMENTS = {"cpu": 2**24, "other": 2**27}  # The logits that are held at once.
_CPU_TILE = 2048  # Tokens of the vocabulary in one product. A CPU multiplies fastest what fits its cache.


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: scale it, then soft-cap it."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


def linear_losses(hidden: Tensor, head: nn.Linear, targets: Tensor, transform: LogitTransform) -> Tensor:
    """Each target's loss. If the head is trained, weigh them all alike: backward uses the first one's weight."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
    with torch.autocast(device, enabled=False):
        return _LinearLosses.apply(hidden.to(dtype), head.weight, targets, transform, torch.is_grad_enabled())


def module_losses(hidden: Tensor, head: Any, targets: Tensor, transform: LogitTransform, chunk: int) -> Tensor:
    """Each target's loss through any head. Backward computes each chunk's logits again."""

    def losses(hidden: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(transform(head(hidden).float()), targets, reduction="none")

    if len(targets) <= chunk:
        return losses(hidden, targets)
    chunks = zip(hidden.split(chunk), targets.split(chunk), strict=True)
    return torch.cat([checkpoint(losses, *part, use_reentrant=False) for part in chunks])


def chunk_size(vocabulary: int, device: torch.device) -> int:
    return max(128, _CHUNK_ELEMENTS["cpu" if device.type == "cpu" else "other"] // vocabulary)


class _LinearLosses(torch.autograd.Function):
    """Finds the gradients during forward, while a chunk's logits are at hand, so that none is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, transform: LogitTransform, training: bool
    ) -> Tensor:
        losses = hidden.new_zeros(len(targets), dtype=torch.float32)
        hidden_gradient = torch.zeros_like(hidden)
        weight_gradient = torch.zeros_like(weight) if training and weight.requires_grad else None
        tile = _CPU_TILE if hidden.device.type == "cpu" else len(weight)
        weights = weight.to(hidden.dtype).split(tile)
        size = chunk_size(len(weight), hidden.device)
        chunks = (
            whole.tensor_split(-(-len(targets) // size) or 1) for whole in (hidden, targets, losses, hidden_gradient)
        )
        for states, wanted, loss, gradient in zip(*chunks, strict=True):
            tiles = [transform((states @ part.T).float()) for part in weights]
            log_total = torch.stack([logits.logsumexp(1) for logits in tiles]).logsumexp(0)
            loss.copy_(log_total)
            for number, (part, logits) in enumerate(zip(weights, tiles, strict=True)):
                columns = wanted[:, None] - number * tile
                here = (columns >= 0) & (columns < len(part))
                columns = columns.clamp(0, len(part) - 1)
                loss -= (logits.gather(1, columns) * here)[:, 0]
                if not training:
                    continue
                slope = None if transform.cap is None else 1 - (logits / transform.cap).square_()
                # The gradient of cross-entropy: the softmax, less 1 at the target.
                error = logits.sub_(log_total[:, None]).exp_().scatter_add_(1, columns, -here.float())
                error = (error if slope is None else error.mul_(slope)).to(states.dtype)
                gradient.addmm_(error, part, alpha=transform.scale)
                if weight_gradient is not None:
                    weight_gradient[number * tile : (number + 1) * tile].add_(error.T @ states, alpha=transform.scale)
        ctx.gradients = hidden_gradient, weight_gradient
        return losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (hidden_gradient, weight_gradient), ctx.gradients = ctx.gradients, None
        if weight_gradient is not None:
            weight_gradient.mul_(upstream[:1].sum())
        return (hidden_gradient * upstream[:, None]).to(hidden_gradient.dtype), weight_gradient, None, None, None
