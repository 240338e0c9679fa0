"""Rows that give the model the same input and another answer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hftrain.data.cache import Encoded

MOST_GROUPS, _MOST_ANSWERS = 200, 4


class Position(NamedTuple):
    part: int
    example: int


def find_contradictions(parts: Sequence[Encoded]) -> tuple[int, list[list[Position]]]:
    """How many inputs have several answers; and for the first of those, an example with each answer."""
    about, says = (np.concatenate([part.stats[name] for part in parts]) for name in ("about", "says"))
    claims = np.flatnonzero(about)
    claims = claims[np.lexsort((says[claims], about[claims]))]
    is_new = np.ones(len(claims), bool)
    is_new[1:] = (np.diff(about[claims]) != 0) | (np.diff(says[claims]) != 0)
    distinct = claims[is_new]
    _, starts, answers = np.unique(about[distinct], return_index=True, return_counts=True)
    groups = sorted(
        sorted(distinct[start : start + count].tolist())[:_MOST_ANSWERS]
        for start, count in zip(starts[answers > 1], answers[answers > 1], strict=True)
    )
    ends = np.cumsum([len(part.stats) for part in parts])
    return len(groups), [[position_in(ends, at) for at in group] for group in groups[:MOST_GROUPS]]


def position_in(ends: np.ndarray, index: int) -> Position:
    """Of an example among parts that lie end to end."""
    part = int(np.searchsorted(ends, index, side="right"))
    return Position(part, index - (int(ends[part - 1]) if part else 0))
