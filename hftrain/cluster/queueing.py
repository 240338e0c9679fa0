"""Turn a config into a Slurm job, with one task on each node, through submitit."""

import os
import re
import shlex
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NoReturn

from hftrain.cluster import job
from hftrain.cluster.handover import Handover
from hftrain.cluster.snapshot import take_snapshot
from hftrain.config.cluster import SlurmConfig, minutes
from hftrain.config.schema import Config
from hftrain.errors import UserError, missing_extra

CPUS_PER_PROCESS = 4


def submit(config: Config) -> tuple[str, Path]:
    """Queue the run. Returns the job's id and its log file."""
    submitit = _submitit()
    if not shutil.which("sbatch"):
        raise UserError("There is no sbatch here. Submit from a login node, or add --local or --print.")
    handover = Handover(config)
    secrets = handover.environment
    exported = str(os.environ.get("SBATCH_EXPORT") or config.slurm.options.get("export", "ALL"))
    if secrets and "ALL" not in exported.upper().split(","):
        raise UserError(
            "The job gets the config's credentials through its environment, which sbatch is told not to export. "
            "Add ALL to slurm.options.export or SBATCH_EXPORT."
        )
    folder = _new_snapshot(config)
    executor = submitit.SlurmExecutor(folder, python=f"{shlex.quote(sys.executable)} -P")
    executor.update_parameters(**_parameters(config.slurm, handover, folder))
    # The settings of a job that we submit from must not leak into the new one. These two say where Slurm is.
    kept = {name: os.environ[name] for name in ("SLURM_CONF", "SLURM_CONF_SERVER") if name in os.environ}
    kept |= {name: value for name, value in os.environ.items() if name.startswith("SBATCH_")}  # A site's defaults.
    try:
        with submitit.helpers.clean_env():
            os.environ.update(kept | secrets)
            queued = executor.submit(job.main, [str(folder / "config.yaml")])
    except submitit.core.utils.FailedJobError as error:
        shutil.rmtree(folder)
        raise UserError(f"Slurm refused the job. Check the slurm.* keys.\n{str(error).strip()}") from error
    finally:
        for name in secrets:
            os.environ.pop(name, None)
    return queued.job_id, folder / f"{queued.job_id}_0_log.out"


def job_script(config: Config) -> str:
    """The script that `submit` would hand to sbatch. Nothing is written, and Slurm need not be there."""
    folder = _jobs_folder(config.output_dir) / "SNAPSHOT"
    command = f"{shlex.quote(sys.executable)} -P -u -m submitit.core._submit {shlex.quote(str(folder))}"
    parameters = _parameters(config.slurm, Handover(config), folder)
    return _submitit().slurm.slurm._make_sbatch_string(command, folder, **parameters)


def run_locally(config: Config) -> NoReturn:
    """Become the job, on this machine: the same snapshot, launch and retries, without a queue."""
    if config.slurm.nodes > 1:
        raise UserError("--local runs on one machine. Leave out slurm.nodes; slurm.processes sets the process count.")
    folder = _new_snapshot(config)
    command = shlex.join([sys.executable, "-P", "-m", "hftrain.cluster", str(folder / "config.yaml")])
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
    handover = Handover(config)
    script = "\n".join([*_setup(config.slurm, handover, folder), f"exec {command}"])
    os.execvpe("bash", ["bash", "-c", script], environment | handover.environment)


def _submitit() -> Any:
    try:
        import submitit
    except ImportError as error:
        raise missing_extra("hftrain submit", "slurm") from error
    return submitit


def _jobs_folder(output_dir: str) -> Path:
    folder = Path(output_dir).absolute() / "slurm"
    if re.search(r"[%\\:]", str(folder)) or not str(folder).isprintable():
        raise UserError(f"output_dir: a job cannot use a path with %, \\, : or a line break, as {folder.parent} has.")
    return folder


def _new_snapshot(config: Config) -> Path:
    jobs = _jobs_folder(config.output_dir)
    jobs.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=jobs))
    take_snapshot(config, folder)
    return folder


def _setup(slurm: SlurmConfig, handover: Handover, folder: Path) -> list[str]:
    return [
        "set -e",
        f"cd {shlex.quote(os.getcwd())}",
        *map(handover.shell_line, slurm.setup),
        f'export PYTHONPATH={shlex.quote(str(folder / "code"))}"${{PYTHONPATH:+:$PYTHONPATH}}"',
    ]


def _parameters(slurm: SlurmConfig, handover: Handover, folder: Path) -> dict[str, Any]:
    """submitit's options for a job whose snapshot is in `folder`, which is output_dir/slurm/NAME."""
    cpus = slurm.cpus or CPUS_PER_PROCESS * (slurm.processes or slurm.gpus or 1)
    options = {name: value for name, value in slurm.options.items() if value is not False}
    return {
        "job_name": re.sub(r"[^\w.-]+", "-", folder.parent.parent.resolve().name),
        "nodes": slurm.nodes,
        "ntasks_per_node": 1,
        "gpus_per_node": slurm.gpus or None,
        "cpus_per_task": cpus,
        "mem": slurm.memory,
        "time": minutes(slurm.time) if slurm.time else None,
        "partition": slurm.partition,
        "account": slurm.account,
        "constraint": slurm.constraint,
        "wckey": None,
        "stderr_to_stdout": True,
        "setup": _setup(slurm, handover, folder),
        # submitit's own signal would requeue at once. Ours lets the run save first.
        "additional_parameters": {"signal": f"USR1@{slurm.save_seconds}", "requeue": True, **options},
        # Node 0 exports and decides about a requeue after the others have ended.
        "srun_args": ["--kill-on-bad-exit=0", "--wait=0", f"--cpus-per-task={cpus}"],
    }
