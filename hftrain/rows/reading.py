"""Keep account of one row while it is taken apart, so that nothing in it goes missing unnoticed."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hftrain.rows.cells import is_empty, snake_name


def key_name(path: str) -> str:
    """The form in which `data.ignore` is compared with a column or key: without case or list positions."""
    return ".".join(snake_name(step) for step in re.split(r"[.\[\]]+", path) if step and not step.isdecimal()) or path


@dataclass(slots=True)
class Reading:
    """The settings for reading one row, and what was noticed on the way."""

    literal: bool = False
    ignored: frozenset[str] = frozenset()
    in_table: bool = False
    """The row is from a CSV file or a workbook, where every value is text."""
    decimal: str | None = None
    """`data.decimal`."""
    has_semicolons: bool = False
    """The row is from a table with `;` between its cells."""
    media: bool = False
    """Keep a message's pictures and sounds as its `parts`. Otherwise they make a bad row."""
    pictures: bool = False
    """They are for a vision-language model, so an image part may be empty, and stand for one in a column."""
    locate: Callable[[str], Path] = Path
    """Finds a picture or a sound by the path that the row gives."""
    unused: dict[str, list[Any]] = field(default_factory=dict)
    """The values that nothing has read, by column or key, such as `source` or `messages.timestamp`."""
    notes: set[str] = field(default_factory=set)
    """What was done to the row, as keys of `reasons.REASONS`."""
    switches: set[str] = field(default_factory=set)
    """The keys, such as `messages.weight`, that have kept something from being trained."""

    def leave(self, path: str, value: Any) -> None:
        if not is_empty(value):
            self.unused.setdefault(path, []).append(value)

    def ignores(self, path: str) -> bool:
        return bool(self.ignored) and key_name(path) in self.ignored


class Keys:
    """An object whose keys are taken one by one. At the end of the `with` block, the rest count as unused."""

    def __init__(self, values: dict[str, Any], path: str, reading: Reading) -> None:
        self.path, self.reading = path, reading
        self._left: dict[str, tuple[str, Any]] = {}
        for key, value in values.items():
            if snake_name(key) in self._left or reading.ignores(f"{path}.{key}"):
                reading.leave(f"{path}.{key}", value)
            elif value is not None:
                self._left[snake_name(key)] = key, value

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def __enter__(self) -> "Keys":
        return self

    def __exit__(self, *_: object) -> None:
        for key, value in self._left.values():
            self.reading.leave(f"{self.path}.{key}", value)

    def holds_more(self, *names: str) -> bool:
        """Whether a key other than these is left, with a value."""
        return any(name not in names and not is_empty(value) for name, (_, value) in self._left.items())

    def take(self, *names: str) -> Any:
        """The value of the first of these keys that is there."""
        return next((self._left.pop(name)[1] for name in names if name in self._left), None)

    def take_named(self, *names: str) -> tuple[str, Any]:
        """The path and the value of the first of these keys that is there."""
        key, value = next((self._left.pop(name) for name in names if name in self._left), (names[0], None))
        return f"{self.path}.{key}", value

    def take_rest(self) -> dict[str, Any]:
        rest, self._left = dict(self._left.values()), {}
        return rest
