"""The settings that hftrain chooses: they follow the model and the data, the user's win, and a run keeps its own."""

import pytest
import transformers
import yaml

import hftrain
from hftrain import choices
from hftrain.build import plan_job
from hftrain.config.compose import load_config, to_yaml
from hftrain.runs.folder import read_metrics, read_state
from hftrain.runs.listing import list_runs
from tests import tiny
from tests.runs.helpers import at, same_weights


def rates(run):
    return [row["learning_rate"] for row in read_metrics(run) if "learning_rate" in row]


@pytest.mark.parametrize(
    ("layers", "width", "rate"),
    [(12, 768, 5e-5), (24, 1024, 2.1e-5), (6, 384, 2e-4), (2, 32, 2e-4), (80, 8192, 6.3e-6)],
)
def test_larger_models_get_lower_rates(layers, width, rate):
    config = transformers.BertConfig(num_hidden_layers=layers, hidden_size=width, num_attention_heads=8)
    assert choices._full_rate(5e-5, config)[0] == rate


def test_a_decoder_counts_and_a_model_of_no_one_width_keeps_the_rate():
    assert choices._full_rate(1e-4, transformers.T5Config(num_layers=6, d_model=768)) == (
        1e-4,
        "for 12 layers of width 768",
    )
    assert choices._full_rate(1e-4, transformers.ResNetConfig())[0] == 1e-4


def test_more_rows_get_fewer_epochs():
    assert [choices.epochs_for(rows, 8) for rows in (1, 640, 1000, 16_000, 10**6)] == [10, 10, 8, 2, 1]


def test_they_are_said_used_and_stored(classify):
    run = classify("args.logging_steps=1").output_dir
    state, args = read_state(run), yaml.safe_load((run / "config.yaml").read_text())["args"]
    assert state["step"] == 60 and state["chosen"]["num_train_epochs"] == {"value": 10, "why": "for 96 examples"}
    assert rates(run)[:4] == pytest.approx([args["learning_rate"] * step / 3 for step in range(4)])
    assert state["best"]["metric"] == "eval_accuracy" and state["final_checkpoint"] == state["best"]["checkpoint"]
    for name, choice in state["chosen"].items():
        assert args[name] == choice["value"]
        assert f"args.{name}={str(choice['value']).lower()}, {choice['why']}" in (run / "train.log").read_text()


@pytest.mark.parametrize(
    ("word", "name", "value"),
    [
        ("args.learning_rate=0.003", "learning_rate", 0.003),
        ("method.full_learning_rate=0.003", "learning_rate", 0.003),
        ("args.num_train_epochs=2", "num_train_epochs", 2),
        ("args.max_steps=2", "num_train_epochs", 3),
        ("args.warmup_steps=0", "warmup_steps", 0),
        ("args.lr_scheduler_type=constant", "warmup_steps", 0),
        ("args.metric_for_best_model=macro_f1", "metric_for_best_model", "macro_f1"),
        ("args.load_best_model_at_end=false", "metric_for_best_model", None),
        ("args.eval_strategy=no", "metric_for_best_model", None),
        ("evaluation.patience=2", "metric_for_best_model", "loss"),
    ],
)
def test_what_the_user_sets_wins(word, name, value, tiny_bert, labelled, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", labelled(96))
    job = plan_job(
        load_config(
            ["method=classify", f"model.name={tiny_bert}", f"data.train={rows}", "data.eval_fraction=0.1", word]
        )
    )
    assert getattr(job.args, name) == value and name not in job.chosen


@pytest.mark.parametrize(
    ("metric", "is_greater"), [("wer", False), ("eval_cer", False), ("kl", False), ("answer", True)]
)
def test_an_error_rate_that_the_user_names_is_better_low(metric, is_greater, case):
    job = plan_job(load_config([*case("classify"), f"args.metric_for_best_model={metric}"]))
    assert job.args.greater_is_better == is_greater


def test_a_method_file_of_the_users_own_keeps_its_rate(tiny_bert, labelled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cfgs/method").mkdir(parents=True)
    ours = (choices.CONFIG_DIR / "method/classify.yaml").read_text()
    (tmp_path / "cfgs/method/mine.yaml").write_text(ours.replace("name: classify", "name: mine"))
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", labelled(9))
    assert (
        plan_job(load_config(["method=mine", f"model.name={tiny_bert}", f"data.train={rows}"])).args.learning_rate
        == 5e-5
    )


def test_turned_off_they_are_those_of_the_first_release(classify):
    run = classify("auto_settings=false", "args.logging_steps=1").output_dir
    state = read_state(run)
    assert (state["step"], state["best"], state["chosen"], rates(run)[0]) == (18, None, {}, 5e-5)


def test_a_run_keeps_its_choices_when_the_rules_change(classify, monkeypatch):
    whole = classify(name="whole")
    with pytest.raises(hftrain.Interrupted):
        classify(*at(8, "SIGTERM"))
    monkeypatch.setattr(choices, "epochs_for", lambda *_: 2)
    monkeypatch.setattr(choices, "_full_rate", lambda *_: (0.1, "for no reason"))
    monkeypatch.setattr(choices, "_WARM_UP_SHARE", 0.5)
    resumed = classify()
    assert same_weights(resumed.model_dir, whole.model_dir) and rates(resumed.output_dir) == rates(whole.output_dir)
    assert read_state(classify(name="new").output_dir)["step"] == 12


@pytest.mark.slow
def test_the_stored_config_and_the_first_command_continue_each_other(classify, tmp_path):
    with pytest.raises(hftrain.Interrupted):
        classify(*at(8, "SIGTERM"))
    with pytest.raises(hftrain.Interrupted):
        hftrain.train([str(tmp_path / "run/config.yaml"), "callbacks.at.step=16"])
    assert same_weights(classify().model_dir, classify(name="whole").model_dir)


def test_a_plain_trainers_checkpoint_keeps_its_schedule(classify, tmp_path):
    classify("args.max_steps=2", name="plain")
    for name in ("checkpoint-2/complete.json", "run.json"):
        (tmp_path / "plain" / name).unlink()
    state = read_state(classify(f"resume_from={tmp_path / 'plain/checkpoint-2'}").output_dir)
    assert state["step"] == 18 and "warmup_steps" not in state["chosen"]


@pytest.mark.slow
def test_a_longer_run_keeps_its_warm_up(classify):
    first = read_state(classify().output_dir)
    later = read_state(classify("args.num_train_epochs=20").output_dir)
    assert later["step"] == 120 and later["chosen"]["warmup_steps"] == first["chosen"]["warmup_steps"]


def test_of_equal_scores_the_later_is_the_best(classify):
    result = classify("args.learning_rate=1e-9", "args.num_train_epochs=3")
    assert len({row["eval_accuracy"] for row in read_metrics(result.output_dir) if "eval_loss" in row}) == 1
    assert read_state(result.output_dir)["final_checkpoint"] == "checkpoint-18"
    assert list_runs(result.output_dir)[0]["best_step"] == 18
    again = hftrain.train([str(result.output_dir / "config.yaml"), f"output_dir={result.output_dir}-again"])
    assert read_state(again.output_dir)["final_checkpoint"] == "checkpoint-18"


def test_one_epoch_is_evaluated_four_times_if_that_is_cheap(classify, labelled):
    for name, held_out, steps in (("few", 12, [0, 2, 4, 6, 8]), ("many", 60, [0, 8])):
        run = classify("args.num_train_epochs=1", train=labelled(128), held_out=labelled(held_out, 1), name=name)
        assert [row["step"] for row in read_metrics(run.output_dir) if "eval_loss" in row] == steps


@pytest.mark.parametrize(("method", "metric"), [("dpo", "eval_loss"), ("grpo", "eval_reward"), ("distill", "eval_kl")])
@pytest.mark.slow_after(1)
def test_each_method_keeps_its_best_by_its_own_measure(method, metric, case):
    run = hftrain.train(case(method)).output_dir
    scores = {row["step"]: row[metric] for row in read_metrics(run) if metric in row and row["step"]}
    best = read_state(run)["best"]
    assert best["metric"] == metric and best["value"] == (max if method == "grpo" else min)(scores.values())


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
@pytest.mark.slow_after(1)
def test_scoring_the_untrained_model_changes_no_weight(method, case, tmp_path):
    words = [*case(method), "args.load_best_model_at_end=false", "model.config.attention_dropout=0.2"]
    scored = hftrain.train(words)
    plain = hftrain.train([*words, "args.eval_on_start=false", f"output_dir={tmp_path / 'plain'}"])
    assert read_metrics(scored.output_dir)[0]["step"] == 0 and same_weights(scored.model_dir, plain.model_dir)


def test_a_typed_rate_wins_although_it_is_the_methods_own(classify):
    run = classify("method.full_learning_rate=5e-5", "args.max_steps=1")
    assert read_metrics(run.output_dir)[1]["learning_rate"] == 5e-5


def test_a_rate_in_a_file_wins_too_unless_the_file_is_a_copy_of_the_whole_config(tmp_path):
    words = ["model.name=a-model", "data.train=rows.csv"]
    file = tmp_path / "run.yaml"
    file.write_text("method: {name: classify, full_learning_rate: 5e-5}")
    assert load_config([str(file), *words]).args["learning_rate"] == 5e-5
    file.write_text(to_yaml(load_config(["method=classify", *words]).to_dict()))
    assert "learning_rate" not in load_config([str(file)]).args
    assert load_config([str(file), "method.full_learning_rate=5e-5"]).args["learning_rate"] == 5e-5
