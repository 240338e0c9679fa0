"""metrics.jsonl, and the figures that sum a run up."""

import json
import math
import shutil
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from hftrain.console import log
from hftrain.runs import checkpoints, checksums
from hftrain.runs.folder import METRICS, read_metrics, write_text
from hftrain.runs.review import ESTIMATES
from hftrain.runs.stored import Manifest

EARLIER = "earlier_"
"""Marks the scores in Trainer's log history that later ones cannot be compared with."""


class MetricsLog(TrainerCallback):
    def __init__(self, folder: Path, elapsed: float) -> None:
        self.path = folder / METRICS
        self._before = elapsed
        self._began: float | None = None

    @property
    def elapsed(self) -> float:
        """Seconds of training over all starts."""
        return round(self._before + (time.monotonic() - self._began if self._began else 0.0), 3)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._began = time.monotonic()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        # Trainer's closing figures cover the last start alone; `summarize` gives them for the whole run.
        if state.is_world_process_zero and "train_runtime" not in logs:
            row = {"step": state.global_step, "elapsed": self.elapsed}
            row |= {name: _plain(value) for name, value in logs.items() if name not in row}
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(row, default=str) + "\n")


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value  # JSON has no NaN.


def log_mark(folder: Path) -> dict[str, Any]:
    """For a manifest, so that `repair_log` can tell later whether the log up to there has changed."""
    rows = read_metrics(folder)
    return {"rows": len(rows), "checksum": checksums.of_value(rows)}


def rewind_log(folder: Path, checkpoint: Path | None, manifest: Manifest) -> None:
    """Give `folder` the log as it was at the checkpoint, without what a killed start wrote after that."""
    if checkpoint and checkpoint.parent != folder and checkpoint.with_name(ESTIMATES).is_file():
        shutil.copyfile(checkpoint.with_name(ESTIMATES), folder / ESTIMATES)
    if not checkpoint:
        _write_log(folder, [])
    elif not repair_log(folder, checkpoint, manifest):
        # The later rows have no checksum, so a damaged `step` could keep one. The manifest's count is safe.
        count = manifest["log"]["rows"] if "log" in manifest and not manifest["last"] else None
        _write_log(folder, [row for row in read_metrics(checkpoint.parent)[:count] if row["step"] <= manifest["step"]])


def repair_log(folder: Path, checkpoint: Path, manifest: Manifest) -> bool:
    """If the log beside the checkpoint is damaged, give `folder` the checkpoint's own copy. Returns whether it did."""
    rows, mark = read_metrics(checkpoint.parent), manifest.get("log")
    if not mark or mark["checksum"] == checksums.of_value(rows[: mark["rows"]]):
        return False
    if checkpoints.why_broken(checkpoint):
        log.warning("%s has changed since it was written, and no copy is left.", checkpoint.with_name(METRICS))
        return False
    times = {row["step"]: row.get("elapsed") for row in rows}  # The copy has none.
    rebuilt, elapsed = [], 0.0
    for row in json.loads((checkpoint / "trainer_state.json").read_bytes())["log_history"]:
        elapsed = times.get(row["step"]) or elapsed
        values = {name.removeprefix(EARLIER): _plain(value) for name, value in row.items()}
        rebuilt.append({"step": row["step"], "elapsed": elapsed} | values)
    if rebuilt == rows[: len(rebuilt)]:  # An earlier start has rebuilt it.
        return False
    log.warning("%s is damaged or missing, so the copy in %s is used.", checkpoint.with_name(METRICS), checkpoint.name)
    if (folder / METRICS).exists():
        checkpoints.set_aside(folder / METRICS)
    _write_log(folder, rebuilt)
    return True


def _write_log(folder: Path, rows: list[dict[str, Any]]) -> None:
    write_text(folder / METRICS, "".join(json.dumps(row) + "\n" for row in rows))


def summarize(rows: list[dict[str, Any]], final_step: int, scores_since: int = 0) -> dict[str, float]:
    """The last value of each metric, with evaluation as of the final checkpoint, and the mean training loss."""
    metrics: dict[str, float] = {}
    loss_sum, logged_step = 0.0, 0
    for row in rows:
        is_current = row["step"] <= final_step and (not scores_since or row["step"] > scores_since)
        for name, value in row.items():
            if isinstance(value, int | float) and (is_current or not name.startswith("eval_")):
                metrics[name] = value
        if row.get("loss") is not None:
            loss_sum += row["loss"] * (row["step"] - logged_step)
            logged_step = row["step"]
    return metrics | ({"train_loss": loss_sum / logged_step} if logged_step else {})
