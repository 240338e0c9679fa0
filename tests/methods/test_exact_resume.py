"""A method's own state survives a stop: completions, cached reference scores, unlogged sums and the best score."""

from pathlib import Path

import pytest
import torch

import hftrain
from hftrain.runs.folder import read_metrics, read_state
from tests import tiny
from tests.methods import cases
from tests.runs.helpers import at, flip


def figures(run):
    timings = ("elapsed", "_time", "_runtime", "_per_second")
    return [{name: value for name, value in row.items() if not name.endswith(timings)} for row in read_metrics(run)]


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("grpo", "args.num_iterations=2"),
        ("grpo", "args.generation_batch_size=32"),
        # An epoch has 10 passes and a step has 4, so its last step is short.
        ("grpo", "args.steps_per_generation=5 args.per_device_train_batch_size=4"),
        ("rlt", "args.num_iterations=2 args.ref_model_sync_steps=2"),
        ("dpo", "args.ignore_data_skip=true"),
        ("reward", "args.accelerator_config.use_seedable_sampler=false"),
        ("contraclm", ""),
    ],
)
@pytest.mark.slow_after(1)
def test_a_stop_at_every_step_changes_no_weight_and_no_metric(method, settings, case, tmp_path):
    words = [*case(method), *settings.split(), "args.max_steps=5", "args.logging_steps=4"]
    whole, broken = hftrain.train(words), [*words, f"output_dir={tmp_path / 'broken'}"]
    for step in range(1, 5):
        with pytest.raises(hftrain.Interrupted):
            hftrain.train([*broken, *at(step, "SIGTERM")])
    resumed = hftrain.train(broken)
    torch.testing.assert_close(cases.weights(resumed.model_dir), cases.weights(whole.model_dir), rtol=0, atol=0)
    assert figures(resumed.output_dir) == figures(whole.output_dir)


def test_completions_that_no_longer_fit_are_sampled_again_with_a_warning(case, capsys):
    words = [*case("grpo"), "args.num_iterations=2", "args.max_steps=2"]
    with pytest.raises(hftrain.Interrupted):
        hftrain.train([*words, *at(1, "SIGTERM")])
    assert hftrain.train([*words, "args.per_device_train_batch_size=4"]).metrics["step"] == 2
    assert "They are sampled again" in capsys.readouterr().err


def test_damaged_reference_scores_are_computed_again(case, capsys):
    words = [*case("dpo"), "args.precompute_ref_log_probs=true"]
    first = cases.trainer_for(words).train_dataset
    expected = list(first["ref_chosen_logps"])
    cache = Path(first.cache_files[-1]["filename"])
    assert list(cases.trainer_for(words).train_dataset["ref_chosen_logps"]) == expected
    assert "are redone" not in capsys.readouterr().err
    flip(cache, 8 * cache.read_bytes().index(torch.tensor(expected[:1]).numpy().tobytes()))
    assert list(cases.trainer_for(words).train_dataset["ref_chosen_logps"]) == expected
    assert "are redone" in capsys.readouterr().err


@pytest.mark.parametrize("change", ["nothing", "data", "beta"])
@pytest.mark.slow_after(1)
def test_dpo_never_chooses_the_best_across_old_and_new_scores(change, case, tmp_path):
    words = [*case("dpo"), "args.eval_steps=1", "args.load_best_model_at_end=true", "args.greater_is_better=true"]
    with pytest.raises(hftrain.Interrupted):
        hftrain.train([*words, *at(2, "SIGTERM")])
    if change == "data":
        tiny.write_jsonl(tmp_path / "dpo-eval.jsonl", cases.rows("dpo", 4, seed=2))
    run = hftrain.train([*words, *(["args.beta=0.2", "accept_changes=true"] if change == "beta" else [])]).output_dir
    losses = [row["eval_loss"] for row in read_metrics(run) if "eval_loss" in row]
    assert losses == sorted(losses, reverse=True)  # So the "best" is the first that counts.
    assert read_state(run)["final_checkpoint"] == ("checkpoint-1" if change == "nothing" else "checkpoint-3")
