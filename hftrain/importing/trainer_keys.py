"""What all three tools take from transformers' `TrainingArguments`, and from the `datasets` library."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from transformers.trainer_utils import SchedulerType
from transformers.training_args import OptimizerNames

from hftrain.config.data import DataConfig
from hftrain.config.groups import method_file
from hftrain.config.schema import MethodConfig
from hftrain.config.targets import locate
from hftrain.config.validate import REPLACED_ARGS
from hftrain.data.sources import find_sources
from hftrain.devices.arguments import checked_args
from hftrain.errors import UserError
from hftrain.importing.conversion import Conversion, names
from hftrain.records import RowError

_RENAMED = {
    "output_dir": "output_dir",
    "seed": "seed",
    "trust_remote_code": "model.trust_remote_code",
    "evaluation_strategy": "args.eval_strategy",
    "gradient_checkpointing": "args.activation_checkpointing",
    "gradient_checkpointing_kwargs": "args.activation_checkpointing_kwargs",
    "hub_private_repo": "hub.private",
}
_UNNEEDED = {
    "bf16 fp16 tf32 bfloat16 float16": "the precision follows the hardware",
    "do_train do_eval": "hftrain trains, and scores any held-out data",
    "overwrite_output_dir": "hftrain never overwrites a run",
    "save_safetensors": "weights are always saved as safetensors",
    "group_by_length train_sampling_strategy": "each step's examples are packed",
    "auto_find_batch_size per_device_eval_batch_size eval_batch_size": "the size of a pass follows the free memory",
    "data_seed": "seed also orders the data",
    "logging_dir": "logs go into the run folder",
    "local_rank remove_unused_columns": "hftrain sees to that",
    "dataloader_num_workers dataloader_prefetch_factor dataloader_pin_memory": "the examples are tokenized beforehand",
    "hub_token hf_hub_token hf_use_auth_token": "set HF_TOKEN, or run 'hf auth login'",
}
_UNSUPPORTED = {
    "deepspeed fsdp fsdp_config fsdp_version": "start it with 'accelerate launch' and a file of accelerate_configs/",
    "save_only_model": "a checkpoint always holds what a resume needs",
    "hub_strategy": "only the final model is pushed",
    "load_in_8bit": "peft=qlora has a base in 4 bits",
    "ignore_data_skip": "a resume never repeats examples",
}
_CHOICES = {"optim": OptimizerNames, "lr_scheduler_type": SchedulerType}


def carry_batch(books: Conversion, key: str, default: int, completions: int = 1) -> None:
    """In GRPO their batch counts completions, and ours prompts."""
    size, steps = books.count(key, default), books.count("gradient_accumulation_steps", 1)
    factors = f"{size} a device x {steps} accumulated x {books.devices} device(s)"
    if (total := size * steps * books.devices) % completions:
        raise books.error(key, f"{factors} is no multiple of {completions} completions a prompt. Give --devices")
    books.settings["train_batch_size"] = total // completions
    books.check(
        f"train_batch_size={total // completions} is {factors}{f' / {completions} completions' * (completions > 1)}. "
        "If it ran on another number of devices, give --devices."
    )
    if books.settings["method"] == "kto":  # Its KL term is estimated within a pass.
        books.settings["args.per_device_train_batch_size"] = max(size, 2)


def carry_warm_up(books: Conversion, default: float) -> None:
    if books.left.get("warmup_steps"):
        books.not_needed("warmup_ratio", "warmup_steps wins")
    elif "warmup_ratio" in books.left:
        books.take("warmup_steps")
        books.carry("warmup_ratio", "args.warmup_steps")
    books.carry("warmup_steps", "args.warmup_steps", default)


def carry_push(books: Conversion, is_on: bool) -> None:
    if not is_on:
        books.not_needed("hub_model_id hub_private_repo", "push_to_hub is off")
    elif "/" in str(books.left.get("hub_model_id")):
        books.carry("hub_model_id", "hub.repo")
    else:
        books.unsupported("hub_model_id", "it names no owner")
        books.check("To push the model, add hub.repo=OWNER/NAME.")


def carry_sources(books: Conversion, part: str, sources: list[dict[str, Any]]) -> None:
    """Each source's settings come by dotted key."""
    trees = [Conversion({}, books.file, settings=source).config() for source in sources]
    plain = [tree["path"] if len(tree) == 1 else tree for tree in trees]
    if plain:
        books.settings[f"data.{part}"] = plain[0] if len(plain) == 1 else plain


def columns_of(path: Any) -> set[str] | None:
    """Those of the first row, if they can be told without a download."""
    if not Path(str(path)).exists():
        return None
    with contextlib.suppress(UserError):  # Training will say what is wrong with the file.
        for _, _, row in find_sources(DataConfig(train=str(path)))[0].read():
            return set((row.values if isinstance(row, RowError) else row.columns) or ()) or None
    return None


def carry_held_out_share(books: Conversion, key: str) -> None:
    if not books.left.get(key):
        books.not_needed(key, "it is turned off")
    elif isinstance(books.left[key], float) and books.left[key] < 1:
        books.carry(key, "data.eval_fraction")
    books.unsupported(key, "give data.eval_fraction a share of the rows")


def hub_sources(entry: Conversion, path: Any) -> list[dict[str, Any]]:
    """From the arguments of `load_dataset`. Call it last: several files share the entry's other settings."""
    entry.carry_all({"name": "subset", "revision": "revision", "data_dir": "subset"})
    if any(mark in str(entry.left.get("split")) for mark in "[+"):
        entry.settings["split"] = entry.left["split"].partition("[")[0].partition("+")[0]
        entry.unsupported("split", "a split is read whole, and alone; args.max_steps shortens a run")
    if entry.left.get("split") == "train" and "data_files" in entry.left:
        entry.take("split")  # That is what `load_dataset` calls any list of files.
    entry.carry("split", "split")
    paths = [path]
    if path in ("json", "csv", "parquet", "text", "arrow") and isinstance(entry.left.get("data_files"), str | list):
        files = entry.take("data_files")
        paths = files if isinstance(files, list) else [files]
    entry.unsupported("data_files", "download those files, and name them in data.train")
    entry.close()
    return [{"path": each} | entry.settings for each in paths]


def carry_the_rest(books: Conversion) -> None:
    """The keys that mean the same in the method's own arguments are passed on."""
    books.carry_all(_RENAMED)
    if any(Path(str(folder := books.settings.get("output_dir"))).glob("*")):
        books.settings["output_dir"] = f"{str(folder).rstrip('/')}-hftrain"
        books.check("Their output_dir holds files, whose run hftrain would continue. So it has a new name.")
    if isinstance(books.left.get("resume_from_checkpoint"), str):
        books.carry("resume_from_checkpoint", "resume_from")
    books.not_needed("resume_from_checkpoint auto_resume_from_checkpoints", "the same command continues a run")
    for keys, why in _UNNEEDED.items():
        books.not_needed(keys, why)
    for keys, why in _UNSUPPORTED.items():
        books.unsupported(keys, why)
    if not books.settings.keys() & {"data.eval", "data.eval_fraction"}:
        unused = "eval_strategy eval_steps eval_on_start load_best_model_at_end metric_for_best_model"
        books.not_needed(unused, "there is no held-out data")
        for key in ("args.eval_strategy", "args.eval_steps", "evaluation.patience"):
            books.settings.pop(key, None)
    elif "load_best_model_at_end" not in books.left:
        books.default("args.load_best_model_at_end", False)
    if "report_to" in books.left and names(books.left["report_to"]) == ["none"]:
        books.not_needed("report_to", "it is turned off")
    arguments = method_file(books.settings["method"])["method"].get("arguments", MethodConfig().arguments)
    kind = locate(arguments, "method.arguments")
    fields = {each.name for each in dataclasses.fields(kind) if each.init} - REPLACED_ARGS.keys()
    for key in [key for key in books.left if key in fields]:
        carry_argument(books, key, key, kind)
    books.close()


def carry_argument(books: Conversion, key: str, name: str, kind: type | None = None) -> None:
    if key not in books.left:
        return
    value = "no" if name.endswith("_strategy") and books.left[key] is False else books.left[key]
    if name in _CHOICES and value not in [choice.value for choice in _CHOICES[name]]:
        return books.unsupported(key, "transformers does not have that one")
    try:
        checked_args(kind, {name: value}) if kind else None
    except UserError as error:
        raise books.error(key, str(error).removeprefix("args.").rstrip(".")) from error
    books.carry(key, f"args.{name}", convert=lambda _: value)
