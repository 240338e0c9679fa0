"""How format 1 hid secrets: by pattern, even inside a prompt."""

import os
import re
from typing import Any

from hftrain.config.urls import REDACTED

_SECRET_NAME = re.compile(
    r"^token$|(^|_)((hf|hub|api|auth|access|bot|bearer|session|github|gh|slack)_token|api_?key|(access|secret|private)_key"
    r"|secret|password|passwd|credentials?|authorization|webhook(_url)?)$",
    re.IGNORECASE,
)
_SECRET_TEXT = re.compile(
    r"\bhf_[A-Za-z0-9]{30,}"
    r"|(?<=://)[^/\s@]+(?=@)"
    r"|(?<=Bearer )[\w.~+/=-]{12,}"
    r"|(?P<name>[?&][\w-]*(?i:token|signature|sig|key|credential|secret|password)=)[^&\s'\"]+"
)


def as_in_format_1(value: Any, name: str = "") -> Any:
    """Settings as format 1 stored them. Only for comparing with its manifests, and for naming a trial's folder."""
    if isinstance(value, dict):
        return {key: as_in_format_1(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [as_in_format_1(item, name) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if _SECRET_NAME.search(name):
        return REDACTED
    for variable, secret in os.environ.items():
        if len(secret) >= 12 and secret in value and (_SECRET_NAME.search(variable) or variable.endswith("_TOKEN")):
            value = value.replace(secret, REDACTED)
    return _SECRET_TEXT.sub(lambda match: (match["name"] or "") + REDACTED, value)
