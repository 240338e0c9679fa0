"""`evaluate` gives every method's own held-out scores, and its base model's."""

import pytest

import hftrain
from hftrain.config.groups import choices
from hftrain.runs.folder import read_metrics
from tests.methods import cases
from tests.tasks.tasks import CASES


@pytest.mark.parametrize("peft", ["none", "lora"])
@pytest.mark.parametrize("method", choices("method"))
@pytest.mark.slow_after(1)
def test_the_scores_are_those_of_the_runs_last_and_first_evaluations(method, peft, case, tmp_path):
    if method in cases.METHODS:
        words = case(method)
    else:
        words = CASES[method].words(tmp_path, CASES[method].save_model(tmp_path / "model"))
    words += [f"peft={peft}", "args.max_steps=2", "args.eval_steps=2", "args.eval_on_start=true"]
    result = hftrain.train([*words, "evaluation.max_new_tokens=2", "save_final_model=false"])
    scores = hftrain.evaluate(result.output_dir)
    first = next(row for row in read_metrics(result.output_dir) if "eval_loss" in row)
    if method in ("grpo", "rlt"):  # They sample, so no two evaluations agree.
        assert scores.keys() & scores["base"].keys() >= {"eval_loss", "eval_reward"}
    else:
        assert scores["eval_loss"] == pytest.approx(result.metrics["eval_loss"], abs=1e-4)
        assert scores["base"]["eval_loss"] == pytest.approx(first["eval_loss"], abs=1e-4)
