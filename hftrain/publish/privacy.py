"""What may be published: no local path and no credential. Text is published as it is."""

import os.path
import re
from pathlib import Path, PurePath
from typing import Any

from hftrain.config.credentials import REDACTED_IN_TEXT, redact_settings
from hftrain.config.hub import is_repo_id
from hftrain.config.roles import Key, Role, map_settings, role_of
from hftrain.config.urls import bare_place, is_url

_DATA_FILE = re.compile(r"\.(jsonl?|csv|tsv|xlsx|parquet|txt|md|gz|arrow|jinja)$", re.IGNORECASE)
# Where and how one run was carried out. These don't change the model, and hooks often hold private addresses.
_SITE_KEYS = ("output_dir", "resume_from", "resume_mode", "hooks", "slurm", "tracking", "hub", "time_limit")
_PATH_NAME = re.compile(r"(^|_)(path|file|dir|directory|folder)s?$")
_MAYBE_PATH_NAME = re.compile(r"(^|_)(student|model|deepspeed|config)s?$")


def is_hub_id(name: str) -> bool:
    return is_repo_id(name) and not _DATA_FILE.search(name) and not Path(name).exists()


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
        return PurePath(bare_place(location).partition("/")[2]).name or REDACTED_IN_TEXT
    return PurePath(location).name or REDACTED_IN_TEXT if _is_path(location) else location


def _public_value(key: Key, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    role = role_of(key, value)
    is_path = role in (Role.ARGUMENT, Role.COMMAND) and _is_path_argument(key[-1], value)
    return public_name(value) if role is Role.LOCATION or is_path else value


def _is_path(location: str) -> bool:
    """Whether a model or data source is local. `owner/name` may be a Hub id."""
    if "/" not in location or "\n" in location or len(location) > 1024:
        return False
    if re.match(r"(~|\.\.?|/[^/\s]+)/", location) or _DATA_FILE.search(location):
        return True
    return os.path.exists(location) or ("*" in location and os.path.isdir(location.split("/")[0]))


def _is_path_argument(name: str, value: str) -> bool:
    """Whether a user's argument is a local path. `/no_think/` and `yes/no.txt` are not, if no such folder is here."""
    if not re.search(r"\w", value) or re.search(r"/\s|\s/", value):
        return False
    if _PATH_NAME.search(name) or os.path.exists(value):
        return True
    is_named, is_file = bool(_MAYBE_PATH_NAME.search(name)), bool(_DATA_FILE.search(value))
    if re.search(r"\s", value) and not is_named:
        return False
    if re.fullmatch(r"(/[\w.=@+-]+){2,}/?", value) and (is_named or is_file):  # It may be on another machine.
        return True
    top = re.match(r"(~|\.\.?|/[^/]+)/", value) or (is_file and re.match(r"[^/]+/", value))
    return bool(top and os.path.isdir(os.path.expanduser(top[0])))
