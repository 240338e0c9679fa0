"""Find the best checkpoint that is still whole."""

from pathlib import Path

from hftrain.console import log
from hftrain.runs import checkpoints
from hftrain.runs.stored import Manifest, Score


def whole_best(folder: Path, checkpoint: Path, manifest: Manifest) -> Score | None:
    """The best score as of `checkpoint`, for the run in `folder`. If its weights are lost, the next best."""
    if not (best := manifest.get("best")):
        return None
    path = checkpoint.parent / best["checkpoint"]
    if path != checkpoint and (problem := checkpoints.why_broken(path) if path.exists() else "it is gone"):
        moved = f" Moved it to {checkpoints.set_aside(path).name}." if path.exists() and path.parent == folder else ""
        best = _best_of_the_rest(checkpoint.parent, manifest)
        instead = f"The best of the others is {best['checkpoint']}" if best else "The search starts again"
        log.warning("The best checkpoint so far, %s, cannot be used: %s.%s %s.", path, problem, moved, instead)
    if best and checkpoint.parent != folder:
        return best | {"checkpoint": str((checkpoint.parent / best["checkpoint"]).absolute())}
    return best


def _best_of_the_rest(folder: Path, manifest: Manifest) -> Score | None:
    scored = []
    for path in checkpoints.list_checkpoints(folder):
        other = checkpoints.read_manifest(path)
        if (score := other.get("score")) and manifest.get("scores_since", 0) < other["step"] <= manifest["step"]:
            scored.append((path, score))
    scored.sort(key=lambda entry: entry[1]["value"] * (-1 if entry[1]["greater_is_better"] else 1))
    return next((score for path, score in scored if not checkpoints.why_broken(path)), None)
