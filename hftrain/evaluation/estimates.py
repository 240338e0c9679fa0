"""Sum up each evaluation in one measure, with what its confidence interval needs."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from transformers import TrainerCallback

from hftrain.evaluation.reply_metrics import ReplyMetrics
from hftrain.generation.sampling import Reply
from hftrain.headline import Headline
from hftrain.runs.review import PARTS, Estimate, add_estimate, only_a_warning
from hftrain.traits import Traits

_MOST_CONFUSED = 10


def estimate_of(
    trainer: Any, scores: dict[str, Any], metrics: ReplyMetrics | None, replies: Sequence[Reply], held_out: int
) -> Estimate | None:
    """Of the evaluation that the Trainer has just made. It needs no other rank."""
    with only_a_warning("This evaluation's confidence interval"):
        return _estimate(trainer, scores, metrics, replies, held_out)
    return None


def _estimate(
    trainer: Any, scores: dict[str, Any], metrics: ReplyMetrics | None, replies: Sequence[Reply], held_out: int
) -> Estimate | None:
    headline = metrics.headline(replies) if metrics and replies else None
    headline = headline or (trainer.headline(scores, held_out) if isinstance(trainer, Traits) else None)
    headline = headline or Headline("loss", False, held_out)
    value = scores.get(f"eval_{headline.metric}")
    if value is None or not math.isfinite(value):
        return None
    estimate = Estimate(
        metric=headline.metric,
        greater_is_better=headline.greater_is_better,
        value=float(value),
        count=headline.count,
        is_share=headline.is_share,
        without_part=_without_each_part(headline.score, headline.count),
        standard_error=headline.standard_error,
        baseline=None,
    )
    if baseline := headline.baseline:
        by_part = _without_each_part(baseline.score, headline.count)
        estimate["baseline"] = {"name": baseline.name, "value": baseline.value, "without_part": by_part}
    if headline.starts_tied:
        estimate["starts_tied"] = True
    if headline.classes:
        totals = Counter(true for true, _ in headline.classes)
        mistakes = Counter(pair for pair in sorted(headline.classes) if pair[0] != pair[1])
        wrong = Counter(true for true, _ in mistakes.elements())
        estimate["classes"] = {name: [total, total - wrong[name]] for name, total in sorted(totals.items())}
        estimate["confused"] = [[*pair, count] for pair, count in mistakes.most_common(_MOST_CONFUSED)]
    if metrics and replies:
        estimate["unfinished"] = metrics.unfinished(replies)
    return estimate


def _without_each_part(score: Callable[[Sequence[int]], float] | None, count: int) -> list[float]:
    """A jackknife. It suits any measure, and two evaluations' values differ by part as their examples do."""
    if not score or count < PARTS:
        return []
    parts = np.random.default_rng(0).permutation(count) % PARTS  # A file's rows may take turns by class.
    values = [float(score(np.flatnonzero(parts != part).tolist())) for part in range(PARTS)]
    return values if all(map(math.isfinite, values)) else []


class KeepEstimates(TrainerCallback):
    """Add it after the callback that scores the replies."""

    def __init__(self, trainer: Any, metrics: ReplyMetrics | None, held_out: int) -> None:
        self.trainer, self.metrics, self.held_out = trainer, metrics, held_out

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **kwargs: Any) -> None:
        replies = self.metrics.latest if self.metrics else []
        if state.is_world_process_zero and (
            estimate := estimate_of(self.trainer, metrics, self.metrics, replies, self.held_out)
        ):
            add_estimate(Path(args.output_dir), estimate | {"step": state.global_step})
