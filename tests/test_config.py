import subprocess
import sys

import pytest

import hftrain
from hftrain.config.compose import load_config, to_yaml

BASE = ["model.name=org/model", "data.train=rows.jsonl"]


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("model.nmae=x", "model.name"),
        ("+model.typo=3", "Unknown key model.typo"),
        ("train_batchsize=4", "train_batch_size"),
        ("learning_rate=1e-4", "args.learning_rate"),
        ("data.columns.promt=q", "data.columns.prompt"),
        ("train_batch_size=many", "train_batch_size='many'"),
        ("train_batch_size=0", "greater than 0"),
        ("resume=sometimes", "'auto' or 'never'"),
        ("model=gpt2", "model.KEY=VALUE"),
        ("peft=lorra", "peft=lora"),
        ("peft.r=8", "peft=lora"),
        ("method=sfft", "method=sft"),
        ("recipe=nothing", "Unknown recipe"),
        ("trainer.temperature=1", "no option trainer.temperature"),
        ("hooks.done.command=ls", "hooks.done._target_ is required"),
        ("args.evaluation_strategy=steps", "args.eval_strategy"),
        ("args.warmup_ratio=0.1", "args.warmup_steps"),
        ("args.gradient_checkpointing=true", "args.activation_checkpointing"),
        ("args.hub_token=hf_secret", "HF_TOKEN"),
        ("output_dir=${nothing}", "output_dir"),
        ("data.train=[a,", "data.train"),
        ("seed=1,2", "--multirun"),
        ("lora", "not a key=value override"),
    ],
)
def test_a_mistake_names_its_remedy(override, named):
    with pytest.raises(hftrain.UserError) as caught:
        hftrain.train([*BASE, override])
    assert named in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["--help"], 0, "example:"),
        ([*BASE, "sed=1"], 2, "Did you mean seed?"),
        (BASE, 2, "rows.jsonl"),
        (["trian"], 2, "Unknown command"),
    ],
)
def test_help_and_mistakes_are_answered_without_torch(arguments, code, said):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "hftrain", *arguments], capture_output=True, text=True
    )
    assert done.returncode == code
    assert said in done.stdout + done.stderr
    assert " torch\n" not in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "text",
    [
        "Be brief, and kind.",
        "Q: {title} (answer)?",
        "it's 100%",
        'say "hi"',
        "Größe",
        "https://x.y/a.csv?b=1",
        "a\\b, c",
    ],
)
def test_text_needs_no_second_layer_of_quotes(text):
    assert load_config([*BASE, f"data.system={text}"]).data.system == text


def test_a_lone_format_field_is_text():
    assert load_config([*BASE, "data.columns.prompt={title}"]).data.columns.prompt == "{title}"


def test_overrides_beat_the_recipe_which_beats_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cfgs/recipe").mkdir(parents=True)
    (tmp_path / "cfgs/recipe/mine.yaml").write_text("# @package _global_\nseed: 2\ntrain_batch_size: 2\n")
    (tmp_path / "run.yaml").write_text("peft: lora\nseed: 1\ntrain_batch_size: 1\nargs:\n  save_strategy: no\n")
    config = load_config(["run.yaml", *BASE, "recipe=mine", "seed=3", "peft.r=4"])
    assert (config.seed, config.train_batch_size, config.args["save_strategy"]) == (3, 2, "no")
    assert (config.peft.name, config.peft.options["r"], config.peft.options["lora_alpha"]) == ("lora", 4, 32)


def test_adapter_settings_in_a_file_need_no_name_when_peft_is_on_the_command_line(tmp_path):
    (tmp_path / "run.yaml").write_text("peft:\n  r: 4\n")
    assert load_config([str(tmp_path / "run.yaml"), *BASE, "peft=qlora"]).peft.options["r"] == 4


def test_a_resolved_config_composes_to_itself(tmp_path):
    config = load_config([*BASE, "peft=lora", "hooks.a._target_=builtins.print", "data.system='007'"])
    config.hooks["a"].end = "costs ${price} or \\${price}"
    (tmp_path / "config.yaml").write_text(to_yaml(config.to_dict()))
    assert load_config([str(tmp_path / "config.yaml")]).to_dict() == config.to_dict()
    assert load_config([str(tmp_path / "config.yaml"), "peft=none"]).peft.options == {}


def test_defaults_follow_the_config():
    full, lora = load_config(BASE), load_config([*BASE, "peft=lora"])
    assert load_config([*BASE, "auto_settings=false"]).args["learning_rate"] == 2e-5
    assert full.output_dir == load_config([*BASE, "args.logging_steps=1"]).output_dir != lora.output_dir
