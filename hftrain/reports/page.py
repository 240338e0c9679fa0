"""One self-contained HTML page about one run, or about several side by side."""

import json
import os.path
import re
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import jinja2

from hftrain.config.identity import flatten
from hftrain.console import log
from hftrain.reports.before_after import Scores, curve, evaluated_scores, logged_scores
from hftrain.reports.chart import line_chart
from hftrain.reports.finished_run import FinishedRun
from hftrain.reports.gallery import preview_tag
from hftrain.reports.marked_text import colour_number, pieces
from hftrain.reports.verdict import Verdict, verdict_of
from hftrain.rows.reasons import count_lines
from hftrain.runs.evaluations import read_evaluations
from hftrain.runs.folder import is_live, read_config, read_metrics, read_state
from hftrain.runs.listing import rank_runs
from hftrain.runs.quality import SAMPLES, quality_scores
from hftrain.runs.review import Review
from hftrain.runs.secrets import redact
from hftrain.runs.stored import RunJson

_TRAINING_CURVES = {
    "reward": "Reward",
    "loss": "Training loss",
    "eval_loss": "Held-out loss",
    "learning_rate": "Learning rate",
    "tokens_per_second": "Tokens per second",
    "grad_norm": "Gradient norm",
    "completions/mean_length": "Tokens in a completion",
    "completions/clipped_ratio": "Share of completions that are cut off",
    "frac_reward_zero_std": "Share of prompts whose rewards are all alike",
}
_ONE_REWARD = re.compile(r"rewards/(.+)/mean")
_MAIN_SETTINGS = ("model.name", "method.name", "peft.name", "train_batch_size", "args.learning_rate")
_CHOSEN_SETTINGS = ("args.num_train_epochs", "args.warmup_steps")
# Left out even where runs differ: hooks and trackers often hold private addresses.
_UNSHOWN_SETTINGS = ("output_dir", "hooks.", "tracking.", "slurm.")


@dataclass
class RunView:
    """What the page shows of one run: run.json, config.yaml, metrics.jsonl and evaluation.json."""

    name: str
    state: RunJson
    settings: dict[str, Any]
    rows: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]
    sampled: list[dict[str, Any]] = field(default_factory=list)
    verdict: Verdict | None = None
    review: Review = field(default_factory=Review)
    estimate: Any = None
    """Of the final weights."""

    @property
    def evaluation(self) -> dict[str, Any]:
        return self.evaluations[0] if self.evaluations else {}

    @property
    def restarts(self) -> list[int]:
        return [start["step"] for start in self.state.get("starts", [])[1:]]

    @property
    def scored_step(self) -> int:
        """The step of the final weights or, until there are some, of the last evaluation."""
        if final := self.state.get("final_checkpoint"):
            return int(final.rpartition("-")[2])
        return max((row["step"] for row in self.rows if quality_scores(row)), default=0)

    def before_and_after(self) -> tuple[Scores, Scores]:
        if self.evaluation:
            return evaluated_scores(self.evaluation)
        return logged_scores(self.rows, self.scored_step or None, self.state)


def render_report(folders: list[Path]) -> str:
    paths = [folder.resolve() for folder in folders]
    parent = os.path.commonpath([path.parent for path in paths])
    runs = [_read(path, str(path.relative_to(parent))) for path in paths]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": _number, "clip": _clip, "duration": _duration, "colour": colour_number}
    template = environment.from_string(Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8"))
    scores = [run.before_and_after() for run in runs]
    page = template.render(
        runs=runs,
        settings=_settings(runs),
        scores=scores,
        ranking=[entry | {"run": os.path.relpath(entry["run"], parent)} for entry in rank_runs(paths)],
        evaluated_scores=evaluated_scores,
        metrics=list({name: None for before, after in scores for name in before | after}),
        charts=_charts(runs),
        count_lines=count_lines,
        pieces=pieces,
        preview_tag=preview_tag,
    )
    return page.encode("utf-8", errors="replace").decode()  # JSON can hold lone surrogates; UTF-8 cannot.


def _read(folder: Path, name: str) -> RunView:
    state = read_state(folder)
    if state.get("status") == "running" and not is_live(folder):
        state["status"] = "killed"
    if not (evaluations := read_evaluations(folder)):
        log.info("For sample replies and the worst examples of %s, run 'hftrain evaluate' on it first.", name)
    rows = read_metrics(folder)
    for before, row in pairwise(row for row in rows if "num_tokens" in row):  # TRL logs only the running total.
        if (seconds := row["elapsed"] - before["elapsed"]) > 0:
            row.setdefault("tokens_per_second", (row["num_tokens"] - before["num_tokens"]) / seconds)
    view = RunView(name, state, flatten(redact(read_config(folder))), rows, evaluations, _sampled(folder))
    if state.get("final_checkpoint"):
        run = FinishedRun(Path(os.path.relpath(folder)) if folder.is_relative_to(Path.cwd()) else folder)
        view.verdict, view.review, view.estimate = verdict_of(run), run.review, run.standing and run.standing.after
    return view


def _sampled(folder: Path) -> list[dict[str, Any]]:
    try:
        saved = json.loads((folder / SAMPLES).read_bytes())
        return [each for each in saved if each["best"].keys() == each["worst"].keys() == {"text", "reward"}]
    except FileNotFoundError:
        return []
    except (ValueError, TypeError, KeyError, AttributeError):
        log.warning("%s is damaged, so it is left out.", folder / SAMPLES)
        return []


def _settings(runs: list[RunView]) -> list[str]:
    """The main keys, and those in which the runs differ."""
    keys = {key: None for run in runs for key in run.settings if not key.startswith(_UNSHOWN_SETTINGS)}
    differing = [key for key in keys if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)]
    return list(dict.fromkeys([*_MAIN_SETTINGS, *(key for key in _CHOSEN_SETTINGS if key in keys), *differing]))


def _charts(runs: list[RunView]) -> list[str]:
    others = {name: name for run in runs for row in run.rows for name in quality_scores(row)}
    rewards = {
        key: f"Reward: {found[1]}"
        for run in runs
        for row in run.rows
        for key in row
        if (found := _ONE_REWARD.fullmatch(key))
    }
    first = {"reward": "Reward"} | (rewards if len(rewards) > 1 else {})
    titles = first | dict.fromkeys(("loss", "eval_loss"), "") | others | _TRAINING_CURVES  # In the page's order.
    summaries = [run.state.get("data", {}) for run in runs]
    if all(data.get("eval_overlap", 0) == data.get("eval_examples") for data in summaries):
        titles["eval_loss"] = "Evaluation loss, on rows that are trained on"
    marks = sorted({step for run in runs for step in run.restarts})
    charts = []
    for key, title in titles.items():
        series = {run.name: curve(run.rows, key) for run in runs}
        if any(series.values()):
            charts.append(line_chart(series, title, marks))
    return charts


def _number(value: Any) -> str:
    if not isinstance(value, int | float):
        return "–"
    return f"{value:,}" if isinstance(value, int) else f"{value:z.4f}"


def _duration(seconds: float | None) -> str:
    minutes, rest = divmod(round(seconds or 0), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def _clip(value: Any, length: int = 2000) -> str:
    """Both ends of a long text, since a prompt's question and a reply's result come last."""
    text = "–" if value is None else str(value)
    return text if len(text) <= length else f"{text[: length // 2]} … {text[-length // 2 :]}"
