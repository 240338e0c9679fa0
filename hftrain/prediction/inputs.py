"""Find the rows that a saved model is to answer, and read them as its training rows were read."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from hftrain.config.data import Columns, DataConfig, ReadOptions
from hftrain.console import log
from hftrain.data.sources import Source, find_sources, read_records
from hftrain.errors import UserError
from hftrain.records import RowError
from hftrain.rows.purpose import Purpose, purpose_of
from hftrain.saved import SavedModel

_ROWS_TO_COMPARE = 200
_ANSWER_COLUMNS = ("completion", "reasoning", "label", "chosen", "rejected")


def use_trained_system_prompt(saved: SavedModel) -> None:
    """Without `data.system`, take the one that the first training rows all have."""
    data = saved.config.data
    if data.system or not data.train or "data.system" in saved.overridden:
        return
    try:
        records = islice(read_records(data, purpose=purpose_of(saved.config.method)), _ROWS_TO_COMPARE)
        turns = [
            record.messages[0] if record.messages else {"role": "system", "content": record.system}
            for record in records
        ]
    except UserError:
        log.warning("The training data is not here, so its system prompt is unknown. Give one with data.system=.")
        return
    prompts = {turn["content"] if turn["role"] == "system" else None for turn in turns}
    if len(prompts) > 1:
        log.info("The training rows have several system prompts, so none is added. Choose one with data.system=.")
    data.system = prompts.pop() if len(prompts) == 1 else None


def input_sources(paths: Sequence[str], saved: SavedModel) -> list[Source]:
    """The run's options for its own files, such as their delimiter, need not suit these, and are left out."""
    data, purpose = saved.config.data, purpose_of(saved.config.method).without_answers()
    options = {
        name: value for name, value in data if name in ReadOptions.model_fields and f"data.{name}" in saved.overridden
    }
    options |= data.model_dump(include={"system", "literal", "ignore", "skip_bad_rows"})
    entries = [{"path": path, "format": data.format or "lines"} if path.endswith(".txt") else path for path in paths]
    try:
        sources = find_sources(DataConfig.model_validate(options | {"train": entries}), purpose=purpose)
    except UserError as error:
        raise UserError(str(error).replace("data.train: ", "--input: ")) from None
    is_named = any(key.startswith("data.columns") for key in saved.overridden)
    trained = data.columns if is_named or not data.train else data.sources("train")[0].columns
    return [_with_columns(source, _choices(trained, purpose, is_named)) for source in sources]


def _choices(trained: Columns, purpose: Purpose, is_named: bool) -> list[Columns]:
    """The run's columns; then the same without those of the answer; then whatever the file's own names suggest."""
    questions = {name: spec for name, spec in trained if name in purpose.own_columns}
    if not purpose.own_columns:
        questions = {name: spec for name, spec in trained if name not in _ANSWER_COLUMNS}
    return [trained, Columns(**questions), *([] if is_named else [Columns()])]


def _with_columns(source: Source, choices: list[Columns]) -> Source:
    """With the first choice under which all of its first rows can be read; failing that, the most."""
    candidates = [replace(source, config=source.config.model_copy(update={"columns": columns})) for columns in choices]
    errors = []
    for candidate in candidates:
        rows = [row for _, _, row in islice(candidate.read(), _ROWS_TO_COMPARE)]
        if not rows:
            raise UserError(f"{source.label} has no rows.")
        errors.append([row for row in rows if isinstance(row, RowError)])
        if not errors[-1]:
            return candidate
    best = min([1, *range(len(candidates))], key=lambda index: len(errors[index]))
    source.bad_row(errors[best][0])
    return candidates[best]
