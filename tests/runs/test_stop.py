import os
import signal
import subprocess
import sys
import time
from unittest.mock import Mock

import psutil
import pytest
import torch

import hftrain.run
from hftrain import Interrupted, UserError
from hftrain.runs import checkpoints, ranks
from hftrain.runs.folder import read_metrics, read_state
from hftrain.runs.launcher import stop_launcher
from hftrain.runs.record import RunState
from hftrain.runs.stop import Stop
from tests import processes
from tests.runs.helpers import at, hook, same_weights, saved_steps, weights


@pytest.mark.parametrize("how", ["SIGTERM", "SIGUSR1", "SIGINT", "stop_file"])
def test_each_way_to_stop_saves_and_does_nothing_else(train, out, tmp_path, how):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(Interrupted, match="at step 2 of 6"):
        train(*at(2, how), *hook("a", path=tmp_path / "notes"))
    assert checkpoints.newest_whole(out).name == "checkpoint-2"
    assert not any(path.exists() for path in (out / "final", out / "STOP", tmp_path / "notes"))
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_time_limit_always_lets_one_step_through(train, out):
    for step in (1, 2):
        with pytest.raises(Interrupted, match="time_limit"):
            train("time_limit=0.001", "args.max_steps=3")
        assert read_state(out)["step"] == step
    assert train("time_limit=0.001", "args.max_steps=3").model_dir.is_dir()


def test_a_signal_in_the_last_step_leaves_only_the_export(train, interrupt, out):
    interrupt(6)
    assert saved_steps(out)[-1] == 6 and not (out / "final").exists()
    train()
    assert len(read_state(out)["starts"]) == 1 and (out / "final").exists()


@pytest.mark.parametrize("stage", ["plan_job", "build_trainer", "export_model"])
def test_a_signal_outside_training_ends_the_start_at_once(train, out, monkeypatch, stage):
    def signalled(*args, **kwargs):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(5)
        raise AssertionError("not stopped")

    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="SIGTERM"):
        patch.setattr(hftrain.run, stage, signalled)
        train("args.max_steps=2")
    assert stage == "plan_job" or read_state(out)["status"] == "interrupted"
    assert train("args.max_steps=2").model_dir.is_dir()


@pytest.mark.parametrize(("signalled", "status"), [(True, "interrupted"), (False, "failed")])
def test_a_rank_that_leaves_while_the_folder_is_taken_is_recorded(train, out, monkeypatch, signalled, status):
    def peer_has_left(decide):
        decide()
        if signalled:
            os.kill(os.getpid(), signal.SIGTERM)
        raise RuntimeError("Connection closed by peer")

    monkeypatch.setattr(ranks, "from_main", peer_has_left)
    with pytest.raises(Interrupted if signalled else RuntimeError):
        train()
    assert read_state(out)["status"] == status


def test_a_signal_waits_for_the_hook_that_is_running(train, tmp_path):
    notes = tmp_path / "notes"
    hooks = [*hook("a", path=notes, text="a", send="SIGTERM"), *hook("b", path=notes, text="b")]
    with pytest.raises(Interrupted):
        train("args.max_steps=1", *hooks)
    assert notes.read_text() == "a\n"
    train("args.max_steps=1", *hooks)
    assert notes.read_text() == "a\nb\n"


LONG = ["args.max_steps=1000", "args.logging_steps=1", "model.config.attention_dropout=0"]


def signal_the_launcher(engine, number, job, out):
    """Check that two workers save and leave, and return the checkpoint."""
    command = [*processes.command(engine), *job, f"output_dir={out}", *LONG, *at(1, "dawdle")]
    workers = []
    with out.with_suffix(".log").open("w") as output:
        launcher = subprocess.Popen(command, stdout=output, stderr=output, cwd=processes.ROOT)
    try:
        deadline = time.monotonic() + 600
        while not read_metrics(out):
            assert launcher.poll() is None and time.monotonic() < deadline, out.with_suffix(".log").read_text()
            time.sleep(0.05)
        workers = psutil.Process(launcher.pid).children(recursive=True)
        launcher.send_signal(number)
        assert launcher.wait(60) == (143 if number == signal.SIGTERM else -number)
        deadline = time.monotonic() + 60
        while any(map(is_alive, workers)) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert len(workers) >= 2 and not any(map(is_alive, workers))
    finally:
        launcher.kill()
        for worker in filter(is_alive, workers):
            worker.kill()
    assert "Traceback" not in out.with_suffix(".log").read_text()
    state = read_state(out)
    assert (state["status"], state["exit_code"], state["world_size"]) == ("interrupted", 75, 2)
    assert checkpoints.newest_whole(out).name == f"checkpoint-{state['step']}"
    return checkpoints.newest_whole(out)


@pytest.mark.slow
def test_a_run_that_stops_itself_ends_accelerate_without_a_traceback(job, out):
    done = processes.hftrain_cli(*job, f"output_dir={out}", "time_limit=0.001", engine="ddp", expect=143)
    assert "Traceback" not in done.stderr and "at step 1 of 6" in done.stderr, done.stderr
    state = read_state(out)
    assert (state["status"], state["exit_code"], state["world_size"]) == ("interrupted", 75, 2)


@pytest.mark.parametrize(
    ("parent", "signalled"),
    [
        ("/env/bin/python3.12 /env/bin/accelerate launch -m hftrain seed=1", True),
        ("python -u /env/bin/accelerate-launch --no_python /env/bin/hftrain", True),
        ("python -m accelerate.commands.launch -m hftrain.cluster.worker records", False),
        ("python /env/bin/accelerate launch pipeline.py", False),
        ("python pipeline.py accelerate hftrain", False),
        ("python /env/bin/torchrun -m hftrain", False),
        ("tini accelerate launch -m hftrain", False),
        ("", False),
    ],
)
def test_only_the_runs_own_launcher_is_signalled(monkeypatch, parent, signalled):
    process = Mock(cmdline=parent.split)
    monkeypatch.setattr(psutil.Process, "parent", lambda self: process)
    monkeypatch.setattr("hftrain.runs.launcher.HAS_LAUNCHER", True)
    monkeypatch.setattr("hftrain.runs.launcher.signal", Mock())
    stop_launcher()
    assert process.terminate.called == signalled


@pytest.mark.slow
def test_orphans_save_and_one_process_takes_over(job, train, out, tmp_path):
    end = checkpoints.step_of(signal_the_launcher("ddp", signal.SIGKILL, job, out)) + 2
    assert read_state(out)["engine"] == "ddp"
    for folder in (out, tmp_path / "alone"):
        with pytest.raises(Interrupted):
            train(*LONG, f"output_dir={folder}", *at(end, "SIGTERM"))
    ours, alone = weights(out / f"checkpoint-{end}"), weights(tmp_path / f"alone/checkpoint-{end}")
    torch.testing.assert_close(ours, alone, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_zero3_saves_on_sigterm_and_only_its_weights_move_to_one_process(job, train, out, tmp_path):
    pytest.importorskip("deepspeed")
    checkpoint = signal_the_launcher("deepspeed_zero3", signal.SIGTERM, job, out)
    with pytest.raises(UserError, match="ZeRO-3 on 2 processes") as caught:
        train(*LONG)
    remedy = str(caught.value).replace("NEW_FOLDER", str(tmp_path / "new")).split()[-3:]
    assert same_weights(train(*remedy, "args.learning_rate=0", "args.max_steps=1").model_dir, checkpoint)


def test_another_ranks_failure_is_the_recorded_cause(tmp_path, monkeypatch):
    for rank, error in (("1", UserError("bad row")), ("0", RuntimeError("Connection closed by peer"))):
        monkeypatch.setenv("RANK", rank)
        with pytest.raises(type(error)), RunState(tmp_path, {"format_version": 1}).outcome(Stop()):
            raise error
    state = read_state(tmp_path)
    assert (state["status"], state["exit_code"], state["error"]) == ("failed", 2, "UserError: bad row")


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_short_kill_test():
    command = [sys.executable, processes.ROOT / "scripts/kill_test.py", "--kills", "6", "--cases", "sft"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "6 kills: every run ended at the unbroken run's weights" in done.stdout
    assert all(f"sft on {engine}: 2 kills" in done.stdout for engine in ("single", "ddp", "zero3"))
