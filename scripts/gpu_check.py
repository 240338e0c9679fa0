"""Prove hftrain on this machine's GPU, offline, with random models of real sizes.

    python scripts/gpu_check.py --out gpu_check.json
    python scripts/gpu_check.py --only gradients/qlora speed

It exits with 1 if a check fails. Without a GPU it needs --toy. docs/gpu.md says what each check does.
"""

import argparse
import json
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

# With the last of these, asking whether there is a GPU does not start CUDA, after which a process cannot fork.
os.environ.update(HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false", PYTORCH_NVML_BASED_CUDA_CHECK="1")
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "benchmarks"))

from gpu_checks import fit, gradients, media_tasks, memory, resume, sampling_tasks, speed, step, text_tasks
from gpu_checks.lab import Lab, open_lab
from gpu_checks.outcome import Crashed, Outcome, Skipped

CHECKS: dict[str, Callable[[Lab], Outcome]] = (
    gradients.CHECKS
    | step.CHECKS
    | resume.CHECKS
    | memory.CHECKS
    | fit.CHECKS
    | speed.CHECKS
    | text_tasks.CHECKS
    | media_tasks.CHECKS
    | sampling_tasks.CHECKS
)


def main() -> int:
    options = parse_options()
    started, results = time.monotonic(), {}
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        os.environ["HF_HOME"] = f"{scratch}/cache"
        try:
            lab = open_lab(Path(scratch), options.toy)
        except Crashed as error:
            sys.exit(f"The check cannot start: {error}")
        print(", ".join(f"{name} {value}" for name, value in lab.machine.items() if value), flush=True)
        for name in options.names:
            if results and time.monotonic() - started > 60 * options.minutes:
                break
            results[name] = result = run_check(CHECKS[name], lab)
            print(f"{result['status']:8}{name:44}{result['seconds']:5.0f} s  {result['summary']}", flush=True)
            counts = Counter(result["status"] for result in results.values())
            report = {"machine": lab.machine, "toy": lab.toy, "seconds": round(time.monotonic() - started), **counts}
            report |= {"not_run": [name for name in options.names if name not in results], "checks": results}
            options.out.write_text(json.dumps(report, indent=2) + "\n")  # Each time, in case the job is cut off.
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    print(f"{tally}, in {report['seconds']} s. The details are in {options.out}.")
    if report["not_run"]:
        print(f"The time is up. For the rest, add: --only {' '.join(report['not_run'])}")
    return 1 if counts["failed"] or report["not_run"] else 0


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu_check.json"))
    parser.add_argument("--only", nargs="+", default=[""], help="checks with these parts in their names")
    parser.add_argument("--minutes", type=float, default=8, help="start no check after this long")
    parser.add_argument("--toy", action="store_true", help="tiny models and data, to try the check itself")
    options = parser.parse_args()
    parts = {name: {"", *name.split("/")} for name in CHECKS}
    matches = {chosen: [name for name in CHECKS if {*chosen.split("/")} <= parts[name]] for chosen in options.only}
    for chosen in (chosen for chosen, names in matches.items() if not names):
        parser.error(f"--only {chosen} matches none of {', '.join(CHECKS)}.")
    options.names = [name for name in CHECKS if any(name in names for names in matches.values())]
    if not (options.toy or speed.ON_GPU):
        parser.error("torch finds no CUDA device. Add --toy to try the check on a CPU.")
    if not options.out.parent.is_dir():
        parser.error(f"--out: there is no folder {options.out.parent}.")
    return options


def run_check(check: Callable[[Lab], Outcome], lab: Lab) -> dict[str, Any]:
    started, details = time.monotonic(), {}
    try:
        outcome = check(lab)
        status, summary = ("failed", " ".join(outcome.problems)) if outcome.problems else ("passed", outcome.summary)
        details = {"figures": json.loads(json.dumps(outcome.figures), parse_constant=str)}  # JSON has no NaN.
    except Skipped as reason:
        status, summary = "skipped", str(reason)
    except Crashed as error:
        status, summary, details = "failed", str(error).partition("\n")[0], {"log": str(error)}
    except Exception as error:
        status, summary, details = "failed", repr(error), {"log": traceback.format_exc()}
    return {"status": status, "summary": summary, "seconds": round(time.monotonic() - started, 1), **details}


if __name__ == "__main__":
    sys.exit(main())
