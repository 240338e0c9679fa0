"""A tagged text as examples, one for each window; and a model's tags as spans of the user's text."""

import re
from collections import Counter
from collections.abc import Iterable
from textwrap import shorten
from typing import Any

import pyarrow as pa
import xxhash

from hftrain.chat.tokens import Tokens
from hftrain.config.schema import Config
from hftrain.console import log
from hftrain.data.encoder import IDS, Encoder
from hftrain.errors import UserError, did_you_mean
from hftrain.methods.classify.class_names import class_key
from hftrain.methods.tag.schemes import Entity, TagSet, entities_in
from hftrain.methods.tag.tagged_rows import answer_of, text_of
from hftrain.methods.tag.words import find_words, marks_word_pieces, windows
from hftrain.models.source import ADAPTER_CONFIG, model_json, resolve_model
from hftrain.models.token_classifier import AGGREGATION
from hftrain.records import IGNORE, BadRow, Example, Record, RowError

_UNSPACED = re.compile(r"\w[.,;:!?)](?!\S)|\S[\n\t]+\S")


class TagEncoder(Encoder):
    """Tokenizes a whole text as `pipeline` does. So a list of tokens is first joined with spaces."""

    schema = pa.schema(
        {
            "input_ids": IDS,
            "token_type_ids": IDS,
            "label": IDS,  # For each token. Only a word's first has one.
            "firsts": IDS,  # For each word that this window tags: its first token,
            "starts": IDS,  # and its characters in the whole text.
            "ends": IDS,
            "text": pa.string(),  # Of those words.
            "document": pa.uint64(),  # With `window`, it lets evaluation put a text together again.
            "window": pa.int32(),
            # The whole text's, as the user gave them. They are in its first window.
            "entities": pa.list_(pa.struct({"start": pa.int32(), "end": pa.int32(), "label": pa.string()})),
        }
    )

    def __init__(self, config: Config, tokenizer: Any, max_length: int) -> None:
        super().__init__(config, tokenizer, max_length)
        self.aggregation = config.trainer.options.get("aggregation", "auto")
        if self.aggregation not in ("auto", "first", "simple"):
            raise UserError(f"trainer.aggregation={self.aggregation}: give auto, first or simple.")
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UserError(
                f"method=tag needs each token's place in the text, which {type(tokenizer).__name__} does not give. "
                "Choose a model that has a tokenizer.json."
            )
        if config.data.overflow == "truncate":
            raise UserError("method=tag never cuts a text: it reads a long one in windows. Remove data.overflow.")
        if max_length <= tokenizer.num_special_tokens_to_add():
            raise UserError(f"data.max_length={max_length} leaves no room beside the special tokens. Raise it.")

    def fit(self, records: Iterable[Record]) -> None:
        labels: set[str] = set()
        are_spaced, are_plain, first_error = True, True, None
        rows = lone_words = 0
        for record in records:
            try:
                answer = answer_of(record, tagged := text_of(record))
            except BadRow as cause:  # `encode` meets it again, and then it is refused or skipped.
                first_error = first_error or RowError(record.place, cause)
                continue
            if answer:
                labels.update(entity.label for entity in answer.entities)
                are_spaced &= answer.is_tags and (tagged.is_joined or not tagged.words)
                are_plain &= answer.has_only_plain_tags
                rows += 1
                lone_words += answer.is_tags and len(tagged.words or tagged.text.split()) == 1
        if rows > 1 and lone_words == rows:
            raise UserError(
                "Every training row is one word, so the model would never see a sentence. Give each sentence a row. "
                "Or keep a word on each line, put a blank line after each sentence, and set data.format=conll, with "
                "data.delimiter if the columns have commas between them."
            )
        if not labels:
            raise first_error or UserError("method=tag has nothing to learn: no training row has an entity.")
        _warn_of_spellings(labels)
        known = TagSet(self._tags_of_model())  # A trained head keeps its tags and their order.
        fits = labels <= known.labels and (known.outside is None) == are_plain
        # In running text, a word that ends only at a space would take the comma after it into its entity.
        aggregation = "first" if are_spaced or marks_word_pieces(self.tokenizer) else "simple"
        self._use(known if fits else TagSet.of(labels, are_plain), aggregation)

    def restore(self, model_config: dict[str, Any], records: Iterable[Record]) -> None:
        if self.config.model.target:
            return self.fit(records)
        is_other = not all("ForTokenClassification" in name for name in model_config.get("architectures") or [])
        if not model_config.get("id2label") or (is_other and AGGREGATION not in model_config):
            raise UserError("The model has no tags. Train it first, with method=tag.")
        self._use(TagSet(_tags_in(model_config)), model_config.get(AGGREGATION, "first"))

    def _use(self, tags: TagSet, aggregation: str) -> None:
        self.tags, self.aggregation = tags, aggregation if self.aggregation == "auto" else self.aggregation
        self.model_settings = {
            "id2label": dict(enumerate(tags.names)),
            "label2id": {name: index for index, name in enumerate(tags.names)},
            "pad_token_id": self.tokenizer.pad_token_id,
            AGGREGATION: self.aggregation,
        }

    def _tags_of_model(self) -> list[str]:
        if (model := self.config.model).target:
            return []
        name = resolve_model(str(model.name))
        saved, adapter = (model_json(name, file, model.revision) for file in ("config.json", ADAPTER_CONFIG))
        is_tagger = "ForTokenClassification" in str(saved.get("architectures"))
        return _tags_in(saved) if is_tagger or adapter.get("task_type") == "TOKEN_CLS" else []

    def settings(self) -> Any:
        return [self.tags.names, self.aggregation]

    def encode(self, record: Record) -> list[Example]:
        text = (tagged := text_of(record)).text
        if not (answer := answer_of(record, tagged, self.tags.tags_every_word)):
            self.counts["dropped as skipped, rejected or not yet annotated"] += 1
            return []
        if unknown := sorted({entity.label for entity in answer.entities} - self.tags.labels):
            known = sorted(self.tags.labels)
            hint = did_you_mean(unknown[0], known) or f" The labels are: {shorten(', '.join(known), 200)}."
            raise BadRow(f"no training row has the label '{unknown[0]}'.{hint}")
        examples = self._windows(text)
        starts, ends = ([at for example in examples for at in example[key]] for key in ("starts", "ends"))
        tags = iter(self._tags_of_words(answer.entities, starts, ends, record.notes) if examples else [])
        if any(text[end:start].strip() for end, start in zip([0, *ends], [*starts, len(text)], strict=True)):
            record.notes.update(["with characters that get no token"] if examples else [])
        document = xxhash.xxh3_64_intdigest(repr([text, answer.entities]).encode())
        for number, example in enumerate(examples):
            example["label"] = [IGNORE] * len(example["input_ids"])
            for first in example["firsts"]:
                example["label"][first] = next(tags)
            entities = [] if number else [entity._asdict() for entity in answer.entities]
            shown = text[example["starts"][0] : example["ends"][-1]]
            example |= {"text": shown, "document": document, "window": number, "entities": entities}
        return examples

    def _tags_of_words(self, entities: list[Entity], starts: list[int], ends: list[int], notes: set[str]) -> list[int]:
        tags, at = [IGNORE if self.tags.outside is None else self.tags.outside] * len(starts), 0
        for start, end, label in entities:
            while at < len(tags) and ends[at] <= start:
                at += 1
            first = at
            while at < len(tags) and starts[at] < end:
                at += 1
            if first == at:
                notes.add("with an entity that has no word of its own, so is not trained and counts as missed")
                continue
            tags[first:at] = self.tags.ids_for(label, at - first)
            if (starts[first], ends[at - 1]) != (start, end):
                notes.add("with an entity whose edge is no word's, so is trained on whole words and counts as missed")
        return tags

    def inputs(self, record: Record) -> list[Example]:
        tagged = text_of(record)
        ends_at_spaces = self.aggregation == "first" and not marks_word_pieces(self.tokenizer)
        if ends_at_spaces and not tagged.is_joined and _UNSPACED.search(tagged.text):
            self.counts[
                "where punctuation touches a word. This model's words end only at spaces, so an entity may include "
                "it. Put spaces around it, or give tokens"
            ] += 1
        return self._windows(tagged.text)

    def _windows(self, text: str) -> list[Example]:
        options = {"split_special_tokens": self.escaping.enabled, "verbose": False}
        tokens = self.tokenizer(text, return_offsets_mapping=True, return_special_tokens_mask=True, **options)
        ids, added = tokens["input_ids"], tokens["special_tokens_mask"]
        if 0 not in added:
            self.counts["dropped_nothing_to_learn"] += 1
            return []
        if self.apply_overflow(len(ids), may_split=True) == "drop":
            return []
        begin, end = added.index(0), len(ids) - added[::-1].index(0)
        columns = {name: tokens.get(name, []) for name in ("input_ids", "token_type_ids")}
        inner = {name: values[begin:end] for name, values in columns.items()}
        offsets = tokens["offset_mapping"][begin:end]
        words = find_words(text, inner["input_ids"], offsets, self.tokenizer, self.aggregation)
        return [
            {name: values[:begin] + inner[name][span] + values[end:] for name, values in columns.items()}
            | {"firsts": [begin + first - span.start for first in words.firsts[own]]}
            | {"starts": words.starts[own], "ends": words.ends[own]}
            for span, own in windows(end - begin, words.firsts, self.max_length - sum(added))
        ]

    def entities(self, examples: Iterable[Example], tags: Iterable[list[int]]) -> list[Entity]:
        """Those of one text, from its windows in order and a tag for each of their tokens."""
        words = [
            (self.tags.names[ids[first]] if ids[first] != IGNORE else "O", start, end)
            for example, ids in zip(examples, tags, strict=True)
            for first, start, end in zip(example["firsts"], example["starts"], example["ends"], strict=True)
        ]
        return entities_in(*zip(*words, strict=True))

    def predict(self, record: Record, inputs: list[Example], outputs: list[dict[str, Any]]) -> dict[str, Any]:
        text = text_of(record).text
        entities = self.entities(inputs, (output["logits"].argmax(-1).tolist() for output in outputs))
        return {"prediction": [entity._asdict() | {"text": text[entity.start : entity.end]} for entity in entities]}

    def sequences(self, example: Example) -> list[Tokens]:
        ids = example["input_ids"]
        tags = example.get("label") or [IGNORE] * len(ids)
        return [(ids, [IGNORE if tag == IGNORE else token for token, tag in zip(ids, tags, strict=True)])]

    def count_classes(self, examples: Any) -> dict[str, int]:
        return dict(Counter(entity["label"] for entities in examples["entities"][:] for entity in entities or ()))

    def describe(self, example: Example) -> dict[str, Any]:
        """Its entities are what its tags say, which is what the model learns."""
        text, offset = example["text"], example["starts"][0]
        entities = [
            {"start": start - offset, "end": end - offset, "label": label, "text": text[start - offset : end - offset]}
            for start, end, label in self.entities([example], [example["label"]])
        ]
        return {
            "input_ids": example["input_ids"],
            "labels": example["label"],
            "tags": [None if tag == IGNORE else self.tags.names[tag] for tag in example["label"]],
            "text": text,
            "trained": super().describe(example)["trained"],
            "entities": entities,
            "label": "\n".join(f"{each['label']}: {each['text']}" for each in entities) or "no entities",
        } | ({"window": example["window"] + 1} if example["window"] else {})


def _warn_of_spellings(labels: set[str]) -> None:
    first: dict[str, str] = {}
    for label in sorted(labels):
        if (other := first.setdefault(class_key(label).rstrip(".") or label, label)) != label:
            log.warning("%r and %r are learnt as two labels. If they are one, spell them alike.", other, label)


def _tags_in(model_config: dict[str, Any]) -> list[str]:
    names = model_config.get("id2label") or {}
    return [names[index] for index in sorted(names, key=int)]
