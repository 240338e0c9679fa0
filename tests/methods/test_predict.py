"""`hftrain predict` for every method, against transformers' own pipelines."""

import csv
import datetime
import json
import random
import shutil

import openpyxl
import pytest
import torch
import transformers

import hftrain
from hftrain.cli.main import main
from hftrain.data import cache
from hftrain.prediction.predictor import Predictor
from hftrain.saved import SavedModel
from tests import tiny
from tests.methods import cases
from tests.processes import hftrain_cli


@pytest.fixture
def predict(capsys, tmp_path):
    def predict(model, rows, *words):
        path = tiny.write_jsonl(tmp_path / "input.jsonl", rows) if isinstance(rows, list) else rows
        capsys.readouterr()
        try:
            main(["predict", str(model), "--input", str(path), *map(str, words)])
        finally:
            printed = capsys.readouterr()
            predict.said = printed.err
        return [json.loads(line) for line in printed.out.split("\n")[:-1]]

    return predict


@pytest.fixture(scope="module")
def classifier(tmp_path_factory, tiny_bert):
    words = cases.overrides("classify", tmp_path_factory.mktemp("classifier"), None, tiny_bert)
    return hftrain.train([*words, "peft=lora", "args.max_steps=12"]).output_dir


def texts(count, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(tiny.WORDS, k=rng.randint(1, 30))) for _ in range(count)]


def assert_as_pipeline(rows, model, inputs):
    expected = transformers.pipeline("text-classification", str(model))(inputs)
    assert [row["prediction"] for row in rows] == [answer["label"] for answer in expected]
    assert [row["score"] for row in rows] == pytest.approx([answer["score"] for answer in expected], abs=1e-5)


def test_a_classifier_keeps_the_rows_and_their_order_from_a_run_a_checkpoint_or_a_folder(
    classifier, predict, tmp_path, monkeypatch
):
    monkeypatch.setattr(cache, "_BATCH_ROWS", 16)
    rows = [{"id": f"{at:03}", "text": text, "more": {"at": [at]}} for at, text in enumerate(texts(50))]
    alone = shutil.copytree(classifier / "final", tmp_path / "elsewhere" / "model")
    for model in (classifier, classifier / "checkpoint-12", alone):
        found = predict(model, rows)
        assert [{name: row[name] for name in rows[0]} for row in found] == rows
        assert_as_pipeline(found, classifier / "final", texts(50))
    assert {row["prediction"] for row in found} == {"animal", "colour"}


@pytest.mark.parametrize("model_type", ["bert", "llama"])
@pytest.mark.parametrize(
    "head", [{}, {"num_labels": 1}, {"problem_type": "multi_label_classification"}, {"problem_type": "regression"}]
)
@pytest.mark.slow_after(2)
def test_a_model_from_elsewhere_is_recognised_and_scored_as_its_pipeline_does(model_type, head, predict, tmp_path):
    auto_class = transformers.AutoModelForSequenceClassification
    model = tiny.save_model(tmp_path / "model", model_type, None, auto_class=auto_class, initializer_range=0.2, **head)
    method = ["method=classify"] if "problem_type" in head else []  # These have methods of their own.
    assert_as_pipeline(predict(model, [{"text": text} for text in texts(9)], *method), model, texts(9))


def test_pairs_use_the_columns_of_training(case, predict, tmp_path):
    rows = [{"a": text, "b": "one two", "kind": "xy"[at % 2]} for at, text in enumerate(texts(8))]
    columns = ["data.columns.text=a", "data.columns.text_pair=b", "data.columns.label=kind", "data.eval=null"]
    run = hftrain.train([*case("classify"), f"data.train={tiny.write_jsonl(tmp_path / 'p.jsonl', rows)}", *columns])
    pairs = [{"text": row["a"], "text_pair": row["b"]} for row in rows]
    for given in (rows, [{"b": row["b"], "a": row["a"]} for row in rows], pairs):
        assert_as_pipeline(predict(run.output_dir, given), run.model_dir, pairs)
    alone = shutil.copytree(run.model_dir, tmp_path / "elsewhere" / "model")
    assert_as_pipeline(predict(alone, [row | {"question": "other"} for row in rows]), run.model_dir, pairs)
    assert "not given: question" in predict.said
    predict(run.output_dir, [{"text": "red"}])
    assert "trained with the column 'b'" in predict.said


def test_other_columns_neither_join_the_text_nor_are_overwritten(classifier, predict):
    (row,) = predict(classifier, [{"text": "red cat", "response": "dog dog", "Score": 5, "prediction": "mine"}])
    assert (row["Score"], row["prediction"]) == (5, "mine") and "named 'new_score'" in predict.said
    found = {"prediction": row["new_prediction"], "score": row["new_score"]}
    assert_as_pipeline([found], classifier / "final", ["red cat"])


@pytest.mark.parametrize("method", ["sft", "dpo", "kto", "grpo"])
@pytest.mark.slow_after(1)
def test_replies_equal_the_pipelines_with_or_without_answers(method, case, predict):
    run = hftrain.train([*case(method), "data.eval=null", "args.max_steps=2", "data.system=one two"])
    rows = cases.rows(method, 5, seed=2)
    pipeline = transformers.pipeline("text-generation", str(run.model_dir))
    chats = [[{"role": "system", "content": "one two"}, {"role": "user", "content": row["prompt"]}] for row in rows]
    expected = [pipeline(chat, max_new_tokens=5, do_sample=False)[0]["generated_text"][-1]["content"] for chat in chats]
    for given in (rows, [{"prompt": row["prompt"]} for row in rows]):
        found = predict(run.output_dir, given, "--max-new-tokens", 5)
        assert [row.pop("prediction") for row in found] == [reply.strip() for reply in expected]
        assert found == given


def test_a_model_that_was_trained_on_documents_continues_them(case, predict):
    run = hftrain.train([*case("contraclm"), "data.eval=null"])
    pipeline = transformers.pipeline("text-generation", str(run.model_dir), return_full_text=False)
    expected = [pipeline(text, max_new_tokens=4, do_sample=False)[0]["generated_text"] for text in texts(3)]
    found = predict(run.output_dir, [{"text": text} for text in texts(3)], "--max-new-tokens", 4)
    assert [row["prediction"] for row in found] == expected


def test_a_teacher_explains_the_solution_as_in_training(case, predict):
    words = [*case("rlt"), "data.eval=null", "args.max_steps=1"]
    run, rows = hftrain.train(words), cases.rows("rlt", 12)
    model, tokenizer = tiny.load_trained(run.model_dir), transformers.AutoTokenizer.from_pretrained(run.model_dir)
    ids = torch.tensor([cases.trainer_for(words).train_dataset[0]["input_ids"]])
    expected = tokenizer.decode(model.generate(ids, max_new_tokens=4, do_sample=False)[0, ids.shape[1] :])
    found = predict(run.output_dir, [rows[0], {"question": "red"}], "--max-new-tokens", 4)
    assert found[0]["prediction"] == expected.removesuffix("<|im_end|>").strip()
    assert "1 row with no solution" in predict.said


def test_a_reward_model_scores_an_answer_or_both_of_a_pair(case, predict):
    run, rows = hftrain.train([*case("reward"), "data.eval=null"]), cases.rows("reward", 4)
    pipeline = transformers.pipeline("text-classification", str(run.model_dir), function_to_apply="none")

    def reward(prompt, answer):
        chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        return pipeline(pipeline.tokenizer.apply_chat_template(chat, tokenize=False))[0]["score"]

    for row in predict(run.output_dir, rows):
        assert row["prediction"] == pytest.approx(
            [reward(row["prompt"], row[side]) for side in ("chosen", "rejected")], abs=1e-5
        )
    (row,) = predict(run.output_dir, [{"prompt": "red", "completion": "yes"}])
    assert row["prediction"] == pytest.approx(reward("red", "yes"), abs=1e-5)


def test_masks_are_filled_as_the_pipeline_fills_them(case, predict):
    run = hftrain.train([*case("mlm_u"), "data.eval=null"])
    pipeline = transformers.pipeline("fill-mask", str(run.model_dir), top_k=1)
    one, two, none = predict(run.output_dir, [{"text": text} for text in ("red [MASK] cat", "[MASK] a [MASK]", "dog")])
    for row, text in ((one, "red [MASK] cat"), (none, "dog [MASK]")):
        (expected,) = pipeline(text)
        assert (row["prediction"], row["score"]) == (expected["token_str"], pytest.approx(expected["score"], abs=1e-5))
    assert two["prediction"] == [answers[0]["token_str"] for answers in pipeline("[MASK] a [MASK]")]
    assert "1 row with no [MASK]" in predict.said


def test_a_bad_row_stops_it_before_any_output_or_keeps_its_place(classifier, predict, tmp_path):
    rows = [{"text": "red"}] * 300 + [{"text": " "}, {"text": None}, {"text": "cat " * 600}]
    with pytest.raises(SystemExit, match="2"):
        predict(classifier, rows, "--output", tmp_path / "out.csv")
    assert "line 301: the text is empty" in predict.said and not list(tmp_path.glob("out*"))
    found = predict(classifier, rows, "data.skip_bad_rows=true")
    assert [row["prediction"] is None for row in found[299:]] == [False, True, True, False]
    assert "1 row truncated" in predict.said and "2 of the 303 rows get an empty prediction" in predict.said


def test_spreadsheets_keep_text_as_text(classifier, predict, tmp_path):
    (source := tmp_path / "in.csv").write_text("Tickets\n\nid;Text\n007;=red+cat\n010;dog\n")
    predict(classifier, source, "--output", tmp_path / "out.xlsx")
    predict(classifier, source, "--output", tmp_path / "out.csv")
    header, first, _ = openpyxl.load_workbook(tmp_path / "out.xlsx").active.iter_rows()
    assert [cell.value for cell in header] == ["id", "Text", "prediction", "score"]
    assert [(cell.value, cell.data_type) for cell in first[:2]] == [("007", "s"), ("=red+cat", "s")]
    assert list(csv.reader((tmp_path / "out.csv").open(encoding="utf-8-sig")))[1][:2] == ["007", "'=red+cat"]


def test_rows_are_given_before_the_rest_are_read_again(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_BATCH_ROWS", 10)
    path = tiny.write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in texts(100)])
    predictor, seen = Predictor(SavedModel.find(str(classifier)), [str(path)]), []
    inputs = predictor.encoder.inputs
    monkeypatch.setattr(predictor.encoder, "inputs", lambda record: seen.append(record) or inputs(record))
    next(predictor.rows())
    assert len(seen) == 10


@pytest.mark.slow
def test_two_processes_give_the_rows_of_one(classifier, sft_adapter, predict, tmp_path):
    for model, column in ((classifier, "text"), (sft_adapter, "prompt")):
        path = tiny.write_jsonl(tmp_path / "in.jsonl", [{column: text} for text in texts(7)])
        words = ["--input", path, "--max-new-tokens", 4, "--output", tmp_path / f"{column}.jsonl"]
        hftrain_cli("predict", model, *words, engine="ddp")
        found = [json.loads(line) for line in (tmp_path / f"{column}.jsonl").open()]
        assert found == [pytest.approx(row, abs=1e-5) for row in predict(model, path, "--max-new-tokens", 4)]


def test_a_strangers_config_never_names_code_to_import(classifier, predict, tmp_path):
    model = shutil.copytree(classifier / "final", tmp_path / "elsewhere" / "model")
    text = (model / "config.yaml").read_text()
    (model / "config.yaml").write_text(text.replace("hftrain.methods.classify.", "not_a_module."))
    assert predict(model, [{"text": "red"}])[0]["prediction"] in ("animal", "colour")


def test_a_workbooks_numbers_and_dates_stay_what_they_were(classifier, predict, tmp_path):
    book, values = openpyxl.Workbook(), ["red cat", 7, 0.125, datetime.datetime(2024, 3, 1), True, "007"]
    book.active.append(["text", "id", "share", "day", "open", "code"])
    book.active.append(values)
    book.active["B2"].number_format, book.active["C2"].number_format = "000", "0%"
    book.save(tmp_path / "in.xlsx")
    assert list(predict(classifier, tmp_path / "in.xlsx")[0].values())[1:6] == [
        "007",
        "13%",
        "2024-03-01",
        "TRUE",
        "007",
    ]
    predict(classifier, tmp_path / "in.xlsx", "--output", tmp_path / "out.xlsx")
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active[2]
    assert [cell.value for cell in cells[:6]] == values and [cell.number_format for cell in cells[1:3]] == ["000", "0%"]


def test_a_second_text_that_is_left_out_and_a_model_of_another_kind_are_named(classifier, predict, tmp_path):
    predict(classifier, [{"query": "red", "passage": "cat"}])
    assert "data.columns.text_pair=passage" in predict.said
    reader = tiny.save_model(tmp_path / "reader", "bert", None, auto_class=transformers.AutoModelForQuestionAnswering)
    with pytest.raises(SystemExit, match="2"):
        predict(reader, [{"text": "red"}])
    assert "BertForQuestionAnswering, and no method is made for such a model" in predict.said
    with pytest.raises(hftrain.UserError, match=r"It suits method=classify, method=embed, method=mlm_u, .*method=tag"):
        hftrain.inspect({"model.name": reader}, train_data=[{"text": "red", "label": "a"}])
