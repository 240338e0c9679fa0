"""Rows for `embed`: a query with its passages, a scored pair, or a text with a label."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import torch

from hftrain.chat.tokens import Tokens
from hftrain.console import log
from hftrain.data.encoder import IDS
from hftrain.data.padding import pad_inputs
from hftrain.errors import UserError
from hftrain.methods.classify.class_names import class_key
from hftrain.methods.search.passages import SearchRow
from hftrain.methods.search.search_encoder import SearchEncoder
from hftrain.models.load import load_model_config
from hftrain.models.sentence_modules import SentenceModules
from hftrain.models.source import adapter_config, model_json, resolve_model
from hftrain.models.text_settings import MODEL_FILE, TextSettings
from hftrain.records import IGNORE, BadRow, Example, Record
from hftrain.rows.cells import as_text, is_empty

_NEEDS = "method=embed needs a query and a positive, a pair with a score, or a text and a label."
_NEEDS_TO_PREDICT = (
    "method=embed needs a text, a query (data.columns.query) or a passage (data.columns.positive), each of which has "
    "its own prompt."
)


class EmbedEncoder(SearchEncoder):
    """An example's `texts` are its query, then so many `positives`, then its negatives. Others have a `score` or a
    `label` instead.
    """

    schema = pa.schema(
        {
            "texts": pa.list_(IDS),
            "prompt_lengths": IDS,
            "positives": pa.int32(),
            "score": pa.float64(),
            "label": pa.string(),
        }
    )

    def fit(self, records: Iterable[Record]) -> None:
        model = self.config.model
        if not model.name:
            raise UserError("method=embed needs model.name, since it saves the model for sentence-transformers.")
        name = resolve_model(model.name)
        if (task := adapter_config(name, model.revision).get("task_type")) not in (None, "FEATURE_EXTRACTION"):
            raise UserError(f"{name} is an adapter for {task}. Merge it with 'hftrain export', and name the result.")
        modules = SentenceModules.of(name, model.revision, load_model_config(model))
        if (widest := max(self.config.trainer.options.get("matryoshka_dims") or [0])) > modules.width:
            raise UserError(f"trainer.matryoshka_dims has {widest}, but the vectors have {modules.width} dimensions.")
        super().fit(records)
        parts = [f"{' and '.join(modules.pooling)} pooling", *["a dense layer"] * len(modules.dense)]
        parts += ["normalised"] * modules.normalize + [f"{modules.width} dimensions"]
        prompts = [f"{role} prompt {prompt!r}" for role, prompt in self.prompts.items() if prompt]
        log.info("Vectors    %s", ", ".join([*parts, f"from {self.max_length} tokens at most", *prompts]))
        if (own := model_json(name, MODEL_FILE, model.revision).get("similarity_fn_name")) not in (None, "cosine"):
            log.warning("%s compares vectors by %s. The new model is trained and saved for cosines.", name, own)

    def adapt(self, settings: TextSettings) -> TextSettings:
        given = {key: value for key, value in self.config.trainer.options.items() if value is not None}
        if "text_prompt" in given:
            prompts = settings.prompts | {"text": given["text_prompt"]}
            settings = replace(settings, prompts=prompts, default_prompt_name="text")
        own, default = settings.prompts, settings.default_prompt
        passage = [own[name] for name in ("document", "passage", "corpus") if name in own] or [default]
        query: str = given.get("query_prompt", own.get("query", default))
        document: str = given.get("passage_prompt", next(filter(None, passage), ""))
        changes = {"query": query, "document": document} | ({"passage": document} if "passage" in own else {})
        settings = replace(settings, prompts=own | changes)
        self.prompts = {"query": query, "passage": document, "text": settings.default_prompt}
        self._prompt_lengths: dict[str, int] = {}
        return settings

    def encode(self, record: Record) -> list[Example]:
        row = SearchRow.of(record)
        passages, negatives = row.passages, row.negatives(self.ignored)
        example: Example = {"positives": 0, "score": None, "label": None}
        if not row.first or not (passages or (self._is_labelled(row) and not negatives)):
            raise row.lacks(_NEEDS, *(("text", "label") if row.first == "text" else ("query", "positive")))
        if not passages:
            record.leave_parts("score")
            example["label"] = self._label(record)
        elif not negatives and (scores := row.grades("score", "label")):
            return self._scored_pairs(row, scores, example)
        else:
            record.leave_parts("score", "label")
            example["positives"] = len(passages)
        return [example | texts for texts in self._texts(row, passages + negatives)]

    def inputs(self, record: Record) -> list[Example]:
        row = SearchRow.of(record)
        if row.first and row.second:
            self.counts[f"with several texts, of which only the {row.first} is embedded"] += 1
        if row.first:
            texts, prompt = [row.query], self.prompts[row.first]
        elif row.second:
            texts, prompt = row.passages, self._second_prompt(row)
        else:
            raise row.lacks(_NEEDS_TO_PREDICT, "text")
        tokens = self.tokenize_row([prompt + text for text in texts])
        return [{"input_ids": ids, "prompt_length": self._length(prompt)} for ids in tokens.get("input_ids", [])]

    def predict(self, record: Record, inputs: list[Example], outputs: list[dict[str, Any]]) -> dict[str, Any]:
        vectors = [output["vectors"].tolist() for output in outputs]
        row = SearchRow.of(record)
        is_one_text = row.first or row.passages == [record.values[str(row.second)]]
        return {"prediction": vectors[0] if is_one_text else vectors}

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        """Of single texts, such as `inputs` makes."""
        lengths = torch.tensor([text["prompt_length"] for text in examples])
        padded = pad_inputs([text["input_ids"] for text in examples], self.tokenizer.pad_token_id)
        return padded | {"prompt_lengths": lengths}

    def sequences(self, example: Example) -> list[Tokens]:
        return [(ids, [IGNORE] * len(ids)) for ids in example.get("texts") or [example["input_ids"]]]

    def claim(self, example: Example) -> tuple[Any, Any] | None:
        """A query may have other positives in another row."""
        return None if example["positives"] else (example["texts"], [example["label"], example["score"]])

    def answer_sequences(self, example: Example) -> range:
        return range(1, 1 + example["positives"])

    def describe(self, example: Example) -> dict[str, Any]:
        positives, label = example["positives"], example["label"]
        if positives:
            label = f"the query, then {positives} positive and {len(example['texts']) - 1 - positives} negative"
        elif label is None:
            label = f"a score of {example['score']:g}"
        shown = super().describe(example)
        return {key: shown[key] for key in ("texts", "text", "trained")} | {"label": label}

    def _scored_pairs(self, row: SearchRow, scores: list[float], example: Example) -> list[Example]:
        return [
            example | {"score": score} | {key: [values[0], values[at]] for key, values in texts.items()}
            for texts in self._texts(row, row.passages)
            for at, score in enumerate(scores, 1)
        ]

    def _texts(self, row: SearchRow, passages: list[str]) -> list[Example]:
        """One dict for the row, or none if it is dropped."""
        prompts = [self.prompts[str(row.first)], *[self._second_prompt(row)] * len(passages)]
        tokens = self.tokenize_row(
            [prompt + text for prompt, text in zip(prompts, [row.query, *passages], strict=True)]
        )
        return [{"texts": tokens["input_ids"], "prompt_lengths": list(map(self._length, prompts))}] if tokens else []

    def _second_prompt(self, row: SearchRow) -> str:
        return self.prompts["text" if row.second == "text_pair" and row.first != "query" else "passage"]

    def _length(self, prompt: str) -> int:
        """The tokens at a text's start that some models leave out of their pooling."""
        if prompt and prompt not in self._prompt_lengths:
            ids = self.tokenize_texts([prompt])["input_ids"][0]
            self._prompt_lengths[prompt] = len(ids) - bool(ids and ids[-1] in self.tokenizer.all_special_ids)
        return self._prompt_lengths.get(prompt, 0)

    def _is_labelled(self, row: SearchRow) -> bool:
        """A pair whose second text is empty is no labelled text."""
        is_pair = row.record.parts.keys() & {"positive", "text_pair"}
        return not is_empty(row.record.values["label"]) and not is_pair

    def _label(self, record: Record) -> str:
        if isinstance(label := record.values["label"], dict | list):
            raise BadRow(f"'{record.parts['label']}' must be one label, but it is {label!r:.60}.")
        text = as_text(label) or ""
        return text if self.config.data.classes == "as_written" else class_key(text)
