"""Which scores can be compared with each other, and which checkpoint has the best."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from hftrain.console import log
from hftrain.runs import checkpoints

# These change how the weights move, but not what a score of them means. The held-out data has a digest of its own.
_NO_EFFECT_ON_SCORES = (
    *("data*", "train_batch_size", "model.name", "model.revision", "peft.lora_dropout"),
    *("args.learning_rate", "args.lr_*", "args.warmup_*", "args.weight_decay", "args.adam_*", "args.optim*"),
    *("args.max_grad_norm", "args.neftune_*", "args.data*", "args.train_sampling_strategy"),
)


def changes_scores(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Whether two runs' settings differ in something like a loss's beta, a reward or the seed of MLM's masks."""
    keys = (old.keys() & new.keys()) | {key for key in old | new if key.startswith(("args.", "trainer."))}
    return any(
        old.get(key) != new.get(key) and not any(fnmatchcase(key, pattern) for pattern in _NO_EFFECT_ON_SCORES)
        for key in keys
    )


def whole_best(folder: Path, checkpoint: Path, manifest: dict[str, Any]) -> dict[str, Any] | None:
    """The best as of a checkpoint, as the run in `folder` names it. If it is lost, the next best takes its place."""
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


def _best_of_the_rest(folder: Path, manifest: dict[str, Any]) -> dict[str, Any] | None:
    scored = []
    for path in checkpoints.list_checkpoints(folder):
        seal = checkpoints.read_manifest(path)
        if seal.get("score") and manifest.get("scores_since", 0) < seal["step"] <= manifest["step"]:
            scored.append((path, seal["score"]))
    scored.sort(key=lambda entry: entry[1]["value"] * (-1 if entry[1]["greater_is_better"] else 1))
    return next((score for path, score in scored if not checkpoints.why_broken(path)), None)
