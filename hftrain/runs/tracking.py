"""Point Trainer's W&B and TensorBoard callbacks at one run for life. Both are off unless `args.report_to` asks."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.integrations import TensorBoardCallback, WandbCallback

from hftrain.config.compose import to_yaml
from hftrain.config.schema import Config
from hftrain.console import log
from hftrain.errors import Interrupted
from hftrain.runs.disk import why_no_room
from hftrain.runs.secrets import redact

WANDB_TIMEOUT_SECONDS = 30


@contextlib.contextmanager
def tracking(trainer: Trainer, config: Config, state: dict[str, Any]) -> Iterator[None]:
    """`state` is the run's live run.json."""
    about = redact(config.to_dict()) | {key: state[key] for key in ("run_id", "git_commit", "git_dirty", "versions")}
    with contextlib.ExitStack() as trackers:
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, TensorBoardCallback):
                trackers.callback(_open_tensorboard(callback, config, about, state["step"]).close)
            elif isinstance(callback, WandbCallback):
                trackers.enter_context(_wandb_run(config, about, state))
        yield


def _open_tensorboard(callback: TensorBoardCallback, config: Config, about: dict[str, Any], step: int) -> Any:
    from torch.utils.tensorboard import SummaryWriter

    _silence_writer_on_full_disk()
    callback.logging_dir = str(Path(config.output_dir) / "tensorboard")
    # TensorBoard then hides what a killed start logged after its last checkpoint.
    callback.tb_writer = SummaryWriter(callback.logging_dir, purge_step=step + 1 if step else 0)
    callback.tb_writer.add_text("config", "".join(f"    {line}\n" for line in to_yaml(about).splitlines()), step)
    return callback.tb_writer


@functools.cache
def _silence_writer_on_full_disk() -> None:
    """TensorBoard's thread hands its error to the next write, which reports it, and would also print a traceback."""
    report = threading.excepthook

    def report_others(failure: threading.ExceptHookArgs) -> None:
        if not (type(failure.thread).__module__.startswith("tensorboard.") and why_no_room(failure.exc_value)):
            report(failure)

    threading.excepthook = report_others


@contextlib.contextmanager
def _wandb_run(config: Config, about: dict[str, Any], state: dict[str, Any]) -> Iterator[None]:
    """Trainer's callback adopts the run that is open."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    folder = Path(config.output_dir).absolute()
    options = {
        "id": state["run_id"],
        "resume": "allow",
        "dir": folder,
        "project": config.tracking.project or os.environ.get("WANDB_PROJECT", "hftrain"),
        "group": config.tracking.group,
        "name": about["tracking"]["name"] or about["args"].get("run_name") or os.environ.get("WANDB_NAME", folder.name),
        "config": about,
        "allow_val_change": True,
    }
    # W&B would otherwise copy the terminal and the command line, secrets included.
    settings: dict[str, Any] = {"console": "off", "x_disable_meta": True, "save_code": False}
    timeout = float(os.environ.get("WANDB_INIT_TIMEOUT", WANDB_TIMEOUT_SECONDS))
    try:
        run = wandb.init(**options, settings=wandb.Settings(**settings, init_timeout=timeout, login_timeout=timeout))
    except (wandb.errors.Error, OSError) as error:
        log.warning(
            "W&B cannot be reached, so this start is logged offline (%s). Upload it later with: wandb sync %s",
            *(redact(str(error).partition("\n")[0]), folder / "wandb" / "offline-run-*"),
        )
        wandb.teardown()
        run = wandb.init(**options, mode="offline", settings=wandb.Settings(**settings))
    if not run.offline and run.url:
        log.info("W&B: %s", run.url)
    if config.tracking.log_code:
        run.log_code(".", include_fn=lambda path, root: _is_code(Path(path).relative_to(root), folder))
    exit_code = 1
    try:
        yield
        run.summary.update(state["metrics"])
        exit_code = 0
    except Interrupted:
        run.mark_preempting()
        raise
    finally:
        run.finish(exit_code)


def _is_code(path: Path, folder: Path) -> bool:
    hidden = any(part.startswith(".") or part in ("site-packages", "wandb") for part in path.parts)
    return path.suffix == ".py" and not hidden and not path.absolute().is_relative_to(folder)
