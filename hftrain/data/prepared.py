"""What a run trains on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from hftrain.records import Record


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
    encoder: Any = None
    eval_records: Callable[[], Iterator[Record]] = field(default=lambda: iter(()))
    """Reads the held-out records again, for generation."""
