"""Scores of any size train alike, and every saved form of the model gives them in their own units."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from scipy import stats
from sklearn.metrics import root_mean_squared_error

import hftrain
from hftrain.cli.main import main
from hftrain.config.compose import load_config
from hftrain.methods.regress.measures import regression_scores
from hftrain.runs.folder import read_metrics, read_state
from tests import tiny
from tests.methods.cases import trainer_for
from tests.tasks import heads
from tests.tasks.case_regress import CASE, rows, served

ROWS = rows(6, 2)
LAST = "args.load_best_model_at_end=false"
EMA = "callbacks.ema._target_=hftrain.models.ema.Ema"


def predictions(model, given=ROWS):
    return np.array([row["prediction"] for row in hftrain.predict(model, given)])


def predictions_at_start(words):
    trainer = trainer_for(words)
    return trainer.scale.scores(heads.logits(trainer.model, trainer.processing_class, ROWS)).detach().numpy()


def with_rows(path, given):
    return [f"data.train={tiny.write_jsonl(path, given)}", "data.eval=null"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model_for):
    words = {peft: CASE.words(tmp_path_factory.mktemp(peft), model_for("regress")) for peft in ("none", "lora")}
    return {peft: hftrain.train([*words[peft], f"peft={peft}", "args.max_steps=8", LAST]) for peft in words}


@pytest.mark.parametrize("seed", range(20))
def test_the_measures_are_scipys_also_with_ties(seed):
    rng = np.random.default_rng(seed)
    true = rng.normal(size=(rng.integers(8, 200), 3)).round(seed % 3) * [1, 1000, 0.001] + [0, 1e6, 0]
    guessed = true + rng.normal(size=true.shape).round(seed % 2) * [1, 1000, 0.001]
    found = regression_scores(true, guessed, ["a", "Price (€)", "c"])
    for name, x, y in zip(["a", "Price", "c"], true.T, guessed.T, strict=True):
        assert found[f"{name}_pearson"] == pytest.approx(stats.pearsonr(x, y).statistic)
        assert found[f"{name}_spearman"] == pytest.approx(stats.spearmanr(x, y).statistic)
        assert found[f"{name}_rmse"] == pytest.approx(root_mean_squared_error(x, y))
    assert found["rmse"] == pytest.approx(root_mean_squared_error(true, guessed))
    assert found["pearson"] == pytest.approx(stats.pearsonr(true, guessed).statistic.mean())
    assert regression_scores(true[:, :1], guessed[:, :1], ["a"]).keys() == {"rmse", "pearson", "spearman"}


@pytest.mark.parametrize(("true", "guessed"), [([0.1] * 3, [1, 2, 3]), ([1, 2, 3], [0.1] * 3), ([1], [2])])
def test_nothing_correlates_with_a_constant(true, guessed):
    found = regression_scores(np.array([true]).T, np.array([guessed]).T, ["a"])
    assert (found["pearson"], found["spearman"]) == (0, 0) and found["rmse"] > 0


def test_the_loss_and_gradients_are_those_of_standardised_squared_error(job):
    trainer = trainer_for(job("regress"))
    loss, gradients = heads.step_loss_and_gradients(trainer)
    scores = torch.tensor([[row["price"], row["share"]] for row in rows(12, 0)])
    wanted = (scores - scores.mean(0)) / scores.std(0, correction=0)
    plain = torch.nn.functional.mse_loss(heads.logits(trainer.model, trainer.processing_class, rows(12, 0)), wanted)
    plain.backward()
    torch.testing.assert_close((loss, gradients), (plain.detach(), heads.take_gradients(trainer.model)))


def test_scores_in_the_thousands_train_as_scores_near_one(job, tmp_path):
    found = []
    for factor, offset in ((1, 0), (4096, 65536)):
        given = [{"text": row["text"], "score": offset + factor * (at % 3)} for at, row in enumerate(rows(12, 0))]
        words = [*job("regress"), "data.columns.label=null", *with_rows(tmp_path / f"{factor}.jsonl", given)]
        result = hftrain.train([*words, "args.optim=sgd", f"output_dir={tmp_path / str(factor)}"])
        losses = [row["loss"] for row in read_metrics(result.output_dir) if "loss" in row]
        found.append([*losses, *(predictions(result.model_dir) - offset) / factor])
    assert found[0] == pytest.approx(found[1], abs=1e-4)


@pytest.mark.parametrize(
    ("family", "more"),
    [
        *[("bert", [EMA]), ("roberta", ["peft=lora", EMA]), ("roberta", []), ("distilbert", ["peft=lora"])],
        *[("llama", []), ("llama", ["peft=lora"])],
    ],
)
@pytest.mark.slow_after(1)
def test_every_head_is_exported_in_the_labels_units(family, more, tmp_path):
    result = hftrain.train([*CASE.words(tmp_path, heads.save_family(tmp_path / "model", family)), *more, LAST])
    held_out = rows(8, 1)
    expected = np.array(served(result.model_dir, held_out))
    error = root_mean_squared_error([row["price"] for row in held_out], expected[:, 0])
    assert error == pytest.approx(result.metrics["eval_price_rmse"], rel=1e-4)
    assert predictions(result.output_dir / "checkpoint-4", held_out) == pytest.approx(expected, rel=1e-4)


def test_an_export_of_an_export_is_not_scaled_twice_and_needs_no_run(runs, tmp_path):
    main(["export", str(runs["lora"].model_dir), str(tmp_path / "once"), "--adapter"])
    main(["export", str(tmp_path / "once"), str(tmp_path / "twice")])
    expected = predictions(runs["lora"].output_dir / "checkpoint-8")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "twice")
    found = heads.logits(model, transformers.AutoTokenizer.from_pretrained(tmp_path / "twice"), ROWS)
    assert found.detach().numpy() == pytest.approx(expected, rel=1e-4)
    swapped = {"data.columns.label": ["share", "price"]}
    scores = hftrain.evaluate(tmp_path / "twice", swapped, eval_data=rows(8, 1))
    assert scores["eval_price_rmse"] == pytest.approx(runs["lora"].metrics["eval_price_rmse"], rel=1e-3)
    with pytest.raises(hftrain.UserError, match=r"row 1.*model's are price, share.*label=\[price,share\]"):
        hftrain.evaluate(tmp_path / "twice", {"data.columns.label": "price"}, eval_data=rows(8, 1))


@pytest.mark.parametrize("peft", ["none", "lora"])
@pytest.mark.parametrize("source", ["none", "lora"])
@pytest.mark.slow_after(1)
def test_training_goes_on_from_the_same_predictions(source, peft, runs, job, tmp_path):
    others = [row | {"price": 2 * row["price"], "share": row["share"] + 0.01} for row in rows(9, 3)]
    words = [*job("regress"), *with_rows(tmp_path / "more.jsonl", others), f"peft={peft}"]
    expected = predictions(runs[source].model_dir)
    for folder in (runs[source].model_dir, runs[source].output_dir / "checkpoint-8"):
        assert predictions_at_start([*words, f"model.name={folder}"]) == pytest.approx(expected, rel=1e-4)
    swapped = [*words, f"model.name={runs[source].output_dir}", "data.columns.label=[share,price]"]
    assert predictions_at_start(swapped) == pytest.approx(expected[:, ::-1], rel=1e-4)


def test_a_head_is_stretched_to_scores_in_other_units(runs, job, tmp_path):
    thousands = [row | {"price": row["price"] / 1000} for row in rows(12, 0)]
    words = [*job("regress"), *with_rows(tmp_path / "more.jsonl", thousands), f"model.name={runs['none'].model_dir}"]
    assert predictions_at_start(words) == pytest.approx(predictions(runs["none"].model_dir) / [1000, 1], rel=1e-4)


def test_a_model_from_elsewhere_is_recognised_scored_and_trained_on(job, tmp_path):
    model = heads.save_classifier(tmp_path / "model", num_labels=1, problem_type="regression")
    expected = np.array(served(model, ROWS, ["LABEL_0"]))
    assert predictions(model) == pytest.approx(expected[:, 0], abs=1e-5)
    scores = hftrain.evaluate(model, {"data.columns.label": "share"}, eval_data=ROWS)
    assert scores["eval_rmse"] == pytest.approx(root_mean_squared_error([row["share"] for row in ROWS], expected))
    words = [*job("regress"), f"model.name={model}", "data.columns.label=share"]
    assert predictions_at_start(words) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(hftrain.UserError, match=r"trained for regression\. Use method=regress"):
        hftrain.predict(model, ROWS, ["method=multilabel"])


def test_mixed_precision_does_not_round_an_exports_scores(job, tmp_path):
    years = [{"text": row["text"], "label": 2003 + at % 2} for at, row in enumerate(rows(12, 0))]
    words = [*job("regress"), "data.columns.label=null", *with_rows(tmp_path / "years.jsonl", years)]
    run = hftrain.train(words).output_dir
    exact, mixed = (hftrain.evaluate(run, more, eval_data=years)["eval_rmse"] for more in ([], ["args.bf16=true"]))
    assert mixed == pytest.approx(exact, abs=0.05)


def test_constant_scores_train_with_a_warning(job, tmp_path, caplog):
    path = tiny.write_jsonl(tmp_path / "same.jsonl", [row | {"price": 0.1, "share": 0} for row in rows(12, 0)])
    result = hftrain.train([*job("regress"), f"data.train={path}", f"data.eval={path}"])
    assert result.metrics["eval_pearson"] == 0 and result.metrics["eval_rmse"] < 1
    assert "'price' is 0.1 in every training row" in caplog.text


def test_the_lowest_error_is_the_best(job):
    words = ["args.metric_for_best_model=price_rmse", "args.load_best_model_at_end=true", "args.eval_steps=1"]
    run = hftrain.train([*job("regress"), *words]).output_dir
    errors = {row["step"]: row["eval_price_rmse"] for row in read_metrics(run)[1:] if "eval_price_rmse" in row}
    assert read_state(run)["final_checkpoint"] == f"checkpoint-{min(errors, key=errors.get)}"


def test_pairs_from_a_semicolon_file_with_decimal_commas(model_for, tmp_path):
    (path := tmp_path / "pairs.csv").write_text("Sentence1;Sentence2;Score\nred;cat;3,5\ndog;one two;1,125\n")
    settings = {"method": "regress", "model.name": model_for("regress"), "data.train": path, "args.max_steps": 1}
    result = hftrain.train(settings | {"output_dir": tmp_path / "run"})
    saved = json.loads((result.model_dir / "config.json").read_text())
    assert saved["id2label"] == {"0": "Score"} and saved["label_scale"]["offsets"] == [(3.5 + 1.125) / 2]
    pairs = [{"text": "red", "text_pair": "cat"}, {"text": "dog", "text_pair": "one two"}]
    expected = [each["score"] for each in transformers.pipeline("text-classification", str(result.model_dir))(pairs)]
    assert predictions(shutil.copytree(result.model_dir, tmp_path / "a" / "b"), path) == pytest.approx(expected, 1e-5)


def test_a_list_of_columns_names_one_run_however_it_is_given(model_for, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tiny.write_jsonl(tmp_path / "a.jsonl", rows(4, 0))
    settings = {"method": "regress", "model.name": str(model_for("regress")), "data.train": str(path)}
    typed = load_config([*(f"{key}={value}" for key, value in settings.items()), "data.columns.label=[price,share]"])
    given = hftrain.train(settings | {"data.columns.label": ["price", "share"], "args.max_steps": 1})
    assert given.output_dir.name == typed.output_dir.rpartition("/")[2]
    assert load_config([str(given.model_dir / "config.yaml")]).data.columns == typed.data.columns


def test_scores_of_0_and_1_suggest_another_method(model_for, caplog):
    settings = {"method": "regress", "model.name": model_for("regress")}
    hftrain.inspect(settings, train_data=[{"text": "red", "label": 0}, {"text": "cat", "label": 1}])
    assert "method=classify suits them better" in caplog.text


def test_a_row_of_totals_is_pointed_out(model_for, tmp_path, caplog):
    lines = ["text,label", *(f"red,{100 + 7 * at}" for at in range(12))]
    for more in ([], ["Total,1662"]):
        (tmp_path / "prices.csv").write_text("\n".join(lines + more))
        hftrain.inspect(["method=regress", f"model.name={model_for('regress')}", f"data.train={tmp_path}/prices.csv"])
        assert ("prices.csv, line 14: 'label' is 1662, so far from" in caplog.text) == bool(more)
        assert caplog.text.count("so far from") == len(more)
