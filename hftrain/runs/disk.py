"""Tell a full disk from other failures. Each library reports one in its own way."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from hftrain.errors import DiskFull, UserError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# torch.save and tempfile do not pass on why a write failed.
_FAILED_WRITES = ("PytorchStreamWriter failed", "] . unexpected pos", "iostream error", "No usable temporary directory")


def why_no_room(error: BaseException | None) -> str | None:
    """The reason, if a full disk caused this error."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    for link in chain:
        for number in _NO_ROOM:  # Libraries written in Rust or C++ give only the error's text.
            if getattr(link, "errno", None) == number or os.strerror(number) in str(link):
                return os.strerror(number)
    if any(
        isinstance(link, OSError | RuntimeError) and words in str(link) for link in chain for words in _FAILED_WRITES
    ):
        return f"{os.strerror(errno.ENOSPC)}, or the disk failed"
    return None


@contextlib.contextmanager
def explained(folder: str | Path | None = None) -> Iterator[None]:
    """Turn a full disk into DiskFull. `folder` is where the block writes, for an error that names no file."""
    try:
        yield
    except (DiskFull, UserError):
        raise
    except Exception as error:
        if not (reason := why_no_room(error)):
            raise
        place = getattr(error, "filename2", None) or getattr(error, "filename", None) or folder
        raise DiskFull(
            f"Cannot write{f' to {place}' if place else ''}: {reason}. Nothing that was saved is lost. Make room, "
            "and the same command continues."
        ) from error
