"""Whether the held-out data has changed under a checkpoint of format 1, which has no digest of it."""

import filecmp
import glob
import hashlib
import math
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import datasets
import torch

from hftrain.console import log
from hftrain.runs import ranks
from hftrain.runs.folder import is_run, read_state
from hftrain.runs.quality import watched_metric
from hftrain.runs.resume import HeldOut, Start
from hftrain.runs.stored import RunJson
from hftrain.traits import traits_of


def judge_files(start: Start, summary: dict[str, Any], has_patience: bool) -> HeldOut:
    """Judge the held-out files by their names and times, while run.json still holds the last start's summary."""
    is_format_1 = "settings" in start.manifest and "basis" not in start.manifest
    scores_matter = start.needs_training and (start.manifest.get("best") or has_patience)
    if not (start.checkpoint and is_format_1 and scores_matter):
        return "same"
    state = read_state(start.checkpoint.parent) if is_run(start.checkpoint.parent) else RunJson()
    if state.get("scores_since") == start.step:  # An earlier start found a change, and ended before it had saved.
        return "changed"
    old, new = _paths(state.get("data", {}), "eval_sources"), _paths(summary, "eval_sources")
    training = _paths(summary, "sources")
    if old == new and set(new) <= set(training):  # Held out of the training data, which has a digest.
        return "same"
    for before, now in zip(old, new, strict=False):
        if Path(before).is_file() and Path(now).is_file() and not filecmp.cmp(before, now, shallow=False):
            return "changed"
    times = [entry["time"] for entry in state.get("starts", []) if entry["step"] < start.step]
    read_at = datetime.fromisoformat(times[-1]).timestamp() if times else 0.0
    written_at = _last_written(new)
    if old == new and 0 < written_at <= read_at:
        return "same"
    # The training data is known to be the same. If its files are newer too, everything may have been copied.
    return "newer" if read_at and written_at > read_at >= _last_written(training) else "unknown"


def has_changed(start: Start, trainer: Any, eval_sets: list[Any]) -> bool:
    """Settle what the files left open. Every rank calls it, once the checkpoint is loaded."""
    best: Any = start.manifest.get("best")  # In format 1 it also has a `basis`.
    sample = _sample_digest(eval_sets, trainer.args.greater_is_better)
    if best and (best["metric"], best.get("basis", sample)) != (watched_metric(trainer.args), sample):
        return True
    if start.held_out in ("same", "changed") or not start.checkpoint:
        return start.held_out == "changed"
    # Callbacks put a moving average or a synced reference model in place, and `_score_silently` turns them off.
    plain = not ((start.checkpoint / "ema").exists() or getattr(trainer.args, "sync_ref_model", False))
    rows = [row for row in trainer.state.log_history if row["step"] == start.step]
    logged = {name: value for row in rows for name, value in row.items() if fnmatchcase(name, "eval_*loss")}
    if logged and plain and traits_of(type(trainer)).evaluation_repeats:
        log.info("Scoring %s again, to see whether the held-out data is the same.", start.checkpoint)
        scores = _score_silently(trainer)
        if shared := logged.keys() & scores.keys():
            same = all(math.isclose(scores[name], logged[name], rel_tol=1e-3) for name in shared)
            return ranks.from_main(lambda: not same)
    if start.held_out == "newer":
        log.warning("The held-out data was written after the run that saved %s had read it.", start.checkpoint)
        return True
    log.warning(
        "%s is in format 1, which cannot show that the held-out data is still the same. Its scores go on competing "
        "with the new ones. If you have changed that data, compare the checkpoints with 'hftrain evaluate'.",
        start.checkpoint,
    )
    return False


def _sample_digest(eval_sets: list[Any], greater_is_better: bool | None) -> str:
    """Format 1 knew the held-out data only by its size and its first examples."""
    samples = [
        (len(part), part.data.slice(0, 32).to_pydict().get("input_ids"))
        for part in eval_sets
        if isinstance(part, datasets.Dataset)
    ]
    return hashlib.sha256(repr([greater_is_better, samples]).encode()).hexdigest()[:16]


def _score_silently(trainer: Any) -> dict[str, float]:
    handler, history = trainer.callback_handler, list(trainer.state.log_history)
    callbacks, handler.callbacks = handler.callbacks, []
    try:
        with torch.random.fork_rng(devices=[]):
            return trainer.evaluate()
    finally:
        handler.callbacks, trainer.state.log_history = callbacks, history


def _paths(summary: dict[str, Any], key: str) -> list[str]:
    return [str(source.get("path") or source.get("hub_id")) for source in summary.get(key) or []]


def _last_written(names: list[str]) -> float:
    """0 if none of these files, folders or globs is on this machine."""
    paths = [Path(found) for name in names for found in (name, *glob.glob(name, recursive=True))]
    files = (file for path in paths for file in (path, *path.rglob("*")) if file.is_file())
    return max((file.stat().st_mtime for file in files), default=0.0)
