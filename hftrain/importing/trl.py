"""The config of one of TRL's scripts, such as `trl sft --config FILE`. It does not say which."""

import re
from itertools import islice
from pathlib import Path
from typing import Any

from hftrain.config.data import DataConfig
from hftrain.data.sources import read_records
from hftrain.importing.conversion import MISSING, Conversion, names
from hftrain.importing.trainer_keys import (
    carry_batch,
    carry_push,
    carry_sources,
    carry_the_rest,
    carry_warm_up,
    hub_sources,
)

RATES = {"sft": 2e-5, "dpo": 1e-6, "kto": 1e-6, "reward": 1e-4, "grpo": 1e-6}
_TELLING_KEYS = {
    "grpo": {"reward_funcs", "num_generations", "reward_model_name_or_path", "use_vllm"},
    "kto": {"desirable_weight", "undesirable_weight"},
    "reward": {"center_rewards_coefficient"},
}
_RENAMED = {
    "model_revision": "model.revision",
    "chat_template_path": "model.chat_template",
    "chat_template": "model.chat_template",
    "dataset_streaming": "data.streaming",
    "streaming": "data.streaming",
    "dataset_text_field": "data.columns.text",
    "max_seq_length": "data.max_length",
}
_LORA = {"lora_modules_to_save": "peft.modules_to_save", "use_rslora": "peft.use_rslora", "use_dora": "peft.use_dora"}
_UNNEEDED = {
    "dtype torch_dtype": "the precision follows the hardware",
    "attn_implementation": "hftrain chooses its own kernels",
    "packing packing_strategy eval_packing padding_free pad_to_multiple_of": "examples are always packed",
    "dataset_num_proc": "the data is cached by itself",
    "eos_token pad_token": "the stop token is the template's, and no padding token is needed",
    "lora_task_type": "it follows from the method",
}
_OWN_REWARDS = ("accuracy_reward", "think_format_reward", "reasoning_accuracy_reward")


def method_of(books: Conversion) -> str:
    telling = [method for method, keys in _TELLING_KEYS.items() if keys & books.left.keys()]
    named = [word for word in re.findall("[a-z]+", books.file.stem.lower()) if word in RATES]
    return [*telling, *named, "dpo" if "beta" in books.left else "sft"][0]


def convert(books: Conversion) -> None:
    if "method" not in books.settings:
        books.settings["method"] = method_of(books)
        books.check(f"The file does not name its script, and looks like {method_of(books)}. If not, give --method.")
    method = books.settings["method"]
    books.carry("model_name_or_path", "model.name")
    if books.left.get("dataset_text_field") == "text":  # TRL's default, which it ignores for chats.
        books.not_needed("dataset_text_field", "that name is recognised")
    books.carry_all(_RENAMED)
    _carry_adapter(books)
    _carry_data(books)
    completions = 1
    if method == "grpo":
        carry_rewards(books)
        completions = books.settings["args.num_generations"] = books.count("num_generations", 8)
        books.carry("max_prompt_length", "data.max_length")
        books.carry("shuffle_dataset", "data.shuffle")
    else:
        books.not_needed("shuffle_dataset", "TRL shuffles each epoch either way, as hftrain does")
        has_no_limit = "max_length" in books.notes.unneeded.get("it has no value", ())
        books.carry("max_length", "data.max_length", None if has_no_limit else 1024)
        if has_no_limit:
            books.check("max_length was null. data.max_length is by default the model's context, up to 4,096.")
        books.default("data.overflow", "drop" if method == "reward" else "truncate")
    if method == "sft":
        _carry_mask(books)
    if method == "dpo" and "loss_type" in books.left:
        books.carry("loss_type", "args.loss_type", convert=names)
    carry_batch(books, "per_device_train_batch_size", 8, completions)
    if books.left.get("packing"):
        books.check("With packing, a batch counted rows of max_length tokens. train_batch_size counts examples.")
    books.carry("learning_rate", "args.learning_rate", RATES[method], float)
    books.carry("num_train_epochs", "args.num_train_epochs", 3)
    carry_warm_up(books, 0)
    carry_push(books, books.take("push_to_hub", False))
    for keys, why in _UNNEEDED.items():
        books.not_needed(keys, why)
    carry_the_rest(books)


def carry_rewards(books: Conversion) -> None:
    """A name with dots is a function's, and one with a slash a model's."""
    rewards = [*names(books.take("reward_model_name_or_path", [])), *names(books.take("reward_funcs", []))]
    if len(weights := names(books.take("reward_weights", [1] * len(rewards)))) != len(rewards):
        raise books.error("reward_weights", f"there must be one for each of the {len(rewards)} reward(s)")
    for reward, weight in zip(rewards, map(float, weights), strict=True):
        path = f"trl.rewards.{reward}" if reward in _OWN_REWARDS else reward
        entry = {"model": path} if "/" in path else {"_target_": path, "as_messages": True}
        name = re.sub(r"\W", "_", re.split("/" if "/" in path else r"\.", path)[-1])
        while f"trainer.rewards.{name}" in books.settings:
            name += "_"
        books.settings[f"trainer.rewards.{name}"] = entry | ({"weight": weight} if weight != 1 else {})
    books.check(
        "as_messages gives a reward lists of messages, as TRL does for chats. Remove it if the prompts are plain text."
        if rewards
        else "The file names no reward. Add one: see docs/methods.md."
    )


def _carry_adapter(books: Conversion) -> None:
    if not books.take("use_peft"):
        unused = " ".join([*_LORA, "lora_r lora_alpha lora_dropout lora_target_modules"])
        return books.not_needed(unused, "there is no adapter")
    books.settings["peft.name"] = "qlora" if books.take("load_in_4bit") else "lora"
    books.carry("lora_r", "peft.r", 16)
    books.carry("lora_alpha", "peft.lora_alpha", 32)
    books.carry("lora_dropout", "peft.lora_dropout", 0.05)
    books.carry_all(_LORA)
    if "lora_target_modules" in books.left:
        modules = names(books.take("lora_target_modules"))
        books.settings["peft.target_modules"] = "all-linear" if modules == ["all-linear"] else modules
    books.default("peft.target_modules", None)  # PEFT then chooses by the architecture.


def _carry_data(books: Conversion) -> None:
    if isinstance(entries := books.take("datasets"), list):
        sections = [books.inside(f"datasets[{at}]", entry, {}) for at, entry in enumerate(entries)]
        sources = [source for entry in sections for source in hub_sources(entry, entry.take("path", MISSING))]
        books.not_needed("dataset_name dataset_config dataset_train_split dataset_test_split", "datasets wins")
        books.carry("test_split_size", "data.eval_fraction")
        return carry_sources(books, "train", sources)
    books.settings["data.train"] = books.take("dataset_name", MISSING)
    books.carry_all({"dataset_config": "data.subset", "dataset_train_split": "data.split"})
    if books.left.get("eval_strategy", books.left.get("evaluation_strategy")) in (None, False, "no"):
        return books.not_needed("dataset_test_split", "eval_strategy is off")
    books.settings["data.eval"] = books.settings["data.train"]
    books.carry("dataset_test_split", "data.eval_split", "test")


def _carry_mask(books: Conversion) -> None:
    """Left to itself, TRL trains every token of a chat, and only the completion of a prompt and completion."""
    answers, completions = books.take("assistant_only_loss"), books.take("completion_only_loss")
    if answers:
        return
    if completions is False:
        books.settings["data.train_on"] = "everything"
    elif (has_prompts := _has_prompts(books.settings["data.train"])) is None and completions:
        books.check("If the rows are chats, TRL trained all their tokens in spite of completion_only_loss.")
    elif not has_prompts:
        books.default("data.train_on", "everything")
        books.check("TRL trains all of a chat. If the rows have a prompt and a completion, remove data.train_on.")


def _has_prompts(sources: Any) -> bool | None:
    """None if that cannot be told without a download."""
    data = DataConfig(train=sources)
    if not all(Path(source.path).exists() for source in data.sources("train")):
        return None
    return any("completion" in record.parts for record in islice(read_records(data), 1))
