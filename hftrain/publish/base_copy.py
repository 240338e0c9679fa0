"""A copy of the base model beside an adapter that transformers could not load onto the original.

`pipeline` and the Auto classes build the base model from its own config, and never resize it. But in a local folder
that has a config.json beside the adapter, they take the base model, its config and its stop ids from that folder.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hftrain.config.schema import ModelConfig
from hftrain.console import log
from hftrain.models.kinds import ModelKind
from hftrain.models.source import CONFIG_CHANGES, make_config_loadable, model_file, model_json
from hftrain.models.vision_language import picture_settings, processor_files
from hftrain.publish.model_files import read_json, remove_local_paths
from hftrain.publish.verify import load_tokenizer, stop_ids

BASE_WEIGHTS = "base_model.safetensors"
"""Not model.safetensors: a program that knows nothing of adapters would serve that, untrained, without a word."""
_STEER_GENERATION = (
    *("decoder_start_token_id", "forced_bos_token_id", "language"),
    *("num_beams", "min_length", "no_repeat_ngram_size"),
)


def add_base_if_needed(folder: Path, kind: ModelKind, trust: bool) -> None:
    from hftrain.models.load import grow_embeddings, load_weights, trained_config
    from hftrain.models.quantised import is_prequantised

    adapter = read_json(folder / "adapter_config.json")
    if not adapter:
        return
    model_config = trained_config(str(folder), kind, trust)
    vocabulary = len(load_tokenizer(folder, trust) or ())
    reason = _why_needed(folder, adapter, model_config.get_text_config(), vocabulary)
    if not reason and kind.sees_pictures and _processor_differs(folder, adapter, trust):
        reason = "The processor or its chat template has changed"
    if not reason:
        return
    log.info("%s, so a copy of the base model goes beside the adapter, for transformers to load.", reason)
    options = {"config": model_config, "dtype": "auto", "trust_remote_code": trust, "ignore_mismatched_sizes": True}
    model = load_weights(adapter["base_model_name_or_path"], kind, adapter.get("revision"), **options)
    grow_embeddings(model, vocabulary)
    _load_saved_layers(model, folder)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        # transformers cannot give quantised weights that it has loaded their original names back.
        model.save_pretrained(scratch, max_shard_size=2**62, save_original_format=not is_prequantised(model_config))
        Path(scratch, "model.safetensors").rename(folder / BASE_WEIGHTS)
        for path in Path(scratch).glob("*.py"):
            path.replace(folder / path.name)
        settings = read_json(Path(scratch, "config.json")) | {"transformers_weights": BASE_WEIGHTS}
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    shutil.copymode(folder / "config.json", folder / BASE_WEIGHTS)
    remove_local_paths(folder)
    make_config_loadable(folder)


def _why_needed(folder: Path, adapter: dict[str, Any], text_config: Any, vocabulary: int) -> str:
    trains_embeddings = adapter.get("trainable_token_indices") or adapter.get("modules_to_save")
    if trains_embeddings and vocabulary > getattr(text_config, "vocab_size", vocabulary):
        return "The vocabulary has grown"
    if (folder / CONFIG_CHANGES).is_file() or (folder / "config.json").is_file():
        return "The model's config has changed"
    generation = model_json(adapter["base_model_name_or_path"], "generation_config.json", adapter.get("revision"))
    known = generation.get("eos_token_id", getattr(text_config, "eos_token_id", None))
    if trains_embeddings and set(stop_ids(folder)) - {*(known if type(known) is list else [known])}:
        return "The model has a new stop token"
    saved = read_json(folder / "generation_config.json")
    generation = generation or text_config.to_dict() | model_json(adapter["base_model_name_or_path"], "config.json")
    if any(name in saved and saved[name] != generation.get(name) for name in _STEER_GENERATION):
        return "The generation settings have changed"
    return ""


def _processor_differs(folder: Path, adapter: dict[str, Any], trust: bool) -> bool:
    base, revision = adapter["base_model_name_or_path"], adapter.get("revision")
    templates = (
        model_json(base, "chat_template.json", revision).get("chat_template"),
        model_file(base, "chat_template.jinja", revision).decode(),
        model_json(base, "tokenizer_config.json", revision).get("chat_template"),
    )
    files = [
        processor_files(ModelConfig(name=name, revision=at)) for name, at in ((str(folder), None), (base, revision))
    ]
    return (
        picture_settings(files[0]) != picture_settings(files[1])
        or load_tokenizer(folder, trust).chat_template not in templates
    )


def _load_saved_layers(model: Any, folder: Path) -> None:
    """PEFT saves grown embeddings whole, and transformers loads only the rows that were trained."""
    from peft import load_peft_weights

    saved = {
        name.removeprefix("base_model.model.").replace(".token_adapter", "").replace(".base_layer", ""): weight
        for name, weight in load_peft_weights(str(folder), device="cpu").items()
        if ".base_layer." in name
    }
    model.load_state_dict(saved, strict=False)
