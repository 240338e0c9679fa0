"""Load a model's config and weights, from a full model or an adapter."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub.utils
import safetensors.torch
import torch
import transformers
from accelerate.utils import patch_environment

from hftrain.config.groups import choices, method_file
from hftrain.config.schema import MethodConfig, ModelConfig
from hftrain.config.section import Target
from hftrain.config.targets import bind
from hftrain.console import console, is_main_process, log
from hftrain.devices.engine import RANK_0_LOADS
from hftrain.errors import UserError, did_you_mean
from hftrain.models.kinds import ModelKind, is_encoder, kind_of
from hftrain.models.quantised import can_quantise, dequantised, is_prequantised, keep_differentiable, qlora_settings
from hftrain.models.source import (
    ADAPTER_CONFIG,
    CONFIG_CHANGES,
    adapter_config,
    model_json,
    resolve_model,
    settings_folder,
)
from hftrain.shortcuts import asked_once


def hide_library_progress() -> None:
    """Keep only the bars of downloads, which can be long, and only on a terminal."""
    transformers.logging.disable_progress_bar()
    if console.is_terminal and is_main_process():
        huggingface_hub.utils.enable_progress_bars()


@contextmanager
def loading(name: str) -> Iterator[None]:
    hide_library_progress()
    try:
        yield
    except ImportError as error:
        raise UserError(f"Cannot load the model '{name}': {str(error).strip()}") from error
    except (OSError, ValueError) as error:
        hint = "Add model.trust_remote_code=true if you trust it." if "trust_remote_code" in str(error) else ""
        raise UserError(
            f"Cannot load the model '{name}': {str(error).strip().splitlines()[0]} "
            + (hint or "Check model.name and model.revision; a private or gated model needs 'hf auth login'.")
        ) from error


def weights_source(name: str, revision: str | None) -> tuple[str, str | None, str | None]:
    """The full model's name and revision, and the adapter on top of it, if any."""
    name = resolve_model(name)
    with loading(name):
        adapter = adapter_config(name, revision)
    return (adapter["base_model_name_or_path"], adapter.get("revision"), name) if adapter else (name, revision, None)


def load_model_config(settings: ModelConfig) -> Any:
    """The config of `model.name`, with the user's changes. It loads no weights."""
    model_config = _saved_config(str(settings.name), settings.revision, settings.trust_remote_code)
    _apply(settings.config, model_config, "model.config.")
    return model_config


def check_model_fits(method: MethodConfig, settings: ModelConfig) -> Any:
    """The model's config, if it suits the method. None for `model._target_`."""
    if settings.target:
        return None
    kind = kind_of(method.model)
    if not (problem := kind.why_unfit(model_config := load_model_config(settings))):
        return model_config
    kinds = {name: (method_file(name).get("method") or {}).get("model", "causal_lm") for name in choices("method")}
    # A kind with a dotted path is left out, since asking it would import other methods' code.
    fitting = [name for name, own in kinds.items() if "." not in own and not kind_of(own).why_unfit(model_config)]
    hint = f" It suits {', '.join(f'method={name}' for name in fitting)}." if fitting else ""
    raise UserError(
        f"method={method.name} needs {kind.description}, but {settings.name} {problem}. "
        f"Change model.name or method.{hint}"
    )


@asked_once
def _saved_config(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    """For an adapter: its base model's config, as it was when the adapter was trained."""
    base, base_revision, adapter = weights_source(name, revision)
    with loading(base):
        saved = transformers.AutoConfig.from_pretrained(
            base, revision=base_revision, trust_remote_code=trust_remote_code
        )
        _apply(model_json(adapter, CONFIG_CHANGES, revision) if adapter else {}, saved, f"{CONFIG_CHANGES}: ")
    return saved


def _apply(changes: dict[str, Any], model_config: Any, prefix: str) -> None:
    for name, value in changes.items():
        if not hasattr(model_config, name):
            hint = did_you_mean(name, model_config.to_dict(), prefix)
            raise UserError(f"{prefix}{name} is not a setting of {model_config.model_type} models.{hint}")
        current = getattr(model_config, name)
        if isinstance(value, dict) and isinstance(current, transformers.PreTrainedConfig):
            _apply(value, current, f"{prefix}{name}.")
        else:
            setattr(model_config, name, current | value if type(current) is type(value) is dict else value)


def context_length(model_config: Any) -> int | None:
    if model_config is None:
        return None
    text_config = model_config.get_text_config()
    positions = getattr(text_config, "max_position_embeddings", None)
    # RoBERTa and its kin count positions from two, so 514 embeddings are for 512 tokens.
    return positions - 2 if positions and positions % 8 == 2 and is_encoder(text_config) else positions


def load_weights(
    name: str,
    kind: ModelKind,
    revision: str | None = None,
    trainable: bool = False,
    dequantise: bool = False,
    **options: Any,
) -> Any:
    """A full model, or a PeftModel on its base, with the generation config that was saved beside the weights."""
    # It imports PEFT, which reading a config does without.
    from hftrain.devices.patches import comparing_whole_weights, forget_unused_renamings

    base, base_revision, adapter = weights_source(name, revision)
    if is_prequantised(options.get("config")):  # transformers would choose a GPU.
        options.setdefault("device_map", "cpu")
    # Told that rank 0 loads, transformers leaves other ranks' new weights unset, even in a model that FSDP never sends.
    with loading(base), patch_environment(**{RANK_0_LOADS: False}), comparing_whole_weights():
        model, report = _class_under(adapter, revision, kind).from_pretrained(
            base, revision=base_revision, output_loading_info=True, **options
        )
    forget_unused_renamings(model)
    keep_differentiable(model)
    if dequantise:
        model = dequantised(model, base)
    if kind.generates:  # Other kinds may get new layers.
        _check_loaded(model, base, report["missing_keys"])
    if trainable:
        new_weights = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        kind.start_head(model, new_weights)
        brings_a_head = adapter and adapter_config(adapter, revision).get("task_type") != "CAUSAL_LM"
        model.new_weights = set() if brings_a_head else new_weights
    if adapter:
        model = _with_adapter(model, kind, adapter, revision, trainable)
    if trainable:
        with loading(name):
            kind.continue_head(model, model_json(settings_folder(adapter or base), "config.json", revision))
    return model


def _class_under(adapter: str | None, revision: str | None, kind: ModelKind) -> Any:
    """An adapter of a whole vision-language model does not fit a class for its text half, such as Qwen3.5's."""
    made_for = (
        (adapter_config(adapter, revision).get("auto_mapping") or {}).get("base_model_class") if adapter else None
    )
    whole = transformers.AutoModelForImageTextToText
    return (
        whole if kind.continues_text and made_for in whole._model_mapping._model_mapping.values() else kind.model_class
    )


def _with_adapter(model: Any, kind: ModelKind, adapter: str, revision: str | None, trainable: bool) -> Any:
    import peft

    with loading(adapter):
        if not kind.generates or "vision_config" in _base_settings(adapter, revision):
            _check_layer_names(model, adapter, revision)
        kind.before_adapter(model, adapter, revision)
        if model_json(adapter, "tokenizer_config.json", revision):
            grow_embeddings(model, len(transformers.AutoTokenizer.from_pretrained(adapter, revision=revision)))
        if model.can_generate() and (settings := model_json(adapter, "generation_config.json", revision)):
            model.generation_config = transformers.GenerationConfig.from_dict(settings)
        if trainable and kind.new_head:
            return _with_new_head(model, kind, adapter, revision)
        return peft.PeftModel.from_pretrained(model, adapter, revision=revision, is_trainable=trainable)


def _base_settings(adapter: str, revision: str | None) -> dict[str, Any]:
    base, base_revision, _ = weights_source(adapter, revision)
    return model_json(base, "config.json", base_revision)


def _check_layer_names(model: Any, adapter: str, revision: str | None) -> None:
    """A model with a head or a vision tower names its layers otherwise than one without. PEFT skips unknown names."""
    from peft import load_peft_weights

    saved = [name for name in load_peft_weights(adapter, device="cpu", revision=revision) if ".lora_" in name]
    adapted = {name.removeprefix("base_model.model.").partition(".lora_")[0] for name in saved}
    if adapted and adapted.isdisjoint(name for name, _ in model.named_modules()):
        raise UserError(
            f"{adapter} is an adapter for another task: {type(model).__name__} has none of its layers, such as "
            f"{min(adapted)}. Merge it with 'hftrain export', and name the result."
        )


def _check_loaded(model: Any, name: str, missing: Collection[str]) -> None:
    """transformers fills the weights that it does not find with random numbers."""
    if len(missing) >= len(list(model.parameters())):
        raise UserError(
            f"transformers' {type(model).__name__} finds none of its weights in {name}, so the model would be random. "
            "Change model.name."
        )
    if missing:
        log.warning("%s lacks %d weights, such as %s, so they are random.", name, len(missing), min(missing))


def _with_new_head(model: Any, kind: ModelKind, adapter: str, revision: str | None) -> Any:
    """A classifier on an adapter that may have been trained with another head: a language model's, or other labels'."""
    import peft

    settings = peft.PeftConfig.from_pretrained(adapter, revision=revision)
    settings.task_type, settings.inference_mode = kind.peft_task, False
    settings.modules_to_save = sorted({*(settings.modules_to_save or []), *kind.head_modules(model)})
    if isinstance(tokens := getattr(settings, "trainable_token_indices", None), dict):
        layers = dict(model.named_modules())
        settings.trainable_token_indices = {name: ids for name, ids in tokens.items() if name in layers}
    model = peft.get_peft_model(model, settings)
    weights = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    for name, saved in peft.load_peft_weights(adapter, device="cpu", revision=revision).items():
        if name not in weights or weights[name].shape == saved.shape:
            weights[name] = saved
    peft.set_peft_model_state_dict(model, weights)
    return model


def load_saved(name: str | Path, kind: ModelKind, settings: ModelConfig, **options: Any) -> Any:
    """The one loader of trained models: in eval mode, on the CPU and in float32 unless `options` say otherwise.

    `name` is a folder, a run or a Hub id. `settings` tells how it was built, and `options` go to `from_pretrained`.
    """
    if settings.target:
        return _load_own_module(Path(name), settings).eval()
    revision = settings.revision if name == settings.name else None
    name = resolve_model(str(name))
    saved = trained_config(name, kind, settings.trust_remote_code, revision)
    _apply(settings.config, saved, "model.config.")
    options = {"config": saved, "dtype": torch.float32, "trust_remote_code": settings.trust_remote_code} | options
    if kind.new_head and adapter_config(name, revision):  # The adapter replaces a head that has other labels.
        options["ignore_mismatched_sizes"] = True
    return load_weights(name, kind, revision, **options).eval()


def load_for_inference(
    name: str | Path, kind: ModelKind, settings: ModelConfig, device: Any = None, qlora: bool = False
) -> Any:
    """The same on the best device. Without `model.dtype`, it is float32 on a CPU and as saved elsewhere.

    `qlora` puts the base model in 4 bits, as it was in training.
    """
    device = torch.device(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
    dtype = "float32" if settings.dtype == "auto" and device.type == "cpu" else settings.dtype
    if settings.target:
        return load_saved(name, kind, settings).to(device)
    options = {"dtype": dtype, "device_map": {"": "cpu" if device.type == "cpu" else device}}
    if qlora and can_quantise():
        revision = settings.revision if name == settings.name else None
        saved = _saved_config(str(name), revision, settings.trust_remote_code).dtype or torch.float32
        options["quantization_config"] = qlora_settings(saved if dtype == "auto" else getattr(torch, dtype), kind)
    elif qlora:
        log.warning("The adapter was trained on 4-bit weights, but gets the original ones without the qlora extra.")
    return load_saved(name, kind, settings, **options)


def own_module(settings: ModelConfig) -> Any:
    """A new one of what `model._target_` builds."""
    return bind(Target(_target_=str(settings.target), **settings.options), "model")()


def _load_own_module(folder: Path, settings: ModelConfig) -> Any:
    from peft import PeftModel

    model = own_module(settings)
    if (folder / ADAPTER_CONFIG).is_file():
        keep_differentiable(model)  # The inference kernel would also round otherwise than training did.
        return PeftModel.from_pretrained(model, str(folder))
    if isinstance(model, transformers.PreTrainedModel):
        return type(model).from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    safetensors.torch.load_model(model, folder / "model.safetensors")
    return model


def trained_config(name: str, kind: ModelKind, trust_remote_code: bool, revision: str | None = None) -> Any:
    """For an adapter, the config to load its base model with: as it was trained, but before the vocabulary grew."""
    name = settings_folder(name)
    saved = _saved_config(name, revision, trust_remote_code)
    with loading(name):
        if not (kind.new_head and adapter_config(name, revision) and model_json(name, "config.json", revision)):
            return saved
        labelled = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
    vars(labelled).pop("transformers_weights", None)  # It names a file beside the adapter, which the base has not.
    if not hasattr(saved, "quantization_config"):  # QLoRA's, which would say that the base's files are in 4 bits.
        vars(labelled).pop("quantization_config", None)
    if hasattr(saved.get_text_config(), "vocab_size"):
        labelled.get_text_config().vocab_size = saved.get_text_config().vocab_size
    return labelled


def use_padding_token(model: Any, tokenizer: Any) -> None:
    """A decoder with a new head finds the end of a text by the padding token, which its config may lack."""
    if tokenizer is not None and not model.can_generate():
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id


def embedding_rows(model: Any) -> int:
    weight = model.get_input_embeddings().weight
    return getattr(weight, "ds_shape", weight.shape)[0]


@contextmanager
def _own_head_kept(model: Any) -> Iterator[None]:
    """Flan-T5's and mT5's configs claim a tied head, so resizing would put the embeddings in place of their own."""
    config, head = model.config, model.get_output_embeddings()
    is_apart = head is not None and head.weight is not model.get_input_embeddings().weight
    if claims_tie := is_apart and getattr(config, "tie_word_embeddings", False):
        config.tie_word_embeddings = False
    yield
    if claims_tie:
        config.tie_word_embeddings = True


def grow_embeddings(model: Any, vocabulary: int) -> None:
    takes_media = getattr(model, "main_input_name", "") in ("pixel_values", "input_values", "input_features")
    if takes_media or vocabulary <= (rows := embedding_rows(model)):
        return
    with _own_head_kept(model):
        model.resize_token_embeddings(vocabulary, mean_resizing=not model.get_input_embeddings().weight.is_meta)
    # DeepSeek-V4 chooses experts from a table with a row for each token. New tokens borrow the first rows.
    for module in model.modules():
        for name, table in list(module.named_buffers(recurse=False)):
            if table.dim() == 2 and len(table) == rows and table.dtype == torch.long:
                setattr(module, name, table[torch.arange(vocabulary, device=table.device) % rows])
