"""Check composed values against the schema and against each other, before anything heavy is imported."""

from typing import Any

from pydantic import BaseModel, ValidationError

from hftrain.config.data import Columns, DataConfig
from hftrain.config.groups import method_file
from hftrain.config.other_tools import hint_for
from hftrain.config.schema import Config, MethodConfig
from hftrain.errors import UserError, did_you_mean

# Names that transformers has dropped, and arguments that hftrain sets from a key of its own.
REPLACED_ARGS = {
    "evaluation_strategy": "use args.eval_strategy",
    "gradient_checkpointing": "use args.activation_checkpointing",
    "gradient_checkpointing_kwargs": "use args.activation_checkpointing_kwargs",
    "warmup_ratio": "use args.warmup_steps, which takes a fraction such as 0.05",
    "no_cuda": "use args.use_cpu",
    "per_gpu_train_batch_size": "use train_batch_size",
    "group_by_length": "remove it: hftrain groups each step's examples by itself",
    "logging_dir": "remove it: TensorBoard logs go to output_dir/tensorboard",
    "save_safetensors": "remove it: weights are always saved as safetensors",
    "overwrite_output_dir": "choose a new output_dir: hftrain never overwrites a run",
    "output_dir": "use output_dir",
    "seed": "use seed",
    "data_seed": "use seed",
    "resume_from_checkpoint": "use resume_from",
    "push_to_hub": "use hub.repo",
    "hub_model_id": "use hub.repo",
    "hub_private_repo": "use hub.private",
    "hub_token": "set HF_TOKEN or run 'hf auth login', so that the token is never written to the run folder",
    "enable_jit_checkpoint": "remove it: hftrain saves by itself when it gets a signal",
    "auto_find_batch_size": "remove it: packing.token_budget follows the free memory",
    "max_seq_length": "use data.max_length",
    "max_length": "use data.max_length",
}


def check_types(values: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise UserError("\n".join(_describe(error, values))) from error


def validate(values: dict[str, Any]) -> Config:
    config = check_types(values)
    _check_required(config)
    _check_open_sections(config)
    _check_columns(config.method, config.data)
    for name, value in config.args.items():
        if name in REPLACED_ARGS:
            raise UserError(f"args.{name} is not supported; {REPLACED_ARGS[name]}.")
        if name.endswith("_strategy") and value is False:  # YAML reads an unquoted `no` as false.
            config.args[name] = "no"
    default_rate = getattr(config.method, config.rate_key)
    if default_rate and not config.auto_settings:  # Otherwise it follows from the model, once that is known.
        config.args.setdefault("learning_rate", default_rate)
    return config


def require_data(config: Config) -> None:
    if not (config.data.train or config.dataset):
        raise UserError("data.train is required: a file, folder, glob, URL or Hub id, such as data.train=chats.jsonl.")


def _check_required(config: Config) -> None:
    if not (config.model.name or config.model.target):
        raise UserError("model.name is required: a Hub id or a folder, such as HuggingFaceTB/SmolLM2-135M-Instruct.")
    if config.hub.repo and not config.save_final_model:
        raise UserError("hub.repo uploads final/, so it needs save_final_model=true.")


def _check_open_sections(config: Config) -> None:
    if not config.model.target:
        for name in config.model.options:
            raise UserError(_unknown_key(f"model.{name}"))
    if config.peft.name == "none":
        for name in config.peft.options:
            raise UserError(f"peft.{name} has no effect with peft=none. Add peft=lora or peft=qlora.")
    known = method_file(config.method.name).get("trainer") or {}
    if config.trainer.target == known.get("_target_") and config.trainer.target.startswith("hftrain."):
        for name in sorted(config.trainer.options.keys() - known.keys()):
            hint = did_you_mean(name, known, "trainer.")
            raise UserError(f"method={config.method.name} has no option trainer.{name}.{hint}")


def _check_columns(method: MethodConfig, data: DataConfig) -> None:
    known = list(method.columns if isinstance(method.columns, dict) else Columns.model_fields)
    for options in (data, *data.sources("train"), *data.sources("eval")):
        for name, column in options.columns:
            if column and name not in known:
                hint = did_you_mean(name, known, "data.columns.") or f" method={method.name} has: {', '.join(known)}."
                raise UserError(f"Unknown key data.columns.{name}.{hint}")


def _describe(error: ValidationError, values: dict[str, Any]) -> list[str]:
    lines: dict[str, str] = {}
    # A union reports once for each of its members, and an unknown key is the most telling of those.
    for problem in sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden"):
        key = _typed_key(problem["loc"], values)
        if problem["type"] == "extra_forbidden":
            lines[key] = _unknown_key(key)
        elif problem["type"] == "missing":
            lines[key] = f"{key}.{problem['loc'][-1]} is required."
        elif problem["type"] == "value_error":
            lines.setdefault(key, f"{key}: {problem['msg'].removeprefix('Value error, ')}")
        elif problem["type"] == "model_type":
            lines.setdefault(key, f"{key} is a group of keys: write {key}.KEY=VALUE. See docs/config.md.")
        elif not any(known.startswith(key) for known in lines):
            lines[key] = f"{key}={problem['input']!r}: {problem['msg']}."
    return list(lines.values())


def _typed_key(location: tuple[int | str, ...], values: Any) -> str:
    """The key as the user wrote it, without the names of union members that pydantic adds."""
    parts = []
    for part in location:
        if (isinstance(values, dict) and part in values) or (isinstance(values, list) and isinstance(part, int)):
            parts.append(str(part))
            values = values[part]  # type: ignore[index]
    return ".".join(parts)


def _all_keys(section: BaseModel, prefix: str = "") -> list[str]:
    keys = []
    for name, field in type(section).model_fields.items():
        keys.append(prefix + (field.alias or name))
        if isinstance(value := getattr(section, name), BaseModel):
            keys += _all_keys(value, f"{keys[-1]}.")
    return keys


def _unknown_key(key: str) -> str:
    common_args = ("learning_rate", "max_steps", "num_train_epochs", "save_steps", "report_to")
    keys = _all_keys(Config()) + [f"args.{name}" for name in common_args]
    elsewhere = [known for known in keys if known.endswith("." + key.rpartition(".")[2])]
    hint = hint_for(key) or (f" Did you mean {elsewhere[0]}?" if elsewhere else did_you_mean(key, keys))
    return f"Unknown key {key}.{hint or ' docs/config.md lists the keys.'}"
