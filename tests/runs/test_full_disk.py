"""A full disk ends a command with one line, and the same command continues once there is room."""

import contextlib
import errno
import os
import pickle
import resource
import signal
import threading
from unittest.mock import Mock

import pytest
import safetensors.torch
import torch

from hftrain.cli.main import main
from hftrain.errors import DiskFull
from hftrain.runs import disk, tracking
from tests.runs.helpers import curve, same_weights, saved_steps


def messages(capsys):
    lines = capsys.readouterr().err.splitlines()
    return [line for line in lines if line.startswith(("Error", "Warning", "Traceback", "---"))]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs the device on which every write finds no room")
@pytest.mark.parametrize("name", [".run.json.partial", ".config.yaml.partial", ".metrics.jsonl.partial", "train.log"])
@pytest.mark.slow_after(1)
def test_each_of_the_runs_own_files(job, interrupt, out, unbroken, capsys, name):
    interrupt(2)
    (out / name).unlink(missing_ok=True)
    (out / name).symlink_to("/dev/full")
    capsys.readouterr()
    if name != "train.log":  # Training can do without it.
        with pytest.raises(SystemExit, match="1"):
            main([*job, f"output_dir={out}"])
    main([*job, f"output_dir={out}"])
    (line,) = messages(capsys)
    assert "No space left on device" in line and str(out) in line
    assert same_weights(out / "final", unbroken / "final") and curve(out) == curve(unbroken)


@pytest.mark.parametrize("largest", [100_000, 200_000], ids=["safetensors", "torch.save"])
@pytest.mark.slow_after(1)
def test_a_save_that_finds_no_room(job, interrupt, out, unbroken, capsys, largest):
    interrupt(2)
    capsys.readouterr()
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest, limits[1]))
    try:
        with pytest.raises(SystemExit, match="1"):
            main([*job, f"output_dir={out}", "args.save_total_limit=1"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    (line,) = messages(capsys)
    assert line.startswith(f"Error: Cannot write to {out}") and saved_steps(out) == [2]
    main([*job, f"output_dir={out}"])
    assert same_weights(out / "final", unbroken / "final") and curve(out) == curve(unbroken)


def test_a_quota_counts_and_other_errors_do_not(tmp_path):
    with pytest.raises(DiskFull, match="quota") as caught, disk.explained():
        raise RuntimeError("could not save") from OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)  # It is sent to the other ranks.
    for save in (torch.save, safetensors.torch.save_file):
        with pytest.raises(Exception, match=r"not exist|No such file") as caught, disk.explained():
            save({"a": torch.ones(1)}, tmp_path / "no" / "folder")
        assert not isinstance(caught.value, DiskFull)


def test_tensorboards_thread_prints_no_traceback(monkeypatch):
    writing = pytest.importorskip("tensorboard.summary.writer.event_file_writer")
    reported = []
    monkeypatch.setattr(threading, "excepthook", lambda failure: reported.append(failure.exc_value.errno))
    tracking._silence_writer_on_full_disk.__wrapped__()
    for number in (errno.ENOSPC, errno.EIO):
        writer = writing._AsyncWriter(Mock(**{"write.side_effect": OSError(number, "refused")}))
        with contextlib.suppress(OSError):
            writer.write(b"event")
        writer._worker.join()
        with pytest.raises(OSError, match="refused"):
            writer.flush()
    assert reported == [errno.EIO]
