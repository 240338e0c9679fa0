"""Turn `_target_` entries into callables, with errors that name the key."""

import copy
import inspect
import os
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from hydra._internal.utils import _locate  # get_object does the same, but also logs each failure.
from hydra.errors import InstantiationException
from hydra.utils import instantiate

from hftrain.config.credentials import refuse_removed_secrets
from hftrain.config.roles import Key, each_setting, map_settings
from hftrain.config.section import Target
from hftrain.errors import UserError, did_you_mean

given = SimpleNamespace()
"""The objects of the running Python call that cannot be imported. Its config names each as `__main__.NAME`."""


def locate(path: str, key: str) -> Any:
    """Import the object at a dotted path, which may be in the working directory."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return _locate(_importable(path))
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        if isinstance(cause, UserError):
            raise cause from None
        if path.startswith("__main__."):
            raise UserError(
                f"{key}: '{path}' is an object of the notebook or script that started this run. Give it again to "
                f"the call from Python, or put it in a file and set {key}=MODULE.NAME."
            ) from None
        raise UserError(
            f"{key}: cannot import '{path}' ({cause}). Give the dotted path of something that is installed "
            "or in the working directory."
        ) from error


def bind(entry: Target, key: str) -> Callable[..., Any]:
    """The entry's target with its sibling keys bound. Nested `_target_` entries are built."""
    function = locate(entry.target, f"{key}._target_")
    if not callable(function):
        raise UserError(f"{key}._target_: '{entry.target}' is not a function or class.")
    _check_keywords(function, entry.options, key)
    refuse_removed_secrets(entry.options, tuple(key.split(".")))
    options = copy.deepcopy(entry.options)
    # Only these go through Hydra, which would resolve a `${` in text a second time.
    nested = {name: item for name, item in options.items() if any("_target_" in at for at, _ in each_setting(item))}
    try:
        return partial(function, **options | instantiate(map_settings(_for_hydra, nested), _convert_="all"))
    except InstantiationException as error:
        raise UserError(f"{key}: {error}") from error


def _check_keywords(function: Callable[..., Any], options: dict[str, Any], key: str) -> None:
    try:
        signature = inspect.signature(function)
    except ValueError:
        return
    for name in options:
        try:
            signature.bind_partial(**{name: None})
        except TypeError:
            hint = did_you_mean(name, signature.parameters, f"{key}.")
            raise UserError(f"{key}.{name} is not one of its target's parameters.{hint}") from None


def _importable(path: str) -> str:
    name = path.removeprefix("__main__.")
    return f"{__name__}.given.{name}" if name != path and name in vars(given) else path


def _for_hydra(key: Key, value: Any) -> Any:
    return _importable(value) if key[-1] == "_target_" and isinstance(value, str) else value
