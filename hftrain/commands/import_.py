"""hftrain import: convert an Axolotl, LLaMA-Factory or TRL config."""

import contextlib
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from hftrain.commands import command_parser
from hftrain.config.other_tools import TOOLS, tool_of
from hftrain.errors import UserError


def main(argv: Sequence[str]) -> None:
    parser = command_parser(
        "import",
        "Print an hftrain config that does what another tool's does. Notes on each of its keys go to stderr.",
        "examples:\n  hftrain import qlora.yml\n  hftrain import their_config.yaml --devices 8 --method dpo",
    )
    parser.add_argument("file", type=Path, metavar="FILE", help="a YAML config")
    parser.add_argument("--devices", type=int, default=1, metavar="N", help="how many it ran on, for the whole batch")
    parser.add_argument("--method", choices=("sft", "dpo", "kto", "reward", "grpo"), help="the script, for TRL")
    parser.add_argument("--from", dest="tool", choices=list(TOOLS), help="by default, its keys tell")
    arguments = parser.parse_args(argv)
    if arguments.devices < 1:
        raise UserError("--devices must be 1 or more.")

    from hftrain.config.compose import read_config_file, to_yaml
    from hftrain.config.validate import check_types
    from hftrain.importing.conversion import MISSING, Conversion
    from hftrain.runs.secrets import redact

    values = read_config_file(arguments.file)
    if not (tool := arguments.tool or tool_of(values)):
        raise UserError(
            f"{arguments.file} has no base_model (Axolotl) and no model_name_or_path (LLaMA-Factory, TRL). If it is "
            f"hftrain's own, it needs no import; otherwise name its tool with --from."
        )
    if arguments.method and tool != "trl":
        raise UserError(f"--method is for TRL. A config for {TOOLS[tool]} names its own.")
    books = Conversion(values, arguments.file, arguments.devices, {"model.name": MISSING})
    books.settings |= {"method": arguments.method} if arguments.method else {}
    with contextlib.redirect_stdout(sys.stderr):  # Libraries print there.
        importlib.import_module(f"hftrain.importing.{tool.replace('-', '_')}").convert(books)
    if missing := [key for key, value in books.settings.items() if value == MISSING]:
        books.check(f"Replace {MISSING} in {' and '.join(missing)}.")
    config = books.config()
    try:
        check_types({key: value for key, value in config.items() if key not in ("method", "trainer")})
    except UserError as error:
        raise UserError(f"{arguments.file} has a value that hftrain cannot use. {error}") from error
    print(to_yaml(redact(config)), end="")
    print(f"Read {arguments.file} as a config for {TOOLS[tool]}.\n{books.notes.text(TOOLS[tool])}", file=sys.stderr)
