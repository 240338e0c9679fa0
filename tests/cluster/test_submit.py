"""hftrain submit, as far as it goes without Slurm."""

import shlex
import subprocess
import sys

import pytest

from hftrain.cli.main import main
from hftrain.cluster.snapshot import take_snapshot
from hftrain.config.cluster import minutes
from hftrain.config.compose import load_config
from tests.processes import hftrain_cli


def test_print_shows_the_resources_and_writes_nothing(basic, tmp_path, capsys):
    resources = "nodes=2 gpus=8 cpus=96 memory=500G time=1-12:00:00 partition=gpu account=lab options.qos=high"
    run = tmp_path / "my run $(id)"
    overrides = [*(f"slurm.{word}" for word in resources.split()), "slurm.constraint=a100|h100", f"output_dir='{run}'"]
    main(["submit", *basic, *overrides, "slurm.options.exclusive=true", "--print"])
    lines = capsys.readouterr().out.splitlines()
    options = {shlex.split(line.removeprefix("#SBATCH"))[0] for line in lines if line.startswith("#SBATCH")}
    assert options == {
        *("--nodes=2", "--ntasks-per-node=1", "--gpus-per-node=8", "--cpus-per-task=96", "--mem=500G", "--time=2160"),
        *("--partition=gpu", "--account=lab", "--constraint=a100|h100", "--qos=high", "--exclusive"),
        *("--job-name=my-run-id-", "--signal=USR1@180", "--requeue", "--open-mode=append"),
        f"--output={run}/slurm/SNAPSHOT/%j_0_log.out",
    }
    [srun] = [line for line in lines if line.startswith("srun")]
    assert shlex.split(srun)[-1] == f"{run}/slurm/SNAPSHOT"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("time", "expected"), [("90m", 90), ("1h30m", 90), ("2d", 2880), ("0:05:01", 6)])
def test_times(time, expected):
    assert minutes(time) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("slurm.node=2", "Did you mean slurm.nodes?"),
        ("slurm.time=43200", "Write 90m"),
        ("slurm.time=3m", "no time to train"),
        ("slurm.memory=64", "such as 64G"),
        ("slurm.partition='a\nb'", "line break"),
        ("slurm.accelerate_config=zero3", "deepspeed_zero3"),
        ("data.train=gone.jsonl", "gone.jsonl"),
        ("model.name=./gone", "not a folder"),
        ("args.max_step=3", "Did you mean args.max_steps?"),
        ("hooks.a._target_=gone.hook", "cannot import"),
        ("save_final_model=false", "no sbatch"),
    ],
)
def test_mistakes_are_found_before_anything_is_queued(basic, tmp_path, override, message, capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit) as stop:
        main(["submit", *basic, override])
    assert stop.value.code == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_the_snapshot_holds_the_code_that_the_config_reaches(basic, tmp_path, monkeypatch):
    files = {
        "mine.py": "def hook():\n    from tools.text import VALUE\n    return VALUE",
        "tools/text.py": "import pathlib\nVALUE = pathlib.Path(__file__).with_name('prompt.txt').read_text()",
        "tools/prompt.txt": "old",
        "tools/weights.bin": "0" * 2**21,
        "unrelated.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    config = load_config([*basic, "hooks.a._target_=mine.hook", r"data.system=costs \${price}"])
    snapshot = tmp_path / "snapshot"
    take_snapshot(config, snapshot)
    (tmp_path / "tools" / "prompt.txt").write_text("new")

    assert [name for name in files if (snapshot / "code" / name).exists()] == list(files)[:3]
    assert load_config([str(snapshot / "config.yaml")]) == config
    code = "import mine; from hftrain.config.paths import CONFIG_DIR; print(mine.hook(), CONFIG_DIR)"
    seen = subprocess.check_output([sys.executable, "-P", "-c", code], env={"PYTHONPATH": snapshot / "code"}, text=True)
    assert seen.split() == ["old", str(snapshot / "code" / "hftrain" / "cfgs")]


def test_a_local_job_retries_a_crash_a_bounded_number_of_times(basic, broken_worker):
    starts = broken_worker("os.kill(os.getpid(), signal.SIGKILL)")
    done = hftrain_cli("submit", "--local", *basic, "slurm.retries=1", expect=1)
    assert len(starts.read_text().split()) == 2
    assert "slurm.retries=1 is used up" in done.stderr
