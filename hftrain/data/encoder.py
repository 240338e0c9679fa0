"""The step from records to one method's examples. `method.encoder` names a subclass."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Any, ClassVar

import pyarrow as pa

from hftrain.chat.escaping import Escaping
from hftrain.chat.masks import ChatMasker
from hftrain.chat.tokens import SpanTokenizer, Tokens, decode, runs
from hftrain.config.schema import Config
from hftrain.records import IGNORE, BadRow, Example, Record

IDS = pa.list_(pa.int32())


class Encoder:
    """A subclass sets `schema` and defines `encode`, or `encode_batch` to tokenize many records at once."""

    schema: ClassVar[pa.Schema] = pa.schema({"input_ids": IDS, "labels": IDS})
    """The columns of an example."""
    passes_columns_on: ClassVar[bool] = False
    """The examples carry their whole row, for the user's own functions."""

    def __init__(self, config: Config, tokenizer: Any, max_length: int) -> None:
        self.config, self.tokenizer, self.max_length = config, tokenizer, max_length
        self.escaping = Escaping(config.data.special_tokens == "text", tuple(config.model.new_tokens))
        self.counts: Counter[str] = Counter()
        """What was dropped or changed, by reason. `reasons.REASONS` has the usual keys; a new key is shown as it is."""
        self.stop_token_ids: set[int] = set()
        """The tokens that have ended an answer."""

    @cached_property
    def masker(self) -> ChatMasker:
        """Built on first use, so that documents need no chat template."""
        limit = None if self.config.data.overflow == "split" else self.max_length
        return ChatMasker(self.tokenizer, self.escaping, self.counts, limit)

    @cached_property
    def tokenize(self) -> SpanTokenizer:
        return SpanTokenizer(self.tokenizer)

    def fit(self, records: Iterable[Record]) -> None:
        """See the training records before any is encoded. They are read only if this iterates over them."""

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
        """The ids and unshifted labels of each sequence that the model sees, for statistics and `inspect`."""
        ids, labels = example["input_ids"], example.get("labels")
        return [(ids, labels if isinstance(labels, list) else [IGNORE] * len(ids))]

    def describe(self, example: Example) -> dict[str, Any]:
        """The example as `inspect --json` prints it. Keys that a subclass adds are shown to people too."""
        sequences = self.sequences(example)
        text = "\n".join(decode(self.tokenizer, ids) for ids, _ in sequences)
        trained = [decode(self.tokenizer, ids) for sequence in sequences for keep, ids in runs(*sequence) if keep]
        return example | {"text": text, "trained": trained}

    def keeps_long_row(self, length: int) -> bool:
        """Apply `data.overflow` to a row that is too long. If it is kept, the caller shortens and counts it."""
        if self.config.data.overflow == "error":
            raise BadRow(f"it has {length:,} tokens, but data.max_length is {self.max_length:,}. Raise that.")
        if self.config.data.overflow == "drop":
            self.counts["dropped_too_long"] += 1
        return self.config.data.overflow != "drop"
