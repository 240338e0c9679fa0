"""What a plain run does without: heavy and optional packages, and repeated questions to the Hub."""

import gc
import json
import subprocess
import sys

import pytest

from hftrain import shortcuts
from tests.processes import ROOT

HEAVY = ["bitsandbytes", "chardet", "deepspeed", "lm_eval", "openpyxl", "optuna", "sacrebleu", "sklearn", "submitit"]
HEAVY += ["hf_transfer", "scipy", "tensorboard", "trl", "wandb", "torch._inductor.lowering"]
USER = """
import json, sys
from hftrain.cli.main import main

def note(name):
    with open(name, "w") as file:
        json.dump([name for name, module in sys.modules.items() if module], file)

def note_first_step():
    from transformers import TrainerCallback

    callback = TrainerCallback()
    callback.on_step_begin = lambda *args, **kwargs: note("training.json")
    return callback

sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))  # As if they were not installed.
main([*sys.argv[1:], "callbacks.note._target_=__main__.note_first_step"])
main(["report", "run", "--output", "report.html"])
main(["export", "run", "merged"])
"""


@pytest.mark.parametrize("installed", [True, False], ids=["installed", "missing"])
@pytest.mark.slow_after(1)
def test_a_plain_run_neither_imports_nor_needs_the_heavy_packages(basic, tmp_path, monkeypatch, installed):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    missing = "" if installed else " ".join(name for name in HEAVY if "." not in name)
    command = [sys.executable, "-c", USER, missing, *basic, "peft=lora", "args.max_steps=1"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=600)
    assert done.returncode == 0, done.stderr
    imported = set(json.loads((tmp_path / "training.json").read_text()))
    assert "peft" in imported and not imported & {*HEAVY, "matplotlib"}
    assert (tmp_path / "merged/model.safetensors").is_file() and "<svg" in (tmp_path / "report.html").read_text()


def test_a_package_that_is_in_use_is_seen_and_the_checks_are_restored(monkeypatch):
    pytest.importorskip("bitsandbytes")
    from peft.tuners.lora import model as lora

    with monkeypatch.context() as patch:
        with shortcuts.skipping_unused_packages():
            assert lora.is_bnb_4bit_available()
            patch.delitem(sys.modules, "bitsandbytes")
            assert not lora.is_bnb_4bit_available()
        assert lora.is_bnb_4bit_available()


def test_the_collector_runs_again_after_a_failed_import():
    with pytest.raises(ImportError), shortcuts.importing_libraries():
        assert not gc.isenabled()
        raise ImportError
    assert gc.isenabled()


def test_only_the_hub_is_remembered_and_only_within_a_run(tmp_path):
    asked = []
    ask = shortcuts.asked_once(lambda name, revision=None: asked.append(name) or {"answer": len(asked)})
    with shortcuts.remembering_the_hub():
        ask("org/model")["answer"] = "edited"
        assert [ask("org/model"), ask("org/model", revision="v2")] == [{"answer": 1}, {"answer": 2}]
        assert [ask(str(tmp_path)), ask(str(tmp_path))] == [{"answer": 3}, {"answer": 4}]
        shortcuts.forget_the_hub()
        assert ask("org/model") == {"answer": 5}
    assert ask("org/model") == {"answer": 6}
