"""A shortcut for plain chats: reuse the answer positions of a dummy chat with the same roles, if the text matches."""

import re
from dataclasses import dataclass
from itertools import pairwise

from hftrain.chat import answer_spans
from hftrain.chat.answer_spans import AnswerFinder, last_turn, trained_turns
from hftrain.chat.template import ChatTemplate, slot
from hftrain.chat.tokens import Marked
from hftrain.records import BadRow, Message

_SLOT = re.compile(r"hftrain(\d+)slot")
_MAX_REMEMBERED_TURNS = 100_000
# Each turn's role and weight.
Roles = tuple[tuple[str, int], ...]


@dataclass
class _Pattern:
    pieces: list[str | int | None]
    """The template's own text, a message's index, or None at each edge of an answer."""
    ending: str
    """What follows the last answer's content."""
    rendered_ending: str
    """It differs from `ending` where a stop token had to be added."""


class Patterns:
    def __init__(self, template: ChatTemplate, stops: set[str]) -> None:
        self._template, self._stops = template, stops
        self._known: dict[Roles, _Pattern | None] = {}
        self._surroundings: dict[tuple[Roles, int], tuple[str, str] | None] = {}
        self._remembered_turns = 0

    def mark(self, messages: list[Message]) -> Marked | None:
        """The chat with its answers marked, from one rendering, or None if the shortcut does not apply."""
        roles = tuple([(turn["role"], turn.get("weight", 1)) for turn in messages])
        if roles not in self._known:
            if self._remembered_turns > _MAX_REMEMBERED_TURNS:
                self._known, self._remembered_turns = {}, 0
            self._known[roles] = self._learn(_probe(roles))
            self._remembered_turns += len(roles)
        if (pattern := self._known[roles]) is None:
            return None
        rendered = self._template.render(messages)
        for trim in (str, str.strip):
            text, edges = "", []
            for piece in pattern.pieces:
                if piece is None:
                    edges.append(len(text))
                else:
                    text += piece if isinstance(piece, str) else trim(messages[piece]["content"])
            if rendered == text.removesuffix(pattern.ending) + pattern.rendered_ending:
                return Marked(text, list(zip(edges[::2], edges[1::2], strict=True)))
        return None

    def _learn(self, probe: list[Message]) -> _Pattern | None:
        try:
            marked = self._mark_long(probe) if len(probe) >= answer_spans.LONG_CHAT else self._mark_short(probe)
        except BadRow:
            return None
        if marked is None or len(set(_SLOT.findall(marked.text))) < len(probe):
            return None
        pieces: list[str | int | None] = []
        for start, end in pairwise([0, *(edge for span in marked.spans for edge in span), len(marked.text)]):
            split = _SLOT.split(marked.text[start:end])
            pieces += [*(int(text) if at % 2 else text for at, text in enumerate(split) if text), None]
        texts = (marked.text, self._template.render(probe))
        return _Pattern(pieces[:-1], *(text.rpartition(slot(len(probe) - 1))[2] for text in texts))

    def _mark_short(self, probe: list[Message]) -> Marked | None:
        """One text, if the template changes only what it writes before earlier answers.

        Qwen3, for one, puts an empty reasoning block before the last answer alone.
        """
        found = AnswerFinder(self._template, probe).by_prefixes()
        self._stops |= found.stops
        merged = found.texts[-1]
        for earlier in found.texts[:-1]:
            for start, end in earlier.spans:
                answer = re.search(r"hftrain\d+slot.*", earlier.text[start:end], re.DOTALL)[0]  # type: ignore[index]
                if (at := merged.text.find(answer)) < 0:
                    return None
                merged.spans.append((at, at + len(answer)))
        merged.spans.sort()
        return merged

    def _mark_long(self, probe: list[Message]) -> Marked | None:
        """In linear time: what is trained around each answer's content is taken from a chat of its neighbours."""
        context, answer, trailer = last_turn(self._template, probe, None)
        self._stops.add(self._template.last_control(answer) or self._template.stop)
        slots = {int(match[1]): match for match in _SLOT.finditer(context)}
        answers = [index for index, turn in enumerate(probe) if turn["role"] == "assistant"]
        head, spans = probe[: answers[0]], []
        for before, index, after in zip([answers[0], *answers], answers, answers[1:], strict=False):
            if not probe[index].get("weight", 1):
                continue
            near = [*head, *probe[before : after + 1]]
            around = self._around([turn["role"] for turn in near], len(head) + index - before)
            if around is None or index not in slots:
                return None
            start = slots[index].start() - len(around[0])
            if not context.startswith(said := slots[index][0].join(around), start):
                return None
            spans.append((start, start + len(said)))
        return Marked(context + answer + trailer, [*spans, (len(context), len(context) + len(answer))])

    def _around(self, speakers: list[str], index: int) -> tuple[str, str] | None:
        """The trained text before and after the content of one answer, in a chat with these roles."""
        roles = tuple((role, int(at in (index, len(speakers) - 1))) for at, role in enumerate(speakers))
        if (roles, index) not in self._surroundings:
            marked = self._mark_short(probe := _probe(roles))
            if marked is None or len(marked.spans) != len(trained_turns(probe)):
                self._surroundings[roles, index] = None
            else:
                before, _, after = marked.text[slice(*marked.spans[0])].partition(slot(index))
                self._surroundings[roles, index] = before, after
        return self._surroundings[roles, index]


def _probe(roles: Roles) -> list[Message]:
    return [{"role": role, "content": slot(index), "weight": weight} for index, (role, weight) in enumerate(roles)]
