"""Which checkpoints count. One is whole while its files match its manifest, which is written last."""

import itertools
import json
import os
import re
import shutil
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from hftrain.console import log
from hftrain.runs import checksums, unchecked
from hftrain.runs.folder import FORMAT_VERSION, check_format, is_run, sync, write_json
from hftrain.runs.stored import Manifest

MANIFEST = "complete.json"
_TRASH = ".deleting"
_READERS = 8
# The checkpoints that this process has saved or verified, with their files' times then. Only `prune` relies on it.
_found_whole: dict[Path, list[tuple[str, int, int]]] = {}


class Devices(NamedTuple):
    """What a run is launched on. It decides how the optimizer's state is stored."""

    engine: str
    world_size: int
    zero3: bool = False

    def __str__(self) -> str:
        if self.engine == "single":
            return "one process"
        name = {"ddp": "DDP", "fsdp": "FSDP", "deepspeed": "ZeRO-3" if self.zero3 else "ZeRO-1/2"}[self.engine]
        return f"{name} on {self.world_size} process{'es' if self.world_size > 1 else ''}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def list_checkpoints(folder: str | Path) -> list[Path]:
    """Whole or not, oldest first."""
    found = Path(folder).glob("checkpoint-*")
    return sorted((path for path in found if re.fullmatch(r"checkpoint-\d+", path.name) and path.is_dir()), key=step_of)


def newest_whole(folder: str | Path) -> Path | None:
    return newest_whole_and_broken(folder)[0]


def newest_whole_and_broken(folder: str | Path) -> tuple[Path | None, dict[Path, str]]:
    """The newest whole checkpoint, and what is wrong with each newer one."""
    broken: dict[Path, str] = {}
    for path in reversed(list_checkpoints(folder)):
        if not (problem := why_broken(path)):
            return path, broken
        broken[path] = problem
    return None, broken


def has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in unchecked.WEIGHTS)


def sync_files(checkpoint: Path) -> None:
    for path in (*checkpoint.rglob("*"), checkpoint, checkpoint.parent):
        sync(path)


def write_manifest(checkpoint: Path, manifest: Manifest) -> None:
    """Make the checkpoint count. Its files are checksummed from the system's cache while they are being synced."""
    paths = [path for path in sorted(checkpoint.rglob("*")) if path.is_file() and MANIFEST not in path.name]
    files = {path.relative_to(checkpoint).as_posix(): path for path in paths}
    with ThreadPoolExecutor(_READERS) as pool:
        sums = pool.map(checksums.of_file, paths)
        sync_files(checkpoint)
        content = {
            "format_version": FORMAT_VERSION,
            **manifest,
            "files": {name: path.stat().st_size for name, path in files.items()},
            "checksums": dict(zip(files, sums, strict=True)),
        }
    write_json(checkpoint / MANIFEST, content | {"checksum": checksums.of_value(content)})
    _found_whole[checkpoint] = _file_times(checkpoint)


def has_manifest(checkpoint: Path) -> bool:
    """Even a damaged one. A folder that cannot be listed is taken to have one."""
    try:
        return MANIFEST in os.listdir(checkpoint)
    except OSError:
        return checkpoint.is_dir()


def read_manifest(checkpoint: Path) -> Manifest:
    """Empty when it is absent, unreadable or damaged."""
    try:
        manifest = json.loads((checkpoint / MANIFEST).read_bytes())
        # The checksum comes first, because a flipped bit can make the version look like a later one.
        has_checksum = "checksum" in manifest or "checksums" in manifest  # Damage to one name leaves the other.
        if has_checksum and manifest.pop("checksum") != checksums.of_value(manifest):
            return {}
        check_format(manifest, checkpoint / MANIFEST)
        return manifest if isinstance(manifest["step"], int) and isinstance(manifest["files"], dict) else {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def why_broken(checkpoint: Path) -> str | None:
    """What is wrong with a checkpoint, or None when it is whole. This reads all of it."""
    try:
        if not (manifest := read_manifest(checkpoint)):
            if has_manifest(checkpoint):
                return f"{MANIFEST} is damaged or unreadable"
            return "its save did not finish" if is_run(checkpoint.parent) else unchecked.why_plain_is_broken(checkpoint)
        times = _file_times(checkpoint)
    except OSError as error:
        return f"it cannot be read ({error})"
    if not (problem := why_files_differ(checkpoint, manifest["files"], manifest.get("checksums"))):
        _found_whole[checkpoint] = times
    return problem


def why_files_differ(folder: Path, sizes: Mapping[str, int | None], sums: Mapping[str, str] | None) -> str | None:
    """The first file that differs, and how. Without `sums`, as in format 1, a file need only be readable."""

    def problem(name: str) -> str | None:
        path = folder / name
        try:
            if not path.is_file():
                return f"{name} is missing"
            if sizes[name] not in (None, found := path.stat().st_size):
                return f"{name} has {found} bytes instead of {sizes[name]}"
            if sums is None:
                return None if unchecked.is_readable(path) else f"{name} is damaged"
            return None if checksums.of_file(path) == sums[name] else f"{name} does not match its checksum"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"

    with ThreadPoolExecutor(_READERS) as pool:
        return next(filter(None, pool.map(problem, sizes)), None)


def _file_times(checkpoint: Path) -> list[tuple[str, int, int]]:
    found = {str(path): path.lstat() for path in sorted(checkpoint.rglob("*"))}
    return [(name, status.st_size, status.st_ctime_ns) for name, status in found.items()]


def devices_of(checkpoint: Path) -> Devices:
    """What wrote a checkpoint, told from its files."""
    world_size = len(list(checkpoint.glob("rng_state*.pth")))
    if any(checkpoint.glob("global_step*")):
        return Devices("deepspeed", world_size, any(checkpoint.glob("global_step*/zero_pp_rank_*_model_states.pt")))
    engine = "fsdp" if any(checkpoint.glob("pytorch_model_fsdp*")) else "ddp" if world_size > 1 else "single"
    return Devices(engine, world_size)


def set_aside(path: Path, unfinished: bool = False) -> Path:
    """Rename something broken, and keep it. An unfinished save replaces the one that was set aside before it."""
    if unfinished:
        remove(aside := path.with_name("unfinished-checkpoint"))
        return path.rename(aside)
    names = (f"broken-{path.name}{f'.{number}' * (number > 1)}" for number in itertools.count(1))
    return path.rename(next(aside for aside in map(path.with_name, names) if not os.path.lexists(aside)))


def remove(checkpoint: Path) -> None:
    """Rename first, so that a kill never leaves half a checkpoint under its own name."""
    trash = checkpoint.with_name(_TRASH)
    shutil.rmtree(trash, ignore_errors=True)
    _found_whole.pop(checkpoint, None)
    if checkpoint.exists():
        shutil.rmtree(checkpoint.rename(trash), ignore_errors=True)


def prune(folder: Path, keep_last: int, protected: Collection[Path]) -> None:
    """Delete all but the newest whole checkpoints, the protected ones, and those that a plain Trainer wrote."""
    found = list_checkpoints(folder)
    deletable = {
        path for path in found[:-keep_last] if path not in protected and not read_manifest(path).get("adopted")
    }
    kept = 0
    for path in reversed(found) if deletable else ():
        if kept == keep_last and path not in deletable:
            continue
        if not _is_untouched(path) and (problem := why_broken(path)):
            log.warning("%s is broken: %s. Moved it to %s.", path, problem, set_aside(path).name)
        elif kept < keep_last:
            kept += 1
        else:
            remove(path)


def _is_untouched(checkpoint: Path) -> bool:
    """Whether it was whole and has not been written to since. That spares each save from reading the earlier ones."""
    try:
        return _found_whole.get(checkpoint) == _file_times(checkpoint)
    except OSError:
        return False
