"""Messages with pictures and sounds, for a task that asks for them."""

import json
from collections import Counter

import pytest

from hftrain.chat.escaping import Escaping
from hftrain.chat.masks import ChatMasker
from hftrain.records import BadRow
from hftrain.rows.messages import chat_in
from hftrain.rows.reading import Reading
from tests import tiny
from tests.data.rows import TOOL_TEMPLATE, assistant, user

URL, PNG, WAV = "https://example.com/a", "data:image/png;base64,QUJD", "data:audio/wav;base64,QUJD"
CAT = {"type": "image", "url": "cat.png"}
READ_CAT = {"type": "image", "source": "cat.png"}
PARTS = [
    ({"type": "image_url", "image_url": {"url": URL}}, "image", URL),
    ({"type": "image_url", "image_url": PNG}, "image", PNG),
    ({"type": "input_image", "image_url": URL}, "image", URL),
    ({"type": "input_audio", "input_audio": {"data": "QUJD", "format": "wav"}}, "audio", WAV),
    ({"type": "output_audio", "data": "QUJD", "format": "wav"}, "audio", WAV),
    ({"type": "audio_url", "audio_url": {"url": URL}}, "audio", URL),
    ({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "QUJD"}}, "image", PNG),
    ({"type": "image", "source": {"type": "url", "url": URL}}, "image", URL),
    ({"image": {"format": "png", "source": {"bytes": "QUJD"}}}, "image", PNG),
    ({"audio": {"format": "wav", "source": {"s3Location": {"uri": "s3://b/a"}}}}, "audio", "s3://b/a"),
    ({"inlineData": {"mimeType": "audio/wav", "data": "QUJD"}}, "audio", WAV),
    ({"fileData": {"mimeType": "image/jpeg", "fileUri": "gs://b/a"}}, "image", "gs://b/a"),
    ({"type": "image", "image": "a.png"}, "image", "a.png"),
    ({"type": "audio", "path": "a.wav"}, "audio", "a.wav"),
    ({"type": "image", "image": {"bytes": b"\x89PNG", "path": None}}, "image", b"\x89PNG"),
    (READ_CAT, "image", "cat.png"),
]


def text(words):
    return {"type": "text", "text": words}


def read(*turns):
    return chat_in(list(turns), "chat", Reading(media=True))


@pytest.mark.parametrize(("part", "kind", "source"), PARTS)
def test_every_layout_gives_typed_parts_in_order(part, kind, source):
    chat = [user([text("Is "), part, text("a cat?")]), assistant([text("Yes.")])]
    parts = [text("Is "), {"type": kind, "source": source}, text("a cat?")]
    assert chat_in(chat, "chat", reading := Reading(media=True)) == [user("Is a cat?", parts=parts), assistant("Yes.")]
    assert not reading.unused
    with pytest.raises(BadRow, match=r"message 1: it has a part of type .* text only"):
        chat_in(chat, "chat", Reading())


def test_a_cell_of_a_table_and_a_key_that_is_not_used():
    cell = json.dumps([user([{"type": "image_url", "image_url": {"url": "cat.png", "detail": "low"}}])])
    assert chat_in(cell, "chat", reading := Reading(media=True)) == [user("", parts=[READ_CAT])]
    assert reading.unused == {"chat.content.image_url.detail": ["low"]}


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "video", "video": "a.mp4"}, "type 'video'"),
        ({"type": "input_file", "file_id": "f"}, "type 'input_file'"),
        ({"type": "document", "source": {"media_type": "image/png", "data": "QUJD"}}, "only text, images and audio"),
        ({"fileData": {"mimeType": "video/mp4", "fileUri": "gs://b/a"}}, "type 'video/mp4'"),
        ({"type": "image"}, "no path, URL"),
        ({"type": "input_image", "file_id": "f"}, "no path, URL"),
        ({"type": "image", "bytes": "b'\\x89PNG'"}, "no path, URL"),
        ({"type": "audio", "audio": {"array": [0.5], "sampling_rate": 8000}}, "no path, URL"),
        ({"type": "reasoning", "reasoning": [CAT]}, "its reasoning has a picture"),
    ],
)
def test_other_media_is_refused(part, cause):
    with pytest.raises(BadRow, match=cause):
        read(user("Hi"), assistant([text("See"), part]))


def test_media_survives_in_results_and_in_answers_that_are_joined():
    result = {"type": "tool_result", "tool_use_id": "1", "content": [CAT]}
    shown = {"role": "tool", "content": "", "parts": [READ_CAT]}
    assert read(user([result, CAT])) == [shown | {"tool_call_id": "1"}, user("", parts=[READ_CAT])]
    assert read({"role": "tool", "content": [CAT]}) == [shown]
    (answer,) = read(assistant("Here", prefix=True), assistant([CAT, text("!")]))
    assert answer == assistant("Here!", prefill=4, parts=[text("Here"), READ_CAT, text("!")])
    (answer,) = read(assistant([CAT]), {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"})
    assert answer["parts"] == [READ_CAT] and answer["tool_calls"][0]["function"]["name"] == "f"


@pytest.mark.parametrize("at", range(3))
@pytest.mark.parametrize("skipped", ["", " if m.role != 'system'"])
def test_parts_never_reach_a_text_template(at, skipped):
    tokenizer = tiny.make_tokenizer(TOOL_TEMPLATE.replace("in messages", f"in messages{skipped}"))
    masker = ChatMasker(tokenizer, Escaping(), Counter())
    chat = [{"role": "system", "content": "Be brief."}, user("What is it?"), assistant("A cat.")]
    chat[at]["content"] = [text(chat[at]["content"]), CAT]
    for render in (masker.mark, masker.prompt):
        with pytest.raises(BadRow, match="a picture or a sound"):
            render(read(*chat))
