"""Dialogues that are kept in one string, as hh-rlhf and Guanaco keep them."""

import re

from hftrain.records import ROLES, BadRow, Message
from hftrain.rows.reading import Reading

_START = re.compile(r"\s*(### ?)?(system|human|user):", re.IGNORECASE)
_TOOL_USE = re.compile(r"<functioncall>|^FUNCTION RESPONSE:", re.MULTILINE)


def read_transcript(text: str, reading: Reading) -> list[Message] | None:
    """The turns, or None if the text is no dialogue. A bare "Assistant:" at the end is left out."""
    if reading.literal or not (start := _START.match(text)):
        return None
    # Only the text's own separator and letter case start a turn, so that a quoted "User:" within one stays text.
    gap = "### ?" if start[1] else "\n\n" if re.search("\n\nassistant:", text, re.IGNORECASE) else "\n"
    asker = next(iter(re.findall(rf"(?:^|{gap})(human|user):", text.lstrip(), re.IGNORECASE)), "")
    answerer = "ASSISTANT" if asker.isupper() else "assistant" if asker.islower() else "Assistant"
    pieces = re.split(rf"{gap}({asker}|{answerer}):", text[start.end() :]) if asker else []
    if answerer not in pieces[1::2]:
        return None
    if _TOOL_USE.search(text):
        raise BadRow(
            "the dialogue has tool calls in its text. Write it as messages with tool_calls, or to train on the text "
            "as it is, set data.literal=true."
        )
    turns: list[Message] = []
    for speaker, said in zip([start[2], *pieces[1::2]], pieces[::2], strict=True):
        role = ROLES[speaker.lower()]
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += "\n\n" + said.strip()
        else:
            turns.append({"role": role, "content": said.strip()})
    reading.notes.add("transcript")
    return turns if turns[-1]["content"] else turns[:-1]
