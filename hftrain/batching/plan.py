"""Which examples make up each optimizer step. That depends on the seed, the data and the step number alone."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hftrain.data.mixing import Mixture


def epoch_order(dataset: Any, epoch: int, seed: int, shuffle: bool) -> np.ndarray:
    if isinstance(dataset, Mixture):
        return np.asarray(dataset.epoch_indices(epoch, seed, shuffle))
    return np.random.default_rng([seed, epoch]).permutation(len(dataset)) if shuffle else np.arange(len(dataset))


class StepPlan:
    """The indices of each step in one epoch. The last step takes what is left, unless `drop_last`."""

    def __init__(self, dataset: Any, batch_size: int, seed: int, shuffle: bool, drop_last: bool = False) -> None:
        self.dataset, self.batch_size, self.seed, self.shuffle = dataset, batch_size, seed, shuffle
        size = len(epoch_order(dataset, 0, seed, shuffle=False))
        self.steps = size // batch_size if drop_last else -(-size // batch_size)
        self.epoch = 0
        self.skip_once = 0
        self._subjects: np.ndarray | None = None
        self._together = 1

    def keep_together(self, subjects: np.ndarray, count: int) -> None:
        """Shuffle in groups of up to `count` examples that have one subject. An empty subject is none."""
        numbers = np.unique(subjects, return_inverse=True)[1]
        self._subjects, self._together = np.where(subjects == "", -1 - np.arange(len(subjects)), numbers), count

    def __len__(self) -> int:
        return self.steps

    def order(self) -> np.ndarray:
        order = epoch_order(self.dataset, self.epoch, self.seed, self.shuffle)
        if self._subjects is None or not self.shuffle:
            return order
        by_subject = np.argsort(subjects := self._subjects[order], kind="stable")
        places = np.arange(len(order))
        in_group = (places - np.searchsorted(subjects[by_subject], subjects[by_subject])) % self._together
        if not in_group.any():
            return order
        turns = np.random.default_rng([self.seed, self.epoch, 1]).permutation(len(order))[places - in_group]
        return order[by_subject[np.argsort(turns, kind="stable")]]

    def __iter__(self) -> Iterator[list[int]]:
        order = self.order()
        first, self.skip_once = self.skip_once, 0
        for step in range(first, self.steps):
            yield order[step * self.batch_size : (step + 1) * self.batch_size].tolist()
