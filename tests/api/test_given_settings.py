"""A dict says what the same command line says."""

import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import hftrain
from hftrain import UserError
from hftrain.api.given_settings import as_overrides
from hftrain.api.isolation import isolated
from hftrain.config.compose import load_config
from hftrain.evaluation import rewards

BASE, WORDS = {"model.name": "org/model", "data.train": "a.csv"}, ["model.name=org/model", "data.train=a.csv"]


@isolated
def config_of(overrides, **given):
    return load_config(as_overrides(overrides, **given)).to_dict()


@pytest.mark.parametrize(
    ("values", "line"),
    [
        ({}, ""),
        ({"method": "classify", "peft": "lora", "peft.r": 8}, "method=classify peft=lora peft.r=8"),
        ({"peft": {"name": "lora", "r": np.int64(8)}}, "peft=lora peft.r=8"),
        ({"args": {"learning_rate": 1e-4}, "args.max_steps": 3}, "args.learning_rate=1e-4 args.max_steps=3"),
        ({"recipe": "grpo_math", "train_batch_size": 3}, "recipe=grpo_math train_batch_size=3"),
        ({"data": {"eval": Path("b/c.csv"), "columns.text": "007"}}, "data.eval=b/c.csv data.columns.text=007"),
        ({"data.eval": (Path("b"), {"path": "c", "name": "d"})}, "data.eval=[b,{path:c,name:d}]"),
        ({"data.max_length": None, "data.shuffle": False}, "data.max_length=null data.shuffle=false"),
        (
            {"method": "grpo", "trainer.rewards": {"r": (partial(rewards.regex, pattern="a"), 0.5)}},
            "method=grpo trainer.rewards.r._target_=hftrain.evaluation.rewards.regex trainer.rewards.r.pattern=a "
            "trainer.rewards.r.weight=0.5",
        ),
    ],
)
def test_a_dict_gives_the_config_and_the_folder_of_the_command_line(values, line):
    assert config_of(BASE | values) == load_config([*WORDS, *line.split()]).to_dict()


def test_text_stays_text():
    rng, pieces = random.Random(0), ["${x}", "\\", "'", '"', ",", " ", "\n", "[", "}", "é", "=", "#", "a"]
    texts = ["${x}", "007", "a,b", "null", "1e3", "no", "", "[a]"]
    texts += ["".join(rng.choices(pieces, k=5)) for _ in range(30)]
    options = {f"text{index}": text for index, text in enumerate(texts)} | {"all": texts, "by": {"^a.b": 1}}
    config = config_of(BASE | {"data.system": "${x}", "hooks.h": {"_target_": "a.b", **options}})
    assert (config["data"]["system"], config["hooks"]["h"]) == ("${x}", {"_target_": "a.b", **options})


def test_a_file_and_a_result_s_config_are_settings_too():
    Path("a.yaml").write_text("model: {name: org/model}\ndata: {train: a.csv}\npeft: lora\nmethod: dpo\n")
    expected = load_config(["a.yaml"]).to_dict()
    assert config_of("a.yaml") == config_of(Path("a.yaml")) == config_of(expected) == expected
    assert config_of("a.yaml", train_data=Path("b.csv"))["data"]["train"] == "b.csv"


def test_lambdas_differ_by_their_code_alone():
    def folder(source):
        return config_of(BASE | {"method": "grpo"}, rewards=[eval(source)])["output_dir"]

    assert folder("lambda c: [len(x) for x in c]") == folder("\n\nlambda c: [len(x)  for x in c]")
    assert folder("lambda c: [len(x) for x in c]") != folder("lambda c: [-len(x) for x in c]")


@pytest.mark.parametrize(
    ("overrides", "given", "message"),
    [
        ("model.name=x", {}, "Put key=value strings in a list"),
        ([{"text": "a"}], {}, "type dict. Rows go in train_data="),
        (None, {}, "type NoneType"),
        ("missing.yaml", {}, "Cannot read the config file missing.yaml"),
        (BASE | {"model": {"nmae": "x"}}, {}, "Unknown key model.nmae. Did you mean model.name?"),
        (BASE | {"model": {"name": "x"}}, {}, "model.name is given twice"),
        (BASE, {"train_data": [{"text": "a"}]}, "data.train is given twice"),
        (BASE | {"args.optim": object()}, {}, "args.optim cannot be of type object"),
        (BASE | {"method": "clasify"}, {}, "Did you mean method=classify?"),
        (BASE | {"method.encoder": object()}, {}, "method.encoder must be a function or a class"),
        (BASE, {"hooks": [3]}, "hooks.int._target_ must be a function or a class"),
        (BASE, {"callbacks": [object()]}, "type object is not a TrainerCallback"),
        (BASE, {"metrics": {"my score": len}}, "the name 'my score'"),
        (BASE, {"rewards": [len]}, "method=sft has no option trainer.rewards"),
    ],
)
def test_mistakes_are_named(overrides, given, message):
    with pytest.raises(UserError) as error:
        hftrain.train(overrides, **given)
    assert message in str(error.value)
