"""Find the answers in a rendered chat.

An answer is what the model must write after the template's generation prompt, up to and with its stop token. It is
found by comparing renderings of the chat's beginnings, never by searching for its text, which a user may repeat.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from hftrain.chat.omissions import check_answer, check_context, missing_names
from hftrain.chat.template import REMEDY, ChatTemplate, Tools, slot
from hftrain.chat.tokens import Marked, shared_length
from hftrain.records import BadRow, Message

LONG_CHAT = 24
"""From this many messages on, an answer is found from the turns near it, so that the time grows linearly."""
MAX_RENDERINGS = 500
"""How often a long chat may be rendered from its start, where its template makes that necessary."""
# Consecutive answers that continue one text: each one's index, the text since the answer before it, and its own text.
_Stretch = list[tuple[int, str, str]]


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
        """`respell` corrects each rendering. The search ends at an answer whose context `is_too_long` to train on."""
        self.template, self.chat, self.tools = template, chat, tools
        self.respell, self.is_too_long = respell, is_too_long
        self._renderings = 0

    def find(self) -> Found:
        return (len(self.chat) >= LONG_CHAT and self._mark(self._stretches())) or self.by_prefixes()

    def by_prefixes(self) -> Found:
        """Render the chat from its start for each answer. That is always right, but takes quadratic time."""
        return self._mark([(index, "", "")] for index in trained_turns(self.chat)) or Found()

    def _mark(self, stretches: Iterable[_Stretch]) -> Found | None:
        """None if the pieces of a stretch do not add up to what the template writes for all of it."""
        found = Found()
        for (first, _, _), *later in stretches:
            context, answer, trailer = self._from_the_start(first, found)
            texts = found.texts
            continues = texts and context.startswith(texts[-1].text[: texts[-1].spans[-1][1]])
            pieces, length = [context, answer], len(context) + len(answer)
            spans = [*(texts.pop().spans if continues else []), (len(context), length)]
            for index, between, said in later:
                pieces += [between, said]
                length += len(between) + len(said)
                if self.chat[index].get("weight", 1):
                    spans.append((length - len(said), length))
                    self._accept(said, index, found)
            if later:
                *whole, trailer = self._from_the_start(later[-1][0], found)
                if "".join(whole) != "".join(pieces):
                    return None
            texts.append(Marked("".join([*pieces, trailer]), spans))
            # Measuring a context means tokenizing it, so only every eighth is measured.
            if not continues and len(self.chat) >= LONG_CHAT and len(texts) % 8 == 0 and self.is_too_long(context):
                break
        return found

    def _stretches(self) -> Iterator[_Stretch]:
        """The chat's stretches, from short renderings. The texts of each one's first answer are left empty."""
        answers = [index for index, turn in enumerate(self.chat) if turn["role"] == "assistant"]
        head = [turn | {"content": slot(0)} for turn in self.chat[: answers[0]]]
        stretch: _Stretch = []
        for before, index in zip([0, *answers], answers, strict=False):
            if stretch and (step := self._step(head, before, index)):
                stretch.append((index, *step))
                continue
            yield from self._up_to_the_last_trained(stretch)
            stretch = [(index, "", "")] if self.chat[index].get("weight", 1) else []
        yield from self._up_to_the_last_trained(stretch)

    def _up_to_the_last_trained(self, stretch: _Stretch) -> Iterator[_Stretch]:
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
        found.omitted |= missing_names(context + answer, self.chat[: index + 1])
        self._accept(answer, index, found)
        return [context, answer, trailer]

    def _accept(self, answer: str, index: int, found: Found) -> None:
        check_answer(answer, self.chat[index])
        found.stops.add(self.template.last_control(answer) or self.template.stop)

    def _last_turn(self, messages: list[Message]) -> list[str]:
        return [self.respell(text) for text in last_turn(self.template, messages, self.tools)]


def last_turn(template: ChatTemplate, messages: list[Message], tools: Tools) -> list[str]:
    """The rendered chat in three pieces: before its last answer, that answer, and after it."""
    history = messages[:-1]
    prompt = template.render(history, tools, prompt=True)
    text, trailer = template.close(messages, tools)
    if text.startswith(prompt):
        return [prompt, text[len(prompt) :], trailer]
    # `lead` is what the template writes before the content of an answer, found with a dummy one.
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
