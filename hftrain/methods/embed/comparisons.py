"""Which texts of a step, or of the held-out rows, are compared with which; and the losses and measures of that."""

from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hftrain.devices.transfer import to_device
from hftrain.methods.search.rankings import chance_mrr, ranking_scores
from hftrain.records import Example

SCORES_AT_ONCE = 2**22
_NEVER = -1e9  # With -inf, a row that has no negative would get a gradient of NaN.
Losses = Iterator[tuple[list[int], Tensor]]
"""Pieces of a loss: some examples' indices, and the loss of each. Every piece has a graph of its own."""


class Anchor(NamedTuple):
    example: int
    text: int
    group: Hashable
    """Anchors of one group have the same matches: they are one query, or texts with one label."""


class Search:
    """Each anchor looks for its matches in one corpus. All its other texts are negatives, but the anchor's own."""

    def __init__(self, may_match_itself: bool) -> None:
        self.may_match_itself = may_match_itself
        self.anchors: list[Anchor] = []
        self.corpus: dict[int, int] = {}
        """Each distinct text's column."""
        self.matches: dict[Hashable, set[int]] = defaultdict(set)

    def add(self, anchor: Anchor, matches: Sequence[int], others: Sequence[int] = ()) -> None:
        self.anchors.append(anchor)
        columns = [self.corpus.setdefault(text, len(self.corpus)) for text in (*matches, *others)]
        self.matches[anchor.group].update(columns[: len(matches)])

    def count_matches(self, anchor: Anchor) -> int:
        return len(self.matches[anchor.group]) - (not self.may_match_itself)

    def count_negatives(self, anchor: Anchor) -> int:
        matches, own = self.matches[anchor.group], self.corpus.get(anchor.text)
        return len(self.corpus) - len(matches) - (own is not None and own not in matches)

    def losses(self, vectors: Tensor, scale: float) -> Losses:
        """For each match, the cross-entropy of telling it from the negatives. An anchor has their mean."""
        for anchors, cosines, is_match, is_negative in self._chunks(vectors, self.anchors):
            scores = cosines * scale
            negatives = scores.masked_fill(~is_negative, _NEVER).logsumexp(1, keepdim=True)
            summed = (functional.softplus(negatives - scores) * is_match).sum(1)
            yield [anchor.example for anchor in anchors], summed / is_match.sum(1).clamp(min=1)

    def rankings(self, vectors: Tensor) -> Iterator[dict[str, Tensor]]:
        """The measures of each distinct anchor that has a match."""
        for _, cosines, is_match, is_negative in self._chunks(vectors, self._distinct()):
            yield ranking_scores(cosines.masked_fill(~(is_match | is_negative), -torch.inf), is_match)

    def mrr_by_chance(self) -> list[float]:
        counts = ((self.count_matches(anchor), self.count_negatives(anchor)) for anchor in self._distinct())
        return [chance_mrr(matches + negatives, matches) for matches, negatives in counts]

    def _distinct(self) -> list[Anchor]:
        return list({(each.text, each.group): each for each in self.anchors if self.count_matches(each)}.values())

    def _chunks(self, vectors: Tensor, anchors: list[Anchor]) -> Iterator[tuple[list[Anchor], Tensor, Tensor, Tensor]]:
        if not anchors:
            return
        columns = {group: np.fromiter(own, int) for group, own in self.matches.items()}
        size, corpus = max(SCORES_AT_ONCE // len(self.corpus), 1), None
        for start in range(0, len(anchors), size):
            chunk = anchors[start : start + size]
            is_match = np.zeros((len(chunk), len(self.corpus)), bool)
            is_itself = np.zeros_like(is_match)
            for row, anchor in enumerate(chunk):
                is_match[row, columns[anchor.group]] = True
                if anchor.text in self.corpus:
                    is_itself[row, self.corpus[anchor.text]] = True
            masks = np.stack([is_match & (self.may_match_itself | ~is_itself), ~is_match & ~is_itself])
            if corpus is None or vectors.requires_grad:
                corpus = _unit(vectors, self.corpus)
            cosines = _unit(vectors, (anchor.text for anchor in chunk)) @ corpus.T
            matches, negatives = to_device(masks, vectors.device)
            yield chunk, cosines, matches, negatives


class ScoredPairs:
    """CoSENT: a pair with a higher score should have a higher cosine than each pair with a lower one."""

    def __init__(self) -> None:
        self.pairs: list[tuple[float, int, int, int]] = []
        """The score, the example and its two texts."""

    def cosines(self, vectors: Tensor) -> Tensor:
        _, _, firsts, seconds = zip(*self.pairs, strict=True)
        return (_unit(vectors, firsts) * _unit(vectors, seconds)).sum(1)

    def losses(self, vectors: Tensor, scale: float) -> Losses:
        """They all have one loss. Each is given a share by how far it lies below pairs that it should be above."""
        self.pairs.sort()
        scores = np.array([pair[0] for pair in self.pairs])
        lower = np.searchsorted(scores, scores)
        if (first := int((lower == 0).sum())) == len(scores):
            return
        logits = self.cosines(vectors) * scale
        below = logits.logcumsumexp(0).index_select(0, to_device(lower[first:] - 1, vectors.device))
        errors = below - logits[first:]
        loss = functional.softplus(errors.logsumexp(0))
        yield [pair[1] for pair in self.pairs[first:]], len(scores) * loss * errors.detach().softmax(0)


class Comparisons:
    """Texts are known by their row in a table of vectors. One that several examples have gets one row."""

    def __init__(self) -> None:
        self.queries, self.labelled, self.scored = Search(True), Search(False), ScoredPairs()
        self.examples = 0
        self._rows: dict[bytes, int] = {}

    def add(self, examples: Iterable[Example]) -> list[Example]:
        """Returns the texts that are new, in the order of their rows."""
        new = []
        for example in examples:
            rows = []
            for ids, prompt_length in zip(example["texts"], example["prompt_lengths"], strict=True):
                if (key := array("i", [prompt_length, *ids]).tobytes()) not in self._rows:
                    self._rows[key] = len(self._rows)
                    new.append({"input_ids": ids, "prompt_length": prompt_length})
                rows.append(self._rows[key])
            if end := example["positives"]:
                self.queries.add(Anchor(self.examples, rows[0], rows[0]), rows[1 : end + 1], rows[end + 1 :])
            elif example["label"] is not None:
                self.labelled.add(Anchor(self.examples, rows[0], example["label"]), rows)
            else:
                self.scored.pairs.append((example["score"], self.examples, rows[0], rows[1]))
            self.examples += 1
        return new

    def losses(self, vectors: Tensor, scale: float, dims: Sequence[int] = ()) -> Losses:
        """With `dims`, the losses of the vectors' first so many dimensions are added."""
        for width in sorted({vectors.shape[1], *dims}):
            for part in (self.queries, self.labelled, self.scored):
                yield from part.losses(vectors[:, :width], scale)

    def count_useful(self) -> int:
        """The examples that have something to be near to, and something to be far from."""
        searches = (self.queries, self.labelled)
        useful = sum(bool(own.count_matches(at) and own.count_negatives(at)) for own in searches for at in own.anchors)
        return useful + len(self.scored.pairs) * (len({pair[0] for pair in self.scored.pairs}) > 1)


def _unit(vectors: Tensor, rows: Iterable[int]) -> Tensor:
    return functional.normalize(vectors.index_select(0, to_device(np.fromiter(rows, int), vectors.device)), dim=1)
