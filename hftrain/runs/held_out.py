"""Whether the held-out data has changed under a checkpoint of format 1, which has no digest of it."""

import filecmp
import glob
from datetime import datetime
from pathlib import Path
from typing import Any

from hftrain.console import log
from hftrain.runs.folder import is_run, read_state
from hftrain.runs.start import Start


def held_out_seems_changed(start: Start, summary: dict[str, Any], has_patience: bool) -> bool:
    """Judged by the files' names and times. Call it before this start's summary replaces the one in run.json."""
    if not (start.checkpoint and start.needs_training and (start.facts.get("best") or has_patience)):
        return False
    if "basis" in start.facts or "settings" not in start.facts:
        return False
    state = read_state(start.checkpoint.parent) if is_run(start.checkpoint.parent) else {}
    if state.get("scores_since") == start.step:  # An earlier start found a change, and ended before it had saved.
        return True
    old, new = _paths(state.get("data", {}), "eval_sources"), _paths(summary, "eval_sources")
    training = _paths(summary, "sources")
    if old == new and set(new) <= set(training):  # Held out of the training data, which has a digest.
        return False
    for before, now in zip(old, new, strict=False):
        if Path(before).is_file() and Path(now).is_file() and not filecmp.cmp(before, now, shallow=False):
            return True
    times = [entry["time"] for entry in state.get("starts", []) if entry["step"] < start.step]
    read_at = datetime.fromisoformat(times[-1]).timestamp() if times else 0.0
    written_at = _last_written(new)
    if old == new and 0 < written_at <= read_at:
        return False
    # The training data is known to be the same. If its files are newer too, everything has been copied.
    if read_at and written_at > read_at >= _last_written(training):
        log.warning("The held-out data was written after the run that saved %s had read it.", start.checkpoint)
        return True
    log.warning(
        "%s is in format 1, which cannot show that the held-out data is still the same. Its scores go on competing "
        "with the new ones. If you have changed that data, compare the checkpoints with 'hftrain evaluate'.",
        start.checkpoint,
    )
    return False


def _paths(summary: dict[str, Any], key: str) -> list[str]:
    return [str(source.get("path") or source.get("hub_id")) for source in summary.get(key) or []]


def _last_written(names: list[str]) -> float:
    """0 if none of these files, folders or globs is on this machine."""
    paths = [Path(found) for name in names for found in (name, *glob.glob(name, recursive=True))]
    files = (file for path in paths for file in (path, *path.rglob("*")) if file.is_file())
    return max((file.stat().st_mtime for file in files), default=0.0)
