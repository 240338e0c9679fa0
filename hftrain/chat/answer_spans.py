"""Find the answers in a rendered chat.

An answer is what the model must write after the template's generation prompt, up to and with its stop token. It is
found by comparing renderings of the chat's beginnings, never by searching for its text, which a user may repeat.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from hftrain.chat.omissions import check_answer, check_context, missing_labels
from hftrain.chat.template import REMEDY, ChatTemplate, Tools, slot
from hftrain.chat.tokens import Marked, shared_length
from hftrain.records import BadRow, Message

LONG_CHAT = 24
"""From this many messages on, an answer is found from the turns near it, so that the time grows linearly."""
MAX_RENDERINGS = 500
"""How often a long chat may be rendered from its start, where its template makes that necessary."""


@dataclass
class Found:
    texts: list[Marked] = field(default_factory=list)
    stops: set[str] = field(default_factory=set)
    omitted: set[str] = field(default_factory=set)
    """The details that the template left out, as keys of `reasons.REASONS`."""


def trained_turns(chat: list[Message]) -> list[int]:
    return [index for index, turn in enumerate(chat) if turn["role"] == "assistant" and turn.get("weight", 1)]


class AnswerFinder:
    """For one chat. It gives one text, or several if the template rewrites earlier answers."""

    def __init__(
        self,
        template: ChatTemplate,
        chat: list[Message],
        tools: Tools = None,
        respell: Callable[[str], str] = str,
        is_too_long: Callable[[str], bool] = lambda _: False,
    ) -> None:
        """`respell` is applied to all that is rendered. Nothing after a context that `is_too_long` can be trained."""
        self.template, self.chat, self.tools = template, chat, tools
        self.respell, self.is_too_long = respell, is_too_long
        self._renderings = 0

    def find(self) -> Found:
        return (len(self.chat) >= LONG_CHAT and self._by_neighbours()) or self.by_prefixes()

    def by_prefixes(self) -> Found:
        found = Found()
        for index in trained_turns(self.chat):
            context, answer, trailer = self._from_the_start(index, found)
            texts = found.texts
            continues = texts and context.startswith(texts[-1].text[: texts[-1].spans[-1][1]])
            earlier = texts.pop().spans if continues else []
            texts.append(Marked(context + answer + trailer, [*earlier, (len(context), len(context) + len(answer))]))
            if not continues and self._is_past_the_limit(context, len(texts)):
                break
        return found

    def _by_neighbours(self) -> Found | None:
        """The same result, or None. A stretch of answers is put together from pieces, then checked as a whole."""
        found = Found()
        for stretch in self._stretches():
            first, last = stretch[0][0], stretch[-1][0]
            context, answer, trailer = self._from_the_start(first, found)
            previous = found.texts[-1] if found.texts else None
            continues = previous and context.startswith(previous.text[: previous.spans[-1][1]])
            spans = found.texts.pop().spans if continues else []
            pieces, length = [], 0
            for index, between, said in [(first, context, answer), *stretch[1:]]:
                pieces += [between, said]
                length += len(between) + len(said)
                if self.chat[index].get("weight", 1):
                    spans.append((length - len(said), length))
                    self._accept(said, index, found)
            if last != first:
                *whole, trailer = self._from_the_start(last, found)
                if "".join(whole) != "".join(pieces):
                    return None
            found.texts.append(Marked("".join([*pieces, trailer]), spans))
            if not continues and self._is_past_the_limit(context, len(found.texts)):
                break
        return found

    def _stretches(self) -> Iterator[list[tuple[int, str, str]]]:
        """Runs of answers that continue one text: each one's index, the text before it, and its own text."""
        answers = [index for index, turn in enumerate(self.chat) if turn["role"] == "assistant"]
        head = [turn | {"content": slot(0)} for turn in self.chat[: answers[0]]]
        stretch: list[tuple[int, str, str]] = []
        for before, index in zip([0, *answers], answers, strict=False):
            if stretch and (step := self._step(head, before, index)):
                stretch.append((index, *step))
                continue
            yield from self._up_to_the_last_trained(stretch)
            stretch = [(index, "", "")] if self.chat[index].get("weight", 1) else []
        yield from self._up_to_the_last_trained(stretch)

    def _up_to_the_last_trained(self, stretch: list[tuple[int, str, str]]) -> Iterator[list[tuple[int, str, str]]]:
        while stretch and not self.chat[stretch[-1][0]].get("weight", 1):
            stretch.pop()
        yield from filter(None, [stretch])

    def _step(self, head: list[Message], before: int, index: int) -> tuple[str, str] | None:
        """What an answer adds to the one before it, seen in a chat of these two alone."""
        try:
            so_far = "".join(self._last_turn([*head, self.chat[before]])[:2])
            context, answer, _ = self._last_turn([*head, *self.chat[before : index + 1]])
        except BadRow:
            return None
        return (context[len(so_far) :], answer) if context.startswith(so_far) else None

    def _from_the_start(self, index: int, found: Found) -> list[str]:
        self._renderings += 1
        if self._renderings > MAX_RENDERINGS:
            raise BadRow(
                f"the chat template writes each answer's context anew, and for such a template the limit is "
                f"{MAX_RENDERINGS} answers in a chat. Split the chat, or set data.train_on=last_answer."
            )
        context, answer, trailer = self._last_turn(self.chat[: index + 1])
        found.omitted |= check_context(context, self.chat[:index], self.tools)
        found.omitted |= missing_labels(context + answer, self.chat[: index + 1])
        self._accept(answer, index, found)
        return [context, answer, trailer]

    def _accept(self, answer: str, index: int, found: Found) -> None:
        check_answer(answer, self.chat[index])
        found.stops.add(self.template.last_control(answer) or self.template.stop)

    def _is_past_the_limit(self, context: str, texts: int) -> bool:
        return len(self.chat) >= LONG_CHAT and texts % 8 == 0 and self.is_too_long(context)

    def _last_turn(self, messages: list[Message]) -> list[str]:
        return [self.respell(part) for part in last_turn(self.template, messages, self.tools)]


def last_turn(template: ChatTemplate, messages: list[Message], tools: Tools) -> list[str]:
    """The rendered chat in three parts: before its last answer, that answer, and after it."""
    history = messages[:-1]
    prompt = template.render(history, tools, prompt=True)
    text, trailer = template.close(messages, tools)
    if text.startswith(prompt):
        return [prompt, text[len(prompt) :], trailer]
    lead = template.render([*history, {"role": "assistant", "content": slot(0)}], tools).rpartition(slot(0))[0]
    start = shared_length(prompt, text, lead)
    if start >= len(prompt[: shared_length(prompt, template.render(history, tools))].rstrip()):
        # The generation prompt ends with something that a written answer lacks, such as <think>.
        near = template.control.finditer(text, max(start - 200, 0))
        start = next((match.start() for match in near if match.start() < start < match.end()), start)
        return [text[:start], text[start:], trailer]
    # The answer made the template rewrite the turns before it. The model will see them as the prompt has them.
    if text.startswith(lead) and lead.endswith(template.opening) and prompt.endswith(template.opening):
        return [prompt, text[len(lead) :], trailer]
    raise BadRow(f"the chat template rewrites the prompt once it is answered. {REMEDY}")
