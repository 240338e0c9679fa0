"""Join and compare lists of turns."""

from itertools import takewhile

from hftrain.records import Message
from hftrain.rows.messages import continued


def answered(prompt: list[Message], answer: list[Message]) -> list[Message]:
    if is_prefilled(prompt) and answer[0]["role"] == "assistant":
        return [*prompt[:-1], continued(prompt[-1], answer[0]), *answer[1:]]
    return prompt + answer


def as_context(messages: list[Message]) -> list[Message]:
    return [{"weight": 0} | turn if turn["role"] == "assistant" else turn for turn in messages]


def is_prefilled(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1].get("prefill") == len(messages[-1]["content"])


def shared_turns(one: list[Message], other: list[Message]) -> int:
    """How many turns two chats have in common at their start, whatever the weights."""
    same = (first | {"weight": 0} == second | {"weight": 0} for first, second in zip(one, other, strict=False))
    return sum(1 for _ in takewhile(bool, same))


def repeats(turns: list[Message], chat: list[Message]) -> bool:
    said = {turn["content"].strip() for turn in chat}
    return all(turn["content"].strip() in said for turn in turns)
