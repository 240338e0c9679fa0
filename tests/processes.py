"""Start hftrain in real processes, as a user does."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def command(engine=None, processes=2):
    """`python -m hftrain`, or `accelerate launch` with one of the files in accelerate_configs/."""
    if engine is None:
        return [sys.executable, "-m", "hftrain"]
    return [
        *(sys.executable, "-m", "accelerate.commands.launch"),
        *("--config_file", str(ROOT / "accelerate_configs" / f"{engine}.yaml")),
        *("--num_processes", str(processes), "--mixed_precision", "no"),
        *("--main_process_ip", "127.0.0.1", "--main_process_port", str(free_port()), "-m", "hftrain"),
    ]


def hftrain_cli(*arguments, engine=None, processes=2, expect=0, env=None, cwd=None):
    done = subprocess.run(
        [*command(engine, processes), *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        cwd=cwd,
        timeout=600,
    )
    assert expect is None or done.returncode == expect, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done
