"""What `model.name` refers to."""

import json
from pathlib import Path

from hftrain.errors import UserError

ADAPTER_CONFIG = "adapter_config.json"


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


def adapter_config(name: str, revision: str | None = None) -> dict | None:
    file: Path | str | None = Path(name, ADAPTER_CONFIG)
    if not Path(name).is_dir():
        from transformers.utils import find_adapter_config_file

        file = find_adapter_config_file(name, revision=revision)
    return json.loads(Path(file).read_text()) if file and Path(file).is_file() else None
