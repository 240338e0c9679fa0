"""Text reaches the config as it was typed, and comes back from config.yaml unchanged."""

import json
import random
from pathlib import Path

import pytest

from hftrain.cli import sweep
from hftrain.cli.main import main
from hftrain.commands.push import _hub_config
from hftrain.config.compose import load_config, to_yaml
from hftrain.config.overrides import hydra_value, parse_value
from hftrain.config.targets import bind
from hftrain.errors import UserError
from hftrain.runs.folder import read_config, read_state

BASE = ["model.name=org/model", "data.train=rows.jsonl"]
WORDS = "1.10 007 1e3 1_000 true no 1234e56 2024 12:30".split()  # noqa: SIM905
SETTINGS = """
model: {{name: org/model, revision: {0}, new_tokens: [{0}]}}
data:
  subset: {0}
  system: {0}
  train:
    - {0}
    - {{path: a, sheet: {0}, weight: 1.50, columns: {{label: {0}}}}}
args: {{run_name: {0}, max_steps: 1_0}}
"""


def assert_is_everywhere(word, config):
    plain, source = config.data.train
    texts = [config.model.revision, *config.model.new_tokens, config.data.subset, config.data.system]
    assert [*texts, plain, source.sheet, source.columns.label, str(config.args["run_name"])] == [word] * 8
    assert (source.weight, config.args["max_steps"]) == (1.5, 10)


def stored_and_read(config):
    Path("stored.yaml").write_text(to_yaml(config.to_dict()), encoding="utf-8")
    return load_config(["stored.yaml"])


@pytest.mark.parametrize("word", WORDS)
def test_a_word_stays_as_typed(word):
    keys = ("model.revision", "data.subset", "data.system", "args.run_name")
    sources = f"data.train=[{word}, {{path:a,sheet: {word},weight:1.50,columns:{{label:{word}}}}}]"
    words = [*(f"{key}={word}" for key in keys), f"model.new_tokens=[{word}]", sources, "args.max_steps=1_0"]
    assert_is_everywhere(word, config := load_config([*BASE, *words]))
    assert stored_and_read(config) == config

    Path("cfgs/recipe").mkdir(parents=True)
    Path("cfgs/recipe/mine.yaml").write_text("# @package _global_" + SETTINGS.format(word))
    for first in ("cfgs/recipe/mine.yaml", "recipe=mine"):
        assert_is_everywhere(word, load_config([first]))
    assert _hub_config({}, [f"hub.tags=[{word}]"]).tags == [word]


def test_quantities_flags_and_null_keep_their_meaning():
    Path("job.yaml").write_text("time_limit: 1:30:00\nslurm: {time: 12:00:00, options: {exclusive: yes, nice: 1}}")
    config = load_config(["job.yaml", *BASE, "data.system=null", "checkpoints.every=1e3", "data.quotes=no"])
    assert (config.time_limit, config.checkpoints.every, config.slurm.time) == ("5400", "1000.0", "12:00:00")
    assert (config.data.system, config.data.quotes) == (None, False)
    assert config.slurm.options == {"exclusive": True, "nice": "1"}


def test_random_prose_survives_the_command_line_and_the_file():
    pieces = [
        *"[]{}():,=#&*!|>%@`'\"\t\n\r\x85\u2028 é",
        r"\(",
        r"\]",
        r"\n",
        "a",
        "1.0",
        "no",
        "- ",
        "<redacted>",
        "$",
    ]
    rng = random.Random(0)
    prose = ["Answer: ", " Be brief ", "[INST]", r"Use \(x\)", "1,000", "int(3)"]
    prose += ["".join(rng.choices(pieces, k=rng.randint(1, 6))) for _ in range(400)]
    for text in prose:
        if text.strip()[:1] not in ("'", '"'):  # Quotes around the whole value are Hydra's.
            assert parse_value(hydra_value(("data", "system"), text, sweep=False)).value() == text
    config = load_config(BASE)
    config.model.new_tokens = [*prose, "${a} \\${b} ${"]
    assert stored_and_read(config).model.new_tokens == config.model.new_tokens


def test_a_space_is_a_value_and_an_open_interpolation_names_its_remedy():
    assert load_config([*BASE, "data.delimiter= "]).data.delimiter == " "
    with pytest.raises(UserError, match="for a literal"):
        load_config([*BASE, "data.system=It costs ${price"])


def test_lists_take_tokens_and_urls_without_quotes():
    words = ["model.new_tokens=[<think>,</think>]", "data.train=[lr=3/a.csv, {path:https://h.test/a?x=1&y=2,weight:2}]"]
    config = load_config([*BASE, *words])
    assert config.model.new_tokens == ["<think>", "</think>"]
    assert (config.data.train[0], config.data.train[1].path) == ("lr=3/a.csv", "https://h.test/a?x=1&y=2")


def test_a_targets_arguments_arrive_as_typed():
    words = ["hooks.a._target_=builtins.dict", r"hooks.a.cost=\${price} each", "hooks.a.prefix=Answer: "]
    assert bind(load_config([*BASE, *words]).hooks["a"], "hooks.a")() == {"cost": "${price} each", "prefix": "Answer: "}


def test_a_sweep_keeps_its_text(monkeypatch):
    trials = []
    monkeypatch.setattr(sweep._Trials, "_train", lambda self, config: trials.append(config))
    urls = [f"https://ann:hunter2@h.test/get?key=hunter{number}&jwt=hunter" for number in (3, 4)]
    words = ["model.revision=1.1,1.10", f"data.train={','.join(urls)}", "data.system=Is it {x}?", "output_dir=lr=3"]
    sweep.sweep([BASE[0], *words])
    assert [(trial.model.revision, trial.data.train) for trial in trials] == [
        (revision, url) for revision in ("1.1", "1.10") for url in urls
    ]
    assert {(trial.data.system, Path(trial.output_dir).parent.name) for trial in trials} == {("Is it {x}?", "lr=3")}
    folders = {trial.output_dir for trial in trials}
    assert len(folders) == 4 and "hunter" not in str(folders)


def test_every_command_takes_a_folder_with_an_equals_sign(basic, chats, capsys):
    run = "runs/lr=3"
    main([*basic, f"output_dir={run}", f"data.eval={chats}", "args.max_steps=1", "evaluation.samples=0"])
    main([f"{run}/config.yaml", "args.max_steps=2"])
    assert [start["step"] for start in read_state(run)["starts"]] == [0, 1] and read_config(run)["output_dir"] == run
    capsys.readouterr()
    main(["evaluate", run, "--json", "--no-base"])
    assert json.loads(capsys.readouterr().out)["model"] == f"{run}/final"
    main(["submit", f"{run}/config.yaml", "--print"])
    assert f"{run}/slurm/SNAPSHOT" in capsys.readouterr().out
    main(["report", run])
    main(["export", run, "models/a=b"])
    Path("questions.txt").write_text("red\n")
    main(["chat", "models/a=b", "--input", "questions.txt", "--max-new-tokens", "1"])
    assert "red" in capsys.readouterr().out and Path(run, "report.html").is_file()
