"""What a setting is: text, a location, a credential, a shell line, or an argument for the user's own code.

The role decides what may be stored and published. Text is never searched by pattern: a prompt can hold anything.
"""

import re
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from hftrain.config.urls import is_url, split_url

Key = tuple[str, ...]
"""The parts of a dotted key. The entries of a list share its key."""


class Role(Enum):
    TEXT = auto()
    LOCATION = auto()
    CREDENTIAL = auto()
    COMMAND = auto()
    ARGUMENT = auto()


_LOCATION_KEYS = re.compile(r"data\.(train|eval)(\.path)?|model\.name|output_dir|resume_from|slurm\.accelerate_config")
_TEXT_KEYS = re.compile(r"(data|hub|method)\..*|model\.(new_tokens|revision|chat_template)|.*\._target_")
_CREDENTIAL_NAME = re.compile(
    r"token|pass|x_.*_(token|key)|.*(password|passwd)s?"
    r"|(.*_)?((hf|hub|huggingface|api|auth|access|private|secret|subscription|license|signing"
    r"|encryption|github|gh|gitlab|slack|wandb|comet|openai|anthropic|gemini|azure|aws)_?(token|key)"
    r"|(refresh|bot|bearer|session|oauth|sas|app)_?token|(smtp|mail|email|db|pg|mysql|redis|s?ftp|ssh|proxy|user|admin)_?pass"
    r"|secret|pwd|passphrase|passcode|credential|auth|authorization|bearer|jwt|cookie|webhook(_url)?)s?"
)
# `openai_key` is a credential and `sort_key` is not. Unless _SETTING_NAME knows the name, the value decides.
_AMBIGUOUS_NAME = re.compile(r"(.*_)?(token|keys?|pass|pat)")
_SETTING_NAME = re.compile(
    r"(.*_)?(pad|[be]os|unk|sep|cls|mask|start|stop|end|answer|sort|text|label|cache|public)_[a-z]+"
)
# A value that names a column or a field, such as `meta.answer_2`.
_FIELD_NAME = re.compile(r"[a-z]+\d{0,4}([_./]([a-z]+\d{0,4}|\d{1,8}))+")


def role_of(key: Key, value: Any) -> Role:
    dotted, text = ".".join(key), value if isinstance(value, str) else ""
    if _LOCATION_KEYS.fullmatch(dotted) or (dotted == "model.chat_template" and not re.search(r"\{[{%]", text)):
        return Role.LOCATION
    if _TEXT_KEYS.fullmatch(dotted):
        return Role.TEXT
    if is_credential(key[-1], value) or (text and _holds_credentials(key[:-1])):
        return Role.CREDENTIAL
    if dotted == "slurm.setup" or key[-1] in ("command", "cmd"):
        return Role.COMMAND
    is_link = is_url(text) and not re.search(r"\s", text.replace(split_url(text).login, "", 1))
    return Role.LOCATION if is_link else Role.ARGUMENT


def goes_with_the_model(key: Key, value: Any) -> bool:
    """Whether the setting is trained on or saved with the weights, so that each use of the model needs it whole."""
    return role_of(key, value) is Role.TEXT or key[0] == "peft" or key[:2] == ("model", "config")


def is_credential(name: str, value: Any) -> bool:
    """Whether an argument or an environment variable with this name and value holds a secret."""
    if value is None or isinstance(value, bool) or re.fullmatch(r"<[^>]*>|\[.*\]|\W*", text := str(value)):
        return False  # `token=</answer>` is a token of the vocabulary.
    words = _snake_case(name)
    if re.match(r"(n|num|max|min)_", words) and text.isdigit():
        return False
    if _CREDENTIAL_NAME.fullmatch(words) or re.fullmatch(r"([\w-]+: *)?Bearer (?=.*\d)\S{12,}", text):
        return True
    if not _AMBIGUOUS_NAME.fullmatch(words) or _SETTING_NAME.fullmatch(words) or re.match(r"[~.]*/[\w.-]+/", text):
        return False
    is_field = "key" in words and _FIELD_NAME.fullmatch(text)
    return name.isupper() or (looks_generated(text) and not is_field)  # Capitals name an environment variable.


def looks_generated(text: str) -> bool:
    return bool(re.fullmatch(r"[\w.~+/=:-]{12,}", text, re.ASCII) and re.search(r"\d|[A-Za-z]{20}", text))


def _holds_credentials(key: Key) -> bool:
    """Whether this is an argument such as `auth` or `api_keys`. In `hooks.auth`, it is only a hook's name."""
    is_argument = len(key) > 2 or (len(key) == 2 and key[0] in ("model", "tokenizer", "dataset", "trainer"))
    return is_argument and key[-1].endswith(("s", "auth")) and bool(_CREDENTIAL_NAME.fullmatch(_snake_case(key[-1])))


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z\d])(?=[A-Z])|-", "_", name).lower()


def map_settings(change: Callable[[Key, Any], Any], value: Any, key: Key = ()) -> Any:
    """A copy of nested settings, with each single value changed."""
    if isinstance(value, dict):
        return {name: map_settings(change, item, (*key, str(name))) for name, item in value.items()}
    if isinstance(value, list):
        return [map_settings(change, item, key) for item in value]
    return change(key, value)


def each_setting(values: Any, key: Key = ()) -> list[tuple[Key, Any]]:
    """Each single value in nested settings, with its key."""
    found: list[tuple[Key, Any]] = []
    map_settings(lambda *setting: found.append(setting), values, key)
    return found
