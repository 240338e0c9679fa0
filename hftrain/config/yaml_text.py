"""Read and write configs as YAML, so that text stays as it was typed."""

import re
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf._utils import get_omega_conf_dumper, get_yaml_loader

from hftrain.config.credentials import REDACTED_IN_TEXT, has_lost_a_secret
from hftrain.config.roles import Key, map_settings
from hftrain.config.text_keys import needs_spelling
from hftrain.config.urls import REDACTED

_MARKS_ARE_TEXT = "# Text in this file is as it was typed, also where it looks redacted.\n"


@dataclass(frozen=True)
class _Scalar:
    """A number or truth value, until its key says whether it is text."""

    parsed: Any
    typed: str


def parse_yaml(source: str | IO[str], key: Key = ()) -> Any:
    """As OmegaConf reads it, except that text keys keep their spelling. `key` is where the values belong."""

    def scalar(loader: Any, node: Any) -> _Scalar:
        return _Scalar(yaml.SafeLoader.yaml_constructors[node.tag](loader, node), node.value)

    loader = get_yaml_loader()  # A new class each time.
    for kind in ("int", "float", "bool"):
        loader.add_constructor(f"tag:yaml.org,2002:{kind}", scalar)
    return _unwrapped(yaml.load(source, loader), key)


def read_yaml(path: Path, key: Key = ()) -> Any:
    with path.open(encoding="utf-8") as file:
        values = parse_yaml(file, key)
    return with_losses_marked({} if values is None else values, path.read_text(encoding="utf-8"))


def with_losses_marked(values: Any, text: str) -> Any:
    """The first release also redacted within text. In a config that it stored, mark such text as having lost a part."""
    is_stored = isinstance(values, dict) and {"method", "packing", "save_final_model", "dry_run"} <= values.keys()
    return map_settings(_marked_as_removed, values) if is_stored and _MARKS_ARE_TEXT not in text else values


def to_yaml(values: dict[str, Any], interpolations: Collection[str] = ()) -> str:
    """YAML that composes back to these values. Text that looks like an interpolation stays text, unless listed."""
    has_marks = map_settings(_marked_as_removed, values) != values
    plain = map_settings(lambda _, value: value if value in interpolations else _escaped(value), values)
    text = yaml.dump(plain, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=sys.maxsize)
    return _MARKS_ARE_TEXT * has_marks + text


class TextKeepingSource(FileConfigSource):
    """Lets Hydra read the user's own `cfgs/` through `read_yaml`."""

    @staticmethod
    def scheme() -> str:
        return "hftrain"

    def load_config(self, config_path: str) -> ConfigResult:
        result = super().load_config(config_path)
        package = result.header.get("package") or config_path.rpartition("/")[0]
        key = tuple(part for part in package.split(".") if part != "_global_")
        result.config = OmegaConf.create(read_yaml(Path(self.path, self._normalize_file_name(config_path)), key))
        return result


class _Dumper(get_omega_conf_dumper()):  # type: ignore[misc]
    def choose_scalar_style(self) -> str:
        # In single quotes, these would come back as a space or as another line break.
        return '"' if re.search("[\x85\u2028\u2029]", self.event.value) else super().choose_scalar_style()


def _unwrapped(value: Any, key: Key) -> Any:
    if isinstance(value, dict):
        names = [name.parsed if isinstance(name, _Scalar) else name for name in value]
        return {name: _unwrapped(item, (*key, str(name))) for name, item in zip(names, value.values(), strict=True)}
    if isinstance(value, list):
        return [_unwrapped(item, key) for item in value]
    if isinstance(value, _Scalar):
        return value.typed if needs_spelling(key, value.parsed, value.typed) else value.parsed
    return value


def _escaped(value: Any) -> Any:
    """With each `${` escaped, so that OmegaConf reads it as text."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _marked_as_removed(key: Key, value: Any) -> Any:
    may_be_from_format_1 = isinstance(value, str) and not has_lost_a_secret(key, value)
    return value.replace(REDACTED, REDACTED_IN_TEXT) if may_be_from_format_1 else value
