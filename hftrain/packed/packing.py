"""Divide a step among ranks and forward passes. No choice made here changes the loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from hftrain.packed.layouts import Item, PackedRow, common_length, pack_row
from hftrain.records import IGNORE

_MAX_SEARCH_DEPTH = 16  # Forks of the prefix tree below which no trunk is looked for.
_OPEN_ROWS = 8  # The latest rows, which may still take an item.
_MAX_SHARED_TOKENS_LOST = 16  # Give up this many to fill an earlier row: one more pass would cost more.
_PADDING_WORTH_A_PASS = 96
_MAX_KEYS_PER_TOKEN = 8  # Of the budget. Copies of keys are narrow, and only one layer's exist at a time.


@dataclass
class Limits:
    tokens: int
    """Per forward pass. One longer example gets a pass to itself."""
    examples: int | None = None
    trunks: bool = True
    """Whether a prefix may be kept from one forward pass to the next."""
    trunks_predict: bool = True
    """Whether a trunk may have targets. If not, all of an example's are in one pass."""
    alone_from: float = math.inf
    """An example of this length or more shares its pass with no other."""
    rope_boundary: float = math.inf
    """A longer example is not cut after its last supervised token."""
    copies_keys: bool = False
    """Whether attention copies a prefix's keys for each example. That takes memory, so it limits a row too."""
    computed_padding: float = math.inf
    counts_padding: bool = True
    """Whether padding counts towards `tokens`."""

    @property
    def padding(self) -> float:
        """The most in one batch. What the layers skip still takes some memory."""
        return self.computed_padding if self.counts_padding else 2 * self.tokens

    def spare_a_cpu_padding(self, layers_skip_it: bool) -> None:
        self.counts_padding, self.computed_padding = not layers_skip_it, _PADDING_WORTH_A_PASS


def split_by_rank(items: Sequence[Item], world_size: int) -> list[list[Item]]:
    """A stretch of the sorted items for each rank, so that prefixes stay shared and the busiest rank has least work."""
    added = [len(item.ids) - shared for item, shared in zip(items, _shared_with_previous(items), strict=True)]

    def fill(capacity: int) -> list[list[Item]]:
        shares: list[list[Item]] = []
        load = 0
        for item, cost in zip(items, added, strict=True):
            if not shares or load + cost > capacity:
                shares.append([])
                load, cost = 0, len(item.ids)
            shares[-1].append(item)
            load += cost
        return shares

    low, high = 0, sum(added)
    while low < high and world_size > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if len(fill(middle)) <= world_size else (middle + 1, high)
    shares = fill(high)
    return shares + [[] for _ in range(world_size - len(shares))]


def pack(items: Sequence[Item], limits: Limits) -> list[PackedRow]:
    """Rows for sorted items, in the order in which they must run."""
    rows = [pack_row([item]) for item in items if len(item.ids) >= limits.alone_from]
    items = [item for item in items if len(item.ids) < limits.alone_from]
    families = _find_families(items, limits)[1] if limits.trunks and items else []
    in_family = {item.index for family in families for item in family}
    rows += [pack_row(group) for group in _fill_rows([item for item in items if item.index not in in_family], limits)]
    for family in families:
        length = _longest_trunk(family, limits)
        trunk = pack_row(family, stop=length)
        trunk.states = {}
        for group in _fill_rows(family, limits):
            rows.append(pack_row(group, start=length))
            rows[-1].trunk = trunk
        rows[-1].ends_trunk = True
    return rows


def computed_tokens(rows: Sequence[PackedRow]) -> int:
    return sum(row.input_ids.size + (row.trunk_length if row.ends_trunk else 0) for row in rows)


def padded_groups(lengths: Sequence[int], limits: Limits, world_size: int) -> list[list[list[int]]]:
    """For each rank, batches of indices of similar length that are within the limits."""
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    shares = []
    for rank in range(world_size):
        groups: list[list[int]] = []
        real = 0
        for index in longest_first[rank::world_size]:
            count, width = (len(groups[-1]) + 1, lengths[groups[-1][0]]) if groups else (0, math.inf)
            real += lengths[index]
            size = count * width if limits.counts_padding else real
            is_full = (
                size > limits.tokens or count * width - real > limits.padding or count > (limits.examples or count)
            )
            if width >= limits.alone_from or is_full:
                groups.append([])
                real = lengths[index]
            groups[-1].append(index)
        shares.append(groups)
    return shares


def _shared_with_previous(items: Sequence[Item]) -> list[int]:
    return [common_length(items[at - 1].ids, item.ids) if at else 0 for at, item in enumerate(items)]


@dataclass
class _OpenRow:
    items: list[Item]
    size: int
    prefix: int
    """The tokens that all of its items share."""
    keys: int

    def take(self, item: Item, limits: Limits, least_shared: int) -> bool:
        """Add the item if it fits, and shares enough tokens with the row's last one."""
        shared = common_length(self.items[-1].ids, item.ids)
        size, prefix = self.size + len(item.ids) - shared, min(self.prefix, shared)
        # A row may pass the budget if its prefix is long: otherwise each item would get a row, and share nothing.
        fits = size <= max(limits.tokens, prefix + limits.tokens * 3 // 4) and len(self.items) != limits.examples
        keys = self.keys + len(item.ids)
        if not fits or shared < least_shared or (limits.copies_keys and keys > _MAX_KEYS_PER_TOKEN * limits.tokens):
            return False
        self.items.append(item)
        self.size, self.prefix, self.keys = size, prefix, keys
        return True


def _fill_rows(items: Sequence[Item], limits: Limits) -> list[list[Item]]:
    """Each item goes beside the one before it or, if it shares little with its neighbours, into an earlier row."""
    rows: list[_OpenRow] = []
    for item, (before, after) in zip(items, pairwise([*_shared_with_previous(items), 0]), strict=True):
        least = max(before, after) - _MAX_SHARED_TOKENS_LOST
        if any(row.take(item, limits, least) for row in rows[-_OPEN_ROWS:]):
            continue
        if not (rows and rows[-1].take(item, limits, 0)):
            rows.append(_OpenRow([item], len(item.ids), len(item.ids), len(item.ids)))
    return [row.items for row in rows]


def _longest_trunk(items: Sequence[Item], limits: Limits) -> int:
    """The common prefix of sorted items, leaving each at least one token of its own."""
    ends = (
        len(item.ids) - 1 if limits.trunks_predict else int((item.next_labels != IGNORE).argmax()) for item in items
    )
    return min(common_length(items[0].ids, items[-1].ids), *ends)


def _find_families(items: Sequence[Item], limits: Limits, depth: int = 0) -> tuple[int, list[Sequence[Item]]]:
    """The tokens that trunks save, and the families: the stretches of sorted items that should each have a trunk."""
    rows = len(_fill_rows(items, limits))
    if rows == 1:
        return 0, []
    # A trunk costs a forward pass, which is worth about a quarter of a full row.
    saved_as_one = _longest_trunk(items, limits) * (rows - 1) - limits.tokens // 4
    saved_apart, families = 0, []  # With trunks further down the tree, past the fork where these items part.
    prefix = common_length(items[0].ids, items[-1].ids)
    cuts = [at for at, shared in enumerate(_shared_with_previous(items)) if at and shared == prefix]
    if depth < _MAX_SEARCH_DEPTH:
        for start, stop in pairwise([0, *cuts, len(items)]):
            saved, found = _find_families(items[start:stop], limits, depth + 1)
            saved_apart += saved
            families += found
    return (saved_as_one, [items]) if saved_as_one > saved_apart else (saved_apart, families)
