"""Which way a run went. docs/verdict.md has the rules."""

from statistics import fmean
from typing import Literal

from hftrain.reports.before_after import curve
from hftrain.reports.finished_run import FinishedRun
from hftrain.reports.intervals import Interval, gain
from hftrain.reports.standing import Standing

Course = Literal["unknown", "harmed", "learnt nothing", "overfitted", "still improving", "levelled off"]


def course_of(run: FinishedRun) -> Course:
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
    peak = best and Standing(best, standing.before if standing.before is run.estimates.get(0) else None)
    was_good = peak and all(lead.sign > 0 for lead in (peak.over_before, peak.over_baseline) if lead)
    if has_got_worse and run.loss_has_fallen and was_good:
        return "overfitted"
    if over_before and over_before.sign < 0:
        return "harmed"
    if over_baseline and over_baseline.sign <= 0 and not (over_before and over_before.sign > 0 and _is_rising(run)):
        return "learnt nothing"
    if over_before and not over_before.sign:  # A good start on few rows leaves little room for a clear gain.
        return "unknown" if run.loss_has_fallen and over_baseline else "learnt nothing"
    if _is_rising(run):
        return "still improving"
    return "levelled off" if _is_level(run) else "unknown"


def _late_gain(run: FinishedRun) -> Interval | None:
    """As a share of the whole gain. The rate falls to zero, so every curve is flat at its very end."""
    earlier = [each for step, each in run.estimates.items() if 0 < step <= 0.76 * run.last_step]
    if not earlier or not (last := run.estimates.get(run.last_step)):
        return None
    sign = 1 if last["greater_is_better"] else -1
    late = gain(last, max(earlier, key=lambda each: sign * each["value"]))
    whole = abs(last["value"] - next(iter(run.estimates.values()))["value"])
    return Interval(late.low / whole, late.high / whole) if late and whole else None


def _is_rising(run: FinishedRun) -> bool:
    late = _late_gain(run)
    return bool(late and late.low > 0 and fmean(late) > 0.02 and run.final_step == run.last_step)


def _is_level(run: FinishedRun) -> bool:
    """Few held-out rows may show no gain only because they cannot. So may a run whose training has hardly begun."""
    late = _late_gain(run)
    return bool(late and late.high < 0.2 and run.loss_has_fallen is not False)


def best_step(run: FinishedRun) -> int:
    sign = 1 if run.estimates[max(run.estimates)]["greater_is_better"] else -1
    return max(filter(None, run.estimates), key=lambda step: (sign * run.estimates[step]["value"], step))


def cut_completions(run: FinishedRun) -> float:
    shares = [share for _, share in curve(run.rows, "completions/clipped_ratio")]
    return fmean(shares[len(shares) // 2 :]) if shares else 0.0
