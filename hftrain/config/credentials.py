"""Put a mark, `<redacted>`, in the place of each credential that would be stored, and refuse to run with a mark."""

import os
import re
from collections.abc import Callable
from typing import Any

from hftrain.config.embedded import URL, spans_in_argument, spans_in_shell_line, with_marks
from hftrain.config.roles import Key, Role, each_setting, goes_with_the_model, is_credential, map_settings, role_of
from hftrain.config.urls import REDACTED, credentials_in, is_url, redact_url
from hftrain.errors import UserError
from hftrain.masking import mask

REDACTED_IN_TEXT = "<redacted secret>"
"""Text may say `<redacted>` of its own accord, so a secret that was taken out of text leaves another mark."""

_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_MIN_SECRET_IN_TEXT = 12  # A shorter value would match ordinary words.
_MIN_SECRET_IN_MESSAGE = 6


def redact_settings(values: Any, key: Key = (), url: Callable[[str], str] = redact_url) -> Any:
    """A copy that is fit to be stored. Only credentials differ."""

    def redact(key: Key, value: Any) -> Any:
        role = role_of(key, value)
        if role is Role.CREDENTIAL:  # Under a name like `my_key`, the short mark would later be taken for text.
            return REDACTED if has_lost_a_secret(key, REDACTED) else REDACTED_IN_TEXT
        if not isinstance(value, str):
            return value
        if role is Role.LOCATION:
            return _without_known_secrets(url(value), REDACTED) if is_url(value) else redact_urls(value)
        if role is Role.COMMAND:
            return redact_line(value)
        if role is Role.ARGUMENT:
            value = with_marks(value, spans_in_argument(value), REDACTED_IN_TEXT)
        return _without_known_secrets(value, REDACTED_IN_TEXT)

    return map_settings(redact, values, key)


def redact_line(line: str) -> str:
    """A shell line or a message, without the credentials in its URLs, headers and assignments."""
    line = redact_urls(line)
    return with_marks(line, spans_in_shell_line(line), REDACTED)


def redact_urls(message: str) -> str:
    return _without_known_secrets(URL.sub(lambda found: redact_url(found[0], in_shell=True), message), REDACTED)


def known_secrets(text: str) -> dict[str, str]:
    """The Hub tokens and the secrets from the environment that this text holds, each with its description."""
    found = dict.fromkeys(_HUB_TOKEN.findall(text), "a Hugging Face token")
    for name, value in os.environ.items() if len(text) >= _MIN_SECRET_IN_TEXT else ():
        if len(value) >= _MIN_SECRET_IN_TEXT and value in text and _is_secret_variable(name, value):
            found[value] = f"the value of the environment variable {name}"
    return found


def mask_credentials(values: Any) -> None:
    """Keep these settings' credentials out of every later message."""
    for name, value in each_setting(values):
        text, role = str(value), role_of(name, value)
        pieces = dict.fromkeys(known_secrets(text), REDACTED)
        if role is Role.CREDENTIAL:
            pieces[text] = REDACTED
        elif role in (Role.LOCATION, Role.COMMAND):
            for url in [text] if is_url(text) else URL.findall(text):
                pieces |= credentials_in(url)
        if role is not Role.TEXT:
            spans = [*spans_in_argument(text), *(spans_in_shell_line(text) if role is Role.COMMAND else ())]
            pieces |= {text[start:end]: REDACTED for start, end in spans if end - start >= _MIN_SECRET_IN_TEXT}
            pieces.setdefault(text, str(redact_settings(value, name)).replace(REDACTED_IN_TEXT, REDACTED))
        for secret, shown in pieces.items():
            if secret != shown and len(secret) >= _MIN_SECRET_IN_MESSAGE:
                mask(secret, shown)


def refuse_removed_secrets(values: Any, key: Key = (), only: Callable[[Key, Any], bool] = lambda *_: True) -> None:
    """A stored config has a mark in the place of each secret, and a mark is no value to run with."""
    settings = [setting for setting in each_setting(values, key) if only(*setting)]
    names = [".".join(name) for name, value in settings if has_lost_a_secret(name, value)]
    if names := list(dict.fromkeys(re.sub(r"^(data\.(train|eval))\..*", r"\1", name) for name in names)):
        raise UserError(
            f"{', '.join(names)}: what looked like a secret was left out when this config was stored, and {REDACTED} "
            f"stands in its place. Give the value again, at the end of the command: "
            f"{' '.join(f'{name}=VALUE' for name in names)}"
        )


def secret_in_text(values: dict[str, Any]) -> str | None:
    """The first secret that the examples or the model would keep, and where it is. It cannot just be left out."""
    for key, value in each_setting(values):
        if isinstance(value, str) and goes_with_the_model(key, value) and redact_settings(value, key) != value:
            return f"{'.'.join(key)} holds {next(iter(known_secrets(value).values()), 'a credential')}"
    return None


def keep_credentials_unsaved(arguments: Any, given: dict[str, Any]) -> None:
    """Redact the TrainingArguments that Trainer pickles into each checkpoint, and gives the trackers as a dict."""
    stored = {name: value for name, value in redact_settings(given, ("args",)).items() if value != given[name]}
    if stored:
        to_dict, ours = arguments.to_dict, ("to_dict", "__getstate__")
        arguments.to_dict = lambda: to_dict() | stored
        arguments.__getstate__ = lambda: (
            {key: item for key, item in vars(arguments).items() if key not in ours} | stored
        )


def has_lost_a_secret(key: Key, value: Any) -> bool:
    """Whether the value has a mark that hftrain put there, and not one that the user typed."""
    if not isinstance(value, str) or "<redacted" not in value:
        return False
    # A mark looks like a token of the vocabulary, so ask what the setting would be with a secret in its place.
    role = role_of(key, value.replace(REDACTED, "some-secret-0123"))
    return REDACTED_IN_TEXT in value or (REDACTED in value and role not in (Role.TEXT, Role.ARGUMENT))


def _is_secret_variable(name: str, value: str) -> bool:
    """`PWD` holds a folder. In lower case, a name such as `PARTITION_KEY` counts only if its value looks like a key."""
    return is_credential("token" if name.endswith("_TOKEN") else name.lower(), value) and not os.path.exists(value)


def _without_known_secrets(text: str, mark: str) -> str:
    for secret in sorted(known_secrets(text), key=len, reverse=True):
        text = text.replace(secret, mark)
    return text
