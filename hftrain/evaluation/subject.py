"""What RUN names on the command line: its weights, the config that goes with them, and its base model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from hftrain.config.compose import load_config, overridden_keys
from hftrain.config.credentials import refuse_removed_secrets
from hftrain.config.schema import Config, PeftConfig
from hftrain.config.yaml_text import with_losses_marked
from hftrain.console import log
from hftrain.errors import UserError
from hftrain.models.source import adapter_config, model_file, resolve_model
from hftrain.runs.checkpoints import has_weights, list_checkpoints, newest_whole, why_broken
from hftrain.runs.folder import CONFIG, is_run, read_state

_OTHER_KINDS_OF_MODEL = ("classify", "reward", "mlm_u")  # What the other methods train is scored as SFT.
_NO_DATA = "none.jsonl"  # Stands in for `data.train` while a config is composed for a model that has no run.


@dataclass
class Model:
    config: Config
    weights: str | None = None
    """A folder whose weights replace those of `model.name`."""

    @property
    def name(self) -> str:
        return self.weights or str(self.config.model.name or self.config.model.target)


@dataclass
class Subject:
    trained: Model
    base: Model | None
    result_of: Path | None = None
    """The run, if these are the weights that it ended with."""


def find_subject(name: str, overrides: Sequence[str]) -> Subject:
    for word in overrides:
        if "=" not in word:
            raise UserError(f"'{word}' is not a key=value override. Name one run or model, then the overrides.")
    if "model.name" in overridden_keys(overrides):
        raise UserError(f"model.name cannot be overridden here: the model is {name}.")
    path = Path(name).expanduser()
    if is_run(path):
        return _from_run(path, None, overrides)
    if path.is_dir() and is_run(path.resolve().parent):
        return _from_run(path.parent if is_run(path.parent) else path.resolve().parent, path, overrides)
    return _from_model(name, overrides)


def _from_run(run: Path, weights: Path | None, overrides: Sequence[str]) -> Subject:
    state = read_state(run)
    config = load_config([str(run / CONFIG), *overrides], folder=lambda *_: str(run))  # The run may have moved.
    ended_with = run / name if (name := state.get("final_checkpoint")) else None
    result = run / "final" if ended_with and (run / "final").is_dir() else ended_with
    if not (weights := weights or result):
        if not (weights := newest_whole(run)):
            raise UserError(f"{run} has no model or checkpoint yet. Train it first: hftrain {run / CONFIG}")
        log.info("%s has not finished, so this is its newest checkpoint, %s.", run, weights.name)
    if weights in list_checkpoints(run) and (problem := why_broken(weights)):
        raise UserError(f"{weights} is broken: {problem}. Name another checkpoint, or the run itself.")
    if not has_weights(weights):
        raise UserError(f"{weights} holds no weights. Name a run, its final/ or one of its checkpoints.")
    began_with = (state.get("trained") or {}).get("base_weights")
    # A new LoRA adapter changes nothing but the speed.
    plain = config.peft.name == "lora" and not config.model.target
    base = Model(config.model_copy(update={"peft": PeftConfig()}) if plain else config, began_with)
    is_result = result is not None and weights.resolve() == result.resolve()
    if has_weights(weights / "ema"):  # As in an export.
        weights /= "ema"
    return Subject(Model(config, str(weights)), base, run if is_result else None)


def _from_model(name: str, overrides: Sequence[str]) -> Subject:
    """A Hub id or a lone folder. If hftrain exported it, its config.yaml tells how it was trained."""
    name = resolve_model(name)
    if Path(name).is_dir() and not has_weights(Path(name)):
        raise UserError(f"{name} is not a run and holds no weights. 'hftrain runs {name}' lists the runs inside it.")
    if not Path(name).exists() and Path(name).parent.name and Path(name).parent.is_dir():
        log.info("There is no folder %s, so it is taken for a Hub id.", name)
    first = [f"model.name={name}", f"data.train={_NO_DATA}"]
    revision = load_config([*first, *overrides]).model.revision
    adapter, saved = _describe(name, revision)
    method = saved.get("method", {}).get("name")
    config = load_config([*first, *([f"method={method}"] if method in _OTHER_KINDS_OF_MODEL else []), *overrides])
    if config.data.train == _NO_DATA:
        config.data.train = None
    if "data.system" not in overridden_keys(overrides):
        config.data.system = saved.get("data", {}).get("system")
        refuse_removed_secrets({"data": {"system": config.data.system}})
    base = {"name": saved.get("model", {}).get("name"), "revision": saved.get("model", {}).get("revision")}
    if adapter:
        base = {"name": adapter["base_model_name_or_path"], "revision": adapter.get("revision")}
    elif "/" not in (base["name"] or ""):  # Of a local folder, an export keeps only the last part.
        return Subject(Model(config), None)
    return Subject(Model(config), Model(config.model_copy(update={"model": config.model.model_copy(update=base)})))


def _describe(name: str, revision: str | None) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """The adapter's config, and hftrain's. The second is a stranger's file, so it is only read, never composed."""
    from hftrain.models.load import loading

    with loading(name):
        adapter = adapter_config(name, revision)
        text = model_file(name, CONFIG, revision)
    try:
        saved = with_losses_marked(yaml.safe_load(text), text.decode(errors="replace"))
    except yaml.YAMLError:
        saved = {}
    ours = isinstance(saved, dict) and all(isinstance(saved.get(key), dict) for key in ("method", "model", "data"))
    return adapter, saved if ours else {}
