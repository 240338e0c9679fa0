"""Decide whether a checkpoint may be continued under today's settings and devices."""

import json
import os.path
from pathlib import Path
from typing import Any

from hftrain.config.credentials import redact_settings
from hftrain.config.defaults import fold, history
from hftrain.config.identity import defining_settings, flatten
from hftrain.config.schema import Config
from hftrain.config.urls import comparable_url
from hftrain.console import log
from hftrain.errors import UserError
from hftrain.models.source import ADAPTER_CONFIG, weights_identity
from hftrain.runs.checkpoints import Devices, devices_of
from hftrain.runs.format_1.redaction import as_in_format_1

CONTENT = "data (content)"
WEIGHTS = "model (content)"
# The checkpoint's weights or optimizer state would overrule these, or would not fit.
_FIXED = ("method.", "peft.", "model.name", "model.revision", "model._target_", "model.new_tokens")
_NOT_FIXED = ("peft.lora_dropout", "peft.lora_alpha")


def settings_of(config: Config, data_fingerprint: str) -> dict[str, Any]:
    """What a manifest stores of the config: the settings that define the run, under dotted keys and without secrets."""
    settings = flatten(redact_settings(defining_settings(config), url=comparable_url)) | {CONTENT: data_fingerprint}
    name = None if config.model.target else config.model.name
    # Any commit changes a Hub model's identity, so it counts only under an adapter, whose checkpoints lack the base.
    if name and (config.peft.name != "none" or Path(name).expanduser().is_dir()):
        settings[WEIGHTS] = weights_identity(name, config.model.revision)
    for key, value in list(settings.items()):  # A Trainer's further models, such as a teacher.
        if key.startswith("trainer.") and isinstance(value, str) and _holds_a_model(value):
            settings[f"{key} (content)"] = weights_identity(value)
    return settings


def _holds_a_model(name: str) -> bool:
    files = ("config.json", ADAPTER_CONFIG, f"final/{ADAPTER_CONFIG}", "final/config.json")
    return bool(name) and any(os.path.isfile(os.path.join(os.path.expanduser(name), file)) for file in files)


def check_settings(old: dict[str, Any], config: Config, data_fingerprint: str, source: Path) -> bool:
    """Whether the settings differ from `old`, which `source` stored. A difference is refused without accept_changes."""
    new = settings_of(config, data_fingerprint)
    # `old` lacks the keys that later releases added. This is how they behaved until then.
    groups = {"method": config.method.name, "peft": config.peft.name}
    before = flatten(fold([entry.get("earlier", {}) for entry in history()[::-1]], groups))
    pairs = {key: (old.get(key, before.get(key)), new.get(key, before.get(key))) for key in sorted(old | new)}
    as_released = flatten(as_in_format_1(defining_settings(config)))
    changed = {key: (was, now) for key, (was, now) in pairs.items() if was not in (now, as_released.get(key, now))}
    # Format 1 kept some credentials. They are not shown, and renewing them is no change.
    changed = {key: (_comparable(key, was), now) for key, (was, now) in changed.items() if _comparable(key, was) != now}
    # Weights count as changed only if both sides know them, and earlier releases did not store a Trainer's.
    for key in [key for key in changed if key != CONTENT and key.endswith(" (content)")]:
        if not (old.get(key) and new.get(key)):
            del changed[key]
    if old.get(WEIGHTS) and old[WEIGHTS] == new.get(WEIGHTS):  # The same weights may move, or be pinned to a commit.
        changed = {key: pair for key, pair in changed.items() if key not in ("model.name", "model.revision")}
    if CONTENT not in changed:  # The same examples may move to other files.
        changed = {
            key: (was, now)
            for key, (was, now) in changed.items()
            if not (key.startswith("data.train") and _without_text(was) == _without_text(now))
        }
    if not changed:
        return False
    table = "".join(f"\n  {key}: {json.dumps(was)} -> {json.dumps(now)}" for key, (was, now) in changed.items())
    if fixed := [key for key in changed if _is_fixed(key, trains_adapter=config.peft.name != "none")]:
        raise UserError(
            f"{source} was trained with other settings:{table}\nIts saved state cannot take a new {fixed[0]}, even "
            "with accept_changes=true. Restore the setting, or choose a new output_dir."
        )
    if not config.accept_changes:
        raise UserError(
            f"{source} was trained with other settings:{table}\nRestore them, choose a new output_dir, or add "
            "accept_changes=true to continue with the new ones."
        )
    log.warning("Continuing with changed settings:%s", table)
    return True


def _comparable(key: str, stored: Any) -> Any:
    return redact_settings(stored, tuple(key.split(".")), url=comparable_url)


def _without_text(value: Any) -> Any:
    """A source's numbers and switches, without its paths and names."""
    if isinstance(value, dict):
        return {key: _without_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_text(item) for item in value]
    return None if isinstance(value, str) else value


def _is_fixed(key: str, trains_adapter: bool) -> bool:
    if key == WEIGHTS:  # An adapter can move to other base weights, but a full checkpoint replaces them.
        return not trains_adapter
    return key == "args.optim" or (key.startswith(_FIXED) and key not in _NOT_FIXED)


def check_devices(checkpoint: Path, now: Devices) -> None:
    """Refuse a launch that cannot read the checkpoint's optimizer state."""
    was = devices_of(checkpoint)
    if was == now:
        return
    engines = {was.engine, now.engine}
    if not (engines <= {"single", "ddp"} or engines == {"fsdp"}):
        raise UserError(
            f"{checkpoint} holds its optimizer state for {was}, which {now} cannot read. Launch as before, or start a "
            f"run with a new optimizer from its weights: resume_from={checkpoint} resume_mode=weights "
            "output_dir=NEW_FOLDER"
        )
    log.info("Going from %s to %s. The batch and the data order stay; dropout draws other numbers.", was, now)
