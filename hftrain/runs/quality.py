"""The file that `hftrain evaluate` writes, and which logged values say something about the model."""

from typing import Any

EVALUATION = "evaluation.json"
OTHER_EVALUATIONS = "evaluations"
SAMPLES = "samples.json"
"""Of a method that samples while it trains: some completions of its first generation, and of its latest."""
_NOT_QUALITY = ("_runtime", "_per_second", "_preparation_time", "_num_tokens")


def watched_metric(args: Any) -> str:
    """The logged name of the metric that picks the best checkpoint."""
    return f"eval_{(args.metric_for_best_model or 'loss').removeprefix('eval_')}"


def quality_scores(values: dict[str, Any]) -> dict[str, float]:
    return {
        name: value
        for name, value in values.items()
        if name.startswith("eval_") and not name.endswith(_NOT_QUALITY) and isinstance(value, int | float)
    }
