"""What a checkpoint needs, beyond what Trainer writes, to be a model on its own."""

import json
from pathlib import Path
from typing import Any

import peft
from omegaconf import OmegaConf
from transformers import TrainerCallback

from hftrain.config.schema import ModelConfig
from hftrain.models.kinds import ModelKind
from hftrain.models.source import CONFIG_CHANGES, adapter_base, model_json, resolve_model
from hftrain.models.vision_language import VisionLanguage, save_processor


class SaveModelSettings(TrainerCallback):
    """PEFT saves no stop tokens, classifier's labels or changes to the base model's config with an adapter."""

    def __init__(self, settings: ModelConfig, kind: ModelKind) -> None:
        self.settings = settings
        self.has_new_head = kind.new_head and not settings.target
        name = None if settings.target else resolve_model(str(settings.name))
        inherited = (
            model_json(name, CONFIG_CHANGES, settings.revision)
            if name and adapter_base(name, settings.revision)
            else {}
        )
        self.changes = OmegaConf.to_container(OmegaConf.merge(inherited, settings.config))

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        # Trainer resumes every subfolder of a checkpoint as an adapter, and would go on saving the stale average.
        if isinstance(model, peft.PeftModel) and "ema" in model.peft_config:
            model.delete_adapter("ema")
        # Trainer copies the tokenizer's padding token into the config, and Youtu zeroes that row whenever it is loaded.
        if getattr(getattr(model, "config", None), "model_type", None) == "youtu" and model.can_generate():
            model.config.pad_token_id = None

    def on_save(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if args.should_save and not self.settings.target and not VisionLanguage().why_unfit(model.config):
            save_processor(self.settings, folder)  # Whatever the method, the model can still be given pictures.
        if not (args.should_save and isinstance(model, peft.PeftModel)):
            return
        if self.changes:
            (folder / CONFIG_CHANGES).write_text(json.dumps(self.changes, indent=2))
        if settings := getattr(model, "generation_config", None):
            settings.to_json_file(folder / "generation_config.json")
        elif self.has_new_head or isinstance(model, peft.PeftModelForSequenceClassification):
            model.config.save_pretrained(folder)
