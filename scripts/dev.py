"""Set up .venv, then run the quickstart or the tests. It needs nothing but Python.

python scripts/dev.py quickstart
python scripts/dev.py test [PYTEST ARGUMENTS]
python scripts/dev.py slow-tests
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
ON_TWO_CORES = ["-n", "2", "--dist", "worksteal"]


def run(program: str, *arguments: str) -> None:
    path = f"{BIN}{os.pathsep}{os.environ.get('PATH', '')}"
    if code := subprocess.call([BIN / program, *arguments], cwd=ROOT, env=os.environ | {"PATH": path}):
        sys.exit(code)


def install(extras: str) -> None:
    """Install the pinned set, unless this very set is there already."""
    wanted = (ROOT / "pyproject.toml").read_bytes() + (ROOT / "constraints.txt").read_bytes() + extras.encode()
    stamp = VENV / f"installed-{hashlib.sha256(wanted).hexdigest()[:12]}"
    if stamp.exists():
        return
    print(f"Installing hftrain{extras} in {VENV} ...", flush=True)
    if not (VENV / "pyvenv.cfg").exists():
        venv.create(VENV, with_pip=True)
    run("python", "-m", "pip", "install", "--quiet", "--constraint", "constraints.txt", "--editable", f".{extras}")
    stamp.touch()


def quickstart() -> None:
    install("")
    run("hftrain", "examples/quickstart/triage.yaml")
    print("\nOn messages that played no part in training:\n", flush=True)
    run("hftrain", "evaluate", "runs/quickstart", "data.eval=examples/quickstart/test.jsonl")
    run("hftrain", "report", "runs/quickstart")
    run("python", "examples/quickstart/compare.py")


def test(arguments: list[str]) -> None:
    install("[dev]")
    if not arguments:
        run("ruff", "check")
        run("ruff", "format", "--check")
        run("mypy")
        run("lint-imports")
    run("pytest", "-q", *(arguments or [*ON_TWO_CORES, "-m", "not slow"]))


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("hftrain needs Python 3.11 or newer.")
    if sys.argv[1:] == ["quickstart"]:
        quickstart()
    elif sys.argv[1:] == ["slow-tests"]:
        test([*ON_TWO_CORES, "-m", "slow"])
    elif sys.argv[1:2] == ["test"]:
        test(sys.argv[2:])
    else:
        sys.exit(__doc__)
