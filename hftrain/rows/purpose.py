"""What a method wants from a row. Its YAML says so, and so a wrong file fails before any library is imported."""

from dataclasses import dataclass, field, replace

from hftrain.config.schema import Column, MethodConfig
from hftrain.media.names import Medium
from hftrain.rows.cells import plain_name

ANSWERS = frozenset({"completion", "chosen", "rejected"})


@dataclass(frozen=True)
class Purpose:
    needs: tuple[str, ...] = ("prompt", "completion")
    """The columns that a hint should map."""
    text_may_be_a_dialogue: bool = False
    label_is_an_answer: bool = False
    """A text with a label is read as a question and its answer."""
    answer_is_a_reference: bool = False
    """The answer is only compared with. A short `answer` is then better than a worked `solution`."""
    may_be_json: frozenset[str] = frozenset()
    """The columns in which any list or object is simply taken as its JSON text."""
    own_columns: dict[str, Column] = field(default_factory=dict)
    """If the method declares any, they are read in place of hftrain's layouts."""
    rows_are_written_out: bool = False
    """The rows will be written to another file, so a workbook's cells keep their types."""
    has_lists_of_labels: bool = False
    """A Hub data set's lists of class ids are read as their names. Other methods get the ids, as they always have."""
    further_names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """What the prompt and the completion may be called, in a row that has none of their usual names."""
    pictures: bool = False
    """Its chats may have pictures."""

    @property
    def column_names(self) -> frozenset[str]:
        """The names of a method's own columns, by which a reader can tell a header or a row."""
        return frozenset(
            plain_name(each) for name, column in self.own_columns.items() for each in (name, *column.names)
        )

    @property
    def medium(self) -> Medium | None:
        """What the method takes besides text."""
        types = [column.type for column in self.own_columns.values()]
        return "image" if self.pictures or "image" in types else "audio" if "audio" in types else None

    def without_answers(self) -> "Purpose":
        """For rows that a model is to answer. A text is then the user's words, whatever it looks like."""
        own = {name: column for name, column in self.own_columns.items() if not column.answer}
        needs = tuple(name for name in self.needs if name not in (*ANSWERS, "label"))
        purpose = Purpose(needs, may_be_json=self.may_be_json | ANSWERS, own_columns=own, rows_are_written_out=True)
        kept = ("further_names", "has_lists_of_labels", "pictures")
        return replace(purpose, **{name: getattr(self, name) for name in kept})


CHATS = Purpose(text_may_be_a_dialogue=True, label_is_an_answer=True)
_LAYOUTS = {
    "chats": CHATS,
    "answers": Purpose(),
    "targets": Purpose(
        label_is_an_answer=True,
        further_names={
            "prompt": ("source", "src", "source_text", "inputs", "article", "dialogue"),
            "completion": ("tgt", "target_text", "targets", "summary", "highlights", "abstract", "reference"),
        },
    ),
    "prompts": Purpose(text_may_be_a_dialogue=True, answer_is_a_reference=True, may_be_json=ANSWERS),
    "preferences": Purpose(("prompt", "chosen", "rejected")),
    "verdicts": Purpose(("prompt", "completion", "label")),
    "texts": Purpose(("text",)),
    "labelled_texts": Purpose(("text", "label")),
}
_IF_UNDECLARED = {"sequence_classification": "labelled_texts", "masked_lm": "texts"}


def purpose_of(method: MethodConfig) -> Purpose:
    if isinstance(method.columns, dict):
        has_labels = any(column.type in ("labels", "set") for column in method.columns.values())
        return Purpose(own_columns=method.columns, has_lists_of_labels=has_labels)
    purpose = _LAYOUTS[method.columns or _IF_UNDECLARED.get(method.model, "answers")]
    if method.encoder.startswith("hftrain."):
        return replace(purpose, pictures=True) if method.takes_media else purpose
    # Another encoder on one of hftrain's layouts may read any column in a way of its own.
    return replace(purpose, text_may_be_a_dialogue=False, may_be_json=ANSWERS | {"prompt", "context", "text"})
