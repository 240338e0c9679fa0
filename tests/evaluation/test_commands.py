import io
import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import peft
import pytest
import yaml

import hftrain
from hftrain.cli.main import main
from tests import tiny
from tests.evaluation import parts
from tests.processes import hftrain_cli

SYSTEM = {"role": "system", "content": "what is the one"}


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


@pytest.fixture
def command(capsys):
    def call(*arguments):
        capsys.readouterr()
        main(list(map(str, arguments)))
        return capsys.readouterr()

    return call


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_evaluate_prints_only_json_that_matches_plain_pytorch_and_changes_nothing(run, tiny_llama, held_out):
    before = contents(run)
    result = json.loads(hftrain_cli("evaluate", run, "--json", "evaluation.max_new_tokens=9").stdout)

    after = contents(run)
    assert json.loads(after.pop("evaluation.json")) == result
    assert after == before
    chats = parts.read_chats(held_out)
    for folder, scores, key in ((tiny_llama, result["base"], "base_reply"), (run / "final", result, "reply")):
        model, tokenizer = parts.load(folder)
        assert scores["eval_loss"] == pytest.approx(parts.plain_eval_loss(model, tokenizer, chats), abs=1e-4)
        replies = [parts.plain_reply(model, tokenizer, chat[:-1], 9) for chat in chats]
        assert [sample[key] for sample in result["samples"]] == replies
        right = [reply == chat[-1]["content"] for reply, chat in zip(replies, chats, strict=True)]
        assert scores["eval_exact_match"] == pytest.approx(sum(right) / 7)
    losses = [loss / count for loss, count in (parts.plain_loss(model, tokenizer, chat) for chat in chats)]
    assert [example["loss"] for example in result["worst"]] == pytest.approx(sorted(losses, reverse=True), abs=1e-4)
    hardest = chats[losses.index(max(losses))]
    worst = result["worst"][0]
    assert (worst["prompt"], worst["reference"]) == (hardest[1]["content"], hardest[2]["content"])
    assert worst["place"].endswith(f"{held_out.name}, line {chats.index(hardest) + 1}")
    assert [sample["right"] for sample in result["samples"]] == right


def test_evaluate_a_checkpoint_on_other_data_without_the_training_data(run, chats, held_out, command):
    overrides = [f"data.eval=[{chats},{held_out}]", "data.train=gone.jsonl", "evaluation.max_examples=3"]
    printed = command("evaluate", run / "checkpoint-20", "--no-base", *overrides, "--json")
    result, model = json.loads(printed.out), parts.load(run / "checkpoint-20")
    assert result["eval_chats_loss"] == pytest.approx(parts.plain_eval_loss(*model, parts.read_chats(chats)), abs=1e-4)
    both = parts.read_chats(chats) + parts.read_chats(held_out)
    assert result["eval_loss"] == pytest.approx(parts.plain_eval_loss(*model, both), abs=1e-4)
    assert (result["base"], result["data"]["examples"], result["data"]["answered"]) == (None, 29, 3)
    assert "also in the training data" not in printed.err
    assert not list(run.rglob("evaluation.json"))


def test_evaluate_and_chat_with_an_adapter_in_its_run_and_alone(basic, tiny_llama, tmp_path, held_out, command):
    result = hftrain.train([*basic, "peft=lora", "args.learning_rate=3e-2", "data.eval_fraction=0.2"])
    in_run = json.loads(command("evaluate", result.output_dir, "--json").out)
    assert in_run["eval_loss"] == pytest.approx(result.metrics["eval_loss"], abs=1e-5)
    assert in_run["eval_loss"] < in_run["base"]["eval_loss"]

    alone = shutil.copytree(result.model_dir, tmp_path / "elsewhere" / "adapter")
    scores = json.loads(command("evaluate", alone, f"data.eval={held_out}", "--json").out)
    (model, tokenizer), chats = parts.load(tiny_llama), parts.read_chats(held_out)
    assert scores["base"]["eval_loss"] == pytest.approx(parts.plain_eval_loss(model, tokenizer, chats), abs=1e-4)
    model = peft.PeftModel.from_pretrained(model, alone)
    assert scores["eval_loss"] == pytest.approx(parts.plain_eval_loss(model, tokenizer, chats), abs=1e-4)
    lines = command("chat", alone, "--input", held_out, "--max-new-tokens", 4).out.split("\n")[:-1]
    assert [json.loads(line)["reply"] for line in lines] == [
        parts.plain_reply(model, tokenizer, chat[:-1], 4) for chat in chats
    ]


def test_evaluate_a_plain_model_prints_a_table(tiny_llama, held_out, command):
    loss = parts.plain_eval_loss(*parts.load(tiny_llama), parts.read_chats(held_out))
    assert ["eval_loss", f"{loss:.4f}"] in map(
        str.split, command("evaluate", tiny_llama, f"data.eval={held_out}").out.splitlines()
    )


def test_chat_keeps_the_history_and_the_trained_system_prompt(trained, command, monkeypatch):
    from hftrain.prediction import conversation as chat

    model, tokenizer = parts.load(trained / "final")
    asked, generate = [], chat.generate
    monkeypatch.setattr(chat, "generate", lambda *args, **kwargs: asked.extend(args[1]) or generate(*args, **kwargs))
    monkeypatch.setattr(sys, "stdin", io.StringIO("red cat\n\ndog one\n/reset\nblue\n/exit\nunread\n"))
    replies = command("chat", trained, "--max-new-tokens", 8).out.splitlines()

    first, second, third = ({"role": "user", "content": text} for text in ("red cat", "dog one", "blue"))
    chats = [[SYSTEM, first], [SYSTEM, first, {"role": "assistant", "content": replies[0]}, second], [SYSTEM, third]]
    assert asked == [tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"] for turns in chats]
    assert [reply.strip() for reply in replies] == [parts.plain_reply(model, tokenizer, turns, 8) for turns in chats]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "id,question\n007,red cat\n008,dog one two\n"), ("a.txt", "red cat\ndog one two\n")],
)
def test_chat_answers_a_file_beside_the_base_model(trained, tiny_llama, tmp_path, command, name, content):
    (tmp_path / name).write_text(content)
    output = tmp_path / "out.jsonl"
    command("chat", trained, "--base", "--input", tmp_path / name, "--output", output, "--max-new-tokens", 8)
    rows = list(map(json.loads, output.read_text().split("\n")[:-1]))
    assert [row["prompt"] for row in rows] == ["red cat", "dog one two"]
    assert name != "a.csv" or [row["row"]["id"] for row in rows] == ["007", "008"]
    for folder, key in ((trained / "final", "reply"), (tiny_llama, "base_reply")):
        for row in rows:
            turns = [SYSTEM, {"role": "user", "content": row["prompt"]}]
            assert row[key] == parts.plain_reply(*parts.load(folder), turns, 8)


def test_a_model_trained_on_documents_continues_text(tmp_path, command, monkeypatch):
    base = tiny.save_model(tmp_path / "base", chat_template=None)
    data = tiny.write_jsonl(tmp_path / "texts.jsonl", [{"text": "red green blue cat"}] * 8)
    overrides = [f"model.name={base}", f"data.train={data}", f"data.eval={data}", f"output_dir={tmp_path / 'run'}"]
    hftrain.train([*overrides, "args.max_steps=25", "args.learning_rate=1e-2", "args.eval_strategy=no"])
    monkeypatch.setattr(sys, "stdin", io.StringIO("red green\nred\n"))
    assert command("chat", tmp_path / "run").out == " blue cat\n green blue cat\n"
    result = json.loads(command("evaluate", tmp_path / "run", "--json").out)
    assert result["samples"] == []
    assert "green blue cat" in result["worst"][0]["reference"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def count(self, name, text=""):
        return sum(tag == name and text in str(attributes) for tag, attributes in self.tags)


def test_report_shows_results_as_text_and_needs_nothing_else(run, tmp_path, command):
    markup = '</td><script>alert("x")</script><img src=x> & {{ 7 }}'
    data = tiny.write_jsonl(tmp_path / "odd.jsonl", [{"prompt": markup, "completion": markup}])
    result = json.loads(command("evaluate", run, f"data.eval={data}", "--json").out)
    run = run.rename(tmp_path / "<b>run")
    command("report", run)

    page = Page(run / "report.html")
    assert page.texts.count(markup) == 4 and "<b>run" in page.texts
    assert not any(tag in ("script", "img", "link") or {"src", "href"} & set(named) for tag, named in page.tags)
    assert {f"{result['eval_loss']:.4f}", f"{result['base']['eval_loss']:.4f}", "160", "at step 20"} <= set(page.texts)
    assert {"Training loss", "Learning rate", "Tokens per second", "eval_exact_match"} <= set(page.texts)
    assert {"Sample replies", "Worst held-out examples"} <= set(page.texts)
    assert page.count("path", "stroke-dasharray") == page.count("svg")


def test_report_overlays_runs_that_were_not_evaluated(run, basic, tmp_path, command):
    hftrain.train([*basic, "seed=7", "save_final_model=false"])
    (run / "evaluation.json").write_text("{")
    assert "damaged" in command("report", run, tmp_path / "run", "--output", tmp_path / "both.html").err
    page = Page(tmp_path / "both.html")
    assert page.count("g", "line-") == page.count("svg") + 4
    metrics = json.loads((run / "run.json").read_text())["metrics"]
    assert {"seed", "7", "copy", "run", f"{metrics['eval_loss']:.4f}"} <= set(page.texts)


def test_results_on_other_rows_are_kept_and_trained_rows_are_not_called_held_out(run, held_out, command):
    training = yaml.safe_load((run / "config.yaml").read_text())["data"]["train"]
    results = [json.loads(command("evaluate", run, f"data.eval={file}", "--json").out) for file in (held_out, training)]
    (kept,) = (run / "evaluations").iterdir()
    assert [json.loads(path.read_text()) for path in (kept, run / "evaluation.json")] == results
    command("report", run)
    page = Page(run / "report.html")
    assert {f"{result['eval_loss']:.4f}" for result in results} | {"Worst examples"} <= set(page.texts)
    assert "All of them were trained on, so these scores flatter the model." in page.texts
    marks = [sample[key] for sample in results[1]["samples"] for key in ("right", "base_right")]
    assert (page.count("td", "right"), page.count("td", "wrong")) == (marks.count(True), marks.count(False)) != (0, 0)

    command("evaluate", run)
    assert [json.loads(path.read_text()) for path in (run / "evaluations").iterdir()] == results[1:]


def test_report_ranks_the_runs_of_a_folder(basic, tmp_path, held_out, command):
    losses = {}
    for name, rate in (("a", 1e-5), ("b", 1e-2)):
        own = [f"args.learning_rate={rate}", f"output_dir={tmp_path / 'sweep' / name}", "save_final_model=false"]
        losses[name] = hftrain.train([*basic, f"data.eval={held_out}", *own]).metrics["eval_loss"]
    command("report", tmp_path / "sweep")
    texts = [text for text in Page(tmp_path / "sweep" / "report.html").texts if text.strip()]
    at = texts.index("args.learning_rate") + 1
    assert texts[at : at + 8] == ["b", f"{losses['b']:.4f}", "4", "0.01", "a", f"{losses['a']:.4f}", "4", "1e-05"]


def test_help_the_report_and_bad_input_need_no_torch(run, held_out, tmp_path):
    (run / "checkpoint-40" / "model.safetensors").write_bytes(b"")
    cases = [
        *((f"{name} --help", 0, f"hftrain {name} runs/a") for name in ("evaluate", "chat", "report")),
        (f"report {run}", 0, "report.html"),
        (f"report {held_out}", 2, "is not a run"),
        (f"report {run} --output {run}/run.json", 2, "ends in .html"),
        (f"evaluate {tmp_path}/absent", 2, "is not a folder"),
        (f"evaluate {tmp_path}", 2, "holds no weights"),
        (f"evaluate {run}/checkpoint-40", 2, "is broken"),
        (f"evaluate {run} data.eval=null", 2, "no held-out data"),
        (f"evaluate {run} data.eval=absent.csv", 2, "absent.csv does not exist"),
        (f"evaluate {run} evaluation.metric=chrf", 2, "Did you mean evaluation.metrics"),
        (f"chat {run} --input absent.csv", 2, "--input: absent.csv does not exist"),
        (f"chat {run} --input {held_out} --output {held_out}", 2, "exists"),
        (f"chat {run} --temperature -1", 2, "0 or more"),
    ]
    script = """
import contextlib, io, json, sys
from hftrain.cli.main import main
for words, expected, message in json.loads(sys.argv[1]):
    printed, code = io.StringIO(), 0
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        try:
            main(words.split())
        except SystemExit as exit:
            code = exit.code
    assert code == expected and message in printed.getvalue(), (words, code, printed.getvalue())
    assert "torch" not in sys.modules, words
"""
    done = subprocess.run([sys.executable, "-c", script, json.dumps(cases)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_evaluate_a_classifier_keeps_its_labels(basic, tmp_path, command, capsys):
    rows = [{"text": f"{word} one", "label": word} for word in ("red", "green", "blue")] * 4
    train, part = tiny.write_jsonl(tmp_path / "all.jsonl", rows), tiny.write_jsonl(tmp_path / "part.jsonl", rows[:2])
    learn = ["method=classify", "args.max_steps=15", "args.learning_rate=1e-2", "args.eval_steps=15"]
    result = hftrain.train([*basic, *learn, f"data.train={train}", f"data.eval={part}"])
    for absent in (False, True):
        if absent:
            train.unlink()
        scores = json.loads(command("evaluate", result.output_dir, "--json").out)
        assert scores["eval_accuracy"] == 1
        assert {(row["prompt"], row["reference"]) for row in scores["worst"]} == {
            ("red one", "red"),
            ("green one", "green"),
        }
        assert scores["base"]["eval_loss"] > scores["eval_loss"] == pytest.approx(result.metrics["eval_loss"], abs=1e-5)

    other = tiny.write_jsonl(tmp_path / "other.jsonl", [*rows[:2], {"text": "cat", "label": "cat"}])
    for arguments, message in (
        (
            ["evaluate", result.output_dir, f"data.eval={other}"],
            "line 3: no training row has the label 'cat'. The labels are: blue, green, red",
        ),
        (["chat", result.output_dir], "does not generate text"),
    ):
        with pytest.raises(SystemExit, match="2"):
            command(*arguments)
        assert message in capsys.readouterr().err
