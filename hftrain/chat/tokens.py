"""Turn text with marked spans into ids and labels, and check that the labels decode to those spans."""

import os.path
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any

from hftrain.records import IGNORE, BadRow

# A Unicode noncharacter. No token spans it, and it is itself left out, so a special-token string with one inside
# is encoded as the text it is.
BREAK = "\ufdd0"
_MANY_SPANS = 16  # From here on, a binary search finds a span's tokens faster than the tokenizer does.
Tokens = tuple[list[int], list[int]]  # Ids and labels.


@dataclass(slots=True)
class Marked:
    text: str
    spans: list[tuple[int, int]] = field(default_factory=list)
    """The start and end of each stretch of characters to train on, in order."""


def own_prefix(tokenizer: Any) -> list[int]:
    """The BOS token, if the tokenizer starts every text with one."""
    start = tokenizer("a")["input_ids"][:1]
    return start if start == [tokenizer.bos_token_id] else []


def shared_length(*texts: str) -> int:
    return len(os.path.commonprefix(texts))  # noqa: RUF071


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")


def runs(ids: list[int], labels: list[int]) -> list[tuple[bool, list[int]]]:
    """The ids in stretches, each with whether it is trained."""
    stretches = groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] != IGNORE)
    return [(trained, [label if trained else token for token, label in pairs]) for trained, pairs in stretches]


def decode(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def _token_finder(offsets: list[tuple[int, int]]) -> Callable[[int], int | None]:
    """Like an encoding's `char_to_token`, which searches from the start each time."""
    ends = [end for _, end in offsets]

    def token_at(character: int) -> int | None:
        index = bisect_right(ends, character)
        return index if index < len(ends) and offsets[index][0] <= character else None

    return token_at


class SpanTokenizer:
    """Tokenizes in batches, and adds no tokens of its own: what a text needs, its template has written."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._added = set(tokenizer.get_added_vocab().values())
        self._backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        self._newline = self._encode("\n")
        self._adds_space = decode(tokenizer, self._encode("a") + self._encode("b")) != "ab"

    def __call__(self, texts: list[Marked]) -> list[Tokens | BadRow]:
        """The ids and labels of each text, or what is wrong with it."""
        if self._backend is None:
            return [self._in_pieces(marked) for marked in texts]
        self._reset()
        head, skipped = self._shared_head(texts)
        encodings = self._backend.encode_batch([marked.text[skipped:] for marked in texts], add_special_tokens=False)
        pairs = zip(texts, encodings, strict=True)
        return [self._whole(marked, encoding, head, skipped) or self._in_pieces(marked) for marked, encoding in pairs]

    def plain(self, texts: list[str]) -> list[list[int]]:
        """The ids of texts that have no spans."""
        if self._backend is None:
            return [self._join(text.split(BREAK)) for text in texts]
        self._reset()
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        pairs = zip(texts, encodings, strict=True)
        return [self._join(text.split(BREAK)) if BREAK in text else encoding.ids for text, encoding in pairs]

    def _shared_head(self, texts: list[Marked]) -> tuple[list[int], int]:
        """The ids and length of a start that all the texts share, such as a system prompt, to tokenize it once.

        It ends before an added token. Tokenizers cut the text there first, so the rest keeps its usual tokens.
        """
        if len(texts) < 2:
            return [], 0
        shared = shared_length(
            *(marked.text[: marked.spans[0][0]] if marked.spans else marked.text for marked in texts)
        )
        first = self._backend.encode(texts[0].text, add_special_tokens=False)
        for index, (token, (start, end)) in reversed(list(enumerate(zip(first.ids, first.offsets, strict=True)))):
            if token in self._added and end <= shared:
                rest = self._backend.encode(texts[0].text[start:], add_special_tokens=False)
                return (first.ids[:index], start) if rest.ids == first.ids[index:] else ([], 0)
        return [], 0

    def _whole(self, marked: Marked, encoding: Any, head: list[int], skipped: int) -> Tokens | None:
        """The text's usual tokens, unless one of them crosses the edge of a span."""
        if BREAK in marked.text:
            return None
        ids = encoding.ids
        labels = [IGNORE] * len(ids)
        token_at = encoding.char_to_token if len(marked.spans) < _MANY_SPANS else _token_finder(encoding.offsets)
        for start, end in marked.spans:
            first, last = token_at(start - skipped), token_at(end - 1 - skipped)
            if first is None or last is None or encoding.token_to_chars(first)[0] != start - skipped:
                return None
            labels[first : last + 1] = trained = ids[first : last + 1]
            if not self._same(self._backend.decode(trained, skip_special_tokens=False), marked.text[start:end]):
                return None
        return head + ids, [IGNORE] * len(head) + labels

    def _in_pieces(self, marked: Marked) -> Tokens | BadRow:
        """Tokenize each side of an edge by itself, as happens when the model is given the prompt and answers."""
        edges = [0, *(edge for span in marked.spans for edge in span), len(marked.text)]
        ids: list[int] = []
        labels: list[int] = []
        for index, (start, end) in enumerate(pairwise(edges)):
            fragments = marked.text[start:end].split(BREAK)
            piece = self._join(fragments, continued=start > 0)
            ids += piece
            labels += piece if index % 2 else [IGNORE] * len(piece)
            if index % 2 and not self._same(decode(self.tokenizer, piece), "".join(fragments)):
                lost = [c for c in dict.fromkeys("".join(fragments)) if not self._same(self._round_trip(c), c)]
                return BadRow(
                    f"the tokenizer cannot spell the answer: it loses {''.join(lost[:10]) or 'some text'!r}. "
                    "Remove those characters, or use a model whose vocabulary has them."
                )
        return ids, labels

    def _join(self, fragments: list[str], continued: bool = False) -> list[int]:
        """Tokenize each fragment by itself. `continued` says that other text comes before the first."""
        ids: list[int] = []
        for fragment in filter(None, fragments):
            # SentencePiece puts a space before every text. After a line break it does not.
            after = self._encode("\n" + fragment) if self._adds_space and (ids or continued) else []
            anchored = after and after[: len(self._newline)] == self._newline
            ids += after[len(self._newline) :] if anchored else self._encode(fragment)
        return ids

    def _same(self, decoded: str, text: str) -> bool:
        """Equal, apart from the tokenizer's own normalisation and the spaces that decoders add or strip."""
        if decoded == text:
            return True
        if self._backend is not None and self._backend.normalizer is not None:
            decoded, text = map(self._backend.normalizer.normalize_str, (decoded, text))
        return re.sub(r"[\s▁]", "", decoded) == re.sub(r"[\s▁]", "", text)

    def _round_trip(self, text: str) -> str:
        return decode(self.tokenizer, self._encode(text))

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False, verbose=False)

    def _reset(self) -> None:
        """transformers leaves the settings of its last call in the backend."""
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = False
