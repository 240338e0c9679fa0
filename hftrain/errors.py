"""The errors that have an exit code of their own."""

import difflib
from collections.abc import Iterable

from hftrain.masking import masked


class HftrainError(Exception):
    """A failure that its message explains in full, so the command line shows no traceback."""

    exit_code = 1

    def __init__(self, *parts: object) -> None:
        super().__init__(*(masked(part) if isinstance(part, str) else part for part in parts))

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of a traceback."""
        return [f"{type(self).__name__}: {self}"]


class UserError(HftrainError):
    """Bad config or data. The message names the place, the cause and the remedy."""

    exit_code = 2


class Interrupted(HftrainError):
    """A signal, a stop file or a time limit ended the run, and the same command continues it."""

    exit_code = 75


class Diverged(HftrainError):
    """The loss or the weights are no longer finite. Another try would end the same way."""


class DiskFull(HftrainError, OSError):
    """A write found no room. What was saved is whole, and the same command continues once there is room."""


def did_you_mean(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """A sentence that names the closest choice, or nothing when none is close."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {prefix}{close[0]}?" if close else ""


def missing_extra(feature: str, extra: str) -> UserError:
    return UserError(f"{feature} needs the '{extra}' extra. In hftrain's folder, run: pip install '.[{extra}]'")
