"""One or several scores for a text or a pair, with any encoder or decoder."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from hftrain.batching.per_example import ExampleTrainer
from hftrain.config.column_lists import list_of
from hftrain.console import log
from hftrain.data.encoder import IDS, Encoder
from hftrain.errors import UserError
from hftrain.methods.regress.measures import regression_scores
from hftrain.models.head_labels import head_settings, trained_labels
from hftrain.models.kinds import kind_of
from hftrain.models.last_layer import last_layer, planned_last_layer
from hftrain.models.regressor import LabelScale
from hftrain.records import BadRow, Example, Record
from hftrain.rows.cells import plain_name
from hftrain.rows.hints import override
from hftrain.traits import StartingPoint

_ROWS_OF_A_STREAM = 100_000  # The scale need not be exact, and a stream may be too long to read twice.
_ROWS_TO_TELL_AN_OUTLIER = 10


class RegressEncoder(Encoder):
    """An example keeps its scores in their own units."""

    schema = pa.schema({"input_ids": IDS, "token_type_ids": IDS, "label": pa.list_(pa.float64())})

    def fit(self, records: Iterable[Record]) -> None:
        self.names: list[str] = []
        rows, places = [], []
        for record in islice(records, _ROWS_OF_A_STREAM if self.config.data.streaming else None):
            self.names = self.names or list(_scores_of(record))
            if (scores := self._in_order(record)) is not None:  # `encode` refuses the others, with their place.
                rows.append(scores)
                places.append(record.place)
        if not rows:
            raise UserError("method=regress found no training row with a score. Check data.train.")
        _warn_of_odd_columns(self.names, table := np.array(rows), places)
        self.scale = self._scale_for(table)
        self._settle()

    def _scale_for(self, table: np.ndarray) -> LabelScale:
        if self.config.model.target:  # Its head is unknown, so no scale could be folded into it.
            return LabelScale.of({})
        name, layer = planned_last_layer(kind_of(self.config.method.model), self.config.model, len(self.names))
        # Most decoders' heads have no bias, which an offset would be folded into.
        offsets = table.mean(0) if layer.bias is not None else np.zeros(len(self.names))
        factors = np.sqrt(((table - offsets) ** 2).mean(0))
        is_constant = factors <= 1e-9 * np.abs(offsets)
        return LabelScale(offsets.tolist(), np.where(is_constant, 1.0, factors).tolist(), name, folded=False)

    def restore(self, model_config: dict[str, Any], records: Iterable[Record]) -> None:
        if self.config.model.target:
            return self.fit(records)
        self.names, self.scale = trained_labels(model_config, "regression"), LabelScale.of(model_config)
        self._settle()

    def _settle(self) -> None:
        self.model_settings = head_settings(self.names, "regression", self.tokenizer.pad_token_id)
        if self.scale.layer:
            self.model_settings["label_scale"] = asdict(replace(self.scale, folded=False))

    def settings(self) -> Any:
        return self.names

    def encode(self, record: Record) -> list[Example]:
        if (scores := self._in_order(record)) is None:
            columns = list_of(self.names) if len(self.names) > 1 else self.names[0]
            raise BadRow(
                f"its scores are {', '.join(_scores_of(record))}, but the model's are {', '.join(self.names)}. Name "
                f"a column for each, in that order, as in {override('label', columns)}"
            )
        return [inputs | {"label": scores} for inputs in self.inputs(record)]

    def _in_order(self, record: Record) -> list[float] | None:
        """Columns are matched with the model's outputs by name. Under wholly other names, they go by their order."""
        scores, known = _scores_of(record), list(map(plain_name, self.names))
        by_name = {plain_name(name): score for name, score in scores.items()}
        if by_name.keys() == set(known) and len(by_name) == len(scores):
            return [by_name[name] for name in known]
        is_in_place = all(own == name or own not in known for own, name in zip(by_name, known, strict=False))
        return list(scores.values()) if len(scores) == len(known) and is_in_place else None

    def inputs(self, record: Record) -> list[Example]:
        return self.tokenize_text(*filter(None, [record.values["text"], record.values["text_pair"]]))

    def predict(self, record: Record, inputs: list[Example], outputs: list[dict[str, Any]]) -> dict[str, Any]:
        scores = self.scale.scores(outputs[0]["logits"]).tolist()
        return {"prediction": scores if len(scores) > 1 else scores[0]}

    def claim(self, example: Example) -> tuple[Any, Any] | None:
        """Ratings always differ a little, so a row says only that its first score is clearly high, or clearly low."""
        if not self.scale.layer:
            return None
        lead = (example["label"][0] - self.scale.offsets[0]) / self.scale.factors[0]
        return (example["input_ids"], lead > 0) if abs(lead) > 0.5 else None

    @property
    def least_suspect_loss(self) -> float:
        return 4.0  # The model is two standard deviations off.

    def describe(self, example: Example) -> dict[str, Any]:
        scores = example["label"]
        label = dict(zip(self.names, scores, strict=True)) if len(scores) > 1 else scores[0]
        return super().describe(example) | {"label": label}


def _scores_of(record: Record) -> dict[str, float]:
    label = record.values["label"]
    return label if isinstance(label, dict) else {record.parts["label"]: label}


def _warn_of_odd_columns(names: list[str], table: np.ndarray, places: list[str]) -> None:
    for name, column in zip(names, table.T, strict=True):
        if np.ptp(column) == 0:
            log.warning("'%s' is %g in every training row, so the model can learn nothing else.", name, column[0])
        squares = (column - column.mean()) ** 2
        if len(column) >= _ROWS_TO_TELL_AN_OUTLIER and squares[at := squares.argmax()] > 0.8 * squares.sum() > 0:
            log.warning(
                "%s: '%s' is %g, so far from the other rows that it makes most of the loss. If it is a total or a "
                "slip, remove the row.",
                *(places[at], name, column[at]),
            )
    if np.ptp(table) and np.isin(table, (0, 1)).all():
        method = "multilabel" if len(names) > 1 else "classify"
        log.warning("Every score is 0 or 1. If they mean no and yes, method=%s suits them better.", method)


class RegressTrainer(ExampleTrainer):
    """The loss is the mean squared error of the standardised scores, so that each column counts alike."""

    starting_point = StartingPoint(rate=2.5e-5, epochs=5, metric="rmse")

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        model_config = getattr(self.model, "config", None)
        self.scale = LabelScale.of(vars(model_config) if model_config else {})
        self.names = list(getattr(model_config, "id2label", {}).values())
        self._offsets, self._factors = torch.tensor([self.scale.offsets, self.scale.factors], device=self.args.device)
        if self.scale.folded and self.scale.layer:
            last_layer(self.model)[1].register_forward_hook(_in_float32)

    def losses(self, outputs: Any, labels: Tensor) -> Tensor:
        logits = outputs["logits"].float()
        standardised = (logits - self._offsets) / self._factors if self.scale.folded else logits
        return (standardised - (labels.view_as(logits) - self._offsets) / self._factors).square().mean(-1)

    def guesses(self, outputs: Any) -> Tensor:
        return self.scale.scores(outputs["logits"])

    def measures(self, labels: list[Any], guesses: list[list[float]]) -> dict[str, float]:
        guessed = np.array(guesses)
        names = self.names if len(self.names) == guessed.shape[1] else []
        return regression_scores(np.reshape(labels, guessed.shape), guessed, names)

    def constant_guess(self, labels: list[Any]) -> tuple[str, list[float]]:
        return "always giving the mean", np.reshape(labels, (len(labels), -1)).mean(0).tolist()


def _in_float32(layer: nn.Linear, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """Under mixed precision, an export's scores around 2,000 would come in steps of 8."""
    with torch.autocast(output.device.type, enabled=False):
        return nn.functional.linear(inputs[0].float(), *(weight.float() for weight in layer.parameters()))
