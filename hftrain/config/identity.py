"""Which settings define a run. The others may change between one start and the next."""

import hashlib
import json
import re
from fnmatch import fnmatchcase
from typing import Any

from hftrain.config.defaults import DESCRIPTIVE, Request, fold, history
from hftrain.config.schema import Config
from hftrain.config.validate import validate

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
# These matter only where they change the examples, and the data's fingerprint shows that.
_SEEN_IN_THE_EXAMPLES = ("ignore", "literal")
_FREE_KEYS = {
    "method": ("*_learning_rate", *DESCRIPTIVE),  # args.learning_rate holds the rate that applies.
    "model": ("attn_implementation", "trust_remote_code"),
    "data": ("eval", "eval_split", "skip_bad_rows", *_SEEN_IN_THE_EXAMPLES),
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
    values["data"]["train"] = _each_source(values["data"]["train"])
    return {key: values[key] for key in _DEFINING}


def defining_options(source: dict[str, Any]) -> dict[str, Any]:
    """A source's keys. Those that came after the first release count only when they are set."""
    first = history()[0]["base"]["data"] | dict.fromkeys(("path", "name", "weight"))
    columns = {key: value for key, value in source["columns"].items() if value or key in first["columns"]}
    later = {key: value for key, value in source.items() if value and key not in _SEEN_IN_THE_EXAMPLES}
    return {key: value for key, value in source.items() if key in first or key in later} | {"columns": columns}


def _each_source(entry: Any) -> Any:
    if isinstance(entry, list):
        return [_each_source(item) for item in entry]
    return defining_options(entry) if isinstance(entry, dict) else entry


def digest(config: Config, request: Request, *more: Any) -> str:
    """Names an experiment, the same in every release: what the user set, over the first release's defaults."""
    settings = defining_settings(validate(request.under(1, config)))
    released, introduced = fold(history()[:1], request.groups), fold(history()[::-1], request.groups)
    named = _without_later_defaults(settings, released, introduced, request.given)
    return hashlib.sha256(json.dumps([named, *more, *_origin(config)], sort_keys=True).encode()).hexdigest()


def default_output_dir(config: Config, request: Request) -> str:
    """A name that every rank and every restart agrees on, and that differs between experiments."""
    name = request.under(1, config)["model"]["name"] or "model"
    model = re.sub(r"[^\w.-]+", "-", name.rstrip("/").rpartition("/")[2])
    return f"runs/{model}-{config.method.name}-{digest(config, request)[:8]}"


def _without_later_defaults(values: dict[str, Any], released: Any, introduced: Any, given: Any) -> dict[str, Any]:
    """A key that a later release added counts only if the user set it, to other than its first default."""
    kept = {}
    for key, value in values.items():
        inside = given.get(key, {}) if isinstance(given, dict) else given
        if key in released and isinstance(value, dict) and isinstance(released[key], dict):
            kept[key] = _without_later_defaults(value, released[key], introduced[key], inside)
        elif key in released or key not in introduced or (inside != {} and value != introduced[key]):
            kept[key] = value
    return kept


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under the dotted keys that users type."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _origin(config: Config) -> list[str]:
    """Where a run starts from. It tells default folders apart, but a resume need not repeat it."""
    return [config.resume_from, config.resume_mode] if config.resume_from else []
