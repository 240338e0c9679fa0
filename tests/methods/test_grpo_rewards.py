"""Rewards as people write or train them, and what a GRPO run shows of its completions."""

import json
from statistics import fmean

import pytest

import hftrain
from hftrain.cli.main import main
from hftrain.errors import UserError
from hftrain.runs.listing import list_runs
from tests import tiny
from tests.methods import cases

HERE = "tests.methods.test_grpo_rewards"
SHORT = ["args.max_steps=1", "data.eval=null", "data.shuffle=false", "args.beta=0", "save_final_model=false"]
seen = cases.SEEN


def as_in_trl(prompts, completions, answer, **kwargs):
    assert all("content" in completion[0] for completion in completions)
    seen["trl"] = [
        (prompt[0]["role"], prompt[-1]["content"], completion[0]["content"])
        for prompt, completion in zip(prompts, completions, strict=True)
    ]
    return [
        float(len(completion[-1].get("content")) > len(wanted))
        for completion, wanted in zip(completions, answer, strict=True)
    ]


def as_released(prompts, completions, **kwargs):
    seen["text"] = json.loads(
        json.dumps([prompts, completions, [text and text[0] + text[-1] + text[1:] for text in completions]])
    )
    return [0.0] * len(completions)


def over_the_turns(prompts, completions):
    return [
        float(len([turn["role"] for turn in [*prompt, *completion]]))
        for prompt, completion in zip(prompts, completions, strict=True)
    ]


def constant(completions):
    return [0.5] * len(completions)


def test_rewards_written_for_trl_and_for_text_both_work(case):
    rewards = [f"trainer.rewards.{name}._target_={HERE}.{name}" for name in ("as_in_trl", "as_released")]
    hftrain.train([*case("grpo"), *SHORT, *rewards, "data.system=one two"])
    prompts, completions, indexed = seen["text"]
    asked = [row["prompt"] for row in cases.rows("grpo", 4) for _ in range(4)]
    assert seen["trl"] == [("system", *pair) for pair in zip(asked, completions, strict=True)]
    assert prompts[0].startswith("<|im_start|>system\none two")
    assert indexed == [text and text[0] + text[-1] + text[1:] for text in completions]


def test_real_lists_of_messages_are_one_setting_away(case, tmp_path):
    words = [*case("grpo"), *SHORT, f"trainer.rewards.turns._target_={HERE}.over_the_turns"]
    with pytest.raises(TypeError, match=r"set trainer\.rewards\.turns\.as_messages=true"):
        hftrain.train(words)
    result = hftrain.train([*words, "trainer.rewards.turns.as_messages=true", f"output_dir={tmp_path / 'lists'}"])
    assert result.metrics["rewards/turns/mean"] == 2


def test_a_reward_run_gives_the_scores_that_it_predicts(case, sft_adapter, tmp_path):
    judge = hftrain.train([*case("reward"), "peft=lora", "data.system=one two", f"output_dir={tmp_path / 'judge'}"])
    words = [*case("grpo"), *SHORT, f"trainer.rewards.seen._target_={HERE}.as_in_trl"]
    result = hftrain.train(
        [*words, f"trainer.rewards.run={judge.output_dir}", f"trainer.rewards.folder.model={judge.model_dir}"]
    )
    rows = [{"prompt": prompt, "completion": said if said.strip() else "."} for _, prompt, said in seen["trl"]]
    scores = [row["prediction"] for row in hftrain.predict(judge.output_dir, rows)]
    for name in ("run", "folder"):
        assert result.metrics[f"rewards/{name}/mean"] == pytest.approx(sum(scores) / len(scores), abs=1e-5)
    with pytest.raises(UserError, match=r"trainer\.rewards\.run: .* does not give one score"):
        hftrain.train([*words, f"trainer.rewards.run={sft_adapter}"])


def test_a_reward_run_sees_the_rows_tools(case, tmp_path):
    template = "{% if tools %}{{ tools | tojson }}{% endif %}" + tiny.CHATML
    base = f"model.name={tiny.save_model(tmp_path / 'base', chat_template=template)}"
    judge = hftrain.train([*case("reward"), base, f"output_dir={tmp_path / 'judge'}"]).output_dir
    tools = [{"type": "function", "function": {"name": "red", "parameters": {"type": "object", "properties": {}}}}]
    asked = tiny.write_jsonl(tmp_path / "asked.jsonl", [row | {"tools": tools} for row in cases.rows("grpo", 4)])
    rewards = [f"trainer.rewards.seen._target_={HERE}.as_in_trl", f"trainer.rewards.run={judge}"]
    result = hftrain.train([*case("grpo"), *SHORT, base, f"data.train={asked}", *rewards])
    rows = [{"prompt": prompt, "completion": said if said.strip() else "."} for _, prompt, said in seen["trl"]]
    with_tools, without = (
        fmean(row["prediction"] for row in hftrain.predict(judge, [row | more for row in rows]))
        for more in ({"tools": tools}, {})
    )
    assert without != pytest.approx(with_tools, abs=1e-4) == result.metrics["rewards/run/mean"]


def test_a_function_that_makes_the_reward(case):
    entry = "{_target_:trl.rewards.get_soft_overlong_punishment,max_completion_len:2,soft_punish_cache:1}"
    result = hftrain.train([*case("grpo"), *SHORT, f"trainer.rewards.long={entry}"])
    assert -1 <= result.metrics["rewards/long/mean"] < 0


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("args.temperature=0", "Set it above 0"),
        ("trainer.rewards.a=hftrain.methods.rewards.valid_json", "For a function, write trainer.rewards.a._target_="),
        ("trainer.rewards.a={_target_:hftrain.methods.rewards.valid_json,as_messages:true}", "your own functions"),
    ],
)
def test_slips_are_explained(case, setting, message):
    with pytest.raises(UserError, match=message):
        hftrain.train([*case("grpo"), *SHORT, setting])


def test_a_run_that_cannot_learn_says_so_early(case, tmp_path, capsys):
    words = [*case("grpo"), *SHORT, "args.max_steps=3"]
    hftrain.train([*words, "args.max_completion_length=40"])
    printed = " ".join(capsys.readouterr().err.split()).partition("Verdict")[0]
    assert (
        "Nothing is being learnt" not in printed
        and "cut off" not in printed
        and "reward " in printed
        and " length " in printed
    )
    hopeless = [f"trainer.rewards.words._target_={HERE}.constant", "args.top_k=1", "args.max_completion_length=1"]
    hftrain.train([*words, *hopeless, f"output_dir={tmp_path / 'stuck'}"])
    printed = " ".join(capsys.readouterr().err.split())
    assert "and all were 0.5." in printed and "cut off at args.max_completion_length=1" in printed


@pytest.mark.slow
def test_the_report_has_each_reward_and_early_and_late_samples(case, broken_and_whole):
    resumed, whole = broken_and_whole([*case("grpo"), f"trainer.rewards.flat._target_={HERE}.constant"])
    samples = json.loads((resumed.output_dir / "samples.json").read_text())
    assert samples == json.loads((whole.output_dir / "samples.json").read_text())
    assert [each["step"] for each in samples] == [1, 1, 1, 4, 4, 4]
    assert all(
        each["best"]["reward"] == cases.letters([each["best"]["text"]])[0] + 0.5 >= each["worst"]["reward"]
        for each in samples
    )
    assert list_runs(resumed.output_dir)[0]["metric"] == "eval_reward"
    main(["report", str(resumed.output_dir)])
    page = (resumed.output_dir / "report.html").read_text()
    assert all(words in page for words in ("Reward: flat", "Reward: words", "Tokens in a completion", "early and late"))
