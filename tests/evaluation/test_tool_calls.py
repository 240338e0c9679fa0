"""Tool calls in the metrics, the commands and GRPO, with a tiny model that has learnt a few chats by heart."""

import io
import json
import sys

import pytest

import hftrain
from hftrain.build import plan_job
from hftrain.cli.main import main
from hftrain.config.compose import load_config
from hftrain.config.evaluation import EvaluationConfig
from hftrain.errors import UserError
from hftrain.methods.grpo.prompt_encoder import PromptEncoder
from hftrain.prediction.tools import tools_in_file
from hftrain.runs.folder import read_metrics
from tests import tiny
from tests.data.rows import assistant, call, user

TOOLS = [{"name": "see"}]
RED, BLUE = call("see", a="red"), call("see", a=2)
CHATS = [
    [user("red"), assistant("", tool_calls=[RED])],
    [user("dog"), assistant("no")],
    [user("blue"), assistant("", tool_calls=[BLUE]), {"role": "tool", "content": "cat"}, assistant("yes")],
]
ROWS = [{"messages": chat, "tools": TOOLS} for chat in CHATS]
RED_REPLY = 'Call: {"name": "see", "arguments": {"a": "red"}}'
REWARD = "trainer.rewards.calls._target_=hftrain.methods.rewards.tool_calls"
GRPO = ["method=grpo", "train_batch_size=3", "args.num_generations=2", "args.max_steps=1", "peft=none"]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return tiny.write_jsonl(tmp_path_factory.mktemp("calls") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def run(rows):
    model = tiny.save_model(rows.parent / "model", chat_template=None, hidden_size=64)
    words = [f"model.name={model}", f"data.train={rows}", f"data.eval={rows}", f"output_dir={rows.parent / 'run'}"]
    words += ["train_batch_size=3", "args.max_steps=250", "args.learning_rate=5e-3", "args.eval_steps=250"]
    return hftrain.train([*words, "args.save_steps=250", "evaluation.metrics=[tool_calls,exact_match]"]).output_dir


@pytest.fixture
def command(capsys, monkeypatch):
    def run_it(*words, typed=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        capsys.readouterr()
        main(list(map(str, words)))
        return capsys.readouterr()

    return run_it


def test_a_perfect_model_scores_1_and_its_samples_show_the_calls(run, command):
    result = json.loads(command("evaluate", run, "--json").out)
    assert (result["eval_tool_calls"], result["eval_exact_match"]) == (1, 1)
    # The untrained model is right only where no call is wanted. The call in the middle of a chat is asked for too.
    assert (result["base"]["eval_tool_calls"], result["base"]["eval_exact_match"]) == (0.5, 0)
    wanted = [[RED["function"]], [], [], [BLUE["function"]]]
    assert [sample["tool_calls"] for sample in result["samples"]] == wanted
    assert [sample["reference_tool_calls"] for sample in result["samples"]] == wanted
    assert result["samples"][0]["reference"] == RED_REPLY
    assert 'assistant: Call: {"name": "see"' in result["samples"][2]["prompt"]
    assert [row["eval_tool_calls"] for row in read_metrics(run) if "eval_tool_calls" in row] == [0.5, 1]


def test_a_function_may_still_be_named_tool_calls():
    functions = {"tool_calls": {"_target_": "mine.score"}}
    assert EvaluationConfig(functions=functions).names == ["tool_calls"]
    with pytest.raises(ValueError, match="another name"):
        EvaluationConfig(functions=functions, metrics=["tool_calls"])


def test_predict_and_chat_show_the_calls_of_a_file(run, rows, command, tmp_path):
    wanted = [[RED["function"]], [], []]
    assert [row["tool_calls"] for row in hftrain.predict(run, ROWS)] == wanted
    (cut,) = hftrain.predict(run, ROWS[:1], ["evaluation.max_new_tokens=20"])
    assert cut["tool_calls"] is None
    lines = [json.loads(line) for line in command("chat", run, "--input", rows).out.splitlines()]
    assert [line["tool_calls"] for line in lines] == [line["reference_tool_calls"] for line in lines] == wanted
    assert lines[0]["reference"] == lines[0]["reply"] == RED_REPLY

    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    (tmp_path / "asked.txt").write_text("red\n")
    line = json.loads(command("chat", run, "-i", tmp_path / "asked.txt", "--tools", tmp_path / "tools.json").out)
    assert (line["tool_calls"], line["reference_tool_calls"]) == (wanted[0], None)


def test_a_typed_chat_offers_the_trained_tools_and_takes_results(run, command):
    shown = command("chat", run, typed="/tool early\nblue\n/tool cat\n")
    assert shown.out.splitlines() == ['Call: {"name": "see", "arguments": {"a": 2}}', "yes"]
    assert all(words in shown.err for words in ("Tools: see", "no call that waits", 'Calls see with {"a": 2}'))
    assert "Tools:" not in command("chat", run, "--tools", "none").err


@pytest.mark.parametrize(("text", "message"), [(None, "Cannot read"), ("[1", "not valid JSON"), ("[{}]", "no name")])
def test_a_bad_tools_file_is_refused(tmp_path, text, message):
    if text:
        (tmp_path / "tools.json").write_text(text)
    with pytest.raises(UserError, match=message):
        tools_in_file(str(tmp_path / "tools.json"))


def test_grpo_rewards_a_perfect_model(run, rows, tmp_path):
    words = [*GRPO, f"model.name={run / 'final'}", f"data.train={rows}", f"output_dir={tmp_path}", REWARD]
    words += ["trainer.rewards.same._target_=hftrain.methods.rewards.exact_match", "args.temperature=0.05"]
    hftrain.train([*words, "args.max_completion_length=64", "args.logging_steps=1"])
    (logged,) = (row for row in read_metrics(tmp_path) if "rewards/calls/mean" in row)
    assert logged["rewards/calls/mean"] == logged["rewards/same/mean"] == 1


def test_the_reward_refuses_a_template_without_calls(tiny_llama, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.chat_rows(4))
    with pytest.raises(UserError, match=r"model\.chat_template"):
        hftrain.train([*GRPO, f"model.name={tiny_llama}", f"data.train={rows}", f"output_dir={tmp_path / 'a'}", REWARD])


def test_calls_in_a_reference_leave_the_data_fingerprint_as_it_was_released(run, rows, tmp_path, monkeypatch):
    def released(self, record):
        prompt, reference = record.prompt_and_reference()
        return self.prompt_example(record, self.prompter.encode(prompt, record), reference)

    def fingerprint(name):
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / f"{name}-cache")
        monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / f"{name}-cache"))
        words = [*GRPO, f"model.name={run / 'final'}", f"data.train={rows}", f"output_dir={tmp_path / name}"]
        words += ["trainer.rewards.a._target_=hftrain.methods.rewards.valid_json", "args.max_completion_length=2"]
        found = plan_job(load_config(words)).data.fingerprint
        assert any((tmp_path / f"{name}-cache").rglob("*.arrow"))
        return found

    now = fingerprint("now")
    monkeypatch.setattr(PromptEncoder, "encode", released)
    assert fingerprint("released") == now
