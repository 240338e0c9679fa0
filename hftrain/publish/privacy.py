"""What may be published: no local path and no credential."""

import re
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import urlsplit

from hftrain.config.hub import REPO_ID
from hftrain.runs.secrets import REDACTED, redact

_DATA_FILE = re.compile(r"\.(jsonl?|csv|tsv|xlsx|parquet|txt|md|gz|arrow|jinja)$", re.IGNORECASE)
# Where and how one run was carried out. These don't change the model, and hooks often hold private addresses.
_SITE_KEYS = ("output_dir", "resume_from", "resume_mode", "hooks", "slurm", "tracking", "hub", "time_limit")


def is_hub_id(name: str) -> bool:
    return bool(REPO_ID.fullmatch(name)) and not _DATA_FILE.search(name) and not Path(name).exists()


def public_config(values: dict[str, Any]) -> dict[str, Any]:
    """The settings that repeat a run, with each local path cut down to its last part."""
    return scrub({key: value for key, value in values.items() if key not in _SITE_KEYS})


def scrub(value: Any) -> Any:
    return _without_paths(redact(value))


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    return public_name(value) if isinstance(value, str) else value


def public_name(text: str) -> str:
    """A path or URL becomes its last part, since a URL may be signed or internal. Other text is kept."""
    if re.fullmatch(r"[a-z][a-z0-9+]*://\S+", text):
        return PurePath(urlsplit(text).path).name or REDACTED
    return PurePath(text).name or REDACTED if _is_path(text) else text


def _is_path(text: str) -> bool:
    if "/" not in text or "\n" in text or len(text) > 1024:
        return False
    if re.match(r"(~|\.\.?|/[^/\s]+)/", text) or (_DATA_FILE.search(text) and " " not in text):
        return True
    try:
        return Path(text).exists() or ("*" in text and Path(text.split("/")[0]).is_dir())
    except (OSError, ValueError):
        return False
