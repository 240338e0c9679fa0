"""hftrain chat: talk to a trained model, or answer a file of prompts."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from hftrain.config.compose import overridden_keys
from hftrain.config.data import DataConfig, ReadOptions
from hftrain.console import log
from hftrain.data.sources import read_records
from hftrain.errors import UserError
from hftrain.evaluation.subject import find_subject
from hftrain.records import Record
from hftrain.rows.purpose import QUESTIONS
from hftrain.rows.unused import Unused
from hftrain.runs.exported import check_weights

EXAMPLES = """\
examples:
  hftrain chat runs/a
  hftrain chat runs/a --base 'data.system=Answer in French.'
  hftrain chat runs/a --input questions.csv --output answers.jsonl"""
_ROWS_TO_COMPARE = 200


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="hftrain chat",
        description="Talk to a model with the chat template and the system prompt that it was trained on.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("run", metavar="RUN", help="a run, a checkpoint, a model folder or a Hub id")
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="such as data.system= or data.columns.prompt="
    )
    parser.add_argument("--base", action="store_true", help="also show what the base model replies")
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

    with contextlib.ExitStack() as stack:
        out = sys.stdout
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Libraries print there.
        subject = find_subject(arguments.run, arguments.overrides)
        check_weights(subject.trained.name)
        if arguments.base and subject.base:
            check_weights(subject.base.name)
        config = subject.trained.config
        if config.method.model != "causal_lm" or config.model.target:
            raise UserError(f"{arguments.run} does not generate text. Score it with: hftrain evaluate {arguments.run}")
        if arguments.base and not subject.base:
            raise UserError(f"{arguments.run} does not say which model it was trained from. Remove --base.")
        subject.base = subject.base if arguments.base else None
        keys = overridden_keys(arguments.overrides)
        if "data.system" not in keys and config.data.train:
            config.data.system = _trained_system_prompt(config.data)
        records = _read_input(arguments.input, config.data, keys) if arguments.input else None
        if arguments.output:
            try:
                out = stack.enter_context(arguments.output.open("w", encoding="utf-8"))
            except OSError as error:
                raise UserError(f"Cannot write --output {arguments.output}: {error.strerror}.") from error

        from hftrain.prediction.conversation import Chat

        chat = Chat.load(subject, arguments.temperature, arguments.max_new_tokens)
        if records is None:
            if config.data.system:
                log.info("System prompt: %.200s%s", config.data.system, "…" * (len(config.data.system) > 200))
            chat.converse(out)
        else:
            chat.answer_all(records, out)
            log.info("Answered %d prompts%s.", len(records), f" in {arguments.output}" if arguments.output else "")


def _trained_system_prompt(data: DataConfig) -> str | None:
    """`data.system`, or else the one that the first training rows all have."""
    if data.system:
        return data.system
    try:
        firsts = [
            (record.messages or [record.last_turn])[0]
            for record in islice(read_records(data, purpose=QUESTIONS), _ROWS_TO_COMPARE)
        ]
    except UserError:
        log.warning("The training data is not here, so its system prompt is unknown. Give one with data.system=.")
        return None
    prompts = {turn["content"] if turn.get("role") == "system" else None for turn in firsts}
    if len(prompts) > 1:
        log.info("The training rows have several system prompts, so none is added. Choose one with data.system=.")
    return prompts.pop() if len(prompts) == 1 else None


def _read_input(path: str, data: DataConfig, overridden: set[str]) -> list[Record]:
    """With the run's columns, less those of the answer, if the file has them. Its other options may not suit it."""
    given = {name: getattr(data, name) for name in ReadOptions.model_fields if f"data.{name}" in overridden}
    if path.endswith(".txt"):
        given.setdefault("format", "lines")
    source = DataConfig.model_validate(
        given | {"train": path, "system": data.system, "literal": data.literal, "skip_bad_rows": data.skip_bad_rows}
    )
    answers = dict.fromkeys(("completion", "reasoning", "label", "chosen", "rejected"))
    choices = [data.columns, data.columns.model_copy(update=answers)]
    if not any(key.startswith("data.columns") for key in overridden):
        choices.append(source.columns)
    errors = []
    for columns in choices:
        try:
            if records := list(read_records(source.model_copy(update={"columns": columns}), purpose=QUESTIONS)):
                unused = Unused([*data.ignore, *source.ignore], passed_on=True)
                for record in records:
                    unused.why_dropped(record)  # Refuses a picture or a sound that the prompt would lack.
                return records
            raise UserError(f"{path} has no rows.")
        except UserError as error:
            errors.append(str(error).replace("data.train: ", "--input: "))
    raise UserError(errors[1])
