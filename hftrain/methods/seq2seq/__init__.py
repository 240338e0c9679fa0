"""Encoder-decoders such as T5, BART and Marian: the mean loss over the tokens of a step's targets."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from pydantic import PositiveInt
from torch import Tensor, nn

from hftrain.batching.trainer import MicroBatch, StepTrainer
from hftrain.config.schema import Config
from hftrain.devices.engine import engine_name
from hftrain.errors import UserError
from hftrain.methods.seq2seq.replying import decoder_start, save_greedy_settings
from hftrain.methods.seq2seq.source_target import Seq2seqEncoder
from hftrain.methods.seq2seq.target_losses import TargetLosses, pad_both_sides
from hftrain.models.layer_drop import keep_every_layer
from hftrain.models.load import load_model_config
from hftrain.packed.packing import padded_groups
from hftrain.prediction.outputs import DEFAULT_NEW_TOKENS
from hftrain.records import Example
from hftrain.traits import MemoryUse, StartingPoint

__all__ = ["Seq2seqEncoder", "SourceTargetTrainer"]

# They were pretrained in bf16, and have activations beyond float16's range.
_OVERFLOW_IN_FP16 = ("t5", "mt5", "umt5", "longt5", "switch_transformers", "t5gemma", "t5gemma2")
_SPARE_PADDING = 1.25  # Of the token budget. Another pass would cost more than this much padding.
_CPU_TOKENS = 2560  # Each token meets only half of the layers, so shorter passes would make small products.


class SourceTargetTrainer(StepTrainer):
    starting_point = StartingPoint(rate=1.5e-4, epochs=3)
    evaluation_repeats = ignores_padding = True
    target_losses: TargetLosses

    def __init__(
        self,
        max_target_length: PositiveInt | None = None,
        source_language: str | None = None,
        target_language: str | None = None,
        **kwargs: Any,
    ) -> None:
        """The options are checked by this signature, and used by the encoder."""
        super().__init__(**kwargs)
        if self.args.fp16:  # An old GPU gets it without being asked.
            _refuse_fp16(self.model.config)
        _freeze_fixed_positions(self.model)
        if self.args.world_size > 1:
            keep_every_layer(self.model)
        self._first_token = decoder_start(self.model, self.processing_class)[0]

    @classmethod
    def check_config(cls, config: Config) -> None:
        if (config.args.get("fp16") or config.model.dtype == "float16") and not config.model.target:
            _refuse_fp16(load_model_config(config.model))
        if config.args.get("neftune_noise_alpha"):
            raise UserError(
                "transformers adds NEFTune's noise to a layer that most encoder-decoders never call, so it would do "
                "nothing. Remove args.neftune_noise_alpha."
            )
        is_fsdp = engine_name(config.args) == "fsdp"
        if is_fsdp and not config.model.target and _claims_a_false_tie(load_model_config(config.model)):
            raise UserError(
                f"FSDP would put the embeddings of {config.model.name} in place of its output head. Launch with "
                "accelerate_configs/deepspeed_zero3.yaml or ddp.yaml."
            )

    @classmethod
    def memory_use(cls, config: Config, args: Any) -> MemoryUse:
        lean = config.packing.enabled and not args.torch_compile
        return MemoryUse(head="lean", cpu_tokens=_CPU_TOKENS) if lean else MemoryUse()

    def prepare(self) -> None:
        super().prepare()
        config = self.run_config
        self.target_losses = TargetLosses.checked(self, config.packing.enabled, self._first_token)
        if not self._only_evaluates:
            limit = config.evaluation.max_new_tokens or DEFAULT_NEW_TOKENS
            save_greedy_settings(self.target_losses.module, self.processing_class, limit)

    def count(self, examples: Sequence[Example]) -> int:
        return sum(len(example["labels"]) for example in examples)

    def split(self, examples: Sequence[Example]) -> list[list[Any]]:
        lengths = [(len(example["input_ids"]), len(example["labels"])) for example in examples]
        shares = padded_groups(list(map(sum, lengths)), self.limits, self.args.world_size)
        limits = self.limits
        most = limits.tokens * _SPARE_PADDING if limits.counts_padding else limits.tokens + limits.padding
        return [[part for group in share for part in _within(group, lengths, most)] for share in shares]

    def collate(self, examples: Sequence[Example], part: list[int] | None) -> MicroBatch:
        chosen = [examples[index] for index in part or [0]]
        inputs = pad_both_sides(chosen, self._first_token, self.processing_class.pad_token_id)
        owners = np.repeat(part or [0], [len(example["labels"]) for example in chosen])
        return MicroBatch(self._prepare_inputs(inputs), len(part or []), list(owners))

    def summed_loss(self, model: nn.Module, batch: MicroBatch) -> Tensor:
        losses = self.target_losses(model, batch.inputs, self.args.label_smoothing_factor if model.training else 0.0)
        if not batch.size:
            return losses.sum() * 0
        self.note_losses(batch.indices, losses)
        return losses.sum()


def _within(group: list[int], lengths: list[tuple[int, int]], tokens: float) -> Iterator[list[int]]:
    """Each side is padded to its own longest. If that overfills a pass, long sources are parted from long targets."""
    if len(group) == 1 or len(group) * sum(map(max, zip(*(lengths[index] for index in group), strict=True))) <= tokens:
        yield group
        return
    by_source = sorted(group, key=lambda index: lengths[index][0] - lengths[index][1])
    yield from _within(by_source[: len(group) // 2], lengths, tokens)
    yield from _within(by_source[len(group) // 2 :], lengths, tokens)


def _refuse_fp16(model_config: Any) -> None:
    if model_config.model_type in _OVERFLOW_IN_FP16:
        raise UserError(
            f"A {model_config.model_type} model overflows in float16. Set model.dtype=float32 without args.fp16, or "
            "use bf16 on a device that has it."
        )


def _claims_a_false_tie(model_config: Any) -> bool:
    """Since its version 1.1, T5 has a head of its own. transformers calls it tied, and FSDP ties it again."""
    is_later_t5 = model_config.model_type in ("mt5", "umt5") or not getattr(model_config, "scale_decoder_outputs", True)
    return is_later_t5 and model_config.tie_word_embeddings


def _freeze_fixed_positions(model: nn.Module) -> None:
    """Loading makes the sinusoids of Marian and Pegasus trainable. Marian's are never saved, so a change is lost."""
    for module in model.modules():
        if type(module).__name__.endswith("SinusoidalPositionalEmbedding"):
            module.requires_grad_(False)
