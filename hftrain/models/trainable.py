"""Build the model that a run trains: its precision, its vocabulary and its adapter."""

import dataclasses
import importlib.util
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from hftrain.config.schema import Config
from hftrain.devices.engine import engine_name, is_sharded
from hftrain.errors import UserError, did_you_mean, missing_extra
from hftrain.models.load import grow_embeddings, head_modules, load_weights, merged
from hftrain.models.lora_targets import explained, fit_targets, report_frozen_experts
from hftrain.models.source import KINDS, resolve_model


def weight_dtype(config: Config, args: Any) -> torch.dtype:
    """Trained weights stay float32 under mixed precision, since small updates vanish in 16 bits."""
    if config.model.dtype != "auto":
        return getattr(torch, config.model.dtype)
    if config.peft.name == "none" or not (args.bf16 or args.fp16):
        return torch.float32
    return torch.bfloat16 if args.bf16 else torch.float16


def adapter_learning_rate(model_config: Any) -> float:
    """The usual 2e-4 suits a 7B model. An update moves a layer in proportion to its width, so narrow ones need more."""
    width = getattr(model_config.get_text_config(), "hidden_size", 4096) if model_config else 4096
    return round(2e-4 * min(max(4096 / width, 1), 5), 5)


def load_trainable(
    config: Config, args: Any, model_config: Any, vocabulary: int, new_token_ids: Sequence[int], weights_from: Any
) -> Any:
    settings, dtype = config.model, weight_dtype(config, args)
    options = {"config": model_config, "dtype": dtype, "trust_remote_code": settings.trust_remote_code}
    if settings.attn_implementation:
        options["attn_implementation"] = settings.attn_implementation
    if config.method.model == "sequence_classification":
        options["ignore_mismatched_sizes"] = True  # A head for other labels is replaced.
    if config.peft.name == "qlora":
        options |= _quantisation(dtype, args.device)
    name = resolve_model(str(weights_from or settings.name))
    if weights_from and Path(name, "config.json").is_file() and not Path(name, "adapter_config.json").is_file():
        model_config.get_text_config().vocab_size = _saved_vocabulary(name, settings.trust_remote_code)
    # An adapter records its base model's name, and must find it from any working directory.
    name = str(Path(name).absolute()) if Path(name).is_dir() else name
    model = load_weights(name, config.method.model, None if weights_from else settings.revision, True, **options)
    if isinstance(model, peft.PeftModel) and config.peft.name == "none":
        model = merged(model).requires_grad_(True)
    if isinstance(model, peft.PeftModel):  # It is trained further, so the result needs only the original base model.
        _check_continuable(model, config, new_token_ids)
    else:
        grow_embeddings(model, vocabulary)
        model = add_adapter(model, config, new_token_ids)
    if config.peft.name != "none" and model.config.model_type == "reformer":
        model.enable_input_require_grads()  # Its reversible layers have no backward pass otherwise.
    if config.peft.name != "none" and (args.bf16 or args.fp16) and engine_name() != "deepspeed":
        for parameter in model.parameters():  # PEFT does this for LoRA's matrices, but not for modules_to_save.
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
    return model


def add_adapter(model: Any, config: Config, new_token_ids: Sequence[int]) -> Any:
    if config.peft.name == "none":
        return model
    options = {"task_type": KINDS[config.method.model][1] if config.model.name else None} | lora_options(config)
    if options["task_type"] == "SEQ_CLS":
        options["modules_to_save"] = [*(options.get("modules_to_save") or []), *head_modules(model)]
    if new_token_ids and "trainable_token_indices" not in options:
        layers = _layers_for_new_tokens(model, options.get("modules_to_save") or [])
        options["trainable_token_indices"] = {name: sorted(new_token_ids) for name in layers} or None
    try:
        settings = peft.LoraConfig(**options)
        fit_targets(model, settings)
        adapted = peft.get_peft_model(model, settings, revision=config.model.revision)
    except (ValueError, TypeError, re.error) as error:
        raise UserError(f"peft: {explained(error, model)}") from error
    if options.get("target_modules") == "all-linear":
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


def lora_options(config: Config) -> dict[str, Any]:
    fields = {field.name: field for field in dataclasses.fields(peft.LoraConfig)}
    for name, value in config.peft.options.items():
        if name not in fields:
            raise UserError(f"peft.{name} is not a field of LoraConfig.{did_you_mean(name, fields, 'peft.')}")
        if type(fields[name].default) in (int, float) and type(value) not in (int, float):
            raise UserError(f"peft.{name}={value!r}: it should be a number.")
    return config.peft.options


def _check_continuable(model: Any, config: Config, new_token_ids: Sequence[int]) -> None:
    saved = model.peft_config["default"]
    remedy = "merge it with 'hftrain export' and start from the result."
    for name in ("r", "lora_alpha"):
        if config.peft.options.get(name, getattr(saved, name)) != getattr(saved, name):
            raise UserError(
                f"The adapter to start from has {name}={getattr(saved, name)}. Set peft.{name} to that, or {remedy}"
            )
    trained = saved.trainable_token_indices or []
    trains_all = isinstance(model.get_input_embeddings(), peft.utils.ModulesToSaveWrapper)
    if not trains_all and set(new_token_ids) - set(chain(*trained.values()) if isinstance(trained, dict) else trained):
        raise UserError(f"The adapter to start from cannot learn new tokens. Keep its template and tokens, or {remedy}")


def _quantisation(dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise missing_extra("peft=qlora", "qlora")
    sharded = is_sharded()
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_storage=dtype if sharded else torch.uint8,  # Engines shard floating-point tensors only.
    )
    return {"quantization_config": settings} | ({} if sharded else {"device_map": {"": device}})


def _saved_vocabulary(folder: str, trust_remote_code: bool) -> int:
    return (
        transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        .get_text_config()
        .vocab_size
    )


def check_vocabulary(
    config: Config, model_config: Any, tokenizer: Any, summary: dict[str, Any], new_token_ids: Sequence[int]
) -> None:
    size = getattr(model_config.get_text_config(), "vocab_size", None)
    largest = summary.get("max_token_id", 0)
    if size and largest >= max(size, len(tokenizer) if new_token_ids else 0):
        raise UserError(
            f"The data has token id {largest}, but {config.model.name} has only {size} embeddings. Use the model's own "
            "tokenizer, or list added tokens in model.new_tokens."
        )


def set_stop_tokens(model: Any, stop_token_ids: Sequence[int]) -> None:
    """Make generation end where the training answers end."""
    if stop_token_ids and (settings := getattr(model, "generation_config", None)):
        known = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
        settings.eos_token_id = [token for token in dict.fromkeys([*stop_token_ids, *known]) if token is not None]
