"""The frozen model that is learnt from. It gives hidden states, so that its logits can be made a few at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor, nn

from hftrain.config.schema import Config, ModelConfig
from hftrain.console import log
from hftrain.data.tokenizer import load_tokenizer
from hftrain.devices.engine import engine_name
from hftrain.devices.patches import outside_zero3
from hftrain.errors import UserError
from hftrain.generation.sampling import without_dropout
from hftrain.kernels.layers import FastLayers
from hftrain.kernels.products import compute_dtype, product
from hftrain.models.kinds import CausalLm
from hftrain.models.load import context_length, load_model_config, load_saved, weights_source
from hftrain.models.merging import merged
from hftrain.models.source import adapter_config, resolve_model
from hftrain.packed.forward import Forward
from hftrain.packed.layouts import Batch, PackedRow
from hftrain.runs.exported import check_weights

_PLAIN_STARTS = (True, False, "gaussian")


def check_teacher(config: Config) -> None:
    if not (name := config.trainer.options.get("teacher")):
        raise UserError("method=distill needs trainer.teacher: the model or the run to learn from.")
    settings = _settings(config)
    try:
        check_weights(name)
        if problem := CausalLm().why_unfit(load_model_config(settings)):
            raise UserError(f"{name} {problem}. Name a causal language model.")
        vocabulary = load_tokenizer(settings).tokenizer.get_vocab()
    except UserError as error:
        words = str(error).removeprefix("model.name: ").replace("model.name and model.revision", "the name")
        raise UserError(f"trainer.teacher: {words}") from error
    own = load_tokenizer(config.model, config.tokenizer).tokenizer.get_vocab()
    if vocabulary.items() < own.items():
        raise UserError(
            f"trainer.teacher: {name} lacks some of the student's tokens, such as {min(own.keys() - vocabulary)}. Do "
            "without the model.new_tokens or model.chat_template that adds them, or train the teacher with them first."
        )
    if vocabulary != own:
        raise UserError(
            f"trainer.teacher: {name} has another tokenizer than the student, so their predictions cannot be compared. "
            "Choose one of the student's family, or let it answer with 'hftrain predict', and train on that with sft."
        )


def is_the_students_base(config: Config) -> bool:
    """The student with its adapter turned off is then the teacher. Sharded weights cannot be read that way."""
    model = config.model
    if config.peft.name == "none" or model.target or model.config or engine_name(config.args) in ("deepspeed", "fsdp"):
        return False
    base, revision, adapter = weights_source(str(model.name), model.revision)
    lora = adapter_config(adapter, model.revision) if adapter else config.peft.options
    changes_its_base = lora.get("bias", "none") != "none" or lora.get("init_lora_weights", True) not in _PLAIN_STARTS
    return revision is None and not changes_its_base and is_teacher(config, base)


def is_teacher(config: Config, name: str) -> bool:
    return len({Path(resolve_model(each)).resolve() for each in (name, config.trainer.options["teacher"])}) == 1


def check_context(config: Config, longest: int) -> None:
    settings = _settings(config)
    if (context := context_length(load_model_config(settings))) and longest > context:
        raise UserError(
            f"trainer.teacher: {settings.name} has a context of {context} tokens, and an example may have {longest}. "
            "Lower data.max_length, or trainer.max_new_tokens if the student samples."
        )


def load_teacher(config: Config, student: Any, args: Any) -> Any:
    """The student itself, if that will do. Otherwise every device holds all of the teacher."""
    if isinstance(student, peft.PeftModel) and is_the_students_base(config):
        log.info("Teacher    the student's own base model, so its weights are loaded once")
        return student
    settings, dtype = _settings(config), torch.bfloat16 if args.bf16 else torch.float32
    with outside_zero3(), torch.random.fork_rng(devices=[]):
        model = load_saved(str(settings.name), CausalLm(), settings, dtype=dtype)
    return merged(model).requires_grad_(False).to(args.device)


def _settings(config: Config) -> ModelConfig:
    return ModelConfig(name=config.trainer.options["teacher"], trust_remote_code=config.model.trust_remote_code)


@dataclass
class Teacher:
    forward: Forward
    layers: FastLayers
    is_student: bool

    def hidden_states(self, batches: Sequence[Batch]) -> Iterator[tuple[Batch, Tensor]]:
        """Those that predict each target, for these batches and their trunks."""
        for batch in batches:
            trunk = batch.trunk if isinstance(batch, PackedRow) else None
            for each in [trunk, batch] if trunk and not trunk.states else [batch]:
                sources = self.forward.tensor(each.sources)
                with self.forward.head_replaced(lambda hidden, _, sources=sources: hidden[sources]):  # type: ignore[misc]
                    states = self.forward.call(self.forward.module, each)["logits"][0]
                yield each, states
            if isinstance(batch, PackedRow) and batch.trunk and batch.ends_trunk:
                batch.trunk.states = {}  # For the student's.

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.forward.transform
        head = self.head
        dtype = compute_dtype(head.weight)
        with torch.no_grad():
            logits = product(hidden.to(dtype), head.weight.to(dtype)).float()
            return self.forward.transform(logits if head.bias is None else logits.add_(head.bias))

    @property
    def head(self) -> Any:
        """Without what an adapter has put around it."""
        head = self.forward.module.get_output_embeddings()
        return getattr(head, "original_module", None) or getattr(head, "base_layer", head)

    @property
    def has_usual_head(self) -> bool:
        return self.forward.transform is not None and type(self.head) is nn.Linear

    @contextmanager
    def in_use(self) -> Iterator[None]:
        model = self.forward.module
        with (
            torch.no_grad(),
            model.disable_adapter() if self.is_student else nullcontext(),
            without_dropout(model),
            self.forward.attention(),
            self.layers.in_use(),
        ):
            yield
