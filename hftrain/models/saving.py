"""What a checkpoint needs, beyond what Trainer writes, to be a model on its own."""

from pathlib import Path
from typing import Any

import peft
from transformers import TrainerCallback


class SaveModelSettings(TrainerCallback):
    """PEFT saves neither the stop tokens nor a classifier's labels with an adapter."""

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        # Trainer resumes every subfolder of a checkpoint as an adapter, and would go on saving the stale average.
        if isinstance(model, peft.PeftModel) and "ema" in model.peft_config:
            model.delete_adapter("ema")

    def on_save(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        if not (args.should_save and isinstance(model, peft.PeftModel)):
            return
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if settings := getattr(model, "generation_config", None):
            settings.to_json_file(folder / "generation_config.json")
        elif isinstance(model, peft.PeftModelForSequenceClassification):
            model.config.save_pretrained(folder)
