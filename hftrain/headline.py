"""The one measure by which an evaluation is summed up, in a form that lets its uncertainty be found."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple


class Baseline(NamedTuple):
    """What can be had without a model."""

    name: str
    """Words that follow "better than"."""
    value: float
    score: Callable[[Sequence[int]], float] | None = None
    """As `Headline.score`, if the value depends on the examples."""


@dataclass
class Headline:
    metric: str
    """As it is logged, without `eval_`."""
    greater_is_better: bool
    count: int
    """Of the things that are scored, which are taken to be independent."""
    score: Callable[[Sequence[int]], float] | None = None
    """The measure of some of them, by their positions. Each has the same position in every evaluation."""
    standard_error: float | None = None
    """For a Trainer that keeps no single results."""
    is_share: bool = False
    starts_tied: bool = False
    """It compares the model with its own start, so the untrained model's score means nothing."""
    baseline: Baseline | None = None
    classes: Sequence[tuple[str, str]] = ()
    """The true and the predicted class of each."""

    @classmethod
    def of_mean(cls, metric: str, values: Sequence[float], baseline: Baseline | None = None) -> "Headline":
        return cls(metric, True, len(values), lambda kept: fmean(values[at] for at in kept), baseline=baseline)

    @classmethod
    def of_measures(
        cls,
        metric: str,
        greater_is_better: bool,
        measures: Callable[[list[Any], list[Any]], dict[str, float]],
        outcomes: Sequence[tuple[Any, Any]],
        constant: tuple[str, Any] | None,
    ) -> "Headline":
        """From (answer, guess) pairs. `constant` is the baseline's name, and the one guess that it always makes."""

        def score(kept: Sequence[int]) -> float:
            return measures([outcomes[at][0] for at in kept], [outcomes[at][1] for at in kept])[metric]

        baseline = None
        if constant:

            def without_model(kept: Sequence[int]) -> float:
                return measures([outcomes[at][0] for at in kept], [constant[1]] * len(kept))[metric]

            baseline = Baseline(constant[0], without_model(range(len(outcomes))), without_model)
        return cls(metric, greater_is_better, len(outcomes), score, is_share=metric == "accuracy", baseline=baseline)


def commonest(answers: Sequence[Any], what: str) -> tuple[str, Any]:
    return f"always giving the commonest {what}", Counter(answers).most_common(1)[0][0]
