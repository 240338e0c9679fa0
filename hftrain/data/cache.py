"""Encode a source once, into an Arrow file that is named after everything the examples depend on."""

import hashlib
import inspect
import json
import marshal
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock

from hftrain.console import log
from hftrain.data.encoder import Encoder
from hftrain.data.records import IGNORE, BadRow, Example, Record, RowError
from hftrain.data.remote import cache_folder
from hftrain.data.sources import Source, refuse_row
from hftrain.errors import UserError

_BATCH_ROWS = 1000
_BATCH_CHARACTERS = 1_000_000
_PROGRESS_SECONDS = 15
# One entry for each example. `row` counts the source's rows, bad ones included.
STATS = np.dtype([("row", "i8"), ("tokens", "i4"), ("supervised", "i4"), ("max_id", "i4"), ("digest", "u8")])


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

    def select(self, keep: np.ndarray) -> "Encoded":
        examples = self.examples.select(np.flatnonzero(keep), keep_in_memory=True)
        return replace(self, examples=examples, stats=self.stats[keep])


def encoder_digest(encoder: Encoder) -> str:
    """Names the tokenizer, the template and the settings."""
    tokenizer = encoder.tokenizer
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_truncation()
        backend.no_padding()
    parts = [
        backend.to_str() if backend else [type(tokenizer).__name__, sorted(tokenizer.get_vocab().items())],
        [tokenizer.chat_template, tokenizer.special_tokens_map, encoder.config.model.new_tokens],
        [encoder.config.method.encoder, encoder.max_length, encoder.settings()],
        encoder.config.data.model_dump(include={"overflow", "train_on", "special_tokens", "skip_bad_rows", "system"}),
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def encode_source(source: Source, encoder: Encoder, settings_digest: str) -> Encoded:
    key = hashlib.sha256(f"{source.digest()} {settings_digest}".encode() + _code(encoder)).hexdigest()[:32]
    path = cache_folder("examples") / f"{key}.arrow"
    # The first rank to get here does the work. The others wait on a file, where no collective can time out.
    with FileLock(path.with_suffix(".lock")):
        if not _is_whole(path):
            _write(source, encoder, path)
    from datasets import Dataset

    notes = json.loads(path.with_suffix(".json").read_text())
    stats = np.fromfile(path.with_suffix(".stats"), STATS)
    return Encoded(source, Dataset.from_file(str(path)), stats, notes["counts"], notes["stops"], notes["skipped"])


def encode_rows(
    rows: Iterable[Record | RowError], encoder: Encoder, skipped: list[str]
) -> Iterator[list[tuple[int, Example]]]:
    """Batches of examples, each with the index of its row."""
    for batch in _batches(rows):
        results = iter(encoder.encode_batch([row for _, row in batch if isinstance(row, Record)]))
        examples = []
        for index, row in batch:
            result = row if isinstance(row, RowError) else next(results)
            if isinstance(result, list):
                examples += [(index, example) for example in result]
                continue
            error = RowError(row.place, result) if isinstance(result, BadRow) else result  # type: ignore[union-attr]
            if not encoder.config.data.skip_bad_rows:
                refuse_row(error)
            encoder.counts["skipped_bad_rows"] += 1
            skipped += [str(error)] if len(skipped) < 3 else []
        yield examples


def measure(examples: list[tuple[int, Example]], encoder: Encoder) -> np.ndarray:
    stats = []
    for row, example in examples:
        tokens = supervised = max_id = 0
        for ids, labels in encoder.sequences(example):
            tokens += len(ids)
            supervised += len(labels[1:]) - labels[1:].count(IGNORE)
            max_id = max(max_id, max(ids, default=0), max(labels, default=0))
        # Version 2 of marshal writes equal values as equal bytes, which pickle and later versions do not.
        digest = hashlib.sha256(marshal.dumps(example, 2)).digest()
        stats.append((row, tokens, supervised, max_id, int.from_bytes(digest[:8])))
    return np.array(stats, STATS)


def _batches(rows: Iterable[Record | RowError]) -> Iterator[list[tuple[int, Record | RowError]]]:
    batch, characters = [], 0
    for index, row in enumerate(rows):
        batch.append((index, row))
        characters += row.characters() if isinstance(row, Record) else 0
        if len(batch) == _BATCH_ROWS or characters > _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch


def _write(source: Source, encoder: Encoder, path: Path) -> None:
    notes_path, stats_path = path.with_suffix(".json"), path.with_suffix(".stats")
    notes_path.unlink(missing_ok=True)
    path.unlink(missing_ok=True)
    encoder.counts.clear()
    skipped: list[str] = []
    reported = time.monotonic()
    try:
        with pa.ipc.new_stream(str(path), encoder.schema) as writer, stats_path.open("wb") as stats:
            for examples in filter(None, encode_rows((row for _, _, row in source.read()), encoder, skipped)):
                writer.write_batch(pa.RecordBatch.from_pylist([example for _, example in examples], encoder.schema))
                stats.write(measure(examples, encoder).tobytes())
                if time.monotonic() - reported > _PROGRESS_SECONDS:
                    log.info("Preparing %s: %s rows so far", source.name, f"{examples[-1][0] + 1:,}")
                    reported = time.monotonic()
        # Written last: an entry without its notes is one that was interrupted.
        notes = {"counts": +Counter(encoder.counts), "stops": sorted(encoder.stop_token_ids), "skipped": skipped}
        notes_path.write_text(json.dumps(notes | {"sizes": _sizes(path)}))
    except BaseException as error:
        path.unlink(missing_ok=True)
        stats_path.unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise UserError(
                f"Cannot write the data cache ({error}). Free some space, or set HF_DATASETS_CACHE."
            ) from error
        raise


def _sizes(path: Path) -> list[int]:
    return [path.stat().st_size, path.with_suffix(".stats").stat().st_size]


def _is_whole(path: Path) -> bool:
    try:
        return json.loads(path.with_suffix(".json").read_text())["sizes"] == _sizes(path)
    except (OSError, ValueError):
        return False


def _code(encoder: Encoder) -> bytes:
    """The code that makes the examples, so that an edit or an upgrade is never hidden by the cache."""
    classes = [Path(inspect.getfile(cls)) for cls in type(encoder).__mro__ if issubclass(cls, Encoder)]
    return b"".join(file.read_bytes() for file in [*sorted(Path(__file__).parent.glob("*.py")), *classes])
