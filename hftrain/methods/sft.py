"""Supervised fine-tuning: the mean next-token loss over a step's supervised tokens, on the fast path."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from hftrain.batching.forward import Forward
from hftrain.batching.packing import pack, padded_groups, split_by_rank
from hftrain.batching.probe import choose_forward
from hftrain.batching.rows import FILLER, Batch, Row, count_targets, pack_row, pad_batch, to_items
from hftrain.batching.trainer import StepTrainer
from hftrain.data.records import Example
from hftrain.engine import is_sharded
from hftrain.errors import UserError


class SftTrainer(StepTrainer):
    forward: Forward

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if self.args.label_smoothing_factor:
            raise UserError("args.label_smoothing_factor is not supported by method=sft. Remove it.")

    def prepare(self) -> None:
        super().prepare()
        # A trunk's graph outlives its pass, which sharding engines and reentrant checkpointing do not allow.
        reentrant = (self.args.activation_checkpointing_kwargs or {}).get("use_reentrant")
        self.limits.trunks = not (is_sharded() or reentrant)
        self.forward = choose_forward(self, self.run_config.packing.enabled, self.limits)

    def passes(self) -> AbstractContextManager[Any]:
        return self.forward.attention()

    def count(self, examples: Sequence[Example]) -> int:
        return count_targets(examples)

    def split(self, examples: Sequence[Example]) -> list[list[Any]]:
        items = to_items(examples, self.limits.rope_boundary)
        if self.forward.kernel:
            return [pack(share, self.limits) for share in split_by_rank(items, self.args.world_size)]
        shares = padded_groups([len(item.ids) for item in items], self.limits, self.args.world_size)
        return [[pad_batch([items[index] for index in group]) for group in share] for share in shares]

    def collate(self, examples: Sequence[Example], part: Batch | None) -> Batch:
        return part or (pack_row if self.forward.kernel else pad_batch)([FILLER])

    def summed_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.target_losses(model, batch)[0].sum()

    def target_losses(self, model: nn.Module, batch: Batch) -> tuple[Tensor, np.ndarray]:
        """Losses, and the example of each. A trunk runs before its first row, and its losses count with its last."""
        if not isinstance(batch, Row) or batch.trunk is None:
            return self.forward.losses(model, batch), batch.owners
        trunk = batch.trunk
        assert trunk.states is not None
        if not trunk.states:
            trunk.states["losses"] = self.forward.losses(model, trunk)
        losses = self.forward.losses(model, batch)
        if not batch.ends_trunk:
            return losses, batch.owners
        return torch.cat([trunk.states.pop("losses"), losses]), np.concatenate([trunk.owners, batch.owners])

    def example_losses(self, dataset: Any) -> list[tuple[float, int]]:
        """Each example's summed loss and its number of supervised tokens."""
        results: list[tuple[float, int]] = []
        for examples in self.eval_chunks(dataset):
            sums = np.zeros(len(examples))
            for batch, _ in self.own_batches(examples):
                losses, owners = self.target_losses(self.model, batch)
                np.add.at(sums, owners, losses.cpu().numpy())
            counts = [count_targets([example]) for example in examples]
            results += zip(np.sum(gather_object([sums]), axis=0).tolist(), counts, strict=True)
        return results
