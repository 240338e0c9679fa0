"""Find a row's chosen and rejected answers, and the prompt that they share."""

from typing import Any

from hftrain.records import BadRow, Message
from hftrain.rows.cells import as_number, from_json_cell, is_empty
from hftrain.rows.reading import Keys, Reading
from hftrain.rows.row_parts import RowParts, read_answer
from hftrain.rows.transcripts import read_transcript
from hftrain.rows.turns import answered, as_context, is_prefilled, repeats, shared_turns


def read_pair(row: RowParts, prompt: list[Message]) -> tuple[list[Message], list[Message], list[Message]] | None:
    """The prompt, the chosen answer and the rejected one, if the row has a preference."""
    values = row.values
    if "candidates" in values:
        _choose_between_candidates(row)
    if "chosen" not in values and ("label" in values or is_empty(values.get("rejected"))):
        row.leave("rejected")
    if "rejected" not in values:
        return None
    rejected = _side(row, "rejected", prompt)
    if "chosen" in values or "completion" in values:
        chosen = _side(row, "chosen" if "chosen" in values else "completion", prompt)
    elif prompt[-1]["role"] == "assistant":  # ms-swift keeps the chosen answer in the chat.
        prompt, chosen = prompt[:-1], prompt[-1:]
    else:
        raise BadRow("it has a rejected answer but no chosen one. Name that with data.columns.chosen=.")
    if chosen[0]["role"] != "assistant" or rejected[0]["role"] != "assistant":
        # A side is a whole chat, and what the two share is the prompt.
        wholes = [side if side[0]["role"] != "assistant" else prompt + side for side in (chosen, rejected)]
        shared = shared_turns(wholes[0][:-1], wholes[1][:-1])
        own = [turn for turn in prompt[:1] if turn["role"] == "system" and wholes[0][0]["role"] != "system"]
        if not repeats(prompt[len(own) :], wholes[0]):
            for part in ("messages", "prompt", "context"):
                row.leave(part)
        prompt, chosen, rejected = own + wholes[0][:shared], wholes[0][shared:], wholes[1][shared:]
    elif is_prefilled(prompt):
        prompt, chosen, rejected = prompt[:-1], answered(prompt[-1:], chosen), answered(prompt[-1:], rejected)
    return as_context(prompt) if values.keys() & {"chosen", "completion"} else prompt, chosen, rejected


def _side(row: RowParts, part: str, prompt: list[Message]) -> list[Message]:
    """The chosen or the rejected answer, or the whole chat that ends with it."""
    value = row.values[part]
    turns = read_transcript(value, Reading(row.reading.literal)) if isinstance(value, str) else None
    # A dialogue that does not repeat the row's prompt is the answer's own text, as when the prompt asks for one.
    if not turns or not repeats([turn for turn in prompt if turn["role"] != "system"], turns):
        return read_answer(row, part, is_prefilled(prompt))
    if turns[-1]["role"] != "assistant":
        raise BadRow(f"the last answer in '{row.specs[part]}' is empty.")
    row.reading.notes.add("transcript")
    return turns


def without_candidates(row: RowParts) -> Any:
    """Bedrock puts the two answers of a preference into the chat's last turn."""
    chat = row.values["messages"]
    if isinstance(chat, str) and "candidates" in chat and chat.startswith("["):
        chat = from_json_cell(chat, "the chat")
    if not (isinstance(chat, list) and chat and isinstance(chat[-1], dict) and chat[-1].get("candidates")):
        return chat
    with Keys(chat[-1], row.specs["messages"], row.reading) as keys:
        keys.take("role")
        row.specs = dict(row.specs)
        row.specs["candidates"], row.values["candidates"] = keys.take_named("candidates")
    return chat[:-1]


def _choose_between_candidates(row: RowParts) -> None:
    path = row.specs["candidates"]
    candidates = from_json_cell(row.values["candidates"], path)
    ranked = []
    for candidate in candidates if isinstance(candidates, list) else []:
        with Keys(candidate if isinstance(candidate, dict) else {}, path, row.reading) as keys:
            verdict = keys.take("preference_label", "score")
            rank = {"preferred": 1, "non-preferred": 0}.get(str(verdict).lower(), as_number(verdict))
            ranked.append((rank, keys.take("completion") or {"role": "assistant", "content": keys.take("content")}))
    if len(ranked) != 2 or len({rank for rank, _ in ranked} - {None}) != 2:
        raise BadRow(f"'{path}' must hold two answers, one preferred to the other.")
    row.values["rejected"], row.values["chosen"] = (answer for _, answer in sorted(ranked, key=lambda c: c[0] or 0))
    row.specs = row.specs | {"chosen": path, "rejected": path}
