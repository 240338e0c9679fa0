"""Which run folder a command means. A default folder is named by a hash of the settings, which must stay the same when
a URL gets a new signature. And format 1, the first release, hashed some text as it misread it: `1.10` as `1.1`.
"""

import contextlib
import json
import re
import shlex
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

from hftrain.config.overrides import parse_value
from hftrain.config.roles import Key, Role, each_setting, map_settings, role_of
from hftrain.config.schema import Config
from hftrain.config.text_keys import needs_spelling
from hftrain.config.urls import is_url, unsigned_url
from hftrain.config.yaml_text import parse_yaml
from hftrain.errors import UserError

Name = Callable[[Config], str]
Misreading = dict[tuple[Key, str], Any]
"""For a key and its text as typed, the value that format 1 read."""
_MAX_READINGS = 64


def choose_folder(config: Config, name: Name, first_name: Name | None = None) -> str:
    """`name` gives a config's folder. `first_name` gives the one that format 1 chose, where that differs."""
    first_name = first_name or name
    folder = name(_changed(config, _unsigned))
    if _state(folder) is not None:
        return folder
    if _state(signed := first_name(config)) is not None:  # Format 1 named a folder after the credentials too.
        return signed
    for misread in islice(_misreadings(config), _MAX_READINGS):
        with contextlib.suppress(ValueError):  # Format 1 refused that reading.
            earlier = first_name(_changed(config, partial(_as_read, misread)))
            if earlier != signed and (state := _state(earlier)) is not None and state.get("defaults", 1) == 1:
                raise UserError(_explain(misread, earlier, folder))
    return folder


def _changed(config: Config, change: Callable[[Key, Any], Any]) -> Config:
    values = config.to_dict()
    changed = map_settings(change, values)
    return config if changed == values else Config.model_validate(changed)


def _as_read(misread: Misreading, key: Key, value: Any) -> Any:
    return misread.get((key, value), value)


def _unsigned(key: Key, value: Any) -> Any:
    return unsigned_url(value) if role_of(key, value) is Role.LOCATION and is_url(value or "") else value


def _state(folder: str) -> dict[str, Any] | None:
    try:
        return dict(json.loads(Path(folder, "run.json").read_bytes()))
    except OSError:
        return None
    except (ValueError, TypeError):  # Damage is for `hftrain.runs` to report.
        return {}


def _misreadings(config: Config) -> Iterator[Misreading]:
    """What format 1 may have made of the text. That depends on whether it was in quotes, and in a file."""
    readings = {
        (key, value): found
        for key, value in each_setting(config.to_dict())
        if isinstance(value, str) and (found := _readings(key, value))
    }
    for choice in product(*([*found, typed] for (_, typed), found in readings.items())):
        if misread := {setting: read for setting, read in zip(readings, choice, strict=True) if read != setting[1]}:
            yield misread


def _readings(key: Key, typed: str) -> list[Any]:
    """What Hydra and YAML make of this text without quotes, where that differs from it."""
    could_be_number = re.fullmatch(r"[-+.\d][\w.:+-]*|(?i:nan|inf)", typed)
    if not (could_be_number or typed != typed.strip() or "\\" in typed):
        return []
    parsed = parse_value(typed)
    found = [parsed.value()] if parsed and not parsed.is_sweep_override() else []
    if could_be_number and re.fullmatch(r"[-+.]?\w([\w.:+-]*[\w.])?", typed):
        found.append(parse_yaml(typed))
    return [
        read
        for read in dict.fromkeys(read for read in found if isinstance(read, str | int | float))
        if str(read) != typed and (isinstance(read, str) or needs_spelling(key, read, typed))
    ]


def _explain(misread: Misreading, earlier: str, folder: str) -> str:
    table = "".join(
        f"\n  {'.'.join(key)}: {json.dumps(str(read))} then, {json.dumps(typed)} now"
        for (key, typed), read in misread.items()
    )
    return (
        f"{earlier} holds this run, from an earlier release that did not keep text as it was typed:{table}\n"
        f"To continue it, write the earlier values, or run: hftrain {shlex.quote(f'{earlier}/config.yaml')}\n"
        f"To start a new run with today's, add: {shlex.quote('output_dir=' + str(Path(folder).absolute()))}"
    )
