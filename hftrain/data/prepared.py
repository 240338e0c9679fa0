"""What a run trains on."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hftrain.config.section import Target
from hftrain.config.targets import bind
from hftrain.errors import UserError
from hftrain.records import Example, Record

if TYPE_CHECKING:
    from hftrain.data.encoder import Encoder

Row = tuple[Example, Record | None]
"""An example, and the record that it was made of."""


@dataclass
class PreparedData:
    train: Any
    """A `datasets.Dataset`; a `Mixture` if the sources have weights; a `Stream` if `data.streaming` is set."""
    eval: dict[str, Any] = field(default_factory=dict)
    """The held-out examples of each source, by name."""
    fingerprint: str = ""
    """Names the content of the training examples."""
    summary: dict[str, Any] = field(default_factory=dict)
    """Sizes and counts, as plain data."""
    stop_token_ids: list[int] = field(default_factory=list)
    """The tokens that end the trained answers."""
    new_token_ids: list[int] = field(default_factory=list)
    """Tokens that the model has not learnt, whose embeddings must be trained."""
    tokenizer: Any = None
    encoder: "Encoder | None" = None
    """None for the ready examples of `dataset._target_`."""
    eval_records: Callable[[], Iterator[Record]] = field(default=lambda: iter(()))
    """Reads the held-out records again, for generation."""
    records_of: Callable[[str, Sequence[int]], dict[int, Record]] = field(default=lambda name, indices: {})
    """Reads those behind some examples of one held-out source."""
    training_rows: Callable[[Sequence[int]], list[Row]] = field(default=lambda indices: [])
    contradictions: Callable[[], list[list[Row]]] = field(default=list)
    """Groups of training or held-out rows that have one input and several answers."""

    @property
    def held_out_count(self) -> int:
        return sum(len(dataset) for dataset in self.eval.values() if hasattr(dataset, "__len__"))


def ready_examples(entry: Target, tokenizer: Any) -> PreparedData:
    """What `dataset._target_` returns."""
    from transformers.trainer_utils import has_length

    built = bind(entry, "dataset")()
    splits = built if isinstance(built, dict) else {"train": built}
    if "train" not in splits or (has_length(splits["train"]) and not len(splits["train"])):
        raise UserError("dataset._target_ must return a dataset with examples, or {'train': ..., 'eval': ...}.")
    train, held_out = splits["train"], splits.get("eval")
    summary, sample = {}, []
    if has_length(train):
        summary = {"examples": len(train)}
        # Items may be costly or randomly augmented, so only a datasets.Dataset is told apart by its content.
        sample = [len(train), getattr(train, "_fingerprint", None)]
    return PreparedData(
        train=train,
        eval=held_out if isinstance(held_out, dict) else {} if held_out is None else {"eval": held_out},
        fingerprint=hashlib.sha256(json.dumps(sample).encode()).hexdigest(),
        summary=summary,
        tokenizer=tokenizer,
    )
