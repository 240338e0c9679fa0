"""The inputs of one forward pass: examples merged into a prefix tree, or padded side by side.

The examples `A B C`, `A B D` and `A E` become the row `A B C D E`, whose branches are `A B C`, `D` and `E`. Each token
attends only to its ancestors, the tokens before it in its own example: `D` sees `A B`, and `E` sees `A`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np

from hftrain.records import IGNORE, Example

FIRST_PICTURE_ID = 2**31
"""All pictures have the same tokens. To tell them apart in the tree, each gets ids of its own, from here on."""


@dataclass
class Item:
    """An example as arrays, cut after the last token that predicts something."""

    index: int
    """The example's place in its step."""
    ids: np.ndarray
    next_labels: np.ndarray
    """What each token must predict, or IGNORE."""


def to_items(examples: Sequence[Example], rope_boundary: float = math.inf) -> list[Item]:
    """The examples that have something to predict, sorted so that those with a common prefix are adjacent.

    One that is longer than `rope_boundary` stays whole, because its length decides how its positions are encoded.
    """
    items, first_ids = [], picture_ids(examples)
    for index, example in enumerate(examples):
        next_labels = np.asarray(example.get("labels", example["input_ids"]), dtype=np.int64)[1:]
        supervised = np.flatnonzero(next_labels != IGNORE)
        if supervised.size:
            length = supervised[-1] + 1
            if len(example["input_ids"]) > rope_boundary:
                length, next_labels = len(example["input_ids"]), np.append(next_labels, IGNORE)
            ids = np.array(example["input_ids"], dtype=np.int64)
            for each in example.get("pictures", ()) if first_ids else ():
                ids[each["start"] : each["stop"]] = first_ids[each["content"]] + np.arange(each["stop"] - each["start"])
            items.append(Item(index, ids[:length], next_labels[:length]))
    return sorted(items, key=lambda item: item.ids.astype(">u4").tobytes())


def picture_ids(examples: Sequence[Example]) -> dict[str, int]:
    """The first id of each picture, by the digest of its content."""
    pictures = (each for example in examples if "subject" in example for each in example["pictures"])
    sizes = {each["content"]: each["stop"] - each["start"] for each in pictures}
    return dict(zip(sizes, accumulate(sizes.values(), initial=FIRST_PICTURE_ID), strict=False))


def count_targets(examples: Sequence[Example]) -> int:
    return sum(int((np.asarray(e.get("labels", e["input_ids"]))[1:] != IGNORE).sum()) for e in examples)


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if differing.size else length


@dataclass
class Branch:
    """The tokens `start:stop` of a row, which one example adds after the `ancestors` that it shares."""

    start: int
    stop: int
    ancestors: np.ndarray


@dataclass
class Batch:
    """The tokens of one pass, and its targets: the token ids that the loss asks the model to predict."""

    input_ids: np.ndarray
    sources: np.ndarray
    """For each target, the index of the token that predicts it, counted over the flattened batch."""
    targets: np.ndarray
    owners: np.ndarray
    """For each target, the `Item.index` of the example that it belongs to."""
    pictures: Any = field(default=None, kw_only=True, repr=False)
    """For a vision-language model: what its pictures' ids stand for."""


@dataclass
class PaddedBatch(Batch):
    attention_mask: np.ndarray


@dataclass
class PackedRow(Batch):
    """A prefix tree in depth-first order: token k is an ancestor of token q when k <= q < subtree_ends[k]."""

    positions: np.ndarray
    subtree_ends: np.ndarray
    branches: list[Branch]
    trunk: "PackedRow | None" = None
    """A prefix that several rows continue, such as a long system prompt. It gets one pass, before the first of them."""
    ends_trunk: bool = False
    """Whether this is the last row that continues its trunk."""
    states: dict[Any, Any] | None = field(default=None, repr=False)
    """On a trunk: each attention layer's keys and values, for as long as its rows need them."""

    @property
    def trunk_length(self) -> int:
        return self.trunk.input_ids.size if self.trunk else 0


def pack_row(items: Sequence[Item], start: int = 0, stop: int | None = None) -> PackedRow:
    """Merge the tokens `start:stop` of sorted items into one row."""
    ids, positions, sources, targets, owners, branches = [], [], [], [], [], []
    subtree_ends = np.zeros(sum(len(item.ids[start:stop]) for item in items), dtype=np.int64)
    previous = path = np.zeros(0, dtype=np.int64)  # The last item's tokens, and where each is in the row.
    size = 0
    for item in items:
        tokens, next_labels = item.ids[start:stop], item.next_labels[start:stop]
        shared = common_length(previous, tokens)
        added = len(tokens) - shared
        if added:
            branches.append(Branch(size, size + added, path[:shared]))
            ids.append(tokens[shared:])
            positions.append(start + np.arange(shared, len(tokens)))
        path = np.concatenate([path[:shared], np.arange(size, size + added)])
        size += added
        subtree_ends[path] = size
        supervised = next_labels != IGNORE
        sources.append(path[supervised])
        targets.append(next_labels[supervised])
        owners.append(np.full(supervised.sum(), item.index))
        previous = tokens
    join = np.concatenate
    return PackedRow(
        join(ids)[None], join(sources), join(targets), join(owners), join(positions), subtree_ends[:size], branches
    )


def pad_batch(items: Sequence[Item]) -> PaddedBatch:
    shape = (len(items), max(len(item.ids) for item in items))
    # Padding follows the tokens and is masked, so any id will do.
    input_ids, mask, labels = np.zeros(shape, np.int64), np.zeros(shape, np.int64), np.full(shape, IGNORE)
    for row, item in enumerate(items):
        length = len(item.ids)
        input_ids[row, :length], mask[row, :length], labels[row, :length] = item.ids, 1, item.next_labels
    sources = np.flatnonzero(labels != IGNORE)
    owners = np.array([item.index for item in items])[sources // shape[1]]
    return PaddedBatch(input_ids, sources, labels.ravel()[sources], owners, mask)


# An item with no loss, for a rank that has run out of work while the others still wait for it in each pass.
FILLER = Item(0, np.zeros(2, dtype=np.int64), np.full(2, IGNORE))
