"""What may be published: no local path and no credential. Text is published as it is."""

import os.path
import re
from pathlib import Path, PurePath
from typing import Any

from hftrain.config.credentials import REDACTED_IN_TEXT, redact_settings
from hftrain.config.hub import REPO_ID
from hftrain.config.roles import Key, Role, map_settings, role_of
from hftrain.config.urls import is_url, split_url

_DATA_FILE = re.compile(r"\.(jsonl?|csv|tsv|xlsx|parquet|txt|md|gz|arrow|jinja)$", re.IGNORECASE)
# Where and how one run was carried out. These don't change the model, and hooks often hold private addresses.
_SITE_KEYS = ("output_dir", "resume_from", "resume_mode", "hooks", "slurm", "tracking", "hub", "time_limit")
_PATH_NAME = re.compile(r"(^|_)(path|file|dir|directory|folder|student|model|deepspeed|config)s?$")


def is_hub_id(name: str) -> bool:
    return bool(REPO_ID.fullmatch(name)) and not _DATA_FILE.search(name) and not Path(name).exists()


def public_config(values: dict[str, Any]) -> dict[str, Any]:
    """The settings that repeat a run, with each local path cut down to its last part."""
    return scrub({key: value for key, value in values.items() if key not in _SITE_KEYS}, key=())


def scrub(values: dict[str, Any], key: Key = ("model",)) -> dict[str, Any]:
    """The settings under this key, as they may be published."""
    return map_settings(_public_value, redact_settings(values, key), key)


def public_name(location: str) -> str:
    """A path or URL becomes its last part, since a URL may be signed or internal. A Hub id is kept."""
    location = redact_settings(location, ("model", "name"))
    if is_url(location):
        return PurePath(split_url(location).place.partition("/")[2]).name or REDACTED_IN_TEXT
    return PurePath(location).name or REDACTED_IN_TEXT if _is_path(location) else location


def _public_value(key: Key, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    role = role_of(key, value)
    is_path = role in (Role.ARGUMENT, Role.COMMAND) and (_PATH_NAME.search(key[-1]) or _is_surely_a_path(value))
    return public_name(value) if role is Role.LOCATION or is_path else value


def _is_path(location: str) -> bool:
    if "/" not in location or "\n" in location or len(location) > 1024:
        return False
    if re.match(r"(~|\.\.?|/[^/\s]+)/", location) or _DATA_FILE.search(location):
        return True
    return os.path.exists(location) or ("*" in location and os.path.isdir(location.split("/")[0]))


def _is_surely_a_path(argument: str) -> bool:
    """An argument's name may not tell. `/no_think/` and `/\\d+/` are text, since no such folder is here."""
    if not re.search(r"\w", argument):
        return False
    if re.search(r"\s", argument):
        return os.path.exists(argument)
    top = re.match(r"(~|\.\.?|/[^/]+)/", argument)
    return os.path.exists(os.path.expanduser(top[0] if top else argument)) or bool(_DATA_FILE.search(argument))
