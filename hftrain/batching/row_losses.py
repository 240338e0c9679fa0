"""Each training example's mean loss over the run. Training computes it anyway, and a wrong label keeps a high one."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import TrainerCallback

from hftrain.batching.loader import StepLoader
from hftrain.batching.plan import StepPlan
from hftrain.records import Example

FILE = "row_losses.npz"
_UNTRAINED_SHARE = 0.1  # Until then every loss is high.
_STEPS_BETWEEN_READS = 64  # Reading a loss waits for the device.


class RowLosses(TrainerCallback):
    def __init__(self) -> None:
        self._examples: Any = None
        self._fingerprint, self._size, self._is_early = "", 0, True
        self._places: np.ndarray | None = None
        self._unread: list[tuple[np.ndarray, np.ndarray, np.ndarray, Tensor]] = []
        self._sums = np.zeros((3, 0), np.float32)

    def expect(self, examples: Any, fingerprint: str, places: np.ndarray | None) -> None:
        """What the Trainer was given. If that is a selection, `places` says where each is among all examples."""
        self._examples, self._fingerprint, self._places = examples, fingerprint, places

    def follow(self, examples: Any) -> bool:
        """Whether losses are kept for these. A Trainer that has made a data set of its own numbers them otherwise."""
        self._size = len(examples) if examples is self._examples else 0
        return bool(self._size)

    def add(self, rows: np.ndarray, counts: np.ndarray, owners: np.ndarray, losses: Tensor) -> None:
        """Each loss is a term of the example `rows[owner]`, whose terms are divided by `counts[owner]`."""
        if self._sums.size and not self._is_early:
            self._unread.append((rows if self._places is None else self._places[rows], counts, owners, losses))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._size:
            saved = args.resume_from_checkpoint and read_sums(Path(args.resume_from_checkpoint), self._fingerprint)
            self._sums = saved if isinstance(saved, np.ndarray) else np.zeros((3, self._size), np.float32)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_early = state.global_step < int(_UNTRAINED_SHARE * state.max_steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._sums.size and state.global_step % _STEPS_BETWEEN_READS == 0:
            self._read()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._sums.size:
            self._read()
        if args.should_save and self._sums.any():
            path = Path(args.output_dir, f"checkpoint-{state.global_step}", FILE)
            np.savez(path, sums=self._sums, fingerprint=self._fingerprint)

    def _read(self) -> None:
        """Every rank calls it at the same steps."""
        own = []
        for rows, counts, owners, losses in self._unread:
            summed, here = np.bincount(owners, losses.cpu().numpy(), len(rows)), np.unique(owners)
            own.append((rows[here], np.stack([summed[here], counts[here], np.ones(len(here))])))
        self._unread = []
        for rows, sums in gather_object(own):
            np.add.at(self._sums.T, rows, sums.T.astype(np.float32))


class StepRowLosses(RowLosses):
    """For a `StepTrainer`, whose plan says which examples a step has."""

    def __init__(self, count: Callable[[Sequence[Example]], int]) -> None:
        super().__init__()
        self._count = count
        self._plan: StepPlan | None = None
        self._order: tuple[int, np.ndarray] = (-1, np.zeros(0, int))
        self._noted: list[tuple[np.ndarray, Tensor]] = []

    def note(self, indices: Sequence[int] | np.ndarray, losses: Tensor) -> None:
        """Terms of this step's loss, each with its example's position in the step."""
        if self._plan and len(indices):
            self._noted.append((np.asarray(indices, int), losses.detach().float().flatten()))

    def forget_step(self) -> None:
        self._noted = []

    def end_step(self, examples: Sequence[Example], step: int) -> None:
        noted, self._noted = self._noted, []
        if not (self._plan and noted):
            return
        if self._order[0] != self._plan.epoch:
            self._order = (self._plan.epoch, self._plan.order())
        rows = self._order[1][step % len(self._plan) * self._plan.batch_size :][: len(examples)]
        owners, losses = np.concatenate([each for each, _ in noted]), torch.cat([each for _, each in noted])
        # A Trainer that adds examples of its own to the step has no loss for each row.
        if len(owners) == len(losses) and owners.max() < len(rows) == len(examples):
            self.add(rows, np.array([self._count([example]) for example in examples]), owners, losses)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if isinstance(loader := kwargs["train_dataloader"], StepLoader) and self.follow(loader.plan.dataset):
            self._plan = loader.plan
        super().on_train_begin(args, state, control)


def read_sums(checkpoint: Path, fingerprint: str) -> np.ndarray | None:
    """For each example: its summed loss, what that is divided by, and how often it was seen."""
    if not (checkpoint / FILE).is_file():
        return None
    with np.load(checkpoint / FILE) as saved:
        return saved["sums"] if saved["fingerprint"] == fingerprint else None


def suspects(sums: np.ndarray, least_loss: float) -> tuple[np.ndarray, np.ndarray]:
    """The examples whose loss stayed far above the others', worst first, and the mean loss of each."""
    seen = np.flatnonzero((sums[1] > 0) & np.isfinite(sums[0]))
    loss, count, times = sums[:, seen].astype(float)
    means = loss / count
    if not len(seen):
        return seen, means
    odd = np.flatnonzero((means > means.mean() + 2.5 * means.std()) & (loss / times > least_loss))
    odd = odd[np.argsort(-means[odd], kind="stable")]
    return seen[odd], means[odd]
