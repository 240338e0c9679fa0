"""`hftrain runs`: list the runs in a folder."""

import argparse
import json
from pathlib import Path

from hftrain.errors import UserError
from hftrain.runs.listing import list_runs, print_runs


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="hftrain runs",
        description="List the runs in a folder with their status, their best metric and the settings that differ.",
        epilog="example: hftrain runs runs/sweep --metric eval_accuracy",
    )
    parser.add_argument("folder", nargs="?", default="runs", type=Path, help="searched at any depth (default: runs)")
    parser.add_argument("--metric", help="a name in metrics.jsonl (default: the runs' own choice, reward or loss)")
    parser.add_argument("--json", action="store_true", help="print one JSON object per run")
    options = parser.parse_args(argv)
    if not options.folder.is_dir():
        raise UserError(f"{options.folder} is not a folder. Give one that holds runs, such as: hftrain runs runs")
    runs = list_runs(options.folder, options.metric)
    if not runs:
        raise UserError(f"There are no runs in {options.folder}: no folder under it has a run.json.")
    if options.json:
        print("\n".join(json.dumps(run) for run in runs))
    else:
        print_runs(runs)
