"""LLaMA-Factory's config, with the entries of its `dataset_info.json`."""

import json
from pathlib import Path
from typing import Any

from hftrain.errors import UserError, did_you_mean
from hftrain.importing.conversion import MISSING, Conversion, names
from hftrain.importing.trainer_keys import (
    carry_batch,
    carry_held_out_share,
    carry_push,
    carry_sources,
    carry_the_rest,
    carry_warm_up,
    columns_of,
)

_METHODS = {"sft": "sft", "pt": "sft", "rm": "reward", "dpo": "dpo", "kto": "kto"}
_RENAMED = {
    "model_revision": "model.revision",
    "default_system": "data.system",
    "streaming": "data.streaming",
    "buffer_size": "data.shuffle_buffer",
    "early_stopping_steps": "evaluation.patience",
}
_PREFERENCES = {
    "dpo": {"pref_beta": "args.beta", "dpo_label_smoothing": "args.label_smoothing", "ld_alpha": "args.ld_alpha"},
    "kto": {
        "pref_beta": "args.beta",
        "kto_chosen_weight": "args.desirable_weight",
        "kto_rejected_weight": "args.undesirable_weight",
    },
}
_UNNEEDED = {
    "template": "the model's own chat template is used; model.chat_template= takes another's",
    "overwrite_cache preprocessing_num_workers preprocessing_batch_size tokenized_path": "the data is cached by itself",
    "flash_attn use_unsloth enable_liger_kernel use_unsloth_gc": "hftrain chooses its own kernels",
    "packing neat_packing": "examples are always packed, and never padded",
    "plot_loss": "'hftrain report' draws the curves",
    "pure_bf16 infer_dtype upcast_layernorm": "the precision follows the hardware",
    "resize_vocab": "the embeddings grow with the vocabulary",
}
_INFO = "dataset_info.json"
_PARTS = {"messages": "messages", "response": "completion", "images": "image", "kto_tag": "label"}
_USUAL_TAGS = {
    *("from", "value", "role", "content", "human", "gpt", "user", "assistant"),
    *("system", "observation", "function_call", "tool"),
}


def convert(books: Conversion) -> None:
    if str(stage := books.take("stage", "sft")) not in _METHODS:
        raise books.error("stage", f"hftrain has no {stage}. It has {', '.join(_METHODS)}, and method=grpo")
    books.settings["method"] = _METHODS[stage]
    books.carry("model_name_or_path", "model.name")
    books.carry_all(_RENAMED | _PREFERENCES.get(stage, {}))
    if (loss := books.take("pref_loss", "sigmoid")) not in ("sigmoid", "hinge", "ipo"):
        raise books.error("pref_loss", f"hftrain has sigmoid, hinge and ipo, and no {loss}")
    if loss != "sigmoid":
        books.settings["args.loss_type"] = [loss]
    books.carry("add_special_tokens", "model.new_tokens", convert=names)
    books.carry("freeze_vision_tower", "model.vision_tuning", convert=lambda on: "frozen" if on else "trained")
    books.unsupported("image_max_pixels image_min_pixels", "set the processor's own limit in model.processor_config")
    _carry_adapter(books)
    _carry_data(books, stage)
    carry_batch(books, "per_device_train_batch_size", 8)
    if books.left.get("packing", stage == "pt") or books.left.get("neat_packing"):
        books.check("With packing, a batch counted rows of cutoff_len tokens. train_batch_size counts examples.")
    books.carry("learning_rate", "args.learning_rate", 5e-5, float)
    books.carry("num_train_epochs", "args.num_train_epochs", 3)
    carry_warm_up(books, 0)
    books.carry("disable_gradient_checkpointing", "args.activation_checkpointing", convert=lambda off: not off)
    carry_push(books, books.take("push_to_hub", False))
    for keys, why in _UNNEEDED.items():
        books.not_needed(keys, why)
    carry_the_rest(books)


def _carry_adapter(books: Conversion) -> None:
    if (tuning := books.take("finetuning_type", "lora")) not in ("lora", "full"):
        raise books.error("finetuning_type", f"hftrain has lora and full, and no {tuning}")
    if "," not in str(books.left.get("adapter_name_or_path")):
        books.carry("adapter_name_or_path", "model.name")
    books.unsupported("adapter_name_or_path", "merge all but the last with 'hftrain export'")
    if tuning == "full":
        return books.not_needed("lora_rank lora_alpha lora_dropout lora_target", "there is no adapter")
    books.settings["peft.name"] = "lora"
    if books.left.get("quantization_bit") == 4 and books.take("quantization_bit"):
        books.settings["peft.name"] = "qlora"
        if books.left.get("quantization_method") in ("bnb", "bitsandbytes"):
            books.take("quantization_method")
    books.unsupported("quantization_bit quantization_method", "peft=qlora has bitsandbytes' 4 bits")
    books.carry("lora_rank", "peft.r", 8, int)
    books.carry("lora_alpha", "peft.lora_alpha", 2 * books.settings["peft.r"])
    books.carry("lora_target", "peft.target_modules", convert=lambda on: "all-linear" if on == "all" else names(on))
    books.carry("additional_target", "peft.modules_to_save", convert=names)
    books.carry_all({key: f"peft.{key}" for key in ("lora_dropout", "use_rslora", "use_dora")})


def _carry_data(books: Conversion, stage: str) -> None:
    folder = str(books.take("dataset_dir", "data"))
    found = [each for each in (Path(folder), books.file.parent / folder) if (each / _INFO).is_file()]
    for key, part in (("dataset", "train"), ("eval_dataset", "eval")):
        listed = names(books.take(key)) if key in books.left else []
        if folder == "ONLINE":
            sources: list[dict[str, Any]] = [{"path": name} for name in listed]
        elif found:
            sources = [_source(books, found[0], name, stage) for name in listed]
        else:
            sources = [{"path": MISSING}] * bool(listed)
            books.check(f"There is no {Path(folder, _INFO)} here. Import again where it is.")
        if part == "train" and str(books.take("mix_strategy")).startswith("interleave"):
            shares = names(books.take("interleave_probs", [1] * len(sources)))
            sources = [source | {"weight": float(share)} for source, share in zip(sources, shares, strict=False)]
        carry_sources(books, part, sources)
    books.settings.setdefault("data.train", MISSING)
    carry_held_out_share(books, "val_size")
    books.unsupported("max_samples", "every row is read; args.max_steps shortens a run")
    books.carry("cutoff_len", "data.max_length", 2048)
    books.carry("disable_shuffling", "data.shuffle", convert=lambda off: not off)
    for key, tokens in (("train_on_prompt", "everything"), ("mask_history", "last_answer")):
        if books.take(key):
            books.settings["data.train_on"] = tokens


def _source(books: Conversion, folder: Path, name: str, stage: str) -> dict[str, Any]:
    try:
        known = dict(json.loads((folder / _INFO).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {folder / _INFO}: {error}") from error
    if name not in known:
        raise UserError(f"{folder / _INFO} has no data set '{name}'.{did_you_mean(name, known)}")
    entry = books.inside(f"{_INFO}: {name}", known[name], {})
    entry.carry("file_name", "path", convert=lambda file: str(folder / file))
    entry.carry_all({"hf_hub_url": "path", "subset": "subset", "folder": "subset", "split": "split"})
    entry.settings.setdefault("path", MISSING)
    entry.not_needed("ms_hub_url om_hub_url", "hftrain reads from the Hugging Face Hub")
    entry.not_needed("formatting ranking", "rows are known by their columns")
    if all(tag in _USUAL_TAGS for tag in dict(entry.left.get("tags", {})).values()):
        entry.not_needed("tags", "those names are recognised")
    columns = entry.inside("columns", entry.take("columns", {}))
    prompt, query = columns.take("prompt"), columns.take("query")
    if (prompt, query) not in ((None, None), ("instruction", "input")):
        asked = f"{{{prompt or 'instruction'}}}\\n{{{query}}}" if query else prompt
        entry.settings["columns.text" if stage == "pt" else "columns.prompt"] = asked
    if unnamed := sorted((columns_of(entry.settings["path"]) or set()) & {"system", "history"} - columns.left.keys()):
        entry.settings["ignore"] = unnamed
        books.check(
            f"LLaMA-Factory reads no {' or '.join(unnamed)} column that {_INFO} does not name, so it is ignored."
        )
    if columns.left.get("history") == "history":
        columns.take("history")
        if stage == "sft" and not books.left.get("mask_history"):
            books.check(
                "LLaMA-Factory also trains the answers in the history column, and hftrain only reads them. "
                "To train them, give each row as one chat under messages."
            )
    columns.unsupported("history", "rename that column to history")
    for key in (*_PARTS, "system", "tools", "chosen", "rejected"):
        columns.carry(key, f"columns.{_PARTS.get(key, key)}")
    columns.close()
    entry.close()
    return entry.settings
