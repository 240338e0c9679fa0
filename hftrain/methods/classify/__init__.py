"""Sequence classification of texts or text pairs, with any encoder or decoder."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.nn import functional

from hftrain.batching.trainer import MicroBatch, StepTrainer
from hftrain.data.encoder import IDS, Encoder
from hftrain.data.padding import pad, pad_inputs
from hftrain.errors import UserError, did_you_mean
from hftrain.methods.classify.class_names import class_key, class_names, in_order
from hftrain.models.source import model_json, resolve_model
from hftrain.records import BadRow, Example, Record
from hftrain.rows.hints import column_hint


class ClassifyEncoder(Encoder):
    """Tokenizes as `pipeline` does, so that the model is later given what it was trained on."""

    schema = pa.schema({"input_ids": IDS, "token_type_ids": IDS, "label": pa.int32()})

    def fit(self, records: Iterable[Record]) -> None:
        found: Counter[str] = Counter()
        places: dict[str, str] = {}
        for record in records:
            if record.label:
                found[record.label] += 1
                places.setdefault(record.label, record.place)
        known = self._labels_of_model()
        # A trained head keeps its classes and their order, even those that differ only in their spelling.
        exact = self.config.data.classes == "as_written" or len(set(map(class_key, known))) < len(known)
        self._key = str if exact else class_key
        names = list(found) if exact else class_names(found, places)
        if len(names) == 1:
            raise UserError(f"method=classify needs at least two labels, but every row has '{names[0]}'.")
        self.labels = known if set(map(self._key, names)) <= set(map(self._key, known)) else in_order(names)
        self.label_ids = {label: index for index, label in enumerate(self.labels)}
        self._ids = {self._key(label): index for label, index in self.label_ids.items()}
        self.model_settings = {
            "id2label": dict(enumerate(self.labels)),
            "label2id": self.label_ids,
            "pad_token_id": self.tokenizer.pad_token_id,
            "problem_type": "single_label_classification",
        }

    def _labels_of_model(self) -> list[str]:
        if self.config.model.target:
            return []
        folder = resolve_model(str(self.config.model.name))
        # Beside an adapter, config.json holds the adapter's labels.
        names = model_json(folder, "config.json", self.config.model.revision).get("id2label") or {}
        return [names[index] for index in sorted(names, key=int)]

    def settings(self) -> Any:
        return self.labels

    def encode(self, record: Record) -> list[Example]:
        turns = [turn["content"] for turn in record.messages or [] if turn["role"] != "system"]
        texts = turns if record.text is None else [record.text, *filter(None, [record.text_pair])]
        if not (label := self._key(record.label or "")) or len(texts) not in (1, 2):
            if "label" in record.parts and len(texts) in (1, 2):
                raise BadRow(f"its label, '{record.parts['label']}', is empty.")
            hint = column_hint(record.columns, ("text", "label"), record.parts)
            raise BadRow(f"method=classify needs a text and a label. {hint} (and, for pairs, data.columns.text_pair=).")
        if label not in self._ids:
            raise BadRow(f"no training row has the label '{record.label}'.{did_you_mean(label, self.labels)}")
        record.leave_all_but_words()
        record.leave_parts("system")
        if len(turns) < len(record.messages or []) and "messages" in record.parts:
            record.unused["the system message"] = [""]
        if not texts[0].strip():
            raise BadRow("the text is empty.")
        options = {"split_special_tokens": self.config.data.special_tokens == "text", "verbose": False}
        tokens = self.tokenizer(*texts, **options)
        if len(tokens["input_ids"]) > self.max_length:
            if not self.keeps_long_row(len(tokens["input_ids"])):
                return []
            self.counts["truncated"] += 1
            tokens = self.tokenizer(*texts, truncation=True, max_length=self.max_length, **options)
        segments = tokens.get("token_type_ids", [])
        return [{"input_ids": tokens["input_ids"], "token_type_ids": segments, "label": self._ids[label]}]

    def describe(self, example: Example) -> dict[str, Any]:
        no_tokens = self.sequences(example)[0][1]
        return super().describe(example) | {"labels": no_tokens, "label": self.labels[example["label"]]}


class ClassifyTrainer(StepTrainer):
    evaluation_repeats = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(data_collator=self.pad_examples, **kwargs)
        self.outcomes: list[tuple[int, int]] = []

    def pad_examples(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        inputs = pad_inputs([example["input_ids"] for example in examples], self.processing_class.pad_token_id)
        if examples[0].get("token_type_ids"):
            inputs["token_type_ids"] = pad([example["token_type_ids"] for example in examples])
        return inputs | {"labels": pad([[example["label"]] for example in examples])[:, 0]}

    def summed_loss(self, model: nn.Module, batch: MicroBatch) -> Tensor:
        inputs = dict(batch.inputs)
        labels = inputs.pop("labels")[: batch.size]
        logits = model(**inputs)["logits"][: batch.size].float()
        if not model.training:
            self.outcomes += zip(labels.tolist(), logits.argmax(-1).tolist(), strict=True)
        smoothing = self.args.label_smoothing_factor if model.training else 0.0
        return functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)

    def example_losses(self, dataset: Any) -> list[tuple[float, int]]:
        """Each example's loss, with a count of 1, for the report's worst examples."""
        losses: dict[int, float] = {}
        done = 0
        for examples in self.eval_chunks(dataset):
            for part in self.split(examples)[self.args.process_index]:
                inputs = self.collate(examples, part).inputs
                labels = inputs.pop("labels")
                each = functional.cross_entropy(self.model(**inputs)["logits"].float(), labels, reduction="none")
                losses |= {done + index: loss for index, loss in zip(part, each.tolist(), strict=True)}
            done += len(examples)
        return [(loss, 1) for _, loss in sorted(gather_object(list(losses.items())))]

    def eval_scores(self) -> dict[str, float]:
        outcomes, self.outcomes = gather_object(self.outcomes), []
        return classification_scores(outcomes)


def classification_scores(outcomes: Sequence[tuple[int, int]]) -> dict[str, float]:
    """From (true, predicted) pairs. Macro-F1 is the mean over the labels that occur on either side."""
    right = Counter(true for true, predicted in outcomes if true == predicted)
    mentions = Counter(label for outcome in outcomes for label in outcome)
    f1 = [2 * right[label] / count for label, count in mentions.items()]
    return {"accuracy": right.total() / len(outcomes), "macro_f1": sum(f1) / len(f1)}
