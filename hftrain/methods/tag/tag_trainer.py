"""The loss of each word's tag, and the scores of whole entities."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn import functional

from hftrain.batching.per_example import ExampleTrainer
from hftrain.batching.trainer import MicroBatch
from hftrain.config.schema import Config
from hftrain.errors import UserError
from hftrain.headline import Baseline, Headline
from hftrain.methods.tag.schemes import Entity
from hftrain.methods.tag.tag_encoder import TagEncoder
from hftrain.records import IGNORE, Example
from hftrain.traits import StartingPoint


class TagTrainer(ExampleTrainer):
    starting_point = StartingPoint(rate=5e-5, epochs=4, metric="f1", greater_is_better=True)
    task_encoder: TagEncoder

    def __init__(self, aggregation: Literal["auto", "first", "simple"] = "auto", **kwargs: Any) -> None:
        """The encoder reads `aggregation`."""
        super().__init__(**kwargs)

    @classmethod
    def check_config(cls, config: Config) -> None:
        if config.dataset:
            raise UserError("method=tag needs the rows' own text. Give them as data.train, not by dataset._target_.")

    def count(self, examples: Sequence[Example]) -> int:
        return sum(len(example["label"]) - example["label"].count(IGNORE) for example in examples)

    def losses(self, outputs: Any, labels: Tensor) -> Tensor:
        logits = outputs["logits"].float().flatten(0, 1)
        smoothing = self.args.label_smoothing_factor if self.model.training else 0.0
        losses = functional.cross_entropy(logits, labels.flatten(), reduction="none", label_smoothing=smoothing)
        return losses.view_as(labels).sum(1)

    def collate(self, examples: Sequence[Example], part: Any | None) -> tuple[MicroBatch, list[Example]]:
        return super().collate(examples, part), [examples[index] for index in part or []]

    def summed_loss(self, model: nn.Module, batch: Any) -> Tensor:
        """An outcome keeps its whole example, which says where in which text its words are."""
        (tensors, examples), earlier = batch, len(self.outcomes)
        loss = super().summed_loss(model, tensors)
        self.outcomes[earlier:] = zip(examples, [tags for _, tags in self.outcomes[earlier:]], strict=False)
        return loss

    def guesses(self, outputs: Any) -> Tensor:
        return outputs["logits"].argmax(-1)

    def measures(self, labels: list[Example], guesses: list[list[int]]) -> dict[str, float]:
        return entity_scores(self._entities(zip(labels, guesses, strict=True)))

    def headline(self, scores: dict[str, float], held_out: int) -> Headline:
        texts, baseline = self._entities(self.scored), Baseline("marking nothing", 0.0)
        return Headline(
            "f1", True, len(texts), lambda kept: entity_scores(texts[at] for at in kept)["f1"], baseline=baseline
        )

    def _entities(self, outcomes: Iterable[tuple[Example, list[int]]]) -> list[tuple[list[Entity], list[Entity]]]:
        """The windows of a text come from any pass and rank. A text that is there twice is scored twice."""
        texts: dict[int, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for example, tags in outcomes:
            texts[example["document"]][example["window"]].append((example, tags))
        pairs = []
        for windows in texts.values():
            for copy in zip(*(windows[number] for number in sorted(windows)), strict=True):
                examples, predicted = zip(*copy, strict=True)
                true = [Entity(**entity) for entity in examples[0]["entities"]]
                pairs.append((true, self.task_encoder.entities(examples, predicted)))
        return pairs


def entity_scores(texts: Iterable[tuple[list[Entity], list[Entity]]]) -> dict[str, float]:
    """From each text's true and predicted entities. One is right only if its start, end and label all are."""
    right = wanted = found = 0
    for true, predicted in texts:
        right, wanted, found = right + len({*true} & {*predicted}), wanted + len(true), found + len(predicted)
    return {
        "f1": 2 * right / max(wanted + found, 1),
        "precision": right / max(found, 1),
        "recall": right / max(wanted, 1),
    }
