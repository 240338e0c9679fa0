"""Turn a caller's settings, rows and objects into the overrides that a command line would give."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from omegaconf import OmegaConf

from hftrain.api.given_objects import is_function_or_class, name_of, path_of, path_of_maker, unused_name
from hftrain.api.given_rows import is_table, plain_value, save_rows
from hftrain.config.groups import GROUPS, choices, defines_own_method
from hftrain.errors import UserError

Setting = tuple[str, Any]
_KEYWORDS = {
    "callbacks": "callbacks",
    "hooks": "hooks",
    "metrics": "evaluation.metrics",
    "rewards": "trainer.rewards",
}
_COLLECTION = re.compile(r"callbacks|hooks|evaluation\.functions|trainer\.rewards")
_ENTRY = re.compile(rf"({_COLLECTION.pattern})\.[^.]+")
_ONE_TARGET = re.compile(r"model|tokenizer|dataset|trainer")
_DOTTED_PATH = re.compile(r"method\.\w+|.+\._target_")
_DATA = re.compile(r"data\.(train|eval)(\.path)?")
_NAME = re.compile(r"[\w-]+", re.ASCII)


def as_overrides(overrides: Any, train_data: Any = None, eval_data: Any = None, **objects: Any) -> list[str]:
    """`objects` are `callbacks`, `hooks`, `metrics` and `rewards`. The result holds within an `isolated` call."""
    words = [] if isinstance(overrides, Mapping) else _words(overrides)
    given = list(overrides.items()) if isinstance(overrides, Mapping) else []
    given += [(_KEYWORDS[name], value) for name, value in objects.items() if value is not None]
    for part, data in (("train", train_data), ("eval", eval_data)):
        if data is not None:
            given.append((f"data.{part}", as_source(data, f"{part}_data")))
    settings = _merged(setting for key, value in given for setting in _flattened(str(key), value))
    words += _chosen_groups(settings)
    # Hydra is given placeholders, or it would parse text such as "007" or "${x}".
    values = list(settings.values())
    resolver = f"hftrain_given_{id(values)}"
    OmegaConf.register_new_resolver(resolver, lambda index: values[index])
    return words + [
        f"{key}={{}}" if value == {} else f"{key}=${{{resolver}:{index}}}"
        for index, (key, value) in enumerate(settings.items())
    ]


def as_source(data: Any, name: str) -> str:
    """What `data.train` takes, for rows in memory or for a path."""
    return str(os.fspath(data)) if isinstance(data, str | os.PathLike) else save_rows(data, name)


def _words(overrides: Any) -> list[str]:
    if isinstance(overrides, str | os.PathLike):
        if not (path := str(os.fspath(overrides))).endswith((".yaml", ".yml")):
            raise UserError("overrides: one string must be a .yaml file's path. Put key=value strings in a list.")
        return [path]
    words = list(overrides) if isinstance(overrides, Iterable) and not is_table(overrides) else [overrides]
    for word in words:
        if not isinstance(word, str | os.PathLike):
            raise UserError(
                f"overrides must be a dict, a .yaml file's path or a list of key=value strings, but it has a value "
                f"of type {type(word).__name__}. Rows go in train_data= and eval_data=."
            )
    return [str(os.fspath(word)) for word in words]


def _flattened(key: str, value: Any) -> Iterator[Setting]:
    """The single settings under a key, as plain data."""
    if key == "evaluation.metrics" and value is not None:
        yield from _metrics(value)
    elif _COLLECTION.fullmatch(key):
        for name, entry in _named(key, value).items():
            yield from _flattened(f"{key}.{name}", entry)
    elif isinstance(value, Mapping) and _holds_settings(key, value):
        for name, item in value.items():
            yield from _flattened(f"{key}.{name}", item)
    elif _ENTRY.fullmatch(key) or (_ONE_TARGET.fullmatch(key) and callable(value)):
        yield from _entry(key, value)
    else:
        yield key, _plain(key, value)


def _holds_settings(key: str, values: Mapping[Any, Any]) -> bool:
    """Whether these are settings. Below a section's keys, a dict such as {"layers.0": 8} is one value."""
    return bool(values) and ("." not in key or all(isinstance(name, str) and _NAME.fullmatch(name) for name in values))


def _metrics(metrics: Any) -> Iterator[Setting]:
    """hftrain's own metrics are names, and the caller's are functions."""
    if not isinstance(metrics, Mapping):
        metrics = _listed(metrics)
        if names := [metric for metric in metrics if isinstance(metric, str)]:
            yield "evaluation.metrics", names
        elif not metrics:
            yield "evaluation.metrics", []
        metrics = [metric for metric in metrics if not isinstance(metric, str)]
    yield from _flattened("evaluation.functions", metrics)


def _listed(things: Any) -> list[Any]:
    return list(things) if isinstance(things, list | tuple) else [] if things is None else [things]


def _named(key: str, entries: Any) -> Mapping[str, Any]:
    """The entries of a dict, or those of a list under the names of their functions and classes."""
    if isinstance(entries, Mapping):
        for name in entries:
            if not all(map(_NAME.fullmatch, str(name).split("."))):
                raise UserError(f"{key}: the name {name!r} may have only ASCII letters, digits, _ and -.")
        return entries
    named: dict[str, Any] = {}
    for entry in _listed(entries):
        target = entry.get("_target_") if isinstance(entry, Mapping) else entry
        target = target[0] if isinstance(target, tuple) and target else target
        name = target.rpartition(".")[2] if isinstance(target, str) else name_of(target)
        named[unused_name(re.sub(r"\W", "_", name, flags=re.ASCII), named)] = entry
    return named


def _entry(key: str, thing: Any) -> Iterator[Setting]:
    """The `_target_` entry that an object stands for."""
    if key.startswith("trainer.rewards.") and isinstance(thing, tuple) and len(thing) == 2:
        thing, weight = thing
        yield f"{key}.weight", _plain(f"{key}.weight", weight)
    # As settings, a partial's arguments are stored, and tell one run from another.
    if isinstance(thing, partial) and not thing.args and all(map(_is_simple, thing.keywords.values())):
        yield from ((f"{key}.{name}", value) for name, value in thing.keywords.items())
        thing = thing.func
    yield f"{key}._target_", _plain(f"{key}._target_", thing)


def _is_simple(value: Any) -> bool:
    return value is None or type(value) in (str, int, float, bool)


def _plain(key: str, value: Any) -> Any:
    value = plain_value(value)
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if value is None or (isinstance(value, int | float) and not key.endswith("._target_")):
        return value
    if isinstance(value, Mapping):
        return {name: _plain(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(key, item) for item in value]
    if is_table(value) and (data := _DATA.fullmatch(key)):
        return save_rows(value, f"{data[1]}_data")
    if _DOTTED_PATH.fullmatch(key):
        return _dotted_path(key, value)
    raise UserError(
        f"{key} cannot be of type {type(value).__name__}, because a run stores its settings. Give text, a number, a "
        "list or a dict."
    )


def _dotted_path(key: str, thing: Any) -> str:
    if is_function_or_class(thing):
        return path_of(thing)
    if re.fullmatch(r"callbacks\.[^.]+\._target_", key):
        if not hasattr(thing, "on_train_begin"):
            raise UserError(f"callbacks: a value of type {type(thing).__name__} is not a TrainerCallback.")
        return path_of_maker(thing)
    if callable(thing) and _ENTRY.fullmatch(key.removesuffix("._target_")):
        return path_of(thing)
    raise UserError(f"{key} must be a function or a class, not an object of type {type(thing).__name__}.")


def _merged(settings: Iterable[Setting]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key, value in settings:
        if merged.get(key) not in (None, [], value):
            raise UserError(f"{key} is given twice, with different values. Remove one.")
        merged[key] = value
    return merged


def _chosen_groups(settings: dict[str, Any]) -> Iterator[str]:
    """Take out `method`, `peft` and `recipe`. As in a YAML file, a group's `name` chooses it too."""
    for group in GROUPS:
        name = settings.pop(group, None)
        entry = {key.split(".")[1]: value for key, value in settings.items() if key.startswith(f"{group}.")}
        is_choice = entry.get("name") in choices(group)
        if is_choice and group == "method":
            trainer = settings.get("trainer._target_", settings.get("trainer"))
            is_choice = not defines_own_method(entry, None if trainer is None else str(trainer))
        if not name and is_choice:
            name = settings.pop(f"{group}.name")
        if name:
            yield f"{group}={name}"
