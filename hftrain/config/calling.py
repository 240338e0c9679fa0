"""Call a user's function or class with those of hftrain's values that it asks for by name."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hftrain.config.section import Target
from hftrain.config.targets import bind
from hftrain.errors import UserError


class UserFunction:
    """`key` is its place in the config. With `fill_kwargs`, its `**kwargs` gets every value that it does not name."""

    def __init__(self, function: Callable[..., Any], key: str, fill_kwargs: bool = False) -> None:
        self.function, self.key, self._fill_kwargs = function, key, fill_kwargs
        try:
            self._signature: inspect.Signature | None = inspect.signature(function)
        except ValueError:  # Some built-in functions have none.
            self._signature = None

    @classmethod
    def of(cls, entry: Target, key: str, fill_kwargs: bool = False) -> "UserFunction":
        return cls(bind(entry, key), key, fill_kwargs)

    @property
    def target(self) -> Any:
        """The function or class itself, without its settings."""
        return self.function.func if isinstance(self.function, partial) else self.function

    def check(self, offered: Sequence[str], positional: Sequence[str] = ()) -> None:
        """Refuse a function that could not be called with values of these names."""
        if not self._signature:
            return
        try:
            given = self._signature.bind_partial(*positional, **self._wanted(dict.fromkeys(offered))).arguments
        except TypeError as error:
            raise UserError(f"{self.key}: its target must take ({', '.join(positional)}), but: {error}.") from None
        for name, each in self._signature.parameters.items():
            if name not in given and each.default is each.empty and not each.kind.name.startswith("VAR_"):
                raise UserError(f"{self.key}.{name} is required. Set it, or use one of: {', '.join(sorted(offered))}.")

    def __call__(self, /, *positional: Any, **offered: Any) -> Any:
        return self.function(*positional, **self._wanted(offered))

    def _wanted(self, offered: dict[str, Any]) -> dict[str, Any]:
        """A value from the config wins over an offered one."""
        parameters = self._signature.parameters if self._signature else {}
        takes_all = self._fill_kwargs and any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        given = self.function.keywords if isinstance(self.function, partial) else {}
        return {
            name: value for name, value in offered.items() if name not in given and (takes_all or name in parameters)
        }
