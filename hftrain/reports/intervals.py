"""95% confidence intervals of a held-out score, and of the difference between two."""

import math
from statistics import pvariance
from typing import NamedTuple

from hftrain.runs.review import PARTS, Estimate

_NORMAL, _STUDENT = 1.96, 2.093  # The second has PARTS - 1 degrees of freedom.


class Interval(NamedTuple):
    low: float
    high: float

    @property
    def sign(self) -> int:
        """0 if it holds zero."""
        return (self.low > 0) - (self.high < 0)

    @property
    def leans_up(self) -> bool:
        """Its middle is a standard error above zero, so four times the examples would probably show a gain."""
        return self.high > -3 * self.low


def interval_of(estimate: Estimate) -> Interval | None:
    value, count = estimate["value"], estimate["count"]
    if count < PARTS:
        return None
    if estimate["is_share"]:  # Wilson's, which has a width at 0 and 1 too.
        pull = _NORMAL**2 / count
        half = math.sqrt(pull * value * (1 - value) + pull**2 / 4)
        return Interval(*((value + pull / 2 + sign * half) / (1 + pull) for sign in (-1, 1)))
    if estimate["without_part"]:
        return _around(value, _jackknife(estimate["without_part"]))
    error = estimate["standard_error"]
    return None if error is None else _around(value, _NORMAL * error)


def gain(after: Estimate, before: Estimate) -> Interval | None:
    """Positive where `after` is better. Both are of the same examples, so what makes one hard cancels out."""
    sign, own, other = _sign(after), interval_of(after), interval_of(before)
    difference = sign * (after["value"] - before["value"])
    if after["without_part"] and before["without_part"]:
        by_part = [one - another for one, another in zip(after["without_part"], before["without_part"], strict=True)]
        # Rounding is no gain, and a share is unsure by a few examples even where all of them agree.
        least = 2 / after["count"] if after["is_share"] else 1e-6 * abs(before["value"])
        return _around(difference, math.hypot(_jackknife(by_part), least))
    return own and other and _around(difference, math.hypot(own.high - own.low, other.high - other.low) / 2)


def gain_over_baseline(estimate: Estimate) -> Interval | None:
    if not ((baseline := estimate["baseline"]) and (own := interval_of(estimate))):
        return None
    if by_part := baseline.get("without_part"):
        return gain(estimate, estimate | {"value": baseline["value"], "without_part": by_part})
    return Interval(*sorted(_sign(estimate) * (end - baseline["value"]) for end in own))


def _sign(estimate: Estimate) -> int:
    return 1 if estimate["greater_is_better"] else -1


def _jackknife(without_part: list[float]) -> float:
    return _STUDENT * math.sqrt((PARTS - 1) * pvariance(without_part))


def _around(value: float, half: float) -> Interval:
    return Interval(value - half, value + half)
