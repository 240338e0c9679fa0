"""Build the method's TrainingArguments: the user's `args`, over defaults that suit the hardware."""

import dataclasses
import importlib.util
import math
import os
import typing
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from hftrain.config.checkpointing import saving_arguments
from hftrain.config.credentials import keep_credentials_unsaved
from hftrain.config.evaluation import is_an_error
from hftrain.config.schema import Config
from hftrain.config.targets import locate
from hftrain.console import log
from hftrain.devices.engine import RANK_0_LOADS, check_launch, engine_name, set_engine, world_size
from hftrain.devices.patches import avoid_cudnn_attention, skip_deepspeed_shared_memory_op
from hftrain.devices.precision import hardware_defaults
from hftrain.errors import UserError, did_you_mean, missing_extra

_DEFAULTS = {
    "logging_steps": 10,
    "logging_first_step": True,
    "logging_nan_inf_filter": False,
    "disable_tqdm": True,
    "report_to": "none",
}
_WORKER_ARGS = ("dataloader_num_workers", "dataloader_persistent", "dataloader_prefetch", "dataloader_multi")
_GATHER = "stage3_gather_16bit_weights_on_model_save"
# StepTrainer chooses each step's examples itself, so these would be ignored.
_NOT_FOR_STEP_TRAINER = ("train_sampling_strategy", "ignore_data_skip", "parallelism_config")


# A run's settings for these mean nothing when its model is only scored, perhaps on other devices.
_ONLY_FOR_TRAINING = (
    *("deepspeed", "fsdp", "gradient_accumulation", "report_to", "save_", "load_best", "precompute_ref"),
    *("metric_for_best", "eval_strategy", "eval_steps", "eval_on_start", "use_vllm"),
)


def training_arguments(config: Config, splits_steps: bool) -> Any:
    """`splits_steps` says that the trainer divides each step into micro-batches itself."""
    cls = locate(config.method.arguments, "method.arguments")
    given = checked_args(cls, config.args)
    for name in _NOT_FOR_STEP_TRAINER if splits_steps else ():
        if name in given:
            raise UserError(f"args.{name} does not apply: a step's examples follow from seed and data.shuffle alone.")
    values = given | _batch_settings(config.train_batch_size, cls, given, splits_steps)
    if not splits_steps and not config.data.shuffle:
        values.setdefault("train_sampling_strategy", "sequential")
    if values.get("dataloader_num_workers") and not config.dataset:
        # A scheduler signals every process, and a worker's death would end the run before it has saved.
        if not config.method.takes_media:  # MediaTrainer starts workers of its own.
            log.warning("args.dataloader_num_workers is not used, because the examples are already tokenized.")
        values = {name: value for name, value in values.items() if not name.startswith(_WORKER_ARGS)}
    # Whether there is eval data is known only later, and the process group must exist before then.
    values.setdefault("eval_strategy", "steps" if "eval_steps" in given else "epoch")
    if is_an_error(str(given.get("metric_for_best_model"))):
        values.setdefault("greater_is_better", False)
    values |= saving_arguments(config.args) | {"output_dir": config.output_dir, "seed": config.seed}
    if engine_name(values) == "fsdp":
        values = _for_fsdp(values, tunes_in_full=config.peft.name == "none" and not config.model.target)
    args = _build(cls, values, config.model.dtype)
    if config.model.dtype == "float16" and config.peft.name == "none" and engine_name() != "deepspeed":
        raise UserError("float16 weights cannot be trained. Remove model.dtype: a GPU computes in 16 bits anyway.")
    keep_credentials_unsaved(args, config.args)
    zero = args.deepspeed_plugin
    if zero and zero.zero_stage == 3 and not zero.hf_ds_config.is_true(f"zero_optimization.{_GATHER}"):
        raise UserError(f"ZeRO-3 would save no weights. Set {_GATHER} (in an Accelerate file, zero3_save_16bit_model).")
    return args


def evaluation_arguments(config: Config, keeps_batch: bool, scratch: str) -> Any:
    """`keeps_batch` is for a loss that depends on the size of a pass. Every Trainer makes a folder, in `scratch`."""
    cls = locate(config.method.arguments, "method.arguments")
    left_out = _ONLY_FOR_TRAINING if keeps_batch else (*_ONLY_FOR_TRAINING, "per_device_train")
    given = checked_args(cls, {name: value for name, value in config.args.items() if not name.startswith(left_out)})
    batch = _batch_settings(config.train_batch_size if keeps_batch else world_size(), cls, given, splits_steps=False)
    return _build(cls, given | batch | {"output_dir": scratch, "seed": config.seed}, config.model.dtype)


def _build(cls: type, given: dict[str, Any], dtype: str) -> Any:
    check_launch()
    values: dict[str, Any] = _DEFAULTS | hardware_defaults(dtype, given) | given
    if values.get("use_liger_kernel") and not importlib.util.find_spec("liger_kernel"):
        raise missing_extra("args.use_liger_kernel", "liger")
    set_engine(engine := engine_name(values))
    if engine == "deepspeed":
        _start_deepspeed(values["use_cpu"])
    try:
        args = cls(**values)
    except (ValueError, TypeError, ImportError) as error:
        raise UserError(f"args: {error}") from error
    set_engine(engine)  # On a GPU, TrainingArguments has deleted DeepSpeed's variable.
    avoid_cudnn_attention()
    if args.n_gpu > 1:  # Trainer would use DataParallel, which is slow and cannot split a packed row.
        log.warning("Using 1 of %d GPUs. To use them all, start with: accelerate launch -m hftrain", args.n_gpu)
        args._n_gpu = 1
    return args


def checked_args(cls: type, given: dict[str, Any]) -> dict[str, Any]:
    """The values converted to their fields' types. TrainingArguments itself checks neither."""
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init}
    values = {}
    for name, value in given.items():
        if name not in fields:
            raise UserError(f"args.{name} is not a field of {cls.__name__}.{did_you_mean(name, fields, 'args.')}")
        values[name] = value
        kind = fields[name].type
        # Fields such as save_steps are floats that also take counts, which must stay whole numbers.
        if value is None or isinstance(kind, str | typing.ForwardRef) or (kind is float and type(value) is int):
            continue
        if name == "fsdp" and isinstance(value, bool):  # It is annotated as text, but asks for True.
            continue
        lax = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
        try:
            converted = TypeAdapter(kind, config=lax).validate_python(value)
        except ValidationError as error:
            raise UserError(f"args.{name}={value!r}: {error.errors()[0]['msg']}.") from error
        if not (type(value) is int and isinstance(converted, float)):
            values[name] = converted
    return values


def _batch_settings(batch_size: int, cls: type, given: dict[str, Any], splits_steps: bool) -> dict[str, int]:
    # For GRPO, train_batch_size counts prompts, and the other settings count their completions.
    group = given.get("num_generations") or getattr(cls, "num_generations", 1)
    total, ranks = batch_size * group, world_size()
    size, steps = given.get("per_device_train_batch_size"), given.get("gradient_accumulation_steps")
    stated = [f"args.{name}={given[name]}" for name in given if name.startswith(("per_device_train", "gradient_acc"))]
    factor = (size or 1) * (steps or 1) * ranks
    if any(value is not None and value < 1 for value in (size, steps)):
        raise UserError(f"{' and '.join(stated)}: batch settings must be at least 1.")
    if (stated or not splits_steps) and (total % factor or (size and steps and total != factor)):
        unit = math.lcm(factor, group)
        fitting = (unit if size and steps else -(-total // unit) * unit) // group
        raise UserError(
            f"train_batch_size={batch_size} does not fit {', '.join([*stated, f'{ranks} process(es)'])}. "
            f"It counts the examples of a step over all devices. Set train_batch_size={fitting}"
            f"{', or remove the other batch settings' if stated else ''}."
        )
    if splits_steps:
        return {"per_device_train_batch_size": max(total // ranks, 1), "gradient_accumulation_steps": 1}
    share = total // ranks
    size = size or (share // steps if steps else max(count for count in range(1, 9) if share % count == 0))
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": share // size}


def _for_fsdp(values: dict[str, Any], tunes_in_full: bool) -> dict[str, Any]:
    """Rank 0 sends the weights only in full tuning. Accelerate then ties them again, which may upset an adapter."""
    if not tunes_in_full:
        os.environ[RANK_0_LOADS] = "false"
    if not values.get("fsdp"):
        return values
    if "LOCAL_RANK" not in os.environ:
        raise UserError("args.fsdp needs a launcher and GPUs: torchrun --nproc_per_node N -m hftrain")
    return {"fsdp_config": {"cpu_ram_efficient_loading": tunes_in_full}} | values


def _start_deepspeed(on_cpu: bool) -> None:
    try:
        import deepspeed
    except ImportError as error:
        raise missing_extra("DeepSpeed", "deepspeed") from error
    if "LOCAL_RANK" not in os.environ:
        raise UserError("DeepSpeed needs a launcher: accelerate launch --config_file accelerate_configs/... -m hftrain")
    if on_cpu:  # Accelerate does this only on GPUs, and ZeRO-3 needs it to load the weights.
        skip_deepspeed_shared_memory_op()
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
