"""hftrain report: write runs' curves, metrics and samples as one HTML page."""

from collections.abc import Sequence
from pathlib import Path

from hftrain.commands import command_parser
from hftrain.console import log
from hftrain.errors import UserError


def main(argv: Sequence[str]) -> None:
    parser = command_parser(
        "report",
        "Write one self-contained page of curves, data statistics and before/after metrics.\n"
        "It also has sample replies and the worst held-out examples once 'hftrain evaluate RUN' has run.",
        "examples:\n  hftrain report runs/a\n  hftrain report runs/a runs/b --output comparison.html",
    )
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run, or a folder of runs to compare")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: report.html in the first RUN")
    arguments = parser.parse_intermixed_args(argv)

    from hftrain.reports.page import render_report
    from hftrain.runs.folder import find_run, is_run, write_text
    from hftrain.runs.listing import find_runs

    runs: dict[Path, Path] = {}
    places = []
    for path in (Path(name).expanduser() for name in arguments.runs):
        inside = [] if is_run(path) or is_run(path.resolve().parent) else find_runs(path)
        places.append(path if inside else find_run(path))
        runs |= {run.resolve(): run for run in inside or places[-1:]}
    output = arguments.output or places[0] / "report.html"
    if output.suffix not in (".html", ".htm"):
        raise UserError(f"--output {output}: give a file name that ends in .html.")
    page = render_report(list(runs.values()))
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_text(output, page)
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}. Choose another place with --output.") from error
    log.info("Wrote %s", output)
