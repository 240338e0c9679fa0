"""Every layout of labels gives the same examples, and one threshold serves every command."""

import shutil

import datasets
import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score

import hftrain
from hftrain.methods.multilabel import f1_scores
from hftrain.models.last_layer import last_layer
from tests import tiny
from tests.methods.cases import trainer_for
from tests.publish.cards import use
from tests.tasks import heads
from tests.tasks.case_multilabel import CASE, rows, served

NAMES = ["alive", "animal", "colour"]
ROWS = rows(8, 1)
TEXTS = ["red", "cat", "dog"]


def hot(lists):
    return [[name in names for name in NAMES] for names in lists]


@pytest.fixture
def labels(model_for, tmp_path):
    """The labels of each example, from a table's text or from each row's labels."""

    def labels(given, held_out=None, **settings):
        if isinstance(given, str):
            (tmp_path / "rows.csv").write_text(given)
            given = tmp_path / "rows.csv"
        elif isinstance(given, list):
            given = [{"text": text, "labels": each} for text, each in zip(TEXTS, given, strict=True)]
        settings = {"method": "multilabel", "model.name": model_for("multilabel")} | settings
        return [each["label"] for each in hftrain.inspect(settings, train_data=given, eval_data=held_out).examples()]

    return labels


@pytest.mark.parametrize("seed", range(20))
def test_the_measures_are_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    rates = rng.random(rng.integers(2, 9)) ** 4 * (seed > 0)
    true, guessed = rng.random((2, rng.integers(1, 60), len(rates))) < rates
    expected = {f"{mean}_f1": f1_score(true, guessed, average=mean, zero_division=0) for mean in ("micro", "macro")}
    assert f1_scores(true, guessed) == pytest.approx(expected)


@pytest.mark.parametrize("balance", [0, 0.5])
def test_the_loss_and_gradients_are_those_of_binary_cross_entropy(balance, job, skewed):
    trainer = trainer_for([*job("multilabel"), f"trainer.balance={balance}", skewed])
    loss, gradients = heads.step_loss_and_gradients(trainer)
    given = rows(5, 0)
    wanted = torch.tensor(hot(row["labels"] for row in given)).float()
    weights = (((1 - wanted).sum(0) + 0.5) / (wanted.sum(0) + 0.5)) ** balance
    logits = heads.logits(trainer.model, trainer.processing_class, given)
    (plain := torch.nn.BCEWithLogitsLoss(pos_weight=weights)(logits, wanted)).backward()
    torch.testing.assert_close((loss, gradients), (plain.detach(), heads.take_gradients(trainer.model)))


@pytest.fixture
def skewed(tmp_path):
    """Of five rows, two have `alive` and `animal`, and three `colour`."""
    return f"data.train={tiny.write_jsonl(tmp_path / 'few.jsonl', rows(5, 0))}"


@pytest.mark.parametrize("peft", ["none", "lora"])
@pytest.mark.parametrize("family", heads.FAMILIES)
def test_a_new_head_starts_at_the_labels_rates(family, peft, job, skewed, tmp_path):
    model = heads.save_family(tmp_path / "model", family)
    trainer = trainer_for([*job("multilabel"), skewed, f"model.name={model}", f"peft={peft}", "trainer.balance=0"])
    name, layer = last_layer(trainer.model)
    assert layer.weight.requires_grad and "pre_classifier" not in name
    if family == "llama":
        assert layer.bias is None
    else:
        assert layer.bias.sigmoid().tolist() == pytest.approx([2.5 / 6, 2.5 / 6, 3.5 / 6])


@pytest.mark.parametrize("peft", ["none", "lora"])
@pytest.mark.slow_after(1)
def test_training_goes_on_from_a_trained_head(peft, job, skewed):
    result = hftrain.train([*job("multilabel"), f"peft={peft}", "trainer.threshold=0.001"])
    trainer = trainer_for([*job("multilabel"), skewed, f"peft={peft}", f"model.name={result.output_dir}"])
    found = heads.logits(trainer.model, trainer.processing_class, ROWS).sigmoid().sort(descending=True).values
    expected = [row["score"] for row in hftrain.predict(result.output_dir, ROWS)]
    assert found.detach().numpy() == pytest.approx(np.array(expected), abs=1e-5)


def test_one_threshold_serves_every_command_and_can_be_changed(model_for, tmp_path):
    words = [*CASE.words(tmp_path, model_for("multilabel")), "args.learning_rate=1e-4", "trainer.threshold=0.2"]
    result = hftrain.train(words)
    alone = shutil.copytree(result.model_dir, tmp_path / "elsewhere" / "model")
    assert use(result.model_dir)["threshold"] == 0.2
    scores = []
    for threshold, more in ((0.2, []), (0.8, ["trainer.threshold=0.8"])):
        expected = served(result.model_dir, ROWS, threshold)
        scores.append(f1_score(hot(row["labels"] for row in ROWS), hot(expected), average="micro", zero_division=0))
        for model in (result.output_dir, alone):
            assert [row["prediction"] for row in hftrain.predict(model, ROWS, more)] == expected
            found = hftrain.evaluate(model, more, eval_data=ROWS, base=False)
            assert found["eval_micro_f1"] == pytest.approx(scores[-1])
            assert found.get("eval_threshold") == (threshold if more else None)
    assert result.metrics["eval_micro_f1"] == pytest.approx(scores[0]) and scores[0] != scores[1]
    with pytest.raises(hftrain.UserError, match="between 0 and 1"):
        hftrain.predict(alone, ROWS, ["trainer.threshold=30"])


def test_a_model_from_elsewhere_is_recognised_and_keeps_its_order(labels, tmp_path):
    head = {"id2label": dict(enumerate(NAMES[::-1])), "problem_type": "multi_label_classification"}
    model = heads.save_classifier(tmp_path / "model", **head)
    expected = served(model, ROWS)
    assert [row["prediction"] for row in hftrain.predict(model, ROWS)] == expected
    wanted = f1_score(hot(row["labels"] for row in ROWS), hot(expected), average="macro", zero_division=0)
    assert hftrain.evaluate(model, eval_data=ROWS)["eval_macro_f1"] == pytest.approx(wanted)
    for given in ([["Alive", "colour"], ["colour"], []], [[1, 0, 1], [1, 0, 0], [0, 0, 0]]):
        assert labels(given, **{"model.name": model}) == [["colour", "alive"], ["colour"], []]


@pytest.mark.parametrize(
    ("given", "settings"),
    [
        ([["a", "b"], ["b"], []], {}),
        (["b, a", " b", None], {}),
        ([["a", "b", "B "], ["b"], ""], {}),
        ([{"a": 1, "b": True}, {"a": 0.0, "b": 1.0}, {"a": 0, "b": 0}], {}),
        ("Text,Tags\nred,a|b\ncat,b\ndog,\n", {}),
        ("text,label\nred,\"['a', 'b']\"\ncat,['b']\ndog,[]\n", {}),
        ("text,a,b\nred,1,1\ncat,0,1\ndog,0,0\n", {"data.columns.label": "[a,b]"}),
        ("comment_text;a;b\nred;x;TRUE\ncat;;yes\ndog;0,0;no\n", {"data.columns.label": ["a", "b"]}),
    ],
)
def test_layouts_of_names(given, settings, labels):
    assert labels(given, **settings) == [["a", "b"], ["b"], []]


def test_ids_and_lists_of_0_and_1(labels):
    assert labels([[0, 1], [10], [2]]) == [["0", "1"], ["10"], ["2"]]
    assert labels([[0, 1], [1], [0]]) == [["0", "1"], ["1"], ["0"]]
    assert labels([[0, 1], [1, 1], [0, 0]]) == [["label_1"], ["label_0", "label_1"], []]
    assert labels(["[0. 1. 0.]", "[1.0, 0.0, 1.0]", ""]) == [["label_1"], ["label_0", "label_2"], []]


def test_a_hub_data_sets_ids_are_its_names(labels, tmp_path):
    features = {"text": datasets.Value("string"), "labels": datasets.List(datasets.ClassLabel(names=["joy", "anger"]))}
    table = datasets.Dataset.from_dict({"text": TEXTS, "labels": [[0, 1], [1], []]}, datasets.Features(features))
    table.to_parquet(tmp_path / "rows.parquet")
    for given in (table, tmp_path / "rows.parquet"):
        assert labels(given) == [["anger", "joy"], ["anger"], []]


@pytest.mark.parametrize(
    ("given", "settings", "message"),
    [
        ([[0, 1, 0], [1, 0], [1, 0, 0]], {}, "row 2: .*has 2 items, but there are 3 labels"),
        ([[0, 1, 0], [1, 0, 2], [1, 0, 0]], {}, "row 2: no training row has the label '1'"),
        ([0.5, 1.25, 3.0], {}, "row 1: .*method=regress"),
        ([[], [], []], {}, "No training row has a label"),
        ("text,a,b\nred,1,1\ncat,0.4,1\n", {"data.columns.label": "[a,b]"}, "line 3: 'a' must be 0 or 1.*=regress"),
        (["a", "b", "a|b"], {"held_out": [{"text": "red", "labels": "a|c"}]}, "row 1: no training row .* 'c'"),
        (["a", "b", "a|b"], {"trainer.balance": 2}, "from 0 to 1"),
    ],
)
def test_refusals(given, settings, message, labels):
    with pytest.raises(hftrain.UserError, match=message):
        labels(given, **settings)


def test_one_label_in_every_row_suggests_classify(labels, caplog):
    assert labels(["a", "b", "a"]) == [["a"], ["b"], ["a"]]
    assert "method=classify suits better" in caplog.text
