"""What a run keeps for its verdict: estimates.jsonl, with a line for each evaluation, and review.json."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from hftrain.console import log
from hftrain.errors import Interrupted
from hftrain.runs.folder import write_json

ESTIMATES = "estimates.jsonl"
REVIEW = "review.json"
PARTS = 20
"""The held-out examples are dealt into so many parts, so fewer give no interval."""


class Unfinished(TypedDict):
    """Replies that reached their limit without a stop token."""

    count: int
    of: int
    limit: int
    longest_reference: int


class Estimate(TypedDict):
    """One evaluation's headline measure."""

    metric: str
    greater_is_better: bool
    value: float
    count: int
    is_share: bool
    without_part: list[float]  # The measure with each part left out in turn. Empty if the Trainer cannot say.
    standard_error: float | None  # It may then know this.
    baseline: dict[str, Any] | None  # Its `name`, its `value` and its `without_part`.
    step: NotRequired[int]
    starts_tied: NotRequired[bool]  # The untrained model scores by rounding alone.
    classes: NotRequired[dict[str, list[int]]]  # For each, the examples and how many of them were right.
    confused: NotRequired[list[list[Any]]]  # The commonest mistakes: the true class, the predicted one, the count.
    unfinished: NotRequired[Unfinished]


class Review(TypedDict, total=False):
    """What is found once training has ended. Rows are shown as `hftrain evaluate` shows its worst."""

    step: int
    usual_learning_rate: float  # What hftrain would have chosen.
    context: int | None  # The most tokens that the model takes.
    classes: dict[str, int]  # The training examples of each.
    suspect_count: int
    suspects: list[dict[str, Any]]
    contradictions: list[list[dict[str, Any]]]
    unfinished: Unfinished


@contextlib.contextmanager
def only_a_warning(what: str) -> Iterator[None]:
    """For work that nobody asked for. A user's own classes may not suit it, and that must not cost them their run."""
    try:
        yield
    except (Interrupted, OSError):
        raise
    except Exception as error:
        log.debug("%s", error, exc_info=True)
        log.warning("%s is left out: %s: %s", what, type(error).__name__, error)


def add_estimate(folder: Path, estimate: Estimate) -> None:
    """The line break comes first, so that a line which a kill cut short does not spoil the next."""
    with (folder / ESTIMATES).open("a", encoding="utf-8") as file:
        file.write("\n" * bool(file.tell()) + json.dumps(estimate))


def read_estimates(folder: Path, rows: list[dict[str, Any]]) -> dict[int, Estimate]:
    """By step. One counts only if metrics.jsonl, whose `rows` a resume rewinds, has the same value."""
    logged = {(row["step"], name, value) for row in rows for name, value in row.items() if isinstance(value, float)}
    found = {}
    for line in (folder / ESTIMATES).read_bytes().splitlines() if (folder / ESTIMATES).is_file() else ():
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
            each = json.loads(line)
            is_whole = each.keys() >= Estimate.__required_keys__
            if is_whole and (each["step"], f"eval_{each['metric']}", each["value"]) in logged:
                found[each["step"]] = each
    return dict(sorted(found.items()))


def write_review(folder: Path, review: Review) -> None:
    write_json(folder / REVIEW, review)


def read_review(folder: Path, step: int | None) -> Review:
    """Nothing, unless it is of a training that ended at `step`."""
    try:
        review = json.loads((folder / REVIEW).read_bytes())
        return review if review["step"] == step else {}
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError):
        log.warning("%s is damaged, so it is left out.", folder / REVIEW)
        return {}
