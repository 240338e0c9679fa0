"""Read the sources that `data.train` or `data.eval` names as records."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from hftrain.config.data import DataConfig, SourceConfig
from hftrain.config.identity import defining_options
from hftrain.data.media_files import layout_hint, locator, media_row
from hftrain.data.source_files import File, Part, find_files, is_hub_id, is_url
from hftrain.errors import UserError
from hftrain.readers.files import DOCUMENT_SUFFIXES, read_file, suffix
from hftrain.readers.json_rows import Bookmark
from hftrain.readers.nested_rows import one_question_a_row
from hftrain.readers.remote import hub_download, public_url
from hftrain.records import BadRow, Record, Row, RowError
from hftrain.rows.cells import plain_name
from hftrain.rows.columns import ALIASES, ID
from hftrain.rows.file_options import file_options
from hftrain.rows.hints import missing_details, override, tagged_column, with_details
from hftrain.rows.purpose import CHATS, Purpose
from hftrain.rows.shapes import Shaper

_NAMES_A_SETTING = re.compile(r"data\.(columns|decimal|ignore|literal)|not evident")
_ROWS_SEARCHED_FOR_TAGS = 100


@dataclass
class Source:
    name: str
    config: SourceConfig
    files: list[File]
    purpose: Purpose = CHATS
    skips_bad_rows: bool = False

    @property
    def label(self) -> str:
        """The path, as messages and summaries show it."""
        return public_url(self.config.path) if "://" in self.config.path else self.config.path

    def columns(self) -> dict[str, str]:
        """The column that plays each part in the first good row."""
        first = self.first_record()
        return first.parts if first else {}

    def unused_lines(self, unused: list[str], passed_on: bool) -> list[tuple[bool, str]]:
        """A sentence or two that list what is unused, each with whether that is probably a mistake."""
        first = self.first_record() if unused else None
        doubtful, advice = self._probably_forgotten(first, unused) if first else ([], "")
        lines = [(True, f"{self.label}{advice}")] if doubtful else []
        if others := [name for name in unused if not any(_within(field, name) for field in doubtful)]:
            what = "only the rewards are given" if passed_on else "not used for training"
            lines.append((False, f"{self.label}: {what}: {', '.join(name[:60] for name in others)}."))
        return lines

    def _probably_forgotten(self, first: Record, unused: list[str]) -> tuple[list[str], str]:
        if self.purpose.own_columns:
            return [], ""
        parts = first.parts
        details = missing_details(first.columns, [*parts.values(), *self.config.ignore])
        details = [field for field in details if any(_within(field, name) for name in unused)][:10]
        if details and parts.keys() & {"prompt", "messages"}:
            advice = f": the prompt leaves out {', '.join(details)}. If the model needs that, "
            if "prompt" not in parts or (first.messages and len(first.messages) > 3):
                return details, f"{advice}put it in a message."
            wanted = [parts["context"], *details] if "context" in parts else details
            return details, f"{advice}set {override('prompt', with_details(parts['prompt'], wanted))}."
        others = [name for name in unused if name in first.columns and not ID.fullmatch(plain_name(name))][:10]
        asked = [name for name in others if plain_name(name) in (*ALIASES["prompt"], *ALIASES["context"])]
        if asked and parts.keys() == {"text", "label"}:
            pair = f"{override('text', asked[0])} {override('text_pair', parts['text'])}"
            return asked[:1], f": the text leaves out {asked[0]}. If the model needs that, set {pair}."
        is_document = (
            self.purpose.label_is_an_answer
            and self.purpose.text_may_be_a_dialogue
            and parts.keys() == {"text"}
            and first.text is not None
        )
        if not (others and is_document) or self.config.columns.text:
            return [], ""
        return others, (
            f" is trained as plain text, without its other columns ({', '.join(others)}). If one is the answer, set "
            f"{override('completion', others[0])}; if not, {override('text', parts['text'])} silences this."
        )

    def read(
        self, first_file: int = 0, first_row: int = 0, bookmark: Bookmark | None = None
    ) -> Iterator[tuple[int, int, Record | RowError]]:
        """Each row's record or error, after the index of its file and its index in that file."""
        shaper, bookmark = Shaper(self.config, self.purpose), bookmark or Bookmark()
        options = file_options(self.config, self.purpose)
        for index, file in enumerate(self.files[first_file:], first_file):
            path, medium = file.path or hub_download(file.name), self.purpose.medium
            if medium:
                shaper.locate = locator(file.name, path, is_media=file.folder is not None)
            if medium and file.folder is not None:
                rows: Iterator[Row | RowError] = iter([media_row(file.name, file.folder, medium, self._is_nested)])
            else:
                rows = read_file(path, options, file.name, bookmark)
            if "paragraphs" not in self.config.columns.model_dump_json():
                rows = one_question_a_row(rows, bookmark)
            is_document = self.config.format in ("text", "lines") or suffix(file.name) in DOCUMENT_SUFFIXES
            in_table = self.config.format == "table" or suffix(file.name) in (".csv", ".tsv", ".xlsx")
            for number, row in enumerate(rows, first_row if bookmark.position else 0):
                if index == first_file and number < first_row:
                    continue
                if isinstance(row, RowError):
                    yield index, number, row
                    continue
                try:
                    record: Record | RowError = shaper.record(*row, is_document, in_table)
                except BadRow as cause:
                    hint = (
                        medium
                        and self.purpose.own_columns
                        and layout_hint(cause, medium, self.label, is_media=file.folder is not None)
                    )
                    record = RowError(row[0], BadRow(f"{cause}{hint}") if hint else cause, row[1])
                if number < _ROWS_SEARCHED_FOR_TAGS and not (options.reads_tags or options.names.configured):
                    self._refuse_tagged(*row, record)
                yield index, number, record
            bookmark.position = bookmark.line = 0

    @cached_property
    def _is_nested(self) -> bool:
        return any("/" in (file.folder or "") for file in self.files)

    def _refuse_tagged(self, place: str, row: dict[str, Any], record: Record | RowError) -> None:
        """Stop if a row's entities make it a bad row, or would be taken for a class, an answer or a mere detail."""
        purpose = self.purpose
        if self.config.literal or purpose.rows_are_written_out or not (column := tagged_column(row)):
            return
        is_misread = isinstance(record, RowError)
        if isinstance(record, Record) and purpose.needs != ("text",):  # Such a method only ever wants the text.
            is_label = column in record.parts.values() and (not purpose.own_columns or purpose.has_lists_of_labels)
            # Prodigy's `answer` is its annotator's verdict on the spans.
            is_bare = record.parts.keys() == {"text"} or row.get("answer") in ("accept", "reject", "ignore")
            is_misread = is_label or (is_bare and not purpose.own_columns)
        if is_misread and column not in self.config.ignore:
            raise UserError(
                f"{place}: '{column}' marks entities in a text. To learn them, set method=tag. To use the row in "
                "another way, name its columns in data.columns, or set data.literal=true."
            )

    def records(self) -> Iterator[Record]:
        for _, _, record in self.read():
            if isinstance(record, RowError):
                self.bad_row(record)
            else:
                yield record

    def bad_row(self, error: RowError) -> None:
        """Stop at a row that cannot be used, unless such rows are to be skipped."""
        if self.skips_bad_rows:
            return
        if _NAMES_A_SETTING.search(str(error)):  # That is the remedy, and skipping would leave out every row.
            raise error from None
        raise UserError(f"{error}\nTo leave out such rows and count them, set data.skip_bad_rows=true.") from None

    def first_record(self) -> Record | None:
        return next((record for _, _, record in self.read() if isinstance(record, Record)), None)

    def digest(self, sampled: bool = False) -> str:
        """Names the content and how it is read. `sampled` takes only the size and both ends of each file."""
        settings = defining_options(self.config.model_dump(exclude={"path", "name", "weight"}))
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
        for file in self.files:
            if file.path is None:
                digest.update(file.name.encode())
                continue
            size = file.path.stat().st_size if file.path.exists() else 0  # A broken link is a bad row.
            if file.folder is not None:  # Its example has a digest of its bytes.
                digest.update(os.fsencode(f"{file.folder} {size}"))
                continue
            digest.update(f"{suffix(file.name)} {size}".encode())
            with file.path.open("rb") as content:
                if sampled:
                    digest.update(content.read(1 << 20))
                    content.seek(max(size - (1 << 20), 0))
                digest.update(hashlib.file_digest(content, "sha256").digest())
        return digest.hexdigest()

    def media_stamp(self) -> str:
        """Changes when a file that the rows name is moved, or written to in any way. It reads none of them."""
        if not self.purpose.medium:
            return ""
        stamp = hashlib.sha256()
        for _, _, record in self.read():
            for file in record.media_files() if isinstance(record, Record) else ():
                if file.path:
                    status = os.stat(file.path)
                    stamp.update(repr((file.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
        return stamp.hexdigest()


def find_sources(data: DataConfig, part: Part = "train", purpose: Purpose = CHATS) -> list[Source]:
    sources: list[Source] = []
    for config in data.sources(part):
        name = base = config.name or _default_name(config)
        while any(source.name == name for source in sources):
            name = f"{base}_{len(sources) + 1}" if name == base else f"{name}_"
        sources.append(Source(name, config, find_files(config, part, purpose), purpose, data.skip_bad_rows))
    return sources


def read_records(data: DataConfig, part: Part = "train", purpose: Purpose = CHATS) -> Iterator[Record]:
    """The records of `data.train` or `data.eval` in file order, rows without an answer included."""
    for source in find_sources(data, part, purpose):
        yield from source.records()


def check_first_rows(data: DataConfig, purpose: Purpose = CHATS) -> None:
    """Refuse a missing file or an unknown shape at once, before the libraries are imported."""
    for part in ("train", "eval"):
        for config in data.sources(part):
            if not is_url(config.path) and not is_hub_id(config.path):
                files = find_files(config, part, purpose, quiet=True)
                source = Source("", config, files, purpose, data.skip_bad_rows)
                for _, _, row in islice(source.read(), 1000):
                    if isinstance(row, RowError):
                        source.bad_row(row)


def _within(field: str, column: str) -> bool:
    return field == column or field.startswith(f"{column}.")


def _default_name(config: SourceConfig) -> str:
    path = public_url(config.path) if is_url(config.path) else config.path
    steps = [step for step in path.split("?")[0].split("/") if re.match(r"[^\W_]", step) and "*" not in step]
    return re.sub(r"[^\w-]+", "_", config.subset or (steps[-1].split(".")[0] if steps else "data"))
