"""The keys under `data`."""

import codecs
from typing import Any, Literal

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt, field_validator, model_validator

from hftrain.config.column_lists import list_of
from hftrain.config.section import Section


class Columns(Section):
    """Each value is a column, a nested field such as `instances.0.output`, or a format string such as `Q: {title}`."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, str | None] = Field(init=False)  # For the names in `method.columns`.

    messages: str | None = None
    """A whole chat."""
    system: str | None = None
    """The row's system prompt."""
    prompt: str | None = None
    """The user's turn, or the turns before the answer."""
    completion: str | None = None
    """The answer."""
    reasoning: str | None = None
    """The reasoning that comes before the answer."""
    image: str | None = None
    """A picture; for a vision-language model, also a list of them."""
    tools: str | None = None
    """The schemas of the tools that the model may call."""
    text: str | None = None
    """A document, or the text to classify."""
    text_pair: str | None = None
    """The second text of a pair to classify."""
    label: str | None = None
    """The class, score or labels, or whether the answer is a good one. `[a,b]` gives several scores or 0/1 columns."""
    chosen: str | None = None
    """The preferred answer."""
    rejected: str | None = None
    """The other answer."""
    input_ids: str | None = None
    """Token ids."""
    labels: str | None = None
    """The unshifted labels of `input_ids`, -100 where unsupervised."""

    @model_validator(mode="before")
    @classmethod
    def _lists_are_text(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {part: list_of(spec) if isinstance(spec, list) else spec for part, spec in values.items()}


class ReadOptions(Section):
    """How to read a source. Set under `data` they hold for all sources; set in a source, for that one."""

    columns: Columns = Columns()
    system: str | None = None
    """A system prompt for rows that have none."""
    subset: str | None = None
    """The subset (configuration) of a Hub data set."""
    split: str | None = None
    """The split of a Hub data set or a folder. `data.split` is for `data.train`, and defaults to `train`."""
    revision: str | None = None
    """A branch, tag or commit of a Hub data set."""
    format: Literal["json", "table", "text", "lines", "conll"] | None = None
    """What a text file holds, if its content misleads: JSON, a table, a document, one on each line, or CoNLL."""
    encoding: str | None = None
    """The encoding of text files, such as `cp1250`. By default it is detected."""
    delimiter: str | None = Field(default=None, min_length=1, max_length=1)
    """The character between a table's cells, or `tab`. By default it is detected."""
    quotes: bool | None = None
    """Whether `"` encloses a table's cells. `false` reads it as text. By default it is detected."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark of scores, which tells what `1,234` and `1.234` are."""
    sheet: str | None = None
    """The sheet of a workbook in which several hold data."""
    literal: bool = False
    """Take values as typed: lists and objects as JSON text, and no transcript, prefill, tag or schema rewritten."""
    ignore: list[str] = []
    """Columns or keys to leave out although they would change what is learnt, such as `[images,messages.weight]`."""

    @field_validator("ignore", mode="before")
    @classmethod
    def _one_name_is_a_list(cls, names: Any) -> Any:
        return [name.strip() for name in names.split(",")] if isinstance(names, str) else names or []

    @field_validator("delimiter", mode="before")
    @classmethod
    def _named_tab(cls, value: Any) -> Any:
        if value in ('"', "\n", "\r"):
            raise ValueError("a quote or a line end cannot separate cells.")
        return "\t" if value in ("tab", "\\t") else value

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        try:
            "a".encode(codecs.lookup(value or "utf-8").name)
        except LookupError:
            raise ValueError(f"'{value}' is not an encoding. Try utf-8, utf-16, cp1252 or cp1251.") from None
        return value


class SourceConfig(ReadOptions):
    path: str
    """A file, folder, glob, URL or Hub id."""
    name: str | None = Field(default=None, pattern=r"^[\w.-]+$")
    """The source's name in metrics, as in `eval_NAME_loss`. By default it comes from the path."""
    weight: PositiveFloat | None = None
    """The source's share of the training examples, relative to the other weights."""


class DataConfig(ReadOptions):
    train: str | SourceConfig | list[str | SourceConfig] | None = None
    """A file, folder, glob, URL or Hub id, or a list of them. An entry may be `{path: ..., weight: ...}`."""
    eval: str | SourceConfig | list[str | SourceConfig] | None = None
    """Held-out data, in the same forms. Each source gets its own loss."""
    eval_split: str | None = None
    """The split for `data.eval`. By default, the first there is of `validation`, `dev`, `eval` and `test`."""
    eval_fraction: float = Field(default=0.0, ge=0, lt=1)
    """The share of each training source's rows to hold out, chosen by `seed`."""
    max_length: int | None = Field(default=None, ge=2)
    """The most tokens in an example. By default the model's context length, up to 4,096."""
    overflow: Literal["auto", "truncate", "drop", "split", "error"] = "auto"
    """What to do with a longer example. `auto` splits documents and truncates the rest."""
    train_on: Literal["answers", "last_answer", "everything"] = "answers"
    """The tokens of a chat that have a loss."""
    special_tokens: Literal["text", "parse"] = "text"
    """Whether a string such as `<|im_end|>` in the data is plain text, or is parsed as that token."""
    classes: Literal["auto", "as_written"] = "auto"
    """`auto` takes `Billing` and `billing`, or `1` and `1.0`, for one class, and refuses scores and lists."""
    skip_bad_rows: bool = False
    """Count and skip rows that cannot be read or encoded, instead of stopping at the first."""
    shuffle: bool = True
    """`false` keeps file order."""
    rows_together: PositiveInt = 4
    """For a vision-language model, a shuffle keeps up to so many rows about one picture together, to share its work."""
    streaming: bool = False
    """Read and tokenize the training data while training, with no cache. It needs `args.max_steps`."""
    shuffle_buffer: PositiveInt = 10_000
    """The number of consecutive rows that a stream shuffles together."""

    def sources(self, part: Literal["train", "eval"]) -> list[SourceConfig]:
        """The entries of `data.train` or `data.eval`, each with the shared options filled in."""
        entries = getattr(self, part) or []
        shared = self.model_dump(include=set(ReadOptions.model_fields))
        shared["split"] = self.split if part == "train" else self.eval_split
        sources = []
        for entry in entries if isinstance(entries, list) else [entries]:
            own = {"path": entry} if isinstance(entry, str) else entry.model_dump(exclude_defaults=True)
            ignore = {"ignore": [*self.ignore, *own.get("ignore", [])]}
            sources.append(SourceConfig.model_validate(shared | own | ignore))
        return sources
