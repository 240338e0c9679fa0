"""Join and compare lists of turns."""

from itertools import takewhile

from hftrain.records import BadRow, Message, parts_of


def joined(start: Message, rest: Message) -> Message:
    """One answer from two fragments of it."""
    answer = start | rest | {"content": start["content"] + rest["content"]}
    if "reasoning_content" in answer:
        answer["reasoning_content"] = start.get("reasoning_content", "") + rest.get("reasoning_content", "")
    if "tool_calls" in answer:
        answer["tool_calls"] = start.get("tool_calls", []) + rest.get("tool_calls", [])
    if "parts" in answer:
        answer["parts"] = parts_of(start) + parts_of(rest)
    return answer


def continued(prefill: Message, rest: Message) -> Message:
    """One answer from its prefill, which the prompt gives, and the rest, which the model writes."""
    if "reasoning_content" in prefill and "reasoning_content" in rest:
        raise BadRow("the prompt ends with the start of an answer, and both have reasoning. Keep one.")
    start, given = prefill.copy(), len(prefill["content"])
    start.pop("weight", None)
    start.pop("off", None)
    if "off" in rest:
        rest = rest | {"off": [(begin + given, end + given) for begin, end in rest["off"]]}
    return joined(start, rest) | {"prefill": given}


def answered(prompt: list[Message], answer: list[Message]) -> list[Message]:
    if is_prefilled(prompt) and answer[0]["role"] == "assistant":
        return [*prompt[:-1], continued(prompt[-1], answer[0]), *answer[1:]]
    return prompt + answer


def as_context(messages: list[Message]) -> list[Message]:
    """With its answers untrained, unless the row gives them a weight."""
    return [{"weight": 0} | turn if turn["role"] == "assistant" else turn for turn in messages]


def is_prefilled(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1].get("prefill") == len(messages[-1]["content"])


def shared_turns(one: list[Message], other: list[Message]) -> int:
    """How many turns two chats have in common at their start, whatever the weights."""
    same = (first | {"weight": 0} == second | {"weight": 0} for first, second in zip(one, other, strict=False))
    return sum(1 for _ in takewhile(bool, same))


def repeats(turns: list[Message], chat: list[Message]) -> bool:
    """Whether the chat already has the text of each of these turns."""
    said = {turn["content"].strip() for turn in chat}
    return all(turn["content"].strip() in said for turn in turns)
