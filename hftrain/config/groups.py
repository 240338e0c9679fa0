"""The options of `method=`, `peft=` and `recipe=`: hftrain's own, and those under `cfgs/` in the working directory."""

from pathlib import Path
from typing import Any

from hftrain.config.defaults import history
from hftrain.config.paths import CONFIG_DIR
from hftrain.config.yaml_text import read_yaml

GROUPS = ("method", "peft", "recipe")


def choices(group: str) -> list[str]:
    return sorted(_files(group))


def method_file(name: str) -> dict[str, Any]:
    """What a method's own YAML says; nothing if it has none."""
    path = _files("method").get(name)
    return (read_yaml(path) or {}) if path else {}


def own_file_wins(group: str, name: str) -> bool:
    """A later release may take a name that a user has given to a file already, so only the first one's are reserved."""
    own = Path("cfgs", group, f"{name}.yaml")
    is_own = group in GROUPS and own.is_file() and not own.parent.samefile(CONFIG_DIR / group)
    return is_own and name not in history()[0][group]


def defines_own_method(entry: dict[str, Any], trainer: str | None) -> bool:
    """Whether a config's `method` is the user's, although a later release has a method of its name."""
    name = entry["name"]
    if name in history()[0]["method"] or own_file_wins("method", name):
        return False
    ours = method_file(name)
    if ours["method"]["model"] == "causal_lm":  # That is the default, so only the Trainer can tell the two apart.
        return trainer not in (None, ours["trainer"]["_target_"])
    names_code = entry.keys() & {"encoder", "arguments"} or trainer
    return entry["model"] != ours["method"]["model"] if "model" in entry else bool(names_code)


def _files(group: str) -> dict[str, Path]:
    own = {path.stem: path for path in Path("cfgs", group).glob("*.yaml")}
    bundled = (path for path in (CONFIG_DIR / group).glob("*.yaml") if not own_file_wins(group, path.stem))
    return own | {path.stem: path for path in bundled}
