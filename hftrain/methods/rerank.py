"""A cross-encoder that scores how well a passage answers a query. Each pair of them is an example."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import pyarrow as pa
import torch
import xxhash
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn import functional

from hftrain.batching.per_example import ExampleTrainer
from hftrain.batching.trainer import MicroBatch
from hftrain.console import log
from hftrain.data.encoder import IDS
from hftrain.errors import UserError
from hftrain.headline import Baseline, Headline
from hftrain.methods.search.passages import SearchRow
from hftrain.methods.search.rankings import RELEVANT, chance_mrr, ranking_scores
from hftrain.methods.search.search_encoder import SearchEncoder
from hftrain.models.cross_encoder import SIGMOID
from hftrain.models.source import resolve_model
from hftrain.models.text_settings import TextSettings, cannot_reproduce, listed_modules, saved_by
from hftrain.records import BadRow, Example, Record
from hftrain.traits import StartingPoint

_NEEDS = "method=rerank needs a query and a passage, with negatives or a label."
_OUTPUT = "relevance"
_ACTIVATIONS = ("Sigmoid", "Identity", "Tanh")


class RerankEncoder(SearchEncoder):
    schema = pa.schema({"input_ids": IDS, "token_type_ids": IDS, "label": pa.float32(), "names": pa.list_(pa.uint64())})

    def fit(self, records: Iterable[Record]) -> None:
        model = self.config.model
        name = model.name and resolve_model(model.name)
        if name and saved_by(name, model.revision) == "CrossEncoder" and (more := listed_modules(name, model.revision)):
            raise cannot_reproduce(name, f"the module {more[0][0]}")
        super().fit(records)

    def restore(self, model_config: dict[str, Any], records: Iterable[Record]) -> None:
        labels = list((model_config.get("id2label") or {}).values())
        is_classifier = "ForSequenceClassification" in str(model_config.get("architectures"))
        # An exported adapter has no config, and that of an adapter's checkpoint names its base model's class.
        if "model_type" in model_config and labels != [_OUTPUT] and not (is_classifier and len(labels) == 1):
            raise UserError(
                "The model is no cross-encoder: it does not give a pair one score. Train it first, with method=rerank, "
                "or use method=embed for a model of vectors, or method=classify for one with labels."
            )
        super().restore(model_config, records)

    def adapt(self, settings: TextSettings) -> TextSettings:
        activation = settings.activation or SIGMOID
        if not (activation.startswith("torch.nn.") and activation.rpartition(".")[2] in _ACTIVATIONS):
            raise cannot_reproduce(str(self.config.model.name), f"the activation {activation}")
        self.activation = getattr(nn, activation.rpartition(".")[2])()
        self.max_label = self.config.trainer.options.get("max_label", 1)
        self.model_settings = {
            "id2label": {0: _OUTPUT},
            "label2id": {_OUTPUT: 0},
            "pad_token_id": self.tokenizer.pad_token_id,
        }
        return replace(settings, activation=activation)

    def settings(self) -> Any:
        return [super().settings(), self.max_label]

    def encode(self, record: Record) -> list[Example]:
        row = self._row(record)
        passages = row.passages
        if negatives := row.negatives(self.ignored):
            record.leave_parts("label", "score")
            kept = [text for text in negatives if text not in passages]
            if len(kept) < len(negatives):
                self.counts["with a negative that is also a positive, and is left out"] += 1
            labels, passages = [1.0] * len(passages) + [0.0] * len(kept), passages + kept
        elif grades := row.grades("label", "score"):
            labels = [self._label(grade) for grade in grades]
        else:
            raise BadRow(
                "it has no negatives and no label, and a reranker cannot learn from matches alone. Add negatives "
                "(data.columns.negative=COLUMN) or labels (data.columns.label=COLUMN), or use method=embed."
            )
        return [
            inputs | {"label": label, "names": [_digest(row.query), _digest(passage)]}
            for inputs, label, passage in zip(self._pairs(row.query, passages), labels, passages, strict=False)
        ]

    def inputs(self, record: Record) -> list[Example]:
        row = self._row(record)
        return self._pairs(row.query, row.passages)

    def predict(self, record: Record, inputs: list[Example], outputs: list[dict[str, Any]]) -> dict[str, Any]:
        scores = [self.activation(output["logits"][0].float()).item() for output in outputs]
        row = self._row(record)
        is_one_text = row.passages == [record.values[str(row.second)]]
        return {"prediction": scores[0] if is_one_text else scores}

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        names = {"names": [each["names"] for each in examples]} if "names" in examples[0] else {}
        return super().collate(examples) | names

    def describe(self, example: Example) -> dict[str, Any]:
        shown = {key: value for key, value in super().describe(example).items() if key != "names"}
        return shown | {"label": f"{example['label'] * self.max_label:.4g}"}

    def input_and_answer(self, example: Example, record: Record) -> tuple[str, str] | None:
        row, grade = self._row(record), self.describe(example)["label"]
        passages = {_digest(text): text for text in row.passages + row.negatives(self.ignored)}
        if (passage := passages.get(example["names"][1])) is None:
            return None
        words = {"0": "not relevant", "1": "relevant"} if self.max_label == 1 else {}
        return f"Query: {row.query}\nPassage: {passage}", words.get(grade, grade)

    def _row(self, record: Record) -> SearchRow:
        if not ((row := SearchRow.of(record)).first and row.second):
            raise row.lacks(_NEEDS, "query", "positive")
        return row

    def _pairs(self, query: str, passages: list[str]) -> list[Example]:
        tokens = self.tokenize_row([self.text_settings.default_prompt + query] * len(passages), passages)
        types = tokens.get("token_type_ids") or [[] for _ in passages]
        pairs = zip(tokens.get("input_ids", []), types, strict=False)
        return [{"input_ids": ids, "token_type_ids": own} for ids, own in pairs]

    def _label(self, grade: float) -> float:
        if grade < 0:
            raise BadRow(f"its label is {grade:g}, but labels start at 0, for a passage that is of no use.")
        if grade > self.max_label:
            raise BadRow(
                f"its label is {grade:g}, but trainer.max_label is {self.max_label:g}. Set that to the best grade."
            )
        return grade / self.max_label


def _digest(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace"))


class RerankTrainer(ExampleTrainer):
    """Binary cross-entropy on each pair. The encoder has divided the labels by `max_label`."""

    starting_point = StartingPoint(rate=2.5e-5, epochs=3)

    def __init__(self, *, max_label: PositiveFloat = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._has_warned = False
        self._ranked: list[Tensor] = []

    def summed_loss(self, model: nn.Module, batch: MicroBatch) -> Tensor:
        inputs = dict(batch.inputs)
        labels, names = inputs.pop("labels"), inputs.pop("names")
        logits = model(**inputs)["logits"][:, 0].float()
        losses = functional.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none")[: batch.size]
        self.note_losses(batch.indices, losses)
        if batch.size and not model.training:
            self.outcomes += zip(zip(names, labels.tolist(), strict=True), logits.tolist(), strict=True)
        return losses.sum()

    def measures(self, labels: list[Any], guesses: list[float]) -> dict[str, float]:
        """A query's passages are those of all its rows. One that is there twice counts once, with its higher label."""
        queries: dict[int, dict[int, tuple[float, float]]] = defaultdict(dict)
        for ((query, passage), label), score in zip(labels, guesses, strict=True):
            queries[query][passage] = max(queries[query].get(passage, (label, score)), (label, score))
        tables = [torch.tensor(list(own.values())).T for _, own in sorted(queries.items()) if len(own) > 1]
        self._ranked = [table for table in tables if table[0].max() >= RELEVANT]
        each = [ranking_scores(scores[None], gains[None]) for gains, scores in self._ranked]
        if len(each) < len(queries) and not self._has_warned:
            self._has_warned = True
            log.warning(
                "%d of the %d held-out queries have one passage or no relevant one, so the rankings leave them out.",
                *(len(queries) - len(each), len(queries)),
            )
        return {name: fmean(float(own[name]) for own in each) for name in ("mrr", "ndcg_at_10")} if each else {}

    def headline(self, scores: dict[str, float], held_out: int) -> Headline | None:
        if not self._ranked:
            return super().headline(scores, held_out)
        ranks = [float(ranking_scores(own[None], gains[None])["mrr"]) for gains, own in self._ranked]
        by_chance = fmean(chance_mrr(len(gains), int((gains >= RELEVANT).sum())) for gains, _ in self._ranked)
        return Headline.of_mean("mrr", ranks, Baseline("a random order", by_chance))
