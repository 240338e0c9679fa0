"""Divide a step among ranks and forward passes. No choice made here changes the loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from hftrain.packed.layouts import Item, PackedRow, common_length, pack_row

_DEEPEST_TRUNK_SEARCH = 16
_OPEN_ROWS = 8
_SHARING_WORTH_A_GAP = 16  # Tokens; fewer than one more pass costs.


@dataclass
class Limits:
    tokens: int
    """Per forward pass. One longer example gets a pass to itself."""
    examples: int | None = None
    trunks: bool = True
    """Whether a prefix may be kept from one forward pass to the next."""
    alone_from: float = math.inf
    """An example of this length or more shares its pass with no other."""
    rope_boundary: float = math.inf
    """A longer example is not cut after its last supervised token."""


def split_by_rank(items: Sequence[Item], world_size: int) -> list[list[Item]]:
    """Consecutive runs of the sorted items, so that prefixes stay shared, with the least work for the busiest."""
    added = _added_tokens(items)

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
        length = _trunk_length(family)
        trunk = pack_row(family, stop=length)
        trunk.states = {}
        for group in _fill_rows(family, limits):
            rows.append(pack_row(group, start=length))
            rows[-1].trunk = trunk
        rows[-1].ends_trunk = True
    return rows


def computed_tokens(rows: Sequence[PackedRow]) -> int:
    return sum(row.input_ids.size + (row.trunk.input_ids.size if row.trunk and row.ends_trunk else 0) for row in rows)


def padded_groups(lengths: Sequence[int], limits: Limits, world_size: int) -> list[list[list[int]]]:
    """For each rank, batches of indices of similar length whose padded size is within the limits."""
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    shares = []
    for rank in range(world_size):
        groups: list[list[int]] = []
        for index in longest_first[rank::world_size]:
            count, width = (len(groups[-1]) + 1, lengths[groups[-1][0]]) if groups else (0, math.inf)
            if width >= limits.alone_from or count * width > limits.tokens or count > (limits.examples or count):
                groups.append([])
            groups[-1].append(index)
        shares.append(groups)
    return shares


def _added_tokens(items: Sequence[Item]) -> list[int]:
    shared = [0] + [common_length(first.ids, second.ids) for first, second in pairwise(items)]
    return [len(item.ids) - count for item, count in zip(items, shared, strict=False)]


@dataclass
class _OpenRow:
    items: list[Item]
    size: int
    prefix: int

    def take(self, item: Item, limits: Limits, least_shared: int) -> bool:
        shared = common_length(self.items[-1].ids, item.ids)
        size, prefix = self.size + len(item.ids) - shared, min(self.prefix, shared)
        # A long common prefix leaves most of the budget free, or it would be shared with nothing.
        fits = size <= max(limits.tokens, prefix + limits.tokens * 3 // 4) and len(self.items) != limits.examples
        if not fits or shared < least_shared:
            return False
        self.items.append(item)
        self.size, self.prefix = size, prefix
        return True


def _fill_rows(items: Sequence[Item], limits: Limits) -> list[list[Item]]:
    """Each item goes beside the one before it or, if it shares little with its neighbours, into an earlier gap."""
    rows: list[_OpenRow] = []
    shared = [0, *(common_length(first.ids, second.ids) for first, second in pairwise(items)), 0]
    for item, (before, after) in zip(items, pairwise(shared), strict=False):
        least = max(before, after) - _SHARING_WORTH_A_GAP
        if any(row.take(item, limits, least) for row in rows[-_OPEN_ROWS:]):
            continue
        if not (rows and rows[-1].take(item, limits, 0)):
            rows.append(_OpenRow([item], len(item.ids), len(item.ids)))
    return [row.items for row in rows]


def _trunk_length(items: Sequence[Item]) -> int:
    """The common prefix of sorted items, leaving each at least one token of its own."""
    return min(common_length(items[0].ids, items[-1].ids), min(len(item.ids) for item in items) - 1)


def _find_families(items: Sequence[Item], limits: Limits, depth: int = 0) -> tuple[int, list[Sequence[Item]]]:
    """The runs of items that should each have a trunk, and the tokens that this saves."""
    rows = len(_fill_rows(items, limits))
    if rows == 1:
        return 0, []
    # A trunk costs a forward pass, which is worth about a quarter of a full row.
    saved_as_one = _trunk_length(items) * (rows - 1) - limits.tokens // 4
    saved_apart, families = 0, []
    prefix = common_length(items[0].ids, items[-1].ids)
    cuts = [cut for cut in range(1, len(items)) if common_length(items[cut - 1].ids, items[cut].ids) == prefix]
    if depth < _DEEPEST_TRUNK_SEARCH:
        for start, stop in pairwise([0, *cuts, len(items)]):
            saved, found = _find_families(items[start:stop], limits, depth + 1)
            saved_apart += saved
            families += found
    return (saved_as_one, [items]) if saved_as_one > saved_apart else (saved_apart, families)
