"""hftrain predict: write a file's rows again, each with what a model makes of it."""

import contextlib
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from hftrain.commands import command_parser
from hftrain.console import is_main_process, log
from hftrain.errors import UserError
from hftrain.prediction.predictor import Predictor
from hftrain.prediction.writers import check_output, write_rows
from hftrain.saved import SavedModel

EXAMPLES = """\
examples:
  hftrain predict runs/a --input tickets.xlsx --output labelled.xlsx
  hftrain predict runs/a --input questions.csv data.columns.prompt=title > answers.jsonl
  accelerate launch -m hftrain predict runs/a --input 'logs/*.jsonl' --output labelled.parquet"""


def main(argv: Sequence[str]) -> None:
    parser = command_parser(
        "predict",
        "Write every row as it was read, in order, with its prediction and, for some methods, a score.",
        EXAMPLES,
    )
    parser.add_argument("run", metavar="RUN", help="a run, a checkpoint, a model folder or a Hub id")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as data.columns.text= or method=")
    parser.add_argument(
        "-i",
        "--input",
        required=True,
        action="append",
        metavar="FILE",
        help="anything that data.train takes; repeatable",
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="a new .jsonl, .csv, .tsv, .xlsx or .parquet; default: stdout"
    )
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="default: evaluation.max_new_tokens, or 512")
    arguments = parser.parse_intermixed_args(argv)
    overrides, output = arguments.overrides, arguments.output and arguments.output.expanduser()
    for word in (word for word in overrides if "=" not in word and Path(word).exists()):
        raise UserError(f"{word}: give each file its own --input, or put a glob in quotes, as in --input '*.csv'.")
    if arguments.max_new_tokens is not None:
        if arguments.max_new_tokens < 1:
            raise UserError("--max-new-tokens must be 1 or more.")
        overrides.append(f"evaluation.max_new_tokens={arguments.max_new_tokens}")
    if output and is_main_process():
        check_output(output)

    with contextlib.ExitStack() as stack:
        out = sys.stdout
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Libraries print there.
        # As Ctrl-C does, a scheduler's signal leaves the rows so far in a valid file.
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        predictor = Predictor(SavedModel.find(arguments.run, overrides), arguments.input)
        rows = stack.enter_context(contextlib.closing(predictor.rows()))
        if is_main_process():
            write_rows(rows, predictor.columns, output, out)
        for _ in rows:  # The other ranks only compute.
            pass
    log.info("Wrote %s rows%s.", f"{predictor.total:,}", f" to {output}" if output else "")
