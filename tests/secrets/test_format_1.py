"""Format 1 redacted by pattern, and read `1.10` as `1.1`. The names and values here are those that 6c86344 gives."""

import json
import shutil
from pathlib import Path

import pytest

import hftrain
from hftrain.cli import sweep
from hftrain.cli.main import main
from hftrain.config.compose import load_config
from hftrain.runs.changes import check_settings, settings_of
from hftrain.runs.folder import read_config
from hftrain.saved import SavedModel

FORMAT_1 = Path(__file__).parents[1] / "runs" / "format_1"
BASE = ["model.name=m", "data.train=d"]
PROMPT = "See https://h.test/?key=billing"


def leave_run(folder, **state):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "run.json").write_text(json.dumps({"format_version": 1, "checkpoint_step": 1} | state))


@pytest.mark.parametrize(
    ("word", "folder"),
    [
        ("data.train=https://h.test/a?auth=old&sig=old", "runs/m-sft-52539ea8"),
        ("data.train=https://h.test/a?topic=sports", "runs/m-sft-a8f158bb"),
        (f"data.system={PROMPT}", "runs/m-sft-4c3c8721"),
    ],
)
def test_a_run_keeps_its_folder(word, folder):
    leave_run(folder)
    assert load_config([*BASE, word]).output_dir == folder


@pytest.mark.parametrize(
    ("words", "folder", "said"),
    [
        ([*BASE, "model.revision=1.10"], "runs/m-sft-9d5c4f33", '"1.1" then, "1.10" now'),
        ([*BASE, "model.revision='1.10'", "data.train=[{path:d,sheet:1.50}]"], "runs/m-sft-fcb76841", '"1.5" then'),
        ([*BASE, "data.system=Be brief "], "runs/m-sft-6272a1af", '"Be brief" then'),
        (["job.yaml", *BASE], "runs/m-sft-cb4aa834", '"8" then, "010" now'),
        ([*BASE, "output_dir=1.10"], "1.1", '"1.1" then, "1.10" now'),
    ],
)
def test_a_run_with_misread_text_is_not_restarted_in_silence(words, folder, said):
    Path("job.yaml").write_text("data: {subset: 010}")
    todays = load_config(words).output_dir
    leave_run(folder)
    with pytest.raises(hftrain.UserError, match=f"(?s){said}.*hftrain {folder}/config.yaml") as caught:
        load_config(words)
    assert Path(load_config([*words, str(caught.value).split()[-1]]).output_dir) == Path(todays).absolute()
    leave_run(folder, defaults=2)  # Someone meant 1.1.
    assert load_config(words).output_dir == todays != folder


def test_a_sweep_keeps_its_folders_or_says_why_not(monkeypatch):
    folders = []
    monkeypatch.setattr(sweep._Trials, "_train", lambda self, config: folders.append(config.output_dir))
    leave_run("runs/sweep/subset-1.1-d0b746")
    with pytest.raises(hftrain.UserError, match=r"subset-1\.1-d0b746 holds this run"):
        sweep.sweep([*BASE, "data.subset=2024,1.5,1.10"])
    assert folders == ["runs/sweep/subset-2024-6f231c", "runs/sweep/subset-1.5-053e8b"]


def test_a_manifest_compares_as_equal_and_a_real_change_does_not():
    def config(url):
        words = [f"data.system={PROMPT}", "dataset._target_=a.b", f"dataset.url={url}", "dataset.password=123456"]
        return load_config([*BASE, *words])

    url = "https://ann:pw@h.test/a?auth=old&sig=old&topic=sports"
    today = settings_of(config(url), "")
    earlier = today | {
        "data.system": "See https://h.test/?key=<redacted>",
        "dataset.url": "https://<redacted>@h.test/a?auth=old&sig=<redacted>&topic=sports",
        "dataset.password": 123456,
    }
    for manifest in (earlier, today):
        for same in (url, url.replace("old", "new")):
            assert not check_settings(manifest, config(same), "", Path("run"))
        with pytest.raises(hftrain.UserError, match=r"dataset\.url") as caught:
            check_settings(manifest, config(url.replace("sports", "movies")), "", Path("run"))
        assert "=old" not in str(caught.value)


def test_text_that_was_redacted_is_asked_for(capsys):
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    stored = Path("run/config.yaml")
    head, _, tail = stored.read_text().partition("\n  system: null")
    stored.write_text(f"{head}\n  system: See https://h.test/?key=<redacted>{tail}")
    main(["export", "run", "exported"])
    assert "data.system was left out" in capsys.readouterr().err
    for command in (["run/config.yaml"], ["chat", "run"], ["exported/config.yaml"]):
        with pytest.raises(SystemExit, match="2"):
            main(command)
        assert "data.system=VALUE" in capsys.readouterr().err
    hftrain.train(["run/config.yaml", f"data.system={PROMPT}", "time_limit=null", "accept_changes=true"])
    assert read_config("run/final")["data"]["system"] == load_config(["run/config.yaml"]).data.system == PROMPT


def test_a_released_exports_damaged_system_prompt_is_not_used(tmp_path):
    model = shutil.copytree(FORMAT_1 / "model", tmp_path / "final")
    stored = (FORMAT_1 / "run" / "config.yaml").read_text()
    (model / "config.yaml").write_text(stored.replace("\n  system: null\n", "\n  system: See /help?key=<redacted>\n"))
    with pytest.raises(hftrain.UserError, match=r"data\.system=VALUE"):
        SavedModel.find(str(model), [])
    assert SavedModel.find(str(model), ["data.system=Hi"]).config.data.system == "Hi"
