"""A run's held-out scores before and after training, and its curves, as the card and the report show them."""

from typing import Any

from hftrain.runs.quality import quality_scores
from hftrain.runs.stored import RunJson

Scores = dict[str, float]


def evaluated_scores(evaluation: dict[str, Any]) -> tuple[Scores, Scores]:
    """The base model's and the trained one's, from the file that `hftrain evaluate` writes."""
    return quality_scores(evaluation.get("base") or {}), quality_scores(evaluation)


def logged_scores(rows: list[dict[str, Any]], step: int | None, state: RunJson) -> tuple[Scores, Scores]:
    """Those of step 0 and of `step`, from metrics.jsonl. Step 0 is left out if the evaluation changed in between."""

    def logged_at(step: int | None) -> Scores:
        return {name: value for row in rows if row["step"] == step for name, value in quality_scores(row).items()}

    has_changed = 0 < state.get("scores_since", 0) < (step or 0)
    return {} if has_changed else logged_at(0), logged_at(step)


def curve(rows: list[dict[str, Any]], key: str) -> list[tuple[float, float]]:
    return [(row["step"], row[key]) for row in rows if isinstance(row.get(key), int | float)]
