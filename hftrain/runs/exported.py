"""Whether the weights in final/, or in a checkpoint that is used as a model, are still those that were saved."""

from pathlib import Path

from hftrain.errors import UserError
from hftrain.runs import checkpoints, checksums
from hftrain.runs.folder import is_run, read_state
from hftrain.runs.unchecked import WEIGHTS


def weight_checksums(model: Path) -> dict[str, str]:
    """Of the weights alone, because a model's card and settings are the user's to edit."""
    return {
        path.name: checksums.of_file(path)
        for pattern in WEIGHTS
        for path in sorted(model.glob(pattern))
        if path.is_file()
    }


def why_weights_are_broken(model: Path) -> str | None:
    """None also for a folder of which no run has a record."""
    model = model.resolve()
    if model.name == "final" and is_run(model.parent) and model.is_dir():
        recorded = read_state(model.parent).get("final_checksums") or {}
        return checkpoints.why_files_differ(model, dict.fromkeys(recorded), recorded)
    if not (model / checkpoints.SEAL).is_file():
        return None
    if not (facts := checkpoints.read_seal(model)):
        return f"{checkpoints.SEAL} is damaged"
    sizes = {name: size for name, size in facts["files"].items() if any(map(Path(name).match, WEIGHTS))}
    return checkpoints.why_files_differ(model, sizes, facts.get("checksums"))


def check_weights(model: str | Path) -> None:
    if problem := why_weights_are_broken(Path(model)):
        is_export = Path(model).resolve().name == "final"
        remedy = "Run its training command again, which exports it anew." if is_export else "Use another checkpoint."
        raise UserError(f"{model} is damaged: {problem}. {remedy}")
