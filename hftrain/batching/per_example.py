"""A Trainer for the usual supervised task: one loss for each example, and measures over the held-out ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from accelerate.utils import gather_object
from torch import Tensor, nn

from hftrain.batching.trainer import MicroBatch, StepTrainer
from hftrain.data.padding import pad_examples
from hftrain.headline import Headline
from hftrain.records import Example


class ExampleTrainer(StepTrainer):
    """The model is given what the encoder's `collate` makes, but for `labels`."""

    evaluation_repeats = True
    ignores_padding = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(data_collator=self.pad_examples, **kwargs)
        self.outcomes: list[tuple[Any, Any]] = []
        self.scored: list[tuple[Any, Any]] = []
        """The labels and guesses of the last evaluation, in the order of its examples."""
        self._positions: list[int] = []

    # What a method overrides.

    def losses(self, outputs: Any, labels: Tensor) -> Tensor:
        """One loss for each example."""
        raise NotImplementedError

    def guesses(self, outputs: Any) -> Tensor:
        """What `measures` needs of the model's outputs, with a row for each example."""
        return outputs["logits"]

    def measures(self, labels: list[Any], guesses: list[Any]) -> dict[str, float]:
        """Scores of all the held-out examples, from plain lists in no fixed order. Each is logged as `eval_NAME`."""
        return {}

    def constant_guess(self, labels: list[Any]) -> tuple[str, Any] | None:
        """The best that can be done without reading the input, and words for it."""
        return None

    # The rest.

    def headline(self, scores: dict[str, float], held_out: int) -> Headline | None:
        point = self.starting_point
        # A user's subclass may guess and measure in its own way, which the baseline would not fit.
        is_ours = all(method.__module__.startswith("hftrain.") for method in (self.guesses, self.measures))
        if not (point and is_ours and self.scored) or point.metric == "loss":
            return super().headline(scores, held_out)
        constant = self.constant_guess([label for label, _ in self.scored])
        return Headline.of_measures(point.metric, point.greater_is_better, self.measures, self.scored, constant)

    def pad_examples(self, examples: Sequence[Example]) -> dict[str, Any]:
        if self.task_encoder:
            return self.task_encoder.collate(examples)
        return pad_examples(examples, self.processing_class.pad_token_id)

    def summed_loss(self, model: nn.Module, batch: MicroBatch) -> Tensor:
        inputs = dict(batch.inputs)
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        losses = self.losses(outputs, labels)[: batch.size]
        self.note_losses(batch.indices, losses)
        if batch.size and not model.training:
            self._positions += self.held_out_positions(batch.indices)
            self.outcomes += zip(labels.tolist(), self.guesses(outputs).tolist(), strict=True)
        return losses.sum()

    def _discard_evaluation(self) -> bool:
        self.outcomes, self._positions = [], []
        return type(self).eval_scores is ExampleTrainer.eval_scores

    def eval_scores(self) -> dict[str, float]:
        outcomes, self.outcomes = gather_object(self.outcomes), []
        positions, self._positions = gather_object(self._positions), []
        is_placed = len(positions) == len(outcomes)  # A subclass may note its outcomes by itself.
        self.scored = [outcomes[at] for at in np.argsort(positions)] if is_placed else outcomes
        return self.measures(*map(list, zip(*outcomes, strict=True))) if outcomes else {}
