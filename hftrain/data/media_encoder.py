"""Examples that name a picture or a sound, which is decoded only when a pass needs it."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from hftrain.chat.tokens import Tokens
from hftrain.data.encoder import Encoder
from hftrain.media import stored
from hftrain.media.names import Medium
from hftrain.records import Example, MediaFile

FILE_COLUMNS = {"file": pa.string(), "path": pa.string(), "data": pa.large_binary(), "content": pa.string()}
"""Its name; where it is, or else its bytes; and their digest."""
MEDIA_COLUMNS = FILE_COLUMNS | {"positions": pa.int32()}
"""With what it costs in a pass, in tokens."""


class MediaEncoder(Encoder):
    medium: ClassVar[Medium]

    # What a method overrides.

    def load(self, example: Example, rng: np.random.Generator | None) -> dict[str, np.ndarray]:
        """The model's inputs, without a batch dimension. In training, `rng` is for augmenting them."""
        raise NotImplementedError

    def preview(self, example: Example) -> str:
        raise NotImplementedError

    def is_right(self, guess: str, answer: str) -> bool:
        return guess == answer

    # What a method calls.

    @property
    def processor(self) -> Any:
        return self.media_processor

    def examine(self, file: MediaFile, read: Callable[[bytes], stored.Found]) -> tuple[Example, stored.Found]:
        """The file's columns but for `positions`, and what `read` finds in its bytes."""
        return stored.examine(file, self.medium, read)

    def bytes_of(self, example: Example) -> bytes:
        return stored.bytes_of(example)

    def loaded(self, examples: Sequence[Example]) -> list[dict[str, np.ndarray]]:
        """In training they have been loaded already, perhaps by a worker."""
        return [example.get("loaded") or self.load(example, None) for example in examples]

    # Overrides of Encoder.

    def sequences(self, example: Example) -> list[Tokens]:
        return []

    def media_tokens(self, example: Example) -> int:
        return example["positions"]

    def example_identity(self, example: Example) -> Example:
        return stored.without_place(example)

    def describe(self, example: Example) -> dict[str, Any]:
        shown = {key: value for key, value in example.items() if key not in MEDIA_COLUMNS}
        return {self.medium: example["path"] or example["file"] or "(in its row)"} | shown
