"""What `model.name` refers to."""

import json
from pathlib import Path
from typing import Any

from hftrain.errors import UserError

ADAPTER_CONFIG = "adapter_config.json"
CONFIG_CHANGES = "config_changes.json"
"""Beside an adapter: the `model.config` settings that its base model had in training."""


def resolve_model(name: str) -> str:
    """A Hub id as it is, or the folder that holds the weights: for a run, its final/."""
    path = Path(name).expanduser()
    if (path / "run.json").is_file():
        if not (path / "final").is_dir():
            raise UserError(f"The run {name} has no final model. Finish it, or name one of its checkpoint folders.")
        return str(path / "final")
    if path.is_file() or (not path.exists() and (name.startswith(("/", ".", "~")) or name.count("/") > 1)):
        raise UserError(f"'{name}' is not a folder or a Hub id. Give a model's folder, or an id such as org/model.")
    return str(path) if path.is_dir() else name


def adapter_base(name: str, revision: str | None = None) -> str | None:
    """The model under the adapter at this folder or Hub id; None if it is not an adapter."""
    config = adapter_config(name, revision)
    return config["base_model_name_or_path"] if config else None


def adapter_config(name: str, revision: str | None = None) -> dict[str, Any]:
    return model_json(name, ADAPTER_CONFIG, revision)


def model_json(name: str, file_name: str, revision: str | None = None) -> dict[str, Any]:
    """A JSON file of a model in a folder or on the Hub; empty if it has none."""
    file: Path | str | None = Path(name, file_name)
    if not Path(name).is_dir():
        from transformers.utils import cached_file

        optional = {f"_raise_exceptions_for_{case}": False for case in ("missing_entries", "connection_errors")}
        file = cached_file(name, file_name, revision=revision, **optional)
    return json.loads(Path(file).read_bytes()) if file and Path(file).is_file() else {}
