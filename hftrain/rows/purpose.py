"""What a method wants from a row. It is known before any library is imported, so that a wrong file fails at once."""

from dataclasses import dataclass, replace

from hftrain.config.schema import Config

ANSWERS = frozenset({"completion", "chosen", "rejected"})


@dataclass(frozen=True)
class Purpose:
    needs: tuple[str, ...] = ("prompt", "completion")
    """The parts that a hint should map."""
    text_may_be_a_dialogue: bool = False
    answer_is_a_reference: bool = False
    """The answer is only compared with. A short `answer` is then better than a worked `solution`."""
    may_be_json: frozenset[str] = frozenset()
    """The parts in which any list or object is simply taken as its JSON text."""
    column_names: frozenset[str] = frozenset()
    """The names of a method's own columns, by which a reader can tell a header or a row."""


CHATS = Purpose(text_may_be_a_dialogue=True)
PROMPTS = replace(CHATS, answer_is_a_reference=True, may_be_json=ANSWERS)
QUESTIONS = Purpose(("prompt",), may_be_json=ANSWERS)
"""For `hftrain chat`, which takes a text as the user's words."""
_PAIRS, _TEXTS, _LABELS = Purpose(("prompt", "chosen", "rejected")), Purpose(("text",)), Purpose(("text", "label"))
_BY_METHOD = {
    "sft": CHATS,
    "grpo": PROMPTS,
    "dpo": _PAIRS,
    "reward": _PAIRS,
    "kto": Purpose(("prompt", "completion", "label")),
    "contraclm": _TEXTS,
}
_BY_MODEL = {"sequence_classification": _LABELS, "masked_lm": _TEXTS}


def purpose_of(config: Config) -> Purpose:
    purpose = _BY_METHOD.get(config.method.name) or _BY_MODEL.get(config.method.model, Purpose())
    if config.method.encoder.startswith("hftrain."):
        return purpose
    # A user's own encoder may read any column in a way of its own.
    return replace(purpose, text_may_be_a_dialogue=False, may_be_json=ANSWERS | {"prompt", "context", "text"})
