"""Start one node's training processes, pass a request to stop on to them, and find out how they ended."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from hftrain.cluster.worker import ARGUMENTS
from hftrain.config.paths import ACCELERATE_CONFIG_DIR, PACKAGE_DIR
from hftrain.errors import Interrupted, UserError, did_you_mean

STOPPED = Interrupted.exit_code
_PR_SET_PDEATHSIG = 1
PATIENCE_SECONDS = 60  # How long processes may outlive another one's failure. They may be waiting for it.


@dataclass(frozen=True)
class Placement:
    """This node's part in the job."""

    processes: int
    has_gpus: bool
    nodes: int = 1
    node_rank: int = 0
    address: str = "127.0.0.1"
    port: int = 29500


def accelerate_file(name: str) -> Path:
    for path in (Path(name), ACCELERATE_CONFIG_DIR / f"{name.removesuffix('.yaml')}.yaml"):
        if path.is_file():
            return path
    names = sorted(path.stem for path in ACCELERATE_CONFIG_DIR.glob("*.yaml"))
    raise UserError(
        f"slurm.accelerate_config: '{name}' is neither a file nor one of {', '.join(names)}.{did_you_mean(name, names)}"
    )


class Launch:
    """One attempt at the run. `records` is an empty folder that all its nodes share."""

    def __init__(self, argv: Sequence[str], accelerate_config: str | None, place: Placement, records: Path) -> None:
        self.place, self.records = place, records
        self.signalled = False
        self._launcher = _launcher_command(accelerate_config, place)
        self._command = [sys.executable, *self._launcher, "-m", "hftrain.cluster.worker", str(records)]
        self._argv = list(argv)

    def run(self, seconds_left: Callable[[], float] = lambda: float("inf")) -> int:
        """The run's exit code. Once signalled, the processes are ended just before `seconds_left()` runs out."""
        self.records.mkdir(parents=True, exist_ok=True)
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "signalled", True))
        process = subprocess.Popen(self._command, env=self._environment(), preexec_fn=_set_up_child)
        deadline = failed_at = float("inf")
        asked_for_time = False
        while not _has_ended(process):
            if self.signalled:
                if not asked_for_time:
                    asked_for_time, deadline = True, time.monotonic() + seconds_left() - 10
                self._ask_to_stop(process.pid)  # Repeated, because a worker ignores it until it can save.
            if set(self._codes("*.exit")) - {0}:
                failed_at = min(failed_at, time.monotonic())
            if time.monotonic() > min(deadline, failed_at + PATIENCE_SECONDS):
                _kill_tree(process.pid)
        code = self._outcome(process.returncode, out_of_time=time.monotonic() > deadline)
        (self.records / f"node-{self.place.node_rank}.exit").write_text(str(code))
        return code

    def _environment(self) -> dict[str, str]:
        # The workers must import this very copy of hftrain, even when the working directory holds another.
        paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
        if "site-packages" not in PACKAGE_DIR.parts:
            paths = list(dict.fromkeys([str(PACKAGE_DIR.parent), *paths]))
        defaults = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "3600", "PYTHONUNBUFFERED": "1"}
        if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):
            defaults["OMP_NUM_THREADS"] = str(max(1, int(cpus) // self.place.processes))
        ours = {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(paths), ARGUMENTS: json.dumps(self._argv)}
        return defaults | os.environ | ours

    def _ask_to_stop(self, pid: int) -> None:
        with suppress(psutil.NoSuchProcess):
            started = psutil.Process(pid)
            for worker in started.children() if self._launcher else [started]:
                worker.send_signal(signal.SIGUSR1)

    def _codes(self, pattern: str) -> list[int]:
        return [int(text) for path in self.records.glob(pattern) if (text := path.read_text())]

    def _outcome(self, launcher_code: int, out_of_time: bool) -> int:
        codes = self._codes("rank-*.exit")
        if launcher_code == 0 and not codes:
            return 0
        if UserError.exit_code in codes:
            return UserError.exit_code
        # If no worker wrote an exit code, the signal came before or after training. Neither loses work.
        was_cut_short = self.signalled and (out_of_time or launcher_code in (-signal.SIGTERM, 130, 143))
        return STOPPED if STOPPED in codes or was_cut_short else 1


def _set_up_child() -> None:
    # Slurm sends SIGUSR1 to every process. It would kill the launcher, and a worker that is still importing.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if sys.platform == "linux":  # If this supervisor is killed outright, the run saves and stops.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))


def _launcher_command(accelerate_config: str | None, place: Placement) -> list[str]:
    total = place.nodes * place.processes
    if total == 1 and not accelerate_config:
        return []
    return [
        *("-m", "accelerate.commands.launch", "--config_file", str(accelerate_file(accelerate_config or "ddp"))),
        *("--num_processes", str(total), "--num_machines", str(place.nodes), "--machine_rank", str(place.node_rank)),
        *("--main_process_ip", place.address, "--main_process_port", str(place.port)),
        *(() if place.has_gpus else ("--mixed_precision", "no")),
    ]


def _has_ended(process: subprocess.Popen[bytes]) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(timeout=1)
    return process.returncode is not None


def _kill_tree(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
