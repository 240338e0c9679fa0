"""From the `data` config to the examples that a run trains and evaluates on."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from hftrain.config.schema import Config
from hftrain.config.targets import locate
from hftrain.console import log
from hftrain.data.cache import Encoded, encode_source, encoder_digest, measure
from hftrain.data.contradictions import Position, find_contradictions, position_in
from hftrain.data.encoder import Encoder
from hftrain.data.mixing import Mixture
from hftrain.data.prepared import PreparedData, Row, ready_examples
from hftrain.data.sources import Source, find_sources
from hftrain.data.stream import Stream
from hftrain.data.tally import holds_chats, nothing_to_learn, summarize
from hftrain.data.tokenizer import LoadedTokenizer, load_for_kind
from hftrain.errors import UserError
from hftrain.models.kinds import kind_of
from hftrain.models.load import check_model_fits, context_length
from hftrain.records import Record
from hftrain.rows.purpose import purpose_of
from hftrain.rows.reasons import count_lines

DEFAULT_MAX_LENGTH = 4096


def make_encoder(config: Config, loaded: LoadedTokenizer, context_length: int | None) -> Encoder:
    wanted = config.data.max_length
    if wanted and context_length and wanted > context_length:
        raise UserError(f"data.max_length={wanted} is more than the model's context of {context_length}. Lower it.")
    max_length = wanted or min(context_length or DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH)
    encoder = locate(config.method.encoder, "method.encoder")(config, loaded.tokenizer, max_length)
    encoder.media_processor, encoder.model_source = loaded.processor, loaded.source or config.model
    return encoder


def load_data(config: Config, trained: dict[str, Any] | None = None) -> PreparedData:
    """The tokenizer and the examples. `trained` is the config.json of a model that they are only to score."""
    context, loaded = context_length(check_model_fits(config.method, config.model)), None
    if config.model.name or config.tokenizer or not config.dataset:
        loaded = load_for_kind(kind_of(config.method.model), config.model, config.tokenizer, to_train=True)
    if config.dataset:
        return ready_examples(config.dataset, loaded and loaded.tokenizer)
    assert loaded
    return prepare_data(config, loaded, context, trained)


def prepare_data(
    config: Config, loaded: LoadedTokenizer, context_length: int | None, trained: dict[str, Any] | None = None
) -> PreparedData:
    data, purpose = config.data, purpose_of(config.method)
    if data.eval_fraction and (data.streaming or data.eval):
        other = "data.streaming" if data.streaming else "data.eval"
        raise UserError(f"data.eval_fraction cannot be used with {other}. Give the held-out rows as data.eval alone.")
    eval_sources = find_sources(data, "eval", purpose)
    sources = find_sources(data, "train", purpose) or eval_sources  # `evaluate` needs no training data.
    encoder = make_encoder(config, loaded, context_length)
    records = (record for source in sources for record in source.records())
    encoder.fit(records) if trained is None else encoder.restore(trained, records)
    settings = encoder_digest(encoder, config.method, data)
    held_out = [_encode(source, encoder, settings) for source in eval_sources]
    if data.streaming:
        train: Any = Stream(sources, encoder, data.shuffle_buffer, config.seed if data.shuffle else None)
        parts = [_sample(reader, encoder) for reader in train.readers]
        identity = [settings, *(source.digest(sampled=True) for source in sources)]
        identity += [part.stats["digest"].tobytes().hex() for part in parts if purpose.medium]  # Their files' bytes.
    else:
        parts = [_encode(source, encoder, settings) for source in sources]
        if data.eval_fraction:
            parts, held_out = map(
                list, zip(*(_hold_out(part, data.eval_fraction, config.seed) for part in parts), strict=True)
            )
        train = _combine(parts)
        identity = [hashlib.sha256(part.stats["digest"].tobytes()).hexdigest() for part in parts]
        if _has_date(encoder):  # Today's date in the tokens must not prevent a resume.
            identity = [settings, *(source.digest() for source in sources)]

    summary = _summary(parts, held_out, encoder) | {"streaming": data.streaming}
    if not data.train:
        summary["eval_overlap"] = 0
    _report(parts + held_out if data.train else held_out, summary, encoder)
    everything = parts + held_out if data.train and not data.streaming else held_out
    summary["contradictions"], groups = find_contradictions(everything) if everything else (0, [])
    _report_contradictions(summary["contradictions"], _rows(everything, groups[0][:2] if groups else []))
    ends = np.cumsum([len(part.stats) for part in parts])
    if loaded.has_default_template:
        _settle_default_template(loaded.tokenizer, holds_chats(summary, purpose))
    fingerprint = hashlib.sha256(" ".join(identity).encode()).hexdigest()[:32]
    if data.streaming:
        train.content_fingerprint = fingerprint
    return PreparedData(
        train=train,
        eval={part.source.name: part.examples for part in held_out},
        fingerprint=fingerprint,
        summary=summary,
        stop_token_ids=sorted({token for part in parts for token in part.stop_token_ids}),
        new_token_ids=loaded.new_token_ids,
        tokenizer=loaded.tokenizer,
        encoder=encoder,
        eval_records=lambda: _records(held_out),
        records_of=lambda name, indices: _behind(next(part for part in held_out if part.source.name == name), indices),
        training_rows=lambda indices: _rows(parts, [position_in(ends, index) for index in indices]),
        contradictions=lambda: _in_groups(everything, groups),
    )


def _has_date(encoder: Encoder) -> bool:
    return "strftime_now" in str(getattr(encoder.tokenizer, "chat_template", ""))


def _encode(source: Source, encoder: Encoder, settings: str) -> Encoded:
    part = encode_source(source, encoder, settings)
    if not len(part.stats):
        raise nothing_to_learn(source, part.counts, part.skipped, encoder.max_length)
    return part


def _sample(reader: Any, encoder: Encoder) -> Encoded:
    """A stream's first block, which stands for it in the summary."""
    encoder.counts.clear()
    block = reader.block()
    stats = measure(list(enumerate(block)), encoder)
    stops, unused = sorted(encoder.stop_token_ids), list(reader.unused.names)
    return Encoded(
        reader.source, block, stats, dict(encoder.counts), stops, reader.skipped, unused, sorted(reader.unused.switches)
    )


def _hold_out(part: Encoded, fraction: float, seed: int) -> tuple[Encoded, Encoded]:
    """Split by row, so that the pieces of one document or chat stay on one side."""
    rows = np.unique(part.stats["row"])
    count = max(round(len(rows) * fraction), 1)
    if count >= len(rows):
        raise UserError(f"data.eval_fraction leaves none of the {len(rows)} rows of {part.source.label} to train on.")
    held = np.isin(part.stats["row"], np.random.default_rng(seed).permutation(rows)[:count])
    return part.select(~held), replace(part.select(held), counts={}, skipped=[], unused=[])


def _combine(parts: list[Encoded]) -> Any:
    if len(parts) == 1:
        return parts[0].examples
    from datasets import concatenate_datasets

    examples = concatenate_datasets([part.examples for part in parts])
    weights = [part.source.config.weight for part in parts]
    if not any(weights):
        return examples
    return Mixture(examples, [len(part.stats) for part in parts], [weight or 1.0 for weight in weights])


def _records(parts: list[Encoded]) -> Iterator[Record]:
    return (record for part in parts for _, record in _at_rows(part.source, set(part.stats["row"].tolist())))


def _behind(part: Encoded, indices: Sequence[int]) -> dict[int, Record]:
    rows = {index: int(part.stats["row"][index]) for index in indices}
    records = dict(_at_rows(part.source, set(rows.values())))
    return {index: records[row] for index, row in rows.items() if row in records}


def _rows(parts: list[Encoded], positions: Sequence[Position]) -> list[Row]:
    """Each source is read once."""
    wanted = {part: [at.example for at in positions if at.part == part] for part in {at.part for at in positions}}
    records = {number: _behind(parts[number], indices) for number, indices in wanted.items()}
    return [(parts[at.part].examples[at.example], records[at.part].get(at.example)) for at in positions]


def _in_groups(parts: list[Encoded], groups: list[list[Position]]) -> list[list[Row]]:
    rows = iter(_rows(parts, [at for group in groups for at in group]))
    return [list(islice(rows, len(group))) for group in groups]


def _report_contradictions(count: int, first: list[Row]) -> None:
    if count:
        places = " and ".join(record.place for _, record in first if record)
        inputs = "1 input has" if count == 1 else f"{count:,} inputs have"
        log.info("%s different answers in different rows, as at %s.", inputs, places)


def _at_rows(source: Source, rows: set[int]) -> Iterator[tuple[int, Record]]:
    for row, (_, _, record) in enumerate(islice(source.read(), max(rows, default=-1) + 1)):
        if row in rows and isinstance(record, Record):
            yield row, record


def _summary(parts: list[Encoded], held_out: list[Encoded], encoder: Encoder) -> dict[str, Any]:
    def entry(part: Encoded) -> dict[str, Any]:
        source = part.source
        return {
            "name": source.name,
            "path": source.label,
            "hub_id": source.config.path if source.files[0].path is None else None,
            "weight": source.config.weight,
            "examples": len(part.stats),
            "counts": part.counts,
            "columns": source.columns(),
            "unused": part.unused,
            "switches": part.switches,
        }

    stats = np.concatenate([part.stats for part in parts])
    summary = summarize(stats)
    summary["max_token_id"] = max(int(part.stats["max_id"].max()) for part in parts + held_out)
    return summary | {
        "max_length": encoder.max_length,
        "has_date": _has_date(encoder),
        "counts": dict(sum((Counter(part.counts) for part in parts), Counter())),
        "sources": [entry(part) for part in parts],
        "eval_sources": [entry(part) for part in held_out],
        "eval_examples": sum(len(part.stats) for part in held_out),
        "eval_fingerprint": _held_out_fingerprint(held_out, encoder),
        "eval_overlap": sum(int(np.isin(part.stats["digest"], stats["digest"]).sum()) for part in held_out),
    }


def _held_out_fingerprint(parts: list[Encoded], encoder: Encoder) -> str:
    if _has_date(encoder):  # The tokens change each day, so take the files and the rows.
        pieces = [part.source.digest().encode() + part.stats["row"].tobytes() for part in parts]
    else:
        pieces = [part.stats["digest"].tobytes() for part in parts]
    return hashlib.sha256(b"".join(pieces)).hexdigest()


def _report(parts: list[Encoded], summary: dict[str, Any], encoder: Encoder) -> None:
    for part in parts:
        for doubtful, line in part.source.unused_lines(part.unused, encoder.passes_columns_on):
            (log.warning if doubtful else log.info)("%s", line)
        for lost, line in count_lines(part.counts, encoder.max_length):
            (log.warning if lost else log.info)("%s: %s.", part.source.label, line)
        for error in part.skipped:
            log.warning("Skipped %s", error)
    if overlap := summary["eval_overlap"]:
        log.warning("%d of the %d held-out examples are also in the training data.", overlap, summary["eval_examples"])


def _settle_default_template(tokenizer: Any, was_used: bool) -> None:
    """Keep the default template only if chats were written with it."""
    if was_used:
        log.info(
            "The model has no chat template, so a plain one (User: ... Assistant: ...%s) is used and saved with it.",
            tokenizer.eos_token,
        )
    else:
        tokenizer.chat_template = None
