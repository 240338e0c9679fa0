"""Load a model's config and weights, from a full model or an adapter."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub.utils
import torch
import transformers

from hftrain.config.schema import Config, ModelConfig
from hftrain.console import console, is_main_process, log
from hftrain.errors import UserError, did_you_mean
from hftrain.models.source import CONFIG_CHANGES, KINDS, adapter_config, model_json, resolve_model

# Chat models that also take images or audio, such as Gemma 3, are not here: they are language models on text alone.
_SPEECH_FAMILIES = ("whisper", "musicgen", "musicgen_melody", "moshi", "moss_transcribe_diarize")
_IMAGE_FAMILIES = ("trocr", "git", "got_ocr2", "vision-encoder-decoder")
_DRAFT_FAMILIES = ("gemma4_assistant", "gemma4_unified_assistant")


def auto_class(kind: str) -> Any:
    return getattr(transformers, KINDS[kind][0])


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


def load_model_config(config: Config) -> Any:
    """The config of `model.name`, checked against the method. It loads no weights."""
    settings = config.model
    model_config = _saved_config(str(settings.name), settings.revision, settings.trust_remote_code)
    _apply(settings.config, model_config, "model.config.")
    kind = config.method.model
    if kind == "causal_lm" and (needs := _other_input(model_config)):
        raise UserError(
            f"method={config.method.name} needs {KINDS[kind][2]}, but {settings.name} ({model_config.model_type}) "
            f"{needs}. Change model.name."
        )
    known = type(model_config) in auto_class(kind)._model_mapping or KINDS[kind][0] in getattr(
        model_config, "auto_map", {}
    )
    # BERT and its kin load as causal models too, but see the tokens that they are asked to predict.
    if not known or (
        kind == "causal_lm" and is_encoder(model_config) and not getattr(model_config, "is_decoder", False)
    ):
        raise UserError(
            f"method={config.method.name} needs {KINDS[kind][2]}, but {settings.name} is a "
            f"{model_config.model_type} model. Change model.name or method."
        )
    return model_config


def _other_input(model_config: Any) -> str:
    """Why a model is no language model on its own, though transformers may have a causal class for its decoder."""
    family = model_config.model_type
    if family in _SPEECH_FAMILIES:
        return "is a speech or music model, and would be trained with no audio"
    if family in _IMAGE_FAMILIES:
        return "describes or reads images, and would be trained with none"
    if family in _DRAFT_FAMILIES:
        return "drafts tokens from another model's hidden states, and cannot run alone"
    # A decoder that was saved alone says that it is one.
    if getattr(model_config, "is_encoder_decoder", False) and not getattr(model_config, "is_decoder", False):
        return "is an encoder-decoder model, and its decoder would be trained without the encoder"
    return ""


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


def context_length(config: Config) -> int | None:
    if config.model.target:
        return None
    text_config = load_model_config(config).get_text_config()
    positions = getattr(text_config, "max_position_embeddings", None)
    # RoBERTa and its kin count positions from two, so 514 embeddings are for 512 tokens.
    return positions - 2 if positions and positions % 8 == 2 and is_encoder(text_config) else positions


def is_encoder(model_config: Any) -> bool:
    return type(model_config) in auto_class("masked_lm")._model_mapping


def load_weights(name: str, kind: str, revision: str | None = None, trainable: bool = False, **options: Any) -> Any:
    """A full model, or a PeftModel on its base, with the generation config that was saved beside the weights."""
    base, base_revision, adapter = weights_source(name, revision)
    with loading(base):
        model, report = auto_class(kind).from_pretrained(
            base, revision=base_revision, output_loading_info=True, **options
        )
    if kind == "causal_lm":  # Other kinds get a new head.
        _check_loaded(model, base, report["missing_keys"])
    if adapter is None:
        return model
    import peft

    with loading(adapter):
        if model_json(adapter, "tokenizer_config.json", revision):
            grow_embeddings(model, len(transformers.AutoTokenizer.from_pretrained(adapter, revision=revision)))
        if model.can_generate() and (settings := model_json(adapter, "generation_config.json", revision)):
            model.generation_config = transformers.GenerationConfig.from_dict(settings)
        if trainable and kind == "sequence_classification":
            return _with_new_head(model, adapter, revision)
        return peft.PeftModel.from_pretrained(model, adapter, revision=revision, is_trainable=trainable)


def _check_loaded(model: Any, name: str, missing: Collection[str]) -> None:
    """transformers fills the weights that it does not find with random numbers."""
    if len(missing) >= len(list(model.parameters())):
        raise UserError(
            f"transformers' {type(model).__name__} finds none of its weights in {name}, so the model would be random. "
            "Change model.name."
        )
    if missing:
        log.warning("%s lacks %d weights, such as %s, so they are random.", name, len(missing), min(missing))


def head_modules(model: Any) -> list[str]:
    """What a classifier must save beside the layers that PEFT knows of. A pooler is random if the base has none."""
    return ["pooler"] if any(name.endswith("pooler") for name, _ in model.named_modules()) else []


def _with_new_head(model: Any, adapter: str, revision: str | None) -> Any:
    """A classifier on an adapter that may have been trained with another head: a language model's, or other labels'."""
    import peft

    settings = peft.PeftConfig.from_pretrained(adapter, revision=revision)
    settings.task_type, settings.inference_mode = "SEQ_CLS", False
    settings.modules_to_save = sorted({*(settings.modules_to_save or []), *head_modules(model)})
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


def load_trained(
    name: str | Path,
    kind: str = "causal_lm",
    trust_remote_code: bool = False,
    revision: str | None = None,
    dtype: Any = None,
) -> Any:
    """A model to evaluate or export: on the CPU, in eval mode and, unless told otherwise, in float32."""
    name = resolve_model(str(name))
    saved = trained_config(name, kind, trust_remote_code, revision)
    options = {"config": saved, "dtype": dtype or torch.float32, "trust_remote_code": trust_remote_code}
    return load_weights(name, kind, revision, **options).eval()


def trained_config(name: str, kind: str, trust_remote_code: bool, revision: str | None = None) -> Any:
    """For an adapter, the config to load its base model with: as it was trained, but before the vocabulary grew."""
    saved = _saved_config(name, revision, trust_remote_code)
    with loading(name):
        is_classifier = kind == "sequence_classification" and adapter_config(name, revision)
        if not (is_classifier and model_json(name, "config.json", revision)):
            return saved
        labelled = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
    vars(labelled).pop("transformers_weights", None)  # It names a file beside the adapter, which the base has not.
    if hasattr(saved.get_text_config(), "vocab_size"):
        labelled.get_text_config().vocab_size = saved.get_text_config().vocab_size
    return labelled


def load_for_inference(name: str | Path, settings: ModelConfig, revision: str | None = None, device: Any = None) -> Any:
    """A causal model on the best device. Without `model.dtype`, it is float32 on a CPU and as saved elsewhere."""
    device = torch.device(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
    dtype = "float32" if settings.dtype == "auto" and device.type == "cpu" else settings.dtype
    return load_trained(name, "causal_lm", settings.trust_remote_code, revision, dtype).to(device)


def merged(model: Any) -> Any:
    """The model with its adapter, if it has one, merged into its weights."""
    if not hasattr(model, "merge_and_unload"):
        return model
    if any(hasattr(parameter, "ds_tensor") for parameter in model.parameters()):
        raise UserError("ZeRO-3 cannot merge an adapter. Run 'hftrain export RUN FOLDER' first, and name that folder.")
    base = model.get_base_model()
    owners = Counter(id(weight) for layer in base.modules() for weight in layer.parameters(recurse=False))
    adapted = [layer.get_base_layer() for layer in base.modules() if hasattr(layer, "lora_A")]
    # Layers that share a weight, as a tied head or Zamba's blocks do, each have an update of their own.
    shared = [layer for layer in adapted if owners[id(getattr(layer, "weight", None))] > 1]
    for layer in shared:
        layer.weight = torch.nn.Parameter(layer.weight.clone(), layer.weight.requires_grad)
    model = model.merge_and_unload()
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if head is not None and not head.weight.equal(embeddings.weight):
        model.config.tie_word_embeddings = False
    if any(layer is not head and layer is not embeddings for layer in shared):
        _untie(model)
    return model


def _untie(model: Any) -> None:
    """transformers has one setting for all of a model's ties."""
    model.config.tie_word_embeddings = False
    seen = set()
    for layer in model.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight in seen:
                setattr(layer, name, torch.nn.Parameter(weight.clone(), weight.requires_grad))
            seen.add(weight)


def embedding_rows(model: Any) -> int:
    weight = model.get_input_embeddings().weight
    return getattr(weight, "ds_shape", weight.shape)[0]


def grow_embeddings(model: Any, vocabulary: int) -> None:
    if vocabulary <= (rows := embedding_rows(model)):
        return
    model.resize_token_embeddings(vocabulary)
    # DeepSeek-V4 chooses experts from a table with a row for each token. New tokens borrow the first rows.
    for module in model.modules():
        for name, table in list(module.named_buffers(recurse=False)):
            if table.dim() == 2 and len(table) == rows and table.dtype == torch.long:
                setattr(module, name, table[torch.arange(vocabulary, device=table.device) % rows])
