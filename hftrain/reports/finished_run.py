"""What the folder of a finished run says about it, and the commands that start from it."""

import math
import os.path
import shlex
from pathlib import Path
from statistics import fmean
from typing import Any

from hftrain.config.identity import flatten
from hftrain.reports.before_after import curve
from hftrain.reports.standing import Standing
from hftrain.runs.evaluations import read_evaluations
from hftrain.runs.folder import CONFIG, read_config, read_metrics, read_state
from hftrain.runs.quality import quality_scores
from hftrain.runs.review import Estimate, Review, Unfinished, read_estimates, read_review


class FinishedRun:
    def __init__(self, folder: Path) -> None:
        self.folder, self.state, self.rows = folder, read_state(folder), read_metrics(folder)
        self.settings, self.data = flatten(read_config(folder)), self.state.get("data", {})
        self.last_step, since = self.state["step"], self.state.get("scores_since", 0)
        self.final_step = int(str(self.state["final_checkpoint"]).rpartition("-")[2])
        self.review: Review = read_review(folder, self.last_step)
        self.estimates = {
            step: each
            for step, each in self._estimates().items()
            if step <= self.last_step and (not since or step > since)
        }
        self.losses = [loss for _, loss in curve(self.rows, "loss")]
        self.trained_on, self.held_out = self.data.get("eval_overlap"), self.data.get("eval_examples", 0)
        self.standing = None
        if after := self.estimates.get(self.final_step):
            self.estimates = {step: each for step, each in self.estimates.items() if each["metric"] == after["metric"]}
            self.standing = Standing(after, self.estimates.get(0))
        self.is_from_evaluate = False
        if self.needs_more_held_out or 0 not in self.estimates:
            self._take_later_evaluation()

    def _estimates(self) -> dict[int, Estimate]:
        """A run of an earlier release has only its logged losses."""
        plain = {"is_share": False, "without_part": [], "standard_error": None, "baseline": None}
        plain |= {"metric": "loss", "greater_is_better": False, "count": self.data.get("eval_examples", 0)}
        logged: Any = {step: plain | {"value": loss} for step, loss in curve(self.rows, "eval_loss")}
        return read_estimates(self.folder, self.rows) or logged

    def _take_later_evaluation(self) -> None:
        for evaluation in read_evaluations(self.folder)[:1]:
            if evaluation.get("estimate"):
                self.standing = Standing(evaluation["estimate"], evaluation.get("base_estimate"))
                self.trained_on, self.is_from_evaluate = evaluation["data"].get("trained_on"), True
                self.held_out = evaluation["data"]["examples"]

    @property
    def unfinished(self) -> Unfinished | None:
        return (self.standing.after.get("unfinished") if self.standing else None) or self.review.get("unfinished")

    @property
    def has_held_out_rows(self) -> bool:
        return bool(self.data.get("eval_examples")) or any(map(quality_scores, self.rows))

    @property
    def is_flattered(self) -> bool:
        return bool(self.standing and self.trained_on and self.trained_on >= 0.5 * self.held_out)

    @property
    def is_unclear(self) -> bool:
        """It looks better, but not clearly so. The best of many scores may by luck, so the last must too."""
        if not (self.standing and self.standing.lead and not self.standing.lead.sign and self.standing.looks_better):
            return False
        return self.is_from_evaluate or Standing(self.estimates[max(self.estimates)], self.standing.before).looks_better

    @property
    def needs_more_held_out(self) -> bool:
        return not self.standing or self.standing.has_too_few or self.is_unclear or self.is_flattered

    @property
    def loss_has_fallen(self) -> bool | None:
        """None where the training loss says nothing, as GRPO's does not."""
        if len(self.losses) < 2 or curve(self.rows, "reward"):
            return None
        return fmean(self.losses[-math.ceil(len(self.losses) / 10) :]) < 0.9 * self.losses[0]

    @property
    def loss_is_flat(self) -> bool:
        """The first loss is that of one batch, so the run's two halves must agree."""
        half = len(self.losses) // 2
        return self.loss_has_fallen is False and fmean(self.losses[half:]) >= 0.99 * fmean(self.losses[:half])

    def again(self, *changes: str, is_new: bool = True) -> str:
        """The command for this run with other settings: in a folder of its own, or else to continue it."""
        settings, engine, ranks = self.settings, self.state.get("engine"), self.state.get("world_size", 1)
        folder, words = str(self.folder), list(changes)
        for number in range(2, 1000) if is_new else ():
            if not os.path.lexists(folder := f"{self.folder}-{number}"):
                break
        if is_new and settings.get("resume_from") and settings.get("resume_mode") != "weights":
            words += ["resume_from=null", "resume_mode=continue"]
        if is_new and settings.get("hub.repo"):  # A trial must not replace the published model.
            words.append("hub.repo=null")
        if not is_new and settings.get("resume") == "never":
            words.append("resume=auto")
        words.append(f"output_dir={folder}")
        if any(key.endswith("_target_") and str(value).startswith("__main__.") for key, value in settings.items()):
            return f"# In your call of hftrain.train, set {shlex.join(words)}"  # It was given functions.
        launcher = ["hftrain"]
        if ranks > 1 or engine in ("deepspeed", "fsdp"):
            is_by_file = engine in ("deepspeed", "fsdp") and not settings.get(f"args.{engine}")
            file = ["--config_file", "THE_SAME_FILE"] * is_by_file
            launcher = ["accelerate", "launch", *file, "--num_processes", str(ranks), "-m", "hftrain"]
        return shlex.join([*launcher, str(self.folder / CONFIG), *words])

    def command(self, name: str, *more: str) -> str:
        return shlex.join(["hftrain", name, str(self.folder), *more])

    def length(self, factor: float) -> str:
        """The setting for so many times the steps that were taken, which may be fewer than were planned."""
        if (self.settings.get("args.max_steps") or 0) > 0:
            return f"args.max_steps={math.ceil(self.last_step * factor)}"
        taken = self.last_step / self.state.get("max_steps", self.last_step)
        epochs = self.settings.get("args.num_train_epochs", 3) * taken * factor
        return f"args.num_train_epochs={round(epochs) if epochs > 1 else round(epochs, 3)}"

    def has(self, key: str) -> bool:
        return any(value for name, value in self.settings.items() if name == key or name.startswith(f"{key}."))
