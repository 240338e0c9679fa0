"""Turn a row into a Record, and keep account of whatever in it plays no part."""

from dataclasses import dataclass
from typing import Any

from hftrain.config.data import ReadOptions
from hftrain.readers.options import SemicolonRow
from hftrain.records import IGNORE, BadRow, Message, Record
from hftrain.rows.cells import as_text, from_json_cell, plain_name
from hftrain.rows.chats import read_chat, with_system
from hftrain.rows.columns import find_parts, looked_into
from hftrain.rows.fields import Getter, Path, getter, inside, paths, remainder
from hftrain.rows.hints import column_hint
from hftrain.rows.messages import chat_in
from hftrain.rows.own_columns import columns_of, find_own_columns, own_value, own_values
from hftrain.rows.pictures import find_parts_with_picture, with_pictures
from hftrain.rows.purpose import CHATS, Purpose
from hftrain.rows.reading import Reading, key_name
from hftrain.rows.row_parts import RowParts
from hftrain.rows.tools import to_tools
from hftrain.rows.transcripts import read_transcript


@dataclass
class _Plan:
    """How to read the rows that have one set of columns."""

    specs: dict[str, str]
    getters: dict[str, Getter]
    others: dict[str, set[Path]]
    """The columns that are not read whole, each with the paths inside it that are read."""
    lists: dict[str, dict[str, Getter]]
    """For each part that is given as a list of columns, their getters."""


class Shaper:
    """Turns the rows of one source into records. Rows with the same columns are recognised once."""

    def __init__(self, options: ReadOptions, purpose: Purpose = CHATS) -> None:
        self._named = {part: spec for part, spec in options.columns if spec}
        self._options, self._purpose = options, purpose
        self._ignored = frozenset(map(key_name, options.ignore))
        self._plans: dict[tuple[object, ...], _Plan] = {}
        self.locate = Reading().locate
        """For the file that is being read."""

    def record(self, place: str, row: dict[str, Any], is_document: bool = False, in_table: bool = False) -> Record:
        """`is_document` says that the row is a text file's content."""
        lacks_answer = self._purpose.answer_is_a_reference and row.get("answer") == "" and "solution" in row
        filled = row | {"answer": None} if lacks_answer else row
        key = (*row, *[value is None for value in filled.values()], *looked_into(row))
        plan = self._plans.get(key) or self._plans.setdefault(key, self._plan(filled))
        reading = Reading(self._options.literal, self._ignored, in_table, locate=self.locate)
        reading.media = reading.pictures = self._purpose.pictures
        reading.decimal, reading.has_semicolons = self._options.decimal, isinstance(row, SemicolonRow)
        for column, used in plan.others.items():
            for path, value in remainder(column, row[column], used):
                reading.leave(path, value)
        values = {part: get(row) for part, get in plan.getters.items()}
        parts = RowParts(values, plan.specs, self._named, reading, self._purpose)
        record = Record(place, label=as_text(values.get("label")), columns=row, parts=plan.specs)
        record.unused, record.notes, record.switches = reading.unused, reading.notes, reading.switches
        record.literal, record.named = reading.literal, frozenset(self._named)
        if own := self._purpose.own_columns:
            record.label, record.values = None, dict.fromkeys(own)
            record.values |= {name: own_value(values[name], own[name], plan.specs[name], reading) for name in values}
            record.values |= {name: own_values(row, each, own[name], reading) for name, each in plan.lists.items()}
        elif "input_ids" in values:
            parts.leave("image")
            record.input_ids, record.labels = _tokens(values)
        elif "text" not in values:
            self._fill_chat(record, parts, read_chat(parts, record))
        elif not is_document and (chat := self._chat_in_text(parts)):
            parts.leave("text_pair")
            record.parts = {"messages" if part == "text" else part: spec for part, spec in plan.specs.items()}
            self._fill_chat(record, parts, chat)
        else:
            record.text, record.text_pair = parts.text("text") or "", parts.text("text_pair")
            record.label = (record.label or "") if "label" in values else None
            record.system = parts.text("system") or self._options.system
            only_text_is_named = "text" in self._named and "label" not in self._named
            record.is_document = only_text_is_named or not self._purpose.label_is_an_answer
        return record

    def _plan(self, row: dict[str, Any]) -> _Plan:
        wanted = {name: value for name, value in row.items() if key_name(name) not in self._ignored}
        own = self._purpose.own_columns
        find = find_parts_with_picture if self._purpose.pictures else find_parts
        specs = find_own_columns(wanted, own, self._named) if own else find(wanted, self._named, self._purpose)
        if specs is None:
            raise BadRow(f"it is not evident what to train on. {column_hint(wanted, self._purpose.needs, self._named)}")
        lists = {part: names for part in specs if part in own and (names := columns_of(specs[part], own[part], row))}
        read = [name for part, spec in specs.items() for name in lists.get(part, [spec])]
        used = paths(read, row)
        # Of `Text` and `text`, only the one that is read counts as used.
        whole = set(map(plain_name, exact := row.keys() & read))
        twins = {name for name in row if name not in exact and plain_name(name) in whole}
        others = {name: set() if name in twins else inside(used, plain_name(name)) for name in row}
        getters = {part: getter(part, spec, row) for part, spec in specs.items() if part not in lists}
        of_lists = {part: {name: getter(part, name, row) for name in names} for part, names in lists.items()}
        return _Plan(specs, getters, {name: within for name, within in others.items() if () not in within}, of_lists)

    def _chat_in_text(self, parts: RowParts) -> list[Message] | None:
        value, reading = parts.values["text"], parts.reading
        if reading.literal or "text" in self._named or not self._purpose.text_may_be_a_dialogue:
            return None
        is_unlabelled_text = isinstance(value, str) and "label" not in parts.values
        return chat_in(value, parts.specs["text"], reading) or (
            read_transcript(value, reading) if is_unlabelled_text else None
        )

    def _fill_chat(self, record: Record, parts: RowParts, messages: list[Message]) -> None:
        record.messages = with_system(parts, messages, self._options.system)
        if self._purpose.pictures:
            cell, column = parts.values.get("image"), parts.specs.get("image")
            record.messages = with_pictures(record.messages, cell, column, parts.reading)
            if not any(turn["role"] != "system" for turn in record.messages):
                raise BadRow(f"'{column}' is empty, and it has no prompt.")
        listed = [part for part in ("tools", "functions") if part in parts.values]
        record.tools = [
            t for part in listed for t in to_tools(parts.values[part], parts.specs[part], parts.reading)
        ] or None
        options = from_json_cell(parts.values.get("options"), "chat_template_kwargs") or {}
        if not isinstance(options, dict):
            raise BadRow('chat_template_kwargs must be an object, such as {"enable_thinking": false}.')
        for name, value in options.items():
            if parts.reading.ignores(path := f"{parts.specs['options']}.{name}"):
                parts.reading.leave(path, value)
            elif value is not None:
                record.template_options[name] = value


def _tokens(values: dict[str, Any]) -> tuple[list[int], list[int]]:
    lists = {part: from_json_cell(value, part) for part, value in values.items() if part != "label"}
    ids = lists["input_ids"]
    for part, numbers in lists.items():
        if not isinstance(numbers, list) or not all(isinstance(n, int) and abs(n) < 2**31 for n in numbers):
            raise BadRow(f"{part} must be a list of whole numbers.")
        if len(numbers) != len(ids):
            raise BadRow(f"{part} has {len(numbers)} items, but input_ids has {len(ids)}.")
    ids, labels = [int(token) for token in ids], [int(label) for label in lists.get("labels", ids)]
    if min(ids, default=0) < 0 or any(label < 0 and label != IGNORE for label in labels):
        raise BadRow(f"a token id is negative. Only labels may be, and only {IGNORE}.")
    if "mask" in lists:
        labels = [label if keep else IGNORE for label, keep in zip(labels, lists["mask"], strict=True)]
    real = [index for index, keep in enumerate(lists.get("attention_mask", [1] * len(ids))) if keep]
    return [ids[index] for index in real], [labels[index] for index in real]
