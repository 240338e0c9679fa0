"""The few things that ranks must agree on. Every rank calls each of these; with one process they cost nothing."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from hftrain.console import is_main_process
from hftrain.errors import HftrainError
from hftrain.runs import disk

T = TypeVar("T")


def _distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def from_main(decide: Callable[[], T]) -> T:
    """Run `decide` on rank 0, and give every rank its result or its HftrainError."""
    if not _distributed():
        return decide()
    outcome: list[Any] = [None]
    if is_main_process():
        try:
            with disk.explained():
                outcome = [decide()]
        except HftrainError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome, src=0)
    if isinstance(outcome[0], HftrainError):
        raise outcome[0]
    return outcome[0]


def total(values: list[float], device: torch.device) -> list[float]:
    """Each value summed over the ranks."""
    if not _distributed():
        return values
    summed = torch.tensor(values, dtype=torch.float32, device=device)
    dist.all_reduce(summed)
    return summed.tolist()


def wait_for_all(device: torch.device) -> None:
    total([0.0], device)
