"""Keep credentials out of everything that a run writes or sends to a tracker."""

import re
from typing import Any

from hftrain.config.credentials import redact_settings, redact_urls
from hftrain.config.urls import REDACTED
from hftrain.masking import masked

_BEARER = re.compile(r"(?<=Bearer )[\w.~+/=-]{12,}")


def redact(value: Any) -> Any:
    """A copy of a message or of a whole config, with each secret replaced."""
    return _BEARER.sub(REDACTED, redact_urls(masked(value))) if isinstance(value, str) else redact_settings(value)
