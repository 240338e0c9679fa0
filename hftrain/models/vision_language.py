"""The kind of model that chats about pictures: a language model, with a vision tower that turns pixels into tokens."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from hftrain.config.schema import ModelConfig
from hftrain.models.kinds import CausalLm
from hftrain.models.source import adapter_base, model_json, resolve_model, settings_folder, write_json

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
Files = dict[str, dict[str, Any]]


class VisionLanguage(CausalLm):
    auto_class = "AutoModelForImageTextToText"
    description = "a vision-language model, such as SmolVLM, Qwen2-VL, Gemma 3 or LLaVA"
    peft_task = None
    pipeline_tag = "image-text-to-text"
    sees_pictures = used_as_pipeline = True

    def why_unfit(self, model_config: Any) -> str | None:
        has_class = type(model_config) in self.model_class._model_mapping
        if has_class and not model_config.is_encoder_decoder and picture_token_id(model_config) is not None:
            return None
        return f"is a {model_config.model_type} model"

    def start_head(self, model: Any, new_weights: Collection[str]) -> None:
        """An adapter is drawn next. Towers use up random numbers as they are built, but only under ZeRO-3."""
        import torch

        torch.manual_seed(torch.initial_seed())

    def frozen_modules(self, model: Any, settings: ModelConfig) -> list[str]:
        """A tower for sound is never given any."""
        towers = [_tower(model, "audio"), vision_tower(model) if settings.vision_tuning == "frozen" else None]
        return [name for name, module in model.named_modules() if any(module is tower for tower in towers)]

    def usage(self, model_config: dict[str, Any], has_chat_template: bool, system: str | None) -> str:
        first = {"role": "system", "content": [{"type": "text", "text": system}]}
        return (
            "from PIL import Image\n"
            'picture = Image.new("RGB", (224, 224), "orange")  # Or Image.open(PATH).\n'
            'parts = [{"type": "image", "image": picture}, {"type": "text", "text": "What is this?"}]\n'
            f"messages = [{f'{json.dumps(first, ensure_ascii=False)}, ' if system else ''}"
            '{"role": "user", "content": parts}]\n'
            'print(model(text=messages, max_new_tokens=64, return_full_text=False)[0]["generated_text"])'
        )


def sees_pictures(settings: ModelConfig, model_config: Any) -> bool:
    """Some families also have a class for text alone. Without a processor beside it, a model is taken for that."""
    if settings.vision_tuning == "text_only" or VisionLanguage().why_unfit(model_config):
        return False
    if CausalLm().why_unfit(model_config):
        return True
    classes = {kind.model_class._model_mapping[type(model_config)] for kind in (CausalLm(), VisionLanguage())}
    # If that class is another, an adapter's base does not count: the adapter may be for the text class.
    return bool(
        _processor_files(*processor_source(settings) if len(classes) == 1 else (_folder(settings), settings.revision))
    )


def picture_token_id(model_config: Any) -> int | None:
    """The token whose embedding the model replaces with a piece of a picture."""
    return getattr(model_config, "image_token_id", None)


def vision_tower(model: Any) -> Any:
    """None if the model takes pixels straight into its language model."""
    return _tower(model, "image")


def _tower(model: Any, modality: str) -> Any:
    tower = model.get_encoder(modality=modality)
    return None if tower is None or model.get_input_embeddings() in tower.modules() else tower


def processor_source(settings: ModelConfig) -> tuple[str, str | None]:
    """The folder or Hub id that has the processor, and its revision. An adapter may leave that to its base."""
    name = _folder(settings)
    if not _processor_files(name, settings.revision) and (base := adapter_base(name, settings.revision)):
        return base, None
    return name, settings.revision


def processor_files(settings: ModelConfig) -> Files:
    """The processor's settings, with `model.processor_config`. Reading them needs no library for pictures."""
    files = _processor_files(*processor_source(settings))
    saved = picture_settings(files)
    for key, value in settings.processor_config.items():
        saved[key] = saved[key] | value if type(saved.get(key)) is type(value) is dict else value
    return files


def picture_settings(files: Files) -> dict[str, Any]:
    """Those of the image processor. transformers has moved them from a file of their own into the processor's."""
    return files.get(PROCESSOR_FILES[0], {}).get("image_processor") or files.get(PROCESSOR_FILES[1], {})


def save_processor(settings: ModelConfig, folder: Path) -> None:
    """Beside a tokenizer, which has saved the chat template for both."""
    for name, content in processor_files(settings).items():
        write_json(folder / name, {key: value for key, value in content.items() if key != "chat_template"})


def _folder(settings: ModelConfig) -> str:
    return settings_folder(resolve_model(str(settings.name)))


def _processor_files(name: str, revision: str | None) -> Files:
    return {file: content for file in PROCESSOR_FILES if (content := model_json(name, file, revision))}
