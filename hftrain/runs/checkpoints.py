"""Which checkpoints count. One is whole once it has a seal, written last, that lists every file and its size."""

import json
import re
import shutil
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from hftrain.runs.folder import FORMAT_VERSION, check_format, is_run, sync, write_json

SEAL = "complete.json"
_TRASH = ".deleting"
_WEIGHTS = ("model*.safetensors", "adapter_model.*", "pytorch_model*.bin")


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def list_checkpoints(folder: str | Path) -> list[Path]:
    """Whole or not, oldest first."""
    found = Path(folder).glob("checkpoint-*")
    return sorted((path for path in found if re.fullmatch(r"checkpoint-\d+", path.name) and path.is_dir()), key=step_of)


def newest_whole(folder: str | Path) -> Path | None:
    return next((path for path in reversed(list_checkpoints(folder)) if not why_broken(path)), None)


def has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _WEIGHTS)


def sync_files(checkpoint: Path) -> None:
    for path in (*checkpoint.rglob("*"), checkpoint, checkpoint.parent):
        sync(path)


def seal(checkpoint: Path, facts: dict[str, Any]) -> None:
    files = [path for path in sorted(checkpoint.rglob("*")) if path.is_file() and SEAL not in path.name]
    sizes = {path.relative_to(checkpoint).as_posix(): path.stat().st_size for path in files}
    write_json(checkpoint / SEAL, {"format_version": FORMAT_VERSION, **facts, "files": sizes})


def read_seal(checkpoint: Path) -> dict[str, Any]:
    """The seal; empty when it is absent or unreadable."""
    try:
        facts = json.loads((checkpoint / SEAL).read_bytes())
        check_format(facts, checkpoint / SEAL)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return {}
    return facts


def why_broken(checkpoint: Path) -> str | None:
    """What is wrong with a checkpoint, or None when it is whole."""
    if not (facts := read_seal(checkpoint)):
        if (checkpoint / SEAL).exists():
            return f"{SEAL} is damaged"
        return "its save did not finish" if is_run(checkpoint.parent) else _why_plain_is_broken(checkpoint)
    for name, size in facts["files"].items():
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if (found := (checkpoint / name).stat().st_size) != size:
            return f"{name} has {found} bytes instead of {size}"
    return None


def _why_plain_is_broken(checkpoint: Path) -> str | None:
    """A plain Trainer writes no seal, so look for each part and let each format check its own length."""
    parts = {
        "trainer_state.json": ["trainer_state.json"],
        "the weights file": [*_WEIGHTS, "global_step*/*model_states.pt", "pytorch_model_fsdp*"],
        "the optimizer state": ["optimizer*", "global_step*/*optim_states.pt"],
        "scheduler.pt": ["scheduler.pt", "global_step*"],
        "the random state": ["rng_state*.pth"],
    }
    for part, patterns in parts.items():
        if not any(any(checkpoint.glob(pattern)) for pattern in patterns):
            return f"{part} is missing"
    for path in checkpoint.rglob("*"):
        try:
            if path.suffix == ".json":
                json.loads(path.read_bytes())
            elif path.suffix == ".safetensors":
                safe_open(path, "numpy")
            elif path.suffix in (".pt", ".pth", ".bin"):
                zipfile.ZipFile(path).close()
        except (ValueError, SafetensorError, zipfile.BadZipFile):
            return f"{path.relative_to(checkpoint)} is cut short"
    return None


def layout(checkpoint: Path) -> dict[str, Any]:
    """The engine and the number of processes that wrote a checkpoint, told from its files."""
    world_size = len(list(checkpoint.glob("rng_state*.pth")))
    if any(checkpoint.glob("global_step*")):
        zero3 = any(checkpoint.glob("global_step*/zero_pp_rank_*_model_states.pt"))
        return {"engine": "deepspeed", "world_size": world_size, "zero3": zero3}
    engine = "fsdp" if any(checkpoint.glob("pytorch_model_fsdp*")) else "ddp" if world_size > 1 else "single"
    return {"engine": engine, "world_size": world_size, "zero3": False}


def set_aside(checkpoint: Path, unfinished: bool) -> Path:
    """Move a broken checkpoint out of the way. Unfinished saves share one name, so that they never pile up."""
    aside = checkpoint.with_name("unfinished-checkpoint" if unfinished else f"broken-{checkpoint.name}")
    remove(aside)
    return checkpoint.rename(aside)


def remove(checkpoint: Path) -> None:
    """Rename first, so that a kill never leaves half a checkpoint under its own name."""
    trash = checkpoint.with_name(_TRASH)
    shutil.rmtree(trash, ignore_errors=True)
    if checkpoint.exists():
        shutil.rmtree(checkpoint.rename(trash), ignore_errors=True)


def prune(folder: Path, keep_last: int, protected: Collection[Path]) -> None:
    """Delete all but the newest whole checkpoints, the protected ones, and those that a plain Trainer wrote."""
    whole = [path for path in list_checkpoints(folder) if not why_broken(path)]
    for path in whole[:-keep_last]:
        if path not in protected and not read_seal(path).get("adopted"):
            remove(path)
