"""Find the rows that a saved model is to answer, and read them as its training rows were read."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from hftrain.config.data import Columns, DataConfig, ReadOptions
from hftrain.console import log
from hftrain.data.sources import Source, find_sources, read_records
from hftrain.errors import UserError
from hftrain.records import Record
from hftrain.rows.purpose import purpose_of
from hftrain.saved import SavedModel

ROWS_TO_COMPARE = 200
_ANSWER_COLUMNS = ("completion", "reasoning", "label", "chosen", "rejected")


def use_trained_system_prompt(saved: SavedModel) -> None:
    """Without `data.system`, take the one that the first training rows all have."""
    data = saved.config.data
    if data.system or not data.train or "data.system" in saved.overridden:
        return
    try:
        records = islice(read_records(data, purpose=purpose_of(saved.config.method)), ROWS_TO_COMPARE)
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


def input_sources(paths: Sequence[str], saved: SavedModel, named_by: str = "--input") -> list[Source]:
    """The run's options for its own files, such as their delimiter, need not suit these, and are left out."""
    data, purpose = saved.config.data, purpose_of(saved.config.method).without_answers()
    options = {
        name: value for name, value in data if name in ReadOptions.model_fields and f"data.{name}" in saved.overridden
    }
    options |= data.model_dump(include={"system", "literal", "ignore", "skip_bad_rows"})
    of_txt = options.get("format") or ("text" if data.format == "text" else "lines")
    entries = [{"path": path, "format": of_txt} if path.lower().endswith(".txt") else path for path in paths]
    try:
        sources = find_sources(DataConfig.model_validate(options | {"train": entries}), purpose=purpose)
    except UserError as error:
        raise UserError(str(error).replace("data.train: ", f"{named_by}: ")) from None
    is_named = any(key.startswith("data.columns") for key in saved.overridden)
    named = data.columns if is_named else saved.named_columns
    # An answer's column may be missing. So may all of the run's, if the file's own names say what it holds.
    answers = _ANSWER_COLUMNS if not purpose.own_columns else dict(named).keys() - purpose.own_columns.keys()
    question = {name: spec for name, spec in named if name not in answers}
    choices = [named, Columns(**question)]
    # So may one that the method can do without, as a file of passages has no queries.
    optional = [name for name, column in purpose.own_columns.items() if column.optional and question.get(name)]
    choices += [
        Columns(**question | {name: None}) for name in optional if f"data.columns.{name}" not in saved.overridden
    ]
    if not is_named:
        choices = [*_as_in_training(saved), *choices, Columns()]
    return [_with_columns(source, choices, Columns(**question)) for source in sources]


def trained_columns(saved: SavedModel) -> dict[str, str]:
    """Where the run found each part of its first source's rows; nothing for a model without a run."""
    sources = saved.data_summary().get("sources")
    return sources[0]["columns"] if sources else {}


def _as_in_training(saved: SavedModel) -> list[Columns]:
    """A text is the same column as in training, even if one such as `response` would now make it look like a prompt."""
    found = trained_columns(saved)
    if "image" in found and found.keys() <= {"image", "completion", "system"} and "completion" in found:
        return [Columns(completion=found["completion"])]  # A picture's caption is no question about it.
    texts = {name: found[name] for name in ("text", "text_pair") if name in found}
    return [Columns(**texts)] if texts and not isinstance(saved.config.method.columns, dict) else []


def _with_columns(source: Source, choices: list[Columns], usual: Columns) -> Source:
    """With the first choice under which the most of its first rows can be read."""
    candidates = [replace(source, config=source.config.model_copy(update={"columns": columns})) for columns in choices]
    good_rows = []
    for candidate in candidates:
        if not (rows := [row for _, _, row in islice(candidate.read(), ROWS_TO_COMPARE)]):
            raise UserError(f"{source.label} has no rows.")
        good_rows.append(sum(isinstance(row, Record) for row in rows))
        if good_rows[-1] == len(rows):
            return candidate
    # If none can be read, the error should be about the run's columns for the question.
    return candidates[good_rows.index(max(good_rows))] if any(good_rows) else candidates[choices.index(usual)]
