"""Defaults change between releases, and a run keeps those that it started with. defaults.yaml lists every set."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from hftrain.config.schema import Config

Tree = dict[str, Any]
DESCRIPTIVE = ("columns", "architectures")
"""These keys of `method` describe its code, so they always have today's values, and define no run."""


@cache
def history() -> list[Tree]:
    text = Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8")
    return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def defaults(version: int, groups: dict[str, str]) -> Tree:
    """The defaults of a run that started under this set, counted from 1. Keys that came later are there too."""
    later = [entry.get("earlier", {}) for entry in reversed(history()[version:])]
    return fold([*later, *history()[:version]], groups)


def fold(sets: Sequence[Tree], groups: dict[str, str]) -> Tree:
    """What these sets give for a choice of method, adapter and recipe. Later sets win."""

    def option(group: str, name: str | None) -> Tree:
        return _merged(*(entry.get(group, {}).get(name, {}) for entry in sets))

    recipe = option("recipe", groups.get("recipe"))
    groups = {"method": "sft", "peft": "none"} | recipe.pop("groups", {}) | groups
    base = _merged(*(entry.get("base", {}) for entry in sets))
    return _merged(base, option("method", groups["method"]), option("peft", groups["peft"]), recipe)


@dataclass
class Request:
    """What the user asked for, as opposed to what hftrain filled in."""

    groups: dict[str, str]
    given: Tree
    """The keys that the user set. A value that is no dict stands for all that is under its key."""

    @classmethod
    def of(cls, config: Config, from_file: Tree, overrides: Sequence[str]) -> "Request":
        words = [word.lstrip("+~").partition("=") for word in overrides]
        groups = {
            key: name for key, _, name in words if key in ("method", "peft", "recipe") and name not in ("", "null")
        }
        recipe = _merged(*(entry.get("recipe", {}).get(groups.get("recipe"), {}) for entry in history()))
        given = _without(from_file, recipe)  # A recipe overrules the file.
        if any(all(name not in entry.get(group, {}) for entry in history()) for group, name in groups.items()):
            given = _merged(given, _differences(config.to_dict(), Config().to_dict()))  # From the user's own cfgs/.
        for key, _, _ in words:
            if key not in ("method", "peft", "recipe"):
                given = _with_key(given, key.split("."))
        return cls(groups, given)

    def under(self, version: int, config: Config) -> Tree:
        """The config's values, with an earlier set of defaults in place of today's."""
        values, earlier = config.to_dict(), defaults(version, self.groups)
        then = values | _overlay(earlier, values, {key: self.given[key] for key in earlier if key in self.given})
        return then | {"method": then["method"] | {key: values["method"][key] for key in DESCRIPTIVE}}


def defaults_version(config: Config) -> int:
    """The set of defaults that the run started with: the newest, unless it continues from saved work."""
    return saved.get("defaults", 1) if (saved := _saved_work(config)) else len(history())


def saved_choices(config: Config) -> Tree | None:
    """What hftrain chose for the run when it started: None for a new run, and nothing for a plain Trainer's."""
    if saved := _saved_work(config):
        return saved.get("chosen", {})
    return {} if any(map(_is_a_plain_trainers, _continued_folders(config))) else None


def _continued_folders(config: Config) -> list[Path]:
    origins = [config.resume_from] if config.resume_from and config.resume_mode != "weights" else []
    return [Path(folder).expanduser() for folder in (config.output_dir, *origins)]


def _is_a_plain_trainers(folder: Path) -> bool:
    """In a folder of hftrain's, a checkpoint without a manifest is one that a kill cut short."""
    places = [place for place in (folder, *folder.glob("checkpoint-*")) if (place / "trainer_state.json").is_file()]
    return any((place / "complete.json").is_file() or not (folder / "run.json").exists() for place in places)


def _saved_work(config: Config) -> Tree:
    records = (saved for folder in _continued_folders(config) for saved in _saved_records(folder))
    return next((saved for saved in records if saved.get("defaults", 1) in range(1, len(history()) + 1)), {})


def _saved_records(folder: Path) -> Iterator[Tree]:
    """run.json once the run has saved, then its checkpoints' manifests. Damage is for `hftrain.runs` to report."""
    for path in (folder / "run.json", folder / "complete.json", *folder.glob("checkpoint-*/complete.json")):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            if (saved := json.loads(path.read_bytes())).get("checkpoint_step") or saved.get("settings"):
                yield saved


def _overlay(under: Tree, values: Tree, given: Tree) -> Tree:
    result = dict(under)
    for key, inside in given.items():
        if key not in values:
            result.pop(key, None)
        elif isinstance(inside, dict) and isinstance(values[key], dict):
            result[key] = _overlay(under[key] if isinstance(under.get(key), dict) else {}, values[key], inside)
        else:
            result[key] = values[key]
    return result


def _merged(*trees: Tree) -> Tree:
    result: Tree = {}
    for tree in trees:
        for key, value in tree.items():
            both = isinstance(value, dict) and isinstance(result.get(key, {}), dict)
            result[key] = _merged(result.get(key, {}), value) if both else value
    return result


def _without(tree: Tree, other: Tree) -> Tree:
    both = {key for key, value in tree.items() if isinstance(value, dict) and isinstance(other.get(key), dict)}
    return {key: _without(tree[key], other[key]) if key in both else tree[key] for key in both | (tree.keys() - other)}


def _differences(tree: Tree, other: Tree) -> Tree:
    return {
        key: _differences(value, other[key]) if isinstance(value, dict) and isinstance(other.get(key), dict) else True
        for key, value in tree.items()
        if key not in other or value != other[key]
    }


def _with_key(given: Any, path: list[str]) -> Any:
    if not path or not isinstance(given, dict):
        return True
    return given | {path[0]: _with_key(given.get(path[0], {}), path[1:])}
