"""How an example names a picture or a sound: where it is, or else its bytes, and a digest that tells a change."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from hftrain.errors import UserError
from hftrain.media.names import IN_WORDS, Medium
from hftrain.records import BadRow, MediaFile

Stored = dict[str, Any]
"""It has `file`, `path`, `data` and `content`."""
Found = TypeVar("Found")


def examine(file: MediaFile, medium: Medium, read: Callable[[bytes], Found]) -> tuple[Stored, Found]:
    """The file as it is stored, and what `read` finds in its bytes."""
    try:
        data = Path(file.path).read_bytes() if file.path else file.data or b""
        found = read(data)
    except (BadRow, OSError) as cause:
        words = f"cannot be read: {cause.strerror}." if isinstance(cause, OSError) else cause
        raise BadRow(" ".join(filter(None, ["its", IN_WORDS[medium], file.name, str(words)]))) from None
    return {"file": file.name, "path": file.path, "data": file.data, "content": digest(data)}, found


def bytes_of(stored: Stored) -> bytes:
    if not stored["path"]:
        return stored["data"]
    try:
        data = Path(stored["path"]).read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {stored['path']} any more: {error.strerror}. Put it back.") from None
    if digest(data) != stored["content"]:
        raise UserError(f"{stored['path']} has changed since the start. Put the earlier file back.")
    return data


def without_place(stored: Stored) -> Stored:
    """What stays the same when the file is moved."""
    return {key: value for key, value in stored.items() if key not in ("file", "path", "data")}


def digest(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)
