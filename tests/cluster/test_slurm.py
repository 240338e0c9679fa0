"""Jobs on a real Slurm."""

import json
import os
import re
import subprocess
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file

import hftrain
from hftrain.cli.main import main
from tests.processes import ROOT

pytestmark = pytest.mark.slurm

# Stands in for the time limit: at step 2, Slurm sends the signal that it sends before one.
USERS_CODE = """
import os, subprocess, time
import hftrain, transformers

class NearTheLimit(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 1 and state.is_world_process_zero:
            subprocess.run(["scancel", "--signal=USR1", os.environ["SLURM_JOB_ID"]])  # The signal may hit scancel too.
            time.sleep(2)

def hook():
    print("as submitted", hftrain.__file__, file=open("hook.txt", "a"))
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def describe(job):
    return dict(re.findall(r"(\w+)=(\S*)", slurm("scontrol", "show", "job", job)))


def wait_until(condition):
    deadline = time.monotonic() + 500
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


def outcome(job):
    wait_until(lambda: not slurm("squeue", "--noheader", "--jobs", job))
    facts = describe(job)
    with open(facts["StdOut"].replace("%j", job)) as log:
        print(log.read())
    return facts["JobState"], facts["ExitCode"], int(facts["Restarts"])


@pytest.fixture
def queue(capsys, tmp_path, monkeypatch):
    """Submit with hftrain or with the shipped sbatch script, and cancel whatever is left at the end."""
    monkeypatch.chdir(tmp_path)
    jobs = []

    def submit(*overrides, own_script=False):
        if own_script:
            jobs.append(slurm("sbatch", "--parsable", ROOT / "scripts" / "train.sbatch", *overrides))
        else:
            main(["submit", *overrides])
            jobs.append(capsys.readouterr().out.strip())
        return jobs[-1]

    yield submit
    for job in jobs:
        subprocess.run(["scancel", "--quiet", job])


@pytest.mark.slow
def test_two_nodes_save_requeue_and_resume_from_the_snapshot(queue, basic, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "job_code.py").write_text(USERS_CODE)
    (tmp_path / "job.yaml").write_text("hooks: {note: {_target_: job_code.hook}}")
    resources = ["slurm.nodes=2", "slurm.cpus=1", "slurm.time=1h", "slurm.options.hold=true"]
    job = queue("job.yaml", *basic, *resources, "callbacks.limit._target_=job_code.NearTheLimit", "resume=never")
    for name in ("job_code.py", "job.yaml"):
        (tmp_path / name).write_text("edited after it was submitted")
    slurm("scontrol", "release", job)

    assert outcome(job) == ("COMPLETED", "0:0", 1)
    run = tmp_path / "run"
    state = json.loads((run / "run.json").read_text())
    assert (state["status"], state["engine"], state["world_size"]) == ("finished", "ddp", 2)
    assert [start["step"] for start in state["starts"]] == [0, 2]
    assert state["run_id"] in (run / "checkpoint-2" / "complete.json").read_text()
    assert describe(job)["JobName"] == "run"
    [line] = (tmp_path / "hook.txt").read_text().splitlines()
    assert line.startswith(f"as submitted {run / 'slurm'}")
    unbroken = hftrain.train([*basic, f"output_dir={tmp_path / 'unbroken'}"]).model_dir
    weights = [load_file(folder / "model.safetensors") for folder in (run / "final", unbroken)]
    torch.testing.assert_close(*weights, atol=2e-5, rtol=0)


def test_a_crash_is_retried_a_bounded_number_of_times(queue, basic, broken_worker):
    starts = broken_worker("os.kill(os.getpid(), signal.SIGKILL)")
    assert outcome(queue(*basic, "slurm.retries=1", own_script=True)) == ("FAILED", "1:0", 1)
    assert len(starts.read_text().split()) == 2


def test_a_data_error_is_not_retried(queue, basic):
    assert outcome(queue(*basic, "data.train=gone.jsonl", own_script=True)) == ("FAILED", "2:0", 0)


def test_a_cancelled_job_stays_cancelled(queue, basic, broken_worker):
    starts = broken_worker("signal.signal(signal.SIGTERM, lambda *_: os._exit(143)); time.sleep(600)")
    job = queue(*basic)
    wait_until(lambda: starts.exists() and starts.read_text())
    slurm("scancel", job)
    state, _, restarts = outcome(job)
    assert (state, restarts) == ("CANCELLED", 0)
    assert not psutil.pid_exists(int(starts.read_text()))


def test_a_job_that_slurm_refuses_leaves_nothing_behind(basic, tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["submit", *basic, "slurm.partition=nowhere"])
    assert stop.value.code == 2
    assert "invalid partition" in capsys.readouterr().err.lower()
    assert not os.listdir(tmp_path / "run" / "slurm")
