"""Which weights a folder stands for, when a user names a run, one of its checkpoints or a model."""

from pathlib import Path

from hftrain.console import log
from hftrain.errors import UserError
from hftrain.runs.checkpoints import has_weights, list_checkpoints, newest_whole, why_broken
from hftrain.runs.exported import check_weights
from hftrain.runs.folder import CONFIG, is_run, read_state


def result_of(run: Path) -> Path | None:
    """The weights that a run ended with: final/, or else the checkpoint that it would have been made from."""
    if (run / "final").is_dir():
        return run / "final"
    name = read_state(run).get("final_checkpoint")
    return run / name if name else None


def find_weights(path: Path, shards: bool = False) -> tuple[Path, Path | None]:
    """A folder of undamaged weights, and its run, if it has one. With `shards`, ZeRO's shards will do for weights."""
    run = next((folder for folder in (path, path.parent, path.resolve().parent) if is_run(folder)), None)
    weights = result_of(path) if run == path else path
    if not weights:
        if not (weights := newest_whole(path)):
            raise UserError(f"{path} has no model or checkpoint yet. Train it first: hftrain {path / CONFIG}")
        log.warning("%s has not finished, so this is its newest checkpoint, %s.", path, weights.name)
    if run and weights in list_checkpoints(run) and (problem := why_broken(weights)):
        raise UserError(f"{weights} is broken: {problem}. Name another checkpoint, or the run itself.")
    if not (has_weights(weights) or (shards and (weights / "latest").is_file())):
        raise UserError(
            f"{weights} holds no weights. Name a run, a checkpoint or a model; 'hftrain runs DIR' lists the runs in "
            "a folder."
        )
    check_weights(weights)
    return weights, run
