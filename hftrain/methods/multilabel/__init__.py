"""Any number of labels for a text or a pair, with any encoder or decoder."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from hftrain.batching.per_example import ExampleTrainer
from hftrain.config.schema import Config
from hftrain.console import log
from hftrain.data.encoder import IDS, Encoder
from hftrain.errors import UserError
from hftrain.methods.classify.class_names import spelling_matters
from hftrain.methods.multilabel.label_sets import LabelIds, Survey
from hftrain.models.head_labels import head_settings, labels_of, trained_labels
from hftrain.models.multilabel_classifier import DEFAULT_THRESHOLD, threshold_in
from hftrain.records import BadRow, Example, Record
from hftrain.rows.cells import is_empty
from hftrain.traits import StartingPoint

_PROBLEM = "multi_label_classification"

_BALANCE = 0.4  # With none, a rare label seldom passes the threshold.


class MultilabelEncoder(Encoder):
    """An example's `label` lists the outputs that are on."""

    schema = pa.schema({"input_ids": IDS, "token_type_ids": IDS, "label": IDS})
    prediction_columns = ("prediction", "score")

    def fit(self, records: Iterable[Record]) -> None:
        survey, known = Survey.of(records), labels_of(self.config.model)
        exact = spelling_matters(self.config.data, known)
        kept = LabelIds(known, exact)  # A trained head keeps its labels and their order.
        if width := survey.multi_hot_width():
            fits = len(known) == width and (width > 2 or "0" not in kept)
            self.ids = kept if fits else LabelIds([f"label_{index}" for index in range(width)], exact)
        else:
            names = survey.names(exact)
            self.ids = kept if all(name in kept for name in names) else LabelIds(names, exact)
        balance = self.config.trainer.options.get("balance")
        learnt = {"label_rates": self._rates(survey), "label_balance": _BALANCE if balance is None else balance}
        self._settle(learnt, DEFAULT_THRESHOLD)

    def _rates(self, survey: Survey) -> list[float]:
        """The share of rows with each label, kept off 0 and 1."""
        positives, sizes = np.zeros(len(self.ids.names)), set()
        for row, count in survey.rows.items():
            with suppress(BadRow):  # `encode` refuses it, with its place.
                positives[ids := self.ids.of(list(row))] += count
                sizes.add(len(ids))
        if not positives.any():
            raise UserError("No training row has a label. Name the labels' column with data.columns.label=.")
        if sizes == {1} and len(positives) > 1:
            log.warning("Every training row has exactly one label. If that always holds, method=classify suits better.")
        return ((positives + 0.5) / (survey.rows.total() + 1)).tolist()

    def restore(self, model_config: dict[str, Any], records: Iterable[Record]) -> None:
        if self.config.model.target:
            return self.fit(records)
        known = trained_labels(model_config, _PROBLEM)
        self.ids = LabelIds(known, spelling_matters(self.config.data, known))
        learnt = {name: value for name, value in model_config.items() if name in ("label_rates", "label_balance")}
        self._settle(learnt, threshold_in(model_config))

    def _settle(self, learnt: dict[str, Any], threshold: float) -> None:
        MultilabelTrainer.check_config(self.config)  # `predict` makes no Trainer.
        self.threshold = self.config.trainer.options.get("threshold") or threshold
        head = head_settings(self.ids.names, _PROBLEM, self.tokenizer.pad_token_id)
        self.model_settings = head | learnt | {"label_threshold": self.threshold}

    def settings(self) -> Any:
        return self.ids.names

    def encode(self, record: Record) -> list[Example]:
        ids = self.ids.of(labels := record.values["label"])
        if isinstance(labels, dict):
            record.notes.update(["empty_label_cell"] if any(map(is_empty, labels.values())) else [])
            record.notes.update(["labels_without_a_column"] if len(labels) < len(self.ids.names) else [])
        record.notes.update([] if ids else ["no_label"])
        return [inputs | {"label": ids} for inputs in self.inputs(record)]

    def inputs(self, record: Record) -> list[Example]:
        return self.tokenize_text(*filter(None, [record.values["text"], record.values["text_pair"]]))

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        batch = super().collate([{key: value for key, value in each.items() if key != "label"} for each in examples])
        if "label" in examples[0]:
            batch["labels"] = torch.zeros(len(examples), len(self.ids.names))
            for row, example in zip(batch["labels"], examples, strict=True):
                row[example["label"]] = 1
        return batch

    def predict(self, record: Record, inputs: list[Example], outputs: list[dict[str, Any]]) -> dict[str, Any]:
        """The likeliest label comes first."""
        scores, order = outputs[0]["logits"].float().sigmoid().sort(descending=True, stable=True)
        given = scores >= self.threshold
        return {"prediction": [self.ids.names[at] for at in order[given].tolist()], "score": scores[given].tolist()}

    def count_classes(self, examples: Any) -> dict[str, int]:
        counts = Counter(index for labels in examples["label"][:] for index in labels)
        return {name: counts[index] for index, name in enumerate(self.ids.names)}

    @property
    def least_suspect_loss(self) -> float:
        return 3 / len(self.ids.names)  # The loss is a mean over the labels.

    def claim(self, example: Example) -> tuple[Any, Any]:
        return example["input_ids"], sorted(example["label"])

    def describe(self, example: Example) -> dict[str, Any]:
        return super().describe(example) | {"label": [self.ids.names[index] for index in example["label"]]}


class MultilabelTrainer(ExampleTrainer):
    """The loss is the mean over the labels of their binary cross-entropy."""

    starting_point = StartingPoint(rate=5e-5, epochs=10, metric="macro_f1", greater_is_better=True)

    def __init__(self, threshold: float | None = None, balance: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        settings = vars(self.model.config) if hasattr(self.model, "config") else {}
        self.threshold = threshold or threshold_in(settings)
        self._has_other_threshold = self.threshold != settings.get("label_threshold", self.threshold)
        rates = torch.tensor(settings.get("label_rates", [0.5]), device=self.args.device)
        # A trained model is scored by the loss that it was trained with, also where its run is not at hand.
        self._positive_weights = ((1 - rates) / rates) ** settings.get("label_balance", balance or 0)

    @classmethod
    def check_config(cls, config: Config) -> None:
        threshold, balance = config.trainer.options.get("threshold"), config.trainer.options.get("balance")
        if threshold is not None and not (isinstance(threshold, float) and 0 < threshold < 1):
            raise UserError(f"trainer.threshold={threshold}: it should be a probability between 0 and 1, such as 0.3.")
        if balance is not None and not (isinstance(balance, int | float) and 0 <= balance <= 1):
            raise UserError(f"trainer.balance={balance}: it should be from 0 to 1, such as 0.5.")
        if balance and (config.model.target or config.dataset):
            raise UserError("trainer.balance needs model.name and data.train, which give it the labels' rates.")
        if config.args.get("label_smoothing_factor"):
            raise UserError("args.label_smoothing_factor does not apply to method=multilabel. Remove it.")

    def losses(self, outputs: Any, labels: Tensor) -> Tensor:
        logits, weights = outputs["logits"].float(), self._positive_weights
        losses = functional.binary_cross_entropy_with_logits(
            logits, labels.float(), pos_weight=weights, reduction="none"
        )
        return losses.mean(-1)

    def guesses(self, outputs: Any) -> Tensor:
        return outputs["logits"].float().sigmoid() >= self.threshold

    def measures(self, labels: list[list[float]], guesses: list[list[bool]]) -> dict[str, float]:
        scores = f1_scores(np.array(labels, bool), np.array(guesses, bool))
        # The report and the card show the last evaluation, and must not pass it off as the saved threshold's.
        return scores | ({"threshold": self.threshold} if self._has_other_threshold else {})

    def constant_guess(self, labels: list[list[float]]) -> tuple[str, list[bool]]:
        return "always giving every label", [True] * len(labels[0])


def f1_scores(true: np.ndarray, guessed: np.ndarray) -> dict[str, float]:
    """From a row for each example. As in scikit-learn, a label that occurs on neither side has an F1 of 0."""
    right, mentions = (true & guessed).sum(0), true.sum(0) + guessed.sum(0)
    return {
        "micro_f1": float(2 * right.sum() / max(mentions.sum(), 1)),
        "macro_f1": float(np.mean(2 * right / np.maximum(mentions, 1))),
    }
