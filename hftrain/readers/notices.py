"""Tell the user what a reader guessed or left out."""

from functools import cache

from hftrain.console import log


@cache  # A file is opened several times before it is trained on.
def warn_once(message: str) -> None:
    log.warning("%s", message)


def excerpt(text: str) -> str:
    """The start of a user's text, quoted and on one line."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(names: list[str]) -> str:
    return ", ".join(map(excerpt, names[:10])) + (f" and {len(names) - 10:,} more" if len(names) > 10 else "")
