"""How a model's held-out score stands beside the untrained model's and a trivial baseline's, in words."""

from dataclasses import dataclass

from hftrain.reports.intervals import Interval, gain, gain_over_baseline, interval_of
from hftrain.runs.review import PARTS, Estimate

_NAMES = {
    "loss": "The loss",
    "f1": "Entity F1",
    "macro_f1": "Macro-F1",
    "kl": "The divergence from the teacher",
    "reward": "The reward",
    "rewards/accuracies": "The share of pairs in the right order",
    "rewards/margins": "The reward margin",
} | {name: name.upper() for name in ("rmse", "wer", "mrr", "bleu")}
_WORDS = {1: "better than", 0: "not clearly different from", -1: "worse than"}


@dataclass
class Standing:
    after: Estimate
    before: Estimate | None

    def __post_init__(self) -> None:
        if self.before and (self.after.get("starts_tied") or self.before["metric"] != self.after["metric"]):
            self.before = None

    @property
    def has_too_few(self) -> bool:
        return self.after["count"] < PARTS

    @property
    def over_before(self) -> Interval | None:
        return self.before and gain(self.after, self.before)

    @property
    def over_baseline(self) -> Interval | None:
        return gain_over_baseline(self.after)

    @property
    def lead(self) -> Interval | None:
        return self.over_baseline or self.over_before

    @property
    def looks_better(self) -> bool:
        baseline = self.after["baseline"]
        halves_mistakes = self.after["is_share"] and baseline and self.after["value"] >= (1 + baseline["value"]) / 2
        return bool(self.lead and (self.lead.leans_up or halves_mistakes))

    def shown(self, value: float) -> str:
        return f"{value:.1%}" if self.after["is_share"] else f"{value:#.3g}" if abs(value) < 100 else f"{value:,.0f}"

    def lines(self) -> list[str]:
        after, own = self.after, interval_of(self.after)
        name = _NAMES.get(after["metric"], after["metric"].replace("_", " ").capitalize())
        score = f"{name} is {self.shown(after['value'])} on {counted(after['count'], 'held-out example')}"
        others = {"before training": (self.before["value"], self.over_before)} if self.before else {}
        if baseline := after["baseline"]:
            others[baseline["name"]] = (baseline["value"], self.over_baseline)
        if not own:
            beside = "".join(f"; {other}, {self.shown(value)}" for other, (value, _) in others.items())
            why = "That is too few to tell whether the model is better." if self.has_too_few else "It has no interval."
            return [f"{score}{beside}. {why}"]
        low = max(own.low, 0) if after["value"] >= 0 and "reward" not in after["metric"] else own.low
        spread = f" (95% interval: {self.shown(low)} to {self.shown(own.high)})"
        lines = [f"{score}{spread if own.low < own.high else ', which all score alike and so give no interval'}."]
        compared = [self._beside(other, value, by) for other, (value, by) in others.items() if by]
        return lines + [f"That is {', and '.join(compared)}."] * bool(compared)

    def _beside(self, other: str, value: float, by: Interval) -> str:
        words = f"{_WORDS[by.sign]} {other} ({self.shown(value)})"
        if other != "before training" or not by.sign:
            return words
        low, high = sorted(map(abs, by))
        if self.after["is_share"]:
            return f"{words} by {100 * low:.1f} to {min(100 * high, 100):.1f} points"
        return f"{words} by {self.shown(low)} to {self.shown(high)}"


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"
