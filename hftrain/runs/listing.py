"""Compare the runs under a folder."""

import json
import os
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from hftrain.config.evaluation import is_an_error
from hftrain.config.identity import flatten
from hftrain.console import log
from hftrain.errors import UserError, did_you_mean
from hftrain.runs.folder import STATE, is_live, read_config, read_metrics, read_state
from hftrain.runs.secrets import redact

_NOT_COMPARED = ("output_dir", "resume", "accept_changes", "time_limit", "tracking.", "slurm.")
_LOWER_IS_BETTER = ("loss", "perplexity", "error")


def list_runs(root: Path, metric: str | None = None) -> list[dict[str, Any]]:
    return rank_runs(find_runs(root), metric)


def rank_runs(folders: list[Path], metric: str | None = None) -> list[dict[str, Any]]:
    """One entry per run, best first. A run that cannot be read is listed as unreadable, with a warning."""
    runs, unreadable = [], []
    for folder in folders:
        try:
            runs.append((folder, read_state(folder), flatten(redact(read_config(folder))), read_metrics(folder)))
        except UserError as error:
            log.warning("%s", error)
            unreadable.append({"run": str(folder), "status": "unreadable"})
    configs = [config for _, _, config, _ in runs]
    logged = {name for *_, rows in runs for row in rows for name in row}
    if metric and metric not in logged:
        raise UserError(f"No run has logged '{metric}'.{did_you_mean(metric, logged)} Choose from: {sorted(logged)}")
    metric = metric or _default_metric(configs, logged)
    sign = -1 if _greater_is_better(metric, configs) else 1
    differing = [
        key
        for key in dict.fromkeys(key for config in configs for key in config)
        if not key.startswith(_NOT_COMPARED) and any(config.get(key) != configs[0].get(key) for config in configs)
    ]
    entries: list[dict[str, Any]] = []
    for folder, state, config, rows in runs:
        scored = [row for row in rows if isinstance(row.get(metric), int | float) and row["step"]]
        if metric.startswith("eval_"):
            scored = [row for row in scored if row["step"] > state.get("scores_since", 0)]
        in_order = scored if config.get("evaluation.patience") else scored[::-1]  # Ties go as they do in the run.
        best = min(in_order, key=lambda row: sign * row[metric], default={})
        status = state.get("status")
        entries.append(
            {
                "run": str(folder),
                "status": "killed" if status == "running" and not is_live(folder) else status,
                "step": max(state["step"], rows[-1]["step"] if rows else 0),
                "max_steps": state.get("max_steps"),
                "metric": metric,
                "best": best.get(metric),
                "best_step": best.get("step"),
                "settings": {key: config.get(key) for key in differing},
            }
        )
    return sorted(entries, key=lambda entry: (entry["best"] is None, sign * (entry["best"] or 0))) + unreadable


def find_runs(root: Path) -> list[Path]:
    found = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "checkpoint-")))
        if STATE in names:
            found.append(Path(folder))
    return found


def _chosen_metric(config: dict[str, Any]) -> str | None:
    name = config.get("args.metric_for_best_model")
    return name and f"eval_{name.removeprefix('eval_')}"


def _default_metric(configs: list[dict[str, Any]], logged: set[str]) -> str:
    optimized = [config.get("optimized_metrics") for config in configs]
    candidates = [*(names[0] if isinstance(names, list) and names else names or None for names in optimized)]
    candidates += [*map(_chosen_metric, configs), "eval_reward", "eval_loss", "reward"]  # GRPO's loss says nothing.
    return next((name for name in candidates if name in logged), "loss")


def _greater_is_better(metric: str, configs: list[dict[str, Any]]) -> bool:
    for config in configs:
        if _chosen_metric(config) == metric and config.get("args.greater_is_better") is not None:
            return bool(config["args.greater_is_better"])
    return not (metric.endswith(_LOWER_IS_BETTER) or is_an_error(metric))


def print_runs(entries: list[dict[str, Any]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in ("run", "status", "step", f"best {entries[0].get('metric', '')}", "settings that differ"):
        table.add_column(heading, overflow="fold")
    for entry in entries:
        step = f"{entry['step']}/{entry['max_steps'] or '?'}" if "step" in entry else ""
        best = f"{entry['best']:.4f} (step {entry['best_step']})" if entry.get("best") is not None else "-"
        settings = [
            f"{key}={value if isinstance(value, str) else json.dumps(value)}"
            for key, value in entry.get("settings", {}).items()
            if value is not None
        ]
        table.add_row(entry["run"], entry["status"], step, best, " ".join(settings))
    output = Console(markup=False, emoji=False, highlight=False)
    if not output.is_terminal:
        output.width = 10_000  # One run a line, for grep.
    with output.capture() as captured:
        output.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
