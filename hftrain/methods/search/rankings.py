"""How well scores put each query's relevant passages first."""

from functools import cache

import torch
from torch import Tensor

_DEPTH = 10
RELEVANT = 0.5
"""The least gain of a relevant passage."""


def ranking_scores(scores: Tensor, gains: Tensor) -> dict[str, Tensor]:
    """One value for each row, which is a query with a relevant passage. `gains` are from 0 to 1.

    A score of -inf marks a passage that is not ranked. Of passages with equal scores, the worse comes first.
    """
    gains = gains.cpu().double()
    scores = scores.cpu().double()
    scores = scores - 1e-12 * gains * scores.abs().clamp(1, 1e30)
    best = scores.masked_fill(gains < RELEVANT, -torch.inf).amax(1, keepdim=True)
    ranks = 1 + (scores > best).sum(1).double()
    depth = min(_DEPTH, scores.shape[1])
    discounts = 1 / torch.arange(2, depth + 2, dtype=torch.float64).log2()
    found = gains.gather(1, scores.topk(depth).indices) @ discounts
    ndcg = found / (gains.topk(depth).values @ discounts)
    # A model whose scores are NaN has no rank above its relevant passage, and must not look perfect.
    ranks = ranks.masked_fill(scores.isnan().any(1), torch.nan)
    return {"recall_at_1": (1 / ranks).floor(), "mrr": 1 / ranks, f"ndcg_at_{_DEPTH}": ndcg + 0 * ranks}


@cache
def chance_mrr(passages: int, relevant: int) -> float:
    """The mean reciprocal rank of the first relevant passage, over all orders."""
    total, none_so_far = 0.0, 1.0
    for rank in range(1, passages - relevant + 2):
        here = relevant / (passages - rank + 1)
        total, none_so_far = total + none_so_far * here / rank, none_so_far * (1 - here)
    return total
