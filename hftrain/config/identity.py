"""Which settings define a run. The others may change between one start and the next."""

from fnmatch import fnmatchcase
from typing import Any

from hftrain.config.schema import Config

_DEFINING = (
    *("method", "model", "peft", "data", "train_batch_size", "seed", "args"),
    *("trainer", "tokenizer", "dataset"),
)
LENGTH_ARGS = ("max_steps", "num_train_epochs")
# These change what is logged, saved or evaluated, or how the work is done, but not what is learnt.
_FREE_ARGS = (
    *LENGTH_ARGS,
    *("log_*", "logging_*", "report_to", "run_name", "project", "trackio_*", "disable_tqdm", "include_*", "debug"),
    *("save_*", "load_best_model_at_end", "metric_for_best_model", "greater_is_better", "hub_*", "do_*"),
    *("eval_*", "*_eval", "per_device_eval_batch_size", "prediction_loss_only", "batch_eval_metrics"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "activation_checkpointing*", "torch_*"),
    *("dataloader_num_workers", "dataloader_p*", "dataloader_multiprocessing_context", "ddp_*", "use_cpu"),
    *("skip_memory_metrics", "restore_callback_states_from_checkpoint", "local_rank", "*_to_print"),
)
_FREE_KEYS = {
    "method": ("*_learning_rate",),  # args.learning_rate holds the one that applies.
    "model": ("attn_implementation", "trust_remote_code"),
    "data": ("eval", "eval_split", "skip_bad_rows"),
    "args": _FREE_ARGS,
}


def defining_settings(config: Config) -> dict[str, Any]:
    values = config.to_dict()
    for section, patterns in _FREE_KEYS.items():
        values[section] = {
            key: value
            for key, value in values[section].items()
            if not any(fnmatchcase(key, pattern) for pattern in patterns)
        }
    return {key: values[key] for key in _DEFINING}


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under the dotted keys that users type."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def origin(config: Config) -> list[str]:
    """Where a run starts from. It tells default folders apart, but a resume need not repeat it."""
    return [config.resume_from, config.resume_mode] if config.resume_from else []
