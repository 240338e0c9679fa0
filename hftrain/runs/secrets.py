"""Keep credentials out of everything that a run writes or sends to a tracker."""

import os
import re
from typing import Any

from hftrain.config.credentials import redact_settings, redact_urls
from hftrain.config.urls import REDACTED
from hftrain.masking import masked

_BEARER = re.compile(r"(?<=Bearer )[\w.~+/=-]{12,}")
_FORMAT_1_NAME = re.compile(
    r"^token$|(^|_)((hf|hub|api|auth|access|bot|bearer|session|github|gh|slack)_token|api_?key|(access|secret|private)_key"
    r"|secret|password|passwd|credentials?|authorization|webhook(_url)?)$",
    re.IGNORECASE,
)
_FORMAT_1_TEXT = re.compile(
    r"\bhf_[A-Za-z0-9]{30,}"
    r"|(?<=://)[^/\s@]+(?=@)"
    r"|(?<=Bearer )[\w.~+/=-]{12,}"
    r"|(?P<name>[?&][\w-]*(?i:token|signature|sig|key|credential|secret|password)=)[^&\s'\"]+"
)


def redact(value: Any) -> Any:
    """A copy of a message or of a whole config, with each secret replaced."""
    return _BEARER.sub(REDACTED, redact_urls(masked(value))) if isinstance(value, str) else redact_settings(value)


def as_in_format_1(value: Any, name: str = "") -> Any:
    """Settings as format 1 stored them, which redacted by pattern, in text too. Only for comparing with its seals."""
    if isinstance(value, dict):
        return {key: as_in_format_1(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [as_in_format_1(item, name) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if _FORMAT_1_NAME.search(name):
        return REDACTED
    for variable, secret in os.environ.items():
        if len(secret) >= 12 and secret in value and (_FORMAT_1_NAME.search(variable) or variable.endswith("_TOKEN")):
            value = value.replace(secret, REDACTED)
    return _FORMAT_1_TEXT.sub(lambda match: (match["name"] or "") + REDACTED, value)
