"""Recognise a column that holds pictures, sound or video, by its name or by its value."""

import re
from typing import Any

from hftrain.records import Message
from hftrain.rows.cells import is_empty, snake_name

_ENDINGS = r"s?(_?(\d+|urls?|paths?|files?|bytes|base64))?"
_NAME = re.compile(rf"(image|img|audio|video){_ENDINGS}|pixel_values|input_features")
# These may also name a caption, which has spaces.
_LOOSE_NAME = re.compile(rf"(photo|picture|screenshot|wav){_ENDINGS}")
_IDS = ("image_id", "audio_id", "video_id")
_PLACEHOLDER = re.compile(r"<(image|audio|video)>")
_FILE = re.compile(r"\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|opus|m4a|mp4|mov|avi|webm)(['\"]\])?$", re.I)


def may_name_media(name: str) -> bool:
    return bool(_NAME.fullmatch(name) or _LOOSE_NAME.fullmatch(name)) or name in _IDS


def is_media(column: str, value: Any, chat: list[Message] | None = None) -> bool:
    """An id counts only if the chat has a place for what it names."""
    name = snake_name(column)
    if name in _IDS:
        return any(_PLACEHOLDER.search(turn["content"]) for turn in chat or [])
    if is_empty(value) or isinstance(value, int | float):
        return False
    is_loose = _LOOSE_NAME.fullmatch(name) and " " not in str(value)[:200].replace(", ", ",")
    return bool(_NAME.fullmatch(name) or is_loose) or holds_media(value)


def holds_media(value: Any) -> bool:
    if isinstance(value, str):
        is_file = len(value) < 500 and _FILE.search(value.partition("?")[0][-8:])
        return bool(is_file) or value.startswith(("data:image/", "data:audio/"))
    if isinstance(value, dict):
        return is_decoded(value) or any(is_media(str(key), item) for key, item in value.items())
    return any(map(holds_media, value)) if isinstance(value, list) else isinstance(value, bytes)


def is_decoded(value: Any) -> bool:
    """Whether an object is a picture or a sound itself, as `datasets` keeps one."""
    return isinstance(value, dict) and (
        {"array", "sampling_rate"} <= value.keys() or isinstance(value.get("bytes"), bytes)
    )
