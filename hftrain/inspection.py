"""The examples that a run would train on, with their trained tokens marked, and the data's sizes and checks."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from rich.console import Console
from rich.text import Text

from hftrain.adapting import check_rows_early, fit_to_model
from hftrain.chat.tokens import Tokens, decode, runs
from hftrain.config.schema import Config
from hftrain.data.prepared import PreparedData
from hftrain.errors import UserError
from hftrain.reports.marked_text import are_entities, colour_number, pieces
from hftrain.rows.reasons import count_lines
from hftrain.traits import trainer_class, traits_of

_SHOWN_CHARACTERS = 700
_COLOURS = ("green", "blue", "magenta", "cyan", "red", "yellow")
_BAR, _CAPTION = 40, 200
_PRE = '<pre style="font-family: monospace; white-space: pre-wrap">{code}</pre>'
_SAMPLE = 2000


@dataclass
class Inspection:
    config: Config
    data: PreparedData

    @classmethod
    def of(cls, config: Config) -> "Inspection":
        if config.dataset:
            raise UserError(
                "inspect shows what data.train becomes; dataset._target_ gives ready examples. Use dry_run=true."
            )
        check_rows_early(config)
        fit_to_model(config)
        from hftrain.data.prepare import load_data

        return cls(config, load_data(config))

    def examples(self) -> Iterator[dict[str, Any]]:
        """Every training example in file order, as `inspect --json` prints it."""
        train, encoder = self.data.train, self.data.encoder
        assert encoder
        in_order = train.one_pass() if self.config.data.streaming else map(train.__getitem__, range(len(train)))
        return map(encoder.describe, in_order)

    def show(self, out: Console, count: int) -> None:
        """Print so many examples, then the figures."""
        data = self.data
        examples, coloured = self._examples, out.color_system is not None and not out.no_color
        for index in self._spread(count):
            legend, lines = _example(data.encoder, examples[index], coloured)
            out.print(f"Example {index + 1:,}" + f" ({legend})" * bool(legend), style="bold")
            out.print(Text("\n").join(lines), end="\n\n")
        _show_figures(out, data)
        if {"input_ids", "labels"} <= examples[0].keys() and traits_of(trainer_class(self.config.trainer)).packs:
            out.print(f"\nPacking, at {self.config.train_batch_size} examples a step", style="bold")
            out.print(_savings(self.config, examples))

    def page(self, count: int) -> str:
        """The same as HTML, after the examples' thumbnails or players."""
        from hftrain.reports.gallery import gallery

        text = self.recorded(count, "standard").export_html(code_format=_PRE, inline_styles=True)
        encoder, cards = self.data.encoder, []
        for index in self._spread(count):
            if encoder and (preview := encoder.preview(example := self._examples[index])):
                described = encoder.describe(example)
                label = described["label"] if "label" in described else " ".join(described["trained"])[:_CAPTION]
                cards.append(
                    {"preview": preview, "label": label, "file": example.get("file", f"Example {index + 1:,}")}
                )
        return f"{gallery(cards)}{text}" if cards else text

    def recorded(self, count: int, colours: Any) -> Console:
        plain: dict[str, Any] = dict.fromkeys(("markup", "emoji", "highlight", "no_color", "force_jupyter"), False)
        out = Console(file=io.StringIO(), record=True, color_system=colours, soft_wrap=True, **plain)
        self.show(out, count)
        return out

    @cached_property
    def _examples(self) -> Any:
        train, summary = self.data.train, self.data.summary
        return list(islice(train, min(summary["examples"], _SAMPLE))) if summary["streaming"] else train

    def _spread(self, count: int) -> list[int]:
        count = min(count, len(self._examples))
        return [len(self._examples) * step // count for step in range(count)]


def _show_figures(out: Console, data: PreparedData) -> None:
    summary = data.summary
    out.print("Sources", style="bold")
    for part, key in (("train", "sources"), ("eval", "eval_sources")):
        for source in summary[key]:
            weight = f", weight {source['weight']:g}" if source["weight"] and part == "train" else ""
            columns = ", ".join(f"{role}={column}" for role, column in source["columns"].items())
            out.print(_printable(f"  {part:<6}{source['path']}: {source['examples']:,} examples{weight} ({columns})"))
            for lost, line in count_lines(source["counts"], summary["max_length"]):
                out.print(f"        {line}", style="yellow" if lost else None)

    out.print("\nTokens" + (" in the stream's first rows" if summary["streaming"] else ""), style="bold")
    share = summary["supervised_tokens"] / summary["tokens"]
    trained = f", {summary['supervised_tokens']:,} trained ({share:.0%})" if share else ""
    out.print(f"  {summary['tokens']:,} in {summary['examples']:,} examples{trained}")
    out.print(
        f"  median {summary['median']:,}, longest {summary['longest']:,}, data.max_length {summary['max_length']:,}"
    )
    tallest, block = max(bar["examples"] for bar in summary["histogram"]), "#" if out.options.ascii_only else "█"
    for bar in summary["histogram"]:
        blocks = block * -(-bar["examples"] * _BAR // tallest)
        out.print(f"  {bar['from']:>6,} to {bar['to']:<6,} {bar['examples']:>9,} {blocks}".rstrip())

    out.print("\nChecks", style="bold")
    if not summary["counts"]:
        out.print("  No row was dropped, truncated or changed.")
    out.print(f"  Duplicates of an earlier training example: {summary['duplicates']:,}")
    if summary["eval_examples"]:
        out.print(
            f"  Held-out examples that are also trained on: {summary['eval_overlap']:,} of {summary['eval_examples']:,}"
        )
    if data.stop_token_ids:
        out.print(f"  Stop tokens: {' '.join(data.tokenizer.convert_ids_to_tokens(data.stop_token_ids))}")
    if data.new_token_ids:
        out.print(f"  New tokens to learn: {' '.join(data.tokenizer.convert_ids_to_tokens(data.new_token_ids))}")


def _example(encoder: Any, example: dict[str, Any], coloured: bool) -> tuple[str, list[Text]]:
    """What the marks mean, and the lines."""
    described, shown = encoder.describe(example), ["text", "trained"]
    if are_entities(described.get("entities")):
        legend = "entities are coloured" if coloured else "entities are in [[ ]], with their labels"
        lines, shown = [_with_entities(described["text"], described["entities"], coloured)], [*shown, "label"]
    else:
        lines = [
            _with_trained_tokens(encoder.tokenizer, each, coloured)
            for each in encoder.sequences(encoder.readable(example))
        ]
        legend = f"trained tokens are {'green' if coloured else 'in [[ ]]'}" if lines else ""
    for key, value in described.items():
        if key not in shown and (key == "label" or not isinstance(value, list)):
            lines.append(Text(_printable(f"{key}: {value}"[:_SHOWN_CHARACTERS])))
    return legend, lines


def _with_trained_tokens(tokenizer: Any, sequence: Tokens, coloured: bool) -> Text:
    line = Text()
    for trained, ids in runs(*sequence):
        text = _shortened(decode(tokenizer, ids))
        line.append(f"[[{text}]]" if trained and not coloured else text, "bold green" if trained else "dim")
    line.rstrip()
    return line


def _with_entities(text: str, entities: list[dict[str, Any]], coloured: bool) -> Text:
    line = Text()
    for piece, label in pieces(text, entities):
        if label is None:
            line.append(_shortened(piece))
        elif coloured:
            colour = _COLOURS[colour_number(label)]
            line.append(_shortened(piece), f"bold underline {colour}").append(f"[{_printable(label)}]", colour)
        else:
            line.append(f"[[{_shortened(piece)}|{_printable(label)}]]")
    return line


def _shortened(text: str) -> str:
    text, half = _printable(text), _SHOWN_CHARACTERS // 2
    if len(text) <= _SHOWN_CHARACTERS + 100:
        return text
    return f"{text[:half]} ... ({len(text) - 2 * half:,} more characters) ... {text[-half:]}"


def _printable(text: str) -> str:
    """Users' text must not drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def _savings(config: Config, examples: Any) -> str:
    from hftrain.batching.savings import packing_savings

    savings = packing_savings(examples, config.train_batch_size, config.seed, config.data.shuffle)
    rows = {
        "padded batches would compute": savings.padded,
        "without padding": savings.unpadded,
        "with shared prefixes computed once": savings.computed,
        "through the output head": savings.supervised,
    }
    lines = [f"  {what:<36}{tokens:>11,} tokens {tokens / savings.padded:>5.0%}" for what, tokens in rows.items()]
    note = "" if config.packing.enabled else " packing.enabled=false turns this off."
    return "\n".join([*lines, f"  Measured on the first steps.{note}"])
