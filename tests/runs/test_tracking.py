import io
import socket
import sys
from types import SimpleNamespace

import pytest
from rich.console import Console

from hftrain import UserError
from hftrain.runs import progress_bar as progress
from hftrain.runs.folder import read_state
from tests.runs.helpers import at, curve


def test_tensorboard_has_each_step_once(train, out):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    settings = ("args.report_to=tensorboard", "args.logging_steps=1", "args.save_steps=2")
    with pytest.raises(RuntimeError):
        train(*settings, *at(4, "crash"))
    train(*settings)
    logged = events.EventAccumulator(str(out / "tensorboard")).Reload()
    assert [event.step for event in logged.Scalars("train/loss")] == [1, 2, 3, 4, 5, 6]
    losses = [row[1] for row in curve(out) if row[1]]
    assert [event.value for event in logged.Scalars("train/loss")] == pytest.approx(losses)


@pytest.fixture
def wandb_runs(monkeypatch, tmp_path):
    """The W&B runs that were opened, as the real client describes them."""
    import wandb

    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    opened, init = [], wandb.init

    def noting_init(**options):
        run = init(**options)
        opened.append({name: getattr(run, name) for name in ("id", "project", "group", "name", "offline")})
        opened[-1]["config"] = dict(run.config)
        return run

    monkeypatch.setattr(wandb, "init", noting_init)
    yield opened
    wandb.teardown()


def test_wandb_keeps_one_run_for_life(train, interrupt, out, wandb_runs, tmp_path, monkeypatch):
    (tmp_path / "reward.py").write_text("")
    monkeypatch.chdir(tmp_path)
    settings = ("args.report_to=wandb", "tracking.project=p", "tracking.group=g", "tracking.log_code=true")
    interrupt(2, *settings)
    train(*settings)
    state = read_state(out)
    assert [(run["id"], run["project"], run["group"], run["name"]) for run in wandb_runs] == [
        (state["run_id"], "p", "g", "run")
    ] * 2
    assert wandb_runs[0]["config"]["train_batch_size"] == 4 and "git_commit" in wandb_runs[0]["config"]
    sent = b"".join(path.read_bytes() for path in out.glob(f"wandb/offline-run-*-{state['run_id']}/*.wandb"))
    assert b"train/loss" in sent and b"reward.py" in sent


def test_an_unreachable_wandb_falls_back_to_offline(train, wandb_runs, monkeypatch, capsys):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        for name, value in {"MODE": "online", "API_KEY": "0" * 40, "INIT_TIMEOUT": "2"}.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        train("args.report_to=wandb", "args.max_steps=1")
    assert [run["offline"] for run in wandb_runs] == [True]
    assert "W&B cannot be reached" in capsys.readouterr().err


def test_no_tracker_and_plain_lines_by_default(train, out, capsys):
    train()
    printed = capsys.readouterr()
    assert not (out / "wandb").exists() and not (out / "tensorboard").exists()
    (line,) = [line for line in printed.err.splitlines() if line.startswith("step 4/6")]
    assert all(part in line for part in ("loss", "tokens/s", "left")) and line in (out / "train.log").read_text()
    assert printed.out == "" and "\x1b" not in printed.err and "\r" not in printed.err


def test_a_terminal_gets_a_bar(train, monkeypatch):
    screen = io.StringIO()
    terminal = Console(file=screen, force_terminal=True, width=100, _environ={"TERM": "xterm"})
    monkeypatch.setattr(progress, "console", terminal)
    train()
    assert all(part in screen.getvalue() for part in ("━", "6/6", "tokens/s", "0:00:00 left"))


def test_the_time_left_does_not_count_the_evaluation_before_training(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(progress, "time", clock)
    report, state = progress.ProgressReport(), SimpleNamespace(global_step=0, max_steps=11)
    report.on_train_begin(None, state, None)
    clock.monotonic = lambda: 100
    report.on_step_begin(None, state, None)
    clock.monotonic, state.global_step = lambda: 102, 1
    assert report._status(state) == "0:00:20 left"


@pytest.mark.parametrize(("name", "remedy"), [("wandb", "pip install wandb"), ("tensorboard", r"\.\[tensorboard\]")])
def test_a_missing_tracker_is_named_before_the_run_starts(train, out, monkeypatch, name, remedy):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(UserError, match=remedy):
        train(f"args.report_to={name}")
    assert not out.exists()
