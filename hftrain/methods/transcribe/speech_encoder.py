"""Clips with their transcripts as examples. Neither is ever cut, since the other would then not match it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from hftrain.chat.tokens import Tokens
from hftrain.data.encoder import IDS
from hftrain.data.media_encoder import MEDIA_COLUMNS, MediaEncoder
from hftrain.media.sounds import decode_sound, preview_url, seconds_of
from hftrain.methods.transcribe.ctc_text import CtcText
from hftrain.methods.transcribe.error_rates import normalised
from hftrain.methods.transcribe.whisper_text import WhisperText
from hftrain.models.load import load_model_config
from hftrain.models.speech_recogniser import is_whisper
from hftrain.records import BadRow, Example, Record
from hftrain.trainers import check_options


class SpeechEncoder(MediaEncoder):
    schema = pa.schema(MEDIA_COLUMNS | {"seconds": pa.float64(), "label": pa.string(), "target": IDS})
    medium = "audio"

    @cached_property
    def family(self) -> WhisperText | CtcText:
        check_options(self.config.trainer)  # `inspect` and `predict` make no Trainer.
        model_config, options = load_model_config(self.model_source), self.config.trainer.options
        if is_whisper(model_config):
            return WhisperText(self.processor, model_config, self.model_source, options)
        return CtcText(self.processor, model_config, options)

    @property
    def examples_a_pass(self) -> int | None:  # type: ignore[override]
        return self.family.examples_a_pass

    def is_right(self, guess: str, answer: str) -> bool:
        return normalised(guess) == normalised(answer)

    def settings(self) -> Any:
        family, rate = self.family, self.processor.feature_extractor.sampling_rate
        start = family.start if isinstance(family, WhisperText) else None
        return [start, family.max_seconds, family.most_tokens, rate, family.positions(100 * rate)]

    def encode(self, record: Record) -> list[Example]:
        for clip in self.inputs(record):
            target = self.family.target(record, clip["positions"])
            if len(target) <= (most := int(min(self.family.most_tokens, self.max_length))):
                return [clip | {"label": record.values["text"].strip(), "target": target}]
            self._leave_out(f"dropped_transcript_too_long:{most}", f"its transcript has more than {most:,} tokens")
        return []

    def inputs(self, record: Record) -> list[Example]:
        rate, limit = self.processor.feature_extractor.sampling_rate, self.family.max_seconds

        def samples_in(data: bytes) -> int | None:
            return len(decode_sound(data, rate)) if seconds_of(data) <= limit else None

        columns, samples = self.examine(record.values["audio"], samples_in)
        if samples is None:
            self._leave_out(f"dropped_clip_too_long:{limit:g}", f"its clip lasts more than {limit:g} s")
            return []
        return [columns | {"positions": self.family.positions(samples), "seconds": round(samples / rate, 2)}]

    def _leave_out(self, reason: str, cause: str) -> None:
        if self.config.data.overflow == "error":
            raise BadRow(f"{cause}. Split the clip and its transcript at a pause.")
        self.counts[reason] += 1

    def sequences(self, example: Example) -> list[Tokens]:
        return self.family.sequences(example) if "target" in example else []

    def load(self, example: Example, rng: np.random.Generator | None) -> dict[str, np.ndarray]:
        samples = decode_sound(self.bytes_of(example), self.processor.feature_extractor.sampling_rate)
        return self.family.load(samples, is_training=rng is not None)

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        targets = [example["target"] for example in examples] if "target" in examples[0] else None
        return self.family.collate(self.loaded(examples), targets)

    def predict(self, record: Record, inputs: list[Example], outputs: list[dict[str, Any]]) -> dict[str, Any]:
        return {"prediction": self.family.decode(outputs[0]["ids"].tolist())}

    def describe(self, example: Example) -> dict[str, Any]:
        spelt = {"spelt": self.family.spell(example["target"])} if isinstance(self.family, CtcText) else {}
        return super().describe(example) | spelt

    def preview(self, example: Example) -> str:
        return preview_url(self.bytes_of(example))
