from statistics import fmean

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

import hftrain
from hftrain.cli.main import main
from hftrain.config.compose import load_config
from hftrain.errors import Interrupted, UserError
from hftrain.evaluation.callback import metric_callbacks
from hftrain.evaluation.reply_metrics import ReplyMetrics
from hftrain.runs.folder import read_metrics, read_state
from tests import tiny
from tests.evaluation import parts
from tests.processes import ROOT, hftrain_cli

PARTS = "tests.evaluation.parts"


def logged(run, name):
    return [(row["step"], row[name]) for row in read_metrics(run) if name in row]


def test_metrics_are_logged_once_from_step_0_and_match_plain_generation(trained, held_out):
    model, tokenizer = parts.load(trained / "final")
    chats = parts.read_chats(held_out)
    right = fmean(parts.plain_reply(model, tokenizer, chat[:-1], 12) == chat[-1]["content"] for chat in chats)

    matches = logged(trained, "eval_exact_match")
    assert [step for step, _ in matches] == [step for step, _ in logged(trained, "eval_loss")] == [0, 20, 40, 60]
    assert matches[0][1] == 0 < matches[-1][1] == right
    assert logged(trained, "eval_stop_rate")[-1][1] == 1
    assert read_state(trained)["metrics"]["eval_exact_match"] == right


def test_training_is_the_same_with_and_without_task_metrics(basic, held_out, tmp_path):
    common = [*basic, f"data.eval={held_out}", "args.eval_steps=2", "model.config.attention_dropout=0.3"]
    common.append(f"callbacks.draw._target_={PARTS}.DrawsNumbers")
    scored = ["evaluation.metrics=stop_rate", f"evaluation.functions.noisy._target_={PARTS}.noisy"]
    plain = hftrain.train(common)
    other = hftrain.train([*common, *scored, f"output_dir={tmp_path / 'scored'}"])
    assert len(logged(other.output_dir, "eval_noisy")) == 3
    weights = [load_file(result.model_dir / "model.safetensors") for result in (plain, other)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_plain_trainer_with_two_sources_gets_the_same(basic, held_out, chats, tmp_path):
    from hftrain.build import plan_job

    def train(*overrides):
        job = plan_job(load_config([*basic, f"data.eval=[{held_out},{chats}]", *overrides]))
        args = transformers.TrainingArguments(tmp_path, max_steps=2, eval_strategy="steps", eval_steps=1, use_cpu=True)
        collator = transformers.DataCollatorForSeq2Seq(job.data.tokenizer)
        model = tiny.make_model(attention_dropout=0.3)
        trainer = transformers.Trainer(model, args, collator, job.data.train, job.data.eval)
        for callback in metric_callbacks(
            job.config.evaluation, ReplyMetrics.of(job.config, job.data, 200), trainer, True
        ):
            trainer.add_callback(callback)
        trainer.train()
        return model.state_dict(), [row["step"] for row in trainer.state.log_history if "eval_stop_rate" in row]

    (plain, _), (scored, steps) = train(), train("evaluation.metrics=stop_rate", "evaluation.max_examples=2")
    assert steps == [0, 1, 2]
    torch.testing.assert_close(plain, scored, rtol=0, atol=0)


def test_a_trainer_of_the_users_own_may_compute_the_watched_rouge(basic, tmp_path):
    class Own(transformers.Trainer):
        def eval_scores(self):
            return {"rougeL": 1.0}

    settings = load_config(basic).evaluation
    args = transformers.TrainingArguments(tmp_path, metric_for_best_model="rougeL", use_cpu=True)
    assert metric_callbacks(settings, None, Own(tiny.make_model(), args), True) == []
    with pytest.raises(UserError, match="rougeL is not computed"):
        metric_callbacks(settings, None, transformers.Trainer(tiny.make_model(), args), True)


def test_a_metric_picks_the_best_checkpoint_and_stops_early_across_a_resume(basic, held_out):
    overrides = [
        *(*basic, f"data.eval={held_out}", "args.max_steps=20", "args.eval_steps=1", "evaluation.max_examples=1"),
        *(f"evaluation.functions.mine._target_={PARTS}.scripted", "evaluation.patience=3"),
        *("args.metric_for_best_model=mine", "args.load_best_model_at_end=true"),
    ]
    parts.script[:] = [9, 1, 5, 2, 5, 4, 99]  # From step 0, which is no checkpoint and so cannot be the best.
    with pytest.raises(Interrupted):
        hftrain.train([*overrides, f"callbacks.stop._target_={PARTS}.StopAt", "callbacks.stop.step=4"])
    result = hftrain.train(overrides)

    state = read_state(result.output_dir)
    assert (state["status"], state["step"], state["final_checkpoint"]) == ("finished", 5, "checkpoint-2")
    assert result.metrics["eval_mine"] == 5
    assert logged(result.output_dir, "eval_mine") == list(enumerate([9, 1, 5, 2, 5, 4]))
    assert read_state(hftrain.train(overrides).output_dir)["step"] == 5


def test_patience_watches_the_loss_by_default(basic, held_out):
    still = ["args.learning_rate=0", "args.max_steps=9", "args.eval_steps=1", "evaluation.patience=2"]
    assert read_state(hftrain.train([*basic, f"data.eval={held_out}", *still]).output_dir)["step"] == 3


def test_a_metric_drives_a_sweep(basic, held_out, tmp_path):
    scored = [f"evaluation.functions.turns._target_={PARTS}.turns", "optimized_metrics=eval_turns"]
    quick = ["args.max_steps=1", "save_final_model=false", "evaluation.max_new_tokens=1"]
    optuna = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.direction=maximize"]
    swept = "evaluation.functions.turns.scale=1.5,3.5"
    main([*basic, f"data.eval={held_out}", *scored, *quick, *optuna, swept, "--multirun"])
    found = sorted(read_state(path.parent)["metrics"]["eval_turns"] for path in tmp_path.rglob("run.json"))
    assert found == [3, 7]
    assert yaml.safe_load((tmp_path / "run" / "optimization_results.yaml").read_text())["best_value"] == 7


@pytest.mark.slow
def test_zero3_ranks_with_unequal_work_give_the_one_process_replies(tmp_path):
    base = tiny.save_model(tmp_path / "base", initializer_range=0.3)  # Its replies differ from prompt to prompt.
    rows = tiny.chat_rows(5, seed=2)
    for row in rows:
        row["messages"][0]["content"] *= 4
    data = tiny.write_jsonl(tmp_path / "five.jsonl", rows)
    hftrain_cli(
        *(f"model.name={base}", f"data.train={data}", f"data.eval={data}", f"output_dir={tmp_path / 'run'}"),
        *("train_batch_size=4", "args.max_steps=2", "args.eval_steps=1", "args.learning_rate=3e-3"),
        *(f"evaluation.functions.checksum._target_={PARTS}.checksum", "evaluation.batch_size=2"),
        "evaluation.max_new_tokens=6",
        engine="deepspeed_zero3",
        cwd=ROOT,
    )
    state, found = read_state(tmp_path / "run"), dict(logged(tmp_path / "run", "eval_checksum"))
    assert (state["engine"], state["world_size"], list(found)) == ("deepspeed", 2, [0, 1, 2])
    for step, folder in ((0, base), (2, tmp_path / "run" / "final")):
        model, tokenizer = parts.load(folder)
        replies = [(parts.plain_reply(model, tokenizer, chat[:-1], 6), chat[-1]) for chat in parts.read_chats(data)]
        assert found[step] == fmean(parts.checksum(reply, answer["content"]) for reply, answer in replies)


def test_prompts_are_the_trained_tokens_and_a_sample_spans_the_file(basic, tmp_path):
    from hftrain.build import plan_job

    rows = [{"text": f"cat <|im_end|> {index}", "label": "no" if index < 20 else "yes"} for index in range(40)]
    data = tiny.write_jsonl(tmp_path / "sorted.jsonl", rows)
    job = plan_job(load_config([*basic, f"data.eval={data}", "data.system=one two", "evaluation.metrics=exact_match"]))
    task = ReplyMetrics.of(job.config, job.data, limit=None)
    for question, example in zip(task.questions, job.data.eval["sorted"], strict=True):
        assert question.ids == example["input_ids"][: [label != -100 for label in example["labels"]].index(True)]
    sample = ReplyMetrics.of(job.config, job.data, limit=8).questions
    assert (len(sample), {question.reference for question in sample}) == (8, {"yes", "no"})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["evaluation.metrics=exact_match", "data.eval=null"], "evaluation.metrics needs eval data"),
        (["evaluation.patience=2", "args.eval_strategy=no"], "needs evaluations"),
        (["evaluation.metrics=final_number"], r"test.jsonl, line 1: final_number needs a number"),
        (["args.metric_for_best_model=bleu"], r"Add evaluation.metrics=\[bleu\]"),
        (["evaluation.functions.f._target_=nowhere.f"], "cannot import"),
        ([f"evaluation.functions.f._target_={PARTS}.turns"], "f.scale is required"),
        ([f"evaluation.functions.f._target_={PARTS}.words"], "returned 'many' for .*line 1"),
    ],
)
def test_mistakes_are_refused_before_the_first_step(basic, held_out, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        hftrain.train([*basic, f"data.eval={held_out}", *overrides])
    assert not logged(tmp_path / "run", "loss")
