"""hftrain import: other tools' configs, as people write them, become configs that train the same thing."""

import dataclasses
import json
import random
import re
from pathlib import Path

import pytest
import yaml

import hftrain
from hftrain.cli.main import main
from hftrain.config.compose import load_config
from hftrain.errors import UserError

AXOLOTL = """
base_model: org/model
model_type: LlamaForCausalLM
load_in_8bit: false
load_in_4bit: true
adapter: qlora
datasets:
  - path: org/instructions
    type: alpaca
  - path: json
    data_files: [a.jsonl, b.jsonl]
    type: chat_template
    field_messages: turns
    roles_to_train: [assistant]
    roles: {user: [human, user], assistant: [gpt]}
    message_property_mappings: {role: from, content: value}
val_set_size: 0.05
output_dir: ./outputs/out
sequence_len: 2048
sample_packing: true
lora_model_dir:
lora_r: 32
lora_alpha: 16
lora_dropout: 0.05
lora_target_linear: true
wandb_project:
gradient_accumulation_steps: 4
micro_batch_size: 2
num_epochs: 4
optimizer: paged_adamw_32bit
learning_rate: 2e-4
bf16: auto
gradient_checkpointing: true
flash_attention: true
warmup_ratio: 0.1
evals_per_epoch: 4
saves_per_epoch: 1
weight_decay: 0.01
loss_watchdog_threshold: 5.0
deepspeed: deepspeed_configs/zero2.json
special_tokens:
  pad_token: "<pad>"
"""
LLAMA_FACTORY = """
model_name_or_path: org/model
trust_remote_code: true
stage: sft
do_train: true
lora_target: q_proj,v_proj
dataset: faq, talk
template: llama3
max_samples: 1000
overwrite_cache: true
output_dir: saves/sft
save_steps: 500
plot_loss: true
report_to: none
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
lr_scheduler_type: cosine
warmup_ratio: 0.1
ddp_timeout: 180000000
resume_from_checkpoint: null
mask_history: true
hf_hub_token: hf_abcdefghijklmnopqrstuvwxyzABCDEFGH
swanlab_api_key: very-secret-value
"""
INFO = {
    "faq": {"file_name": "faq.json", "columns": {"prompt": "q", "query": "more", "response": "a"}},
    "talk": {"hf_hub_url": "org/talk", "formatting": "sharegpt", "subset": "en", "columns": {"messages": "items"}},
}
TRL = """
model_name_or_path: org/model
torch_dtype: bfloat16
dataset_name: org/chats
dataset_config: all
eval_strategy: steps
eval_steps: 100
use_peft: true
gradient_accumulation_steps: 2
push_to_hub: true
hub_model_id: me/mine
packing: false
"""


@pytest.fixture
def imported(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps(INFO))

    def run(text, *options, name="theirs.yaml"):
        Path(name).write_text(text if isinstance(text, str) else yaml.safe_dump(text))
        capsys.readouterr()
        main(["import", name, *options])
        printed = capsys.readouterr()
        Path("ours.yaml").write_text(printed.out)
        return printed.out, " ".join(printed.err.split())

    return run


def ours():
    return load_config(["ours.yaml"])


def section(notes, title):
    titles = "Carried:|defaults, written out:|Not needed:|Not supported, and left out:|Check:"
    return re.split(titles, notes.partition(title)[2])[0]


def test_axolotl(imported):
    _, notes = imported(AXOLOTL, "--devices", "2")
    config = ours()
    assert (config.model.name, config.method.name, config.train_batch_size) == ("org/model", "sft", 2 * 4 * 2)
    assert config.peft.name == "qlora"
    assert config.peft.options == {"r": 32, "lora_alpha": 16, "lora_dropout": 0.05, "target_modules": "all-linear"}
    sources = [(source.path, source.columns.messages) for source in config.data.sources("train")]
    assert sources == [("org/instructions", None), ("a.jsonl", "turns"), ("b.jsonl", "turns")]
    assert (config.data.eval_fraction, config.data.max_length, config.data.overflow) == (0.05, 2048, "drop")
    expected = {"learning_rate": 2e-4, "num_train_epochs": 4, "lr_scheduler_type": "cosine", "warmup_steps": 0.1}
    expected |= {"optim": "paged_adamw_32bit", "weight_decay": 0.01, "activation_checkpointing": True}
    assert config.args.items() >= (expected | {"eval_steps": 1 / 16, "save_strategy": "epoch"}).items()
    assert re.findall(r"(\S+):", section(notes, "Not supported, and left out:")) == [
        "deepspeed",
        "loss_watchdog_threshold",
    ]
    assert "16 x 2048 tokens" in notes and "Alpaca's own prompt" in notes


def test_llama_factory(imported):
    printed, notes = imported(LLAMA_FACTORY)
    config = ours()
    assert config.peft.options == {"r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"]}
    assert (config.train_batch_size, config.data.max_length, config.data.train_on) == (8, 2048, "last_answer")
    assert config.args.items() >= {"learning_rate": 5e-5, "num_train_epochs": 3, "warmup_steps": 0.1}.items()
    faq, talk = config.data.sources("train")
    assert (faq.path, faq.columns.completion) == ("data/faq.json", "a")
    assert (talk.path, talk.subset, talk.columns.messages) == ("org/talk", "en", "items")
    assert "max_samples" in section(notes, "Not supported")
    assert "hf_abc" not in printed + notes and "very-secret" not in printed + notes


def test_llama_factory_without_its_list_of_data_sets(imported):
    assert "no elsewhere/dataset_info.json" in imported(LLAMA_FACTORY + "dataset_dir: elsewhere")[1]
    assert ours().data.train == "FILL_IN"


@pytest.mark.parametrize("method", ["sft", "dpo", "kto", "reward", "grpo"])
def test_the_defaults_are_those_of_the_installed_trl(imported, method):
    trl = pytest.importorskip("trl")
    name = "RewardConfig" if method == "reward" else f"{method.upper()}Config"
    kinds = (getattr(trl, name), trl.ModelConfig, trl.ScriptArguments)
    theirs = {field.name: field.default for kind in kinds for field in dataclasses.fields(kind)}
    imported(TRL, "--method", method)
    config = ours()
    for key in ("learning_rate", "num_train_epochs", "warmup_steps"):
        assert config.args[key] == theirs[key]
    assert config.train_batch_size == 2 * theirs["per_device_train_batch_size"] // theirs.get("num_generations", 1)
    assert config.data.max_length == theirs.get("max_length")
    assert list(config.peft.options.values()) == [
        theirs[f"lora_{key}"] for key in ("r", "alpha", "target_modules", "dropout")
    ]
    assert (config.data.eval, config.data.eval_split) == ("org/chats", theirs["dataset_test_split"])
    assert (config.hub.repo, config.data.subset, config.method.name) == ("me/mine", "all", method)


def test_what_must_be_filled_in_is_named(imported):
    notes = imported(
        {"model_name_or_path": "m", "push_to_hub": True, "hub_model_id": "mine", "dataset_mixer": {"a": 1}}
    )[1]
    assert "Replace FILL_IN in data.train" in notes and "add hub.repo=OWNER/NAME" in notes and ours().hub.repo is None


def test_trls_method_is_guessed_and_its_rewards_are_carried(imported):
    pytest.importorskip("trl")
    imported(TRL + "loss_type: ipo", name="llama_dpo.yaml")
    assert (ours().method.name, ours().args["loss_type"]) == ("dpo", ["ipo"])
    imported(TRL + "reward_funcs: [think_format_reward, mine.is_short]\nreward_weights: [1, 0.5]\nnum_generations: 4")
    assert (ours().method.name, ours().train_batch_size) == ("grpo", 4)
    assert ours().trainer.options["rewards"] == {
        "think_format_reward": {"_target_": "trl.rewards.think_format_reward", "as_messages": True},
        "is_short": {"_target_": "mine.is_short", "as_messages": True, "weight": 0.5},
    }


@pytest.mark.parametrize("text", [AXOLOTL, LLAMA_FACTORY, TRL], ids=["axolotl", "llama-factory", "trl"])
def test_whichever_keys_a_file_has_each_is_named_and_the_result_is_valid(imported, text):
    rng, whole = random.Random(0), yaml.safe_load(text) | {"made_up": 1, "also_made_up": {"x": 1}}
    needed = ("base_model", "model_name_or_path", "stage", "datasets", "dataset", "dataset_name")
    for _ in range(6):
        values = {key: value for key, value in whole.items() if key in needed or rng.random() < 0.6}
        notes = imported(values)[1].partition("Check:")[0]
        assert set(values) <= set(re.findall(r"(?<![\w.])\w+(?![\w=])", notes))
        assert ours().model.name == "org/model"


def test_imported_configs_train_on_the_same_text(imported, tiny_llama):
    Path("data/faq.json").write_text(json.dumps([{"q": "Is it free?", "more": "In May.", "a": "Yes."}] * 4))
    mapping = {"field_instruction": "q", "field_input": "more", "field_output": "a", "format": "{instruction}\n{input}"}
    common = {"max_steps": 1, "learning_rate": 1e-3, "lora_alpha": 4}
    axolotl = {"base_model": str(tiny_llama), "adapter": "lora", "lora_r": 2, "sequence_len": 128}
    axolotl |= {"datasets": [{"path": "data/faq.json", "type": mapping}]}
    factory = {"model_name_or_path": str(tiny_llama), "dataset": "faq", "lora_rank": 2, "cutoff_len": 128}
    for number, (values, modules) in enumerate([(axolotl, 2), (factory, 7)]):
        imported(common | values | {"output_dir": f"run{number}"})
        example = next(hftrain.inspect("ours.yaml").examples())
        assert "Is it free?\nIn May." in example["text"] and example["trained"] == ["Yes.<|im_end|>"]
        saved = json.loads((hftrain.train("ours.yaml").model_dir / "adapter_config.json").read_text())
        assert (saved["r"], len({name.rpartition(".")[2] for name in saved["target_modules"]})) == (2, modules)


@pytest.mark.parametrize(
    ("row", "tokens"),
    [
        ({"prompt": "a", "completion": "b"}, "answers"),
        ({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}, "everything"),
    ],
)
def test_trls_default_mask_follows_the_rows(imported, row, tokens):
    Path("rows.jsonl").write_text(json.dumps(row))
    imported({"model_name_or_path": "org/model", "datasets": [{"path": "json", "data_files": "rows.jsonl"}]})
    assert (ours().data.train, ours().data.train_on) == ("rows.jsonl", tokens)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("base_model: m\nrl: orpo", "rl: hftrain has no orpo"),
        ("model_name_or_path: m\nstage: ppo", "stage: hftrain has no ppo"),
        ("model_name_or_path: m\ndataset: fqa", "Did you mean faq"),
        ("base_model: m\nmicro_batch_size: two", "micro_batch_size: it must be a whole number"),
        ("base_model: m\ndatasets: [a]", "datasets[0]: it must hold keys"),
        ("base_model: m\nweight_decay: much", "weight_decay"),
        ("base_model: m\nsequence_len: long", "data.max_length='long'"),
        ("model: {name: m}", "needs no import"),
        ("- a", "must hold keys and values"),
    ],
)
def test_what_cannot_be_converted_is_refused(imported, capsys, text, words):
    with pytest.raises(SystemExit) as stop:
        imported(text)
    printed = capsys.readouterr()
    assert stop.value.code == 2 and words in printed.err and not printed.out


@pytest.mark.parametrize(("text", "tool"), [(AXOLOTL, "Axolotl"), (LLAMA_FACTORY, "LLaMA-Factory"), (TRL, "TRL")])
def test_their_file_given_to_hftrain_points_to_import(tmp_path, text, tool):
    (tmp_path / "a.yml").write_text(text)
    with pytest.raises(UserError, match=f"config for {tool}. Convert it with: hftrain import "):
        load_config([str(tmp_path / "a.yml")])


@pytest.mark.parametrize(("key", "words"), [("base_model", "model.name"), ("micro_batch_size", "the whole step")])
def test_their_keys_get_the_right_hint(key, words):
    with pytest.raises(UserError, match=words):
        load_config(["model.name=m", "data.train=d", f"{key}=2"])


TRL_SFT = {"model_name_or_path": "org/model", "dataset_name": "org/rows"}


def test_what_trl_does_despite_its_keys_is_kept(imported):
    Path("out/checkpoint-5").mkdir(parents=True)
    theirs = {"shuffle_dataset": False, "max_length": None, "output_dir": "out/", "dataset_test_split": "test"}
    _, notes = imported(TRL_SFT | theirs | {"eval_strategy": "epoch"}, "--method", "sft")
    config = ours()
    assert (config.data.shuffle, config.data.max_length, config.output_dir) == (True, None, "out-hftrain")
    assert config.args["load_best_model_at_end"] is False and "max_length was null" in section(notes, "Check:")


def test_rewards_that_end_alike_are_all_kept(imported):
    imported(TRL_SFT | {"reward_funcs": ["sums.reward", "style.reward"]}, "--method", "grpo")
    assert [each["_target_"] for each in ours().trainer.options["rewards"].values()] == ["sums.reward", "style.reward"]


CHAT = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}


@pytest.mark.parametrize(("more", "prompt"), [({"input": "In May."}, "Q: Free? In May. A:"), ({}, "Only: Free?")])
def test_axolotls_format_has_the_input_if_the_file_does(imported, tiny_llama, more, prompt):
    Path("rows.jsonl").write_text(json.dumps({"instruction": "Free?", "output": "Yes."} | more))
    kind = {"format": "Q: {instruction} {input} A:", "no_input_format": "Only: {instruction}", "field_system": "system"}
    imported({"base_model": str(tiny_llama), "datasets": [{"path": "rows.jsonl", "type": kind}], "sequence_len": 128})
    assert f"\n{prompt}<|im_end|>" in next(hftrain.inspect("ours.yaml").examples())["text"]


@pytest.mark.parametrize("columns", [{}, {"system": "system", "history": "history"}])
def test_llama_factory_reads_only_the_columns_that_it_is_told_of(imported, tiny_llama, columns):
    row = {"instruction": "Free?", "output": "Yes.", "system": "Be brief.", "history": [["Hello", "Good day"]]}
    Path("data/faq.json").write_text(json.dumps([row]))
    Path("data/dataset_info.json").write_text(json.dumps({"faq": {"file_name": "faq.json", "columns": columns}}))
    _, notes = imported({"model_name_or_path": str(tiny_llama), "stage": "sft", "dataset": "faq", "cutoff_len": 256})
    text = next(hftrain.inspect("ours.yaml").examples())["text"]
    assert ("Be brief." in text) == ("Good day" in text) == ("also trains the answers" in notes) == bool(columns)


@pytest.mark.parametrize(
    ("theirs", "keeps_best"),
    [
        ({}, False),
        ({"early_stopping_patience": 3}, True),
        ({"eval_steps": 10, "save_steps": 20}, True),
        ({"eval_steps": 10, "save_steps": 15}, False),
        ({"eval_steps": 10, "save_steps": 20, "load_best_model_at_end": False}, False),
    ],
)
def test_axolotls_choice_of_the_final_checkpoint(imported, theirs, keeps_best):
    imported({"base_model": "org/model", "datasets": [{"path": "org/rows"}], "val_set_size": 0.1} | theirs)
    assert ours().args["load_best_model_at_end"] == keeps_best


def test_keys_that_are_there_but_do_nothing(imported):
    Path("rows.jsonl").write_text(json.dumps(CHAT))
    trl = {"model_name_or_path": "org/model", "datasets": [{"path": "json", "data_files": "rows.jsonl"}]}
    imported(trl | {"completion_only_loss": True, "dataset_text_field": "text"})
    assert (ours().data.train_on, ours().data.columns.text) == ("everything", None)
    imported({"model_name_or_path": "org/model", "stage": "sft", "val_size": 0.0, "eval_strategy": "steps"})
    assert "eval_strategy" not in ours().args
    axolotl = {"base_model": "org/model", "datasets": [{"path": "org/rows"}], "shuffle_merged_datasets": False}
    imported(axolotl | {"wandb_project": "mine", "wandb_mode": "disabled"})
    assert ours().args.get("report_to") != "wandb" and ours().data.shuffle
    imported(axolotl | {"curriculum_sampling": True})
    assert not ours().data.shuffle
