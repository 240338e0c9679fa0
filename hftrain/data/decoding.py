"""Open a file as text, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import IO, Any

from hftrain.console import log
from hftrain.data.limits import MAX_ROW_CHARACTERS
from hftrain.errors import UserError

_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh91AY": bz2.open, b"\xfd7zXZ": lzma.open}
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LATIN_PAGES = ["cp1252", "cp1250", "cp1254", "cp1257"]
_OTHER_PAGES = ["cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "cp949", "cp950", "gb18030"]
_CHUNK = 1 << 20
_CHUNKS_SEARCHED = 256

# Bytes that do not decode become a surrogate, so that the row that holds them can be named and skipped.
codecs.register_error("hftrain-mark", lambda error: ("\udcff", error.end))  # type: ignore[attr-defined]
_UNDECODED = re.compile("[\ud800-\udfff]")
UNDECODED = "it has bytes that are not valid in the file's encoding. Save the file as UTF-8, or set data.encoding."
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it into several rows."


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        start = file.read(8)
    return next((opener for magic, opener in _COMPRESSIONS.items() if start.startswith(magic)), open)(path, "rb")


def open_text(path: Path, encoding: str | None) -> IO[str]:
    with open_bytes(path) as file:
        start = file.read(4)
    marked = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
    encoding = marked or encoding or _detect(path, path.stat().st_mtime_ns, path.stat().st_size)
    return io.TextIOWrapper(open_bytes(path), encoding, errors="hftrain-mark")


def is_undecoded(text: str) -> bool:
    return not text.isascii() and _UNDECODED.search(text) is not None


def bounded_lines(file: IO[str], name: str, first: int = 1) -> Iterator[str]:
    """The file's lines. One that is too long is refused before it fills the memory."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), first):
        if len(line) > MAX_ROW_CHARACTERS + 1:
            raise UserError(f"{name}, line {number}: {TOO_LONG}")
        yield line.removeprefix("\ufeff")  # Files that were joined keep their marks.


@cache  # Keyed on the file's time and size, so that a guess is announced once.
def _detect(path: Path, *_version: int) -> str:
    with open_bytes(path) as file:
        sample = file.read(_CHUNK)
        if sample[:200].count(0) > len(sample[:200]) / 8:
            return _guess(path, sample, ["utf_16_le", "utf_16_be"])
        for _ in range(_CHUNKS_SEARCHED):
            if not sample or not sample.isascii():
                break
            sample = file.read(_CHUNK)
        sample += file.readline(_CHUNK)
    text = sample.decode("utf-8", "replace")
    invalid = text.count("\ufffd")
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    if valid >= invalid:
        return "utf-8"
    lines = b"\n".join(line for line in sample.splitlines() if not line.isascii())
    if re.search(rb"[\x80-\xff]{3}", lines):  # Other scripts write whole words outside ASCII.
        return _guess(path, lines, _LATIN_PAGES + _OTHER_PAGES)
    return _guess(path, lines, _LATIN_PAGES if invalid >= 5 else ["cp1252"])  # A few bytes tell no pages apart.


def _guess(path: Path, sample: bytes, candidates: list[str]) -> str:
    from charset_normalizer import from_bytes

    matches = from_bytes(
        sample, cp_isolation=candidates, threshold=0.5 if len(candidates) > 1 else 10, preemptive_behaviour=False
    )
    best = matches.best()
    if best is None:
        return "utf-8"  # The first row that does not decode is then named.
    # Short Western text fits many code pages equally, and Windows-1252 is by far the likeliest of them.
    western = next((match for match in matches if "cp1252" in match.could_be_from_charset), None)
    if western is not None and western.chaos <= best.chaos + 0.02 and western.coherence >= best.coherence - 0.1:
        best, encoding = western, "cp1252"
    else:
        encoding = best.encoding
    if words := re.findall(r"\w{0,12}[^\x00-\x7f]\w{0,12}", str(best)[:5000])[:4]:
        message = "%s is not UTF-8. It was read as %s, which gives: %s. If that is wrong, set data.encoding."
        log.warning(message, path, encoding, ", ".join(words))
    return encoding
