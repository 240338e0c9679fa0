"""Reload an exported folder as its users will, and check that it is the model that was trained."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from hftrain.config.schema import Config
from hftrain.config.section import Target
from hftrain.config.targets import bind
from hftrain.errors import HftrainError
from hftrain.publish.model_files import TOKENIZER_FILES, WEIGHT_FILES, matching, read_json

if TYPE_CHECKING:
    import torch

PROBE_TEXT = "The quick brown fox asks: what is 12 + 30?\nÇa dépend, 世界."


class ExportError(HftrainError):
    """The exported model is not the trained one."""


def check_reloads(folder: Path, source: Path, config: Config) -> None:
    try:
        _check_weight_files(folder)
        (_check_own_module if config.model.target else _check_model)(folder, config)
    except Exception as error:
        raise ExportError(
            f"The model in {source} failed its check, so it was not exported: {error}\n"
            "The checkpoints are untouched; 'hftrain export CHECKPOINT DEST' exports any of them."
        ) from error


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    """The folder's tokenizer, or None if it has none."""
    from transformers import AutoTokenizer

    if not matching(folder, TOKENIZER_FILES):
        return None
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def probe_logits(model: Any, tokenizer: Any) -> "torch.Tensor":
    """The model's logits for a fixed text, followed by its last token, so that an added row counts too."""
    import torch

    ids = [*tokenizer(PROBE_TEXT)["input_ids"][:24], len(tokenizer) - 1] if tokenizer else [0, 1]
    options = {"use_cache": False} if hasattr(model, "generation_config") else {}  # As in training.
    with torch.inference_mode():
        logits = model(input_ids=torch.tensor([ids], device=model.device), **options).logits.float().cpu()
    if logits.isnan().any():
        raise ExportError("its output is NaN")
    return logits


def stop_ids(folder: Path) -> list[int]:
    found = read_json(folder / "generation_config.json").get("eos_token_id")
    return [] if found is None else [found] if isinstance(found, int) else list(found)


def _check_weight_files(folder: Path) -> None:
    from safetensors import safe_open

    if not matching(folder, WEIGHT_FILES):
        raise ExportError("it holds no weights")
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as weights:
            for name in weights.keys():  # noqa: SIM118
                tensor = weights.get_tensor(name)
                if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.isnan().any():
                    raise ExportError(f"{name} holds NaN")
                if tensor.numel() == 0 and name.endswith(("weight", "bias")):
                    raise ExportError(f"{name} is empty, as it is when sharded weights were not gathered")


def _check_own_module(folder: Path, config: Config) -> None:
    from peft import PeftModel
    from safetensors.torch import load_model

    model = bind(Target(_target_=config.model.target or "", **config.model.options), "model")()
    if (folder / "adapter_config.json").is_file():
        _check_adapter_is_loaded(PeftModel.from_pretrained(model, str(folder)), folder)
    elif (folder / "config.json").is_file():
        _reload_full_model(type(model), folder, config)
    else:
        load_model(model, folder / "model.safetensors")


def _check_model(folder: Path, config: Config) -> None:
    from hftrain.models.load import auto_class, load_trained

    kind, trust = config.method.model, config.model.trust_remote_code
    if is_adapter := (folder / "adapter_config.json").is_file():
        model = load_trained(folder, kind, trust, dtype="auto")
        _check_adapter_is_loaded(model, folder)
    else:
        model = _reload_full_model(auto_class(kind), folder, config)
    tokenizer = load_tokenizer(folder, trust)
    rows = model.get_input_embeddings().weight.shape[0]
    if any(token >= rows for token in stop_ids(folder)):
        raise ExportError(f"its stop ids {stop_ids(folder)} are not all among its {rows} tokens")
    tokenizer = tokenizer if tokenizer and len(tokenizer) <= rows else None
    logits = probe_logits(model, tokenizer)
    # A new head may have layers, such as a pooler, that are in neither the base model nor the adapter.
    if is_adapter and kind != "causal_lm":
        del model
        if not logits.allclose(probe_logits(load_trained(folder, kind, trust, dtype="auto"), tokenizer), atol=1e-5):
            raise ExportError("some of its layers are random at each load. Name them in peft.modules_to_save.")


def _reload_full_model(model_class: Any, folder: Path, config: Config) -> Any:
    model, report = model_class.from_pretrained(
        folder, trust_remote_code=config.model.trust_remote_code, output_loading_info=True
    )
    # from_pretrained fills a missing weight with random numbers, and only logs it.
    _refuse_names(report["missing_keys"], "are missing")
    _refuse_names(report["unexpected_keys"], "do not belong to the model")
    return model


def _check_adapter_is_loaded(model: Any, folder: Path) -> None:
    from peft import get_peft_model_state_dict, load_peft_weights

    saved = load_peft_weights(str(folder), device="cpu")
    needed = get_peft_model_state_dict(model, save_embedding_layers=False)
    _refuse_names(needed.keys() - saved.keys(), "are missing")
    differing = [name for name, value in needed.items() if not value.equal(saved[name].to(value.dtype))]
    _refuse_names(differing, "were not loaded")


def _refuse_names(names: Any, problem: str) -> None:
    if names:
        raise ExportError(f"{len(names)} weights {problem}, such as {min(names)}")
