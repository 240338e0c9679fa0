"""Copy the code and the config, so that later edits don't reach a queued or requeued job."""

import ast
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hftrain.cluster.handover import Handover
from hftrain.cluster.launch import accelerate_file
from hftrain.config.paths import ACCELERATE_CONFIG_DIR, CONFIG_DIR, PACKAGE_DIR
from hftrain.config.roles import each_setting
from hftrain.config.schema import Config

MAX_FILE_BYTES = 2**20  # A larger file inside a user's package is data or weights, unless it is Python.


def take_snapshot(config: Config, folder: Path) -> None:
    """Write `folder/code`, for the front of PYTHONPATH, and `folder/config.yaml`, without its secrets."""
    code, values = folder / "code", config.to_dict()
    _copy(PACKAGE_DIR, code / "hftrain")
    for bundled in (CONFIG_DIR, ACCELERATE_CONFIG_DIR):  # Inside the package, as in a wheel.
        _copy(bundled, code / "hftrain" / bundled.name)
    for path in users_code(values):
        _copy(path, code / path.name)
    if config.slurm.accelerate_config:
        copied = shutil.copyfile(accelerate_file(config.slurm.accelerate_config), folder / "accelerate.yaml")
        values["slurm"]["accelerate_config"] = str(copied)
    (folder / "config.yaml").write_text(Handover(config).config_file(values), encoding="utf-8")


def users_code(values: dict[str, Any]) -> list[Path]:
    """The modules and packages in the working directory that the config names, and those that they import."""
    found: list[Path] = []
    names = [value for _, value in each_setting(values) if isinstance(value, str) and "." in value]
    while names:
        if (path := _top_level_source(names.pop())) and path not in found:
            found.append(path)
            names += [name for file in ([path] if path.is_file() else path.rglob("*.py")) for name in _imports(file)]
    return found


def _top_level_source(dotted: str) -> Path | None:
    parts = dotted.split(".")
    if parts[0] == "hftrain" or len(dotted) > 200 or not all(part.isidentifier() for part in parts):
        return None
    for count in range(1, len(parts) + 1):
        module = Path(*parts[:count])
        if (module / "__init__.py").is_file():
            return Path(parts[0])
        if module.with_suffix(".py").is_file():
            return Path(parts[0]) if count > 1 else module.with_suffix(".py")
    return None


def _imports(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # It cannot be imported either.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield from (f"{node.module}.{alias.name}".removesuffix(".*") for alias in node.names)


def _copy(source: Path, destination: Path) -> None:
    def left_out(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if not _is_code(Path(parent, name), destination)]

    if source.is_dir():
        shutil.copytree(source, destination, ignore=left_out, dirs_exist_ok=True)
    else:
        shutil.copyfile(source, destination)


def _is_code(path: Path, destination: Path) -> bool:
    if path.name.startswith(".") or path.name == "__pycache__" or not path.exists():
        return False
    if path.is_dir():  # Run folders may lie inside the package, this run's among them.
        return not ((path / "run.json").exists() or destination.resolve().is_relative_to(path.resolve()))
    return path.suffix in (".py", ".so") or path.stat().st_size <= MAX_FILE_BYTES
