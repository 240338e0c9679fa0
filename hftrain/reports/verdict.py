"""A few plain lines on how a run went, and the one thing to try next."""

from dataclasses import dataclass, field

from hftrain.reports.course import Course, best_step, course_of, cut_completions
from hftrain.reports.finished_run import FinishedRun
from hftrain.reports.next_step import next_step
from hftrain.reports.standing import counted


@dataclass
class Verdict:
    course: Course = "unknown"
    lines: list[str] = field(default_factory=list)
    advice: str = ""
    command: str = ""

    def __str__(self) -> str:
        return "\n".join(["Verdict", *(f"  {line}" for line in (*self.lines, self.advice)), f"\n    {self.command}\n"])


def verdict_of(run: FinishedRun) -> Verdict:
    standing, course = run.standing, course_of(run)
    unscored = "The final model has no held-out score" if run.has_held_out_rows else "No rows were held out"
    lines = standing.lines() if standing else [f"{unscored}, so nothing shows whether it is better."]
    if run.is_unclear and course != "overfitted":
        lines.append("It looks better, but more held-out rows are needed to tell.")
    if standing and run.trained_on:
        some = "1 held-out example was" if run.trained_on == 1 else f"{run.trained_on:,} held-out examples were"
        lines.append(f"{some} also trained on, which flatters the score.")
    lines += filter(None, [_course_line(run, course), *_reply_lines(run), *_data_lines(run)])
    return Verdict(course, lines, *next_step(run, course))


def _course_line(run: FinishedRun, course: Course) -> str:
    if course == "overfitted" and run.standing:
        best, last = best_step(run), run.estimates[max(run.estimates)]["value"]
        kept = "That step's model is the result." if run.final_step == best else "The result is not that step's model."
        return f"It overfitted: the score was best at step {best:,}, and ended at {run.standing.shown(last)}. {kept}"
    if course == "learnt nothing" and run.standing and (lead := run.standing.over_baseline) and lead.sign > 0:
        return "Training added nothing to what the model could do at its start."
    if course == "learnt nothing" and run.loss_has_fallen:
        return "It learnt nothing that holds for other rows, although its training loss fell."
    if course == "learnt nothing" and not run.standing:
        first, last = run.losses[0], run.losses[-1]
        return f"It may have learnt nothing: the training loss began at {first:#.3g}, and ended at {last:#.3g}."
    return {
        "harmed": "Training made the model worse.",
        "learnt nothing": "It learnt nothing.",
        "still improving": "It was still improving at the end.",
        "levelled off": "It had levelled off, so more steps are unlikely to help.",
    }.get(course, "")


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
    if (share := cut_completions(run)) >= 0.1:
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
