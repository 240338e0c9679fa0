"""hftrain chat: talk to a trained model, or answer a file of prompts."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

from hftrain.commands import command_parser
from hftrain.console import log
from hftrain.errors import UserError
from hftrain.media.stored import examine
from hftrain.prediction.inputs import input_sources, use_trained_system_prompt
from hftrain.prediction.tools import tools_in_file, trained_tools
from hftrain.records import BadRow, MediaFile, Record
from hftrain.rows.media_cells import media_in
from hftrain.rows.tools import function_of
from hftrain.rows.unused import Unused
from hftrain.saved import SavedModel

EXAMPLES = """\
examples:
  hftrain chat runs/a
  hftrain chat runs/a --base 'data.system=Answer in French.'
  hftrain chat runs/a --image photo.jpg
  hftrain chat runs/a --tools tools.json
  hftrain chat runs/a --input questions.csv --output answers.jsonl"""


def main(argv: Sequence[str]) -> None:
    parser = command_parser(
        "chat", "Talk to a model with the chat template and the system prompt that it was trained on.", EXAMPLES
    )
    parser.add_argument("run", metavar="RUN", help="a run, a checkpoint, a model folder or a Hub id")
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="such as data.system= or data.columns.prompt="
    )
    parser.add_argument("--base", action="store_true", help="also show what the base model replies")
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="a picture to ask about; may be repeated"
    )
    parser.add_argument(
        "--tools", metavar="FILE", help="a JSON list of tools to offer, or 'none'; default: the training rows' tools"
    )
    parser.add_argument("-i", "--input", metavar="FILE", help="answer these prompts; any format that data.train takes")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="a new JSONL file for them; default: stdout")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, the likeliest token")
    parser.add_argument("--max-new-tokens", type=int, default=512, metavar="N", help="default: 512")
    arguments = parser.parse_intermixed_args(argv)
    if not 0 <= arguments.temperature < float("inf") or arguments.max_new_tokens < 1:
        raise UserError("--temperature must be 0 or more, and --max-new-tokens 1 or more.")
    if arguments.output and not arguments.input:
        raise UserError("--output holds the replies to a file of prompts. Name that file with --input.")
    if arguments.output and arguments.output.is_file() and arguments.output.stat().st_size:
        raise UserError(f"{arguments.output} exists. Delete it, or choose another --output.")

    if arguments.image and arguments.input:
        raise UserError("--image is for typed messages. With --input, give each row its picture, in a column 'image'.")
    pictures = list(map(_picture, arguments.image))
    tools = None if arguments.tools in (None, "none") else tools_in_file(arguments.tools)

    with contextlib.ExitStack() as stack:
        out = sys.stdout
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Libraries print there.
        saved = SavedModel.find(arguments.run, arguments.overrides)
        config = saved.config
        if not saved.kind.generates or config.model.target:
            raise UserError(
                f"{arguments.run} does not generate text. Try: hftrain predict {arguments.run} --input FILE"
            )
        if pictures and not saved.kind.sees_pictures:
            raise UserError(f"{arguments.run} takes only text. Remove --image.")
        if tools and saved.kind.reads_source:
            raise UserError(f"{arguments.run} has no chat template, so it cannot be given tools. Remove --tools.")
        if arguments.base and not saved.base:
            raise UserError(f"{arguments.run} does not say which model it was trained from. Remove --base.")
        saved.base = saved.base if arguments.base else None
        saved.check_base()
        use_trained_system_prompt(saved)
        records = _read_input(arguments.input, saved) if arguments.input else None
        if records is None and arguments.tools is None and not saved.kind.reads_source:
            tools = trained_tools(saved)
        for record in records or []:
            record.tools = None if arguments.tools == "none" else record.tools or tools
        if arguments.output:
            try:
                out = stack.enter_context(arguments.output.open("w", encoding="utf-8"))
            except OSError as error:
                raise UserError(f"Cannot write --output {arguments.output}: {error.strerror}.") from error

        from hftrain.prediction.conversation import Chat

        chat = Chat.load(saved, arguments.temperature, arguments.max_new_tokens)
        if records is None:
            if config.data.system:
                log.info("System prompt: %.200s%s", config.data.system, "…" * (len(config.data.system) > 200))
            if tools:
                log.info("Tools: %.200s", ", ".join(str(function_of(tool).get("name", "?")) for tool in tools))
            chat.converse(out, pictures, tools)
        else:
            chat.answer_all(records, out)
            log.info("Answered %d prompts%s.", len(records), f" in {arguments.output}" if arguments.output else "")


def _picture(path: str) -> MediaFile:
    from hftrain.media.pictures import decode_picture

    if not (found := Path(path).expanduser()).is_file():
        raise UserError(f"--image: there is no file {path}.")
    try:
        examine(file := media_in(found.name, "image", "--image", lambda _: found), "image", decode_picture)
    except BadRow as cause:
        raise UserError(f"--image: {str(cause).replace('its picture ', '', 1)}") from None
    return file


def _read_input(path: str, saved: SavedModel) -> list[Record]:
    (source,) = input_sources([path], saved)
    records, unused = list(source.records()), Unused(source.config.ignore, passed_on=True)
    for record in records:
        unused.why_dropped(record)  # Refuses a picture or a sound that the prompt would lack.
    return records
