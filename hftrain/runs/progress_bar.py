"""Show how training goes: a live bar in a terminal or a notebook, and one plain line per log event anywhere else."""

import logging
import time
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from transformers import TrainerCallback

from hftrain.console import IN_NOTEBOOK, console, log
from hftrain.notebook import NotebookBar
from hftrain.runs.quality import quality_scores


class ProgressReport(TrainerCallback):
    def __init__(self) -> None:
        self.bar: Progress | NotebookBar | None = None
        self.figures: list[str] = []
        self.first_step, self.began = 0, time.monotonic()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.first_step = state.global_step
        if IN_NOTEBOOK:
            self.bar = NotebookBar(state.max_steps, done=state.global_step)
        elif console.is_terminal and not console.is_dumb_terminal:
            columns = MofNCompleteColumn(), BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
            self.bar = Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False)
            self.task = self.bar.add_task("", total=state.max_steps, completed=state.global_step)
            self.bar.start()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == self.first_step:
            self.began = time.monotonic()  # The evaluation before training says nothing of a step's pace.

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if isinstance(self.bar, NotebookBar):
            self.bar.update(state.global_step, self._status(state))
        elif self.bar:
            self.bar.update(self.task, completed=state.global_step, description=self._status(state))

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        place = f"step {state.global_step}/{state.max_steps}"
        if "loss" in logs:
            self.figures = [f"loss {logs['loss']:.4f}"]
            if logs.get("reward") is not None:
                self.figures.append(f"reward {logs['reward']:.3f}")
            if "completions/mean_length" in logs:
                self.figures.append(f"length {logs['completions/mean_length']:.1f}")
            if "learning_rate" in logs:
                self.figures.append(f"lr {logs['learning_rate']:.2e}")
            if "tokens_per_second" in logs:
                self.figures.append(f"{logs['tokens_per_second']:,.0f} tokens/s")
            log.log(logging.DEBUG if self.bar else logging.INFO, "%s  %s", place, self._status(state))
            self.on_step_end(args, state, control)
        scores = [f"{name} {value:z.4f}" for name, value in quality_scores(logs).items()]
        if scores:
            log.info("%s  %s", place, "  ".join(scores))

    def _status(self, state: Any) -> str:
        pace = (time.monotonic() - self.began) / max(state.global_step - self.first_step, 1)
        left = timedelta(seconds=round(pace * (state.max_steps - state.global_step)))
        return "  ".join([*self.figures, f"{left} left"])

    def close(self) -> None:
        if self.bar:
            self.bar.stop()
