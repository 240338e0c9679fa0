"""Sequence classification of texts or text pairs, with any encoder or decoder."""

from collections import Counter
from collections.abc import Iterable, Sequence
from textwrap import shorten
from typing import Any

import pyarrow as pa
from torch import Tensor
from torch.nn import functional

from hftrain.batching.class_means import start_from_class_means
from hftrain.batching.per_example import ExampleTrainer
from hftrain.data.encoder import IDS, Encoder
from hftrain.errors import UserError, did_you_mean
from hftrain.headline import Headline, commonest
from hftrain.methods.classify.class_names import class_key, class_names, in_order, spelling_matters
from hftrain.models.head_labels import head_settings, labels_in, labels_of
from hftrain.records import BadRow, Example, Record
from hftrain.rows.hints import column_hint
from hftrain.rows.label_hints import label_columns_hint
from hftrain.traits import StartingPoint


class ClassifyEncoder(Encoder):
    """Tokenizes as `pipeline` does, so that the model is later given what it was trained on."""

    schema = pa.schema({"input_ids": IDS, "token_type_ids": IDS, "label": pa.int32()})
    prediction_columns = ("prediction", "score")

    _problem: str | None = None

    def fit(self, records: Iterable[Record]) -> None:
        found: Counter[str] = Counter()
        places: dict[str, str] = {}
        for record in records:
            if label := self.label_of(record):
                found[label] += 1
                places.setdefault(label, record.place)
        known = self.known_labels()
        exact = spelling_matters(self.config.data, known)
        names, key = (list(found), str) if exact else (class_names(found, places), class_key)
        if len(names) == 1:
            raise UserError(
                f"method={self.config.method.name} needs at least two labels, but every row has '{names[0]}'."
            )
        # A trained head keeps its classes and their order.
        self._use(known if set(map(key, names)) <= set(map(key, known)) else in_order(names), exact)

    def restore(self, model_config: dict[str, Any], records: Iterable[Record]) -> None:
        if self.config.model.target:
            return self.fit(records)
        if not (known := labels_in(model_config)):
            raise UserError(
                f"The model is no classifier: it has no labels. Train it first, with method={self.config.method.name}."
            )
        self._use(known, spelling_matters(self.config.data, known))
        self._problem = model_config.get("problem_type")

    def label_of(self, record: Record) -> str | None:
        return record.label

    def known_labels(self) -> list[str]:
        return labels_of(self.config.model)

    def id_of(self, label: str) -> int:
        if (key := self._key(label)) not in self._ids:
            hint = did_you_mean(key, self.labels) or f" The labels are: {shorten(', '.join(self.labels), 200)}."
            raise BadRow(f"no training row has the label '{label}'.{hint}")
        return self._ids[key]

    def _use(self, labels: list[str], exact: bool) -> None:
        self.labels, self._key = labels, str if exact else class_key
        self.label_ids = {label: index for index, label in enumerate(labels)}
        self._ids = {self._key(label): index for label, index in self.label_ids.items()}
        padding = getattr(self.tokenizer, "pad_token_id", None)
        self.model_settings = head_settings(labels, "single_label_classification", padding)

    def settings(self) -> Any:
        return self.labels

    def count_classes(self, examples: Any) -> dict[str, int]:
        counts = Counter(examples["label"][:])
        return {name: counts[index] for index, name in enumerate(self.labels)}

    def encode(self, record: Record) -> list[Example]:
        texts = _texts(record)
        if not self._key(record.label or "") or len(texts) not in (1, 2):
            if "label" in record.parts and len(texts) in (1, 2):
                raise BadRow(f"its label, '{record.parts['label']}', is empty.")
            hint = column_hint(record.columns, ("text", "label"), record.parts)
            hint += f" (and, for pairs, data.columns.text_pair=). {label_columns_hint(record.columns)}"
            raise BadRow(f"method=classify needs a text and a label. {hint.strip()}")
        label = self.id_of(record.label or "")
        record.leave_all_but_words()
        record.leave_parts("system")
        if "messages" in record.parts and any(turn["role"] == "system" for turn in record.messages or []):
            record.unused["the system message"] = [""]
        return [inputs | {"label": label} for inputs in self.inputs(record)]

    def inputs(self, record: Record) -> list[Example]:
        if len(texts := _texts(record)) not in (1, 2):
            raise BadRow(f"method=classify needs a text, or a pair. {column_hint(record.columns, ('text',))}")
        if not texts[0].strip():
            raise BadRow("the text is empty.")
        return self.tokenize_text(*texts)

    def predict(self, record: Record, inputs: list[Example], outputs: list[dict[str, Any]]) -> dict[str, Any]:
        """A model from elsewhere may have another kind of head. Its score is then what `pipeline` gives."""
        scores = outputs[0]["logits"].float()
        if self._problem != "regression":
            is_one_of_several = len(scores) > 1 and self._problem != "multi_label_classification"
            scores = scores.softmax(0) if is_one_of_several else scores.sigmoid()
        return {"prediction": self.labels[scores.argmax()], "score": scores.max().item()}

    def describe(self, example: Example) -> dict[str, Any]:
        no_tokens = self.sequences(example)[0][1]
        return super().describe(example) | {"labels": no_tokens, "label": self.labels[example["label"]]}


def _texts(record: Record) -> list[str]:
    if record.text is not None:
        return [record.text, *filter(None, [record.text_pair])]
    return [turn["content"] for turn in record.messages or [] if turn["role"] != "system"]


class ClassifyTrainer(ExampleTrainer):
    starting_point = StartingPoint(rate=2.5e-5, epochs=8, metric="accuracy", greater_is_better=True)

    def start_head(self) -> str | None:
        return start_from_class_means(self)

    def losses(self, outputs: Any, labels: Tensor) -> Tensor:
        smoothing = self.args.label_smoothing_factor if self.model.training else 0.0
        return functional.cross_entropy(outputs["logits"].float(), labels, reduction="none", label_smoothing=smoothing)

    def guesses(self, outputs: Any) -> Tensor:
        return outputs["logits"].argmax(-1)

    def measures(self, labels: list[int], guesses: list[int]) -> dict[str, float]:
        return classification_scores(list(zip(labels, guesses, strict=True)))

    def constant_guess(self, labels: list[int]) -> tuple[str, int]:
        return commonest(labels, "label")

    def headline(self, scores: dict[str, float], held_out: int) -> Headline | None:
        headline, names = super().headline(scores, held_out), getattr(self.task_encoder, "labels", None)
        if headline and headline.is_share and names:
            headline.classes = [(names[label], names[guess]) for label, guess in self.scored]
        return headline


def classification_scores(outcomes: Sequence[tuple[Any, Any]]) -> dict[str, float]:
    """From (true, predicted) pairs. Macro-F1 is the mean over the labels that occur on either side."""
    right = Counter(true for true, predicted in outcomes if true == predicted)
    mentions = Counter(label for outcome in outcomes for label in outcome)
    f1 = [2 * right[label] / count for label, count in mentions.items()]
    return {"accuracy": right.total() / len(outcomes), "macro_f1": sum(f1) / len(f1)}
