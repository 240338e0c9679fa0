"""What a run writes about itself: run.json, config.yaml and train.log. Only rank 0 writes them."""

import contextlib
import logging
import platform
import subprocess
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import hftrain
from hftrain.config.compose import to_yaml
from hftrain.config.schema import Config
from hftrain.console import is_main_process, log
from hftrain.runs import folder as files
from hftrain.runs.checkpoints import list_checkpoints, read_seal
from hftrain.runs.secrets import redact

_LIBRARIES = ("torch", "transformers", "accelerate", "datasets", "peft", "trl", "deepspeed")


class Record:
    """run.json, kept in step with `state`."""

    def __init__(self, folder: Path, state: dict[str, Any]) -> None:
        self.folder = folder
        self.state = state

    def update(self, **values: Any) -> None:
        self.state.update(values, updated=now())
        if is_main_process():
            files.write_json(self.folder / files.STATE, self.state)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def first_state(folder: Path) -> dict[str, Any]:
    """The state of a new run. Files of someone else's that it would replace are renamed."""
    lost_its_state = any("run_id" in read_seal(path) for path in list_checkpoints(folder))
    for name in () if lost_its_state else (files.CONFIG, files.METRICS, "final"):
        if (path := folder / name).exists():
            log.warning("%s was there before this run. Renamed it to %s.", path, keep_as(path, f"earlier-{name}").name)
    return {"format_version": files.FORMAT_VERSION, "run_id": None, "status": None, "step": 0, "starts": [], "done": {}}


def keep_as(path: Path, name: str) -> Path:
    """Rename a file or folder without replacing another."""
    while path.with_name(name).exists():
        name = f"earlier-{name}"
    return path.rename(path.with_name(name))


def write_config(config: Config) -> None:
    # Accepting one change must not accept every later one for those who start from this file.
    values = redact(config.to_dict()) | {"accept_changes": False}
    files.write_text(Path(config.output_dir) / files.CONFIG, to_yaml(values))


def environment() -> dict[str, Any]:
    """Library versions, and the commit of the working directory if it is in a git repository."""
    versions = {"hftrain": hftrain.__version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    commit = _git("rev-parse", "HEAD")
    dirty = bool(commit and _git("--no-optional-locks", "status", "--porcelain", "--untracked-files=no"))
    return {"versions": versions, "git_commit": commit, "git_dirty": dirty}


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, text=True, check=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


@contextlib.contextmanager
def logging_to(folder: Path) -> Iterator[None]:
    """Copy hftrain's messages and the libraries' warnings into train.log."""
    handler = logging.FileHandler(folder / files.LOG, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(_RedactingFormatter("%(asctime)s %(levelname)s %(message)s"))
    loggers = [log, logging.getLogger("py.warnings"), logging.getLogger("transformers")]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
        with contextlib.suppress(OSError):  # A full disk must not hide the error that it caused.
            handler.close()
