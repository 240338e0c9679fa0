"""How RLT lays out a question, its solution and an explanation, for the teacher and for the student."""

from collections import Counter
from functools import cached_property
from typing import Any

from hftrain.chat.masks import ChatMasker
from hftrain.chat.tokens import BREAK, Marked, SpanTokenizer
from hftrain.errors import UserError
from hftrain.methods.sft import SftEncoder
from hftrain.records import BadRow, Message, Record
from hftrain.rows.cells import as_text
from hftrain.rows.unused import is_labelled_false

GAP = "\n\n"
SOLUTION, EXPLANATION, THOUGHT = (
    (f"<|begin_of_{name}|>", f"<|end_of_{name}|>") for name in ("solution", "explanation", "thought")
)
TEACHER_SYSTEM = (
    f"Give the solution between {' and '.join(SOLUTION)}. Then, between {' and '.join(EXPLANATION)}, explain step "
    "by step how a student can reach it."
)
STUDENT_SYSTEM = (
    f"Reason step by step between {' and '.join(THOUGHT)}. Then give the solution between {' and '.join(SOLUTION)}."
)


def question_and_solution(record: Record) -> tuple[list[Message], str]:
    question, solution = record.prompt_and_reference()
    if not question or solution is None:
        raise BadRow(
            f"RLT needs a question and a solution. The columns are: {', '.join(record.columns)}. Name them with "
            "data.columns.prompt= and data.columns.completion=."
        )
    if not solution.strip():  # The student could not get it wrong.
        raise BadRow("the solution is empty.")
    record.leave_parts("tools", "functions", "options", "rejected")
    return question, solution


def is_turned_off(record: Record, counts: Counter[str]) -> bool:
    """Whether the row says that its solution is not to be learnt from. If so, it is counted."""
    if record.messages is not None and is_labelled_false(record):
        counts["dropped_labelled_false"] += 1
    elif not (record.messages or [record.last_turn])[-1].get("weight", 1):
        counts["dropped_turned_off"] += 1
    else:
        return False
    return True


def with_system(request: str, turns: list[Message]) -> list[Message]:
    """The row's own system prompt, if it has one, comes before the request."""
    own = [turn["content"] for turn in turns[:1] if turn["role"] == "system"]
    return [{"role": "system", "content": GAP.join([*own, request])}, *turns[len(own) :]]


def student_answer(explanation: str, solution: str) -> str:
    return (GAP + explanation).join(THOUGHT) + GAP + solution.join(SOLUTION)


def cut_explanation(completion: str) -> tuple[str, bool]:
    """The text before the first closing tag, and whether there is one."""
    explanation, tag, _ = completion.partition(EXPLANATION[1])
    return explanation, bool(tag)


class Layouts:
    """Each part is tokenized by itself, so that the explanation has the same tokens in both layouts."""

    def __init__(self, tokenizer: Any, masker: ChatMasker) -> None:
        if special := set(tokenizer.get_added_vocab()) & {*SOLUTION, *EXPLANATION, *THOUGHT}:
            raise UserError(f"RLT's tags must be ordinary text, but {min(special)} is a token. Use another tokenizer.")
        self.masker, self.tokenize = masker, SpanTokenizer(tokenizer)

    def teacher_prompt(self, question: list[Message], solution: str) -> str:
        start = self.masker.prompt(with_system(TEACHER_SYSTEM, question))
        return BREAK.join([start + self.masker.escape(solution).join(SOLUTION) + GAP + EXPLANATION[0], GAP])

    def teacher(self, question: list[Message], solution: str, explanation: str) -> tuple[list[int], slice]:
        """The tokens, and where the explanation is."""
        start = self.teacher_prompt(question, solution).removesuffix(BREAK + GAP)
        ids, (_, span) = self._join(start, self._spoken(explanation))
        return ids, span

    def student(self, question: list[Message], solution: str, explanation: str) -> tuple[list[int], slice, slice]:
        """The tokens, where the explanation is, and where the solution is."""
        start = self.masker.prompt(with_system(STUDENT_SYSTEM, question)) + THOUGHT[0]
        between = THOUGHT[1] + GAP + SOLUTION[0]
        ids, spans = self._join(start, self._spoken(explanation), between, self.masker.escape(solution))
        return ids, spans[1], spans[3]

    def _spoken(self, explanation: str) -> str:
        return GAP + BREAK + self.masker.escape(explanation)

    def _join(self, *parts: str) -> tuple[list[int], list[slice]]:
        prefixes = self.tokenize.plain([BREAK.join(parts[: count + 1]) for count in range(len(parts))])
        ends = [len(ids) for ids in prefixes]
        return prefixes[-1], list(map(slice, [0, *ends], ends))


class WarmUpEncoder(SftEncoder):
    """For `method=sft`: the teacher's layout, with a loss only on what the teacher will later write."""

    @cached_property
    def layouts(self) -> Layouts:
        return Layouts(self.tokenizer, self.masker)

    def mark(self, record: Record) -> list[Marked]:
        question, solution = question_and_solution(record)
        if is_turned_off(record, self.counts):
            return []
        trace = (record.messages or [record.last_turn])[-1].get("reasoning_content") or as_text(
            record.columns.get("reasoning_trace")
        )
        if not (trace and trace.strip()):
            raise BadRow(
                f"RLT's warm-up needs a reasoning_trace. The columns are: {', '.join(record.columns)}. Name it with "
                "data.columns.reasoning=."
            )
        prompt = self.layouts.teacher_prompt(question, solution)
        text = prompt + self.masker.escape(trace.lstrip("\n")) + BREAK + EXPLANATION[1] + self.masker.template.stop
        return [Marked(text, [(len(prompt), len(text))])]
