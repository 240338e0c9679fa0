import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hftrain
from hftrain import UserError, choices
from hftrain.config.checkpointing import seconds
from hftrain.config.compose import load_config
from hftrain.runs import folder
from hftrain.runs.review import read_estimates
from hftrain.runs.secrets import redact
from tests.runs.helpers import curve, hook, same_weights

FORMAT_1 = Path(__file__).parent / "format_1"


def test_the_folder_follows_the_contract(unbroken):
    state = json.loads((unbroken / "run.json").read_text())
    expected = {"format_version": 2, "status": "finished", "exit_code": 0, "step": 6, "world_size": 1}
    assert expected.items() <= state.items() and state["engine"] == "single"
    assert state["versions"]["hftrain"] == hftrain.__version__ and "git_commit" in state
    assert state["data"]["examples"] == 11
    before, first = map(json.loads, (unbroken / "metrics.jsonl").read_text().splitlines()[:2])
    assert before["step"] == 0 and "eval_loss" in before
    assert {"step", "elapsed", "loss", "learning_rate"} <= first.keys()
    assert [folder.find_run(unbroken / name) for name in ("", "final", "checkpoint-2")] == [unbroken] * 3


def test_config_yaml_repeats_the_run(unbroken, out):
    hftrain.train([str(unbroken / "config.yaml"), f"output_dir={out}"])
    assert same_weights(out / "final", unbroken / "final")


def test_a_run_in_format_1_continues(tmp_path, monkeypatch):
    """The fixture is a run that release 0.1.0 stopped at steps 1 and 2 of 4. Never regenerate it."""
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    stored, stored_curve = folder.read_state("run"), curve("run")
    assert (stored["format_version"], stored["status"], stored["step"]) == (1, "interrupted", 2)
    result = hftrain.train(["run/config.yaml", "time_limit=null"])
    state = folder.read_state("run")
    assert (state["run_id"], [start["step"] for start in state["starts"]]) == (stored["run_id"], [0, 1, 2])
    assert curve("run")[:2] == stored_curve and [row[0] for row in curve("run")] == [1, 2, 3, 4]
    assert result.model_dir.is_dir() and state["format_version"] == 2


def test_a_run_in_format_2_continues(tmp_path, monkeypatch):
    """The fixture trains format 1's model on its data, and was stopped at step 1 of 4. Never regenerate it."""
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("run"))
    shutil.copytree(FORMAT_1.with_name("format_2"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    stored, stored_curve = folder.read_state("run"), curve("run")
    assert (stored["format_version"], stored["step"], stored["best"]["checkpoint"]) == (2, 1, "checkpoint-1")
    hftrain.train(["run/config.yaml", "time_limit=null"])
    state = folder.read_state("run")
    assert (state["run_id"], [start["step"] for start in state["starts"]]) == (stored["run_id"], [0, 1])
    assert state["scores_since"] == 0 and not list(Path("run").glob("broken-*"))
    assert curve("run")[:2] == stored_curve and curve("run")[-1][0] == 4


def test_a_run_with_chosen_settings_keeps_them_and_what_its_verdict_needs(tmp_path, monkeypatch):
    """The fixture set no rate or length, and was stopped at step 16 of 30. Never regenerate it."""
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("run"))
    shutil.copytree(FORMAT_1.with_name("format_2"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    stored, stored_curve = folder.read_state("chosen"), curve("chosen")
    monkeypatch.setattr(choices, "_MOST_EPOCHS", 2)  # As a later release with other rules would.
    monkeypatch.setattr(choices, "_BERT_BASE", 1)
    first_command = ["model.name=model", "data.train=train.jsonl", "data.eval_fraction=0.25", "train_batch_size=2"]
    hftrain.train([*first_command, "args.use_cpu=true", "output_dir=chosen"])
    state = folder.read_state("chosen")
    assert (state["run_id"], state["chosen"], state["step"]) == (stored["run_id"], stored["chosen"], 30)
    assert curve("chosen")[: len(stored_curve)] == stored_curve and not list(Path("chosen").glob("broken-*"))
    assert list(read_estimates(Path("chosen"), folder.read_metrics("chosen"))) == list(range(0, 31, 3))
    with np.load("chosen/checkpoint-30/row_losses.npz") as saved:
        assert saved["sums"][2].tolist() == [9] * 6  # Every epoch but the first.


@pytest.mark.parametrize("name", ["run.json", "checkpoint-6/complete.json"])
def test_a_newer_format_is_refused(train, unbroken, out, name):
    shutil.copytree(unbroken, out)
    folder.write_json(out / name, {"format_version": 3})
    with pytest.raises(UserError, match=r"format version 3.*Upgrade hftrain"):
        train("args.max_steps=7")


def test_no_secret_is_written(train, out, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", "open-sesame-12345")
    token = "hf_" + "a1B2" * 9
    with pytest.raises(Exception, match=token):
        train("args.max_steps=1", *hook("a", path=tmp_path / "no" / token, text="${oc.env:MY_SERVICE_TOKEN}"))
    written = b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file())
    assert token.encode() not in written and b"open-sesame" not in written
    assert "<redacted>" in (out / "train.log").read_text()


def test_redaction_spares_ordinary_settings():
    ordinary = {"pad_token": "<pad>", "new_tokens": ["<a>"], "token_budget": 5, "system": "Mail me@example.com?x=1"}
    assert redact(ordinary) == ordinary
    secrets = {"token": "abc", "wandb_api_key": "abc", "train": ["https://me:abc@example.com/a.csv?x=1&sig=abc"]}
    assert redact(secrets) == {
        "token": "<redacted>",
        "wandb_api_key": "<redacted>",
        "train": ["https://<redacted>@example.com/a.csv?x=1&sig=<redacted>"],
    }


def test_the_default_folder_follows_what_defines_the_run():
    def default(*overrides):
        return load_config(["model.name=m", "data.train=d", *overrides]).output_dir

    free = ["args.max_steps=9", "args.num_train_epochs=7", "args.save_steps=3", "args.logging_steps=1", "data.eval=e"]
    free += ["args.report_to=wandb", "time_limit=1h", "tracking.name=n", "checkpoints.every=1m", "accept_changes=true"]
    assert default(*free) == default()
    defining = ["seed=1", "args.learning_rate=1", "train_batch_size=2", "peft=lora", "data.train=e", "model.name=x/m"]
    assert len({default(), *map(default, defining)}) == len(defining) + 1


def test_durations():
    assert [seconds(text) for text in ("90", "0.5", "45m", "1h30m", "2d", "1h 5s")] == [
        90,
        0.5,
        2700,
        5400,
        172800,
        3605,
    ]
    for text in ("", "0", "-5", "m", "5x", "1:30", "1h30"):
        with pytest.raises(ValueError, match="not a length of time"):
            seconds(text)


def test_what_windows_lacks_is_not_asked_for(tmp_path, monkeypatch):
    code = "import signal, sys; del signal.SIGUSR1; sys.modules['fcntl'] = None; import hftrain.start"
    subprocess.run([sys.executable, "-c", code], check=True)
    opened, real_open = [], os.open
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", lambda path, flags: opened.append((path.is_dir(), flags)) or real_open(path, flags))
        patch.setattr(sys, "platform", "win32")
        folder.write_text(tmp_path / "file", "text")
    assert opened == [(False, os.O_RDWR)] and (tmp_path / "file").read_text() == "text"


def test_listing_runs_needs_no_torch(unbroken):
    code = f"import sys, hftrain.cli.main as cli; cli.main(['runs', '{unbroken}']); assert 'torch' not in sys.modules"
    assert "finished" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
