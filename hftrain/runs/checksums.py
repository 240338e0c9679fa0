"""Checksums that find accidental damage. XXH3 reads faster than a disk does; it is no defence against forgery."""

import hashlib
import json
from pathlib import Path
from typing import Any

import xxhash


def of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]


def of_value(value: Any) -> str:
    """Of anything that JSON can hold, in its own order."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, default=str).encode())
