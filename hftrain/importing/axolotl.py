"""Axolotl's config."""

from typing import Any

from hftrain.importing.conversion import MISSING, Conversion, names
from hftrain.importing.trainer_keys import (
    carry_argument,
    carry_batch,
    carry_held_out_share,
    carry_push,
    carry_sources,
    carry_the_rest,
    carry_warm_up,
    columns_of,
    hub_sources,
)
from hftrain.importing.trl import carry_rewards

_METHODS = {None: "sft", "dpo": "dpo", "ipo": "dpo", "kto": "kto", "grpo": "grpo"}
_RENAMED = {
    "revision_of_model": "model.revision",
    "overrides_of_model_config": "model.config",
    "chat_template_jinja": "model.chat_template",
    "default_system_message": "data.system",
    "tokens": "model.new_tokens",
    "early_stopping_patience": "evaluation.patience",
    "neftune_noise_alpha": "args.neftune_noise_alpha",
    "wandb_project": "tracking.project",
    "wandb_name": "tracking.name",
    "rl_beta": "args.beta",
    "dpo_beta": "args.beta",
    "dpo_label_smoothing": "args.label_smoothing",
    "kto_desirable_weight": "args.desirable_weight",
    "kto_undesirable_weight": "args.undesirable_weight",
}
_LORA = {
    "lora_r": "peft.r",
    "lora_alpha": "peft.lora_alpha",
    "lora_dropout": "peft.lora_dropout",
    "lora_modules_to_save": "peft.modules_to_save",
    "lora_fan_in_fan_out": "peft.fan_in_fan_out",
    "peft_use_dora": "peft.use_dora",
    "peft_use_rslora": "peft.use_rslora",
    "peft_layers_to_transform": "peft.layers_to_transform",
}
_UNNEEDED = {
    "model_type tokenizer_type type_of_model processor_type base_model_config is_llama_derived_model num_labels "
    "is_mistral_derived_model tokenizer_use_fast tokenizer_legacy": "the model's own files say that",
    "sample_packing eval_sample_packing pad_to_sequence_len": "examples are always packed, and never padded",
    "flash_attention xformers_attention sdp_attention flex_attention attn_implementation lora_mlp_kernel "
    "lora_qkv_kernel lora_o_kernel cut_cross_entropy liger_rope liger_rms_norm liger_glu_activation liger_layer_norm "
    "liger_fused_linear_cross_entropy": "hftrain chooses its own kernels",
    "dataset_prepared_path dataset_processes dataset_num_proc skip_prepare_dataset": "the data is cached by itself",
    "strict debug": "hftrain always checks its config",
}
_COLUMNS = {
    "field": "text",
    "field_messages": "messages",
    "field_tools": "tools",
    "field_system": "system",
    "field_prompt": "prompt",
    "field_completion": "completion",
    "field_label": "label",
    "field_chosen": "chosen",
    "field_rejected": "rejected",
}
_KNOWN_BY_COLUMNS = ("alpaca", "sharegpt", "chat_template", "completion", "pretrain")
_OTHER_NAME = {"user": "human", "assistant": "gpt"}
_USUAL_TURNS = {"role": ("role", "from"), "content": ("content", "value")}


def convert(books: Conversion) -> None:
    if str(kind := books.take("rl")) not in map(str, _METHODS):
        raise books.error("rl", f"hftrain has no {kind}. It has {', '.join(filter(None, _METHODS))}")
    books.settings["method"] = "reward" if books.take("reward_model") else _METHODS[kind]
    if kind == "ipo":
        books.settings["args.loss_type"] = ["ipo"]
    books.carry("base_model", "model.name")
    books.carry_all(_RENAMED)
    _carry_adapter(books)
    _carry_data(books)
    _carry_schedule(books)
    if books.left.get("chat_template") in ("tokenizer_default", "jinja"):
        books.take("chat_template")
    books.unsupported("chat_template", "the model's own template is used; model.chat_template= takes another's")
    if set(books.left.get("special_tokens") or ()) == {"pad_token"}:
        books.not_needed("special_tokens", "hftrain needs no padding token")
    books.unsupported("special_tokens", "the stop token is the template's; model.new_tokens adds tokens")
    if all(name.endswith(("LigerPlugin", "CutCrossEntropyPlugin")) for name in names(books.left.get("plugins"))):
        books.not_needed("plugins", "hftrain chooses its own kernels")
    if books.left.get("wandb_mode") == "disabled":
        books.take("wandb_mode")
    elif "tracking.project" in books.settings:
        books.settings["args.report_to"] = "wandb"
    carry_push(books, "hub_model_id" in books.left)
    for keys, why in _UNNEEDED.items():
        books.not_needed(keys, why)
    carry_the_rest(books)


def _carry_adapter(books: Conversion) -> None:
    if not (adapter := books.take("adapter")):
        return books.not_needed(" ".join([*_LORA, "lora_target_linear lora_target_modules"]), "there is no adapter")
    if adapter not in ("lora", "qlora"):
        raise books.error("adapter", f"hftrain has lora and qlora, and no {adapter}")
    books.settings["peft.name"] = "qlora" if books.take("load_in_4bit") else adapter
    books.carry_all(_LORA)
    books.carry("lora_model_dir", "model.name")
    if books.take("lora_target_linear"):
        books.settings["peft.target_modules"] = "all-linear"
        if {"embed_tokens", "lm_head"} & set(names(books.left.get("lora_target_modules"))):
            books.unsupported("lora_target_modules", "to adapt the embeddings too, list every module")
        books.not_needed("lora_target_modules", "lora_target_linear covers them")
    books.carry("lora_target_modules", "peft.target_modules")
    books.default("peft.target_modules", None)  # PEFT then chooses by the architecture.


def _carry_data(books: Conversion) -> None:
    if "pretraining_dataset" in books.left:
        books.settings["data.streaming"] = True
    for key, part in (("datasets", "train"), ("pretraining_dataset", "train"), ("test_datasets", "eval")):
        entries = books.take(key, [])
        entries = [{"path": entries}] if isinstance(entries, str) else entries
        if not isinstance(entries, list):
            raise books.error(key, "it must be a list, whose entries each have a path")
        sections = [books.inside(f"{key}[{at}]", entry, {}) for at, entry in enumerate(entries)]
        carry_sources(books, part, [source for entry in sections for source in _sources(entry, books)])
    books.settings.setdefault("data.train", MISSING)
    carry_held_out_share(books, "val_set_size")
    books.carry("sequence_len", "data.max_length", 512)
    books.carry("curriculum_sampling", "data.shuffle", convert=lambda in_order: not in_order)
    if books.settings.get("data.streaming"):  # Only a stream has no sampler that shuffles it anyway.
        books.carry("shuffle_merged_datasets", "data.shuffle")
    books.not_needed("shuffle_merged_datasets", "each epoch is shuffled; data.shuffle=false keeps the files' order")
    if books.take("train_on_inputs"):
        books.settings["data.train_on"] = "everything"
    too_long = {"drop": "drop", "truncate": "truncate", "raise": "error"}
    books.carry("excess_length_strategy", "data.overflow", "drop", lambda value: too_long.get(value, value))


def _sources(entry: Conversion, books: Conversion) -> list[dict[str, Any]]:
    if not (path := entry.take("path")):
        raise entry.error("path", "it is missing")
    kind = entry.left.get("type")
    if isinstance(kind, dict):
        files = entry.left.get("data_files", path)
        _carry_format(entry.inside("type", entry.take("type")), columns_of(names(files)[0]))
    elif kind in _KNOWN_BY_COLUMNS or str(kind).endswith((".default", "chat_template")):
        entry.take("type")
    entry.unsupported("type", "rows are known by their columns, or by data.columns; 'hftrain inspect' shows them")
    if kind == "alpaca":
        books.check("Axolotl wraps alpaca rows in Alpaca's own prompt. hftrain writes them with the chat template.")
    if kind in ("completion", "pretrain"):  # Axolotl too cuts a long document into pieces.
        books.settings.setdefault("data.overflow", "auto")
    _carry_columns(entry, {"text_column": "text"})
    if names(entry.left.get("roles_to_train")) in (["assistant"], ["gpt"], ["gpt", "assistant"], ["assistant", "gpt"]):
        entry.not_needed("roles_to_train", "answers are trained by default")
    if entry.left.get("train_on_eos") == "turn":
        entry.not_needed("train_on_eos", "an answer's stop token is always trained")
    mapped = entry.left.get("message_property_mappings")
    if isinstance(mapped, dict) and all(key in _USUAL_TURNS.get(part, ()) for part, key in mapped.items()):
        entry.not_needed("message_property_mappings", "those names are recognised")
    for part, usual in _USUAL_TURNS.items():
        if entry.left.get(f"message_field_{part}") in usual:
            entry.not_needed(f"message_field_{part}", "those names are recognised")
    roles = entry.left.get("roles")
    if isinstance(roles, dict) and all({*names(own)} <= {role, _OTHER_NAME.get(role)} for role, own in roles.items()):
        entry.not_needed("roles", "those names are recognised")
    entry.not_needed("ds_type", "a file's content shows its format")
    if "train_on_split" in entry.left:
        entry.carry("train_on_split", "split")
    return hub_sources(entry, path)


def _carry_columns(entry: Conversion, more: dict[str, str]) -> None:
    if entry.left.get("field_system") == "system":  # A column that hftrain is told of must exist, and this need not.
        entry.not_needed("field_system", "those names are recognised")
    entry.carry_all({key: f"columns.{part}" for key, part in (_COLUMNS | more).items()})


def _carry_format(kind: Conversion, columns: set[str] | None) -> None:
    """A `type` that maps columns, and may put words around them. Axolotl uses the input's column if there is one."""
    fields = {part: kind.take(f"field_{part}") for part in ("instruction", "input")}
    if columns is not None:
        fields["input"] = (fields["input"] or "input") if (fields["input"] or "input") in columns else None
    elif not fields["input"] and "{input}" in str(kind.left.get("format")):
        fields["input"] = "input"
        kind.check("If the rows have no column named input, take {input} out of columns.prompt.")
    placed = {"instruction": f"{{{fields['instruction'] or 'instruction'}}}"}
    placed["input"] = f"{{{fields['input']}}}" if fields["input"] else ""
    if "format" in kind.left:
        kind.carry("format", "columns.prompt", convert=lambda text: _with_fields(str(text), placed))
    elif fields["instruction"]:
        kind.settings["columns.prompt"] = " ".join(placed.values()) if fields["input"] else fields["instruction"]
    if kind.left.get("no_input_format") and not fields["input"] and "columns.prompt" in kind.settings:
        kind.carry("no_input_format", "columns.prompt", convert=lambda text: _with_fields(str(text), placed))
    kind.unsupported("no_input_format", "one format serves all of a file's rows")
    kind.carry("system_prompt", "system")
    _carry_columns(kind, {"field_output": "completion"})
    kind.close()


def _with_fields(text: str, placed: dict[str, str]) -> str:
    parts = text.split("{input}")
    return placed["input"].join(part.replace("{instruction}", placed["instruction"]) for part in parts)


def _carry_schedule(books: Conversion) -> None:
    completions = 1
    if books.settings["method"] == "grpo":
        trl = books.inside("trl", books.take("trl", {}))
        carry_rewards(trl)
        completions = trl.settings["args.num_generations"] = trl.count("num_generations", 8)
        carry_the_rest(trl)
    if "batch_size" in books.left:  # It stands for accumulation.
        size = books.count("batch_size", 1) // books.left.get("micro_batch_size", 1)
        books.left["gradient_accumulation_steps"] = max(size, 1)
    carry_batch(books, "micro_batch_size", 1, completions)
    if books.left.get("sample_packing"):
        size, length = books.settings["train_batch_size"], books.settings["data.max_length"]
        books.check(
            f"With sample_packing, a step held {size} x {length} tokens. Here it holds {size} examples: to match, set "
            f"train_batch_size to {size * length} divided by their mean length, which 'hftrain inspect' shows."
        )
    books.carry("learning_rate", "args.learning_rate", convert=float)
    books.carry("num_epochs", "args.num_train_epochs", 1)
    carry_argument(books, "optimizer", "optim")
    carry_argument(books, "lr_scheduler", "lr_scheduler_type")
    books.default("args.lr_scheduler_type", "cosine")
    if "cosine_min_lr_ratio" in books.left and books.settings["args.lr_scheduler_type"] == "cosine":
        books.settings["args.lr_scheduler_type"] = "cosine_with_min_lr"
        books.carry("cosine_min_lr_ratio", "args.lr_scheduler_kwargs.min_lr_rate")
    carry_warm_up(books, 0.03)
    if isinstance(books.left.get("gradient_checkpointing"), str):  # Such as `offload`.
        books.left["gradient_checkpointing"] = True
    epochs = books.settings["args.num_train_epochs"]
    for work in ("eval", "save"):
        if times := books.take(f"{work}s_per_epoch"):
            often = {f"{work}_steps": 1 / (times * epochs)} if times > 1 and times * epochs > 1 else {}
            often[f"{work}_strategy"] = "steps" if often else "epoch"
            books.settings |= {f"args.{name}": value for name, value in often.items()}
    _carry_best_checkpoint(books)


def _carry_best_checkpoint(books: Conversion) -> None:
    """Axolotl ends with the best checkpoint if each of its saves follows an evaluation."""
    if books.settings.keys() & {"data.eval", "data.eval_fraction"}:
        save, score = (books.left.get(key, books.settings.get(f"args.{key}")) for key in ("save_steps", "eval_steps"))
        are_in_step = isinstance(save, int | float) and isinstance(score, int | float) and score and not save % score
        if "load_best_model_at_end" not in books.left and (are_in_step or "evaluation.patience" in books.settings):
            books.default("args.load_best_model_at_end", True)
