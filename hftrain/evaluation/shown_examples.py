"""Held-out examples as people are shown them: those with the highest loss, and samples of pictures and clips."""

import contextlib
import heapq
import json
import math
import os.path
from typing import Any

from hftrain.data.encoder import CannotPrompt, Encoder
from hftrain.data.media_encoder import MediaEncoder
from hftrain.data.prepared import PreparedData
from hftrain.evaluation.reply_metrics import preview_of
from hftrain.masking import masked
from hftrain.readers.remote import cache_folder
from hftrain.records import IGNORE, BadRow, Example, Message, Record
from hftrain.reports.marked_text import are_entities

_LONGEST_SIDE = 280  # Both answers of a preference must fit where one is shown.

Guesses = dict[str, str]
"""What a model made of each picture or clip, by its content."""


def worst_examples(
    losses: dict[str, list[tuple[float, int]]], data: PreparedData, encoder: Encoder, count: int, guessed: Guesses
) -> list[dict[str, Any]]:
    """By mean loss."""
    places = [(name, index) for name, examples in data.eval.items() for index in range(len(examples))]
    pairs = [pair for own in losses.values() for pair in own]
    means = (
        (loss / size, *place)
        for place, (loss, size) in zip(places, pairs if len(pairs) == len(places) else (), strict=False)
        if size and math.isfinite(loss)
    )
    worst = heapq.nlargest(count, means)
    records = {name: data.records_of(name, [index for _, own, index in worst if own == name]) for name in data.eval}
    return [
        {"source": name, "index": index, "place": _place(record), "loss": loss}
        | (
            _of_media(example, encoder, guessed)
            if isinstance(encoder, MediaEncoder)
            else _of_text(example, encoder, record)
        )
        for loss, name, index in worst
        for example, record in [(data.eval[name][index], records[name].get(index))]
    ]


def shown_row(example: Example, record: Record | None, encoder: Encoder, with_preview: bool) -> dict[str, Any]:
    if isinstance(encoder, MediaEncoder):
        shown = {"prompt": example["file"], "reference": encoder.describe(example)["label"]}
        shown |= {"preview": encoder.preview(example)} if with_preview else {}
    else:
        shown = _of_text(example, encoder, record)
    return {key: value for key, value in shown.items() if with_preview or key != "preview"} | {"place": _place(record)}


def media_samples(
    datasets: dict[str, Any], encoder: MediaEncoder, count: int, guessed: Guesses, by_base: Guesses | None
) -> list[dict[str, Any]]:
    """They are spread over the data, since a folder is in the order of its classes."""
    places = [(dataset, index) for dataset in datasets.values() for index in range(len(dataset))]
    count, samples = min(count, len(places)), []
    for dataset, index in (places[len(places) * step // count] for step in range(count)):
        shown = _of_media(dataset[index], encoder, guessed)
        before = by_base and by_base[dataset[index]["content"]]
        is_right = None if before is None else encoder.is_right(str(before), shown["reference"])
        samples.append(shown | {"base_reply": before, "base_right": is_right})
    return samples


def _place(record: Record | None) -> str:
    """Rows that came from Python are in the cache, whose folder means nothing to a reader."""
    place = masked(record.place) if record else ""
    return os.path.basename(place) if place.startswith(str(cache_folder("rows").absolute())) else place


def _of_media(example: Example, encoder: MediaEncoder, guessed: Guesses) -> dict[str, Any]:
    reference, reply = encoder.describe(example)["label"], guessed[example["content"]]
    texts = {"prompt": example["file"], "reference": reference, "reply": reply}
    return texts | {"right": encoder.is_right(reply, reference), "preview": encoder.preview(example)}


def _of_text(example: Example, encoder: Encoder, record: Record | None) -> dict[str, Any]:
    """Without the tokens of a template."""
    if own := record and encoder.input_and_answer(example, record):
        return {"prompt": own[0], "reference": own[1]}
    example = encoder.readable(example)
    sequences, described = encoder.sequences(example), encoder.describe(example)

    def words(ids: list[int]) -> str:
        return encoder.tokenizer.decode(ids, skip_special_tokens=True)

    if are_entities(entities := described.get("entities")):
        return {"prompt": described["text"], "reference": str(described.get("label", "")), "entities": entities}
    if record and record.chosen and record.rejected and len(sequences) == 2:
        chosen, rejected = _where_they_differ(_said(record.chosen), _said(record.rejected))
        return {"prompt": _said(record.messages or []), "reference": f"Chosen: {chosen}\nRejected: {rejected}"}
    if answers := encoder.answer_sequences(example):
        return {"prompt": words(sequences[0][0]), "reference": "\n".join(words(sequences[at][0]) for at in answers)}
    ids, labels = sequences[0]
    start = next((at for at, label in enumerate(labels) if label != IGNORE), 0)
    if isinstance(label := described.get("label"), bool) and start and record and record.messages:
        prompt = record.messages if record.chosen else record.messages[:-1]
        return {"prompt": _said(prompt), "reference": f"{'Good' if label else 'Bad'}: {words(ids[start:])}"}
    if label is not None:
        texts = _as_written(record) or [words(ids) for ids, _ in sequences]
        return {"prompt": "\n".join(texts), "reference": ", ".join(label) if _are_names(label) else str(label)}
    shown = {"prompt": words(ids[:start]), "reference": words(ids[start:])}
    if record and (record.values or record.prompt_and_reference()[0]):
        with contextlib.suppress(BadRow, CannotPrompt):  # Then its tokens are all that is known of it.
            question = encoder.ask(record)
            if reference := encoder.prompter.whole_reference(question):
                shown = {"prompt": question.text, "reference": reference}
    return shown | preview_of(encoder, example)


def _said(turns: list[Message]) -> str:
    calls = [call["function"] for turn in turns[-1:] for call in turn.get("tool_calls", [])]
    texts = [turn["content"] for turn in turns if turn["role"] != "system" and turn["content"]]
    return "\n".join([*texts, *(json.dumps(call, ensure_ascii=False) for call in calls)])


def _where_they_differ(*texts: str) -> list[str]:
    shared = len(os.path.commonprefix(texts))  # noqa: RUF071
    start = shared - _LONGEST_SIDE // 4 if shared > _LONGEST_SIDE // 2 else 0
    end = start + _LONGEST_SIDE
    return ["… " * bool(start) + text[start:end] + " …" * (len(text) > end) for text in texts]


def _as_written(record: Record | None) -> list[str]:
    """A tokenizer may have changed the letter case and the spaces, and people search their file for the text."""
    own = record and (record.values or {"text": record.text, "text_pair": record.text_pair})
    is_plain = own and not any(own.get(name) for name in ("query", "positive", "negative"))
    return [own[name] for name in ("text", "text_pair") if isinstance(own.get(name), str)] if own and is_plain else []


def _are_names(label: Any) -> bool:
    return isinstance(label, list) and all(isinstance(name, str) for name in label)
