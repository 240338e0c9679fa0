"""What a job does on each node: launch the run, then decide whether it goes back into the queue."""

import os
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from tenacity import retry, stop_after_attempt, wait_exponential

from hftrain.cluster.launch import STOPPED, Launch, Placement
from hftrain.config.cluster import SlurmConfig
from hftrain.config.compose import load_config
from hftrain.console import log, set_up_output
from hftrain.errors import HftrainError, UserError
from hftrain.runs.folder import read_state
from hftrain.runs.stored import RunJson


def main(argv: Sequence[str]) -> NoReturn:
    """Exits with the run's own exit code."""
    set_up_output()
    try:
        config = load_config(argv)
        run = _run_in_slurm if "SLURM_STEP_ID" in os.environ else _run_here
        sys.exit(run(argv, config.slurm, Path(config.output_dir)))
    except HftrainError as error:
        log.error("%s", error)
        sys.exit(error.exit_code)


def _run_here(argv: Sequence[str], slurm: SlurmConfig, output_dir: Path) -> int:
    if int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) > 1:
        raise UserError("Start this with srun, so that it runs on every node: see scripts/train.sbatch.")
    for crashes in range(1, slurm.retries + 2):
        place = Placement(slurm.processes or slurm.gpus or 1, has_gpus=slurm.gpus > 0, port=_free_port())
        with tempfile.TemporaryDirectory(prefix="hftrain-") as records:
            launch = Launch(_for_start(argv, crashes - 1), slurm.accelerate_config, place, Path(records))
            code = launch.run()
        crashed = code == 1 and not launch.signalled and not _diverged(output_dir)
        if not (crashed and _may_retry("The run crashed", crashes, slurm.retries)):
            break
    return code


def _run_in_slurm(argv: Sequence[str], slurm: SlurmConfig, output_dir: Path) -> int:
    job, restarts = os.environ["SLURM_JOB_ID"], int(os.environ.get("SLURM_RESTART_COUNT", 0))
    folder = output_dir.absolute() / "slurm" / f"job-{job}"
    place = _placement(slurm, port=20000 + (int(job) * 16 + restarts) % 10000)
    records = folder / f"start-{restarts}.{os.environ['SLURM_STEP_ID']}"
    launch = Launch(_for_start(argv, restarts), slurm.accelerate_config, place, records)
    step = _saved_step(output_dir)
    code = launch.run(lambda: _seconds_left(job))
    if place.node_rank != 0 or code in (0, UserError.exit_code) or (code == 1 and _diverged(output_dir)):
        return code
    if code == STOPPED and not launch.signalled:
        log.info("The run stopped on request, so the job is not requeued. Submit it again to continue.")
        return code
    if _slurm("squeue", "--noheader", "--jobs", job, "--format", "%T") != "RUNNING":
        return code  # It was cancelled, or Slurm is already requeueing it.
    if code != STOPPED or _saved_step(output_dir) <= step:  # Either could repeat for ever, so count it.
        (records / "failed").touch()
        problem = "The run crashed" if code != STOPPED else "The job was stopped before it saved a new step"
        if not _may_retry(problem, len(list(folder.glob("*/failed"))), slurm.retries):
            return code
    log.info("Requeueing job %s.", job)
    _slurm("scontrol", "requeue", job)
    return code


def _for_start(argv: Sequence[str], restarts: int) -> list[str]:
    """With resume=never, a restarted job would refuse the folder that it filled itself."""
    return [*argv, "resume=auto"] if restarts else list(argv)


def _may_retry(problem: str, failures: int, retries: int) -> bool:
    if failures > retries:
        log.error("%s, and slurm.retries=%d is used up. The same command continues the run.", problem, retries)
        return False
    log.warning("%s. Retry %d of %d.", problem, failures, retries)
    return True


def _placement(slurm: SlurmConfig, port: int) -> Placement:
    nodes = int(os.environ["SLURM_STEP_NUM_NODES"])
    if int(os.environ["SLURM_STEP_NUM_TASKS"]) != nodes:
        raise UserError("hftrain starts a node's processes itself. Ask Slurm for --ntasks-per-node=1.")
    gpus = int(os.environ.get("SLURM_GPUS_ON_NODE", slurm.gpus))
    address = "127.0.0.1"
    if nodes > 1:
        first = _slurm("scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]).split()[0]
        found = re.search(r"\bNodeAddr=(\S+)", _slurm("scontrol", "show", "node", first))
        address = os.environ.get("MASTER_ADDR") or (found[1] if found else first)
    port = int(os.environ.get("MASTER_PORT") or (port if nodes > 1 else _free_port()))
    return Placement(slurm.processes or gpus or 1, gpus > 0, nodes, int(os.environ["SLURM_NODEID"]), address, port)


def _state(output_dir: Path) -> RunJson:
    try:
        return read_state(output_dir)
    except UserError:  # The run has not started, or will itself report the damage.
        return {}


def _saved_step(output_dir: Path) -> int:
    return _state(output_dir).get("checkpoint_step") or 0


def _diverged(output_dir: Path) -> bool:
    """Such a run is not retried, because its loss would become NaN again."""
    return (_state(output_dir).get("error") or "").startswith("Diverged:")


def _seconds_left(job: str) -> float:
    try:
        left = _slurm.retry_with(stop=stop_after_attempt(1))("squeue", "--noheader", "--jobs", job, "--format", "%L")
    except HftrainError as error:  # The run must still get its signal.
        log.warning("%s", error)
        return float("inf")
    if not (found := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", left)):
        return float("inf")
    return sum(int(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True))


@retry(stop=stop_after_attempt(4), wait=wait_exponential(), reraise=True)  # A busy controller times out.
def _slurm(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HftrainError(f"'{' '.join(command)}' failed: {error}") from error
    if done.returncode:
        raise HftrainError(f"'{' '.join(command)}' failed: {done.stderr.strip()}")
    return done.stdout.strip()


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
