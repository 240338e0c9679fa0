"""Recognise the configs and the keys of other fine-tuners, so that an error can say what to do with them."""

from collections.abc import Collection

TOOLS = {"axolotl": "Axolotl", "llama-factory": "LLaMA-Factory", "trl": "TRL"}
_ONLY_LLAMA_FACTORY = {"stage", "finetuning_type", "template", "dataset", "dataset_dir", "cutoff_len", "lora_rank"}
_WHOLE_BATCH = "train_batch_size, which is the whole step: the batch of a device x accumulation x devices"
_OUR_KEYS = {
    **dict.fromkeys(("base_model", "model_name_or_path", "model_name"), "model.name"),
    **dict.fromkeys(("datasets", "dataset_name"), "data.train"),
    **dict.fromkeys(("test_datasets", "eval_dataset"), "data.eval"),
    **dict.fromkeys(("val_set_size", "val_size"), "data.eval_fraction"),
    **dict.fromkeys(("sequence_len", "cutoff_len", "max_seq_length"), "data.max_length"),
    **dict.fromkeys(("train_on_inputs", "train_on_prompt", "assistant_only_loss"), "data.train_on"),
    **dict.fromkeys(("micro_batch_size", "batch_size", "per_device_train_batch_size"), _WHOLE_BATCH),
    "gradient_accumulation_steps": _WHOLE_BATCH,
    **dict.fromkeys(("adapter", "use_peft", "finetuning_type"), "peft=lora"),
    **dict.fromkeys(("load_in_4bit", "quantization_bit"), "peft=qlora"),
    **dict.fromkeys(("lora_r", "lora_rank"), "peft.r"),
    **dict.fromkeys(("lora_target", "lora_target_modules"), "peft.target_modules"),
    **{name: f"peft.{name}" for name in ("lora_alpha", "lora_dropout")},
    **dict.fromkeys(("stage", "rl"), "method="),
    **dict.fromkeys(("warmup_ratio", "warmup_steps"), "args.warmup_steps"),
    "num_epochs": "args.num_train_epochs",
    "lr_scheduler": "args.lr_scheduler_type",
    "optimizer": "args.optim",
    "gradient_checkpointing": "args.activation_checkpointing",
    "sample_packing": "nothing: it packs by default",
    "hub_model_id": "hub.repo",
    "wandb_project": "tracking.project",
}


def tool_of(keys: Collection[str]) -> str | None:
    """Whose config has these keys at its top."""
    if "base_model" in keys:
        return "axolotl"
    if "model_name_or_path" in keys:
        return "llama-factory" if _ONLY_LLAMA_FACTORY & set(keys) else "trl"
    return None


def hint_for(key: str) -> str:
    """A sentence about another tool's key, or nothing."""
    if key not in _OUR_KEYS:
        return ""
    return f" hftrain has {_OUR_KEYS[key]}. 'hftrain import FILE' converts an Axolotl, LLaMA-Factory or TRL config."
