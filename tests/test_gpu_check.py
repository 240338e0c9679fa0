"""scripts/gpu_check.py at toy size: it passes on a sound hftrain, and finds the faults that are put into it."""

import json
import subprocess
import sys

import pytest

from tests.processes import ROOT

WITH_FAULTS = """
import os, sys, warnings
sys.path.insert(0, "scripts")
import gpu_check
from hftrain.methods.sft import SftTrainer

sound = SftTrainer.summed_loss

def faulty(self, model, batch):
    if self.args.activation_checkpointing:
        os._exit(3)
    if self.run_config.peft.name == "none":
        warnings.warn("called a synchronizing CUDA operation")
    loss = sound(self, model, batch)
    return loss + 0.1 * (loss - loss.detach())  # The same loss, with other gradients.

SftTrainer.summed_loss = faulty
SftTrainer._load_optimizer_and_scheduler = lambda self, checkpoint: None
sys.exit(gpu_check.main())
"""


def check(tmp_path, *command):
    out = tmp_path / "results.json"
    done = subprocess.run([sys.executable, *command, "--toy", "--out", out], cwd=ROOT, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return done.returncode, json.loads(out.read_text())["checks"]


@pytest.mark.slow
def test_every_check_passes(tmp_path):
    code, checks = check(tmp_path, "scripts/gpu_check.py")
    others = {name: result for name, result in checks.items() if result["status"] != "passed"}
    assert {name: result for name, result in others.items() if "not installed" not in result["summary"]} == {}
    assert code == 0
    kinds = {"gradients", "step", "resume", "memory", "fit", "speed", "tasks"}
    assert {name.split("/")[0] for name in checks} == kinds


@pytest.mark.slow
def test_faults_are_found_and_a_crash_costs_one_check(tmp_path):
    expected = {
        "gradients/lora/bf16": "The gradient is off",
        "gradients/lora/checkpointing": "The process ended with 3",
        "step/full": "A step waits for the device at <string>:",
        "resume/lora": "It ended",
        "step/lora/float32": " attention, ",
    }
    code, checks = check(tmp_path, "-c", WITH_FAULTS, "--only", *expected)
    assert code == 1
    assert [name for name, result in checks.items() if result["status"] == "passed"] == ["step/lora/float32"]
    for name, words in expected.items():
        assert words in checks[name]["summary"]
