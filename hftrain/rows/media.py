"""Pictures, sound and video: recognise a column that holds them, and read a message's reference to one."""

import re
from typing import Any

from hftrain.records import BadRow, MediaPart, Message
from hftrain.rows.cells import is_empty, snake_name
from hftrain.rows.reading import Keys

TEXT_ONLY = (
    "most models take text only (pictures need method=classify_image, or sft on a vision-language model, which reads "
    "them from a column 'image' or 'images'; sound needs method=transcribe)"
)
_ENDINGS = r"s?(_?(\d+|urls?|paths?|files?|bytes|base64))?"
_NAME = re.compile(rf"(image|img|audio|video){_ENDINGS}|pixel_values|input_features")
# A column with one of these names may hold a caption instead. A value with spaces is taken for one.
_LOOSE_NAME = re.compile(rf"(photo|picture|screenshot|wav){_ENDINGS}")
_IDS = ("image_id", "audio_id", "video_id")
_PLACEHOLDER = re.compile(r"<(image|audio|video)>")
_FILE = re.compile(r"\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|opus|m4a|mp4|mov|avi|webm)(['\"]\])?$", re.I)
# The types of content part that hold media, and the keys under which the services keep a reference or the data.
MEDIA_TYPES = (
    *("image", "image_url", "input_image", "audio", "audio_url", "input_audio", "output_audio", "video", "video_url"),
    *("document", "file", "input_file", "inline_data", "file_data"),
)
_DATA_KEYS = ("bytes", "data", "base64")
_REFERENCE_KEYS = ("source", "url", "image_url", "audio_url", "path", "file_uri", "s3location", "uri")
_BASE64 = re.compile(r"[\w+/=\s-]+", re.ASCII)


def read_media(part_type: str, keys: Keys) -> MediaPart:
    """The picture or sound in a content part, from any service's layout."""
    kind = re.sub(r"^(in|out)put_|_url$", "", part_type)
    source, mime = _source(keys, part_type, kind if kind in ("image", "audio") else "")
    if part_type in ("inline_data", "file_data"):  # Gemini's parts have only their MIME type to say what they are.
        kind = mime.partition("/")[0]
    if kind not in ("image", "audio"):
        raise BadRow(f"it has a part of type '{mime or part_type}'. A message may hold only text, images and audio.")
    if not source and kind == "image" and keys.reading.pictures and not keys.holds_more("index"):
        place: MediaPart = {"type": "image", "source": ""}  # For a picture in the row's own column.
        return place | {"index": index} if isinstance(index := keys.take("index"), int) else place
    if not source:
        raise BadRow(f"its {kind} part has no path, URL or base64 data. Put one in the part, as its 'url' or 'path'.")
    return {"type": "image" if kind == "image" else "audio", "source": source}


def _source(keys: Keys, part_type: str, kind: str, mime: str = "") -> tuple[str | bytes | None, str]:
    """The reference or data, however deep it is nested, and the MIME type that is given beside it."""
    keys.take("type")
    mime = str(keys.take("mime_type", "media_type") or mime).lower()
    if kind and (extension := keys.take("format")):
        mime = mime or f"{kind}/{extension}"
    name = next(filter(keys.__contains__, (part_type, *_DATA_KEYS, *_REFERENCE_KEYS)), part_type)
    path, value = keys.take_named(name)
    if isinstance(value, bytes):
        keys.take("path")  # `datasets` keeps the name of the file beside its bytes.
    if isinstance(value, dict):
        with Keys(value, path, keys.reading) as inner:
            return _source(inner, part_type, kind, mime)
    if name in _DATA_KEYS and isinstance(value, str) and not value.startswith("data:"):
        value = f"data:{mime};base64,{value}" if _BASE64.fullmatch(value[:100]) else None
    return value if isinstance(value, str | bytes) else None, mime


def may_name_media(name: str) -> bool:
    return bool(_NAME.fullmatch(name) or _LOOSE_NAME.fullmatch(name)) or name in _IDS


def is_media(column: str, value: Any, chat: list[Message] | None = None) -> bool:
    """A column such as `image_id` counts only if the chat has a placeholder such as <image>."""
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
