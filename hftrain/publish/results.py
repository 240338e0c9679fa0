"""The card's results, as Markdown: the before/after table, the loss curve and, on request, samples."""

import re
import string
from pathlib import Path
from typing import Any

from hftrain.publish.model_files import read_json
from hftrain.reports.chart import line_chart
from hftrain.runs.folder import is_run, read_metrics, read_state
from hftrain.runs.quality import EVALUATION, quality_scores

MAX_SAMPLES = 5


def as_text(value: object) -> str:
    """Markdown that shows this value literally, on one line, also inside a table."""
    special = re.escape("".join(sorted(set(string.punctuation) - set(",.-/=%'\"?;+"))))
    # An underscore between two letters or digits has no meaning in Markdown.
    escaped = re.sub(rf"(?!(?<=[^\W_])_[^\W_])[{special}]", lambda match: f"&#{ord(match[0])};", str(value))
    return "<br>".join(escaped.splitlines())


def training_results(folder: Path, run_dir: Path, step: int | None) -> str:
    """From metrics.jsonl, for the weights of `step`. Writes loss.svg into the folder."""
    rows = read_metrics(run_dir)
    before = {key: value for row in rows if row["step"] == 0 for key, value in _scores(row).items()}
    if is_run(run_dir) and 0 < read_state(run_dir).get("scores_since", 0) < (step or 0):
        before = {}  # It was scored in another way.
    after = {key: value for row in rows if row["step"] == step for key, value in _scores(row).items()}
    curves = {
        label: [(row["step"], row[key]) for row in rows if isinstance(row.get(key), int | float)]
        for label, key in (("training", "loss"), ("held-out", "eval_loss"))
    }
    if any(curves.values()):
        exported = [step] if step is not None and step < rows[-1]["step"] else []
        (folder / "loss.svg").write_text(line_chart(curves, "Loss", exported), encoding="utf-8")
    if after:
        return "On held-out data:\n\n" + _table(before, after)
    losses = [point for point in curves["training"] if step is None or point[0] <= step]
    if not losses:
        return "No loss was logged."
    (first_step, first), (last_step, last) = losses[0], losses[-1]
    return (
        f"The training loss went from {first:.4g} at step {first_step} to {last:.4g} at step {last_step}. "
        "These weights were not scored on held-out data."
    )


def evaluation_results(run_dir: Path, with_samples: bool) -> str | None:
    """From `hftrain evaluate`, if it has run."""
    if not (evaluation := read_json(run_dir / EVALUATION)):
        return None
    text = "On held-out data:\n\n" + _table(_scores(evaluation.get("base") or {}), _scores(evaluation))
    if with_samples and evaluation.get("samples"):
        columns = {"Prompt": "prompt", "Reference": "reference", "Before": "base_reply", "After": "reply"}
        rows = [[_sample_text(sample.get(key)) for key in columns.values()] for sample in evaluation["samples"]]
        text += "\n\n" + table(list(columns), rows[:MAX_SAMPLES])
    return text


def table(header: list[str], rows: list[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *([as_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _table(before: dict[str, float], after: dict[str, float]) -> str:
    if not before.keys() & after.keys():
        return table(["Metric", "After"], [[name, f"{value:.4g}"] for name, value in after.items()])
    rows = [[name, f"{before[name]:.4g}" if name in before else "", f"{value:.4g}"] for name, value in after.items()]
    return table(["Metric", "Before", "After"], rows)


def _scores(values: dict[str, Any]) -> dict[str, float]:
    return {name.removeprefix("eval_"): value for name, value in quality_scores(values).items()}


def _sample_text(value: Any) -> str:
    text = "" if value is None else str(value)
    return text if len(text) <= 400 else text[:400] + "…"
