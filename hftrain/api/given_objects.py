"""Give a caller's functions, classes and objects the dotted paths that a config holds.

A path is stored with the run and compared when it continues, so it is the same in every process.
"""

import hashlib
import inspect
import re
import sys
from collections.abc import Iterable
from functools import partial, reduce
from types import CodeType
from typing import Any

from hftrain.config.targets import given


def path_of(thing: Any) -> str:
    """The path by which `locate` finds it during this call. One that can be imported works in every process."""
    return _import_path(thing) or _register(_stand_in_name(thing), thing)


def path_of_maker(thing: Any) -> str:
    """For an object that exists already, where a `_target_` would make one."""
    return _register(_stand_in_name(thing), lambda: thing)


def is_function_or_class(thing: Any) -> bool:
    return inspect.isroutine(thing) or isinstance(thing, type | partial)


def name_of(thing: Any) -> str:
    if isinstance(thing, partial):
        return name_of(thing.func)
    return re.sub(r"\W", "", getattr(thing, "__name__", type(thing).__name__))


def unused_name(name: str, taken: Iterable[str]) -> str:
    names = set(taken)
    return next(free for free in [name, *(f"{name}_{n}" for n in range(2, len(names) + 2))] if free not in names)


def _import_path(thing: Any) -> str | None:
    module, name = getattr(thing, "__module__", ""), getattr(thing, "__qualname__", "")
    found = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))
    return f"{module}.{name}" if found is thing and module != "__main__" else None


def _stand_in_name(thing: Any) -> str:
    """A cell's function keeps its name, under which a later call finds it. Nothing else may be mistaken for it."""
    name = name_of(thing)
    if name == "lambda":  # Only its code tells it from another.
        code = _described(getattr(thing, "func", thing).__code__)
        return f"given_lambda_{hashlib.sha256(code.encode()).hexdigest()[:8]}"
    return name if getattr(sys.modules["__main__"], name, None) is thing else f"given_{name}"


def _described(constant: Any) -> str:
    """Without a file, a line, an address or an order that differs between processes."""
    if isinstance(constant, CodeType):
        return repr([constant.co_code, constant.co_names, *map(_described, constant.co_consts)])
    return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)


def _register(name: str, thing: Any) -> str:
    name = unused_name(name, (taken for taken, other in vars(given).items() if other is not thing))
    setattr(given, name, thing)
    return f"__main__.{name}"
