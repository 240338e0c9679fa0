"""Which way a run went. docs/verdict.md has the rules."""

from statistics import fmean
from typing import Literal

from hftrain.reports.before_after import curve
from hftrain.reports.finished_run import FinishedRun
from hftrain.reports.intervals import Interval, gain
from hftrain.reports.standing import Standing
from hftrain.runs.review import Estimate

Course = Literal["unknown", "harmed", "learnt nothing", "overfitted", "still improving", "levelled off"]


def course_of(run: FinishedRun) -> Course:
    standing = run.standing
    over_before, over_baseline = (standing.over_before, standing.over_baseline) if standing else (None, None)
    if not standing or not (over_before or over_baseline):
        return "learnt nothing" if run.loss_is_flat and not standing else "unknown"
    if run.is_flattered:
        return "unknown"
    if _has_overfitted(run):
        return "overfitted"
    if over_before and over_before.sign < 0:
        return "harmed"
    if run.is_unclear:
        return "still improving" if _is_rising(run) else "unknown"
    if over_baseline and over_baseline.sign <= 0 and not (over_before and over_before.sign > 0 and _is_rising(run)):
        return "learnt nothing"
    if over_before and not over_before.sign:  # A good start on few rows leaves little room for a clear gain.
        return "unknown" if over_baseline and (run.loss_has_fallen or over_before.leans_up) else "learnt nothing"
    if _is_rising(run):
        return "still improving"
    return "levelled off" if _is_level(run) else "unknown"


def _has_overfitted(run: FinishedRun) -> bool:
    """A score that only luck had raised may fall too, so the peak must have beaten the start and the baseline."""
    if not (run.loss_has_fallen and any(run.estimates)):
        return False
    peak = Standing(run.estimates[best_step(run)], run.estimates.get(0))
    fall = gain(peak.after, run.estimates[max(run.estimates)])
    return bool(fall and fall.sign > 0) and all(
        lead.sign > 0 for lead in (peak.over_before, peak.over_baseline) if lead
    )


def _late_gain(run: FinishedRun) -> Interval | None:
    """As a share of the whole gain. The rate falls to zero, so every curve is flat at its very end."""
    earlier = [each for step, each in run.estimates.items() if 0 < step <= 0.76 * run.last_step]
    if not earlier or not (last := run.estimates.get(run.last_step)):
        return None
    late = gain(last, max(earlier, key=_merit))
    whole = abs(last["value"] - next(iter(run.estimates.values()))["value"])
    return Interval(late.low / whole, late.high / whole) if late and whole else None


def _is_rising(run: FinishedRun) -> bool:
    late = _late_gain(run)
    return bool(late and late.low > 0 and fmean(late) > 0.02 and run.final_step == run.last_step)


def _is_level(run: FinishedRun) -> bool:
    """No clear gain is not enough: few held-out rows hide one, and so does training that has hardly begun."""
    late = _late_gain(run)
    return bool(late and late.high < 0.2 and run.loss_has_fallen is not False)


def best_step(run: FinishedRun) -> int:
    return max(filter(None, run.estimates), key=lambda step: (_merit(run.estimates[step]), step))


def _merit(estimate: Estimate) -> float:
    return estimate["value"] if estimate["greater_is_better"] else -estimate["value"]


def cut_completions(run: FinishedRun) -> float:
    shares = [share for _, share in curve(run.rows, "completions/clipped_ratio")]
    return fmean(shares[len(shares) // 2 :]) if shares else 0.0
