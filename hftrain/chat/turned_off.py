"""Take the stretches of an answer that a row turns off, and its prefill, out of what is trained.

Marks go into the content on each side of such a stretch, and show where it is once the template has written it.
"""

import re
from bisect import bisect_left

from hftrain.chat.tokens import Marked
from hftrain.records import TURNED_OFF, BadRow, Message

# Unicode noncharacters. A prefill needs no opening mark, since nothing before it in the answer is trained.
_OFF, _ON, _PREFILL_END = "\ufdd1", "\ufdd2", "\ufdd3"
_MARKS = re.compile(f"[{_OFF}{_ON}{_PREFILL_END}]")


def with_marks(messages: list[Message], everything: bool, skip_space: bool) -> list[Message] | None:
    """None if nothing is turned off. With `skip_space`, marks keep clear of white space, which a template may trim."""
    marked = [_marked(turn, everything, skip_space) for turn in messages]
    return None if marked == messages else marked


def without_marks(marked: Marked) -> Marked:
    """The text without the marks, and its spans without what the marks enclosed."""
    marks = list(_MARKS.finditer(marked.text))
    places = [mark.start() for mark in marks]
    spans = []
    for start, end in marked.spans:
        own: list[tuple[int, int]] = []
        on: int | None = start
        for mark in marks[bisect_left(places, start) : bisect_left(places, end)]:
            if mark[0] == _OFF and on is not None:
                own.append((on, mark.start()))
            on = None if mark[0] == _OFF else mark.end()
        spans += [*own, (on, end)] if on is not None else own
    shifted = [(start - bisect_left(places, start), end - bisect_left(places, end)) for start, end in spans]
    return Marked(_MARKS.sub("", marked.text), [(start, end) for start, end in shifted if start < end])


def _marked(turn: Message, everything: bool, skip_space: bool) -> Message:
    content, stretches = turn["content"], list(turn.get("off", []))
    if everything and turn.get("weight") is TURNED_OFF:
        if "tool_calls" in turn:
            raise BadRow("data.train_on=everything cannot leave out a turn with tool calls. Set data.train_on=answers.")
        if "reasoning_content" in turn:
            turn = turn | {"reasoning_content": _OFF + turn["reasoning_content"] + _ON}
        stretches = [(0, len(content))]
    elif not everything and not (turn["role"] == "assistant" and turn.get("weight", 1)):
        return turn
    given = 0 if everything else turn.get("prefill", 0)
    if given and "reasoning_content" in turn:  # The reasoning comes first, and is trained.
        given, stretches = 0, [(0, given), *stretches]
    pieces = [content[:given], _PREFILL_END] if given else []
    reached = given
    for begin, end in _disjoint(stretches):
        begin = max(begin, reached)
        if skip_space:
            words = content[begin:end]
            begin, end = end - len(words.lstrip()), begin + len(words.rstrip())
        if begin < end:
            pieces += [content[reached:begin], _OFF, content[begin:end], _ON]
            reached = end
    return turn | {"content": "".join([*pieces, content[reached:]])} if pieces else turn


def _disjoint(stretches: list[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for begin, end in sorted(stretches):
        if joined and begin <= joined[-1][1]:
            begin, end = joined[-1][0], max(joined.pop()[1], end)
        joined.append((begin, end))
    return joined
