"""Reasoning that another model wrote into its answer, between that model's own tags."""

import re

from hftrain.records import Message

_HARMONY = "<|channel|>analysis<|message|>"  # gpt-oss. Its own template refuses this in an answer's content.
_TAGS = {
    **{f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought", "reasoning", "scratchpad", "seed:think")},
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
    _HARMONY: "<|end|>",
}
_OPENING = re.compile(r"\s*(" + "|".join(map(re.escape, _TAGS)) + ")")
# What the same models put around the answer that follows.
_AROUND_THE_ANSWER = re.compile(
    r"\A(<\|begin_of_solution\|>|<\|START_RESPONSE\|>|(<\|start\|>assistant)?<\|channel\|>final<\|message\|>)"
    r"|(<\|end_of_solution\|>|<\|END_RESPONSE\|>|<\|return\|>)\Z"
)


def opening_tag(text: str) -> str | None:
    return match[1] if (match := _OPENING.match(text)) else None


def is_still_thinking(text: str) -> bool:
    return (tag := opening_tag(text)) is not None and _TAGS[tag] not in text


def after_reasoning(reply: str) -> str:
    """Nothing, if the reasoning never ends. The prompt may have opened it."""
    if tag := opening_tag(reply):
        return reply.partition(_TAGS[tag])[2]
    thought, closed, rest = reply.partition("</think>")
    return rest if closed and "<think>" not in thought else reply


def untagged(messages: list[Message], own_format: str | None) -> list[Message]:
    """Move tagged reasoning to `reasoning_content`, for a template that writes reasoning as in `own_format`.

    Tags stay where the prompt asks for them, and where the template has no format of its own to put in their place.
    """
    tagged = {
        index: tag
        for index, turn in enumerate(messages)
        if turn["role"] == "assistant" and (tag := opening_tag(turn["content"])) and _TAGS[tag] in turn["content"]
        if turn.keys().isdisjoint(("reasoning_content", "off", "prefill"))
        if tag == _HARMONY or (own_format and (tag != "<think>" or tag not in own_format))
    }
    if not tagged:
        return messages
    asked = "".join(turn["content"] for turn in messages if turn["role"] in ("system", "user"))
    kept = {tag for tag in set(tagged.values()) if tag in asked}
    moved = list(messages)
    for index, tag in tagged.items():
        if tag not in kept:
            thought, _, answer = messages[index]["content"].lstrip().removeprefix(tag).partition(_TAGS[tag])
            answer = _AROUND_THE_ANSWER.sub("", answer.strip()).strip()
            moved[index] = messages[index] | {"content": answer}
            if thought.strip():
                moved[index]["reasoning_content"] = thought.strip()
    return moved
