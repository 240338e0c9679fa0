"""The books of a conversion: their keys that are left, our settings so far, and what the user must be told."""

import textwrap
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hftrain.config.groups import GROUPS
from hftrain.errors import UserError

MISSING = "FILL_IN"
"""Hydra's own mark, ???, would leave the key at its default without a word."""
_ORDER = (*GROUPS, "model", "data", "train_batch_size", "args", "trainer")


@dataclass
class Notes:
    """They name keys, and never show a value that was not carried, since it may be a secret."""

    carried: list[str] = field(default_factory=list)
    defaults: list[str] = field(default_factory=list)
    unneeded: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    unsupported: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    checks: list[str] = field(default_factory=list)

    def text(self, tool: str) -> str:
        sections = {
            "Carried": [", ".join(self.carried)] * bool(self.carried),
            f"{tool}'s defaults, written out": [", ".join(self.defaults)] * bool(self.defaults),
            "Not needed": [f"{', '.join(keys)}: {why}." for why, keys in self.unneeded.items()],
            "Not supported, and left out": [f"{', '.join(keys)}: {why}." for why, keys in self.unsupported.items()],
            "Check": list(dict.fromkeys(self.checks)),
        }
        wrap = textwrap.TextWrapper(110, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False).fill
        return "\n".join(f"{title}:\n" + "\n".join(map(wrap, lines)) for title, lines in sections.items() if lines)


@dataclass
class Conversion:
    left: dict[str, Any]
    file: Path
    devices: int = 1
    settings: dict[str, Any] = field(default_factory=dict)
    """By dotted key."""
    notes: Notes = field(default_factory=Notes)
    prefix: str = ""
    """Where `left` is in their file."""

    def __post_init__(self) -> None:
        self.left = {str(key): value for key, value in self.left.items()}
        for key in [key for key, value in self.left.items() if value in (None, "", [], {})]:
            del self.left[key]
            self.notes.unneeded["it has no value"].append(self.prefix + key)

    def inside(self, place: str, values: Any, settings: dict[str, Any] | None = None) -> "Conversion":
        """For a section of their file. Its settings are the whole config's, unless it is given its own."""
        if not isinstance(values, dict):
            raise self.error(place, "it must hold keys and values")
        own = self.settings if settings is None else settings
        return Conversion(values, self.file, self.devices, own, self.notes, f"{self.prefix}{place}.")

    def error(self, key: str, problem: str) -> UserError:
        return UserError(f"{self.file}: {self.prefix}{key}: {problem}.")

    def take(self, key: str, default: Any = None) -> Any:
        """The value of a key that the caller carries."""
        if key not in self.left:
            return default
        self.notes.carried.append(self.prefix + key)
        return self.left.pop(key)

    def count(self, key: str, default: int) -> int:
        if type(value := self.take(key, default)) is not int or value < 1:
            raise self.error(key, "it must be a whole number of 1 or more")
        return value

    def carry(self, key: str, ours: str, default: Any = None, convert: Callable[[Any], Any] | None = None) -> None:
        """`default` is theirs, where hftrain's own may differ."""
        if key in self.left:
            value = self.take(key)
            try:
                self.settings[ours] = convert(value) if convert else value
            except (ValueError, TypeError, ArithmeticError) as error:
                raise self.error(key, f"cannot read its value ({error})") from error
        elif default is not None:
            self.default(ours, default)

    def carry_all(self, ours_by_theirs: dict[str, str]) -> None:
        for key, ours in ours_by_theirs.items():
            self.carry(key, ours)

    def default(self, ours: str, value: Any) -> None:
        if ours not in self.settings:
            self.settings[ours] = value
            self.notes.defaults.append(f"{ours}={'null' if value is None else value}")

    def not_needed(self, keys: str, why: str) -> None:
        """`keys` are separated by spaces."""
        for key in self._remove(keys):
            self.notes.unneeded[why].append(self.prefix + key)

    def unsupported(self, keys: str, why: str) -> None:
        for key in keys.split():
            if self.left.get(key) is False:
                self.not_needed(key, "it is turned off")
        for key in self._remove(keys):
            self.notes.unsupported[why].append(self.prefix + key)

    def check(self, sentence: str) -> None:
        self.notes.checks.append(sentence)

    def close(self) -> None:
        for key in list(self.left):
            if self.left.pop(key) is False:
                self.notes.unneeded["it is turned off"].append(self.prefix + key)
            else:
                self.notes.unsupported["hftrain has no such setting"].append(self.prefix + key)

    def config(self) -> dict[str, Any]:
        tree: dict[str, Any] = {}
        for key, value in self.settings.items():
            *sections, name = key.split(".")
            node = tree
            for section in sections:
                node = node.setdefault(section, {})
            node[name] = value
        return dict(sorted(tree.items(), key=lambda item: (*_ORDER, item[0]).index(item[0])))

    def _remove(self, keys: str) -> list[str]:
        found = [key for key in keys.split() if key in self.left]
        for key in found:
            del self.left[key]
        return found


def names(value: Any) -> list[str]:
    """From a list, or from text with commas."""
    return [str(each).strip() for each in (value if isinstance(value, list) else str(value).split(","))]
