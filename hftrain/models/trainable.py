"""Build the model that a run trains: its precision, its vocabulary and its adapter."""

import dataclasses
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from hftrain.config.schema import ModelConfig, PeftConfig
from hftrain.devices.engine import engine_name, is_sharded
from hftrain.errors import UserError, did_you_mean
from hftrain.models.kinds import ModelKind
from hftrain.models.load import (
    grow_embeddings,
    load_model_config,
    load_saved,
    load_weights,
    own_module,
    weights_source,
)
from hftrain.models.lora_targets import explained, fit_targets, leave_out, report_frozen_experts
from hftrain.models.merging import merged
from hftrain.models.placement import device_map, is_sent_weights, shapes_only
from hftrain.models.quantised import is_prequantised, keep_differentiable, qlora_settings
from hftrain.models.source import resolve_model
from hftrain.models.vision_language import vision_tower


@dataclasses.dataclass(frozen=True)
class ModelPlan:
    """All that decides the model at the start of a run."""

    kind: ModelKind
    settings: ModelConfig
    peft: PeftConfig
    head: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What the data adds to the model's config, such as a classifier's labels."""
    vocabulary: int = 0
    """How many tokens need an embedding, if some are new."""
    new_token_ids: Sequence[int] = ()
    stop_token_ids: Sequence[int] = ()

    def model_config(self) -> Any:
        model_config = load_model_config(self.settings)
        model_config.update(self.head)
        return model_config

    def dtype(self, args: Any) -> torch.dtype:
        """Trained weights stay float32 under mixed precision, since small updates vanish in 16 bits."""
        if self.settings.dtype != "auto":
            return getattr(torch, self.settings.dtype)
        if self.peft.name == "none" or not (args.bf16 or args.fp16):
            return torch.float32
        return torch.bfloat16 if args.bf16 else torch.float16

    def loading_options(self, args: Any) -> dict[str, Any]:
        """For `from_pretrained`: the precision, the device and the kernels."""
        options: dict[str, Any] = {"dtype": self.dtype(args), "device_map": device_map(args)}
        if self.settings.attn_implementation:
            options["attn_implementation"] = self.settings.attn_implementation
        if self.peft.name == "qlora":
            options["quantization_config"] = qlora_settings(self.dtype(args), self.kind, is_sharded())
        return options


def adapter_learning_rate(model_config: Any) -> float:
    """The usual 2e-4 suits a 7B model. An update moves a layer in proportion to its width, so narrow ones need more."""
    width = getattr(model_config.get_text_config(), "hidden_size", 4096) if model_config else 4096
    return round(2e-4 * min(max(4096 / width, 1), 5), 5)


def build_model(plan: ModelPlan, args: Any, weights_from: str | Path | None = None, to_train: bool = False) -> Any:
    """`weights_from` is a folder whose weights replace those of `model.name`.

    `to_train` says that the Trainer's engine will get this model, and not keep it aside as a reference.
    """
    if not plan.settings.target:
        model = _from_pretrained(plan, args, weights_from, to_train)
        _set_stop_tokens(model, plan.stop_token_ids)
        return model
    if weights_from and plan.peft.name != "none":
        raise UserError("An adapter on model._target_ cannot start from saved weights. Resume its run instead.")
    model = load_saved(weights_from, plan.kind, plan.settings) if weights_from else own_module(plan.settings)
    keep_differentiable(model)
    return add_adapter(model, plan)


def _from_pretrained(plan: ModelPlan, args: Any, weights_from: str | Path | None, to_train: bool) -> Any:
    settings, model_config = plan.settings, plan.model_config()
    options = plan.loading_options(args) | {"config": model_config, "trust_remote_code": settings.trust_remote_code}
    if plan.kind.new_head:
        options["ignore_mismatched_sizes"] = True  # A head for other labels is replaced.
    name = resolve_model(str(weights_from or settings.name))
    is_whole = Path(name, "config.json").is_file() and not Path(name, "adapter_config.json").is_file()
    if weights_from and is_whole and not plan.kind.processor_class:
        model_config.get_text_config().vocab_size = _saved_vocabulary(name, settings.trust_remote_code)
    # An adapter records its base model's name, and must find it from any working directory.
    name = str(Path(name).absolute()) if Path(name).is_dir() else name
    revision = None if weights_from else settings.revision
    if plan.peft.name != "none":
        model = load_weights(name, plan.kind, revision, True, **options)
    elif to_train and is_prequantised(model_config) and not weights_source(name, revision)[2]:
        raise UserError(
            f"{name} holds quantised weights, which cannot be trained. Add peft=lora, or name the original."
        )
    else:
        model = _load_for_full_tuning(name, revision, plan, to_train and is_sent_weights(args), **options)
    if isinstance(model, peft.PeftModel):  # It is trained further, so the result needs only the original base model.
        _check_continuable(model, plan.peft, plan.new_token_ids)
        _freeze(model, plan)
        if plan.settings.vision_tuning == "trained" and not any(
            w.requires_grad for w in (vision_tower(model) or model).parameters()
        ):
            raise UserError(
                "The adapter to start from leaves the vision tower out. Remove model.vision_tuning, or merge it with "
                "'hftrain export' and start from the result."
            )
    else:
        grow_embeddings(model, plan.vocabulary)
        model = add_adapter(model, plan)
    if plan.peft.name != "none" and model.config.model_type == "reformer":
        model.enable_input_require_grads()  # Its reversible layers have no backward pass otherwise.
    if plan.peft.name != "none" and (args.bf16 or args.fp16) and engine_name() != "deepspeed":
        for parameter in model.parameters():  # PEFT does this for LoRA's matrices, but not for modules_to_save.
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
    return model


def _load_for_full_tuning(
    name: str, revision: str | None, plan: ModelPlan, shapes_suffice: bool, **options: Any
) -> Any:
    if weights_source(name, revision)[2]:
        return merged(load_weights(name, plan.kind, revision, True, dequantise=True, **options)).requires_grad_(True)
    if (
        shapes_suffice and options["dtype"] == torch.float32
    ):  # Weights in 16 bits are mapped from their files, not copied.
        return shapes_only(name, plan.kind, revision, options)
    return load_weights(name, plan.kind, revision, True, **options)


def _freeze(model: Any, plan: ModelPlan) -> list[str]:
    frozen = plan.kind.frozen_modules(model, plan.settings)
    for name in frozen:
        model.get_submodule(name).requires_grad_(False)
    return frozen


def add_adapter(model: Any, plan: ModelPlan) -> Any:
    frozen = _freeze(model, plan)
    if plan.peft.name == "none":
        return model
    options = {"task_type": plan.kind.peft_task if plan.settings.name else None} | lora_options(plan.peft)
    if plan.kind.new_head and isinstance(model, transformers.PreTrainedModel) and plan.settings.name:
        options["modules_to_save"] = [*(options.get("modules_to_save") or []), *plan.kind.head_modules(model)]
    if plan.new_token_ids and "trainable_token_indices" not in options:
        layers = _layers_for_new_tokens(model, options.get("modules_to_save") or [])
        options["trainable_token_indices"] = {name: sorted(plan.new_token_ids) for name in layers} or None
    try:
        settings = peft.LoraConfig(**options)
        leave_out(settings, frozen)
        fit_targets(model, settings)
        adapted = peft.get_peft_model(model, settings, revision=plan.settings.revision)
    except (ValueError, TypeError, re.error) as error:
        raise UserError(f"peft: {explained(error, model)}") from error
    if options.get("target_modules") == "all-linear":
        if plan.kind.new_head and "lm_head" in (options.get("modules_to_save") or ()):
            # PEFT would take a CTC head for an adapted embedding, and fail to find the other one when it saves.
            adapted.peft_config["default"].target_modules.discard("lm_head")
        report_frozen_experts(model, settings)
    return adapted


def _layers_for_new_tokens(model: Any, trained_whole: Sequence[str]) -> list[str]:
    """The layers in which only the new tokens' rows are trained. PEFT makes a tied head follow the embeddings."""
    names = {module: name for name, module in model.named_modules()}
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [names[layer] for layer in (embeddings, head) if layer is not None]
    frozen = [name for name in layers if not name.endswith(tuple(trained_whole))]
    if head is None or head.weight is not embeddings.weight:
        return frozen
    if len(frozen) == 1:
        raise UserError(
            f"With new tokens and tied embeddings, peft.modules_to_save needs both {' and '.join(layers)}, or neither."
        )
    return frozen[:1]


def lora_options(settings: PeftConfig) -> dict[str, Any]:
    fields = {field.name: field for field in dataclasses.fields(peft.LoraConfig)}
    for name, value in settings.options.items():
        if name not in fields:
            raise UserError(f"peft.{name} is not a field of LoraConfig.{did_you_mean(name, fields, 'peft.')}")
        if type(fields[name].default) in (int, float) and type(value) not in (int, float):
            raise UserError(f"peft.{name}={value!r}: it should be a number.")
    return settings.options


def _check_continuable(model: Any, settings: PeftConfig, new_token_ids: Sequence[int]) -> None:
    saved = model.peft_config["default"]
    remedy = "merge it with 'hftrain export' and start from the result."
    for name in ("r", "lora_alpha"):
        if settings.options.get(name, getattr(saved, name)) != getattr(saved, name):
            raise UserError(
                f"The adapter to start from has {name}={getattr(saved, name)}. Set peft.{name} to that, or {remedy}"
            )
    trained = saved.trainable_token_indices or []
    trains_all = isinstance(model.get_input_embeddings(), peft.utils.ModulesToSaveWrapper)
    if not trains_all and set(new_token_ids) - set(chain(*trained.values()) if isinstance(trained, dict) else trained):
        raise UserError(f"The adapter to start from cannot learn new tokens. Keep its template and tokens, or {remedy}")


def _saved_vocabulary(folder: str, trust_remote_code: bool) -> int:
    return (
        transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        .get_text_config()
        .vocab_size
    )


def check_vocabulary(plan: ModelPlan, largest: int) -> None:
    """`largest` is the data's highest token id."""
    size = getattr(plan.model_config().get_text_config(), "vocab_size", None)
    if size and largest >= max(size, plan.vocabulary):
        raise UserError(
            f"The data has token id {largest}, but {plan.settings.name} has only {size} embeddings. Use the "
            "model's own tokenizer, or list added tokens in model.new_tokens."
        )


def _set_stop_tokens(model: Any, stop_token_ids: Sequence[int]) -> None:
    """Make generation end where the training answers end."""
    if stop_token_ids and (settings := getattr(model, "generation_config", None)):
        known = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
        settings.eos_token_id = [token for token in dict.fromkeys([*stop_token_ids, *known]) if token is not None]
