"""Open a file as text, whatever its compression, encoding and line ends."""

import codecs
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO

from xopen import isal_zlib, xopen, zlib_ng, zstd

from hftrain.console import log
from hftrain.errors import UserError
from hftrain.readers.limits import MAX_BLANK_CHARACTERS, MAX_BLANK_LINES, MAX_SKIPPED_CHARACTERS, TOO_BLANK, TOO_LONG

READ_ERRORS = (OSError, EOFError, UnicodeError, lzma.LZMAError, zstd.ZstdError)
READ_ERRORS += tuple(library.error for library in (zlib, isal_zlib, zlib_ng) if library)  # type: ignore[assignment]
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# chardet names the narrowest encoding that fits its sample. The rest of the file may need the one that extends it.
_WIDER = {"shift_jis": "cp932", "big5": "cp950"}
# xopen would unpack any text that starts with "BZh". In real bzip2, a level and a block's signature follow.
_TEXT_LIKE_BZIP2 = re.compile(rb"BZh(?![1-9](1AY|\x17rE))")
_CHUNK = 1 << 20
_CHUNKS_SEARCHED = 256
_SAMPLE_BYTES = 1 << 15
# ASCII says nothing about the code page, so long stretches of it are cut out of the detector's sample.
_LONG_ASCII = re.compile(rb"([\x01-\x7f]{10})[\x01-\x7f]+([\x01-\x7f]{10})")
# A few words fit several code pages about equally, and Western files are by far the most common (docs/files.md).
_HEAD_START = {"windows-1252": 0.05}

# Bytes that do not decode become a surrogate, so that the row that holds them can be named and skipped.
codecs.register_error("hftrain-mark", lambda error: ("\udcff", error.end))  # type: ignore[attr-defined]
_UNDECODED = re.compile("[\ud800-\udfff]")
UNDECODED = "it has bytes that are not valid in the file's encoding. Save the file as UTF-8, or set data.encoding."
# White space, or the separators and quotes of a table's empty row.
BLANK = re.compile(r'[\s,;|"]*')


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as nameless:
        if _TEXT_LIKE_BZIP2.match(nameless.peek(8)):
            yield nameless
            return
        # Opened by number, the file has no name, and xopen goes by its content and not by its extension.
        with xopen(nameless, "rb", threads=0) as file:
            yield file


@contextmanager
def open_text(path: Path, encoding: str | None, name: str) -> Iterator[IO[str]]:
    with open_bytes(path) as file:
        # A file's byte-order mark outranks data.encoding, which may be meant for other files.
        if file.read(4).startswith(_BYTE_ORDER_MARKS) or not encoding:
            encoding = _encoding(path, name, path.stat().st_mtime_ns, path.stat().st_size)
        file.seek(0)
        with io.TextIOWrapper(file, encoding, errors="hftrain-mark") as text:  # type: ignore[type-var]
            yield text


def is_undecoded(text: str) -> bool:
    return not text.isascii() and _UNDECODED.search(text) is not None


def bounded_lines(file: IO[str], name: str, first: int = 1) -> Iterator[str]:
    """The file's lines. An endless line, or endless blank lines, are refused early."""
    filled, blank_characters = first - 1, 0
    for number, line in enumerate(iter(lambda: file.readline(MAX_SKIPPED_CHARACTERS + 2), ""), first):
        if len(line) > MAX_SKIPPED_CHARACTERS + 1:
            raise UserError(f"{name}, line {number}: {TOO_LONG}")
        line = line.removeprefix("\ufeff")  # Files that were joined keep their byte-order marks.
        if BLANK.fullmatch(line):
            blank_characters += len(line)
            if number - filled > MAX_BLANK_LINES or blank_characters > MAX_BLANK_CHARACTERS:
                raise UserError(f"{name}, line {filled + 1}: {TOO_BLANK}")
        else:
            filled, blank_characters = number, 0
        yield line


@cache  # Keyed on the file's time and size, so that a guess is announced once.
def _encoding(path: Path, name: str, *_version: int) -> str:
    sample = _first_beyond_ascii(path)
    if not sample.startswith(_BYTE_ORDER_MARKS) and _is_utf8(sample):
        return "utf-8"
    import chardet

    sample = _LONG_ASCII.sub(rb"\1\2", sample)[:_SAMPLE_BYTES]
    guesses = chardet.detect_all(sample)
    best = max(guesses, key=lambda guess: guess["confidence"] + _HEAD_START.get(str(guess["encoding"]).lower(), 0))
    encoding = codecs.lookup(best["encoding"] or "utf-8").name
    encoding = _WIDER.get(encoding, encoding)
    if not encoding.startswith("utf"):
        words = re.findall(r"\w{0,12}[^\x00-\x7f]\w{0,12}", sample[:5000].decode(encoding, "replace"))[:4]
        message = "%s is not UTF-8. It was read as %s, which gives: %s. If that is wrong, set data.encoding."
        log.warning(message, name, encoding, ", ".join(words))
    return encoding


def _first_beyond_ascii(path: Path) -> bytes:
    """The first stretch of the file that can tell one encoding from another, however late it comes."""
    with open_bytes(path) as file:
        sample = file.read(_CHUNK)
        for _ in range(_CHUNKS_SEARCHED):
            if not sample or not sample.isascii() or _is_utf16_or_32(sample):
                break
            sample = file.read(_CHUNK)
        return sample + file.readline(_CHUNK)


def _is_utf16_or_32(sample: bytes) -> bool:
    """They may be valid as UTF-8, but are full of zero bytes."""
    return sample[:200].count(0) > len(sample[:200]) / 8


def _is_utf8(sample: bytes) -> bool:
    """Whether most of what is not ASCII is valid UTF-8. A few damaged bytes then spoil only their own rows."""
    text = sample.decode("utf-8", "hftrain-mark")
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return text.count("\udcff") <= beyond_ascii / 2 and not _is_utf16_or_32(sample)
