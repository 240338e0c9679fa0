"""Kill training runs at seeded random moments, and check that each still ends at the unbroken run's weights.

    python scripts/kill_test.py                         # 100 kills, over one process, DDP and ZeRO-3
    python scripts/kill_test.py --kills 6 --launchers   # through `python -m hftrain` and `accelerate launch`

Each run is killed and restarted several times. A kill is aimed by watching the run folder, then delayed by a
random few milliseconds. Workers are real processes that run the real command line; to spare each the imports, they
are forked from a server that has done them, unless --launchers is given.
"""

import argparse
import contextlib
import gc
import itertools
import json
import math
import multiprocessing
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from hftrain.console import set_up_output
from hftrain.runs import checkpoints
from hftrain.runs.folder import is_run, read_metrics, read_state

ROOT = Path(__file__).resolve().parent.parent
ENGINES = {"single": "single", "ddp": "ddp", "zero3": "deepspeed"}  # As run.json names them.
PHASES = ("start-up", "step", "save", "export")
LONGEST_DELAY = {"start-up": 0.15, "step": 0.03, "save": 0.01, "export": 0.03}
STEPS, KILLS_PER_RUN, PATIENCE_SECONDS = 24, 8, 300
ZERO3 = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_optimization": {
        "stage": 3,
        "stage3_gather_16bit_weights_on_model_save": True,
        "stage3_param_persistence_threshold": 0,  # Or no weight of a tiny model would be partitioned.
        "reduce_bucket_size": 100_000,
    },
}
PRELOAD = ["hftrain.cli.main", "hftrain.run", "transformers.models.llama.modeling_llama"]
FORKS = multiprocessing.get_context("forkserver")


def make_inputs(work: Path) -> None:
    sys.path.insert(0, str(ROOT))
    from tests import tiny

    tiny.save_model(work / "model", attention_dropout=0.1)
    tiny.write_jsonl(work / "train.jsonl", tiny.chat_rows(22))
    tiny.write_jsonl(work / "eval.jsonl", tiny.chat_rows(4, seed=1))
    (work / "zero3.json").write_text(json.dumps(ZERO3))


def worker(argv: list[str], environment: dict[str, str], log_file: Path) -> None:
    gc.freeze()  # The collector would copy all of the server's memory.
    multiprocessing.set_start_method("fork", force=True)  # Its locks leave nothing behind after a kill.
    os.environ.update(environment)
    with log_file.open("a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    from hftrain.cli.main import main

    main(argv)


class Launch:
    """One start of a run."""

    def __init__(self, work: Path, folder: Path, engine: str, launchers: bool) -> None:
        argv = [
            *(f"model.name={work}/model", f"data.train={work}/train.jsonl", f"data.eval={work}/eval.jsonl"),
            *(f"output_dir={folder}", "train_batch_size=4", "packing.token_budget=64", "args.learning_rate=1e-3"),
            *(f"args.max_steps={STEPS}", "args.save_steps=2", "args.save_total_limit=2", "args.logging_steps=1"),
            "args.use_cpu=true",
        ]
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            port = str(listener.getsockname()[1])
        self.log_file = folder.with_suffix(".log")
        self.launcher: subprocess.Popen[bytes] | None = None
        self.workers: list[Any] = []
        if launchers:
            accelerate = [
                *("-m", "accelerate.commands.launch", "--config_file"),
                str(ROOT / "accelerate_configs" / ("ddp.yaml" if engine == "ddp" else "deepspeed_zero3.yaml")),
                *("--num_processes", "2", "--mixed_precision", "no", "--main_process_port", port),
            ]
            command = [sys.executable, *(accelerate if engine != "single" else []), "-m", "hftrain", *argv]
            with self.log_file.open("a") as output:
                self.launcher = subprocess.Popen(command, stdout=output, stderr=output)
            return
        argv += [f"args.deepspeed={work}/zero3.json"] if engine == "zero3" else []
        group = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        ranks = [{}] if engine == "single" else [group | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
        self.workers = [FORKS.Process(target=worker, args=(argv, rank, self.log_file)) for rank in ranks]
        for process in self.workers:
            process.start()

    def exit_code(self) -> int | None:
        """Of the launcher, or of rank 0."""
        return self.launcher.poll() if self.launcher else self.workers[0].exitcode

    def wait_until(self, happened: Callable[[], Any]) -> bool:
        """False if the start ended first."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.exit_code() is None:
            if happened():
                return True
            if time.monotonic() > deadline:
                self.end(signal.SIGKILL)
                raise self.failure("The run hangs")
            time.sleep(0.003)
        return False

    def end(self, number: signal.Signals | None = None) -> None:
        """Send a signal as a scheduler does, and wait until no process is left."""
        processes = []
        for process in [self.launcher] if self.launcher else self.workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                if (self.launcher.poll() if self.launcher else process.exitcode) is None:
                    found = psutil.Process(process.pid)
                    processes += [found, *(found.children(recursive=True) if self.launcher else [])]
        for process in processes[: 1 if self.launcher and number == signal.SIGTERM else None] if number else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        if self.launcher:
            self.launcher.wait(PATIENCE_SECONDS)
        for process in self.workers:
            process.join(PATIENCE_SECONDS)
            if process.is_alive():
                self.end(signal.SIGKILL)
                raise self.failure("A worker did not stop")

    def finish(self) -> None:
        self.wait_until(lambda: False)
        self.end(signal.SIGKILL if self.exit_code() else None)
        if self.exit_code():
            raise self.failure(f"Exit code {self.exit_code()}")

    def failure(self, problem: str) -> SystemExit:
        return SystemExit(f"{self.log_file.read_text()[-4000:]}\nFAILED: {problem}. See {self.log_file}")


def state_of(folder: Path) -> dict[str, Any]:
    return read_state(folder) if is_run(folder) else {"starts": [], "status": None}


def phase_of(folder: Path, before: dict[str, Any]) -> str | None:
    """What this start is doing, as far as its folder shows. None until it has taken the folder, and once finished."""
    state = state_of(folder)
    if state == before or state["status"] == "finished":
        return None
    if state.get("trained"):
        return "export"
    if len(state["starts"]) == len(before["starts"]):
        return "start-up"
    saving = any(not (path / checkpoints.SEAL).exists() for path in checkpoints.list_checkpoints(folder))
    return "save" if saving else "step"


def kill_once(launch: Launch, folder: Path, before: dict[str, Any], aim: str, number: int, delay: float) -> str | None:
    """The phase that the kill hit; None if the run finished first."""
    hit = None
    if launch.wait_until(lambda: phase_of(folder, before) in (aim, "export")):
        time.sleep(delay)
        hit = phase_of(folder, before)
    if not hit:
        launch.finish()
        return None
    launch.end(signal.Signals(number))
    state = state_of(folder)
    if state["status"] == "finished":
        return None
    if number == signal.SIGTERM and (state["status"], state["exit_code"]) != ("interrupted", 75):
        raise launch.failure(f"SIGTERM during {hit} left the run {state['status']}")
    return hit


def outcome(folder: Path) -> tuple[bytes, list[tuple[Any, ...]]]:
    curve = [(row["step"], row.get("loss"), row.get("eval_loss")) for row in read_metrics(folder)]
    return (folder / "final" / "model.safetensors").read_bytes(), curve


def test_engine(work: Path, engine: str, kills: int, seed: int, launchers: bool) -> Counter[tuple[str, str]]:
    rng = random.Random(f"{seed} {engine}")
    unbroken = work / f"{engine}-unbroken"
    Launch(work, unbroken, engine, launchers).finish()
    if read_state(unbroken)["engine"] != ENGINES[engine]:
        raise SystemExit(f"FAILED: asked for {engine}, but the run used {read_state(unbroken)['engine']}.")
    hits: Counter[tuple[str, str]] = Counter()
    runs = 0
    signals = itertools.cycle(rng.sample((signal.SIGKILL, signal.SIGTERM), 2))
    while hits.total() < kills:
        runs += 1
        folder = work / f"{engine}-{runs}"
        count = min(KILLS_PER_RUN, kills - hits.total())
        exports = math.ceil(count / 4) if count > 1 else 0
        aims = rng.choices(PHASES[:3], weights=(1, 2, 3), k=count - exports) + ["export"] * exports
        for aim in aims:
            number, delay = next(signals), rng.uniform(0, LONGEST_DELAY[aim])
            before = state_of(folder)
            if not (hit := kill_once(Launch(work, folder, engine, launchers), folder, before, aim, number, delay)):
                break
            hits[hit, number.name] += 1
        last = Launch(work, folder, engine, launchers)
        last.finish()
        for name, ours, theirs in zip(("weights", "losses"), outcome(folder), outcome(unbroken), strict=True):
            if ours != theirs:
                raise last.failure(f"The {name} of {folder} differ from those of {unbroken}")
        print(f"{engine}: run {runs} ended at the unbroken run's weights; {hits.total()} of {kills} kills", flush=True)
    return hits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100, help="in all, shared among the engines")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--launchers", action="store_true", help="start each run as a user does; much slower")
    options = parser.parse_args()

    work = Path(tempfile.mkdtemp(prefix="hftrain-kill-test-"))  # Kept if the test fails.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=loopback, HF_HUB_OFFLINE="1", HF_HOME=str(work / "cache"))
    os.environ.update(CUDA_VISIBLE_DEVICES="")
    set_up_output()
    FORKS.set_forkserver_preload(PRELOAD + ["deepspeed"] * ("zero3" in options.engines))
    maker = FORKS.Process(target=make_inputs, args=(work,))
    maker.start()
    maker.join()

    hits: Counter[tuple[str, str]] = Counter()
    for index, engine in enumerate(options.engines):
        share = len(range(index, options.kills, len(options.engines)))
        hits += test_engine(work, engine, share, options.seed, options.launchers)
    print(f"\n{'killed during':<15}SIGKILL  SIGTERM")
    for phase in PHASES:
        print(f"{phase:<15}{hits[phase, 'SIGKILL']:>7}  {hits[phase, 'SIGTERM']:>7}")
    print(f"\n{hits.total()} kills: every run ended at the unbroken run's weights and losses, bit for bit.")
    shutil.rmtree(work)


if __name__ == "__main__":
    main()
