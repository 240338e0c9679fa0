"""Cut a row's attention into blocks, so that it costs about what its examples would cost apart."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from hftrain.packed.layouts import Branch, PackedRow

LARGEST_MASKED_BLOCK = 1024


@dataclass
class Block:
    """Consecutive queries, and the keys that any of them may see. Keys count the trunk's tokens first."""

    queries: int
    keys: np.ndarray
    allowed: np.ndarray | None
    """[queries, keys]; None when the keys are one causal sequence that ends with the queries."""


@dataclass
class Window:
    """A layer's sliding or chunked attention."""

    size: int
    allows: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """From query and key positions."""


def branch_keys(row: PackedRow, branch: Branch) -> np.ndarray:
    trunk = row.trunk.input_ids.size if row.trunk else 0
    return np.concatenate([np.arange(trunk), trunk + branch.ancestors, trunk + np.arange(branch.start, branch.stop)])


def make_blocks(row: PackedRow, smallest: int, window: Window | None, always_mask: bool, ratio: int = 2) -> list[Block]:
    """A chain that is `ratio` times as long as its ancestors goes through the causal kernel."""
    trunk = row.trunk.input_ids.size if row.trunk else 0
    positions = np.concatenate([np.arange(trunk), row.positions])
    subtree_ends = trunk + np.concatenate([np.full(trunk, row.input_ids.size), row.subtree_ends])
    blocks = []
    for span, is_chain in _spans(row, smallest, trunk):
        keys = branch_keys(row, span)
        size = span.stop - span.start
        windowed = window if window and positions[keys].max() >= window.size else None
        # A causal kernel needs no mask, but also computes the ancestors' rows.
        worth_it = size >= ratio * (len(keys) - size) or size > LARGEST_MASKED_BLOCK
        if is_chain and worth_it and not (windowed or always_mask):
            blocks.append(Block(size, keys, None))
            continue
        for start in range(trunk + span.start, trunk + span.stop, LARGEST_MASKED_BLOCK):
            queries = np.arange(start, min(start + LARGEST_MASKED_BLOCK, trunk + span.stop))[:, None]
            seen = keys[keys <= queries[-1]]
            if windowed:
                seen = seen[positions[seen] > positions[queries].min() - windowed.size]
            allowed = (seen <= queries) & (queries < subtree_ends[seen])
            if windowed:
                allowed &= windowed.allows(positions[queries], positions[seen][None])
            blocks.append(Block(len(queries), seen, allowed))
    return blocks


def _spans(row: PackedRow, smallest: int, trunk: int) -> Iterator[tuple[Branch, bool]]:
    """Branches, with short neighbours joined. In depth-first order, the first has all of their outer ancestors."""
    span, is_chain = row.branches[0], True
    for branch in row.branches[1:]:
        # Each block copies its ancestors' keys, so a long prefix calls for larger blocks.
        room = min(max(smallest, (trunk + len(span.ancestors)) // 2), LARGEST_MASKED_BLOCK)
        if branch.stop - span.start <= room:
            span, is_chain = Branch(span.start, branch.stop, span.ancestors), False
        else:
            yield span, is_chain
            span, is_chain = branch, True
    yield span, is_chain
