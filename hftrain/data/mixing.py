"""Mix sources by weight."""

from typing import Any

import numpy as np


class Mixture:
    """Several sources' examples, end to end. An epoch is as long, but each source fills its share of it."""

    def __init__(self, examples: Any, sizes: list[int], weights: list[float]) -> None:
        self.examples, self.sizes = examples, sizes
        edges = np.rint(np.cumsum([0, *weights]) / sum(weights) * sum(sizes))
        self.quotas = [max(int(count), 1) for count in np.diff(edges)]
        self.quotas[int(np.argmax(self.quotas))] -= sum(self.quotas) - sum(sizes)

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.examples[int(index)]

    def epoch_indices(self, epoch: int, seed: int, shuffle: bool) -> np.ndarray:
        """The epoch's examples. A source goes on where it left off, so none repeats before all have been seen."""
        indices, times = [], []
        for source, (size, count) in enumerate(zip(self.sizes, self.quotas, strict=True)):
            start = epoch * count
            rounds = range(start // size, (start + count) // size + 1)
            orders = [
                np.random.default_rng([seed, source, r]).permutation(size) if shuffle else np.arange(size)
                for r in rounds
            ]
            indices.append(sum(self.sizes[:source]) + np.concatenate(orders)[start % size :][:count])
            times.append((np.arange(count) + 0.5) / max(count, 1))
        # The sources are spread evenly, so that every step has close to their shares.
        return np.concatenate(indices)[np.argsort(np.concatenate(times), kind="stable")]
