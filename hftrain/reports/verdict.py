"""A few plain lines on how a run went, and the one thing to try next. docs/verdict.md has the rules."""

import math
import os.path
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from hftrain.config.identity import flatten
from hftrain.reports.before_after import curve
from hftrain.reports.intervals import gain
from hftrain.reports.standing import Standing, counted
from hftrain.runs.evaluations import read_evaluations
from hftrain.runs.folder import CONFIG, read_config, read_metrics, read_state
from hftrain.runs.review import Estimate, Review, Unfinished, read_estimates, read_review

Course = Literal["unknown", "harmed", "learnt nothing", "overfitted", "still improving", "levelled off"]
_FEW_STEPS = 100


@dataclass
class Verdict:
    course: Course = "unknown"
    lines: list[str] = field(default_factory=list)
    advice: str = ""
    command: str = ""

    def __str__(self) -> str:
        return "\n".join(["Verdict", *(f"  {line}" for line in (*self.lines, self.advice)), f"\n    {self.command}\n"])


class FinishedRun:
    """What the folder of a run that has finished training says about it."""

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
        self.trained_on = self.data.get("eval_overlap")
        self.standing = None
        if after := self.estimates.get(self.final_step):
            self.estimates = {step: each for step, each in self.estimates.items() if each["metric"] == after["metric"]}
            self.standing = Standing(after, self.estimates.get(0))
        if not (self.standing and self.standing.before):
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
                self.trained_on = evaluation["data"].get("trained_on")

    @property
    def unfinished(self) -> Unfinished | None:
        return (self.standing.after.get("unfinished") if self.standing else None) or self.review.get("unfinished")

    @property
    def is_flattered(self) -> bool:
        return bool(self.standing and (self.trained_on or 0) >= 0.5 * self.standing.after["count"])

    @property
    def loss_has_fallen(self) -> bool | None:
        """None where the training loss says nothing, as GRPO's does not."""
        if len(self.losses) < 2 or curve(self.rows, "reward"):
            return None
        return fmean(self.losses[-math.ceil(len(self.losses) / 10) :]) < 0.9 * self.losses[0]

    def again(self, *changes: str, is_new: bool = True) -> str:
        """The command for this run with other settings: in a folder of its own, or else to continue it."""
        launcher = ["accelerate", "launch", "-m", "hftrain"] if self.state.get("world_size", 1) > 1 else ["hftrain"]
        folder = str(self.folder)
        for number in range(2, 1000) if is_new else ():
            if not os.path.lexists(folder := f"{self.folder}-{number}"):
                break
        return shlex.join([*launcher, str(self.folder / CONFIG), *changes, f"output_dir={folder}"])

    def command(self, name: str, *more: str) -> str:
        return shlex.join(["hftrain", name, str(self.folder), *more])

    def length(self, factor: float) -> str:
        if self.settings.get("args.max_steps", 0) > 0:
            return f"args.max_steps={math.ceil(self.last_step * factor)}"
        epochs = self.settings.get("args.num_train_epochs", 3) * factor
        return f"args.num_train_epochs={round(epochs) if epochs > 1 else round(epochs, 3)}"


def verdict_of(run: FinishedRun) -> Verdict:
    standing, course = run.standing, _course(run)
    lines = standing.lines() if standing else ["No rows were held out, so nothing shows whether the model is better."]
    if standing and run.trained_on:
        some = "1 held-out example was" if run.trained_on == 1 else f"{run.trained_on:,} held-out examples were"
        lines.append(f"{some} also trained on, which flatters the score.")
    lines += filter(None, [_course_line(run, course), *_reply_lines(run), *_data_lines(run)])
    return Verdict(course, lines, *_next_step(run, course))


def _course(run: FinishedRun) -> Course:
    standing = run.standing
    over_before, over_baseline = (standing.over_before, standing.over_baseline) if standing else (None, None)
    if not standing or not (over_before or over_baseline):
        return "learnt nothing" if run.loss_has_fallen is False and run.last_step > 1 else "unknown"
    if run.is_flattered:
        return "unknown"
    trained = [each for step, each in run.estimates.items() if step]
    sign = 1 if standing.after["greater_is_better"] else -1
    best = max(trained, key=lambda each: sign * each["value"], default=None)
    has_got_worse = best and (fall := gain(best, trained[-1])) and fall.sign > 0
    was_good = best and standing.before and (rise := gain(best, standing.before)) and rise.sign > 0
    if has_got_worse and run.loss_has_fallen and (was_good or not standing.before):
        return "overfitted"
    if over_before and over_before.sign < 0:
        return "harmed"
    if over_baseline and over_baseline.sign <= 0 and not (over_before and over_before.sign > 0 and _is_rising(run)):
        return "learnt nothing"
    if over_before and not over_before.sign:  # A good start on few rows leaves little room for a clear gain.
        return "unknown" if run.loss_has_fallen and over_baseline else "learnt nothing"
    if len(trained) < 2:
        return "unknown"
    return "still improving" if _is_rising(run) else "levelled off"


def _is_rising(run: FinishedRun) -> bool:
    """The rate falls to zero, so every curve is flat at its very end. The last third must still show a real gain."""
    earlier = [each for step, each in run.estimates.items() if 0 < step <= 0.76 * run.last_step]
    if not earlier or not (last := run.estimates.get(run.last_step)) or run.final_step != run.last_step:
        return False
    sign = 1 if last["greater_is_better"] else -1
    before = max(earlier, key=lambda each: sign * each["value"])
    start = (last["baseline"] or next(iter(run.estimates.values())))["value"]
    is_large = abs(last["value"] - before["value"]) > 0.02 * abs(last["value"] - start)
    return bool(is_large and (late := gain(last, before)) and late.sign > 0)


def _best_step(run: FinishedRun) -> int:
    sign = 1 if run.estimates[max(run.estimates)]["greater_is_better"] else -1
    return max(filter(None, run.estimates), key=lambda step: (sign * run.estimates[step]["value"], step))


def _course_line(run: FinishedRun, course: Course) -> str:
    if course == "overfitted" and run.standing:
        best, last = _best_step(run), run.estimates[max(run.estimates)]["value"]
        kept = "That step's model is the result." if run.final_step == best else "The result is not that step's model."
        return f"It overfitted: the score was best at step {best:,}, and ended at {run.standing.shown(last)}. {kept}"
    if course == "learnt nothing" and run.standing and (lead := run.standing.over_baseline) and lead.sign > 0:
        return "Training added nothing to what the model could do at its start."
    if course == "learnt nothing" and run.loss_has_fallen:
        return "It learnt nothing that holds for other rows, although its training loss fell."
    return {
        "harmed": "Training made the model worse.",
        "learnt nothing": "It learnt nothing."
        if run.standing
        else "It learnt nothing: the training loss did not fall.",
        "still improving": "It was still improving at the end.",
        "levelled off": "It had levelled off, so more steps are unlikely to help.",
    }.get(course, "")


def _cut_completions(run: FinishedRun) -> float:
    shares = [share for _, share in curve(run.rows, "completions/clipped_ratio")]
    return fmean(shares[len(shares) // 2 :]) if shares else 0.0


def _reply_lines(run: FinishedRun) -> list[str]:
    lines = []
    if (cut := run.unfinished) and cut["count"]:
        some = f"{cut['count']:,} of {cut['of']:,} replies"
        if cut["limit"] <= cut["longest_reference"]:
            lines.append(
                f"{some} were cut off at {counted(cut['limit'], 'token')}, which is less than some answers need."
            )
        else:
            lines.append(f"{some} never stopped: they ran on to {cut['limit']:,} tokens.")
    elif cut:
        lines.append(f"All {cut['of']:,} replies that were tried stopped by themselves.")
    if (share := _cut_completions(run)) >= 0.1:
        lines.append(f"{share:.0%} of the completions in the second half of training were cut off.")
    if truncated := run.data.get("counts", {}).get("truncated"):
        lines.append(f"Rows cut short by data.max_length={run.data['max_length']}: {truncated:,}.")
    return lines


def _data_lines(run: FinishedRun) -> list[str]:
    lines, review = [], run.review
    if run.standing and (confused := run.standing.after.get("confused")) and confused[0][2] > 1:
        true, guess, count = confused[0]
        lines.append(f"Its commonest mistake is to take {true!r} for {guess!r} ({count:,} times).")
    if rows := review.get("suspects"):
        doubted = counted(review["suspect_count"], "training example")
        lines.append(f"{doubted} may be mislabelled; the likeliest is at {rows[0]['place']}.")
    if groups := review.get("contradictions"):
        places = " and ".join(row["place"] for row in groups[0][:2])
        lines.append(f"Rows contradict each other on {counted(run.data['contradictions'], 'input')}, as at {places}.")
    return lines


def _next_step(run: FinishedRun, course: Course) -> tuple[str, str]:
    """The first that applies."""
    return _mend_lengths(run) or _mend_training(run, course) or _mend_held_out(run) or _use_it(run)


def _mend_lengths(run: FinishedRun) -> tuple[str, str] | None:
    cut, examples = run.unfinished, run.data.get("examples", 0)
    if _cut_completions(run) >= 0.5:
        longer = 2 * run.settings.get("args.max_completion_length", 256)
        return "Next, give the completions more room:", run.again(f"args.max_completion_length={longer}")
    if run.data.get("counts", {}).get("truncated", 0) >= 0.2 * examples > 0 and run.settings.get("data.max_length"):
        return "Next, keep more of each row:", run.again("data.max_length=null")
    if cut and cut["count"] >= 0.2 * cut["of"] and cut["limit"] <= cut["longest_reference"]:
        return "Next, score whole replies:", run.command("evaluate", "evaluation.max_new_tokens=null")
    return None


def _mend_training(run: FinishedRun, course: Course) -> tuple[str, str] | None:
    rate, usual = run.settings.get("args.learning_rate"), run.review.get("usual_learning_rate")
    has_failed, cut = course in ("harmed", "learnt nothing"), run.unfinished
    if (has_failed or course == "still improving") and rate is not None and usual and not usual / 4 < rate < 4 * usual:
        return "Next, try the rate that suits this model:", run.again(f"args.learning_rate={usual:g}")
    if course == "learnt nothing" and run.loss_has_fallen:
        return "Next, check that each row's answer belongs to its input:", shlex.join(
            ["hftrain", "inspect", str(run.folder / CONFIG)]
        )
    if course == "harmed" and rate:
        return "Next, try a lower rate:", run.again(f"args.learning_rate={rate / 4:.2g}")
    if has_failed and run.last_step < _FEW_STEPS:
        return "Next, give it more steps:", run.again(run.length(_FEW_STEPS / run.last_step + 1))
    if has_failed and rate:
        return "Next, try a higher rate:", run.again(f"args.learning_rate={rate * 3:.2g}")
    if course == "overfitted" and run.final_step != _best_step(run):
        return "Next, train for less long:", run.again(run.length(_best_step(run) / run.last_step))
    if course == "still improving" or (cut and cut["count"] >= 0.2 * cut["of"]):
        return "Next, train on for as long again:", run.again(run.length(2), is_new=False)
    return None


def _mend_held_out(run: FinishedRun) -> tuple[str, str] | None:
    standing, examples = run.standing, run.data.get("examples", 0)
    if standing and not (standing.has_too_few or run.is_flattered):
        return None
    is_splittable = run.settings.get("data.train") or any(key.startswith("data.train.") for key in run.settings)
    if is_splittable and not run.data.get("streaming") and examples >= 100:
        share = min(max(round(500 / examples, 2), 0.01), 0.2)
        cleared = ["data.eval=null"] if standing and not run.settings.get("data.eval_fraction") else []
        return "Next, hold out enough rows to tell:", run.again(*cleared, f"data.eval_fraction={share:g}")
    advice = "Next, put 50 or more rows that it has not seen in a file, and score it on those:"
    return advice, run.command("evaluate", "data.eval=FILE")


def _use_it(run: FinishedRun) -> tuple[str, str]:
    if run.review.get("suspects") or run.review.get("contradictions"):
        return "Next, mend the rows that the report lists:", run.command("report")
    return "Next, see its worst mistakes:", f"{run.command('evaluate')} && {run.command('report')}"
