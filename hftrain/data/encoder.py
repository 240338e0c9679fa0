"""The step from records to one method's examples, and from its model's outputs to predictions."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal

import pyarrow as pa

from hftrain.chat.escaping import Escaper, Escaping
from hftrain.chat.masks import ChatMasker
from hftrain.chat.prompts import Prompts, Question
from hftrain.chat.tokens import SpanTokenizer, Tokens, decode, runs
from hftrain.config.schema import Config
from hftrain.errors import UserError
from hftrain.models.kinds import kind_of
from hftrain.records import IGNORE, BadRow, Example, Message, Record, RowError

IDS = pa.list_(pa.int32())


class CannotPrompt(UserError):
    """A method with its own columns does not say how they become a prompt."""


class Encoder:
    """`method.encoder` names a subclass. It sets `schema` and defines `encode`; all else has a default."""

    schema: ClassVar[pa.Schema] = pa.schema({"input_ids": IDS, "labels": IDS})
    """The columns of an example."""
    passes_columns_on: ClassVar[bool] = False
    """The examples carry their whole row, for the user's own functions."""
    prediction_columns: ClassVar[tuple[str, ...]] = ("prediction",)
    """What `predict` adds to a row. Add `score` if it has a confidence."""
    pools_references: ClassVar[bool] = False
    """Held-out rows that have the same prompt are answered once, and the reply is compared with all their answers."""
    model_settings: dict[str, Any] = {}
    """What the data decides in the model's config, such as a classifier's labels."""
    examples_a_pass: int | None = None
    """A limit, for a model whose outputs would change with padding."""
    media_processor: Any = None
    """For a model that takes pictures or sound. It may then have no tokenizer."""

    def __init__(self, config: Config, tokenizer: Any, max_length: int) -> None:
        self.config, self.tokenizer, self.max_length = config, tokenizer, max_length
        self.model_source = config.model
        """Where the tokenizer came from. For a trained model, that is not the config's model."""
        self.escaping = Escaping(config.data.special_tokens == "text", tuple(config.model.new_tokens))
        self.counts: Counter[str] = Counter()
        """What was dropped or changed, by reason. `reasons.REASONS` has the usual keys; a new key is shown as it is."""
        self.stop_token_ids: set[int] = set()
        """The tokens that have ended an answer."""

    # What a method overrides to train.

    def fit(self, records: Iterable[Record]) -> None:
        """See the training records before any is encoded. They are read only if this iterates over them."""

    def restore(self, model_config: dict[str, Any], records: Iterable[Record]) -> None:
        """Runs in place of `fit` for a trained model. Its config.json holds the `model_settings` that `fit` found."""
        before = dict(self.model_settings)
        self.fit(records)
        for name, value in self.model_settings.items():
            if (
                value != before.get(name)
                and name in model_config
                and json.loads(json.dumps(value)) != model_config[name]
            ):
                raise UserError(
                    f"These rows give another {name} than the model was trained with. Use it with its training data, "
                    f"or give {type(self).__name__} a `restore`: see docs/architecture.md."
                )

    def settings(self) -> Any:
        """What the examples depend on besides the rows, the tokenizer and `data`, for the cache's key."""
        return self.config.trainer.options

    def encode(self, record: Record) -> list[Example]:
        """The record's examples. To drop it, count the reason and return none; if it is wrong, raise BadRow."""
        raise NotImplementedError

    def encode_batch(self, records: list[Record]) -> list[list[Example] | BadRow]:
        results: list[list[Example] | BadRow] = []
        for record in records:
            try:
                results.append(self.encode(record))
            except BadRow as cause:
                results.append(cause)
        return results

    def sequences(self, example: Example) -> list[Tokens]:
        """The ids and unshifted labels of each text that the model sees. Shared code knows an example by this alone."""
        ids, labels = example.get("input_ids", []), example.get("labels")
        return [(ids, labels if isinstance(labels, list) else [IGNORE] * len(ids))]

    def count_tokens(self, example: Example) -> int:
        """What the example costs in a pass, in tokens."""
        return sum(len(ids) for ids, _ in self.sequences(example)) + self.media_tokens(example)

    def media_tokens(self, example: Example) -> int:
        """What it costs besides its `sequences`."""
        return 0

    def example_identity(self, example: Example) -> Example:
        """What makes it the same example when a run resumes, as a file's content does and its path does not."""
        return example

    def claim(self, example: Example) -> tuple[Any, Any] | None:
        """An input and its only right answer, as plain values. Rows conflict if just the answer differs."""
        if example.get("label") is None:
            return None
        return [[ids for ids, _ in self.sequences(example)], example.get("content")], example["label"]

    def count_classes(self, examples: Any) -> dict[str, int]:
        """For the report, from the data set of training examples."""
        return {}

    @property
    def least_suspect_loss(self) -> float:
        """An example with less is never listed as mislabelled. This one leaves its answer a probability of 0.3."""
        return 1.2

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        """The model's inputs as tensors, and the `labels` of examples that have them."""
        from hftrain.data.padding import pad_examples

        return pad_examples(examples, self.tokenizer.pad_token_id)

    def describe(self, example: Example) -> dict[str, Any]:
        """The example as `inspect --json` prints it. Keys that a subclass adds are shown to people too."""
        sequences = self.sequences(example)
        text = "\n".join(decode(self.tokenizer, ids) for ids, _ in sequences)
        trained = [decode(self.tokenizer, ids) for sequence in sequences for keep, ids in runs(*sequence) if keep]
        return example | {"text": text, "trained": trained}

    def answer_sequences(self, example: Example) -> range:
        """For pages: which of its `sequences` are its answer, if it has no label and no trained tokens."""
        return range(0)

    def input_and_answer(self, example: Example, record: Record) -> tuple[str, str] | None:
        """For pages: the example in its row's own words, where its tokens do not tell its parts apart."""
        return None

    def readable(self, example: Example) -> Example:
        """The example as people are shown it, without the hundreds of tokens that stand for a picture."""
        return example

    def preview(self, example: Example) -> str | None:
        """Its picture or sound as a small data URL, for pages."""
        return None

    # What a method overrides to predict.

    def inputs(self, record: Record) -> list[Example]:
        """As `encode`, but with no answers. For a model that generates, it is the prompt that `ask` makes."""
        if not self._generates:
            raise UserError(
                f"{type(self).__name__} cannot predict. Give it `inputs` and `predict`: see docs/architecture.md."
            )
        return [{"input_ids": self.ask(record).ids}]

    def ask(self, record: Record) -> Question:
        """For a model that generates: the prompt, and the answer that a reply is compared with."""
        if not record.values:
            return self.prompter.question(record)
        return replace(self.prompter.question(Record(record.place, self.chat(record))), record=record)

    def chat(self, record: Record) -> list[Message]:
        """For a method with its own columns and a model that generates: the row as a chat, with its answer if any."""
        raise CannotPrompt(
            f"{type(self).__name__} cannot make a chat of its columns. Give it `chat`: see docs/architecture.md."
        )

    def predict(self, record: Record, inputs: list[Example], outputs: list[dict[str, Any]]) -> dict[str, Any]:
        """A row's `prediction_columns`. Each input has its outputs: the model's tensors, or the `text` of its reply."""
        return {"prediction": outputs[0]["text"]}

    # What a method calls.

    @cached_property
    def masker(self) -> ChatMasker:
        """Built on first use, so that documents need no chat template."""
        limit = None if self.config.data.overflow == "split" else self.max_length
        return ChatMasker(self.tokenizer, self.escaping, self.counts, limit)

    @cached_property
    def tokenize(self) -> SpanTokenizer:
        return SpanTokenizer(self.tokenizer)

    @cached_property
    def prompter(self) -> Prompts:
        masker = self.masker if self.tokenizer.chat_template else None
        escape = masker.escape if masker else Escaper(self.tokenizer, self.escaping, self.counts)
        return Prompts(self.tokenizer, self.tokenize, masker, escape, self.config.data.system)

    @cached_property
    def _generates(self) -> bool:
        return kind_of(self.config.method.model).generates

    def ask_or_refuse(self, record: Record) -> Question:
        try:
            return self.ask(record)
        except BadRow as cause:
            raise RowError(record.place, cause) from None

    def tokenize_text(self, *texts: str) -> list[Example]:
        """The inputs for a text or a pair, as `pipeline` makes them: one, or none if it is dropped as too long."""
        options = {"split_special_tokens": self.escaping.enabled, "verbose": False}
        tokens = self.tokenizer(*texts, **options)
        if (outcome := self.apply_overflow(len(tokens["input_ids"]))) == "drop":
            return []
        if outcome == "cut":
            tokens = self.tokenizer(*texts, truncation=True, max_length=self.max_length, **options)
        return [{"input_ids": tokens["input_ids"], "token_type_ids": tokens.get("token_type_ids", [])}]

    def apply_overflow(
        self, length: int, prompt: int = 0, may_split: bool = False
    ) -> Literal["fits", "drop", "cut", "split"]:
        """The one rule for long rows: what `data.overflow` makes of so many tokens. The outcome is counted.

        The first `prompt` tokens teach nothing by themselves. `may_split` is for a row whose pieces each make sense.
        """
        if length <= self.max_length:
            return "fits"
        if not self.keeps_long_row(length):
            return "drop"
        if may_split and self.config.data.overflow != "truncate":
            self.counts["split"] += 1
            return "split"
        self.counts["dropped_prompt_too_long" if prompt >= self.max_length else "truncated"] += 1
        return "drop" if prompt >= self.max_length else "cut"

    def keeps_long_row(self, length: int) -> bool:
        """Whether `data.overflow` lets a row that is too long be shortened."""
        if self.config.data.overflow == "error":
            raise BadRow(f"it has {length:,} tokens, but data.max_length is {self.max_length:,}. Raise that.")
        if self.config.data.overflow == "drop":
            self.counts["dropped_too_long"] += 1
        return self.config.data.overflow != "drop"
