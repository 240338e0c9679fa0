"""Give every row of some files its prediction, in order, with only a batch of them in memory at a time."""

from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import islice
from typing import Any

from hftrain.chat.calls import UNREADABLE, uses_tools
from hftrain.console import log
from hftrain.data.sources import Source
from hftrain.data.tally import holds_chats
from hftrain.errors import UserError
from hftrain.prediction.inputs import input_sources, trained_columns, use_trained_system_prompt
from hftrain.prediction.tools import was_trained_with_tools
from hftrain.progress import counting
from hftrain.readers.files import suffix
from hftrain.records import IGNORE, BadRow, Example, Record, RowError
from hftrain.rows.cells import plain_name
from hftrain.rows.hints import missing_details
from hftrain.rows.purpose import purpose_of
from hftrain.rows.reasons import count_lines
from hftrain.rows.unused import Unused
from hftrain.saved import SavedModel

_ROWS_CHECKED_FIRST = 200
Batch = list[tuple[Record, list[Example]]]
"""Rows, each with its inputs. One that has none gets no prediction."""


class Predictor:
    """Making one reads the input once, so that a bad row stops it before the weights are loaded."""

    def __init__(self, saved: SavedModel, paths: Sequence[str], named_by: str = "--input") -> None:
        if saved.config.dataset:
            raise UserError("This run's examples came from dataset._target_, so hftrain cannot make any from rows.")
        self.saved, self._is_causal = saved, saved.kind.continues_text
        if saved.kind.generates:
            use_trained_system_prompt(saved)
        self.sources = input_sources(paths, saved, named_by)
        for source in self.sources:  # Check the first rows before the slow imports.
            for _, _, row in islice(source.read(), _ROWS_CHECKED_FIRST):
                if isinstance(row, RowError):
                    _refuse_unless_skipped(row, source)
            _say_how_it_is_read(source, trained_columns(saved))

        self.encoder = saved.load_encoder()
        summary = saved.data_summary()
        self._continues_texts = "sources" in summary and not holds_chats(summary, purpose_of(saved.config.method))
        self._has_tools = was_trained_with_tools(saved)
        self.total, names = self._survey()
        self._shows_calls = self._has_tools and saved.kind.generates and not saved.kind.reads_source
        if self._shows_calls and not self.encoder.prompter.calls.can_read:
            log.warning("%s, so there is no column 'tool_calls'.", UNREADABLE)
            self._shows_calls = False
        self._added = _free_names([*self.encoder.prediction_columns, *["tool_calls"] * self._shows_calls], names)
        self.columns = [*names, *self._added.values()]
        """Of the output."""

    def rows(self) -> Generator[dict[str, Any]]:
        """Under a launcher, every process must go through all of them. Each computes its share."""
        from hftrain.prediction.outputs import ModelOutputs

        model = ModelOutputs(self.saved, self.encoder, self._shows_calls)
        with counting("Predicting", self.total) as advance:
            for batch in self._batches():
                predictions = model.predict(batch, advance)
                for (record, _), prediction in zip(batch, predictions, strict=True):
                    yield record.columns | {shown: prediction.get(name) for name, shown in self._added.items()}
        model.warn_of_lost_replies()

    def _survey(self) -> tuple[int, list[str]]:
        """The number of rows and their columns. What will be cut or left out is told now, before the long part."""
        total = usable = 0
        names: dict[str, None] = {}
        for batch in self._batches(on_skip=lambda error: log.warning("Skipped %s", error)):
            total += len(batch)
            for record, inputs in batch:
                usable += bool(inputs)
                self._has_tools |= uses_tools(record)
                names |= dict.fromkeys(record.columns)
        lines = count_lines(self.encoder.counts, self.encoder.max_length)
        if not usable:
            raise UserError(f"No row can be given a prediction: {'; '.join(line for _, line in lines)}.")
        for lost, line in lines:
            (log.warning if lost else log.info)("%s.", line)
        if usable < total:
            log.warning("%s of the %s rows get an empty prediction.", f"{total - usable:,}", f"{total:,}")
        return total, list(names)

    def _batches(self, on_skip: Callable[[RowError], None] = lambda _: None) -> Iterator[Batch]:
        from hftrain.data.cache import in_batches

        for source in self.sources:
            unused = Unused(source.config.ignore, passed_on=True)
            for rows in in_batches(row for _, _, row in source.read()):
                batch: Batch = []
                for _, row in rows:
                    if isinstance(row, Record):
                        try:
                            inputs = self._inputs(row)
                        except BadRow as cause:
                            row = RowError(row.place, cause, row.columns)
                        else:
                            _refuse_media(row, unused)
                            batch.append((row, inputs))
                            continue
                    _refuse_unless_skipped(row, source)
                    self.encoder.counts["skipped_bad_rows"] += 1
                    if self.encoder.counts["skipped_bad_rows"] <= 3:
                        on_skip(row)
                    batch += [] if row.values is None else [(Record(columns=row.values), [])]
                yield batch

    def _inputs(self, record: Record) -> list[Example]:
        if self._is_causal and record.input_ids:  # Its prompt ends where its labels begin.
            start = next((at for at, label in enumerate(record.labels or []) if label != IGNORE), 0)
            return [{"input_ids": record.input_ids[: start or None]}]
        if self._is_causal and record.text and (self._continues_texts or not self.encoder.prompter.masker):
            text = "\n\n".join(filter(None, [record.text, record.text_pair]))
            return [{"input_ids": self.encoder.prompter.continuing(text), "continues": True}]
        return self.encoder.inputs(record)


def _refuse_unless_skipped(error: RowError, source: Source) -> None:
    if not source.skips_bad_rows:
        remedy = (
            "" if "data.columns" in str(error) else "\nTo give such rows no prediction, set data.skip_bad_rows=true."
        )
        raise UserError(_about_predicting(error) + remedy) from None


def _refuse_media(record: Record, unused: Unused) -> None:
    """The model would not get the picture or the sound."""
    try:
        unused.why_dropped(record)
    except RowError as error:
        raise UserError(_about_predicting(error)) from None


def _about_predicting(error: RowError) -> str:
    """The rows are read by training's code."""
    return (
        str(error)
        .replace("what to train on", "what to give the model")
        .replace("To train without", "To predict without")
    )


def _say_how_it_is_read(source: Source, trained: dict[str, str]) -> None:
    if not (first := source.first_record()):
        return
    found = first.parts
    log.info("Reading %s (%s)", source.label, ", ".join(f"{part}={column}" for part, column in found.items()))
    if others := [name for name in first.unused if name in first.columns]:
        log.info("The model is not given: %.300s.", ", ".join(others))
    if not source.config.format and suffix(source.files[0].name) == ".txt" and first.columns.keys() == {"text"}:
        log.info("Each .txt file is one row. For a row on each line, set data.format=lines.")
    if details := missing_details(first.columns, [*found.values(), *source.config.ignore]):
        log.warning(
            "The model is not given '%s'. If it needs that, name the columns, as in data.columns.text=COLUMN "
            "data.columns.text_pair=%s, or 'data.columns.prompt={COLUMN} {%s}'.",
            *[details[0]] * 3,
        )
    for part in sorted(trained.keys() & {"text_pair", "context", "tools"} - found.keys()):
        log.warning("The model was trained with the column '%s', which %s lacks.", trained[part], source.label)


def _free_names(wanted: Sequence[str], taken: list[str]) -> dict[str, str]:
    """The input's columns are never overwritten, so an added one may need another name."""
    names, plain = {}, set(map(plain_name, taken))
    for name in wanted:
        names[name] = name
        while names[name] in plain:
            names[name] = f"new_{names[name]}"
        if names[name] != name:
            log.warning("The input has a column '%s', so the model's is named '%s'.", name, names[name])
    return names
