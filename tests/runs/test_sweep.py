import json

import pytest
import yaml

from hftrain.cli.main import main
from hftrain.runs.folder import read_config, read_state, write_json
from tests.runs.helpers import at


@pytest.fixture
def sweep(job, out):
    def sweep(*overrides):
        try:
            main(["--multirun", *job, f"output_dir={out}", "save_final_model=false", *overrides])
        except SystemExit as exit:
            return exit.code
        return 0

    return sweep


def trials(out):
    return {path.parent.name: read_state(path.parent) for path in sorted(out.glob("*/run.json"))}


def test_an_interrupted_sweep_continues_and_is_listed(sweep, out, capsys):
    grid = "args.max_steps=1,3,4"
    assert sweep(grid, *at(2, "SIGTERM")) == 75
    assert [state["status"] for state in trials(out).values()] == ["finished", "interrupted"]
    assert sweep(grid, "args.logging_steps=1") == 0
    states = trials(out)
    assert [name.rpartition("-")[0] for name in states] == ["max_steps-1", "max_steps-3", "max_steps-4"]
    assert [[start["step"] for start in state["starts"]] for state in states.values()] == [[0], [0, 2], [0]]

    killed = out / next(iter(states))
    write_json(killed / "run.json", read_state(killed) | {"status": "running"})
    (out / "damaged").mkdir()
    (out / "damaged/run.json").write_text("[")
    capsys.readouterr()
    main(["runs", str(out), "--json"])
    *listed, damaged = map(json.loads, capsys.readouterr().out.splitlines())
    assert [(run["status"], run["settings"]) for run in listed] == [
        ("finished", {"args.max_steps": 4}),
        ("finished", {"args.max_steps": 3}),
        ("killed", {"args.max_steps": 1}),
    ]
    assert listed[2]["best"] == read_state(killed)["metrics"]["eval_loss"] and damaged["status"] == "unreadable"
    main(["runs", str(out)])
    heading, first, *_ = capsys.readouterr().out.splitlines()
    assert "best eval_loss" in heading and "4/4" in first and first.endswith("args.max_steps=4")


def test_one_failed_trial_does_not_end_the_sweep(sweep, out):
    assert sweep("args.max_steps=3,1", *at(2, "nan_weights")) == 1
    assert [state["status"] for state in trials(out).values()] == ["finished", "failed"]


def test_optuna_gets_the_metric_and_repeats_no_trial(sweep, out):
    pytest.importorskip("optuna")
    search = [
        *("hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "optimized_metrics=eval_loss", "args.max_steps=2"),
        "args.learning_rate=tag(log,interval(1e-5,1e-2))",
    ]
    assert sweep(*search) == 0
    first = trials(out)
    assert sweep(*search) == 0
    assert len(first) == 3 and [run["starts"] for run in trials(out).values()] == [r["starts"] for r in first.values()]
    best = min(first, key=lambda name: first[name]["metrics"]["eval_loss"])
    results = yaml.safe_load((out / "optimization_results.yaml").read_text())
    assert results["best_value"] == first[best]["metrics"]["eval_loss"]
    assert [*results["best_params"].values()] == [read_config(out / best)["args"]["learning_rate"]]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train_batch_sise=2,4"], "train_batch_size"),
        (["args.learning_rate=interval(0.1,0.2)"], "hydra/sweeper=optuna"),
        (["seed=1,2", "hydra/sweeper=optuna"], "optimized_metrics"),
        (["seed=1,2", "args.max_steps=1", "optimized_metrics=eval_los"], "Did you mean eval_loss"),
    ],
)
def test_a_bad_sweep_exits_2(sweep, capsys, overrides, message):
    assert sweep(*overrides) == 2
    assert message in capsys.readouterr().err
