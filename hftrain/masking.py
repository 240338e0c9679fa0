"""Keep the credentials that a config holds out of messages, whichever library quotes them."""

import sys
import traceback
from typing import Any

shown_as: dict[str, str] = {}


def mask(secret: str, shown: str) -> None:
    """From now on, `masked` shows this in the secret's place."""
    shown_as[secret] = shown


def masked(message: str) -> str:
    for secret in sorted(shown_as, key=len, reverse=True):  # One secret may be part of another.
        message = message.replace(secret, shown_as[secret])
    return message


def print_masked_traceback(kind: Any, error: BaseException, trace: Any) -> None:
    """For `sys.excepthook`. In a job, the terminal is a file."""
    sys.stderr.write(masked("".join(traceback.format_exception(kind, error, trace))))
