"""A chat's pictures as tokens. The template writes one token for each, and the processor says what that becomes."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from hftrain.chat.template import REMEDY
from hftrain.chat.tokens import Marked, own_prefix
from hftrain.data.picture_processor import PictureProcessor, Spelling, find_each
from hftrain.media.stored import Stored, examine
from hftrain.records import BadRow, MediaFile

_REMEMBERED = 4096


@dataclass
class Picture:
    stored: Stored
    spelling: Spelling


class PictureTokens:
    def __init__(self, processor: PictureProcessor, tokenizer: Any, picture_token: int) -> None:
        self._processor, self._tokenizer, self._picture_token = processor, tokenizer, picture_token
        self._spelling = lru_cache(_REMEMBERED)(self._spell)
        self._last: dict[MediaFile, Picture] = {}

    def examined(self, files: list[MediaFile]) -> list[Picture]:
        """Each is decoded, to check it. Rows about one picture usually follow each other, and share that work."""
        self._last = {file: self._last.get(file) or self._examine(file) for file in files}
        return [self._last[file] for file in files]

    def written_out(self, marked: Marked, pictures: list[Picture], has_all: bool) -> tuple[Marked, list[Picture]]:
        """The text with its pictures spelt out, and those pictures. A chat that is cut short has only the first."""
        if not pictures:
            return marked, []
        token = self._processor.own.image_token
        first, *pieces = marked.text.split(token)
        if len(pieces) > len(pictures):
            raise BadRow(f"it has the token {token} where there is no picture. Remove that token.")
        if has_all and len(pieces) < len(pictures):
            raise BadRow(f"the chat template leaves out a picture. {REMEDY}")
        texts = [picture.spelling.text for picture in pictures[: len(pieces)]]

        def moved(edge: int) -> int:
            return edge + sum(len(text) - len(token) for text in texts[: marked.text.count(token, 0, edge)])

        text = first + "".join(map(str.__add__, texts, pieces))
        return Marked(text, [(moved(start), moved(end)) for start, end in marked.spans]), pictures[: len(pieces)]

    def placed(self, ids: list[int], pictures: list[Picture]) -> list[Stored]:
        """The pictures, each with the `start` and `stop` of its tokens."""
        wanted = [picture.spelling.ids for picture in pictures]
        if ids.count(self._picture_token) != sum(each.count(self._picture_token) for each in wanted):
            token = self._tokenizer.convert_ids_to_tokens(self._picture_token)
            raise BadRow(f"it has the token {token} where there is no picture. Remove that token.")
        places = zip(pictures, find_each(ids, wanted), strict=True)
        return [picture.stored | {"start": place.start, "stop": place.stop} for picture, place in places]

    def opening(self, text: str) -> list[int]:
        """A processor adds the BOS token if the template has not, as LLaVA's does not. A tokenizer would add none."""
        return [] if not self._bos or text.startswith(self._tokenizer.bos_token) else self._bos

    @cached_property
    def _bos(self) -> list[int]:
        return own_prefix(self._tokenizer)

    def _examine(self, file: MediaFile) -> Picture:
        from hftrain.media.pictures import decode_picture

        return Picture(*examine(file, "image", lambda data: self._spelling(decode_picture(data).size)))

    def _spell(self, size: tuple[int, int]) -> Spelling:
        """It depends on the size alone, so a folder of one camera's photographs is processed once."""
        from PIL import Image

        return self._processor.spelling(Image.new("RGB", size))
