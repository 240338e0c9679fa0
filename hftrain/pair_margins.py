"""Keep each pair's margin, for TRL's trainers of preferences. TRL itself logs only means of its batches' means."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from hftrain.batching.row_losses import RowLosses
from hftrain.config.schema import Config
from hftrain.headline import Baseline, Headline
from hftrain.records import Example
from hftrain.with_trl import TrlMethod

_NUMBERED = "numbered training"
_TIE = 1e-5  # A model that equals its reference still has margins of this size, from rounding.


class KeepsMargins(TrlMethod):
    """Its `compute_loss` calls `note_margins`. They give exact held-out scores, and the pairs that look wrong."""

    logged_share: ClassVar[str]
    """TRL's name for the share of pairs in the right order."""
    logged_margin: ClassVar[str]
    accelerator: Any
    train_dataset: Any

    def __init__(self, *, run_config: Config, **kwargs: Any) -> None:
        self.row_losses, self._rows = RowLosses(), np.zeros(0, int)
        self._unlogged_margins: list[float] = []
        self._held_out_margins: list[float] = []
        super().__init__(run_config=run_config, **kwargs)
        self.add_callback(self.row_losses)

    def note_margins(self, margins: Tensor) -> None:
        """For each pair of this rank's batch, the chosen answer's reward less the rejected one's."""
        margins = margins.detach().float()
        if not self.model.training:
            self._unlogged_margins += self.accelerator.gather_for_metrics(margins).tolist()
        elif len(self._rows) == len(margins):
            each = np.arange(len(margins))
            self.row_losses.add(self._rows, np.ones_like(each), each, -logsigmoid(margins))

    @property
    def example_losses(self) -> dict[str, list[tuple[float, int]]]:
        """Of the last evaluation, as a `StepTrainer` has them."""
        return {"": [(float(np.logaddexp(0, -margin)), 1) for margin in self._held_out_margins]}

    def headline(self, scores: dict[str, float], held_out: int) -> Headline:
        coin, are_right = Baseline("tossing a coin", 0.5), [margin > _TIE for margin in self._held_out_margins]
        if not are_right:  # A subclass has a loss of its own.
            return Headline(self.logged_share, True, held_out, is_share=True, baseline=coin)
        return replace(Headline.of_mean(self.logged_share, are_right, coin), is_share=True)

    # Overrides of transformers' Trainer.

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if margins := self._unlogged_margins:
            self._held_out_margins, self._unlogged_margins = margins, []
            self._metrics["eval"][self.logged_share] = [float(margin > _TIE) for margin in margins]
            self._metrics["eval"][self.logged_margin] = margins
        super().log(logs, start_time)  # type: ignore[misc]

    def get_train_dataloader(self: Any) -> Any:
        if self.args.train_sampling_strategy == "group_by_length" or not self.row_losses.follow(self.train_dataset):
            return super().get_train_dataloader()  # type: ignore[misc]
        numbered = _Numbered(self.train_dataset)
        return self._get_dataloader(numbered, _NUMBERED, self._train_batch_size, self._get_train_sampler, True)

    def _get_collator_with_removed_columns(self, data_collator: Any, description: str | None = None) -> Any:
        collate = super()._get_collator_with_removed_columns(data_collator, description)  # type: ignore[misc]
        return partial(_with_rows, collate) if description == _NUMBERED else collate

    def training_step(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        if "rows" in inputs:
            self._rows = inputs.pop("rows").cpu().numpy()
        return super().training_step(model, inputs, *args, **kwargs)  # type: ignore[misc]


@dataclass
class _Numbered:
    """The loader shuffles, so each example carries its number."""

    examples: Any

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> tuple[int, Example]:
        return index, self.examples[index]


def _with_rows(collate: Callable[[list[Example]], Any], numbered: list[tuple[int, Example]]) -> Any:
    rows, examples = zip(*numbered, strict=True)
    return collate(list(examples)) | {"rows": torch.tensor(rows)}
