"""Text embeddings. A text's negatives are the whole step's, whichever rank and pass they are in."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from hftrain.batching.loader import StepLoader
from hftrain.console import log
from hftrain.headline import Baseline, Headline
from hftrain.methods.embed.comparisons import Comparisons
from hftrain.methods.embed.embed_rows import EmbedEncoder
from hftrain.methods.embed.label_pairs import LabelPairsPlan
from hftrain.methods.embed.vector_passes import VectorTrainer
from hftrain.methods.regress.measures import spearman
from hftrain.records import Example
from hftrain.traits import StartingPoint

__all__ = ["EmbedEncoder", "EmbedTrainer"]


class EmbedTrainer(VectorTrainer):
    """The prompts are the encoder's to use."""

    starting_point = StartingPoint(rate=2.5e-5, epochs=3)
    evaluation_repeats = True

    def __init__(
        self,
        *,
        temperature: PositiveFloat = 0.05,
        matryoshka_dims: list[PositiveInt] | None = None,
        query_prompt: str | None = None,
        passage_prompt: str | None = None,
        text_prompt: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.scale, self.dims = 1 / temperature, sorted(set(matryoshka_dims or []), reverse=True)
        self._has_checked_a_step = False
        self._measured: dict[str, list[float]] = defaultdict(list)
        self._by_chance: list[float] = []
        self._headline: Headline | None = None

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        if not (isinstance(loader, StepLoader) and self.run_config.data.shuffle):
            return loader
        rows: Any = getattr(
            self.train_dataset, "examples", self.train_dataset
        )  # A mixture has them all in one data set.
        if not any(labels := rows["label"][:]):
            return loader
        usual = loader.plan
        plan = LabelPairsPlan(usual.dataset, usual.batch_size, usual.seed, True, self.args.dataloader_drop_last)
        plan.labels = labels
        return StepLoader(plan, self.args.dataloader_num_workers)

    def own_batches(self, examples: Sequence[Example]) -> Iterator[tuple[Any, bool]]:
        comparisons = Comparisons()
        texts = comparisons.add(examples)
        if not self._has_checked_a_step and 2 * (useful := comparisons.count_useful()) < len(examples):
            log.warning(
                "Only %d of this step's %d rows have both a match and a negative, and the others teach little. Raise "
                "train_batch_size. Labelled texts are paired up only with data.shuffle and without data.streaming.",
                *(useful, len(examples)),
            )
        self._has_checked_a_step = True
        return self.step_batches(texts, partial(self._loss_and_gradient, comparisons))

    def eval_scores(self) -> dict[str, float]:
        """Each source has a corpus of its own. A measure is the mean over the queries, or pairs, of them all."""
        measured, self._measured = self._measured, defaultdict(list)
        by_chance, self._by_chance = self._by_chance, []
        baseline = Baseline("a random order", float(np.mean(by_chance))) if by_chance else None
        self._headline = baseline and Headline.of_mean("mrr", measured["mrr"], baseline)
        return {name: float(np.mean(values)) for name, values in measured.items()}

    def headline(self, scores: dict[str, float], held_out: int) -> Headline | None:
        return self._headline or super().headline(scores, held_out)

    def _loss_and_gradient(self, comparisons: Comparisons, table: Tensor) -> tuple[Tensor, Tensor]:
        total, table.grad = table.new_zeros(()), torch.zeros_like(table.requires_grad_())
        with torch.autocast(table.device.type, enabled=False):
            for indices, losses in comparisons.losses(table, self.scale, self.dims):
                if self.args.process_index == 0:  # Every rank has them all.
                    self.note_losses(indices, losses)
                losses.sum().backward()
                total += losses.detach().sum()
        return total, table.grad

    def _total_loss(self, name: str, dataset: Any) -> tuple[float, int]:
        """As if the source were one step, so that the loss does not depend on train_batch_size."""
        comparisons = Comparisons()
        new_texts = (comparisons.add(examples) for examples in self.eval_chunks(dataset))
        table = torch.cat([self.all_vectors(texts) for texts in new_texts if texts])
        each = np.zeros(len(dataset))
        for indices, losses in comparisons.losses(table, self.scale, self.dims):
            each[indices] += losses.cpu().numpy()
        self.example_losses[name] = [(loss, 1) for loss in each.tolist()]
        self._measure(comparisons, table, "")
        self._by_chance += comparisons.queries.mrr_by_chance() + comparisons.labelled.mrr_by_chance()
        for width in (width for width in self.dims if width < table.shape[1]):
            self._measure(comparisons, table[:, :width], f"_dim_{width}")
        return float(each.sum()), len(dataset)

    def _measure(self, comparisons: Comparisons, table: Tensor, suffix: str) -> None:
        for search in (comparisons.queries, comparisons.labelled):
            for scores in search.rankings(table):
                for name, values in scores.items():
                    self._measured[name + suffix] += values.tolist()
        if pairs := comparisons.scored.pairs:
            cosines = comparisons.scored.cosines(table).cpu().double().numpy()
            correlation = spearman(np.array([pair[0] for pair in pairs]), cosines)
            self._measured[f"spearman{suffix}"] += [correlation] * len(pairs)

    def _discard_evaluation(self) -> bool:
        self._measured.clear()
        self._by_chance.clear()
        return True
