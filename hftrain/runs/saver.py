"""Complete each checkpoint that Trainer writes, and delete those that are no longer needed."""

import shutil
from pathlib import Path
from typing import Any

from hftrain.console import is_main_process, log
from hftrain.errors import UserError
from hftrain.runs import checkpoints, disk
from hftrain.runs.folder import METRICS, sync
from hftrain.runs.metrics import MetricsLog, log_mark
from hftrain.runs.record import RunState
from hftrain.runs.stored import Manifest

DEFAULT_KEEP_LAST = 2


class Saver:
    """`identity` goes into every manifest, and `args` is the config's section, with only what the user set."""

    def __init__(
        self, record: RunState, resumed: Manifest, identity: Manifest, args: dict[str, Any], keep_every: int | None
    ) -> None:
        self.record, self.folder = record, record.folder
        self.latest, self.identity = resumed, identity
        self.scoring: Manifest = {key: resumed[key] for key in ("basis", "scores_since") if key in resumed}  # type: ignore[assignment]
        self.metrics_log = MetricsLog(self.folder, resumed.get("elapsed", 0.0))
        limit = args.get("save_total_limit")
        self.keep_last = limit if limit and limit > 0 else DEFAULT_KEEP_LAST
        self.keep_every = keep_every
        # As in Trainer, checkpoints that the user scheduled stay unless the user also limits them.
        self.keep_scheduled = not limit and ("save_steps" in args or "save_strategy" in args)

    def complete(self, checkpoint: Path, manifest: Manifest) -> None:
        """On rank 0, once every rank has written its files."""
        is_copy = "unlogged_loss" not in manifest  # Another launch wrote it, maybe with fewer ranks.
        if not is_copy and checkpoints.devices_of(checkpoint).world_size < self.record.state["world_size"]:
            raise UserError(f"{checkpoint} lacks some ranks' files. Put output_dir on a disk that every node shares.")
        sync(self.folder / METRICS)
        manifest = manifest | self.identity | self.scoring
        manifest |= {"elapsed": self.metrics_log.elapsed, "log": log_mark(self.folder)}
        checkpoints.write_manifest(checkpoint, manifest)
        self.latest = manifest
        self.record.update(step=manifest["step"], checkpoint_step=manifest["step"], best=manifest.get("best"))
        log.debug("Saved %s", checkpoint)
        protected = [path for path in checkpoints.list_checkpoints(self.folder) if self._is_protected(path)]
        checkpoints.prune(self.folder, self.keep_last, protected)

    def _is_protected(self, checkpoint: Path) -> bool:
        best = self.latest.get("best")
        return bool(
            (self.keep_every and checkpoints.step_of(checkpoint) % self.keep_every == 0)
            or (self.keep_scheduled and checkpoints.read_manifest(checkpoint).get("scheduled"))
            or (best and checkpoint.name == best["checkpoint"])
        )

    def copy_as_last(self, checkpoint: Path) -> None:
        """For the checkpoint of `resume_from`, when it is already at this run's last step."""
        step = self.latest["step"]
        copy = shutil.copytree(checkpoint, self.folder / ".copying", dirs_exist_ok=True)
        manifest = Manifest(step=step, last=True, best=self.latest.get("best"))
        self.complete(copy.rename(self.folder / f"checkpoint-{step}"), manifest)

    def discard_unfinished(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """When training ends, give back the space of a save that failed."""
        say = log.debug if disk.why_no_room(error) else log.warning  # A full disk is reported in a line of its own.
        for path in checkpoints.list_checkpoints(self.folder) if is_main_process() else []:
            if checkpoints.step_of(path) > self.latest.get("step", 0) and not checkpoints.has_manifest(path):
                checkpoints.remove(path)
                say("Removed the unfinished %s. Earlier checkpoints stay.", path)
