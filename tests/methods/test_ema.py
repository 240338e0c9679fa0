import pytest
import torch

import hftrain
from tests.methods import cases

EMA = ["callbacks.ema._target_=hftrain.methods.ema.Ema", "callbacks.ema.decay=0.5", "callbacks.ema.warm_up=false"]


@pytest.mark.parametrize(("method", "peft"), [("sft", "none"), ("classify", "lora"), ("dpo", "lora")])
@pytest.mark.slow_after(1)
def test_the_average_is_evaluated_exported_and_resumed(method, peft, case, broken_and_whole, tmp_path):
    words = [*case(method), f"peft={peft}", "args.save_steps=1", "args.eval_steps=1"]
    words += ["model.new_head=random", "args.load_best_model_at_end=false"]
    resumed, _ = broken_and_whole([*words, *EMA])
    plain = hftrain.train([*words, f"output_dir={tmp_path / 'plain'}"]).output_dir
    cases.trainer_for(words).save_model(tmp_path / "initial")

    average = cases.weights(tmp_path / "initial")
    for step in range(1, 5):
        trained = cases.weights(plain / f"checkpoint-{step}")
        average = {name: (average[name] + trained[name]) / 2 for name in average}
    torch.testing.assert_close(cases.weights(resumed.output_dir / "checkpoint-4"), trained, rtol=0, atol=0)
    torch.testing.assert_close(cases.weights(resumed.model_dir), average)
    exported = cases.trainer_for(words, resumed.model_dir).evaluate()
    assert resumed.metrics["eval_loss"] == pytest.approx(exported["eval_loss"], abs=1e-5)


def test_a_run_that_goes_on_without_the_callback_exports_no_stale_average(case):
    words = [*case("sft"), "peft=lora"]
    hftrain.train([*words, *EMA, "args.max_steps=2"])
    result = hftrain.train([*words, "accept_changes=true"])
    torch.testing.assert_close(cases.weights(result.model_dir), cases.weights(result.output_dir / "checkpoint-4"))
