"""metrics.jsonl, and the figures that sum a run up."""

import json
import math
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from hftrain.runs.folder import METRICS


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


def summarize(rows: list[dict[str, Any]], final_step: int) -> dict[str, float]:
    """The last value of each metric, with evaluation as of the final checkpoint, and the mean training loss."""
    metrics: dict[str, float] = {}
    loss_sum, logged_step = 0.0, 0
    for row in rows:
        for name, value in row.items():
            if isinstance(value, int | float) and not (name.startswith("eval_") and row["step"] > final_step):
                metrics[name] = value
        if row.get("loss") is not None:
            loss_sum += row["loss"] * (row["step"] - logged_step)
            logged_step = row["step"]
    return metrics | ({"train_loss": loss_sum / logged_step} if logged_step else {})
