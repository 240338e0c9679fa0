"""Encode a source once, into an Arrow file that is named after everything the examples depend on."""

import hashlib
import inspect
import json
import marshal
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from hftrain import locks
from hftrain.config.data import DataConfig
from hftrain.config.paths import PACKAGE_DIR
from hftrain.config.schema import MethodConfig
from hftrain.console import log
from hftrain.data.encoder import Encoder
from hftrain.data.sources import Source
from hftrain.errors import UserError
from hftrain.readers.remote import cache_folder
from hftrain.records import IGNORE, Example, Record, RowError
from hftrain.rows.unused import Unused, WatchedColumns

_BATCH_ROWS = 1000
_BATCH_CHARACTERS = 1_000_000
_PROGRESS_SECONDS = 15
_CODE_FOLDERS = ("readers", "media", "rows", "chat", "data", "methods")
# One entry for each example. `row` counts the source's rows, bad ones included.
# The last two are digests of its `Encoder.claim`, or 0.
STATS = np.dtype(
    [
        ("row", "i8"),
        ("tokens", "i4"),
        ("supervised", "i4"),
        ("max_id", "i4"),
        ("digest", "u8"),
        ("about", "u8"),
        ("says", "u8"),
    ]
)


@dataclass
class Encoded:
    """A source's examples, with the figures that summaries need, so that none has to read them again."""

    source: Source
    examples: Any
    stats: np.ndarray
    counts: dict[str, int]
    stop_token_ids: list[int]
    skipped: list[str]
    """The first few errors, under `data.skip_bad_rows`."""
    unused: list[str]
    """The columns and keys that play no part."""
    switches: list[str]
    """Those that turned something off."""

    def select(self, keep: np.ndarray) -> "Encoded":
        examples = self.examples.select(np.flatnonzero(keep), keep_in_memory=True)
        return replace(self, examples=examples, stats=self.stats[keep])


def encoder_digest(encoder: Encoder, method: MethodConfig, data: DataConfig) -> str:
    """Names the tokenizer, the template and the settings."""
    parts = [
        *_tokenizer_parts(encoder.tokenizer, encoder.escaping.exempt),
        [method.encoder, encoder.max_length, encoder.settings()],
        data.model_dump(include={"overflow", "train_on", "special_tokens", "skip_bad_rows", "system"}),
        *([method.model_dump(include={"columns"})] if isinstance(method.columns, dict) else []),
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def _tokenizer_parts(tokenizer: Any, exempt: Any) -> list[Any]:
    if tokenizer is None:
        return []
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_truncation()
        backend.no_padding()
    return [
        backend.to_str() if backend else [type(tokenizer).__name__, sorted(tokenizer.get_vocab().items())],
        [tokenizer.chat_template, tokenizer.special_tokens_map, exempt],
    ]


def encode_source(source: Source, encoder: Encoder, settings_digest: str) -> Encoded:
    reading = [source.config.ignore, source.config.literal, encoder.config.data.classes, encoder.config.method.columns]
    named = f"{source.digest()} {source.media_stamp()} {settings_digest} {reading}"
    key = hashlib.sha256(named.encode() + _code(encoder)).hexdigest()[:32]
    path = cache_folder("examples") / f"{key}.arrow"
    from datasets import Dataset

    # The first rank to get here does the work. The others wait on a file, where no collective can time out.
    with locks.holding(path.with_suffix(".lock")):
        if not _is_in_modules(encoder):
            _write(source, encoder, path)
        elif not _is_whole(path):
            if path.with_suffix(".json").exists():
                log.warning("The cached examples of %s are damaged, so they are made again.", source.label)
            _write(source, encoder, path)
        notes = json.loads(path.with_suffix(".json").read_bytes())
        examples, stats = Dataset.from_file(str(path)), np.fromfile(path.with_suffix(".stats"), STATS)
    facts = (notes[name] for name in ("counts", "stops", "skipped", "unused", "switches"))
    return Encoded(source, examples, stats, *facts)


def encode_rows(
    source: Source, rows: Iterable[Record | RowError], encoder: Encoder, skipped: list[str], unused: Unused
) -> Iterator[list[tuple[int, Example]]]:
    """Batches of examples, each with the index of its row."""
    for batch in in_batches(rows):
        records = [row for _, row in batch if isinstance(row, Record)]
        for record in records:
            if record.unused:
                record.columns = WatchedColumns(record.columns)
        results = iter(encoder.encode_batch(records))
        examples = []
        for index, row in batch:
            result = row if isinstance(row, RowError) else next(results)
            # This comes before the encoder's own complaint, which a missing picture or sound may well have caused.
            if isinstance(row, Record) and (row.unused or row.switches) and (reason := unused.why_dropped(row)):
                encoder.counts[reason] += 1
                continue
            if isinstance(row, Record) and isinstance(result, list):
                encoder.counts.update(sorted(row.notes) if row.notes else ())
                examples += [(index, example) for example in result]
                continue
            error = row if isinstance(row, RowError) else RowError(row.place, result)
            source.bad_row(error)
            encoder.counts["skipped_bad_rows"] += 1
            skipped += [str(error)] if len(skipped) < 3 else []
        yield examples


def measure(examples: list[tuple[int, Example]], encoder: Encoder) -> np.ndarray:
    stats = []
    for row, example in examples:
        tokens, supervised, max_id = encoder.media_tokens(example), 0, 0
        for ids, labels in encoder.sequences(example):
            tokens += len(ids)
            supervised += len(labels[1:]) - labels[1:].count(IGNORE)
            max_id = max(max_id, max(ids, default=0), max(labels, default=0))
        # Version 2 of marshal writes equal values as equal bytes, which pickle and later versions do not.
        digest = hashlib.sha256(marshal.dumps(encoder.example_identity(example), 2)).digest()
        claim = [xxhash.xxh3_64_intdigest(marshal.dumps(part, 2)) for part in encoder.claim(example) or ()] or [0, 0]
        stats.append((row, tokens, supervised, max_id, int.from_bytes(digest[:8]), *claim))
    return np.array(stats, STATS)


def in_batches(rows: Iterable[Record | RowError]) -> Iterator[list[tuple[int, Record | RowError]]]:
    """Each row with its index, in batches of a bounded size."""
    batch, characters = [], 0
    for index, row in enumerate(rows):
        batch.append((index, row))
        characters += row.characters() if isinstance(row, Record) else 0
        if len(batch) == _BATCH_ROWS or characters > _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch


def _write(source: Source, encoder: Encoder, path: Path) -> None:
    """Where locks do not reach other nodes, several write at once. So each has files of its own, and renames them."""
    try:
        with locks.staged(path) as examples, locks.staged(path.with_suffix(".stats")) as stats:
            notes = _encode_into(examples, stats, source, encoder)
            if _is_in_modules(encoder) and _is_whole(path):  # Another node was faster, and is reading its files.
                return
            notes["checksum"] = _checksum(examples, stats, notes)
            examples.replace(path)
            stats.replace(path.with_suffix(".stats"))
            # Written last: an entry without its notes is one that was interrupted.
            locks.replace_text(path.with_suffix(".json"), json.dumps(notes))
    except OSError as error:
        raise UserError(f"Cannot write the data cache ({error}). Free some space, or set HF_DATASETS_CACHE.") from error


def _encode_into(examples_path: Path, stats_path: Path, source: Source, encoder: Encoder) -> dict[str, Any]:
    """Returns the entry's notes."""
    encoder.counts.clear()
    unused = Unused(source.config.ignore, encoder.passes_columns_on)
    skipped: list[str] = []
    reported = time.monotonic()
    rows = (row for _, _, row in source.read())
    with pa.ipc.new_stream(str(examples_path), encoder.schema) as writer, stats_path.open("wb") as stats:
        for examples in filter(None, encode_rows(source, rows, encoder, skipped, unused)):
            writer.write_batch(pa.RecordBatch.from_pylist([example for _, example in examples], encoder.schema))
            stats.write(measure(examples, encoder).tobytes())
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                log.info("Preparing %s: %s rows so far", source.name, f"{examples[-1][0] + 1:,}")
                reported = time.monotonic()
    notes: dict[str, Any] = {"counts": dict(+encoder.counts), "stops": sorted(encoder.stop_token_ids)}
    return notes | {"skipped": skipped, "unused": list(unused.names), "switches": sorted(unused.switches)}


def _checksum(examples: Path, stats: Path, notes: dict[str, Any]) -> str:
    checksum = xxhash.xxh3_128(json.dumps(notes).encode())
    for file in (examples, stats):
        with file.open("rb") as content:
            checksum.update(hashlib.file_digest(content, xxhash.xxh3_128).digest())  # type: ignore[arg-type]
    return checksum.hexdigest()


def _is_whole(path: Path) -> bool:
    try:
        notes = json.loads(path.with_suffix(".json").read_bytes())
        return notes.pop("checksum") == _checksum(path, path.with_suffix(".stats"), notes)
    except (OSError, ValueError, KeyError, AttributeError, TypeError):
        return False


def _is_in_modules(encoder: Encoder) -> bool:
    """A class of a notebook, a script or a function may read variables that no file shows, so it is never cached."""
    return not any(cls.__module__ == "__main__" or "<locals>" in cls.__qualname__ for cls in type(encoder).__mro__)


def _code(encoder: Encoder) -> bytes:
    """The code that makes the examples, so that an edit or an upgrade is never hidden by the cache."""
    if not _is_in_modules(encoder):
        return b""
    classes = [Path(inspect.getfile(cls)) for cls in type(encoder).__mro__ if issubclass(cls, Encoder)]
    ours = [file for folder in _CODE_FOLDERS for file in sorted((PACKAGE_DIR / folder).rglob("*.py"))]
    return b"".join(file.read_bytes() for file in [PACKAGE_DIR / "records.py", *ours, *classes])
