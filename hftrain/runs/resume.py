"""Where a start begins: at step 0, at a checkpoint, or with nothing left to train. Rank 0 decides."""

import json
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from hftrain.config.identity import LENGTH_ARGS
from hftrain.config.schema import Config
from hftrain.console import log
from hftrain.errors import UserError
from hftrain.models.source import resolve_model, weights_identity
from hftrain.runs import checkpoints
from hftrain.runs.best import whole_best
from hftrain.runs.changes import check_devices, check_settings
from hftrain.runs.exported import check_weights, refuse_added_weights, why_weights_are_broken
from hftrain.runs.folder import is_run, read_metrics, read_state
from hftrain.runs.stored import Manifest, RunJson

HeldOut = Literal["same", "changed", "newer", "unknown"]


@dataclass(frozen=True)
class StartRequest:
    """The settings that decide where a start begins."""

    folder: Path
    may_resume: bool
    resume_from: str | None
    resume_mode: str
    length: dict[str, Any]
    exports: bool
    exports_best: bool
    trains_adapter: bool
    model_name: str | None
    devices: checkpoints.Devices
    check_settings: Callable[[dict[str, Any], Path], bool]
    """`changes.check_settings`, given a manifest's settings and where they are from."""

    @classmethod
    def of(cls, config: Config, data_fingerprint: str, devices: checkpoints.Devices) -> "StartRequest":
        return cls(
            folder=Path(config.output_dir),
            may_resume=config.resume != "never",
            resume_from=config.resume_from,
            resume_mode=config.resume_mode,
            length={name: config.args.get(name) for name in LENGTH_ARGS},
            exports=config.save_final_model,
            exports_best=bool(config.args.get("load_best_model_at_end")),
            trains_adapter=config.peft.name != "none",
            model_name=None if config.model.target else config.model.name,
            devices=devices,
            check_settings=lambda old, source: check_settings(old, config, data_fingerprint, source),
        )

    def final_checkpoint(self, manifest: Manifest) -> Path:
        """The one to export, for a run that ended with this manifest."""
        best = manifest.get("best") if self.exports_best else None
        return self.folder / (best["checkpoint"] if best else f"checkpoint-{manifest['step']}")


@dataclass
class Start:
    run_id: str
    checkpoint: Path | None = None
    manifest: Manifest = field(default_factory=Manifest)
    """That checkpoint's, or run.json's copy of the last one once training has ended."""
    needs_training: bool = True
    optimizer_outdated: bool = False
    """The optimizer's saved settings are out of date, because the config or the run's length changed."""
    settings_changed: bool = False
    held_out: HeldOut = "same"
    """Only for format 1: what the held-out files show. `newer` and `unknown` leave it open."""
    weights_from: Path | None = None
    base_weights: str | None = None
    """Full weights from `resume_mode=weights` under a new adapter. No checkpoint holds them."""

    @property
    def step(self) -> int:
        return self.manifest.get("step", 0)


def plan_start(request: StartRequest) -> Start:
    """If it raises UserError, the folder has not been changed."""
    folder = request.folder
    state = read_state(folder) if is_run(folder) else RunJson()
    found = checkpoints.list_checkpoints(folder)
    if not request.may_resume and (found or read_metrics(folder) or (folder / "final").exists()):
        raise UserError(
            f"{folder} already holds a run, and resume=never. Choose a new output_dir, or continue it with resume=auto."
        )
    damage = why_weights_are_broken(folder / "final")
    if damage and not request.exports:
        raise UserError(
            f"{folder / 'final'} is damaged: {damage}. Export it anew with save_final_model=true, or rename it."
        )
    trained = _finished_manifest(request, state, has_export=(folder / "final").is_dir() and not damage)
    if trained and not request.check_settings(trained["settings"], folder):
        start = Start(state["run_id"] or _new_id(), manifest=trained, needs_training=False)
    else:
        start = _plan_training(request, state)
    if request.resume_from and (not start.needs_training or (start.checkpoint and start.checkpoint.parent == folder)):
        log.info("resume_from is not used, because %s has a checkpoint of its own.", folder)
    if damage:
        aside = checkpoints.set_aside(folder / "final")
        log.warning("%s is damaged: %s. Moved it to %s, to export it anew.", folder / "final", damage, aside.name)
    return start


def _plan_training(request: StartRequest, state: RunJson) -> Start:
    folder = request.folder
    whole, newer = checkpoints.newest_whole_and_broken(folder)
    # A half-written checkpoint that run.json never recorded is safe to skip. Any other broken one is lost work.
    recorded = state.get("checkpoint_step", 0)
    unfinished = [path for path in newer if checkpoints.step_of(path) > recorded and not checkpoints.has_manifest(path)]
    if len(unfinished) > 1 or not state.get("starts"):  # A kill leaves at most one, so these came from elsewhere.
        unfinished = []
    if not whole and (recorded or list(newer) != unfinished):
        problems = "".join(f"\n  {path.name}: {problem}" for path, problem in newer.items())
        raise UserError(
            f"{folder} has been trained in, but no whole checkpoint is left.{problems}\nRestore one from a backup, "
            "or choose a new output_dir to start again (resume_from=PATH can give it a checkpoint or weights)."
        )

    run_id = state.get("run_id")
    if whole:
        start = _continue(whole, request)
        start.run_id = run_id or start.run_id
    elif request.resume_from and request.resume_mode == "weights":
        weights = _find_weights(request.resume_from)
        is_base = request.trains_adapter and not (weights / "adapter_config.json").exists()
        start = Start(run_id or _new_id(), weights_from=weights, base_weights=str(weights) if is_base else None)
        log.info("Starting a new run from the weights in %s.", weights)
    elif request.resume_from:
        start = _continue(_find_checkpoint(request.resume_from), request)
        if request.resume_mode == "fork":
            start.run_id = run_id if run_id and run_id != start.run_id else _new_id()
    elif request.resume_mode != "continue":
        raise UserError(
            f"resume_mode={request.resume_mode} needs resume_from=PATH, the run or checkpoint to start from."
        )
    else:
        start = Start(run_id or _new_id())

    if start.needs_training and request.model_name:
        check_weights(resolve_model(request.model_name))
    for path, problem in newer.items():
        aside = checkpoints.set_aside(path, path in unfinished)
        log.warning("%s is broken: %s. Moved it to %s and went back to step %d.", path, problem, aside.name, start.step)
    if start.checkpoint:
        start.manifest["best"] = whole_best(folder, start.checkpoint, start.manifest)
    if not state:
        _adopt_plain_checkpoints(folder)
    return start


def _new_id() -> str:
    return uuid.uuid4().hex[:12]


def _finished_manifest(request: StartRequest, state: RunJson, has_export: bool) -> Manifest | None:
    """The last manifest, if training has reached this length and the export is there or can still be made."""
    trained = state.get("trained")
    if not trained or trained["length"] != request.length:
        return None
    final = request.final_checkpoint(trained)
    exported = has_export and state.get("final_checkpoint") == final.name and "export" in state["done"]
    return trained if exported or not request.exports or not checkpoints.why_broken(final) else None


def _continue(checkpoint: Path, request: StartRequest) -> Start:
    manifest = checkpoints.read_manifest(checkpoint)
    if "settings" in manifest:
        changed = request.check_settings(manifest["settings"], checkpoint)
    else:
        changed = True
        manifest = {"step": json.loads((checkpoint / "trainer_state.json").read_bytes())["global_step"]}
        log.warning(
            "%s was written by a plain Trainer, so its settings cannot be compared with yours. Its weights, optimizer "
            "state and step continue, under your config and in hftrain's data order.",
            checkpoint,
        )
    start = Start(manifest.get("run_id") or _new_id(), checkpoint, manifest, base_weights=manifest.get("base_weights"))
    if 0 < (request.length["max_steps"] or 0) < start.step:
        raise past_the_end(checkpoint, start.step, request.length["max_steps"])
    start.settings_changed = changed and "settings" in manifest
    start.optimizer_outdated = changed or manifest["length"] != request.length
    is_own = checkpoint.parent == request.folder
    start.needs_training = not (is_own and manifest.get("last") and manifest["length"] == request.length)
    if start.needs_training:
        check_devices(checkpoint, request.devices)
        refuse_added_weights(checkpoint)
    elif changed:
        raise no_step_left(checkpoint)
    if start.base_weights:
        start.weights_from = Path(start.base_weights)
        identity = checkpoints.has_weights(start.weights_from) and weights_identity(start.base_weights)
        if not identity or identity != manifest.get("base_identity", identity):
            raise UserError(
                f"The adapter in {checkpoint} was trained on {start.base_weights}, which is gone or has other weights "
                "now. Restore that folder."
            )
        check_weights(start.weights_from)
    return start


def no_step_left(checkpoint: Path) -> UserError:
    return UserError(
        f"{checkpoint.parent} has finished training, so the new settings would apply to no step. Raise args.max_steps "
        f"or args.num_train_epochs too, or train again from its weights: resume_from={checkpoint} resume_mode=weights "
        "output_dir=NEW_FOLDER"
    )


def past_the_end(checkpoint: Path | None, step: int, max_steps: int) -> UserError:
    return UserError(
        f"{checkpoint} is at step {step}, but the run is now set to end at step {max_steps}. Raise args.max_steps or "
        "args.num_train_epochs, or choose a new output_dir."
    )


def _find_checkpoint(name: str) -> Path:
    path = Path(name).expanduser().absolute()
    if not path.is_dir():
        raise UserError(f"resume_from={name} does not exist or is no folder. Give a run folder or a checkpoint in one.")
    if checkpoints.list_checkpoints(path):
        whole, newer = checkpoints.newest_whole_and_broken(path)
        for skipped, reason in newer.items():
            log.warning("Skipping %s: %s.", skipped, reason)
        if whole:
            return whole
        raise UserError(f"resume_from={name} holds no whole checkpoint. Give another run or checkpoint.")
    if problem := checkpoints.why_broken(path):
        if not path.name.startswith("checkpoint-") and not (path / "trainer_state.json").exists():
            problem = "it holds no checkpoint"
        weights = any(checkpoints.has_weights(at) and not why_weights_are_broken(at) for at in (path, path / "final"))
        remedy = "To start from its weights alone, add resume_mode=weights." if weights else "Give another folder."
        raise UserError(f"resume_from={name} cannot be continued: {problem}. {remedy}")
    return path


def _find_weights(name: str) -> Path:
    path = Path(name).expanduser().absolute()
    for candidate in (path, path / "final"):
        if checkpoints.has_weights(candidate):
            check_weights(candidate)
            return candidate
    checkpoint = _find_checkpoint(name)
    if not checkpoints.has_weights(checkpoint):
        raise UserError(f"{checkpoint} holds only shards of its weights. Merge them first, with its zero_to_fp32.py.")
    return checkpoint


def _adopt_plain_checkpoints(folder: Path) -> None:
    """Give a plain Trainer's checkpoints in output_dir manifests, so that they count once the folder is a run."""
    for path in checkpoints.list_checkpoints(folder):
        if checkpoints.read_manifest(path):
            continue
        if problem := checkpoints.why_broken(path):
            log.warning("%s is broken: %s. Moved it to %s.", path, problem, checkpoints.set_aside(path).name)
        else:
            checkpoints.write_manifest(path, {"step": checkpoints.step_of(path), "adopted": True})
