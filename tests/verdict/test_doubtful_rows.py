"""Rows that are probably mislabelled, and rows that contradict each other, each with its file and line."""

import json
import os
import random

import numpy as np
import pytest
import torch
import transformers

import hftrain
from hftrain.batching.row_losses import FILE
from hftrain.cli.main import main
from hftrain.runs.review import REVIEW
from tests import tiny
from tests.methods import cases
from tests.runs.helpers import at
from tests.tasks.tasks import CASES, NAMES

OTHER = {"colour": "animal", "animal": "number", "number": "colour"}


def review(run):
    return json.loads((run.output_dir / REVIEW).read_text())


def sums(run):
    with np.load(run.output_dir / f"checkpoint-{review(run)['step']}" / FILE) as saved:
        return saved["sums"]


@pytest.fixture
def flipped(labelled):
    """200 rows, and the lines of the 5% whose label is wrong."""
    wrong = set(random.Random(0).sample(range(200), 10))
    rows = [row | {"label": OTHER[row["label"]]} if at in wrong else row for at, row in enumerate(labelled(200))]
    return rows, {at + 1 for at in wrong}


def test_most_flipped_labels_are_found_where_they_are_and_nothing_else(flipped, classify, tmp_path):
    rows, lines = flipped
    run = classify("args.num_train_epochs=3", "data.eval_fraction=0.01", train=rows, held_out=[])
    found = {row["place"]: (row["prompt"], row["reference"]) for row in review(run)["suspects"]}
    expected = {f"{tmp_path / 'train.jsonl'}, line {n}": tuple(rows[n - 1].values()) for n in lines}
    assert found.items() <= expected.items() and len(found) >= 7
    main(["report", str(run.output_dir)])
    assert all(place in (run.output_dir / "report.html").read_text() for place in found)


def test_clean_rows_give_none(classify):
    assert review(classify("args.num_train_epochs=3"))["suspects"] == []


def test_wrong_answers_in_chats_are_found_in_the_right_one_of_two_files(flipped, tiny_llama, tmp_path):
    rows, lines = flipped
    word = {"colour": "yes", "animal": "no", "number": "what"}
    chats = [{"prompt": row["text"], "completion": word[row["label"]]} for row in rows]
    files = [
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", part) for name, part in (("a", chats[:120]), ("b", chats[120:]))
    ]
    words = [f"model.name={tiny_llama}", f"data.train=[{files[0]},{files[1]}]", f"output_dir={tmp_path / 'run'}"]
    run = hftrain.train([*words, "args.learning_rate=5e-3", "args.num_train_epochs=10"])
    expected = {f"{files[n > 120]}, line {n - 120 * (n > 120)}" for n in lines}
    assert {row["place"] for row in review(run)["suspects"]} == expected


def test_a_rows_loss_is_the_models_own(classify, labelled):
    run = classify(
        "args.learning_rate=1e-12", "args.num_train_epochs=2", "train_batch_size=40", "packing.token_budget=64"
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run.model_dir)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model_dir)
    expected = [
        model(
            **tokenizer(row["text"], return_tensors="pt"), labels=torch.tensor([model.config.label2id[row["label"]]])
        ).loss.item()
        for row in labelled(96)
    ]
    loss, count, times = sums(run)
    assert loss / count == pytest.approx(expected, abs=1e-4) and set(times) == {2}


@pytest.mark.slow
def test_a_stopped_run_finds_the_same(flipped, classify):
    words, rows = ["args.num_train_epochs=6"], flipped[0]
    with pytest.raises(hftrain.Interrupted):
        classify(*words, *at(20, "SIGTERM"), train=rows)
    resumed, whole = classify(*words, train=rows), classify(*words, train=rows, name="whole")
    assert (sums(resumed) == sums(whole)).all() and review(resumed) == review(whole)
    (resumed.output_dir / REVIEW).unlink()  # As after a kill between the last checkpoint and the review.
    assert review(classify(*words, train=rows)) == review(whole)


def test_other_rows_under_a_run_start_the_losses_again(classify, labelled):
    with pytest.raises(hftrain.Interrupted):
        classify("args.num_train_epochs=2", *at(6, "SIGTERM"))
    assert set(sums(classify("args.num_train_epochs=2", "accept_changes=true", train=labelled(96)[::-1]))[2]) == {1}


def delete(path):
    class Delete(transformers.TrainerCallback):
        def on_train_end(self, *args, **kwargs):
            os.unlink(path)

    return Delete()


def test_a_file_that_goes_during_training_costs_only_the_list(flipped, classify, tmp_path):
    gone = [
        "callbacks.gone._target_=tests.verdict.test_doubtful_rows.delete",
        f"callbacks.gone.path={tmp_path / 'train.jsonl'}",
    ]
    run = classify("args.num_train_epochs=2", *gone, train=flipped[0])
    assert run.model_dir.is_dir() and "cannot be listed" in (run.output_dir / "train.log").read_text()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow_after(2)
def test_every_task_notes_each_rows_loss(name, tmp_path):
    task = CASES[name]
    words = task.words(tmp_path, task.save_model(tmp_path / "model"))
    run = hftrain.train([*words, "train_batch_size=64", "args.max_steps=1", "save_final_model=false"])
    loss, count, times = sums(run)
    assert set(times) == {1} and loss.sum() / count.sum() == pytest.approx(run.metrics["loss"], rel=1e-3)


@pytest.mark.parametrize("row", [{"text": "red cat one"}, {"prompt": "1", "completion": "red cat one"}])
@pytest.mark.slow_after(1)
def test_the_page_has_the_line_of_a_worst_row(row, case, tmp_path):
    run, held_out = hftrain.train([*case("sft"), "args.max_steps=1"]), tiny.write_jsonl(tmp_path / "one.jsonl", [row])
    hftrain.evaluate(run.output_dir, [f"data.eval={held_out}"], base=False)
    main(["report", str(run.output_dir)])
    worst = (run.output_dir / "report.html").read_text().partition("<h2>Worst")[2]
    assert f"{held_out}, line 1" in worst and "red cat one" in worst
    assert ("<th>Prompt</th>" in worst) == ("prompt" in row)


def losses_by_line(run, rows, path):
    words = [f"data.eval={tiny.write_jsonl(path, rows)}", "evaluation.samples=99", "evaluation.max_new_tokens=1"]
    worst = hftrain.evaluate(run.output_dir, words, base=False)["worst"]
    return [row["loss"] for row in sorted(worst, key=lambda row: row["index"])]


@pytest.mark.parametrize("method", ["sft", "classify", "dpo", "reward", "mlm_u", "contraclm", "distill"])
@pytest.mark.slow_after(1)
def test_a_held_out_rows_loss_moves_with_the_row(method, case, tmp_path):
    run, rows = hftrain.train([*case(method), "args.max_steps=1"]), cases.rows(method, 9, seed=1)
    forwards, backwards = (losses_by_line(run, rows[::way], tmp_path / f"{way}.jsonl") for way in (1, -1))
    assert len(set(forwards)) > 4 and forwards == pytest.approx(backwards[::-1], rel=1e-4)


PAIR = {"prompt": "red", "chosen": "yes", "rejected": "no"}
CONFLICTS = {
    "classify": ({"text": "red one", "label": "colour"}, {"label": "animal"}),
    "sft": ({"prompt": "red one", "completion": "yes"}, {"completion": "no"}),
    "dpo": (PAIR, {"chosen": "no", "rejected": "yes"}),
    "reward": (PAIR, {"chosen": "no", "rejected": "yes"}),
    "kto": ({"prompt": "red one", "completion": "yes", "label": True}, {"label": False}),
    "grpo": ({"prompt": "red one", "answer": "yes"}, {"answer": "no"}),
    "regress": ({"text": "red one", "price": 1, "share": 0.5}, {"price": 5}),
    "multilabel": ({"text": "red one", "label": ["a", "b"]}, {"label": ["a"]}),
    "tag": ({"tokens": ["red", "one"], "tags": ["B-X", "O"]}, {"tags": ["O", "O"]}),
    "rerank": ({"query": "red", "passage": "one", "label": 1}, {"label": 0}),
    "embed": ({"text": "red", "text_pair": "one", "score": 1}, {"score": 0}),
}


@pytest.mark.parametrize("method", CONFLICTS)
@pytest.mark.slow_after(2)
def test_rows_that_contradict_each_other(method, tiny_llama, tiny_bert, tmp_path):
    row, change = CONFLICTS[method]
    field = next(iter(row))
    other = row | {field: ["cat", "two"] if field == "tokens" else "cat two"}
    other |= {"price": 3} if method == "regress" else {}
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", [other, row, other, row, row | change])
    words = (
        CASES[method].words(tmp_path, tiny_bert)
        if method in CASES
        else cases.overrides(method, tmp_path, tiny_llama, tiny_bert)
    )
    run = hftrain.train([*words, f"data.train={path}", "data.eval=null", "args.max_steps=1", "save_final_model=false"])
    (group,) = review(run)["contradictions"]
    assert [each["place"] for each in group] == [f"{path}, line 2", f"{path}, line 5"]
    assert group[0]["reference"] != group[1]["reference"] or method == "tag"
    assert group[0]["prompt"].removeprefix("Query: ").startswith("red")
    assert not any("user" in each["reference"] for each in group)


def test_ratings_that_differ_a_little_contradict_nothing(tiny_bert, tmp_path):
    rows = [{"text": text, "score": score} for text, score in (("red", 1), ("red", 1.2), ("cat", 5), ("cat", 4.5))]
    run = hftrain.train(
        ["method=regress", f"model.name={tiny_bert}", f"output_dir={tmp_path}", "args.max_steps=1"], train_data=rows
    )
    assert review(run)["contradictions"] == []


def test_a_querys_answer_is_shown_as_its_positive(tiny_bert, tmp_path):
    rows = [
        {"query": "red", "positive": "cat", "negative": "one"},
        {"query": "blue", "positive": "dog", "negative": "two"},
    ]
    run = hftrain.train(
        ["method=embed", f"model.name={tiny_bert}", f"output_dir={tmp_path}", "args.max_steps=1"], train_data=rows
    )
    worst = hftrain.evaluate(run.output_dir, eval_data=rows, base=False)["worst"]
    assert {(row["prompt"], row["reference"]) for row in worst} == {("red", "cat"), ("blue", "dog")}


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"positive": "Cat", "negatives": ["Dog"]}, [], {"Cat": "relevant", "Dog": "not relevant"}),
        ({"positive": "Cat", "label": 1}, ["trainer.max_label=3"], {"Cat": "1"}),
    ],
)
@pytest.mark.slow_after(1)
def test_a_reranked_pair_is_shown_as_its_query_and_its_passage(row, settings, expected, tiny_bert, tmp_path):
    rows = [{"query": "Red?"} | row]
    words = ["method=rerank", f"model.name={tiny_bert}", f"output_dir={tmp_path}", "args.max_steps=1", *settings]
    worst = hftrain.evaluate(hftrain.train(words, train_data=rows).output_dir, eval_data=rows, base=False)["worst"]
    assert {row["prompt"]: row["reference"] for row in worst} == {
        f"Query: Red?\nPassage: {passage}": answer for passage, answer in expected.items()
    }


def test_long_answers_and_documents_contradict_nothing(tiny_llama, tmp_path):
    rows = [{"prompt": "red", "completion": f"{word} " * 20} for word in ("yes", "no")]
    files = [
        tiny.write_jsonl(tmp_path / "a.jsonl", rows),
        tiny.write_jsonl(tmp_path / "b.jsonl", [{"text": "red one"}, {"text": "red two"}]),
    ]
    words = [f"model.name={tiny_llama}", f"data.train=[{files[0]},{files[1]}]", f"output_dir={tmp_path / 'run'}"]
    assert review(hftrain.train([*words, "args.max_steps=1"]))["contradictions"] == []


def test_a_held_out_row_can_contradict_a_training_row(classify, labelled, tmp_path):
    run = classify("args.max_steps=1", held_out=[labelled(3)[2] | {"label": "colour"}])
    (group,) = review(run)["contradictions"]
    assert [row["place"] for row in group] == [
        f"{tmp_path / 'train.jsonl'}, line 3",
        f"{tmp_path / 'eval.jsonl'}, line 1",
    ]
