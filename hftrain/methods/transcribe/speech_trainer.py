"""The loss for each token of the transcripts, and the error rates of the held-out clips."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_outputs import BaseModelOutput

from hftrain.batching.media_trainer import MediaBatch, MediaTrainer
from hftrain.config.schema import Config
from hftrain.devices.engine import engine_name
from hftrain.errors import UserError
from hftrain.methods.transcribe.ctc_text import CtcText
from hftrain.methods.transcribe.error_rates import error_rates
from hftrain.methods.transcribe.speech_encoder import SpeechEncoder
from hftrain.methods.transcribe.whisper_text import WhisperText
from hftrain.models.layer_drop import keep_every_layer
from hftrain.models.speech_recogniser import best_path, frames_of, is_whisper
from hftrain.records import IGNORE, Example
from hftrain.traits import StartingPoint


class SpeechTrainer(MediaTrainer):
    starting_point = StartingPoint(rate=1.5e-5, epochs=1, metric="wer")

    def __init__(self, language: str | None = None, max_seconds: PositiveFloat | None = None, **kwargs: Any) -> None:
        """The options are checked by this signature, and used by the encoder."""
        super().__init__(**kwargs)
        self._module = self.model
        if is_whisper(self.model.config):
            self.model.get_encoder().embed_positions.requires_grad_(False)  # Loading makes these sinusoids trainable.
        else:
            self.model.freeze_feature_encoder()  # As in the papers: its convolutions are costly, and gain little.
            if self.args.label_smoothing_factor:
                raise UserError("args.label_smoothing_factor does not apply to a CTC model. Remove it.")
        if self.args.world_size > 1:
            keep_every_layer(self.model)

    @classmethod
    def check_config(cls, config: Config) -> None:
        super().check_config(config)
        if engine_name(config.args) == "fsdp":
            raise UserError(
                "method=transcribe does not run under FSDP. Launch with accelerate_configs/deepspeed_zero2.yaml or "
                "ddp.yaml."
            )

    @property
    def family(self) -> WhisperText | CtcText:
        return cast(SpeechEncoder, self.encoder).family

    def prepare(self) -> None:
        super().prepare()
        if isinstance(self.family, WhisperText):
            for name, value in (self.family.generation | {"forced_decoder_ids": None}).items():
                setattr(self._module.generation_config, name, value)

    def count(self, examples: Sequence[Example]) -> int:
        return sum(len(example["target"]) for example in examples)

    def summed_loss(self, model: nn.Module, batch: MediaBatch) -> Tensor:
        inputs = dict(batch.inputs)
        labels, family = inputs.pop("labels"), self.family
        if isinstance(family, WhisperText):
            losses, ids = self._whisper(model, inputs, labels, family)
        else:
            losses, ids = self._ctc(model, inputs, labels)
        self.note_losses(batch.indices, losses[: batch.size])
        if ids is not None:
            self.note_guesses(batch, [family.decode(each) for each in ids.tolist()])
        return losses[: batch.size].sum()

    def measures(self, answers: list[str], guesses: list[str]) -> dict[str, float]:
        return error_rates(answers, guesses)

    def _whisper(
        self, model: nn.Module, inputs: dict[str, Tensor], labels: Tensor, family: WhisperText
    ) -> tuple[Tensor, Tensor | None]:
        """Each clip's summed loss and, when evaluating, its transcript's ids."""
        outputs = model(**inputs, use_cache=False)
        smoothing = self.args.label_smoothing_factor if model.training else 0.0
        logits = outputs["logits"].float().flatten(0, 1)
        losses = functional.cross_entropy(logits, labels.flatten(), reduction="none", label_smoothing=smoothing)
        losses = losses.view_as(labels).sum(1)
        if model.training:
            return losses, None
        heard = BaseModelOutput(last_hidden_state=outputs["encoder_last_hidden_state"])
        # Whisper would listen again after a timestamp, and under ZeRO-3 the other ranks would not.
        once = {"force_unique_generate_call": True} if self.is_deepspeed_enabled else {}
        mask = inputs["attention_mask"]
        return losses, self._module.generate(encoder_outputs=heard, attention_mask=mask, **family.generation, **once)

    def _ctc(self, model: nn.Module, inputs: dict[str, Tensor], labels: Tensor) -> tuple[Tensor, Tensor | None]:
        logits, mask, config = model(**inputs)["logits"], inputs.get("attention_mask"), self._module.config
        frames = torch.full((len(logits),), logits.shape[1]) if mask is None else frames_of(config, mask.sum(1))
        scores, is_letter = logits.float().log_softmax(-1).transpose(0, 1), labels != IGNORE
        losses = functional.ctc_loss(
            scores, labels.clamp(min=0), frames, is_letter.sum(1), blank=config.pad_token_id, reduction="none"
        )
        return losses, None if model.training else best_path(self._module, logits, mask)
