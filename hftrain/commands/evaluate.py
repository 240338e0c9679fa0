"""hftrain evaluate: score a run, a checkpoint or a Hub model, beside its base model."""

import contextlib
import json
import sys
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.table import Table

from hftrain.commands import command_parser
from hftrain.console import is_main_process
from hftrain.evaluation.comparison import evaluate_saved
from hftrain.reports.standing import Standing
from hftrain.saved import SavedModel

EXAMPLES = """\
examples:
  hftrain evaluate runs/a
  hftrain evaluate runs/a data.eval=test.csv evaluation.metrics=exact_match --json
  hftrain evaluate HuggingFaceTB/SmolLM2-135M-Instruct data.eval=test.csv"""


def main(argv: Sequence[str]) -> None:
    parser = command_parser(
        "evaluate",
        "Score a model on held-out data, by default its run's, beside the model that it started from.\n"
        "A finished run's result is kept in RUN/evaluation.json, for the report and the card.",
        EXAMPLES,
    )
    parser.add_argument("run", metavar="RUN", help="a run, a checkpoint, a model folder or a Hub id")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="changes to the run's config")
    parser.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else on stdout")
    parser.add_argument("--no-base", action="store_true", help="leave out the base model, which halves the time")
    arguments = parser.parse_intermixed_args(argv)
    with contextlib.redirect_stdout(sys.stderr):  # Libraries print there.
        result = evaluate_saved(SavedModel.find(arguments.run, arguments.overrides), not arguments.no_base)
    if not is_main_process():
        return
    if arguments.json:
        print(json.dumps(result, indent=2))
    else:
        _print_table(result)


def _print_table(result: dict[str, Any]) -> None:
    columns = {"base": result["base"], "trained": result} if result["base"] else {"value": result}
    table = Table("metric", box=None, pad_edge=False)
    for title in columns:
        table.add_column(title, justify="right")
    for name in (name for name in result if name.startswith("eval_")):
        values = [scores.get(name) for scores in columns.values()]
        table.add_row(name, *("-" if value is None else f"{value:z.4f}" for value in values))
    console = Console(markup=False, highlight=False)
    console.print(table)
    console.print(f"on {result['data']['examples']:,} examples of {', '.join(result['data']['sources'])}")
    if result["estimate"]:
        console.print("", *Standing(result["estimate"], result["base_estimate"]).lines(), sep="\n", soft_wrap=True)
