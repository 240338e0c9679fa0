"""What a run writes about itself: run.json, config.yaml and train.log. Rank 0 writes them."""

import contextlib
import json
import logging
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Unpack

import hftrain
from hftrain.config.compose import to_yaml
from hftrain.config.schema import Config
from hftrain.console import is_main_process, log
from hftrain.errors import DiskFull, HftrainError, Interrupted, UserError
from hftrain.runs import disk
from hftrain.runs import folder as files
from hftrain.runs.checkpoints import list_checkpoints, read_manifest
from hftrain.runs.quality import EVALUATION, OTHER_EVALUATIONS
from hftrain.runs.secrets import redact
from hftrain.runs.stop import Stop
from hftrain.runs.stored import Manifest, RunJson

_LIBRARIES = ("torch", "transformers", "accelerate", "datasets", "peft", "trl", "deepspeed")


class RunState:
    """run.json, kept in step with `state`."""

    def __init__(self, folder: Path, state: RunJson) -> None:
        self.folder = folder
        self.state = state

    def update(self, **values: Unpack[RunJson]) -> None:
        self.state.update(values)
        self.state["updated"] = _now()
        if is_main_process():
            files.write_state(self.folder, self.state)

    def begin_training(self, step: int, max_steps: int, scores_since: int) -> None:
        """This start trains on from `step`, so whatever came after that step no longer counts."""
        self._retire_results()
        self.state["starts"].append({"step": step, "time": _now(), "world_size": self.state["world_size"]})
        # Later checkpoints have been set aside, so a save of their step is a new one.
        self.state["checkpoint_step"] = min(self.state.get("checkpoint_step", 0), step)
        self.state |= {"trained": None, "final_checkpoint": None, "metrics": {}}
        self.update(step=step, max_steps=max_steps, scores_since=scores_since)

    def end_training(self, manifest: Manifest, final: Path, metrics: dict[str, float]) -> None:
        """`manifest` is the last checkpoint's, and `final` is the checkpoint to export."""
        name = final.name if final.parent == self.folder else str(final)
        if self.state.get("final_checkpoint") not in (None, name):
            self._retire_results()
        if not (self.folder / "final").is_dir():
            self.state["done"].pop("export", None)
            self.state["final_checksums"] = None
        trained, step = manifest.copy(), manifest["step"]
        trained.pop("files", None)
        trained.pop("checksums", None)
        self.state |= {"trained": trained, "final_checkpoint": name, "metrics": metrics}
        self.update(step=step, checkpoint_step=step, best=manifest.get("best"))

    def _retire_results(self) -> None:
        """final/ and its evaluations are about to be out of date, so they move to names with their step."""
        step = Path(self.state.get("final_checkpoint") or "checkpoint-0").name.rpartition("-")[2]
        for path in (self.folder / "final", self.folder / EVALUATION, self.folder / OTHER_EVALUATIONS):
            if is_main_process() and path.exists():
                kept = _keep_as(path, f"{path.stem}-{step}{path.suffix}")
                log.info("The earlier %s is now %s.", path.name, kept)
                if path.name == "final":
                    self.state.setdefault("earlier_exports", {})[kept.name] = RunJson(
                        final_checksums=self.state.get("final_checksums"), final_sizes=self.state.get("final_sizes")
                    )
        self.state |= {"done": {}, "final_checksums": None}

    @contextlib.contextmanager
    def outcome(self, stop: Stop) -> Iterator[None]:
        """Record how the block ends. Launchers hide a worker's exit code, so scripts read it here."""
        try:
            with disk.explained(self.folder), self._reporting_another_ranks_full_disk():
                yield
        except BaseException as error:
            with contextlib.suppress(OSError):  # A full disk must not hide the error that it caused.
                self._record_early_end(stop.error() if stop.cut_work_short else error)
            raise
        else:
            self.update(status="finished", exit_code=0)
        finally:
            if is_main_process():
                (self.folder / files.STOP_FILE).unlink(missing_ok=True)

    @contextlib.contextmanager
    def _reporting_another_ranks_full_disk(self) -> Iterator[None]:
        """A rank that finds the disk full exits, and the others see only a lost connection."""
        try:
            yield
        except RuntimeError as error:
            with contextlib.suppress(UserError):
                for ending in self._failures() if is_main_process() else [files.read_state(self.folder)]:
                    kind, _, message = (ending.get("error") or "").partition(": ")
                    if kind == DiskFull.__name__:
                        raise DiskFull(message) from error
            raise

    def _record_early_end(self, error: BaseException) -> None:
        code = (
            error.exit_code if isinstance(error, HftrainError) else 130 if isinstance(error, KeyboardInterrupt) else 1
        )
        stopped = isinstance(error, Interrupted | KeyboardInterrupt)
        message = None if stopped else redact(f"{type(error).__name__}: {error}")
        ending = RunJson(status="interrupted" if stopped else "failed", exit_code=code, error=message)
        if not is_main_process():
            # Rank 0 will see only a lost connection or the launcher's SIGTERM, so leave it the cause.
            if not stopped:
                files.write_json(self.folder / f".failure-{os.environ['RANK']}", ending)
            return
        log.debug("%s", error, exc_info=not stopped and not isinstance(error, HftrainError))
        if failures := self.take_failures():
            ending = failures[0]
            log.debug("Another rank failed: %s", ending["error"])
        self.update(**ending)

    def take_failures(self) -> list[RunJson]:
        failures = self._failures()
        for path in self.folder.glob(".failure-*"):
            path.unlink()
        return failures

    def _failures(self) -> list[RunJson]:
        """How other ranks have failed, earliest first."""
        paths = sorted(self.folder.glob(".failure-*"), key=lambda path: path.stat().st_mtime)
        return [json.loads(path.read_bytes()) for path in paths]


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def first_state(folder: Path) -> RunJson:
    """For a folder without run.json. Files that the run would overwrite, such as notes in final/, are renamed."""
    was_a_run = any("run_id" in read_manifest(path) for path in list_checkpoints(folder))
    for name in ("final",) if was_a_run else (files.CONFIG, files.METRICS, "final"):
        if (path := folder / name).exists():
            log.warning("%s was already there. Renamed it to %s.", path, _keep_as(path, f"earlier-{name}").name)
    return {"format_version": files.FORMAT_VERSION, "run_id": None, "status": None, "step": 0, "starts": [], "done": {}}


def _keep_as(path: Path, name: str) -> Path:
    """Rename a file or folder without replacing another."""
    while path.with_name(name).exists():
        name = f"earlier-{name}"
    return path.rename(path.with_name(name))


def write_config(config: Config) -> None:
    # Otherwise a command that starts from this file would accept every change.
    values = redact(config.to_dict()) | {"accept_changes": False}
    files.write_text(Path(config.output_dir) / files.CONFIG, to_yaml(values))


def environment() -> RunJson:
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


class _LogFile(logging.FileHandler):
    """Writes no secret. It notes a full disk once, where logging would print a traceback for each line."""

    refused: str | None = None

    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        if reason := disk.why_no_room(sys.exception()):
            self.refused = reason
        else:
            super().handleError(record)


@contextlib.contextmanager
def logging_to(folder: Path) -> Iterator[None]:
    """Copy hftrain's messages and the libraries' warnings into train.log."""
    handler = _LogFile(folder / files.LOG, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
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
    if handler.refused:
        log.warning("%s may lack some lines: %s.", folder / files.LOG, handler.refused)
