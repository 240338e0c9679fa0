"""examples/custom_method brings its own columns and kind of model, and is served by every command."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pytest
import torch
import transformers

import hftrain
from hftrain.cli.main import main
from hftrain.errors import UserError
from hftrain.moved import MOVED
from hftrain.task import IDS, IGNORE, Encoder, ExampleTrainer, ModelKind, SftEncoder
from tests import tiny
from tests.methods import cases
from tests.processes import ROOT, hftrain_cli
from tests.publish.cards import use

ROWS = [json.loads(line) for line in (ROOT / "examples" / "custom_method" / "questions.jsonl").open()]


@pytest.fixture
def words(tiny_bert, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples" / "custom_method", tmp_path / "project"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "multiple_choice", raising=False)
    data = ["data.train=questions.jsonl", "data.eval=questions.jsonl", "args.eval_steps=4"]
    return ["method=multiple_choice", f"model.name={tiny_bert}", *data, "train_batch_size=5", "args.max_steps=4"]


@pytest.fixture
def command(capsys):
    def call(*arguments):
        capsys.readouterr()
        main(list(map(str, arguments)))
        return capsys.readouterr().out

    return call


def plain_chances(folder):
    """With transformers alone, a question at a time."""
    model = transformers.AutoModelForMultipleChoice.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for row in ROWS:
        pairs = tokenizer([row["question"]] * len(row["choices"]), row["choices"], padding=True, return_tensors="pt")
        with torch.no_grad():
            chances = model(**{name: value[None] for name, value in pairs.items()}).logits[0].softmax(0)
        yield dict(zip(row["choices"], chances.tolist(), strict=True))


@pytest.mark.parametrize("peft", ["none", "lora"])
@pytest.mark.slow_after(1)
def test_every_command_agrees_with_plain_transformers(peft, words, command, tmp_path, capsys):
    words = [*words, f"peft={peft}", "output_dir=run"]
    assert json.loads(command("inspect", *words, "--json").split("\n")[0])["label"] == 2
    assert hftrain.train([*words, "dry_run=true"]).metrics["steps"] == 4
    result = hftrain.train(words)
    command("export", "run", alone := tmp_path / "alone")
    chances = list(plain_chances(alone))
    best = [max(each, key=each.get) for each in chances]
    loss = -torch.tensor([each[row["answer"]] for each, row in zip(chances, ROWS, strict=True)]).log().mean().item()
    accuracy = sum(choice == row["answer"] for choice, row in zip(best, ROWS, strict=True)) / len(ROWS)
    unanswered = tiny.write_jsonl(
        Path("new.jsonl"), [{"Question": r["question"], "options": r["choices"]} for r in ROWS]
    )
    for model in ("run", alone):
        scores = json.loads(command("evaluate", model, "data.eval=questions.jsonl", "--json"))
        for found in (scores, result.metrics):
            assert (found["eval_loss"], found["eval_accuracy"]) == pytest.approx((loss, accuracy), abs=1e-5)
        assert len(scores["worst"]) == 8
        rows = [json.loads(line) for line in command("predict", model, "--input", unanswered).splitlines()]
        assert [row["prediction"] for row in rows] == best
        assert [row["score"] for row in rows] == pytest.approx([max(each.values()) for each in chances], abs=1e-5)
    command("report", "run")
    assert "eval_accuracy" in Path("run/report.html").read_text()
    use(result.model_dir)
    assert capsys.readouterr().out.strip() in ("milk", "honey")

    shutil.rmtree("cfgs")
    with pytest.raises(SystemExit, match="2"):
        command("predict", alone, "--input", unanswered)
    assert "method=multiple_choice, which is not here" in capsys.readouterr().err


@pytest.mark.slow
def test_it_resumes_exactly_and_has_the_same_loss_on_two_processes(words, broken_and_whole):
    resumed, whole = broken_and_whole([*words, "output_dir=run"])
    torch.testing.assert_close(cases.weights(resumed.model_dir), cases.weights(whole.model_dir), rtol=0, atol=0)
    hftrain_cli(*words, "output_dir=two", engine="ddp")
    two = json.loads(Path("two/run.json").read_text())["metrics"]
    assert two["eval_loss"] == pytest.approx(whole.metrics["eval_loss"], abs=1e-5)


def test_its_columns_are_found_in_a_table_and_can_be_named(words, command):
    Path("a.csv").write_text('My quiz\n\nid;Topic;Options;Right\n1;sky;"[""red"", ""blue""]";blue\n')
    named = ["data.train=a.csv", "data.eval=null", "data.columns.question=The {topic}?", "data.columns.answer=right"]
    example = json.loads(command("inspect", *words, *named, "--json"))
    assert example["label"] == 1 and example["text"].startswith("<|im_start|>The sky?<|im_end|>red")


@pytest.mark.parametrize(
    ("row", "override", "message"),
    [
        ({"q": "a", "choices": ["b", "c"], "answer": "b"}, "seed=1", "no question. .* data.columns.question=COLUMN"),
        ({"question": "a", "choices": "b", "answer": "b"}, "seed=1", "line 1: 'choices' must be a list"),
        ({"question": "a", "choices": ["b", "c"], "answer": ""}, "seed=1", "line 1: 'answer' is empty"),
        ({"question": "a", "choices": ["b", "c"], "answer": "d"}, "seed=1", "line 1: its answer, 'd', is not one"),
        (ROWS[0] | {"weight": 2}, "seed=1", "a weight that hftrain cannot apply"),
        (ROWS[0], "data.columns.choice=x", "Did you mean data.columns.choices"),
        (ROWS[0], "data.columns.prompt=x", "has: question, choices, answer"),
        (ROWS[0], "method.model=multiple_choice.ChoiceTrainer", "dotted path of a ModelKind"),
    ],
)
def test_mistakes_name_their_place(row, override, message, words):
    with pytest.raises(UserError, match=message):
        hftrain.train([*words, f"data.train={tiny.write_jsonl(Path('a.jsonl'), [row])}", override])


def test_a_model_of_another_kind_is_refused(words, tiny_llama):
    with pytest.raises(UserError, match=r"multiple_choice needs a text encoder, such as BERT, but .* is a llama"):
        hftrain.train([*words, f"model.name={tiny_llama}"])


@pytest.mark.parametrize(("old", "new"), MOVED.items())
def test_a_released_path_is_the_module_that_moved(old, new):
    assert importlib.import_module(old) is importlib.import_module(new)


@pytest.mark.parametrize("model", ["tiny_bert", "tiny_llama"])
@pytest.mark.slow_after(1)
def test_the_task_in_the_architecture_page_runs_as_it_is_written(model, request, words):
    page = (ROOT / "docs" / "architecture.md").read_text()
    for language, path in (("yaml", "cfgs/method/stars.yaml"), ("python", "stars.py")):
        Path(path).write_text(page.partition(f"```{language}\n")[2].partition("```")[0])
    rows = [{"text": "red cat", "stars": 1}, {"text": "blue dog bird", "stars": "5"}] * 4
    settings = {"method": "stars", "model.name": request.getfixturevalue(model), "args.learning_rate": 1e-2}
    result = hftrain.train(
        settings | {"args.max_steps": 60, "args.eval_steps": 60}, train_data=rows, eval_data=rows[:2]
    )
    found = [row["prediction"] for row in hftrain.predict(result.model_dir, [{"review": r["text"]} for r in rows[:2]])]
    assert found == pytest.approx([1, 5], abs=0.5)
    assert result.metrics["eval_mean_error"] == pytest.approx((abs(found[0] - 1) + abs(found[1] - 5)) / 2, abs=1e-4)


class BlurbEncoder(SftEncoder):
    def chat(self, record):
        turns = [{"role": "user", "content": f"what is {record.values['prompt']}"}]
        return [*turns, {"role": "assistant", "content": blurb}] if (blurb := record.values.get("blurb")) else turns


@pytest.mark.parametrize("template", [tiny.CHATML, None])
@pytest.mark.slow_after(1)
def test_a_task_that_generates_is_prompted_as_it_was_trained(template, tmp_path, command):
    rows = [{"prompt": "red", "blurb": "one two", "id": 1}, {"prompt": "cat", "blurb": "dog", "id": 2}]
    method = {"name": "blurb", "columns": {"prompt": {}, "blurb": {"answer": True}}, "encoder": BlurbEncoder}
    settings = {"method": method, "model.name": tiny.save_model(tmp_path / "base", chat_template=template)}
    settings |= {"output_dir": tmp_path / "run", "args": {"max_steps": 50, "learning_rate": 1e-2, "eval_steps": 50}}
    metrics = {"id": lambda reply, reference, row: row["id"] * (reply == reference)}
    result = hftrain.train(settings, train_data=rows, eval_data=rows, metrics=metrics)
    assert result.metrics["eval_id"] == 1.5
    assert [row["prediction"] for row in hftrain.predict(result.output_dir, rows)] == ["one two", "dog"]
    said = command("chat", result.output_dir, "--input", tiny.write_jsonl(tmp_path / "rows.jsonl", rows))
    assert [(line["reply"], line["row"]) for line in map(json.loads, said.splitlines())] == [
        (r["blurb"], r) for r in rows
    ]


class Tagger(ModelKind):
    auto_class, peft_task, new_head = "AutoModelForTokenClassification", "TOKEN_CLS", True


class FirstTokenEncoder(Encoder):
    """It has `fit`, and no `restore`."""

    schema = pa.schema({"input_ids": IDS, "token_type_ids": IDS, "label": IDS})

    def fit(self, records):
        self.tags = sorted({record.values["tag"] for record in records})
        self.model_settings = {"id2label": dict(enumerate(self.tags))}

    def settings(self):
        return self.tags

    def inputs(self, record):
        return self.tokenize_text(record.values["text"])

    def encode(self, record):
        (inputs,) = self.inputs(record)
        return [inputs | {"label": [self.tags.index(record.values["tag"])] + [IGNORE] * (len(inputs["input_ids"]) - 1)}]

    def predict(self, record, inputs, outputs):
        return {"prediction": self.tags[outputs[0]["logits"][0].argmax()]}


class TagTrainer(ExampleTrainer):
    def losses(self, outputs, labels):
        return torch.nn.functional.cross_entropy(outputs["logits"].mT, labels, reduction="none").sum(1)


def test_a_new_head_trains_under_lora_and_its_labels_are_never_guessed_again(tiny_bert, tmp_path):
    rows = [{"text": text, "tag": tag} for text, tag in (("red", "a"), ("cat dog", "b"), ("one", "c"))]
    method = {
        "name": "tag",
        "columns": {"text": {}, "tag": {"answer": True}},
        "model": Tagger,
        "encoder": FirstTokenEncoder,
    }
    settings = {"method": method, "trainer": TagTrainer, "model.name": tiny_bert, "peft": "lora"}
    settings |= {"output_dir": tmp_path / "run", "args": {"max_steps": 40, "learning_rate": 1e-2}}
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    with pytest.raises(UserError, match=r"no option trainer\.gamma"):
        hftrain.train(settings | {"trainer.gamma": 1, "output_dir": tmp_path / "other"}, train_data=data)
    run = hftrain.train(settings, train_data=data).output_dir
    assert [row["prediction"] for row in hftrain.predict(run, rows)] == ["a", "b", "c"]
    data.unlink()
    with pytest.raises(UserError, match="another id2label than the model was trained with"):
        hftrain.evaluate(run, eval_data=rows[1:])
