"""A new head starts as a classifier of what the untrained model sees."""

import numpy as np
import pytest
import torch
import transformers
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import hftrain
from hftrain.batching import class_means
from hftrain.runs.folder import read_metrics
from tests.tasks.tasks import CASES

ONE_STEP = ["args.max_steps=1", "args.learning_rate=1e-9"]


def first(run, name="eval_accuracy"):
    return read_metrics(run.output_dir)[0][name]


def test_without_shrinkage_it_is_scikit_learns_discriminant(monkeypatch):
    monkeypatch.setattr(class_means, "_SHRINKAGE", 0)
    monkeypatch.setattr(class_means, "_DROPOUT_NOISE", 0)
    monkeypatch.setattr(class_means, "_SCALES", [1.0])
    rng = np.random.default_rng(0)
    labels = rng.choice(4, 400, p=[0.5, 0.3, 0.1, 0.1])
    features = (rng.normal(size=(4, 6))[labels] + rng.normal(size=(400, 6))) @ rng.normal(size=(6, 6)) + 5
    priors = torch.tensor(np.bincount(labels) / 400)
    weight, bias = class_means.discriminant(torch.tensor(features), torch.tensor(labels), priors)
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(features, labels).predict_proba(features)
    assert (torch.tensor(features) @ weight.T + bias).softmax(1).numpy() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_features_that_say_nothing_give_a_head_that_is_unsure(seed):
    torch.manual_seed(seed)
    labels, priors = torch.arange(100) % 2, torch.tensor([0.5, 0.5]).double()
    weight, bias = class_means.discriminant(torch.randn(100, 300).double(), labels, priors)
    logits = torch.randn(1000, 300).double() @ weight.T + bias
    assert torch.nn.functional.cross_entropy(logits, torch.arange(1000) % 2) < 1.0  # A coin's is 0.69.


def test_classes_that_are_far_apart_still_leave_a_gradient():
    labels = torch.arange(40) % 2
    features = labels[:, None].expand(40, 500).double()
    weight, bias = class_means.discriminant(features, labels, torch.tensor([0.5, 0.5]).double())
    assert 1e-3 < torch.nn.functional.cross_entropy(features @ weight.T + bias, labels) < 0.05


def test_a_class_with_one_example_or_none_gives_finite_weights():
    priors = torch.ones(4).double() / 4
    weight, bias = class_means.discriminant(torch.eye(3).double(), torch.arange(3), priors)
    assert (torch.eye(3).double() @ weight.T + bias).argmax(1).tolist() == [0, 1, 2] and not weight[3].any()


@pytest.mark.parametrize("peft", ["none", "lora"])
@pytest.mark.parametrize("family", ["encoder", "decoder"])
@pytest.mark.slow_after(1)
def test_it_classifies_before_the_first_step_and_is_what_is_saved(family, peft, classify, labelled, tiny_llama):
    words = [*ONE_STEP, f"peft={peft}", *([f"model.name={tiny_llama}"] if family == "decoder" else [])]
    run = classify(*words)
    assert first(run) > 0.85 > 0.7 > first(classify(*words, "model.new_head=random", name="random"))
    served = transformers.pipeline("text-classification", str(run.model_dir))
    assert np.mean([served(row["text"])[0]["label"] == row["label"] for row in labelled(60, 1)]) == first(run)
    assert hftrain.evaluate(run.output_dir)["base"]["eval_loss"] == pytest.approx(first(run, "eval_loss"), abs=1e-4)


@pytest.mark.parametrize("peft", ["none", "lora"])
@pytest.mark.slow_after(1)
def test_a_trained_head_is_left_alone(peft, classify):
    trained = classify("args.max_steps=3", "args.learning_rate=1e-2", "model.new_head=random", f"peft={peft}")
    again = classify(*ONE_STEP, f"model.name={trained.model_dir}", f"peft={peft}", name="again")
    assert first(again, "eval_loss") == pytest.approx(trained.metrics["eval_loss"], abs=1e-5)
    assert "New head" not in (again.output_dir / "train.log").read_text()


@pytest.mark.parametrize("peft", ["none", "lora"])
@pytest.mark.slow_after(1)
def test_a_chat_models_adapter_brings_no_head(peft, classify, sft_adapter):
    run = classify(*ONE_STEP, f"model.name={sft_adapter}", f"peft={peft}")
    assert first(run) > 0.85 and hftrain.evaluate(run.output_dir, base=False)["eval_accuracy"] == first(run)


def test_a_stream_says_that_its_head_is_random(classify):
    log = (classify(*ONE_STEP, "data.streaming=true").output_dir / "train.log").read_text()
    assert "starts from random weights, because class means need data that is not streamed" in log


def test_pictures_get_one_too(tmp_path):
    case = CASES["classify_image"]
    run = hftrain.train(
        [*case.words(tmp_path, case.save_model(tmp_path / "model")), *ONE_STEP, "model.new_head=class_means"]
    )
    assert first(run) == 1
