"""Every task has what `sft` has: one loss on any split, exact resume, every command, and a model that others load."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard

import hftrain
from hftrain.batching.row_losses import FILE
from hftrain.cli.main import main
from hftrain.runs.folder import read_metrics, read_state
from scripts.kill_cases import ZERO3
from tests.methods import cases
from tests.processes import ROOT, free_port
from tests.publish.cards import run_snippet, use
from tests.tasks.tasks import CASES, NAMES

# Adam would turn the rounding error of a gradient that is nearly zero into a whole step.
SGD = ["args.optim=sgd", "args.learning_rate=0.05", "args.max_grad_norm=0"]
every_task = pytest.mark.parametrize("name", NAMES)


def assert_alike(found, expected):
    if isinstance(expected, dict):
        assert_alike([found[key] for key in expected], list(expected.values()))
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
    else:
        assert found == (pytest.approx(expected, rel=1e-4, abs=1e-4) if isinstance(expected, float) else expected)


def weights(run):
    """transformers saves BERT's norms as gamma and beta, but not from under DeepSpeed."""
    saved = cases.weights(run / "final").items()
    return {name.replace(".gamma", ".weight").replace(".beta", ".bias"): tensor for name, tensor in saved}


def assert_same_run(run, expected, measure):
    torch.testing.assert_close(weights(run), weights(expected), rtol=1e-5, atol=2e-5)
    for key in ("loss", "eval_loss", measure):
        found, wanted = ([row[key] for row in read_metrics(each) if key in row] for each in (run, expected))
        assert wanted and found == pytest.approx(wanted, rel=1e-4, abs=1e-4), (run.name, key)


def predictions(model, rows):
    return [row["prediction"] for row in hftrain.predict(model, rows)]


@every_task
@pytest.mark.slow_after(1)
def test_it_learns_and_what_was_trained_is_what_is_served(name, job, hub):
    case, longer = CASES[name], ["args.max_steps=24", "args.eval_on_start=true", "args.eval_steps=24"]
    result = hftrain.train([*job(name), *longer, "model.new_head=random", *case.learning, f"hub.repo={name}"])
    before, after = (row[case.measure] for row in read_metrics(result.output_dir) if case.measure in row)
    assert (before - after if case.falls else after - before) > 0.1

    rows = case.rows(6, 2)
    assert_alike(predictions(result.output_dir, rows), case.served(result.model_dir, rows))
    files = hub.repos[f"me/{name}"].files
    saved = {path.relative_to(result.model_dir).as_posix() for path in result.model_dir.rglob("*") if path.is_file()}
    assert set(files) == saved
    assert run_snippet(ModelCard(files["README.md"].decode()).text)["name"] == f"me/{name}"
    assert_alike(predictions(f"me/{name}", rows), predictions(result.output_dir, rows))


@every_task
@pytest.mark.slow_after(1)
def test_an_adapter_resumes_exactly_and_works_in_every_command(name, job, broken_and_whole, tmp_path, capsys):
    case, words = CASES[name], [*job(name), "peft=lora", "args.max_steps=6", "args.load_best_model_at_end=false"]
    main(["inspect", *words])
    assert "Example 1" in capsys.readouterr().out
    assert hftrain.train([*words, "dry_run=true"]).model_dir is None and not (tmp_path / "run").exists()

    resumed, whole = broken_and_whole(words, step=4)
    trained = cases.weights(resumed.output_dir / "checkpoint-6")
    assert any(tensor.any() for key, tensor in trained.items() if "lora_B" in key)
    torch.testing.assert_close(cases.weights(resumed.model_dir), cases.weights(whole.model_dir), rtol=0, atol=0)

    scores = hftrain.evaluate(resumed.output_dir)
    for key in ("eval_loss", case.measure):
        assert scores[key] == pytest.approx(resumed.metrics[key], abs=1e-4)
    assert scores["base"]["eval_loss"] != pytest.approx(scores["eval_loss"]) and scores["worst"]
    main(["report", str(resumed.output_dir)])
    assert case.measure.removeprefix("eval_") in (resumed.output_dir / "report.html").read_text()

    rows = case.rows(6, 2)
    expected = predictions(resumed.output_dir, rows)
    main(["export", str(resumed.output_dir), str(tmp_path / "merged")])
    for folder in (resumed.model_dir, tmp_path / "merged"):
        assert_alike(expected, case.served(folder, rows))
        assert "model" in use(folder)
    for folder in (resumed.output_dir / "checkpoint-6", tmp_path / "merged"):
        assert_alike(predictions(folder, rows), expected)


@every_task
@pytest.mark.slow_after(1)
def test_the_split_into_passes_changes_nothing(name, job, tmp_path):
    words = [*job(name), *SGD]
    plain = hftrain.train([*words, "packing.enabled=false", "packing.token_budget=4096"])
    for number, split in enumerate(["packing.token_budget=4096", "args.per_device_train_batch_size=1"]):
        result = hftrain.train([*words, split, f"output_dir={tmp_path / str(number)}"])
        assert_same_run(result.output_dir, plain.output_dir, CASES[name].measure)


@pytest.mark.parametrize("name", [name for name in NAMES if CASES[name].streams])
@pytest.mark.slow_after(1)
def test_a_stream_resumes_exactly(name, job, broken_and_whole):
    resumed, whole = broken_and_whole([*job(name), "data.streaming=true", "args.max_steps=5"], step=2)
    torch.testing.assert_close(cases.weights(resumed.model_dir), cases.weights(whole.model_dir), rtol=0, atol=0)


@pytest.mark.parametrize("engine", ["ddp", "deepspeed"])
@pytest.mark.slow
def test_two_processes_train_as_one_does(engine, job, tmp_path, request):
    """One launch for all the tasks. With 11 examples a step, the epoch's last step leaves a rank idle."""
    chosen = [name for name in NAMES if name in request.config.getoption("keyword").split()] or NAMES
    jobs = {name: [*job(name), *SGD, "train_batch_size=11", "args.max_steps=3"] for name in chosen}
    spread = {name: ["packing.token_budget=24"] for name in chosen}
    for name in chosen if engine == "deepspeed" else ():
        jobs[name].append("model.new_head=random")  # As it is under ZeRO-3 anyway.
        zero = ZERO3 | {"zero_optimization": ZERO3["zero_optimization"] | {"stage": CASES[name].zero_stage}}
        (tmp_path / f"{name}-zero.json").write_text(json.dumps(zero))
        spread[name].append(f"args.deepspeed={tmp_path / f'{name}-zero.json'}")
    script = "import hftrain, json, sys\nfor words in json.loads(sys.argv[1]): hftrain.train(words)"
    (tmp_path / "loop.py").write_text(script)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    launch += [f"--master_port={free_port()}", tmp_path / "loop.py"]
    launch += [json.dumps([[*spread[name], *words, f"output_dir={tmp_path / name}"] for name, words in jobs.items()])]
    done = subprocess.run(launch, capture_output=True, text=True, cwd=ROOT, timeout=900)
    assert done.returncode == 0, done.stderr[-6000:]

    for name, words in jobs.items():
        state = read_state(tmp_path / name)
        assert (state["status"], state["engine"], state["world_size"]) == ("finished", engine, 2), name
        alone = hftrain.train([*words, f"output_dir={tmp_path / f'{name}-alone'}"])
        assert_same_run(tmp_path / name, alone.output_dir, CASES[name].measure)
        spread, whole = (np.load(run / "checkpoint-3" / FILE)["sums"] for run in (tmp_path / name, alone.output_dir))
        assert spread == pytest.approx(whole, rel=1e-3, abs=1e-3), name
