"""The options of `method=`, `peft=` and `recipe=`: hftrain's own, and those under `cfgs/` in the working directory."""

from pathlib import Path
from typing import Any

from hftrain.config.paths import CONFIG_DIR
from hftrain.config.yaml_text import read_yaml

GROUPS = ("method", "peft", "recipe")


def choices(group: str) -> list[str]:
    return sorted(_files(group))


def method_file(name: str) -> dict[str, Any]:
    """What a method's own YAML says; nothing if it has none."""
    path = _files("method").get(name)
    return (read_yaml(path) or {}) if path else {}


def _files(group: str) -> dict[str, Path]:
    """As in Hydra's search path, hftrain's own file wins over another of its name."""
    return {path.stem: path for root in (Path("cfgs"), CONFIG_DIR) for path in (root / group).glob("*.yaml")}
