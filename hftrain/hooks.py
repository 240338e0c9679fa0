"""Functions that run once after export and push: how they are found, and the ones that ship with hftrain."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from hftrain.config.calling import UserFunction
from hftrain.config.section import Target
from hftrain.console import log
from hftrain.errors import HftrainError, UserError
from hftrain.publish import harness
from hftrain.result import RunResult
from hftrain.runs.checkpoints import list_checkpoints, newest_whole, read_manifest, remove, step_of, why_broken
from hftrain.runs.folder import read_state


def resolve_hooks(entries: dict[str, Target], exports_generator: bool) -> dict[str, Callable[[RunResult], Any]]:
    """Import each hook and check its arguments, so that a mistake shows before training and not after."""
    hooks: dict[str, Callable[[RunResult], Any]] = {}
    for name, entry in entries.items():
        function = UserFunction.of(entry, f"hooks.{name}")
        function.check(["result"])
        if function.target is lm_eval:
            if not exports_generator:
                raise UserError(f"hooks.{name} scores final/, so it needs a causal model and save_final_model=true.")
            harness.check_options(entry.options, f"hooks.{name}")
        hooks[name] = partial(_call, name, function)
    return hooks


def run_command(result: RunResult, command: str | list[str]) -> None:
    """Run a shell line, or a list of words without a shell. The run reaches it as HFTRAIN_* variables."""
    variables = {
        "HFTRAIN_OUTPUT_DIR": str(result.output_dir),
        "HFTRAIN_MODEL_DIR": str(result.model_dir or ""),
        "HFTRAIN_HUB_URL": result.hub_url or "",
        "HFTRAIN_METRICS": json.dumps(result.metrics),
    }
    _run(command, variables)


def delete_checkpoints(result: RunResult) -> None:
    """Free disk space. The newest checkpoint stays, so that the run can go on, and so do the best and the exported."""
    state = read_state(result.output_dir)
    newest = newest_whole(result.output_dir)
    kept = {newest and newest.name, state.get("final_checkpoint"), (best := state.get("best")) and best["checkpoint"]}
    every = result.config.get("checkpoints", {}).get("keep_every")
    for checkpoint in list_checkpoints(result.output_dir):
        for_good = every and step_of(checkpoint) % every == 0
        adopted = read_manifest(checkpoint).get("adopted")
        if not (checkpoint.name in kept or for_good or adopted or why_broken(checkpoint)):
            log.info("Deleting %s", checkpoint)
            remove(checkpoint)


def lm_eval(result: RunResult, tasks: str | list[str], include_path: str | None = None, **options: Any) -> None:
    """Score final/ with lm-evaluation-harness, into output_dir/lm_eval.json. Options go to its `simple_evaluate`."""
    harness.score(result, tasks, include_path, options)


def _call(name: str, function: UserFunction, result: RunResult) -> None:
    log.info("Running the hook '%s'", name)
    try:
        function(result=result)
    except Exception:
        log.error("The hook '%s' failed. The model is saved, and the same command runs only the hooks still due.", name)
        raise


def _run(command: str | list[str], variables: dict[str, str]) -> None:
    words = ["/bin/sh", "-c", command] if isinstance(command, str) else [str(word) for word in command]
    shown = command if isinstance(command, str) else shlex.join(words)
    # Without these, a command that uses torch would try to join this run's process group.
    of_the_launch = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "ACCELERATE_", "TORCHELASTIC_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(of_the_launch)}
    sys.stdout.flush()
    try:
        status = subprocess.run(words, env=environment | variables, stdin=subprocess.DEVNULL).returncode
    except OSError as error:
        raise HftrainError(f"Cannot run {shown}: {error}") from error
    if status:
        raise HftrainError(f"The command exited with status {status}: {shown}")
