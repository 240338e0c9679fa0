"""What a setting is: text, a location, a credential, a shell line, or an argument for the user's own code.

The role decides what may be stored and published. Patterns never do, because a prompt can hold anything.
"""

import re
from collections.abc import Callable, Iterator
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
    r"^token$|(^|_)((hf|hub|api|auth|access|refresh|bot|bearer|session|github|gh|slack|wandb)_?token|api_?key"
    r"|(access|secret|private|subscription)_?key|secret|password|passwd|passphrase|credentials?|auth|authorization|jwt"
    r"|cookie|webhook(_url)?)$",
    re.IGNORECASE,
)


def role_of(key: Key, value: Any) -> Role:
    dotted, text = ".".join(key), value if isinstance(value, str) else ""
    if _LOCATION_KEYS.fullmatch(dotted) or (dotted == "model.chat_template" and not re.search(r"\{[{%]", text)):
        return Role.LOCATION
    if _TEXT_KEYS.fullmatch(dotted):
        return Role.TEXT
    if is_credential(key[-1], value) or (len(key) > 3 and key[-2] in ("credentials", "auth") and text):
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
    if _CREDENTIAL_NAME.search(name.replace("-", "_")) or re.fullmatch(r"([\w-]+: *)?Bearer (?=.*\d)\S{12,}", text):
        return True
    # Not every name that ends in "token": pad_token and eos_token are settings.
    return name.lower().endswith("_token") and bool(re.fullmatch(r"(?=.*\d)[\w.~+/=:-]{12,}", text))


def map_settings(change: Callable[[Key, Any], Any], value: Any, key: Key = ()) -> Any:
    """A copy of nested settings, with each single value changed."""
    if isinstance(value, dict):
        return {name: map_settings(change, item, (*key, str(name))) for name, item in value.items()}
    if isinstance(value, list):
        return [map_settings(change, item, key) for item in value]
    return change(key, value)


def each_setting(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from each_setting(item, (*key, str(name)))
    elif isinstance(value, list):
        for item in value:
            yield from each_setting(item, key)
    else:
        yield key, value
