"""The card's results, as Markdown: the before/after table, the loss curve and, on request, samples."""

import re
import string
from pathlib import Path
from typing import Any

from hftrain.publish.model_files import read_json
from hftrain.reports.before_after import Scores, curve, evaluated_scores, logged_scores
from hftrain.reports.chart import line_chart
from hftrain.runs.folder import is_run, read_metrics, read_state
from hftrain.runs.quality import EVALUATION
from hftrain.runs.stored import RunJson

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
    state = read_state(run_dir) if is_run(run_dir) else RunJson()
    before, after = logged_scores(rows, step, state)
    curves = {"training": curve(rows, "loss"), "held-out": curve(rows, "eval_loss")}
    if any(curves.values()):
        exported = [step] if step is not None and step < rows[-1]["step"] else []
        (folder / "loss.svg").write_text(line_chart(curves, "Loss", exported), encoding="utf-8")
    if after:
        return _score_table(before, after, state.get("data", {}).get("eval_overlap"))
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
    text = _score_table(*evaluated_scores(evaluation), evaluation.get("data", {}).get("trained_on"))
    if with_samples and evaluation.get("samples"):
        columns = {"Prompt": "prompt", "Reference": "reference", "Before": "base_reply", "After": "reply"}
        rows = [[_sample_text(sample.get(key)) for key in columns.values()] for sample in evaluation["samples"]]
        text += "\n\n" + table(list(columns), rows[:MAX_SAMPLES])
    return text


def table(header: list[str], rows: list[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *([as_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _score_table(before: Scores, after: Scores, trained_on: int | None) -> str:
    columns = {"Before": before, "After": after} if before.keys() & after.keys() else {"After": after}
    rows = [
        [name.removeprefix("eval_"), *(f"{scores[name]:.4g}" if name in scores else "" for scores in columns.values())]
        for name in after
    ]
    data = f"data of which {trained_on:,} example(s) were trained on" if trained_on else "held-out data"
    return f"On {data}:\n\n" + table(["Metric", *columns], rows)


def _sample_text(value: Any) -> str:
    text = "" if value is None else str(value)
    return text if len(text) <= 400 else text[:400] + "…"
