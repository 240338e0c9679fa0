"""The columns and keys that nothing reads. They are listed once, and stop the run if they matter to training."""

import re
import shlex
from functools import lru_cache
from typing import Any

from hftrain.records import Record, RowError
from hftrain.rows.cells import as_number, snake_name, yes_or_no
from hftrain.rows.media import TEXT_ONLY, holds_media, is_media, may_name_media
from hftrain.rows.reading import key_name

_MAX_NAMES = 100
_WEIGHT = re.compile(
    r"((sample|example|row|instance|loss|train|training|importance|token|turn|message)_)?weights?|loss_scales?|loss"
    r"|((loss|completion|assistant|label|train|response)_)?masks?|train|trainable|train_on|learn|compute_loss"
)
_SKIP = re.compile(r"(is_)?(skip|skipped|exclude|excluded|ignore|disabled|masked|flagged|wrong|incorrect|bad)")
_VERDICT = re.compile(
    r"(is_)?(label|kto_tag|verdict|judge?ment|correct|correctness|good|valid|verified|approved|accepted|pass|passed"
    r"|success|successful|resolved|helpful|desirable|preferred|chosen|keep|thumbs(_up)?|feedback|rating|quality)"
)
_GRADES = {"score", "reward", "rating", "quality", "quality_score", "helpfulness", "correctness"}
_DISAPPROVAL = re.compile(
    r"\s*(bad|wrong|incorrect|rejected|undesirable|fail|failed|poor|(thumbs[ _-]?)?down|👎)\s*", re.I
)
_HISTORIES = {"history", "chat_history", "conversation_history", "previous_messages", "dialogue_history"}


@lru_cache(4096)
def _may_matter(name: str) -> bool:
    """Whether a value of this name could change what is learnt. Most cannot, and need no closer look."""
    is_listed = name in _GRADES or name in _HISTORIES or name == "margin"
    return is_listed or may_name_media(name) or any(names.fullmatch(name) for names in (_WEIGHT, _SKIP, _VERDICT))


def is_labelled_false(record: Record) -> bool:
    """Whether a chat's label says that its answer is bad. A label that may be a class is counted as unused instead."""
    verdict = yes_or_no(record.label)
    # If the user made the answer from other columns, the label may be the class that the answer puts into words.
    may_be_a_class = "label" not in record.named and not record.named.isdisjoint({"prompt", "completion"})
    if verdict is None or (may_be_a_class and not verdict and (record.label or "").lower() != "false"):
        record.leave_parts("label")
        return False
    if not verdict:
        record.switches.add(record.parts.get("label", "label"))
    return not verdict


class WatchedColumns(dict[str, Any]):
    """A row that notes which columns an encoder reads for itself."""

    def __init__(self, row: dict[str, Any]) -> None:
        super().__init__(row)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)


class Unused:
    """The unused columns and keys of one source."""

    def __init__(self, ignore: list[str], passed_on: bool = False) -> None:
        """`passed_on`: the user's own functions get the columns, and may read a weight or a verdict."""
        self.names: dict[str, None] = {}
        self.switches: set[str] = set()
        """The columns and keys that have turned off a row, an answer or a stretch of one."""
        self._ignore, self._ignored = ignore, {key_name(name) for name in ignore}
        self._passed_on = passed_on
        self._first_grades: dict[str, float] = {}

    def why_dropped(self, record: Record) -> str | None:
        """Note what a record leaves unused. The result is a key of `reasons.REASONS` if that turns the row off."""
        read = record.columns.read if isinstance(record.columns, WatchedColumns) else set()
        self.switches |= record.switches
        reason, blocking = None, {}
        for path, values in record.unused.items():
            if read and (path in read or path.partition(".")[0] in read):
                continue
            name = snake_name(path.rpartition(".")[2])
            if (_may_matter(name) or holds_media(values)) and not self._is_ignored(path):
                if path in record.columns and not self._passed_on and _turns_the_row_off(name, values[0]):
                    reason = "dropped_turned_off"
                    self.switches.add(path)
                    continue
                for value in values:
                    if what := self._why_it_matters(path, name, value, record):
                        blocking[path] = what
            if len(self.names) < _MAX_NAMES:
                self.names[path] = None
        label = record.parts.get("label", "") if "label" not in record.named and not self._passed_on else ""
        if label in self.switches and label in self.names:
            blocking.setdefault(label, "is false in some rows and neither true nor false in others, so is no verdict")
        if blocking and not reason:
            path, what = next(iter(blocking.items()))
            names = ",".join(dict.fromkeys(map(key_name, [*self._ignore, *blocking])))
            setting = shlex.quote(f"data.ignore=[{names}]" if "," in names else f"data.ignore={names}")
            raise RowError(record.place, f"'{path}' {what}. To train without it, set {setting}")
        return reason

    def _is_ignored(self, path: str) -> bool:
        steps = key_name(path.rpartition("the other items of ")[2]).split(".") if self._ignored else []
        return any(".".join(steps[:length]) in self._ignored for length in range(1, len(steps) + 1))

    def _why_it_matters(self, path: str, name: str, value: Any, record: Record) -> str | None:
        """What training would get wrong by leaving this value out, if anything."""
        if is_media(name, value, record.messages):
            return "holds an image, audio or video, which the model would never be given" + (
                "" if record.media_files() else f": {TEXT_ONLY}"
            )
        if self._passed_on:
            return None
        if name in _HISTORIES and isinstance(value, list):
            return "holds earlier turns, which the model would not see"
        shown = f"is {value!r:.40}"
        is_hidden = name == "mask" and value is True  # Tools disagree on whether that means trained or not.
        if is_hidden or (_WEIGHT.fullmatch(name) and any(number != 1 for number in _numbers(value))):
            return f"{shown}, a weight that hftrain cannot apply: a row or an answer is either trained (1) or not (0)"
        if name == "margin" and record.chosen and as_number(value):
            return f"{shown}, a margin that this method would not apply"
        if _SKIP.fullmatch(name) and yes_or_no(value):
            return f"{shown}, but the row would be trained like any other. Remove such rows"
        if not record.has_answer:
            return None
        number = as_number(value)
        disapproves = yes_or_no(value) is False or (isinstance(value, str) and _DISAPPROVAL.fullmatch(value))
        varies = name in _GRADES and number is not None and self._first_grades.setdefault(path, number) != number
        if path == record.parts.get("label") and yes_or_no(value) is False and not record.chosen:
            setting = shlex.quote(f"data.columns.label={path}")
            return f"{shown}, which may be a class or a verdict on the answer. To leave such rows out, set {setting}"
        doubtful = name == "label" and number not in (None, 1)
        if (_VERDICT.fullmatch(name) and disapproves) or ((varies or doubtful) and not record.chosen):
            return (
                f"{shown}, which looks like a verdict on the answer, but every answer would be trained alike. Remove "
                "the bad rows, or give each a label of true or false"
            )
        return None


def _turns_the_row_off(name: str, value: Any) -> bool:
    """A row's `mask` or `loss` of 0 does not: the first is ambiguous, and the second may be a measurement."""
    return yes_or_no(value) is False and bool(_WEIGHT.fullmatch(name)) and "mask" not in name and name != "loss"


def _numbers(value: Any) -> list[float]:
    if isinstance(value, list):
        return [number for item in value for number in _numbers(item)]
    number = as_number(value)
    return [number] if number is not None else [0] if yes_or_no(value) is False else []
