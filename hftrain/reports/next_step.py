"""The one thing to try after a run, as advice and a command."""

import shlex

from hftrain.reports.course import Course, best_step, cut_completions
from hftrain.reports.finished_run import FinishedRun
from hftrain.runs.folder import CONFIG
from hftrain.runs.review import PARTS

_SOME_STEPS, _FEW_STEPS = 20, 100


def next_step(run: FinishedRun, course: Course) -> tuple[str, str]:
    """The first that applies."""
    if course == "overfitted" and run.final_step != best_step(run):
        return "Next, train for less long:", run.again(run.length(best_step(run) / run.last_step))
    return _mend_lengths(run) or _mend_training(run, course) or _mend_held_out(run) or _use_it(run)


def _mend_lengths(run: FinishedRun) -> tuple[str, str] | None:
    cut, examples = run.unfinished, run.data.get("examples", 0)
    if cut_completions(run) >= 0.5:
        longer = 2 * run.settings.get("args.max_completion_length", 256)
        return "Next, give the completions more room:", run.again(f"args.max_completion_length={longer}")
    length, context = run.data.get("max_length", 0), run.review.get("context") or 0
    if run.data.get("counts", {}).get("truncated", 0) >= 0.2 * examples > 0 and length < context:
        return "Next, keep more of each row:", run.again(f"data.max_length={min(4 * length, context)}")
    if cut and cut["count"] >= 0.2 * cut["of"] and cut["limit"] <= cut["longest_reference"]:
        return "Next, score whole replies:", run.command("evaluate", "evaluation.max_new_tokens=null")
    return None


def _mend_training(run: FinishedRun, course: Course) -> tuple[str, str] | None:
    rate, usual = run.settings.get("args.learning_rate"), run.review.get("usual_learning_rate")
    has_failed, cut = course in ("harmed", "learnt nothing"), run.unfinished
    is_unfinished = course == "still improving" or (run.loss_has_fallen is False and run.last_step >= _SOME_STEPS)
    if (has_failed or is_unfinished) and rate is not None and usual and not usual / 4 < rate < 4 * usual:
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
    if course == "still improving" or (cut and cut["count"] >= 0.2 * cut["of"]):
        return "Next, train on for as long again:", run.again(run.length(2), is_new=False)
    return None


def _mend_held_out(run: FinishedRun) -> tuple[str, str] | None:
    if not run.needs_more_held_out:
        return None
    if not run.standing and run.has_held_out_rows:
        return "Next, score it:", run.command("evaluate")
    scored = run.standing.after["count"] if run.standing and not run.is_flattered else 0
    if scored == run.settings.get("evaluation.max_examples") < run.held_out:
        return "Next, score all the held-out rows:", run.command("evaluate", f"evaluation.max_examples={run.held_out}")
    if run.has("dataset"):
        advice = "Next, have dataset._target_ return {'train': ..., 'eval': ...} with 50 or more unseen rows, and then:"
        return advice, run.command("evaluate")
    examples = run.data.get("examples", 0)
    share = min(max(round(500 / max(examples, 1), 2), 0.01), 0.2)
    if run.has("data.train") and not run.data.get("streaming") and share * examples >= max(2 * scored, PARTS):
        cleared = ["data.eval=null"] * run.has("data.eval")
        return "Next, hold out enough rows to tell:", run.again(*cleared, f"data.eval_fraction={share:g}")
    advice = f"Next, put {max(4 * scored, 50):,} or more rows that it has not seen in a file, and score it on those:"
    return advice, run.command("evaluate", "data.eval=FILE")


def _use_it(run: FinishedRun) -> tuple[str, str]:
    if run.review.get("suspects") or run.review.get("contradictions"):
        return "Next, check the rows that the report lists:", run.command("report")
    # A Trainer that keeps no single results has no worst ones.
    shown = "worst mistakes" if run.standing and run.standing.after["without_part"] else "scores and any samples"
    if run.is_from_evaluate:
        return f"Next, see the {shown} in the report:", run.command("report")
    return f"Next, see its {shown}:", f"{run.command('evaluate')} && {run.command('report')}"
